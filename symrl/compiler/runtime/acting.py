"""Chooses the back end for a function without effects: native code, NumPy or TensorFlow."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from symrl.compiler import backends
from symrl.compiler.backends.checked import CheckedFunction
from symrl.compiler.backends.native.acting import NativeFunction
from symrl.compiler.backends.numpy import NumpyFunction
from symrl.compiler.backends.plain_tensorflow import GraphFunction
from symrl.compiler.frontend import tf_ops
from symrl.compiler.frontend.conditions.rewriting import CheckedGraph
from symrl.compiler.frontend.tf_ops.operation import numpy_type
from symrl.compiler.ir import nodes as ir
from symrl.graphs.concrete import concrete_function


def build(
    function: Callable[..., Sequence[tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
    n_state: int,
    wanted: str,
) -> tuple[backends.Function, str | None]:
    """The function, whose first `n_state` arguments are state, and why it runs no faster."""

    @functools.cache
    def read() -> tuple[ir.Program, list[str]]:
        traced = concrete_function(function, specs)
        inputs = [ir.placeholder(spec.shape, numpy_type(spec.dtype)) for spec in specs]
        given = {tensor.name: node for tensor, node in zip(traced.inputs, inputs, strict=False)}
        checked = CheckedGraph(traced.graph)
        program = tf_ops.read(traced, inputs, given, checked)
        return program, checked.messages if len(program.outputs) > len(traced.outputs) else []

    def on(kind: Callable[[ir.Program, int], backends.Function]) -> backends.Function:
        program, messages = read()
        built = kind(program, n_state)
        return CheckedFunction(built, messages) if messages else built

    try:
        return backends.choose(
            "Acting", wanted, lambda: on(NativeFunction), lambda: on(NumpyFunction)
        )
    except ir.UnsupportedError as reason:
        return GraphFunction(function, specs), str(reason)
