"""Steps environments, and turns what they return into checked transitions."""

import math
import operator
import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np
from numpy.typing import DTypeLike

from symrl.basics.spaces import ObservationFormat
from symrl.basics.types import Observation, State
from symrl.errors import InvalidInputError
from symrl.experience.environments import infos
from symrl.experience.environments.layers import Env
from symrl.experience.environments.scores import score_of
from symrl.experience.environments.sources import EnvSource, core
from symrl.experience.environments.statistics import Statistics
from symrl.experience.exploration.explorers import Choice
from symrl.experience.masks import MASK, NEXT_MASK, Mask, mask_within
from symrl.experience.steps import require
from symrl.experience.transitions import (
    LARGEST_REWARD,
    Transitions,
    Wants,
    checked_outcome,
    chosen_extras,
)

_needs_reset = operator.attrgetter("needs_reset")


@dataclass(frozen=True)
class Episode:
    """A finished episode: the task's own return, its length, and the numbers in its last `info`."""

    total_reward: float
    length: int
    info: dict[str, float]


Choose = Callable[[list[np.ndarray]], Choice]
"""Turns the leaves of a batch, with a row for each environment, and any masks into actions."""
Take = Callable[[Transitions, dict[int, Episode]], None]
"""Receives one step of several environments, and the episodes that ended, by environment."""
Outcome = tuple[Observation, SupportsFloat, bool, bool, State]


@dataclass(slots=True)
class Progress:
    """Where one environment stands."""

    episodes: int = 0
    needs_reset: bool = True
    total_reward: float = 0.0
    length: int = 0


class Collector:
    """Steps all environments together. Subclasses say how to reset and step them.

    Their steps are handed on together, as columns, which an on-policy agent keeps as they are.
    """

    def __init__(
        self, source: EnvSource, envs: Sequence[Env], count: int, seed: int, dtype: DTypeLike
    ) -> None:
        self.envs, self.count = envs, count
        self.statistics: list[Statistics] = []
        """Of each environment's wrappers."""
        self._source, self._seed = source, seed
        members = [(env, i) for env in envs for i in range(count // len(envs))]
        self._scores = [score_of(env, member, source.example) for env, member in members]
        self.format = ObservationFormat(source.spec.observation_space, dtype, "observation")
        self._obs = [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self.format.fields]
        self._progress = [Progress() for _ in range(count)]
        self._indices = list(range(count))
        self._position = 0
        self.provide(Wants())

    def provide(self, wants: Wants) -> None:
        """Says, before the first step, what to keep with each."""
        self._wants, self._is_plain = wants, not (wants.extras or wants.infos)
        self._mask_fields = {x.name: x for x in wants.extras if isinstance(x, Mask)}
        mask = self._mask_fields.get(MASK)
        self._masks = None if mask is None else np.ones((self.count, mask.size), mask.dtype)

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
        if self._masks is None:
            actions, stored, extras = choose(obs)
        else:
            actions, stored, extras = choose([*obs, self._masks.copy()])
            extras = {**extras, MASK: self._masks}
        self._obs = [*map(np.ndarray.copy, obs)]
        steps = Transitions(
            obs, stored, self._obs, [0.0] * count, [False] * count, [False] * count, self._indices
        )
        episodes: dict[int, Episode] = {}
        done: list[int] = []
        outcomes = self._step(actions)
        if extras or not self._is_plain:
            steps.extras = chosen_extras(self._wants.extras, extras, count)
            steps.infos = [{}] * count if self._wants.infos else []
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
            if steps.infos:
                steps.infos[env] = infos.storable(outcome[-1])
            if self._masks is not None:
                self._note_next_mask(steps, env, outcome)
            for column in self._wants.extras:
                if column.name in chosen or column.name in self._mask_fields:
                    continue
                try:
                    require(outcome[-1], column.name)
                    steps.extras[column.name][env] = column.one(outcome[-1][column.name])
                except InvalidInputError as error:
                    raise InvalidInputError(
                        f"The info of environment {env} after step {self._position:,} does not "
                        f"give the extra {column.name!r}: {error}"
                    ) from None
            yield env, outcome

    def _note_next_mask(self, steps: Transitions, env: int, outcome: Outcome) -> None:
        obs, _, terminated, truncated, info = outcome
        kept, where = steps.extras.get(NEXT_MASK), f"at step {self._position + env + 1:,}"
        mask: np.ndarray | int = 1
        if not (terminated or truncated):
            mask = self._read_mask(env, obs, info, where)
        elif kept is not None and not terminated:
            mask = self._read_mask(env, obs, info, where, NEXT_MASK)
        if kept is not None:
            kept[env] = mask

    def _read_mask(
        self, env: int, obs: Observation, info: State, where: str, name: str = MASK
    ) -> np.ndarray:
        """From the observation, or else from `action_masks()`, or else from `info`."""
        assert self._masks is not None
        found = mask_within(obs)
        found = self._asked_mask(env) if found is None else found
        found = mask_within(info) if found is None else found
        if found is None:
            raise InvalidInputError(
                f"Environment {env} gave no action mask {where}. It needs a method "
                f"action_masks(), or {MASK!r} in its info or in its Dict observation."
            )
        try:
            self._masks[env] = mask = self._mask_fields[name].one(found)
        except InvalidInputError as error:
            raise InvalidInputError(f"Environment {env} gave a bad mask {where}: {error}") from None
        return mask

    def _asked_mask(self, env: int) -> object:
        """What the environment's `action_masks()` gives, if it has that method."""
        raise NotImplementedError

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
                episodes[env] = self._ended(env, infos.numbers(info))
                progress.needs_reset = True
            done.append(env)

    def _ended(self, env: int, numbers: dict[str, float]) -> Episode:
        progress, score = self._progress[env], self._scores[env]
        total = None if score is None else score(numbers)
        return Episode(progress.total_reward if total is None else total, progress.length, numbers)

    def abandon(self) -> None:
        """Gives up the episodes under way: every environment is reset before its next step."""
        self._progress = [Progress(progress.episodes) for progress in self._progress]

    def is_at_start(self, env: int) -> bool:
        """Whether the action being chosen is the first of the environment's episode."""
        return not self._progress[env].length

    def uses(self, env: object) -> bool:
        return any(core(env) is core(mine) for mine in self.envs)

    def close(self) -> None:
        """Closes the environments, unless they are the user's."""
        if self._source.instance is None:
            for env in self.envs:
                env.close()

    def get_state(self) -> list[State]:
        return [
            {
                "episodes": p.episodes,
                "actions": None,
                "obs": None if p.needs_reset else [leaf[env, ...] for leaf in self._obs],
                "statistics": self.statistics_of(env),
                "is_abandoned": not p.length,
            }
            for env, p in enumerate(self._progress)
        ]

    def statistics_of(self, env: int) -> list[State]:
        return self.statistics[env].get()

    def resume(self, state: list[State], statistics: list[State]) -> list[int]:
        """Goes on from a saved state, or else begins with `statistics`.

        Returns the environments whose episode had to be given up.
        """
        lost, obstacles = [], []
        for env, saved in enumerate(state[: self.count]):
            self._progress[env] = Progress(saved["episodes"])
            if saved["obs"] is not None or not saved.get("is_abandoned", True):
                obstacles.append(self._rebuild(env, saved))
            if saved["obs"] is not None and self._progress[env].needs_reset:
                lost.append(env)
        for env in range(self.count):
            own = state[env % len(state)].get("statistics", []) if state else statistics
            self._set_statistics(env, own)
        if obstacle := next(filter(None, obstacles), None):
            outcome = "New episodes begin, and the run" if lost else "The run"
            warnings.warn(
                f"The resume is not exact: {obstacle}. {outcome} may differ from an unbroken one.",
                stacklevel=2,
            )
        return lost

    def _rebuild(self, env: int, saved: State) -> str | None:
        """Brings an environment to where it stood, as far as possible. Says what is in the way."""
        return "only an environment that symrl makes from an id, and steps itself, can be rebuilt"

    def _set_statistics(self, env: int, states: list[State]) -> None:
        self.statistics[env].set(states)

    def _begin(self, env: int, obs: Observation, info: State) -> None:
        if self._masks is not None:
            self._read_mask(env, obs, info, f"on reset after step {self._position:,}")
        try:
            self.format.put(self._obs, env, obs)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"Environment {env} gave a bad value on reset after step {self._position:,}: "
                f"{error}"
            ) from None
        if score := self._scores[env]:
            score({})  # drops what a reset or an abandoned episode has paid
        self._progress[env] = Progress(self._progress[env].episodes + 1, needs_reset=False)

    def _restart(self, ended: list[int]) -> None:
        raise NotImplementedError

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        raise NotImplementedError
