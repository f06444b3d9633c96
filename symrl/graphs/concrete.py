"""Tracing a function once, without leaving anything behind in TensorFlow."""

from collections.abc import Callable, Sequence

import tensorflow as tf


def concrete_function(
    function: Callable[..., object], specs: Sequence[tf.TensorSpec], *, jit: bool = False
) -> "tf.types.experimental.ConcreteFunction":
    """`function`, traced. It can be run and read, but no longer differentiated."""
    return tf.function(function, jit_compile=jit, autograph=False).get_concrete_function(*specs)
