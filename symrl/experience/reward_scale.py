"""The scale of rewards."""

import math
from collections.abc import Iterable

import numpy as np

from symrl.compiler.frontend.numpy_ops import as_number
from symrl.compiler.frontend.recording import Buffer, Held
from symrl.experience.transitions import ABSENT, Transitions
from symrl.utils import checks
from symrl.utils.types import MAX_ENVS, State

RECORDED, RELABELLED = -1, -2
"""In the place of an environment's number, for steps that none has just taken."""
_TYPICAL_SHARE = 0.6  # of the limit, which leaves room for values above the typical one
_SUMS = ("mean", "squares", "value_squares")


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
        self._running = Buffer.zeros((MAX_ENVS + 2, 2), np.float64)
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
        (total, value), totals = self._running.array[env].tolist(), []
        for reward, is_end, is_last in zip(rewards, terminated, lasts, strict=True):
            total, value = (self._gamma * x + float(reward) for x in (total, value))
            totals.append((total, value))
            total, value = 0.0 if is_last else total, 0.0 if is_end else value
        self._running.array[env] = total, value
        self._merge(np.array(totals), np.ones(len(totals), bool))

    def end_episode(self, env: int | None) -> None:
        self._running.array[slice(None) if env is None else env, 0] = 0

    def get_state(self) -> State:
        state: State = {"count": self._count} | dict(zip(_SUMS, self._sums.tolist(), strict=True))
        for name, totals in zip(("returns", "values"), self._running.array.T, strict=True):
            envs = [x - len(totals) * (x >= MAX_ENVS) for x in np.flatnonzero(totals).tolist()]
            state[name] = [[env, totals.item(env)] for env in envs]
        return state

    def set_state(self, state: State) -> None:
        self._count = checks.integer("count", state["count"], at_least=0)
        self._sums = [checks.number(name, state[name]) for name in _SUMS]
        self._running.set(0)
        for name, totals in zip(("returns", "values"), self._running.array.T, strict=True):
            for env, total in state[name]:
                totals[int(env)] = total

    def _merge(self, totals: np.ndarray, is_present: np.ndarray) -> None:
        """Chan's formula for the variance of two groups."""
        (mean, squares, value_squares), new = self._sums, is_present.sum()
        self._count += new
        shifts = np.where(is_present, totals[:, 0] - mean, 0)
        move = shifts.sum() / np.maximum(self._count, 1)
        squares += (shifts * (shifts - move)).sum()
        value_squares += np.where(is_present, np.square(totals[:, 1]), 0).sum()
        self._sums = np.stack([mean + move, squares, value_squares])
