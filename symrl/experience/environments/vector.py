"""The collector for a Gymnasium vector environment."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import DTypeLike

from symrl.basics.randomness import derive
from symrl.basics.types import Observation, State
from symrl.errors import InvalidInputError
from symrl.experience.environments import infos
from symrl.experience.environments.collecting import Collector, Outcome
from symrl.experience.environments.memory import Statistics
from symrl.experience.environments.sources import EnvSource, core, method_of
from symrl.experience.masks import NEXT_MASK
from symrl.experience.transitions import Wants


class VectorCollector(Collector):
    """A Gymnasium vector environment, in any autoreset mode."""

    def __init__(self, source: EnvSource, envs: VectorEnv, seed: int, dtype: DTypeLike) -> None:
        super().__init__(source, [envs], envs.num_envs, seed, dtype)
        self._vector, self.statistics = envs, [Statistics(envs, i) for i in range(self.count)]
        # The attribute comes first because some versions share `metadata` between instances.
        mode = getattr(core(envs), "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._latest: list[Observation] | None = None
        self._resetting: set[int] = set()
        self._told: State = {}
        self._asked: Sequence[object] | None = None

    def provide(self, wants: Wants) -> None:
        super().provide(wants)
        self._ask: Callable[[], object] | None = None
        if self._masks is None:
            return
        vector = self.envs[0]
        self._ask = method_of(vector, "action_masks")
        if self._ask is None and method_of(self._source.example(), "action_masks"):
            self._ask = functools.partial(vector.unwrapped.call, "action_masks")  # type: ignore[union-attr]
        if self._ask and NEXT_MASK in self._mask_fields and self._mode is AutoresetMode.SAME_STEP:
            raise InvalidInputError(
                "This agent needs the mask of an episode's last observation, which action_masks() "
                "cannot give once the environment has reset. Use another autoreset_mode."
            )

    def _asked_mask(self, env: int) -> object:
        return None if self._asked is None else self._asked[env]

    def abandon(self) -> None:
        super().abandon()
        self._latest = None

    def _note(self, batch: Observation, told: State) -> list[Observation]:
        """Keeps what a step or a reset left. Returns the observations."""
        self._told, self._asked = told, cast(Sequence[object] | None, self._ask and self._ask())
        self._latest = list(gym.vector.utils.iterate(self._vector.observation_space, batch))
        return self._latest

    def _restart(self, ended: list[int]) -> None:
        if (latest := self._latest) is None:
            seed = derive(self._seed, "episode", sum(p.episodes for p in self._progress))
            latest, self._resetting = self._note(*self._vector.reset(seed=seed)), set()
        elif self._mode is AutoresetMode.DISABLED:
            mask = np.array([progress.needs_reset for progress in self._progress])
            latest = self._note(*self._vector.reset(options={"reset_mask": mask}))
        for env in ended:
            if env not in self._resetting:  # else its next step resets it, whatever the action
                self._begin(env, latest[env], infos.of_member(env, self._told))

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        batch, rewards, terminated, truncated, told = self._vector.step(actions.copy())
        for env, obs in enumerate(self._note(batch, told)):
            if env in self._resetting:
                self._resetting.remove(env)
                continue
            is_last = terminated[env] or truncated[env]
            info = infos.of_member(env, told) if is_last or not self._is_plain else {}
            if is_last:
                if self._mode is AutoresetMode.SAME_STEP:
                    obs, info = info["final_obs"], info.get("final_info", {})
                elif self._mode is AutoresetMode.NEXT_STEP:
                    self._resetting.add(env)
            yield env, (obs, rewards[env], terminated[env], truncated[env], info)
