"""Constraints: functions that an updater applies to a parameter after each step."""

import tensorflow as tf

from symrl.utils.recipes import HasRecipe


class UnitLength(HasRecipe):
    """Scales each unit's incoming weights to length 1.

    Before a batch norm, this keeps the effect of the learning rate from fading as weights grow.
    """

    def __call__(self, weights: tf.Tensor) -> tf.Tensor:
        """Returns `weights`, `(..., out)`, scaled to length 1 over all axes but the last."""
        squares = tf.reduce_sum(weights * weights, axis=list(range(max(weights.shape.rank - 1, 1))))
        return weights * tf.math.rsqrt(squares + 1e-24)

    def _recipe(self) -> dict[str, object]:
        return {}
