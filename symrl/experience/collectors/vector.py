"""The collector for a Gymnasium vector environment."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import DTypeLike

from symrl.checkpoint import codec
from symrl.envs import infos
from symrl.envs.inspection import fingerprint
from symrl.envs.members import AsyncMembers, LocalMembers
from symrl.envs.sources import EnvSource, core, method_of
from symrl.envs.statistics import Statistics
from symrl.errors import InvalidInputError
from symrl.experience.collectors.base import Collector, Outcome
from symrl.experience.masks import NEXT_MASK
from symrl.experience.slots import StepSpec
from symrl.experience.transitions import ABSENT
from symrl.utils import nests
from symrl.utils.seeds import derive
from symrl.utils.types import Observation, State

# What Gymnasium, its releases before 1.0, and Stable-Baselines3 call an episode's last observation.
_FINAL = ("final_obs", "final_observation", "terminal_observation")


class VectorCollector(Collector):
    """A Gymnasium vector environment, in any autoreset mode."""

    members: LocalMembers

    def __init__(
        self, source: EnvSource, envs: VectorEnv, seed: int, dtype: DTypeLike, step_spec: StepSpec
    ) -> None:
        super().__init__(source, [envs], envs.num_envs, seed, dtype, step_spec)
        if getattr(core(envs), "batch_size", self.count) in range(1, self.count):
            raise InvalidInputError(
                "symrl steps all members of a vector environment together: make it without a "
                "batch_size below num_envs."
            )
        self._vector, self.statistics = envs, [Statistics(envs, i) for i in range(self.count)]
        self._mode, self.members = _declared_mode(envs), _members(envs, source)
        self._told_on_reset: set[str] = set()
        self._latest: list[Observation] | None = None
        self._resetting: set[int] = set()
        self._told: State = {}
        self._asked: Sequence[object] | None = None
        self._ask: Callable[[], object] | None = None
        if self.slots.mask is not None:
            self._find_masks(envs)

    def _find_masks(self, vector: VectorEnv) -> None:
        self._ask = method_of(vector, "action_masks")
        if self._ask is None and method_of(self._source.example(), "action_masks"):
            self._ask = functools.partial(vector.unwrapped.call, "action_masks")  # type: ignore[attr-defined]
        if self._mode is AutoresetMode.SAME_STEP:
            self._require_last_masks()

    def _require_last_masks(self) -> None:
        if self._ask and NEXT_MASK in self._mask_fields:
            raise InvalidInputError(
                "This agent needs the mask of an episode's last observation, which action_masks() "
                "cannot give once the environment has reset. Use another autoreset_mode."
            )

    def _asked_mask(self, env: int) -> object:
        if self.is_mixed and self.members.is_shared:  # a batch for each part
            return nests.apply(lambda rows: None if rows is None else rows[env], self._asked)
        return None if self._asked is None else self._asked[env]

    def abandon(self) -> None:
        super().abandon()
        self._latest = None

    def get_state(self) -> list[State]:
        states, told = super().get_state(), {} if self._is_plain else self._told
        told = (
            {k: x for k, x in told.items() if k not in _FINAL} if isinstance(told, dict) else told
        )
        own = [self._latest, self._resetting, self._told_on_reset, told, self._asked]
        is_whole = self.members.is_shared and self.members.snapshots[0].are_whole
        if self._latest is not None and is_whole and codec.is_data(own):
            states = [x | {"episode": self._episode_state(env)} for env, x in enumerate(states)]
            states[0] |= {"vector": copy.deepcopy(own), "fingerprint": fingerprint(self._vector)}
        return states

    def resume(self, state: list[State], statistics: list[State]) -> list[int]:
        is_whole = len(state) == self.count and state[0]["episode"] and self.members.restored
        if not (is_whole and state[0]["fingerprint"] == fingerprint(self._vector)):
            return super().resume(state, statistics)
        own = copy.deepcopy(state[0]["vector"])
        self._latest, self._resetting, self._told_on_reset, self._told, self._asked = own
        for env, saved in enumerate(state):
            self._go_on(env, saved)
            self._set_statistics(env, saved["statistics"])
        return []

    def _note(self, batch: Observation, told: State) -> list[Observation]:
        """Keeps what a step or a reset left. Returns the observations."""
        self._told, self._asked = told, cast(Sequence[object] | None, self._ask and self._ask())
        self._latest = list(gym.vector.utils.iterate(self._vector.observation_space, batch))
        return self._latest

    def _restart(self, ended: list[int]) -> None:
        if (latest := self._latest) is None:
            seed = derive(self._seed, "episode", sum(self._episodes))
            latest, self._resetting = self._note(*self._vector.reset(seed=seed)), set()
            self._told_on_reset, self.members.have_begun = {*self._info_of(0)}, True
        elif self._mode is AutoresetMode.DISABLED:
            mask = np.isin(range(self.count), ended)
            latest = self._note(*self._vector.reset(options={"reset_mask": mask}))
        for env in ended:
            if env not in self._resetting:  # else its next step resets it, whatever the action
                self._begin(env, latest[env], self._info_of(env))

    def _step(self) -> Iterable[tuple[int, Outcome]]:
        actions = self.slots.action_field.nested(self.slots.action.get())
        batch, rewards, terminated, truncated, told = self._vector.step(actions)
        for env, obs in enumerate(self._note(batch, told)):
            is_last = terminated[env] or truncated[env]
            if env in self._resetting:
                self._resetting.remove(env)
                self._columns.worker[env] = ABSENT
                if self._mode is None and (is_last or rewards[env]):  # a reset has neither
                    raise _lacks_final_obs(env)
                continue
            if is_last:
                obs, info = self._end(env, obs, np.logical_or(terminated, truncated))
            else:
                info = {} if self._is_plain else self._info_of(env)
            yield env, (obs, rewards[env], terminated[env], truncated[env], info)

    def _end(self, env: int, obs: Observation, ended: np.ndarray) -> tuple[Observation, State]:
        """The last observation and `info` of an episode, whether or not `obs` begins the next."""
        info, final = self._info_of(env), self._final_obs(env, ended)
        if self._mode is AutoresetMode.DISABLED:
            return obs, info
        if final is None and self._mode is AutoresetMode.SAME_STEP:
            raise _lacks_final_obs(env)
        if final is None or (self._mode is AutoresetMode.NEXT_STEP and _is_equal(final, obs)):
            self._resetting.add(env)
            return obs, info
        self._require_last_masks()
        if isinstance(info.get("final_info"), Mapping):
            return final, info["final_info"]
        # What a reset tells, such as ALE's lives, is already about the next episode.
        return final, {key: x for key, x in info.items() if key not in self._told_on_reset}

    def _info_of(self, env: int) -> State:
        info = infos.of_member(env, self._told, self.count)
        return {key: value for key, value in info.items() if key not in _FINAL}

    def _final_obs(self, env: int, ended: np.ndarray) -> "Observation | None":
        """Out of a list or a batch, of all members or of those that ended. None if not given."""
        told = self._told if isinstance(self._told, Mapping) else self._told[env]
        name = next((name for name in _FINAL if told.get(name) is not None), None)
        if name is None or told is not self._told:
            return None if name is None else told[name]
        if f"_{name}" in told and not told[f"_{name}"][env]:
            return None
        finals = told[name]
        if isinstance(finals, tuple) and not self.format.is_nested:
            finals = [*finals]

        def own(rows: Sequence[object]) -> object:
            if infos.rows_in(rows) not in (self.count, ended.sum()):
                raise InvalidInputError(f"info[{name!r}] needs a row for each environment.")
            return rows[env if len(rows) == self.count else ended[:env].sum()]

        return nests.apply(own, finals)


def _members(vector: VectorEnv, source: EnvSource) -> LocalMembers:
    if isinstance(inner := core(vector), gym.vector.AsyncVectorEnv):
        return AsyncMembers(inner, source.example)
    if isinstance(inner, gym.vector.SyncVectorEnv):
        return LocalMembers(inner.envs, vector.num_envs)
    return LocalMembers([vector], vector.num_envs, is_shared=True)


def _declared_mode(envs: VectorEnv) -> AutoresetMode | None:
    # The attribute comes first because some versions share `metadata` between instances.
    mode = getattr(core(envs), "autoreset_mode", None)
    if mode is None and envs.metadata is not VectorEnv.metadata:  # ALE writes into the base's
        mode = envs.metadata.get("autoreset_mode")
    try:
        return None if mode is None else AutoresetMode(mode)
    except ValueError:
        raise InvalidInputError(
            f"autoreset_mode must be a gymnasium.vector.AutoresetMode, got {mode!r:.80}."
        ) from None


def _is_equal(one: Observation, other: Observation) -> bool:
    return all(np.array_equal(x, nests.pick(other, path)) for path, x in nests.leaves(one))


def _lacks_final_obs(env: int) -> InvalidInputError:
    return InvalidInputError(
        f"Environment {env} resets within an episode's last step, and its last observation is "
        "lost. Have it put that in info['final_obs']; or have it reset in the next step, and say "
        "so with metadata['autoreset_mode'] = AutoresetMode.NEXT_STEP."
    )
