"""The maths of reward smoothing. Each function maps one episode's float64 `(T,)` rewards."""

import itertools

import numpy as np

UNIFORM_KINDS = ("uniform", "uniform_before", "uniform_after")


def gaussian(rewards: np.ndarray, sigma: float, preserve_return: bool) -> np.ndarray:
    radius = int(4 * sigma + 0.5)  # Where SciPy cuts the kernel off.
    if radius == 0:
        return rewards
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return _average(rewards, weights, radius, preserve_return)


def uniform(rewards: np.ndarray, delta: int, kind: str, preserve_return: bool) -> np.ndarray:
    if delta <= 1:
        return rewards
    back = {"uniform": (delta - 1) // 2, "uniform_before": 0, "uniform_after": delta - 1}[kind]
    return _average(rewards, np.ones(delta), back, preserve_return)


def exponential(rewards: np.ndarray, alpha: float, preserve_return: bool) -> np.ndarray:
    if preserve_return:
        # A reward with k steps left has the weights alpha**i * (1 - alpha) / (1 - alpha**k).
        rewards = rewards / (1 - alpha ** np.arange(len(rewards), 0, -1))
        rewards[0] *= 1 - alpha
    smoothed = itertools.accumulate(rewards.tolist(), lambda s, r: alpha * s + (1 - alpha) * r)
    return np.array(list(smoothed))


def _average(rewards: np.ndarray, weights: np.ndarray, back: int, preserve: bool) -> np.ndarray:
    """The weighted mean of a window that starts `back` steps before each step."""
    # Offsets beyond the episode's length all fall outside it, so they can share one weight.
    offsets = np.clip(np.arange(len(weights)) - back, -len(rewards), len(rewards))
    weights = np.bincount(offsets - offsets[0], weights)
    reach = (-offsets[0], offsets[-1])
    if not preserve:
        return np.correlate(np.pad(rewards, reach, mode="edge"), weights) / weights.sum()
    inside = np.correlate(np.pad(np.ones(len(rewards)), reach[::-1]), weights[::-1])
    return np.correlate(np.pad(rewards / inside, reach), weights)
