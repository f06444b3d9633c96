"""`x @ weight + bias`, and a gradient of it that suits XLA on a CPU."""

from collections.abc import Callable

import tensorflow as tf

_NARROW = 16


def affine(x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """`(B, in)` to `(B, out)`."""
    return tf.matmul(x, weight) + bias


@tf.custom_gradient
def quick_affine(
    x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, ...]]]:
    """`affine`, with the same gradients from quicker products.

    The usual gradient of the weight has a transposed left side. XLA's quick kernels cannot take
    one, so it goes to slower kernels on another thread. Here the transposition is made first.
    """

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
        to_x = tf.matmul(upstream, weight, transpose_b=True)
        inputs, units = weight.shape
        if units < min(inputs, _NARROW):
            to_weight = tf.transpose(tf.matmul(_columns_and_ones(upstream), x)[:-1])
            return to_x, to_weight, tf.reduce_sum(upstream, axis=0)
        both = tf.matmul(_columns_and_ones(x), upstream)
        return to_x, both[:-1], both[-1]

    return affine(x, weight, bias), gradients


def _columns_and_ones(x: tf.Tensor) -> tf.Tensor:
    """`(B, n)` to `(n + 1, B)`. The ones sum the batch, and keep XLA from undoing the transpose."""
    return tf.pad(tf.transpose(x), [[0, 1], [0, 0]], constant_values=1)
