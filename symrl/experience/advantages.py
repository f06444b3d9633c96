"""Advantages and returns of a rollout."""

import numpy as np
from numpy.typing import ArrayLike

from symrl.experience.sequences import chained
from symrl.experience.step_checks import flags, length, series
from symrl.utils import checks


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
    """Computes generalised advantage estimates (Schulman et al., 2016).

    Every array is `(T,)` and in time order. Zero values and `gae_lambda=1` give the reward-to-go.

    Args:
        reward: The reward of each step.
        value: The value of each step's observation.
        next_value: The value of its true next observation. It counts after truncation and at a
            worker's last step, and never after termination.
        terminated: Whether the episode terminated at the step.
        is_last: Whether the episode ended at the step for any reason.
        gamma: The discount.
        gae_lambda: The paper's λ, which trades bias for variance.
        worker: Whose each step is. Workers may interleave in any way.

    Returns:
        The advantages, `(T,)`, in float32 if `value` is, and else in float64.
    """
    gamma = checks.number("gamma", gamma, at_least=0, at_most=1)
    gae_lambda = checks.number("gae_lambda", gae_lambda, at_least=0, at_most=1)
    count = length("reward", reward)
    terminated = flags("terminated", terminated, count)
    ends = terminated | flags("is_last", is_last, count)
    reward = checks.finite("reward", series("reward", reward, count))
    value = checks.finite("value", series("value", value, count))
    next_value = np.where(terminated, 0, series("next_value", next_value, count))
    next_value = checks.finite("next_value", next_value)
    if worker is not None:
        worker = checks.finite("worker", series("worker", worker, count))
    return advantages(reward, value, next_value, ends, gamma, gae_lambda, worker)


def advantages(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    ends: np.ndarray,
    gamma: float,
    gae_lambda: float,
    worker: np.ndarray | None,
) -> np.ndarray:
    """The same without checks, so that it can be traced. `next_value` is 0 after termination."""
    errors = reward + gamma * next_value.astype(np.float64) - value
    lineup, goes_on = chained(worker, ends)
    errors, decays = errors[lineup], np.where(goes_on, gamma * gae_lambda, 0.0)

    # After the pass with stride s, each entry sums the 2s errors from it onwards. That takes
    # log T array operations in place of a loop over T.
    for stride in (1 << n for n in range(max(len(errors) - 1, 0).bit_length())):
        errors = errors + decays * np.concatenate([errors[stride:], np.zeros(stride)])
        decays = decays * np.concatenate([decays[stride:], np.zeros(stride)])
    in_time = errors[np.argsort(lineup, kind="stable")]
    return in_time.astype(np.float32 if value.dtype == np.float32 else np.float64)
