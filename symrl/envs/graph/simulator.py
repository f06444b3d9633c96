"""`Simulator`: several copies of a graph environment, with their state."""

from collections.abc import Callable
from typing import Protocol

import gymnasium as gym
import numpy as np
import tensorflow as tf

from symrl.checkpoint.classes import is_built_in
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Buffer
from symrl.envs.graph.contract import Contract, Tensors
from symrl.envs.simulated import Arrays, Result
from symrl.errors import CheckpointError, InvalidInputError
from symrl.executors import Compiled, Context
from symrl.graphs.mixed import nested_tensors
from symrl.utils import checks
from symrl.utils.actions import action_field, is_mixed
from symrl.utils.seeds import derive
from symrl.utils.spaces import ObservationFormat
from symrl.utils.types import State

Screened = tuple[dict[str, Tensors], tf.Tensor]
"""Groups of results, and for each row 0 or the number of its first fault."""


class Dynamics(Protocol):
    """A `GraphEnv`, as far as a simulator needs one."""

    observation_space: gym.Space

    @property
    def action_space(self) -> gym.Space: ...

    def initial(self, ctx: Context, n: int) -> Tensors: ...

    def observe(self, state: Tensors) -> object: ...

    def transition(self, ctx: Context, state: Tensors, action: tf.Tensor) -> tuple[object, ...]: ...

    def action_masks(self, state: Tensors) -> object: ...


class Simulator:
    """`reset` and `step` take and give arrays, and may be part of a routine."""

    def __init__(self, env: Dynamics, count: int) -> None:
        self.env, self.count, name = env, count, type(env).__name__
        self.contract = Contract(
            name, ObservationFormat(env.observation_space, name="observation"), count
        )
        self._action = action_field(env.action_space)
        self.where: Callable[[int], str] = lambda row: ""
        """Says at which step an environment is."""
        self._faults = Buffer.zeros(count, np.int32)
        self._messages: dict[str, list[str]] = {}
        self._programs: dict[str, Compiled] = {}
        specs = self.contract.traced(self._one_episode_step, twice=not is_built_in(type(env)))
        assert isinstance(specs, dict)
        self.state = {
            k: Buffer.zeros(tuple(x.shape), x.dtype.name) for k, x in specs["state"].items()
        }
        self.has_masks = bool(specs["mask"])
        self.infos = {name: tuple(x.shape[1:]) for name, x in specs["info"].items()}
        self._compile(reset=self._reset, step=self._step)

    def reset(self, ended: np.ndarray) -> Result:
        """Begins an episode in the rows that have `ended`."""
        return self._run("reset", self.arrays(), ended)

    def step(self, action: np.ndarray) -> Result:
        return self._run("step", self.arrays(), action)

    def arrays(self) -> Arrays:
        return {name: buffer.get() for name, buffer in self.state.items()}

    def reseed(self, seed: int) -> None:
        for name, program in self._programs.items():
            program.set_state({"seed": derive(seed, name), "count": 0})

    def is_outdated(self) -> bool:
        """Whether the environment has changed in a way that it cannot follow."""
        return False

    def get_state(self) -> State:
        draws = {name: program.get_state() for name, program in self._programs.items()}
        return {"state": self.arrays(), "draws": draws}

    def set_state(self, state: State) -> None:
        saved, own = ({k: x.shape for k, x in one.items()} for one in (state["state"], self.state))
        if saved != own:
            raise CheckpointError(f"its state was {saved}, but is now {own}")
        for name, buffer in self.state.items():
            buffer.set(checks.finite(name, state["state"][name]))
        for name, program in self._programs.items():
            program.set_state(state["draws"][name])

    def _compile(self, **functions: Callable[..., object]) -> None:
        for name, function in functions.items():
            self._programs[name] = Compiled(function, repeat=False, shared=(), seed=0, threads=1)
            self._programs[name].__name__ = f"{type(self.env).__name__}'s {name}"

    def _run(self, name: str, *arguments: object) -> Result:
        groups, faults = self._programs[name](*arguments)
        self._faults.set(faults)
        recording.barrier()  # so that the faults are stored when one is explained
        recording.fail_on(faults.any(), lambda _: self._explain(name))
        for key, values in groups["state"].items():
            self.state[key].set(values)
        return Result(
            [*groups["obs"].values()], groups["mask"].get("mask"), groups["outcome"], groups["info"]
        )

    def _explain(self, name: str) -> Exception:
        row = int(np.flatnonzero(self._faults.array)[0])
        where = "on reset" if name == "reset" else self.where(row)
        message = self._messages[name][self._faults.array[row] - 1]
        return InvalidInputError(
            f"Environment {row} gave a bad value {where}: {message}.".replace(" :", ":")
        )

    def _reset(self, ctx: Context, state: Tensors, ended: tf.Tensor) -> Screened:
        fresh = self.contract.state("initial", self.env.initial(ctx, self.count))
        for name, x in fresh.items():
            fresh[name] = tf.where(
                tf.reshape(ended, [-1] + [1] * (x.shape.rank - 1)), x, state[name]
            )
        return self._results("reset", fresh, {}, {})

    def _step(self, ctx: Context, state: Tensors, action: tf.Tensor) -> Screened:
        result = self.env.transition(ctx, dict(state), nested_tensors(self._action, action))
        outcome, infos = self.contract.outcome("transition", result, before=1)
        return self._results(
            "step", self.contract.state("transition", result[0], state), outcome, infos
        )

    def _results(self, name: str, state: Tensors, outcome: Tensors, infos: Tensors) -> Screened:
        obs, mask = (
            self.contract.observation(self.env.observe(dict(state))),
            self.env.action_masks(dict(state)),
        )
        if is_mixed(self.env.action_space) and isinstance(mask, dict | tuple):
            mask = self._joined(mask)
        masks = (
            {}
            if mask is None
            else {"mask": tf.cast(self.contract.rows("action_masks", mask), tf.bool)}
        )
        groups = {"state": state, "obs": obs, "outcome": outcome, "info": infos, "mask": masks}
        clean, faults, self._messages[name] = self.contract.screened(groups)
        return clean, faults

    def _joined(self, masks: object) -> tf.Tensor:
        """One mask, from those of the discrete parts of mixed actions."""
        pieces, format = [], ObservationFormat(self.env.action_space, name="action_masks")
        for mask, part in zip(format.split(masks), format.fields, strict=True):
            if not part.is_float:
                shape = self.count, int(part.counts.sum())
                mask = self.contract.rows(part.name, np.ones(shape) if mask is None else mask)
                pieces.append(tf.reshape(tf.cast(mask, tf.bool), shape))
        return tf.concat(pieces, axis=1)

    def _one_episode_step(self) -> object:
        ctx, field = Context(np.float32), self._action
        # From a draw and not a constant, so that an `if` on it fails here as it would later.
        action = tf.cast(ctx.uniform((self.count, *field.shape)), field.dtype)
        return self._first_step(ctx, action)[0]

    def _first_step(self, ctx: Context, action: tf.Tensor) -> Screened:
        state = self.contract.state("initial", self.env.initial(ctx, self.count))
        return self._step(ctx, {key: tf.identity(x) for key, x in state.items()}, action)
