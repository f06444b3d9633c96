"""Methods that are written once, on tensors, and also work on arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.basics import checks, nests
from symrl.basics.randomness import Streams
from symrl.compiler import tracing
from symrl.compiler.plans import GraphPlan
from symrl.errors import InvalidInputError

Array: TypeAlias = "np.ndarray | tf.Tensor"
"""What a graph method returns: an array, or a tensor inside `compile` and `minimize`."""
Operand: TypeAlias = "ArrayLike | tf.Tensor"


def graph_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `method(self, *tensors, **constants)` callable from anywhere.

    Inside a trace it adds to that trace. On arrays it runs a graph that is traced once for all
    batch sizes, and returns arrays. On eager tensors it runs eagerly and returns tensors, so a
    gradient tape sees it. `self` has `_plans`, a dict, and `streams` for its random draws.
    """

    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **constants: Any) -> Any:
        leaves = [leaf for _, leaf in nests.leaves(arguments)]

        def function(*values: Any) -> Any:
            return method(
                self, *nests.rebuild(arguments, map(tf.convert_to_tensor, values)), **constants
            )

        name = f"{type(self).__name__}.{method.__name__.lstrip('_')}"
        on_tensors = any(map(tf.is_tensor, leaves))
        if on_tensors or tracing.is_eager() or tracing.current() is not None:
            return run_now(name, lambda: function(*leaves), self.streams, as_arrays=not on_tensors)
        kinds = tuple((leaf.ndim, leaf.shape[1:], leaf.dtype) for leaf in leaves)
        key = (method, kinds, *constants.items())
        if key not in self._plans:
            self._plans[key] = GraphPlan(name, function, leaves)
        return self._plans[key].run(leaves, self.streams)

    return call


def run_now(name: str, function: Callable[[], Any], streams: Streams, *, as_arrays: bool) -> Any:
    """Runs `function` in the current trace, or else eagerly in one of its own."""
    if (trace := tracing.current()) is not None:
        with trace.activated():
            return function()
    trace = tracing.EagerTrace(streams)
    with trace.activated():
        outputs = function()
    if trace.written:
        trace.commit(name, outputs)
    return (
        nests.apply(lambda x: x.numpy() if tf.is_tensor(x) else x, outputs)
        if as_arrays
        else outputs
    )


def active_trace() -> tracing.Trace:
    """The trace of the graph method that is running."""
    trace = tracing.current()
    assert trace is not None
    return trace


def operand(name: str, value: Any, dtype: Any) -> Any:
    """An argument for a graph method: a tensor stays one, anything else becomes a finite array."""
    if not tf.is_tensor(value):
        return checks.finite(name, value, dtype)
    if not tf.is_symbolic_tensor(value) and tracing.current() is None:
        checks.finite(name, value)
    return tf.cast(value, dtype)


def column(name: str, value: Any, dtype: Any) -> Any:
    """One number for each row, `(B,)`. `(B, 1)` is accepted, since it would broadcast wrongly."""
    value = operand(name, value, dtype)
    shape = tuple(value.shape)
    if len(shape) not in (1, 2) or shape[1:] not in ((), (1,)):
        raise InvalidInputError(f"{name} must have shape (batch,) or (batch, 1), got {shape}.")
    return value[:, 0] if len(shape) == 2 else value


def same_rows(**batches: Any) -> None:
    """Refuses batches that are empty or differ in length."""
    rows = {nests.label(path): leaf.shape[0] for path, leaf in nests.leaves(batches)}
    rows = {name: count for name, count in rows.items() if count is not None}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        lengths = ", ".join(f"{name} has {count}" for name, count in rows.items())
        raise InvalidInputError(f"Batches must have the same, nonzero number of rows: {lengths}.")


def reshape(value: Any, shape: Sequence[int]) -> Any:
    """Reshapes an array or a tensor. An idle reshape would only slow tracing."""
    if not tf.is_tensor(value):
        return np.reshape(value, shape)
    return value if value.shape == shape else tf.reshape(value, shape)


def concatenate(pieces: Sequence[Any]) -> Any:
    """Arrays or tensors as one flat vector."""
    flat = [reshape(piece, [math.prod(piece.shape)]) for piece in pieces]
    return tf.concat(flat, axis=0) if any(map(tf.is_tensor, flat)) else np.concatenate(flat)
