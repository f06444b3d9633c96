"""Many arrays as few tensors, since each one that enters or leaves TensorFlow takes time."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike


class Packing:
    """The layout of arrays, given as (shape, dtype), in one flat buffer for each dtype."""

    def __init__(self, arrays: Sequence[tuple[tuple[int, ...], DTypeLike]]) -> None:
        self.sizes: dict[np.dtype, int] = {}
        self._places = []
        for shape, dtype in arrays:
            dtype = np.dtype(dtype)
            start = self.sizes.setdefault(dtype, 0)
            self.sizes[dtype] += math.prod(shape)
            buffer = list(self.sizes).index(dtype)
            self._places.append((buffer, slice(start, self.sizes[dtype]), shape))
        self.nbytes = sum(dtype.itemsize * size for dtype, size in self.sizes.items())

    def views(self, buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [buffers[buffer][span].reshape(shape) for buffer, span, shape in self._places]

    def unpack(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.reshape(buffers[buffer][span], shape) for buffer, span, shape in self._places]

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        pieces: list[list[tf.Tensor]] = [[] for _ in self.sizes]
        for tensor, (buffer, _, _) in zip(tensors, self._places, strict=True):
            pieces[buffer].append(tf.reshape(tensor, [-1]))
        return [tf.concat(piece, axis=0) for piece in pieces]
