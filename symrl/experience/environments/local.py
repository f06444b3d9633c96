"""The collector for single environments in this process."""

from collections.abc import Iterable

import gymnasium as gym
import numpy as np
from numpy.typing import DTypeLike

from symrl.basics.randomness import derive
from symrl.basics.spaces import old_gym_error
from symrl.basics.types import State
from symrl.experience.environments import memory
from symrl.experience.environments.collecting import Collector, Outcome, Progress
from symrl.experience.environments.sources import EnvSource, method_of
from symrl.experience.environments.statistics import Statistics
from symrl.experience.environments.vector import VectorCollector
from symrl.experience.transitions import checked_reward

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


def open_collector(
    source: EnvSource, count: int, seed: int, dtype: DTypeLike, *, reseed: bool = False
) -> Collector:
    """A collector over `count` environments; `reseed` seeds every episode of any single one."""
    envs = source.open(count)
    if isinstance(envs, list):
        return ListCollector(source, envs, seed, dtype, reseed)
    return VectorCollector(source, envs, seed, dtype)
