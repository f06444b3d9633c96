"""The cheapest public way into and out of TensorFlow. Only this file knows about it."""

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
        # The raw operation ignores jit_compile on the function that it is given: it needs an
        # outer, plain function that calls the compiled one.
        inner = tf.function(function, jit_compile=True, autograph=False) if jit else function
        outer = tf.function(lambda *tensors: inner(*tensors), autograph=False)
        self._device = device if _has_gpu() else None
        with tf.device(self._device):
            self.concrete = outer.get_concrete_function(*specs)
        with tf.init_scope():
            self.concrete.add_to_graph()
        # One XLA operation on the CPU has nothing to gain from a pool of threads around it.
        self._executor = "SINGLE_THREADED_EXECUTOR" if jit and not _has_gpu() else ""
        self._name = self.concrete.name
        self._captured = list(self.concrete.captured_inputs)
        self._types = [output.dtype.as_datatype_enum for output in self.concrete.outputs]

    def __call__(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if self._device is None:
            return self._execute(tensors)
        with tf.device(self._device):
            return self._execute(tensors)

    def _execute(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        arguments = tensors + self._captured
        outputs = _call(
            args=arguments, Tout=self._types, f=self._name, executor_type=self._executor
        )
        return outputs if self._types else []


_call = tf.raw_ops.StatefulPartitionedCall


def aligned_zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that `borrow` can hand to TensorFlow."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    skip = -memory.ctypes.data % _ALIGNMENT
    return memory[skip : skip + size].view(dtype).reshape(shape)


def borrow(array: np.ndarray) -> tf.Tensor:
    """A tensor over the memory of an `aligned_zeros` array: a tenth of the cost of a copy."""
    if array.dtype == bool:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def view(tensor: tf.Tensor) -> np.ndarray:
    """A tensor's value, read-only; on the CPU without a copy."""
    array = np.asarray(tensor.numpy() if _has_gpu() else memoryview(tensor))
    array.flags.writeable = False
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
