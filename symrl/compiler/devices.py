"""Where TensorFlow keeps tensors."""

import functools
import os

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import context_safe

from symrl.errors import InvalidInputError, UsageError

CPU = "/device:CPU:0"
_lost_its_threads = False


def _note_fork() -> None:
    global _lost_its_threads
    _lost_its_threads = getattr(context_safe(), "_initialized", False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def refuse_if_forked() -> None:
    """TensorFlow would wait for ever for threads that only the parent has."""
    if _lost_its_threads:
        raise UsageError(
            "TensorFlow cannot run in a process that was forked after it had started. Make the "
            'process with multiprocessing.get_context("spawn").'
        )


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
