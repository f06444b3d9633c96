"""Initialisers: functions `(generator, shape) -> array`. Weights are `(in, out)`."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from symrl.utils import checks

__all__ = ["constant", "fan_in_uniform", "glorot_uniform", "normal", "orthogonal", "uniform"]

Initializer = Callable[[np.random.Generator, tuple[int, ...]], ArrayLike]


def constant(value: ArrayLike) -> Initializer:
    """Returns an initialiser that gives `value`: a number to fill with, or a whole array."""
    array = checks.finite("value", value)
    return lambda generator, shape: np.full(shape, array) if array.ndim == 0 else array


def normal(std: float) -> Initializer:
    """Returns an initialiser that draws normally, with mean 0 and standard deviation `std`."""
    std = checks.number("std", std, at_least=0)
    return lambda generator, shape: generator.normal(0.0, std, shape)


def uniform(limit: float) -> Initializer:
    """Returns an initialiser that draws uniformly between `-limit` and `limit`."""
    limit = checks.number("limit", limit, at_least=0)
    return lambda generator, shape: generator.uniform(-limit, limit, shape)


def fan_in_uniform() -> Initializer:
    """Returns an initialiser that is uniform within ±1/sqrt(inputs) (Lillicrap et al., 2016)."""
    return lambda generator, shape: generator.uniform(-1, 1, shape) / math.sqrt(_fan_in(shape))


def glorot_uniform() -> Initializer:
    """Returns the initialiser of Glorot and Bengio (2010).

    It is uniform within ±sqrt(6 / (inputs + outputs)).
    """
    return lambda generator, shape: (
        generator.uniform(-1, 1, shape) * math.sqrt(6 / (_fan_in(shape) + shape[-1]))
    )


def orthogonal(gain: float = 1.0) -> Initializer:
    """Returns an initialiser of orthonormal rows or columns, times `gain` (Saxe et al., 2014)."""
    gain = checks.number("gain", gain)

    def initialize(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        rows, columns = _fan_in(shape), shape[-1]
        q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
        q *= np.sign(np.diag(r))  # QR's sign convention would bias the draw
        return gain * (q if rows >= columns else q.T).reshape(shape)

    return initialize


def _fan_in(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1])
