"""The hook through which a gradient from outside enters a graph."""

from collections.abc import Callable

import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError


def inject_gradient(x: tf.Tensor, gradient: ArrayLike | tf.Tensor) -> tf.Tensor:
    """Returns `x`. Differentiating the result, or its sum, sends exactly `gradient` into `x`.

    `gradient` has the shape of `x`, and nothing flows back into whatever computed it. The usual
    surrogate, a squared error against `x - gradient`, would round small gradients away.
    """
    x = tf.convert_to_tensor(x)
    fixed = tf.stop_gradient(tf.cast(tf.convert_to_tensor(gradient, dtype_hint=x.dtype), x.dtype))
    if not x.shape.is_compatible_with(fixed.shape):
        raise InvalidInputError(
            f"The gradient must have the shape of its tensor, {x.shape}; got {fixed.shape}."
        )

    @tf.custom_gradient
    def hook(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.identity(x), lambda upstream: upstream * fixed

    return hook(x)
