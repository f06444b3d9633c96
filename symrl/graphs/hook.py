"""The hook through which a gradient from outside enters a graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from symrl.errors import InvalidInputError


def inject_gradient(x: tf.Tensor, gradient: Any) -> tf.Tensor:
    """Returns `x`. Differentiating the result, or its sum, sends exactly `gradient` into `x`.

    `gradient` has the shape of `x`, and nothing flows back into whatever computed it. The usual
    surrogate, a squared error against `x - gradient`, would round small gradients away.
    """
    x = tf.convert_to_tensor(x)
    gradient = tf.stop_gradient(
        tf.cast(tf.convert_to_tensor(gradient, dtype_hint=x.dtype), x.dtype)
    )
    if not x.shape.is_compatible_with(gradient.shape):
        raise InvalidInputError(
            f"The gradient must have the shape of its tensor, {x.shape}; got {gradient.shape}."
        )

    @tf.custom_gradient
    def hook(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.identity(x), lambda upstream: upstream * gradient

    return hook(x)
