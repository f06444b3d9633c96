"""Steps environments, and turns what they return into checked transitions."""

import collections
import math
import operator
import warnings
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from symrl.basics.fields import Column
from symrl.basics.randomness import derive
from symrl.basics.spaces import ObservationFormat, old_gym_error
from symrl.errors import InvalidInputError
from symrl.experience.environments.sources import EnvSource, core
from symrl.experience.exploration.explorers import Choice
from symrl.experience.steps import require
from symrl.experience.transitions import (
    LARGEST_REWARD,
    Transitions,
    checked_outcome,
    checked_reward,
    chosen_extras,
)

# An episode is rebuilt from its actions. Beyond this many, they are no longer kept.
MAX_REPLAYED_ACTIONS = 100_000
_needs_reset = operator.attrgetter("needs_reset")


@dataclass(frozen=True)
class Episode:
    """A finished episode: its raw return, its length, and the numbers in its last `info`."""

    total_reward: float
    length: int
    info: dict[str, float]


Choose = Callable[[list[np.ndarray]], Choice]
"""Turns the leaves of a batch, with a row for each environment, into actions."""
Take = Callable[[Transitions, dict[int, Episode]], None]
"""Receives one step of several environments, and the episodes that ended, by environment."""
Outcome = tuple[Any, Any, Any, Any, Any]


@dataclass(slots=True)
class _Progress:
    """Where one environment stands."""

    episodes: int = 0
    needs_reset: bool = True
    total_reward: float = 0.0
    length: int = 0
    actions: collections.deque[Any] = field(default_factory=lambda: collections.deque(maxlen=0))
    """The episode's newest actions, if it can be rebuilt from them."""


class Collector:
    """Steps all environments together. Subclasses say how to reset and step them.

    Their steps are handed on together, as columns, which an on-policy agent keeps as they are.
    """

    def __init__(self, source: EnvSource, envs: Any, count: int, seed: int, dtype: Any) -> None:
        self.envs, self.count = envs, count
        self._source, self._seed = source, seed
        self.format = ObservationFormat(source.spec.observation_space, dtype, "observation")
        self._obs = [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self.format.fields]
        self._progress = [_Progress() for _ in range(count)]
        self._indices = list(range(count))
        self._position = 0
        self.extras: Sequence[Column] = ()
        """Kept with each step: from the choice if it has them, and else from the step's `info`."""

    def collect(self, choose: Choose, take: Take, position: int) -> None:
        """One step of each environment, after the run's first `position` steps.

        If one fails, `take` still gets the steps before it.
        """
        self._position = position
        # Transitions keep the arrays of observations, so every change is made in a copy.
        if any(map(_needs_reset, self._progress)):
            self._obs = [leaf.copy() for leaf in self._obs]
            self._restart([env for env, one in enumerate(self._progress) if one.needs_reset])
        obs, count = self._obs, self.count
        actions, stored, extras = choose(obs)
        self._obs = [*map(np.ndarray.copy, obs)]
        steps = Transitions(
            obs, stored, self._obs, [0.0] * count, [False] * count, [False] * count, self._indices
        )
        episodes: dict[int, Episode] = {}
        done: list[int] = []
        outcomes = self._step(actions)
        if self.extras or extras:
            steps.extras = chosen_extras(self.extras, extras, count)
            outcomes = self._noting_infos(steps, extras, outcomes)
        try:
            self._fill(steps, episodes, done, outcomes)
        finally:
            if done:
                take(steps if len(done) == count else steps.rows(done), episodes)

    def _noting_infos(
        self, steps: Transitions, chosen: Container[str], outcomes: Iterable[tuple[int, Outcome]]
    ) -> Iterable[tuple[int, Outcome]]:
        for env, outcome in outcomes:
            for column in (column for column in self.extras if column.name not in chosen):
                try:
                    require(outcome[-1], column.name)
                    steps.extras[column.name][env] = column.one(outcome[-1][column.name])
                except InvalidInputError as error:
                    raise InvalidInputError(
                        f"The info of environment {env} after step {self._position:,} does not "
                        f"give the extra {column.name!r}: {error}"
                    ) from None
            yield env, outcome

    def _fill(
        self,
        steps: Transitions,
        episodes: dict[int, Episode],
        done: list[int],
        outcomes: Iterable[tuple[int, Outcome]],
    ) -> None:
        """Checks each outcome into its row, and adds the row to `done`."""
        batch, rewards = steps.next_obs[0], steps.reward
        dtype = batch.dtype
        shape = None if self.format.is_nested else self.format.fields[0].short_shape
        for env, (obs, reward, terminated, truncated, info) in outcomes:
            progress = self._progress[env]
            # The usual step passes one test, since the calls of the full checks slow PPO.
            if (
                terminated is truncated is False
                and type(obs) is np.ndarray
                and obs.dtype is dtype
                and obs.shape == shape
                and isinstance(reward, float)
                and -LARGEST_REWARD < (reward := float(reward)) < LARGEST_REWARD
                and math.isfinite(sum(obs.tolist()))
            ):
                batch[env], is_last = obs, False
            else:
                try:
                    self.format.put(steps.next_obs, env, obs)
                    reward, terminated, is_last = checked_outcome(reward, terminated, truncated)
                except InvalidInputError as error:
                    total = self._position + len(done) + 1
                    where = f"at step {total:,} (step {progress.length + 1:,} of its episode)"
                    raise InvalidInputError(
                        f"Environment {env} gave a bad value {where}: {error}"
                    ) from None
            rewards[env] = reward
            progress.total_reward += reward
            progress.length += 1
            if is_last:
                steps.terminated[env], steps.is_last[env] = terminated, True
                episodes[env] = Episode(progress.total_reward, progress.length, _numbers(info))
                self._progress[env] = _Progress(progress.episodes)
            done.append(env)

    def abandon(self) -> None:
        """Gives up the episodes under way: every environment is reset before its next step."""
        self._progress = [_Progress(progress.episodes) for progress in self._progress]

    def uses(self, env: Any) -> bool:
        return any(core(env) is core(mine) for mine in self._all())

    def close(self) -> None:
        """Closes the environments, unless they are the user's."""
        if self._source.instance is None:
            for env in self._all():
                env.close()

    def get_state(self) -> list[dict[str, Any]]:
        return [
            {
                "episodes": p.episodes,
                "actions": np.array(p.actions) if 0 < p.length == len(p.actions) else None,
                "obs": None if p.needs_reset else [leaf[env, ...] for leaf in self._obs],
            }
            for env, p in enumerate(self._progress)
        ]

    def resume(self, state: list[Mapping[str, Any]]) -> list[int]:
        """Goes on from a saved state. Returns the environments whose episode had to be given up."""
        lost = []
        for env, saved in enumerate(state[: len(self._progress)]):
            self._progress[env] = _Progress(saved["episodes"])
            if saved["obs"] is not None and not self._rebuild(env, saved):
                self._progress[env] = _Progress(saved["episodes"])
                lost.append(env)
        return lost

    def _rebuild(self, env: int, saved: Mapping[str, Any]) -> bool:
        return False

    def _begin(self, env: int, obs: Any) -> None:
        progress = self._progress[env]
        try:
            self.format.put(self._obs, env, obs)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"Environment {env} gave a bad value on reset after step {self._position:,}: "
                f"{error}"
            ) from None
        progress.episodes += 1
        progress.needs_reset = False

    def _all(self) -> list[Any]:
        raise NotImplementedError

    def _restart(self, ended: list[int]) -> None:
        raise NotImplementedError

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        raise NotImplementedError


class ListCollector(Collector):
    """Single environments, one after another.

    One that symrl made from an id is seeded at every episode, so that the seed and the actions
    rebuild it. Any other may be a robot: it is seeded once, and never has actions replayed.
    """

    def __init__(
        self, source: EnvSource, envs: list[Any], seed: int, dtype: Any, reseed: bool
    ) -> None:
        super().__init__(source, envs, len(envs), seed, dtype)
        self._reseed = reseed or source.id is not None
        self._seeded: set[int] = set()
        self._is_discrete = isinstance(source.spec.action_space, gym.spaces.Discrete)

    def _all(self) -> list[Any]:
        return self.envs

    def _restart(self, ended: list[int]) -> None:
        for env in ended:
            self._reset(env)

    def _reset(self, env: int) -> None:
        progress, seed = self._progress[env], None
        if self._reseed or env not in self._seeded:
            seed = derive(self._seed, "episode", env, progress.episodes)
        result = self.envs[env].reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise old_gym_error("its reset does not return (obs, info)")
        self._seeded.add(env)
        self._begin(env, result[0])
        if self._source.id is not None:
            progress.actions = collections.deque(maxlen=MAX_REPLAYED_ACTIONS)

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        for env, simulator in enumerate(self.envs):
            self._progress[env].actions.append(action := actions[env])
            try:  # an environment may write into an array that it is given
                outcome = simulator.step(action if self._is_discrete else action.copy())
            except ValueError as error:  # a wrapper met the four values first
                if "(expected 5, got 4)" in str(error):
                    raise old_gym_error("its step returns four values") from error
                raise
            if len(outcome) != 5:
                raise old_gym_error(f"its step returns {len(outcome)} values")
            yield env, outcome

    def _rebuild(self, env: int, saved: Mapping[str, Any]) -> bool:
        if self._source.id is None or saved["actions"] is None:
            return False
        progress = self._progress[env]
        progress.episodes -= 1
        self._reset(env)
        ended = False
        for action in saved["actions"].copy():
            obs, reward, terminated, truncated, _ = self.envs[env].step(action)
            self.format.put(self._obs, env, obs)
            progress.total_reward += checked_reward(reward)
            if ended := terminated or truncated:
                break
        progress.actions.extend(saved["actions"].copy())
        progress.length = len(saved["actions"])
        reached = zip(self._obs, saved["obs"], strict=True)
        if not ended and all(np.array_equal(got[env], wanted) for got, wanted in reached):
            return True
        warnings.warn(
            f"{self._source.id} did not reach the saved observation from the same seed and "
            "actions, so a new episode begins and the run will differ from an unbroken one.",
            stacklevel=2,
        )
        return False


class VectorCollector(Collector):
    """A Gymnasium vector environment, in any autoreset mode."""

    def __init__(self, source: EnvSource, envs: Any, seed: int, dtype: Any) -> None:
        super().__init__(source, envs, envs.num_envs, seed, dtype)
        # The attribute comes first because some versions share `metadata` between instances.
        mode = getattr(core(envs), "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._latest: list[Any] | None = None
        self._resetting: set[int] = set()

    def abandon(self) -> None:
        super().abandon()
        self._latest = None

    def _all(self) -> list[Any]:
        return [self.envs]

    def _rows(self, batch: Any) -> list[Any]:
        return list(gym.vector.utils.iterate(self.envs.observation_space, batch))

    def _restart(self, ended: list[int]) -> None:
        if self._latest is None:
            seed = derive(self._seed, "episode", sum(p.episodes for p in self._progress))
            self._latest, self._resetting = self._rows(self.envs.reset(seed=seed)[0]), set()
        elif self._mode is AutoresetMode.DISABLED:
            mask = np.array([progress.needs_reset for progress in self._progress])
            self._latest = self._rows(self.envs.reset(options={"reset_mask": mask})[0])
        for env in ended:
            if env not in self._resetting:  # else its next step resets it, whatever the action
                self._begin(env, self._latest[env])

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        batch, rewards, terminated, truncated, infos = self.envs.step(actions.copy())
        self._latest = self._rows(batch)
        for env, obs in enumerate(self._latest):
            if env in self._resetting:
                self._resetting.remove(env)
                continue
            info, is_last = infos, terminated[env] or truncated[env]
            if is_last:
                if self._mode is AutoresetMode.SAME_STEP:
                    obs, info = infos["final_obs"][env], infos.get("final_info", {})
                elif self._mode is AutoresetMode.NEXT_STEP:
                    self._resetting.add(env)
            info = _info_of(env, info) if is_last or self.extras else {}
            yield env, (obs, rewards[env], terminated[env], truncated[env], info)


def open_collector(
    source: EnvSource, count: int, seed: int, dtype: Any, *, reseed: bool = False
) -> Collector:
    """A collector over `count` environments; `reseed` seeds every episode of any single one."""
    envs = source.open(count)
    if isinstance(envs, list):
        return ListCollector(source, envs, seed, dtype, reseed)
    return VectorCollector(source, envs, seed, dtype)


def _info_of(env: int, infos: Mapping[str, Any]) -> dict[str, Any]:
    """One environment's part of a vector environment's `info`."""
    return {
        key: values[env]
        for key, values in infos.items()
        if isinstance(values, np.ndarray) and f"_{key}" in infos and infos[f"_{key}"][env]
    }


def _numbers(info: Any) -> dict[str, float]:
    items = info.items() if isinstance(info, Mapping) else ()
    scalars = int | float | np.bool_ | np.integer | np.floating
    return {str(k): float(v) for k, v in items if isinstance(v, scalars) and math.isfinite(v)}
