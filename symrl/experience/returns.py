"""Advantages and returns of a rollout."""

import numpy as np
from numpy.typing import ArrayLike

from symrl.basics import checks
from symrl.experience.steps import flags, length, series


def generalized_advantages(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    is_last: ArrayLike,
    *,
    gamma: float,
    gae_lambda: float,
    worker: ArrayLike | None = None,
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al. 2016), shaped `(T,)`.

    Every array is `(T,)` and in time order; `worker` says whose each step is, and workers may
    interleave in any way. `next_value` is the value of a step's true next observation: it counts
    after truncation and at a worker's last step, and never after termination. Zero values and
    `gae_lambda=1` give the reward-to-go. The result is float32 if `value` is, else float64.
    """
    gamma = checks.number("gamma", gamma, at_least=0, at_most=1)
    gae_lambda = checks.number("gae_lambda", gae_lambda, at_least=0, at_most=1)
    count = length("reward", reward)
    terminated = flags("terminated", terminated, count)
    ends = terminated | flags("is_last", is_last, count)
    reward = checks.finite("reward", series("reward", reward, count))
    value = checks.finite("value", series("value", value, count))
    next_value = np.where(terminated, 0, series("next_value", next_value, count))
    errors = reward + gamma * checks.finite("next_value", next_value, np.float64) - value

    order: slice | np.ndarray = slice(None)
    if worker is not None:
        worker = checks.finite("worker", series("worker", worker, count))
        order = np.argsort(worker, kind="stable")
        worker, errors, ends = worker[order], errors[order], ends[order]
        ends[:-1] |= worker[1:] != worker[:-1]
    decays = np.where(ends, 0.0, gamma * gae_lambda)

    # After the pass with stride s, each entry sums the 2s errors from it onwards. That takes
    # log T array operations in place of a Python loop over T.
    stride = 1
    while stride < count:
        errors[:-stride] += decays[:-stride] * errors[stride:]
        decays[:-stride] *= decays[stride:]
        stride *= 2
    advantages = np.empty(count, np.float32 if value.dtype == np.float32 else np.float64)
    advantages[order] = errors
    return advantages
