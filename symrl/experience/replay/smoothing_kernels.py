"""The maths of reward smoothing, on float64 rewards: a whole episode, or one step after another."""

import functools
import itertools
import math
from collections.abc import MutableSequence
from typing import Protocol

import numpy as np

UNIFORM_KINDS = ("uniform", "uniform_before", "uniform_after")


class Kernel(Protocol):
    """`rewards` has what `next` left of earlier steps, then the `waiting` ones, yet unsmoothed."""

    lag: int
    """Once this many steps follow one, neither a reward nor the episode's end can change it."""

    def next(self, rewards: MutableSequence[float], waiting: int) -> float:
        """The first that waits, smoothed, if `waiting > lag`. Forgets what no later step needs."""

    def rest(self, rewards: np.ndarray, waiting: int) -> np.ndarray:
        """All that wait, smoothed, since the episode ends here."""


@functools.lru_cache(16)
def gaussian(sigma: float, preserve_return: bool) -> Kernel:
    radius = int(4 * sigma + 0.5)  # Where SciPy cuts the kernel off.
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)
    return _Window(weights, radius, preserve_return)


@functools.lru_cache(16)
def uniform(delta: int, kind: str, preserve_return: bool) -> Kernel:
    delta = max(delta, 1)
    back = {"uniform": (delta - 1) // 2, "uniform_before": 0, "uniform_after": delta - 1}[kind]
    return _Window(np.ones(delta), back, preserve_return)


@functools.lru_cache(16)
def exponential(alpha: float, preserve_return: bool) -> Kernel:
    return _Exponential(alpha, preserve_return)


class _Window:
    """The weighted mean of a window that starts `back` steps before each step."""

    def __init__(self, weights: np.ndarray, back: int, preserve: bool) -> None:
        self._weights, self._back, self._preserve = weights, back, preserve
        self._ahead = len(weights) - 1 - back
        self._sums = np.concatenate([[0], np.cumsum(weights)])
        # To preserve a reward, it is divided by a sum that looks as far again.
        self.lag = self._ahead + back * preserve
        self._memory = back + self._ahead * preserve
        self._endless = self._divisors(2 * len(weights) + back)

    def next(self, rewards: MutableSequence[float], waiting: int) -> float:
        del rewards[: max(len(rewards) - waiting - self._memory, 0)]
        step = len(rewards) - waiting
        span = slice(max(step - self._back, 0), step + self._ahead + 1)
        window = np.divide(rewards[span], self._endless[span])
        if step < self._back:
            edge = 0.0 if self._preserve else window[0]
            window = np.concatenate([np.full(self._back - step, edge), window])
        return np.correlate(window, self._weights).item()

    def rest(self, rewards: np.ndarray, waiting: int) -> np.ndarray:
        # Offsets beyond the episode's length all fall outside it, so they can share one weight.
        offsets = np.clip(np.arange(-self._back, self._ahead + 1), -len(rewards), len(rewards))
        weights = np.bincount(offsets - offsets[0], self._weights)
        shares, reach = rewards / self._divisors(len(rewards)), (-offsets[0], offsets[-1])
        padded = np.pad(shares, reach) if self._preserve else np.pad(shares, reach, "edge")
        return np.correlate(padded[len(rewards) - waiting :], weights)

    def _divisors(self, length: int) -> np.ndarray:
        """The weights that each reward is spread with, summed: all, or those inside its episode."""
        if not self._preserve:
            return np.full(length, self._sums[-1])
        ends = np.arange(length) + self._back + 1
        return self._sums.take(ends, mode="clip") - self._sums.take(ends - length, mode="clip")


class _Exponential:
    """An average can stand for all the rewards before it, since s[0] = r[0]."""

    def __init__(self, alpha: float, preserve: bool) -> None:
        self._alpha, self._preserve = alpha, preserve
        # Alpha to this power is below float64's rounding.
        self.lag = math.ceil(-54 / math.log2(alpha)) if preserve and alpha else 0

    def next(self, rewards: MutableSequence[float], waiting: int) -> float:
        step = len(rewards) - waiting
        if self._preserve and not step:
            rewards[0] *= 1 - self._alpha
        rewards[step] = functools.reduce(self._mix, rewards[: step + 1])
        del rewards[:step]
        return rewards[0]

    def rest(self, rewards: np.ndarray, waiting: int) -> np.ndarray:
        if self._preserve:
            # A reward with k steps left has the weights alpha**i * (1 - alpha) / (1 - alpha**k).
            rewards = rewards.copy()
            rewards[-waiting:] /= 1 - self._alpha ** np.arange(waiting, 0, -1)
            if waiting == len(rewards):
                rewards[0] *= 1 - self._alpha
        return np.array([*itertools.accumulate(rewards.tolist(), self._mix)][-waiting:])

    def _mix(self, average: float, reward: float) -> float:
        return self._alpha * average + (1 - self._alpha) * reward
