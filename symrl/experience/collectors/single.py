"""The collector for single environments in this process."""

import collections
import itertools
import operator
from collections.abc import Iterable

import gymnasium as gym
import numpy as np
from numpy.typing import DTypeLike

from symrl.envs import inspection
from symrl.envs.members import LocalMembers
from symrl.envs.sources import EnvSource, method_of
from symrl.envs.statistics import Statistics
from symrl.experience.collectors.base import Collector, Outcome
from symrl.experience.collectors.graph import GraphCollector
from symrl.experience.collectors.vector import VectorCollector
from symrl.experience.slots import StepSpec
from symrl.experience.step_checks import checked_reward
from symrl.utils.seeds import derive
from symrl.utils.spaces import old_gym_error
from symrl.utils.types import State

# An episode is rebuilt from its actions: up to this many, in this much room for all environments.
MAX_REPLAYED_ACTIONS, _ROOM_FOR_ACTIONS = 100_000, 32 * 2**20
_step_of = operator.attrgetter("step")


class ListCollector(Collector):
    """Single environments, one after another.

    One that symrl made from an id is seeded at every episode, so that the seed and the actions
    rebuild it. Any other may be a robot: it is seeded once, and never has actions replayed.
    """

    envs: list[gym.Env]
    members: LocalMembers

    def __init__(
        self,
        source: EnvSource,
        envs: list[gym.Env],
        seed: int,
        dtype: DTypeLike,
        step_spec: StepSpec,
        reseed: bool,
    ) -> None:
        super().__init__(source, envs, len(envs), seed, dtype, step_spec)
        self.statistics = [*map(Statistics, envs)]
        self.members = LocalMembers(envs, len(envs), graph=source.shared)
        self._mask_methods = [method_of(env, "action_masks") for env in envs]
        self._reseed = reseed or source.id is not None
        self._seeded: set[int] = set()
        self._starts: list[list[State]] = [[] for _ in envs]
        """The statistics with which each one's latest episode began."""
        self._actions = self.slots.action.array
        fitting = _ROOM_FOR_ACTIONS // self._actions.nbytes
        self._most = 0 if source.id is None else min(MAX_REPLAYED_ACTIONS, fitting)
        self._history: collections.deque[bytes] = collections.deque(maxlen=self._most)
        """The actions of the latest steps of all."""

    def step(self) -> bool:
        try:
            return super().step()
        except ValueError as error:
            if "(expected 5, got 4)" in str(error):
                raise old_gym_error("its step returns four values") from error
            raise

    def get_state(self) -> list[State]:
        states, history = super().get_state(), self._past_actions()
        for env, (state, length) in enumerate(zip(states, self._lengths.tolist(), strict=True)):
            if 0 < length <= len(history):
                state |= {"actions": history[-length:, env], "start": self._starts[env]}
                state["total_reward"] = self.slots.returns.array.item(env)
            if length and self.members.snapshots[env].are_whole:
                state["episode"] = self._episode_state(env)
            if state["episode"] or state["actions"] is not None:
                state["fingerprint"] = inspection.fingerprint(self.envs[env])
        return states

    def abandon(self) -> None:
        super().abandon()
        self._seeded.clear()  # an evaluation may have seeded them, and alike each time

    def resume(self, state: list[State], statistics: list[State]) -> list[int]:
        played = {
            env: x["actions"]
            for env, x in enumerate(state[: self.count])
            if x["actions"] is not None
        }
        longest = max(map(len, played.values()), default=0)
        history = np.zeros((longest, *self._actions.shape), self._actions.dtype)
        for env, actions in played.items():
            history[longest - len(actions) :, env] = actions
        self._history.extend(map(np.ndarray.tobytes, history))
        return super().resume(state, statistics)

    def _past_actions(self) -> np.ndarray:
        """Of as many steps as the longest episode under way has."""
        rows = itertools.islice(reversed(self._history), self._lengths.max())
        flat = np.frombuffer(b"".join(rows), self._actions.dtype)
        return flat.reshape(-1, *self._actions.shape)[::-1]

    def _restart(self, ended: list[int]) -> None:
        for env in ended:
            seed = None
            if self._reseed or env not in self._seeded:
                seed = derive(self._seed, "episode", env, self._episodes[env])
            self._starts[env] = self.statistics[env].get()
            result = self.envs[env].reset(seed=seed)
            if not (isinstance(result, tuple) and len(result) == 2 and hasattr(result[1], "keys")):
                raise old_gym_error("its reset does not return (obs, info)")
            self._seeded.add(env)
            self._begin(env, *result)
        self.members.have_begun = True

    def _asked_mask(self, env: int) -> object:
        return (ask := self._mask_methods[env]) and ask()

    def _step(self) -> Iterable[tuple[int, Outcome]]:
        actions = self._actions.copy()  # an environment may keep its row, or write into it
        self._history.append(actions.tobytes())
        return enumerate(map(operator.call, map(_step_of, self.envs), self._each(actions)))

    def _each(self, actions: np.ndarray) -> Iterable[object]:
        return map(self.slots.action_field.nested, actions) if self.is_mixed else actions

    def _rebuild(self, env: int, saved: State) -> str | None:
        """By its actions, since `get_state` may hold no more than a level, and then by that."""
        obstacle = self._replay(env, saved)
        if (snapshot := self.members.restored.get(env)) is not None:
            self.members.snapshots[env].restore(snapshot)
            if saved["episode"] is not None and self.members.snapshots[env].are_whole:
                self._go_on(env, saved)
                self._seeded.add(env)
                obstacle = None
        if obstacle or "fingerprint" not in saved:
            return obstacle
        found = inspection.fingerprint(self.envs[env])
        for key, digest in saved["fingerprint"].items():
            if found.get(key) != digest:
                return f"{key} depends on more than the seed, the actions and any get_state"
        is_haunted = inspection.keeps_its_world(self.envs[env])
        return f"{self._source.id} remembers earlier episodes" if is_haunted else None

    def _replay(self, env: int, saved: State) -> str | None:
        """Also an episode that had ended is played again, to see whether it ends as it did."""
        name, simulator, actions = self._source.id, self.envs[env], saved["actions"]
        if name is None:
            return super()._rebuild(env, saved)
        if actions is None:
            return (
                saved["obs"]
                and f"an episode was longer than {self._most:,} steps, or ran on a worker"
            )
        self._episodes[env] -= 1
        self.statistics[env].set(saved["start"])
        self._restart([env])
        returns = self.slots.returns.array
        for action in self._each(actions.copy()):
            obs, reward, terminated, truncated, info = simulator.step(action)
            self.format.put(self._obs, env, obs)
            returns[env] += checked_reward(reward)
            self._lengths[env] += 1
            if terminated or truncated:
                self._waiting.add(env)
                break
            if self.slots.mask is not None:
                self._read_mask(env, obs, info, "while its episode was played again")
            for column in (x for x in self._told_extras() if x.name in self._shown[env]):
                self._shown[env][column.name] = self._extra(env, column, info)
        now, then = (x and [y.tolist() for y in x] for x in (self._observation(env), saved["obs"]))
        if now != then:
            self._waiting.add(env)
            self._lengths[env] = 0
            return f"{name} did not reach the saved observation from the same seed and actions"
        if saved["total_reward"] not in (None, returns[env]):
            return f"{name} gave other rewards for the same seed and actions"
        return None


def open_collector(
    source: EnvSource,
    count: int,
    seed: int,
    dtype: DTypeLike,
    step_spec: StepSpec,
    *,
    reseed: bool = False,
) -> Collector:
    """A collector over `count` environments; `reseed` seeds every episode of any single one."""
    if source.graph is not None:
        return GraphCollector(source, source.graph, count, seed, dtype, step_spec)
    envs = source.open(count)
    if isinstance(envs, list):
        return ListCollector(source, envs, seed, dtype, step_spec, reseed)
    return VectorCollector(source, envs, seed, dtype, step_spec)
