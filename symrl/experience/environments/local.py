"""Collectors for environments in this process: a list of single ones, or a vector environment."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import DTypeLike

from symrl.basics.randomness import derive
from symrl.basics.spaces import old_gym_error
from symrl.basics.types import Observation, State
from symrl.errors import InvalidInputError
from symrl.experience.environments import infos, memory
from symrl.experience.environments.collecting import Collector, Outcome, Progress
from symrl.experience.environments.memory import Statistics
from symrl.experience.environments.sources import EnvSource, core, method_of
from symrl.experience.masks import NEXT_MASK
from symrl.experience.transitions import Wants, checked_reward

# An episode is rebuilt from its actions: up to this many, in this much room for all environments.
MAX_REPLAYED_ACTIONS, _ROOM_FOR_ACTIONS = 100_000, 32 * 2**20


class ListCollector(Collector):
    """Single environments, one after another.

    One that symrl made from an id is seeded at every episode, so that the seed and the actions
    rebuild it. Any other may be a robot: it is seeded once, and never has actions replayed.
    """

    envs: list[gym.Env]

    def __init__(
        self, source: EnvSource, envs: list[gym.Env], seed: int, dtype: DTypeLike, reseed: bool
    ) -> None:
        super().__init__(source, envs, len(envs), seed, dtype)
        self.statistics = [*map(Statistics, envs)]
        self._mask_methods = [method_of(env, "action_masks") for env in envs]
        self._reseed = reseed or source.id is not None
        self._seeded: set[int] = set()
        space = source.spec.action_space
        self._is_discrete = isinstance(space, gym.spaces.Discrete)
        self._records = [bytearray() for _ in envs]
        """The actions of each one's latest episode."""
        self._starts: list[list[State]] = [[] for _ in envs]
        """The statistics with which that episode began."""
        self._example = np.zeros((1, *(space.shape or ())), space.dtype)
        fitting = _ROOM_FOR_ACTIONS // (len(envs) * self._example.nbytes)
        self._most = 0 if source.id is None else min(MAX_REPLAYED_ACTIONS, fitting)

    def get_state(self) -> list[State]:
        states, example = super().get_state(), self._example[0]
        for env, (state, progress) in enumerate(zip(states, self._progress, strict=True)):
            if 0 < progress.length * example.nbytes == len(self._records[env]):
                actions = np.frombuffer(bytes(self._records[env]), example.dtype)
                state["actions"] = actions.reshape(-1, *example.shape)
                state |= {"start": self._starts[env], "total_reward": progress.total_reward}
                state["fingerprint"] = memory.fingerprint(self.envs[env])
        return states

    def _restart(self, ended: list[int]) -> None:
        for env in ended:
            seed = None
            if self._reseed or env not in self._seeded:
                seed = derive(self._seed, "episode", env, self._progress[env].episodes)
            self._records[env], self._starts[env] = bytearray(), self.statistics[env].get()
            result = self.envs[env].reset(seed=seed)
            if not (isinstance(result, tuple) and len(result) == 2 and hasattr(result[1], "keys")):
                raise old_gym_error("its reset does not return (obs, info)")
            self._seeded.add(env)
            self._begin(env, *result)

    def _asked_mask(self, env: int) -> object:
        return (ask := self._mask_methods[env]) and ask()

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        self._example, records, most = actions, self._records, self._most
        for env, simulator in enumerate(self.envs):
            action = actions[env]
            if self._progress[env].length < most:
                records[env] += action.tobytes()
            try:  # an environment may write into an array that it is given
                outcome = simulator.step(action if self._is_discrete else action.copy())
            except ValueError as error:  # a wrapper met the four values first
                if "(expected 5, got 4)" in str(error):
                    raise old_gym_error("its step returns four values") from error
                raise
            if len(outcome) != 5:
                raise old_gym_error(f"its step returns {len(outcome)} values")
            yield env, outcome

    def _rebuild(self, env: int, saved: State) -> str | None:
        """Also an episode that had ended is played again, to see whether it ends as it did."""
        name, simulator, actions = self._source.id, self.envs[env], saved["actions"]
        if name is None:
            return super()._rebuild(env, saved)
        if actions is None:
            return saved["obs"] and f"an episode was longer than {self._most:,} steps"
        self._progress[env].episodes -= 1
        self.statistics[env].set(saved.get("start", []))
        self._restart([env])
        progress, self._example = self._progress[env], actions
        for action in actions.copy():
            obs, reward, terminated, truncated, info = simulator.step(action)
            self.format.put(self._obs, env, obs)
            progress.total_reward += checked_reward(reward)
            progress.length += 1
            if terminated or truncated:
                progress.needs_reset = True
                break
            if self._masks is not None:
                self._read_mask(env, obs, info, "while its episode was played again")
        self._records[env] += actions.tobytes()
        now = None if progress.needs_reset else [leaf[env].tolist() for leaf in self._obs]
        if now != (saved["obs"] and [leaf.tolist() for leaf in saved["obs"]]):
            self._progress[env] = Progress(saved["episodes"])
            return f"{name} did not reach the saved observation from the same seed and actions"
        if progress.total_reward != saved.get("total_reward", progress.total_reward):
            return f"{name} gave other rewards for the same seed and actions"
        found = memory.fingerprint(simulator)
        for key, digest in saved.get("fingerprint", {}).items():
            if found.get(key) != digest:
                return f"{key} depends on more than the episode's seed and actions"
        return f"{name} remembers earlier episodes" if memory.keeps_its_world(simulator) else None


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


def open_collector(
    source: EnvSource, count: int, seed: int, dtype: DTypeLike, *, reseed: bool = False
) -> Collector:
    """A collector over `count` environments; `reseed` seeds every episode of any single one."""
    envs = source.open(count)
    if isinstance(envs, list):
        return ListCollector(source, envs, seed, dtype, reseed)
    return VectorCollector(source, envs, seed, dtype)
