"""Gaussian distributions over a policy's flat parameters, for black-box search such as PGPE.

The parameters of each are its mean, then its spread, in a form in which every vector is valid.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError
from symrl.utils import checks
from symrl.utils.seeds import check_seed, generator_from
from symrl.utils.types import State

__all__ = ["CholeskySearch", "DiagonalSearch", "FixedSearch", "SearchDistribution"]


class SearchDistribution:
    """The base of Gaussians over vectors `theta`, `(n,)`, such as a policy's flat parameters.

    Its own parameters are its `mean` and then its spread, in a form in which every vector is valid.
    """

    def __init__(self, mean: ArrayLike, scale: np.ndarray, seed: int | None) -> None:
        self.mean = _vector("mean", mean, len(scale))
        self._scale = scale
        self._generator = np.random.default_rng(check_seed(seed))

    def sample(self, generator: np.random.Generator | None = None) -> np.ndarray:
        """Returns one `theta`, `(n,)`, drawn with the NumPy `generator` or else with its own."""
        z = (generator or self._generator).standard_normal(self.mean.size)
        return self.mean + (self._scale * z if self._scale.ndim == 1 else self._scale @ z)

    def __call__(self, theta: ArrayLike) -> float:
        """Returns the density at `theta`."""
        return math.exp(self.log_pdf(theta))

    def log_pdf(self, theta: ArrayLike) -> float:
        """Returns the logarithm of the density at `theta`."""
        z = self._whitened(theta)
        return float(0.5 * (z.size - z @ z) - self.entropy())

    def entropy(self) -> float:
        """Returns the entropy, in nats."""
        diagonal = self._scale if self._scale.ndim == 1 else np.diag(self._scale)
        return float(np.log(diagonal).sum() + 0.5 * diagonal.size * math.log(2 * math.pi * math.e))

    def diff_log(self, theta: ArrayLike) -> np.ndarray:
        """Returns the score: the gradient of `log_pdf(theta)`, `(parameters_size,)`."""
        z = self._whitened(theta)
        for_mean = self._solve(z, transposed=True)
        return np.concatenate([for_mean, self._spread_score(z, for_mean)])

    def diff(self, theta: ArrayLike) -> np.ndarray:
        """Returns the gradient of the density at `theta`, `(parameters_size,)`."""
        return self(theta) * self.diff_log(theta)

    @property
    def parameters_size(self) -> int:
        """The number of its parameters."""
        return self.get_parameters().size

    def get_parameters(self) -> np.ndarray:
        """Returns the mean and then the spread, as one vector `(parameters_size,)`."""
        return np.concatenate([self.mean, self._spread])

    def set_parameters(self, values: ArrayLike) -> None:
        """Sets the mean and the spread from `values`, `(parameters_size,)`."""
        values = _vector("The parameters", values, self.parameters_size)
        self.mean, self._spread = values[: self.mean.size], values[self.mean.size :]
        self._scale = self._scale_from_spread()

    def get_state(self) -> State:
        generator = self._generator.bit_generator.state
        return {"parameters": self.get_parameters(), "generator": generator}

    def set_state(self, state: State) -> None:
        self.set_parameters(state["parameters"])
        self._generator = generator_from(state["generator"])

    _spread: np.ndarray = np.zeros(0)

    def _scale_from_spread(self) -> np.ndarray:
        return self._scale

    def _spread_score(self, z: np.ndarray, for_mean: np.ndarray) -> np.ndarray:
        return np.zeros(0)

    def _whitened(self, theta: ArrayLike) -> np.ndarray:
        return self._solve(_vector("theta", theta, self.mean.size) - self.mean)

    def _solve(self, x: np.ndarray, transposed: bool = False) -> np.ndarray:
        if self._scale.ndim == 1:
            return x / self._scale
        from scipy.linalg import solve_triangular  # slow to import, and seldom needed

        return solve_triangular(self._scale, x, lower=True, trans=int(transposed))


class FixedSearch(SearchDistribution):
    """A Gaussian of which only the `mean`, `(n,)`, is learned.

    `covariance` is a matrix `(n, n)`, a vector of variances, or a number.
    """

    def __init__(self, mean: ArrayLike, covariance: ArrayLike, *, seed: int | None = 0) -> None:
        super().__init__(mean, _factor(covariance, np.size(mean)), seed)


class DiagonalSearch(SearchDistribution):
    """A Gaussian round `mean`, `(n,)`, with a learned deviation for each component.

    `std` is a vector `(n,)` or a number. The spread is its logarithm.
    """

    def __init__(self, mean: ArrayLike, std: ArrayLike, *, seed: int | None = 0) -> None:
        self._spread = np.log(_positive("std", std, np.size(mean)))
        super().__init__(mean, self._scale_from_spread(), seed)

    def _scale_from_spread(self) -> np.ndarray:
        return np.exp(self._spread)

    def _spread_score(self, z: np.ndarray, for_mean: np.ndarray) -> np.ndarray:
        return z * z - 1


class CholeskySearch(SearchDistribution):
    """A Gaussian round `mean`, `(n,)`, with a learned full covariance.

    `covariance` is as for `FixedSearch`. The spread is its lower Cholesky factor by rows, with the
    logarithm of the diagonal.
    """

    def __init__(self, mean: ArrayLike, covariance: ArrayLike, *, seed: int | None = 0) -> None:
        self._size = size = np.size(mean)
        way_out = "Use a diagonal covariance."
        checks.fits_in_memory(f"A full covariance of {size:,} parameters", 400 * size**2, way_out)
        factor = _factor(covariance, size)
        factor = np.diag(factor) if factor.ndim == 1 else factor
        np.fill_diagonal(factor, np.log(np.diag(factor)))
        self._spread = factor[np.tril_indices(size)]
        super().__init__(mean, self._scale_from_spread(), seed)

    def _scale_from_spread(self) -> np.ndarray:
        factor = np.zeros((self._size, self._size))
        factor[np.tril_indices(self._size)] = self._spread
        np.fill_diagonal(factor, np.exp(np.diag(factor)))
        return factor

    def _spread_score(self, z: np.ndarray, for_mean: np.ndarray) -> np.ndarray:
        score = np.outer(for_mean, z)
        np.fill_diagonal(score, np.diag(score) * np.diag(self._scale) - 1)
        return score[np.tril_indices(self._size)]


def _vector(name: str, value: ArrayLike, size: int) -> np.ndarray:
    vector = np.array(checks.finite(name, value), np.float64)
    if vector.shape != (size,) or not size:
        raise InvalidInputError(f"{name} must have shape ({size or 'n'},), got {vector.shape}.")
    return vector


def _positive(name: str, value: ArrayLike, size: int) -> np.ndarray:
    value = checks.finite(name, value)
    vector = _vector(name, np.full(size, value) if value.ndim == 0 else value, size)
    if (vector <= 0).any():
        raise InvalidInputError(f"{name} must be positive, got {vector.min()}.")
    return vector


def _factor(covariance: ArrayLike, size: int) -> np.ndarray:
    """The standard deviations, or the lower Cholesky factor of a matrix."""
    covariance = checks.finite("covariance", covariance, np.float64)
    if covariance.ndim < 2:
        return np.sqrt(_positive("covariance", covariance, size))
    if covariance.shape == (size, size) and np.allclose(covariance, covariance.T):
        try:
            return np.linalg.cholesky(covariance)
        except np.linalg.LinAlgError:
            pass
    raise InvalidInputError(
        f"covariance must be a symmetric, positive definite matrix of shape {(size, size)}; "
        f"this one, of shape {covariance.shape}, is not."
    )
