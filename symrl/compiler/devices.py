"""Where TensorFlow keeps tensors."""

import functools

import numpy as np
import tensorflow as tf

from symrl.errors import InvalidInputError

CPU = "/device:CPU:0"


def view(tensor: tf.Tensor) -> np.ndarray:
    """A tensor's value, read-only; on the CPU without a copy."""
    array = np.asarray(tensor.numpy() if has_gpu() else memoryview(tensor))
    array.setflags(write=False)
    return array


def find_device(name: object) -> str:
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
def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))
