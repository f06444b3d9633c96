"""The scale of rewards."""

import math
from collections.abc import Iterable

import numpy as np

from symrl.compiler.frontend.numpy_ops import as_number
from symrl.compiler.frontend.recording import Held
from symrl.experience.lanes import Lanes
from symrl.experience.transitions import ABSENT, Transitions
from symrl.utils import checks
from symrl.utils.types import State

RECORDED, RELABELLED = -1, -2
"""In the place of an environment's number, for steps that none has just taken."""
_TYPICAL_SHARE = 0.6  # of the limit, which leaves room for values above the typical one
_SUMS = ("mean", "squares", "value_squares")
_TOTALS = ("returns", "values")


class RewardScale:
    """The deviation of the running discounted return, over all steps so far.

    It has no epsilon and no prior, either of which would tie it to one unit of reward.
    """

    _count = Held[int](np.int64)
    _sums = Held[np.ndarray](np.float64)

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self.limit = math.inf
        """What scaled values must stay within, for a critic that cannot go beyond."""
        self._running = Lanes((2,), np.float64)
        """Each environment's return, and one that goes on through time limits, as values do."""
        self.reset()

    def reset(self) -> None:
        self._count, self._sums = 0, np.zeros(len(_SUMS))

    @property
    def value(self) -> float:
        """What to divide rewards by: at least a hundredth of the mean, should returns not vary."""
        spread, size = np.sqrt(self._sums[1:] / np.maximum(self._count, 1))
        least = np.maximum(abs(self._sums[0]) / 100, size / (_TYPICAL_SHARE * self.limit))
        scale = np.maximum(spread, least)
        return as_number(scale + (scale == 0))

    def observe(self, steps: Transitions) -> None:
        """One step of each of several environments."""
        totals = self._gamma * self._running.rows(steps.worker) + steps.reward[:, None]
        self._merge(totals, steps.worker != ABSENT)
        ends = np.stack([steps.is_last, steps.terminated], axis=1)
        self._running.put(steps.worker, np.where(ends, 0.0, totals))

    def observe_series(
        self, env: int, rewards: Iterable[float], terminated: Iterable[bool], lasts: Iterable[bool]
    ) -> None:
        """Consecutive steps of one environment."""
        (total, value), totals = self._running[env].tolist(), []
        for reward, is_end, is_last in zip(rewards, terminated, lasts, strict=True):
            total, value = (self._gamma * x + float(reward) for x in (total, value))
            totals.append((total, value))
            total, value = 0.0 if is_last else total, 0.0 if is_end else value
        self._running[env] = total, value
        self._merge(np.array(totals), np.ones(len(totals), bool))

    def end_episode(self, env: int | None) -> None:
        for one in dict(self._running.items()) if env is None else [env]:
            self._running[one][0] = 0

    def get_state(self) -> State:
        state: State = {"count": self._count} | dict(zip(_SUMS, self._sums.tolist(), strict=True))
        for place, name in enumerate(_TOTALS):
            state[name] = [[env, x.item(place)] for env, x in self._running.items() if x[place]]
        return state

    def set_state(self, state: State) -> None:
        self._count = checks.integer("count", state["count"], at_least=0)
        self._sums = [checks.number(name, state[name]) for name in _SUMS]
        for env, _ in self._running.items():
            self._running[env] = 0
        for place, name in enumerate(_TOTALS):
            for env, total in state[name]:
                (row := self._running[int(env)])[place] = total
                self._running[int(env)] = row

    def _merge(self, totals: np.ndarray, is_present: np.ndarray) -> None:
        """Chan's formula for the variance of two groups."""
        (mean, squares, value_squares), new = self._sums, is_present.sum()
        self._count += new
        shifts = np.where(is_present, totals[:, 0] - mean, 0)
        move = shifts.sum() / np.maximum(self._count, 1)
        squares += (shifts * (shifts - move)).sum()
        value_squares += np.where(is_present, np.square(totals[:, 1]), 0).sum()
        self._sums = np.stack([mean + move, squares, value_squares])
