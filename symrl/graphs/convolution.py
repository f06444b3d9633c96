"""Convolutions as matrix products of patches, which every back end and export can run."""

import math

import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.graphs.initializers import Initializer, orthogonal
from symrl.graphs.layers import dense
from symrl.graphs.scope import Scope
from symrl.utils import checks
from symrl.utils.images import sides

# The least side of an image; the channels, size and stride of each layer; the features.
_NETWORKS = (
    (36, ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512),  # Mnih et al., 2015
    (10, ((16, 4, 2), (32, 3, 1)), 128),
    (3, ((16, 3, 1),), 128),
)


def conv(
    params: Scope,
    name: str,
    x: tf.Tensor,
    channels: int,
    size: int,
    *,
    stride: int = 1,
    init: Initializer | None = None,
) -> tf.Tensor:
    """Applies a convolution without padding or activation.

    Args:
        params: The network's `Scope`.
        name: The layer declares `<name>_weight`, `(size, size, C, channels)` as in Keras, and
            `<name>_bias`.
        x: The images, `(B, H, W, C)`.
        channels: The number of filters.
        size, stride: The side of a filter, and the distance between its positions.
        init: The initialiser of the weight; by default `orthogonal(2**0.5)`.

    Returns:
        A tensor `(B, H', W', channels)`, where H' is (H - size) // stride + 1.
    """
    size, stride = checks.integer("size", size), checks.integer("stride", stride)
    if x.shape.rank != 4 or min(x.shape[1:3]) < size:
        raise InvalidInputError(f"{name} needs (batch, {size}+, {size}+, channels), got {x.shape}.")
    shape = (size, size, x.shape[3], channels)
    weight = params.get(f"{name}_weight", shape, init or orthogonal(2**0.5))
    height, width = ((side - size) // stride + 1 for side in x.shape[1:3])
    x = tf.cast(x[:, : (height - 1) * stride + size, : (width - 1) * stride + size], params.dtype)

    # With squares of pixels moved into the channels, a patch is a few long runs of memory.
    square = math.gcd(size, stride)
    x, weight = _folded(x, square), _folded(tf.reshape(weight, [1, size, size, -1]), square)
    step, offsets = stride // square, range(size // square)
    strips = (x[:, i : i + (height - 1) * step + 1 : step] for i in offsets)
    patches = [
        tf.concat([strip[:, :, j : j + (width - 1) * step + 1 : step] for j in offsets], axis=3)
        for strip in strips
    ]
    rows = tf.reshape(tf.concat(patches, axis=3), [-1, math.prod(shape[:3])])
    rows = rows @ tf.reshape(weight, [-1, channels]) + params.get(f"{name}_bias", (channels,))
    return tf.reshape(rows, [-1, height, width, channels])


def _folded(x: tf.Tensor, square: int) -> tf.Tensor:
    """`(B, H, W, C)` to `(B, H / square, W / square, square * square * C)`."""
    if square == 1:
        return x
    height, width, depth = x.shape[1] // square, x.shape[2] // square, square * x.shape[3]
    x = tf.transpose(tf.reshape(x, [-1, square, width, depth]), [0, 2, 1, 3])
    return tf.reshape(x, [-1, height, width, square * depth])


def cnn(params: Scope, name: str, x: tf.Tensor) -> tf.Tensor:
    """Turns a batch `x` of images with 2 to 4 axes into features, by layers named `<name>_*`.

    Returns:
        A tensor `(B, 512)` for sides of 36 pixels or more, from the network of Mnih et al. (2015),
        and otherwise `(B, 128)`.
    """
    shape = tuple(x.shape[1:])
    height, width = (shape[axis] for axis in sides(shape))
    order = [*sides(shape), *(axis for axis in range(len(shape)) if axis not in sides(shape))]
    x = tf.transpose(x, [0, *(axis + 1 for axis in order)])
    x = tf.reshape(x, [-1, height, width, math.prod(shape) // (height * width)])
    _, layers, features = next((n for n in _NETWORKS if min(height, width) >= n[0]), _NETWORKS[-1])
    for depth, (channels, size, stride) in enumerate(layers, start=1):
        x = tf.nn.relu(conv(params, f"{name}_conv{depth}", x, channels, size, stride=stride))
    return tf.nn.relu(dense(params, f"{name}_fc", x, features, init=orthogonal(2**0.5)))
