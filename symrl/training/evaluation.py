"""Greedy episodes, scored by their raw rewards."""

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from symrl.envs.sources import Environment, EnvSource, is_makeable
from symrl.errors import UsageError
from symrl.experience.collectors.base import Collector, Episode
from symrl.experience.collectors.single import open_collector
from symrl.experience.masks import NEXT_MASK, Mask
from symrl.experience.slots import StepSpec
from symrl.experience.transitions import Transitions, concatenated
from symrl.training.players import player_of
from symrl.utils import checks
from symrl.utils.seeds import check_seed, derive
from symrl.utils.types import State

MAX_EPISODE_STEPS = 200_000


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores of N greedy episodes.

    Args:
        returns, lengths: The return and the number of steps of each episode, `(N,)`.
        info: The means of the numbers in the episodes' last `info`.
        success_rate: The share of episodes whose last `info` has a true `is_success`, or None if
            none has that key.
    """

    returns: np.ndarray
    lengths: np.ndarray
    info: dict[str, float] = field(default_factory=dict)
    success_rate: float | None = None
    """The share of episodes whose last `info` has a true `is_success`, if any has that key."""

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    def __repr__(self) -> str:
        success = "" if self.success_rate is None else f", {self.success_rate:.0%} successful"
        return f"{self.mean:.1f} ± {self.std:.1f} over {len(self.returns)} episodes{success}"


def evaluate(
    agent: Any, env: Environment, *, episodes: int = 10, seed: int | None = 0
) -> Evaluation:
    """Plays greedy episodes, and returns their `Evaluation`.

    Args:
        agent: Any object with `predict`, such as an agent or a policy.
        env: An id, an Env, a VectorEnv, or a function that makes an Env.
        episodes: How many to play.
        seed: The same seed gives the same starting states.
    """
    episodes, seed = checks.integer("episodes", episodes), check_seed(seed)
    wrappers = getattr(agent, "wrappers", None) if is_makeable(env) else None
    mask = getattr(getattr(agent, "policy", agent), "mask_field", None)
    collector = open_evaluation(EnvSource(env, None, wrappers), seed, mask, is_kept=False)
    try:
        return play(agent, collector, episodes, getattr(agent, "wrapper_statistics", []))
    finally:
        collector.close()


def open_evaluation(source: EnvSource, seed: int, mask: Mask | None, *, is_kept: bool) -> Collector:
    """A recording also has the masks after its steps, which Q-learning needs, and the infos."""
    masks = [mask] if mask else []
    if mask and is_kept:
        masks.append(Mask(mask.action_space, NEXT_MASK))
    step_spec = StepSpec(masks, is_kept)
    return open_collector(source, 1, derive(seed, "evaluation"), np.float64, step_spec, reseed=True)


def play(
    agent: object,
    collector: Collector,
    episodes: int,
    statistics: list[State],
    kept: list[Transitions] | None = None,
) -> Evaluation:
    """`statistics` are those of the training's wrappers, which the collector's then keep to.

    `kept` receives the steps of each episode.
    """
    with contextlib.ExitStack() as stack:
        for own in collector.statistics:
            stack.enter_context(own.frozen_at(statistics))
        return _play(agent, collector, episodes, kept)


def _play(
    agent: object,
    collector: Collector,
    episodes: int,
    kept: list[Transitions] | None,
) -> Evaluation:
    # Each member of a vector environment has a quota, or short episodes would count too often.
    quota = collections.Counter(i % collector.count for i in range(episodes))
    finished: list[Episode] = []
    running: dict[int, list[Transitions]] = collections.defaultdict(list)
    slots, waited, needs_reset = collector.slots, 0, True
    players = [player_of(agent) for _ in range(collector.count)]

    while len(finished) < episodes:
        waited += 1
        if needs_reset:
            collector.restart(slots.position)
            for env in np.flatnonzero(slots.lengths.array == 0).tolist():
                players[env].reset()
        slots.look()
        leaves = slots.seen()
        rows, masks = slots.format.rows(leaves), leaves[len(slots.latest) :]
        actions = np.array(
            [slots.action_field.flat(x) for x in map(operator.call, players, rows, *masks)]
        )
        slots.choose(actions, actions)
        needs_reset = collector.step()
        collector.accept()
        if kept is not None:
            steps = dataclasses.replace(slots.steps(), action=slots.action.get()).present()
            for row, env in enumerate(steps.worker.tolist()):
                running[env].append(steps.rows([row]))
        for env, episode in collector.take_episodes().items():
            played = running.pop(env, [])
            if quota[env]:
                if kept is not None:
                    kept.append(concatenated(played))
                quota[env] -= 1
                finished.append(episode)
                waited = 0
        if waited == MAX_EPISODE_STEPS:
            raise UsageError(
                f"An evaluation episode has not ended after {waited:,} steps. "
                "Wrap the environment in gymnasium.wrappers.TimeLimit."
            )
    returns = np.array([episode.total_reward for episode in finished])
    lengths = np.array([episode.length for episode in finished])
    return Evaluation(returns, lengths, mean_info(finished), success_rate(finished))


def success_rate(episodes: Iterable[Episode]) -> float | None:
    """Gymnasium-Robotics' mazes call it `success`. An episode without either key has failed."""
    told = [x.info.get("is_success", x.info.get("success")) for x in episodes]
    return None if all(x is None for x in told) else sum(map(bool, told)) / len(told)


def mean_info(episodes: Iterable[Episode]) -> dict[str, float]:
    values = collections.defaultdict(list)
    for episode in episodes:
        for key, value in episode.info.items():
            values[key].append(value)
    return {key: float(np.mean(numbers)) for key, numbers in values.items()}
