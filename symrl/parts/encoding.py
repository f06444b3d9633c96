"""From the leaves of a batch of observations to what a network takes."""

import itertools
import math
from collections.abc import Container, Mapping, Sequence

import numpy as np
import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.graphs import Scope, cnn
from symrl.graphs.layers import flatten
from symrl.parts.normalizer import ObservationNormalizer
from symrl.utils.fields import Field
from symrl.utils.images import brightest


def as_floats(params: Scope, field: Field, leaf: tf.Tensor, scales_bytes: bool) -> tf.Tensor:
    """A Box in its own shape; choices one-hot and flat."""
    if not field.one_hot:
        piece = tf.cast(leaf, params.dtype)
        is_bytes = field.dtype == np.uint8 and field.space.high.max() == 255
        return piece / 255 if is_bytes and scales_bytes else piece
    index = tf.reshape(tf.cast(leaf, tf.int64), [-1, field.size]) - field.start
    pieces, end = [], 0
    for count, alike in itertools.groupby(field.counts.tolist()):
        span = slice(end, end := end + len(list(alike)))
        chosen = tf.equal(tf.expand_dims(index[:, span], 2), np.arange(count))
        pieces.append(flatten(tf.cast(chosen, params.dtype)))
    return joined(pieces)


def joined(pieces: Sequence[tf.Tensor]) -> tf.Tensor:
    """Flat and side by side."""
    return tf.concat([*map(flatten, pieces)], axis=1)


def normalized(
    params: Scope, pieces: Mapping[int, tf.Tensor], normalizer: ObservationNormalizer
) -> dict[int, tf.Tensor]:
    """Leaves that the normaliser covers, by their places, each standardised in its own shape."""
    sizes = [piece.shape[1:].num_elements() for piece in pieces.values()]
    done = tf.split(normalizer.apply(params, joined([*pieces.values()]), [*pieces]), sizes, axis=1)
    pairs = zip(pieces.items(), done, strict=True)
    return {place: tf.reshape(new, [-1, *old.shape[1:]]) for (place, old), new in pairs}


def seen(
    params: Scope,
    fields: Sequence[Field],
    pieces: Sequence[tf.Tensor],
    images: Container[int],
    standardized: Container[int],
) -> tf.Tensor:
    """The features of each image, from a network of its own, beside the other leaves."""
    features = []
    for place, (field, piece) in enumerate(zip(fields, pieces, strict=True)):
        if place in images:
            piece = piece if place in standardized else piece * (1 / brightest(field))
            piece = cnn(params, f"cnn{place}" if len(fields) > 1 else "cnn", piece)
        features.append(piece)
    return params.share(joined(features))


def as_input(field: Field, raw: tf.Tensor, piece: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """A leaf for a Keras input of `shape`. A choice is one-hot only if the input is that wide."""
    shape = field.shape if None in shape else shape
    if len(long := [n for n in shape if n > 1]) > 1 and field.counts is None:
        own = [n for n in field.shape if n > 1]
        if len(own) > 1 and own != long:
            raise InvalidInputError(
                f"{field.name} has shape {field.shape}, but the model's input {shape}."
            )
    is_raw = field.one_hot and math.prod(shape) == field.size
    return tf.reshape(raw if is_raw else piece, [-1, *shape])
