"""Actions with continuous and discrete parts, inside a graph."""

from typing import Self

import tensorflow as tf

from symrl.graphs.distributions import Categorical, DiagonalGaussian, Distribution
from symrl.utils.actions import MixedField
from symrl.utils.fields import Field
from symrl.utils.types import Observation


class MixedDistribution(Distribution):
    """An independent `continuous` and `discrete` part, of which one may be None.

    Its actions are vectors with the continuous components first. `pdist` has that order too.
    """

    noise_kind = "normal"

    def __init__(
        self, continuous: DiagonalGaussian | None, discrete: Categorical | None, dtype: tf.DType
    ) -> None:
        self.continuous, self.discrete, self._dtype = continuous, discrete, dtype
        self._parts = [part for part in (continuous, discrete) if part is not None]

    def mode(self) -> tf.Tensor:
        return self._joined([part.mode() for part in self._parts])

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        pieces = tf.split(action, [part.mode().shape[1] for part in self._parts], axis=1)
        return sum(part.log_prob(x) for part, x in zip(self._parts, pieces, strict=True))

    def entropy(self) -> tf.Tensor:
        return sum(part.entropy() for part in self._parts)

    def kl(self, other: Self) -> tf.Tensor:
        return sum(a.kl(b) for a, b in zip(self._parts, other._parts, strict=True))  # type: ignore[arg-type]

    def pdist(self) -> tf.Tensor:
        return self._joined([part.pdist() for part in self._parts])

    def _noise_like(self) -> tf.Tensor:
        return self._joined([part._noise_like() for part in self._parts])  # noqa: SLF001

    def _sample(self, noise: tf.Tensor) -> tf.Tensor:
        sizes = [part._noise_like().shape[1] for part in self._parts]  # noqa: SLF001
        draws = tf.split(noise, sizes, axis=1)
        if self.discrete is not None:  # the normal distribution's own tail makes them uniform
            # At 1, the Gumbel draw would be infinite, and overrule a mask.
            draws[-1] = tf.minimum(tf.math.erfc(draws[-1] * 0.5**0.5) / 2, 1 - 2**-24)
        return self._joined([part.sample(x) for part, x in zip(self._parts, draws, strict=True)])

    def _joined(self, pieces: list[tf.Tensor]) -> tf.Tensor:
        return tf.concat([tf.cast(piece, self._dtype) for piece in pieces], axis=1)


def nested_tensors(field: Field, actions: tf.Tensor) -> Observation:
    """A batch of actions in the structure of their space."""

    def finish(columns: tf.Tensor, part: Field) -> tf.Tensor:
        shaped = tf.reshape(columns, [-1, *part.shape])
        return shaped if part.is_float else tf.cast(shaped, part.dtype)

    return field.parted(actions, finish) if isinstance(field, MixedField) else actions
