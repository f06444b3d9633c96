"""Greedy episodes, scored by their raw rewards."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from symrl.basics import checks
from symrl.basics.randomness import check_seed, derive
from symrl.basics.types import Observation, State
from symrl.errors import UsageError
from symrl.experience.environments.collecting import Collector, Episode
from symrl.experience.environments.local import open_collector
from symrl.experience.environments.sources import Environment, EnvSource, is_makeable
from symrl.experience.exploration.explorers import Choice
from symrl.experience.transitions import Transitions

MAX_EPISODE_STEPS = 200_000


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The return and length of each episode, and the means of the numbers in their last `info`."""

    returns: np.ndarray
    lengths: np.ndarray
    info: dict[str, float] = field(default_factory=dict)

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        return f"{self.mean:.1f} ± {self.std:.1f} over {len(self.returns)} episodes"


def evaluate(
    agent: Any, env: Environment, *, episodes: int = 10, seed: int | None = 0
) -> Evaluation:
    """Plays `episodes` with `agent.predict`. The same seed gives the same starting states."""
    episodes, seed = checks.integer("episodes", episodes), check_seed(seed)
    wrappers = getattr(agent, "wrappers", None) if is_makeable(env) else None
    collector = open_evaluation(EnvSource(env, None, wrappers), seed)
    try:
        return play(agent.predict, collector, episodes, getattr(agent, "wrapper_statistics", []))
    finally:
        collector.close()


def open_evaluation(source: EnvSource, seed: int) -> Collector:
    return open_collector(source, 1, derive(seed, "evaluation"), np.float64, reseed=True)


def play(
    predict: Callable[[Observation], ArrayLike],
    collector: Collector,
    episodes: int,
    statistics: list[State],
) -> Evaluation:
    """`statistics` are those of the training's wrappers, which the collector's then keep to."""
    with contextlib.ExitStack() as stack:
        for own in collector.statistics:
            stack.enter_context(own.frozen_at(statistics))
        return _play(predict, collector, episodes)


def _play(
    predict: Callable[[Observation], ArrayLike], collector: Collector, episodes: int
) -> Evaluation:
    # Each member of a vector environment has a quota, or short episodes would count too often.
    quota = collections.Counter(i % collector.count for i in range(episodes))
    finished: list[Episode] = []
    waited = position = 0

    def choose(leaves: list[np.ndarray]) -> Choice:
        actions = np.array([predict(obs) for obs in collector.format.rows(leaves)])
        return actions, actions, {}

    def take(steps: Transitions, ended: dict[int, Episode]) -> None:
        nonlocal waited, position
        position += len(steps)
        for env, episode in ended.items():
            if quota[env]:
                quota[env] -= 1
                finished.append(episode)
                waited = 0

    while len(finished) < episodes:
        waited += 1
        collector.collect(choose, take, position)
        if waited == MAX_EPISODE_STEPS:
            raise UsageError(
                f"An evaluation episode has not ended after {waited:,} steps. "
                "Wrap the environment in gymnasium.wrappers.TimeLimit."
            )
    returns = np.array([episode.total_reward for episode in finished])
    return Evaluation(
        returns, np.array([episode.length for episode in finished]), mean_info(finished)
    )


def mean_info(episodes: Iterable[Episode]) -> dict[str, float]:
    values = collections.defaultdict(list)
    for episode in episodes:
        for key, value in episode.info.items():
            values[key].append(value)
    return {key: float(np.mean(numbers)) for key, numbers in values.items()}
