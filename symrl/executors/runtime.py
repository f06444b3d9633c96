"""The cheapest way into and out of TensorFlow. Only this file knows about it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl.errors import InvalidInputError

CPU = "/device:CPU:0"
_ALIGNMENT = 64


class DirectCall:
    """Traces `function(*tensors) -> list of tensors` once, and calls it without `tf.function`.

    A `tf.function` spends hundreds of microseconds on matching its arguments at every call.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[tf.Tensor]],
        specs: Sequence[tf.TensorSpec],
        *,
        jit: bool,
        device: str = CPU,
    ) -> None:
        self._device = device if _has_gpu() else None
        with tf.device(self._device):
            traced = tf.function(function, jit_compile=jit, autograph=False)
            self.concrete = traced.get_concrete_function(*specs)
        # `call_flat` is what a concrete function calls once it has matched its arguments. It is
        # not documented, so the concrete function itself stands in if a release drops it.
        self._call = getattr(getattr(self.concrete, "inference_fn", 0), "call_flat", self.concrete)
        self._captured = [] if self._call is self.concrete else self.concrete.captured_inputs

    def __call__(self, tensors: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if self._device is None:
            return self._call(*tensors, *self._captured) or []
        with tf.device(self._device):
            return self._call(*tensors, *self._captured) or []


def aligned_zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that `lend` can hand to TensorFlow."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    skip = -memory.ctypes.data % _ALIGNMENT
    return memory[skip : skip + size].view(dtype).reshape(shape)


def lend(arrays: Sequence[np.ndarray]) -> Callable[[], list[tf.Tensor]]:
    """A function that gives the present values of `aligned_zeros` arrays as tensors."""
    if _has_gpu() or any(array.dtype == bool for array in arrays):  # a copy would go stale
        return lambda: [_borrow(array) for array in arrays]
    return [_borrow(array) for array in arrays].copy


def _borrow(array: np.ndarray) -> tf.Tensor:
    """A tensor over the array's own memory, except for bool, which DLPack cannot pass."""
    if array.dtype == bool:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def view(tensor: tf.Tensor) -> np.ndarray:
    """A tensor's value, read-only; on the CPU without a copy."""
    array = np.asarray(tensor.numpy() if _has_gpu() else memoryview(tensor))
    array.setflags(write=False)
    return array


def find_device(name: Any) -> str:
    """TensorFlow's name for "cpu", "gpu" or "gpu:1"."""
    kind, _, index = (
        str(name).strip().lower().removeprefix("/").removeprefix("device:").partition(":")
    )
    wanted = f"/device:{kind.upper()}:{index or 0}"
    if wanted == CPU:
        return CPU
    seen = [device.name for device in tf.config.list_logical_devices()]
    if wanted not in seen:
        names = ", ".join(device.removeprefix("/device:").lower() for device in seen)
        raise InvalidInputError(f"device is {name!r}, but TensorFlow sees only: {names}.")
    return wanted


@functools.cache
def _has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))
