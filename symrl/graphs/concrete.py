"""Tracing a function once, without leaving it behind in TensorFlow."""

import contextlib
from collections.abc import Callable, Sequence

import tensorflow as tf


def concrete_function(
    function: Callable[..., object], specs: Sequence[tf.TensorSpec], *, jit: bool = False
) -> "tf.types.experimental.ConcreteFunction":
    """`function`, traced. It can be run and read, but no longer differentiated."""
    traced = tf.function(function, jit_compile=jit, autograph=False).get_concrete_function(*specs)
    # Each use of a custom gradient, such as SiLU's, is registered for good, and holds its whole
    # graph. The registry is not public, so a release that moves it only leaks again.
    with contextlib.suppress(ImportError, AttributeError):
        from tensorflow.python.framework.ops import _gradient_registry

        for op in traced.graph.get_operations():
            if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
                name = op.get_attr("_gradient_op_type").decode()
                if name.startswith("CustomGradient-"):
                    _gradient_registry._registry.pop(name, None)  # noqa: SLF001
    return traced
