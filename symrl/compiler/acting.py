"""Chooses the back end for a function without effects: native code, NumPy or TensorFlow."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from symrl.compiler import backends, ir, reading
from symrl.compiler.backends.graph import GraphFunction
from symrl.compiler.backends.native.functions import NativeFunction
from symrl.compiler.backends.numpy import NumpyFunction
from symrl.compiler.reading.operation import numpy_type
from symrl.graphs.concrete import concrete_function


def build(
    function: Callable[..., Sequence[tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
    n_state: int,
    wanted: str,
) -> tuple[backends.Function, str | None]:
    """The function, whose first `n_state` arguments are state, and why it runs no faster."""

    @functools.cache
    def program() -> ir.Program:
        traced = concrete_function(function, specs)
        inputs = [ir.placeholder(spec.shape, numpy_type(spec.dtype)) for spec in specs]
        given = {tensor.name: node for tensor, node in zip(traced.inputs, inputs, strict=False)}
        return reading.read(traced, inputs, given)

    def native() -> backends.Function:
        return NativeFunction(program(), n_state)

    try:
        return backends.choose("Acting", wanted, native, lambda: NumpyFunction(program(), n_state))
    except ir.UnsupportedError as reason:
        return GraphFunction(function, specs), str(reason)
