"""One copy of a graph environment as a Gymnasium environment."""

import functools
from typing import Protocol

import gymnasium as gym
import numpy as np

from symrl.envs.simulated import Result, Simulable, Simulated
from symrl.utils.actions import action_field
from symrl.utils.spaces import EnvSpec, ObservationFormat
from symrl.utils.types import State


class _Spaced(Simulable, Protocol):
    observation_space: gym.Space
    action_space: gym.Space


class GymnasiumAdapter(gym.Env):
    """It has no time limit of its own."""

    def __init__(self, graph_env: _Spaced) -> None:
        spec, self.graph_env = EnvSpec.from_env(graph_env), graph_env
        self.observation_space, self.action_space = spec.observation_space, spec.action_space
        self._format, self._action = (
            ObservationFormat(spec.observation_space),
            action_field(spec.action_space),
        )

    def reset(
        self, *, seed: int | None = None, options: State | None = None
    ) -> tuple[object, State]:
        super().reset(seed=seed)
        self._simulator.reseed(int(self.np_random.integers(2**62)))
        return self._first_row(self._simulator.reset(np.ones(1, bool)))

    def step(self, action: object) -> tuple[object, float, bool, bool, State]:
        if not vars(self).keys() & {"_simulator", "_copied"}:
            raise gym.error.ResetNeeded("Call reset before the first step.")
        obs, info = self._first_row(result := self._simulator.step(self._action.one(action)[None]))
        return (
            obs,
            result.outcome["reward"].item(),
            result.outcome["terminated"].item(),
            False,
            info,
        )

    def __getattr__(self, name: str) -> object:
        if name in ("compute_reward", "compute_terminated"):  # for hindsight
            return getattr(self.graph_env, name)
        raise AttributeError(name)

    def __getstate__(self) -> State:
        state = dict(vars(self))
        if (simulator := state.pop("_simulator", None)) is not None:
            state["_copied"] = simulator.get_state()
        return state

    @functools.cached_property
    def _simulator(self) -> Simulated:
        simulator = self.graph_env.simulator(1)
        if (state := vars(self).pop("_copied", None)) is not None:
            simulator.set_state(state)
        return simulator

    def _first_row(self, result: Result) -> tuple[object, State]:
        pairs = zip(result.obs, self._format.fields, strict=True)
        obs = self._format.join([leaf.astype(field.space.dtype)[0] for leaf, field in pairs])
        mask = {} if result.mask is None else {"action_mask": result.mask[0].astype(np.int8)}
        return obs, {name: values[0] for name, values in result.infos.items()} | mask
