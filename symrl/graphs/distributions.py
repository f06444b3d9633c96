"""Action distributions as graph functions. `log_prob`, `entropy` and `kl` have shape `(B,)`."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError, UsageError
from symrl.graphs.layers import flatten
from symrl.graphs.scope import Draw

# Stand-ins for log(0) and 0 that keep products such as p * log(p) finite in float32.
_IMPOSSIBLE = -1e30
_TINY = 1e-30
_Values: TypeAlias = ArrayLike | tf.Tensor


class Distribution(ABC):
    """A batch of distributions over actions."""

    noise_kind: str
    """What `sample` turns into actions: "normal" or "uniform" draws."""
    draw: Draw | None = None
    """The source of noise for `sample()`. A policy sets it."""
    features: tf.Tensor | None = None
    """What the policy's network shares with a critic, `(B, F)`."""
    next_state: tf.Tensor | None = None
    """What a recurrent policy remembers after each row."""

    def sample(self, noise: _Values | None = None) -> tf.Tensor:
        """Draws actions, `(B, *action_shape)`. Gradients pass through continuous ones.

        Args:
            noise: A uniform draw for each logit, or a normal one for each component of the mean. A
                policy's distribution needs none, since it has the policy's generator.
        """
        like = self._noise_like()
        if noise is None:
            if self.draw is None:
                raise UsageError(f"Pass sample() {self.noise_kind} noise of shape {like.shape}.")
            noise = self.draw(self.noise_kind, tuple(like.shape))
        return self._sample(flatten(_cast(noise, like.dtype)))

    @abstractmethod
    def _noise_like(self) -> tf.Tensor: ...

    @abstractmethod
    def _sample(self, noise: tf.Tensor) -> tf.Tensor: ...

    @abstractmethod
    def mode(self) -> tf.Tensor:
        """Returns the greedy actions, `(B, *action_shape)`."""

    @abstractmethod
    def log_prob(self, action: _Values) -> tf.Tensor:
        """Returns the log-probability or log-density, `(B,)`, of each row of `action`."""

    @abstractmethod
    def entropy(self) -> tf.Tensor:
        """Returns the entropy of each row, `(B,)`."""

    @abstractmethod
    def kl(self, other: Self) -> tf.Tensor:
        """Returns KL(self ‖ other), `(B,)`, for a distribution `other` of the same kind."""

    @abstractmethod
    def pdist(self) -> tf.Tensor:
        """Returns the parameters, `(B, P)`: probabilities, or means and then deviations."""


class Categorical(Distribution):
    """A batch of distributions over one choice, or over several independent ones.

    Args:
        logits: The scores of all choices, `(B, sum(counts))`.
        counts: The number of choices, shaped like one action: a scalar for a Discrete space, and an
            array for a MultiDiscrete one. By default all logits belong to one choice.
        start: The lowest action, shaped likewise. Actions are int64.
    """

    noise_kind = "uniform"

    def __init__(
        self, logits: _Values, *, counts: ArrayLike | None = None, start: ArrayLike = 0
    ) -> None:
        self._logits = tf.convert_to_tensor(logits)
        self._counts = np.asarray(self._logits.shape[-1] if counts is None else counts)
        self._start = np.broadcast_to(start, self._counts.shape).astype(np.int64).ravel()

    @classmethod
    def from_probs(cls, probs: _Values, **layout: ArrayLike) -> Self:
        return cls(safe_log(tf.convert_to_tensor(probs)), **layout)

    def mode(self) -> tf.Tensor:
        return self._best(self._logits)

    def log_prob(self, action: _Values) -> tf.Tensor:
        log_probs = self._log_probs()
        index = _rows(action, tf.int64, self._counts.size) - self._start
        is_valid = tf.reduce_all((index >= 0) & (index < self._counts.ravel()), axis=1)
        if not tf.is_symbolic_tensor(is_valid) and not all(is_valid.numpy()):
            raise InvalidInputError(f"action must lie among the choices, got {action!s:.80}.")
        chosen = tf.one_hot(index, log_probs.shape[-1], dtype=log_probs.dtype)
        # Compiled code cannot raise. NaN, in the gradient too, stops the update instead.
        poison = tf.where(is_valid, *(tf.constant(x, chosen.dtype) for x in (1, np.nan)))
        return tf.reduce_sum(chosen * log_probs, axis=[1, 2]) * poison

    def entropy(self) -> tf.Tensor:
        log_probs = self._log_probs()
        return -tf.reduce_sum(tf.exp(log_probs) * log_probs, axis=[1, 2])

    def kl(self, other: Self) -> tf.Tensor:
        log_probs = self._log_probs()
        return tf.reduce_sum(tf.exp(log_probs) * (log_probs - other._log_probs()), axis=[1, 2])

    def pdist(self) -> tf.Tensor:
        probs = tf.nn.softmax(self._grouped(self._logits))
        if self._counts.min() == self._counts.max():
            return flatten(probs)
        return tf.concat([probs[:, i, :n] for i, n in enumerate(self._counts.flat)], axis=1)

    def _noise_like(self) -> tf.Tensor:
        return self._logits

    def _sample(self, noise: tf.Tensor) -> tf.Tensor:
        return self._best(self._logits - tf.math.log(-safe_log(noise)))  # the Gumbel-max trick

    def _best(self, scores: tf.Tensor) -> tf.Tensor:
        # One choice needs no grouping, which would slow acting.
        index = tf.argmax(self._grouped(scores) if self._counts.ndim else scores, axis=-1)
        index = index + self._start if self._start.any() else index
        return tf.reshape(index, [-1, *self._counts.shape])

    def _log_probs(self) -> tf.Tensor:
        return tf.nn.log_softmax(self._grouped(self._logits))

    def _grouped(self, scores: tf.Tensor) -> tf.Tensor:
        """`(B, components, widest)` and finite; narrower components get impossible choices."""
        scores = tf.maximum(scores, _IMPOSSIBLE)
        counts, widest = self._counts.ravel().tolist(), int(self._counts.max())
        if min(counts) < widest:
            pieces = zip(tf.split(scores, counts, axis=1), counts, strict=True)
            pad = functools.partial(tf.pad, constant_values=_IMPOSSIBLE)
            scores = tf.concat([pad(x, [[0, 0], [0, widest - n]]) for x, n in pieces], axis=1)
        return tf.reshape(scores, [-1, len(counts), widest])


class DiagonalGaussian(Distribution):
    """A batch of normal distributions with independent components.

    `mean` is `(B, *action_shape)`, and `log_std` broadcasts to it.
    """

    noise_kind = "normal"

    def __init__(self, mean: _Values, log_std: _Values) -> None:
        mean = tf.convert_to_tensor(mean)
        self._shape: Sequence[int] = mean.shape[1:]
        self._mean = flatten(mean)
        self._log_std = flatten(_cast(log_std, mean.dtype) + tf.zeros_like(mean))

    def mode(self) -> tf.Tensor:
        return self._shaped(self._mean)

    def log_prob(self, action: _Values) -> tf.Tensor:
        shift = _rows(action, self._mean.dtype, self._mean.shape[1]) - self._mean
        return self._log_prob_of_noise(shift * tf.exp(-self._log_std))

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._log_std + 0.5 * math.log(2 * math.pi * math.e), axis=1)

    def kl(self, other: Self) -> tf.Tensor:
        log_ratio = self._log_std - other._log_std
        shift = (self._mean - other._mean) * tf.exp(-other._log_std)
        return tf.reduce_sum(0.5 * (tf.exp(2 * log_ratio) + shift**2 - 1) - log_ratio, axis=1)

    def pdist(self) -> tf.Tensor:
        return tf.concat([self._mean, tf.exp(self._log_std)], axis=1)

    def reparameterized(self, action: _Values) -> tf.Tensor:
        """Returns `action` as the sample that gives it, so that gradients pass through it."""
        shift = self._unsquashed(action) - self._mean
        return self._sample(tf.stop_gradient(shift * tf.exp(-self._log_std)))

    def _unsquashed(self, action: _Values) -> tf.Tensor:
        return _rows(action, self._mean.dtype, self._mean.shape[1])

    def _noise_like(self) -> tf.Tensor:
        return self._mean

    def _sample(self, noise: tf.Tensor) -> tf.Tensor:
        return self._shaped(self._mean + tf.exp(self._log_std) * noise)

    def _log_prob_of_noise(self, z: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(0.5 * (z * z + math.log(2 * math.pi)) + self._log_std, axis=1)

    def _shaped(self, flat: tf.Tensor) -> tf.Tensor:
        return flat if len(self._shape) == 1 else tf.reshape(flat, [-1, *self._shape])


class SquashedGaussian(DiagonalGaussian):
    """`center + radius * tanh(u)` for a `DiagonalGaussian` `u` (Haarnoja et al., 2018).

    `mean`, `log_std` and `pdist` describe `u`; `center` and `radius` broadcast to one action.
    Densities are in the units of the action. `kl` is that of the Gaussians, which tanh preserves.
    """

    def __init__(
        self, mean: _Values, log_std: _Values, *, center: ArrayLike = 0.0, radius: ArrayLike = 1.0
    ) -> None:
        super().__init__(mean, log_std)
        dtype = self._mean.dtype.name
        self._center = np.broadcast_to(center, self._shape).astype(dtype).ravel()
        self._radius = np.broadcast_to(radius, self._shape).astype(dtype).ravel()
        # A component whose bounds coincide is a constant, and has no scale to correct for.
        self._scale = np.where(self._radius > 0, self._radius, 1).astype(dtype)
        self._samples: list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]] = []

    def mode(self) -> tf.Tensor:
        return self._squashed(self._mean)

    def log_prob(self, action: _Values) -> tf.Tensor:
        # A saturated tanh cannot be inverted, so our own samples are recognised instead.
        for sample, u, noise in self._samples:
            if sample is action:
                return self._log_prob_of_noise(noise) - self._log_stretch(u)
        u = self._unsquashed(action)
        return super().log_prob(u) - self._log_stretch(u)

    def _unsquashed(self, action: _Values) -> tf.Tensor:
        limit = 1 - float(np.finfo(self._mean.dtype.name).eps)
        unit = (super()._unsquashed(action) - self._center) / self._scale
        return tf.atanh(tf.clip_by_value(unit, -limit, limit))

    def entropy(self) -> tf.Tensor:
        """Returns the entropy, `(B,)`, by Gauss-Hermite quadrature, for want of a closed form."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(64)
        dtype = self._mean.dtype.name
        u = self._mean + tf.exp(self._log_std) * nodes.astype(dtype)[:, None, None]
        weights = (weights / weights.sum()).astype(dtype)[:, None]
        return super().entropy() + tf.reduce_sum(weights * self._log_stretch(u), axis=0)

    def _sample(self, noise: tf.Tensor) -> tf.Tensor:
        u = self._mean + tf.exp(self._log_std) * noise
        self._samples.append((self._squashed(u), u, noise))
        return self._samples[-1][0]

    def _squashed(self, u: tf.Tensor) -> tf.Tensor:
        return self._shaped(self._center + self._radius * tf.tanh(u))

    def _log_stretch(self, u: tf.Tensor) -> tf.Tensor:
        """log |d action / d u|, in a form that stays finite where 1 - tanh(u)² is 0."""
        log_slope = 2 * (math.log(2) - u - tf.nn.softplus(-2 * u))
        return tf.reduce_sum(log_slope + np.log(self._scale), axis=-1)


def safe_log(x: tf.Tensor) -> tf.Tensor:
    """A logarithm that is finite at 0."""
    return tf.math.log(tf.maximum(x, _TINY))


def _rows(action: _Values, dtype: tf.DType, size: int) -> tf.Tensor:
    """A batch of actions as `(B, size)`; another width would broadcast silently."""
    action = _cast(action, dtype)
    if not action.shape.rank or action.shape[1:].num_elements() != size:
        raise InvalidInputError(f"action must have {size} values a row, got shape {action.shape}.")
    return flatten(action)


def _cast(value: _Values, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(value if tf.is_tensor(value) else np.asarray(value), dtype)
