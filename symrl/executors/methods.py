"""Methods that are written once, on tensors, and also work on arrays."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeAlias, cast

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from symrl.compiler.frontend import tracing
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.recording import is_eager
from symrl.compiler.frontend.staging import Stage, fill
from symrl.compiler.frontend.tracing import T
from symrl.compiler.ir.nodes import UnsupportedError
from symrl.compiler.runtime.plans import BlockPlan, GraphPlan
from symrl.errors import InvalidInputError
from symrl.utils import checks, nests

Array: TypeAlias = "np.ndarray | tf.Tensor"
"""What a graph method returns: an array, or a tensor inside `compile` and `minimize`."""
Operand: TypeAlias = "ArrayLike | tf.Tensor"


# Each native shape costs a compilation. Other batches share one graph that TensorFlow runs.
_NATIVE_SHAPES, _NATIVE_NUMBERS = 8, 2**22
_shape_and_dtype = operator.attrgetter("shape", "dtype")


class _Owner(Protocol):
    _plans: dict[Hashable, object]
    streams: Streams


def graph_method(method: Callable[..., T]) -> Callable[..., T]:
    """Makes `method(self, *tensors, **constants)` callable from anywhere.

    Inside a trace it adds to that trace. On arrays it runs compiled code, and returns arrays. On
    eager tensors it runs eagerly and returns tensors, so a gradient tape sees it. `self` has
    `_plans`, a dict, and `streams` for its random draws.
    """

    @functools.wraps(method)
    def call(self: _Owner, *arguments: object, **constants: Hashable) -> T:
        leaves = nests.flatten(arguments)

        def function(*values: Operand) -> T:
            tensors = nests.rebuild(arguments, map(tf.convert_to_tensor, values))
            return method(self, *tensors, **constants)

        on_tensors = any(map(is_tensor, leaves))
        if on_tensors or is_eager() or tracing.current() is not None:
            name = _name_of(self, method)
            return run_now(name, lambda: function(*leaves), self.streams, as_arrays=not on_tensors)
        key = (method, *constants.items())
        if not isinstance(plans := self._plans.get(key), _Plans):
            plans = self._plans[key] = _Plans(_name_of(self, method))
        return cast(T, plans.run(function, leaves, self.streams))

    return call


def _name_of(owner: object, method: Callable[..., object]) -> str:
    return f"{type(owner).__name__}.{method.__name__.lstrip('_')}"


class _Plans:
    """Those of one method: native ones for its first shapes, and graphs for all others."""

    def __init__(self, name: str) -> None:
        self._name, self._room = name, _NATIVE_SHAPES
        self._native: dict[Hashable, BlockPlan] = {}
        self._graphs: dict[Hashable, GraphPlan] = {}

    def run(
        self, function: Callable[..., object], leaves: list[np.ndarray], streams: Streams
    ) -> object:
        shapes = (*map(_shape_and_dtype, leaves),)
        if plan := self._native.get(shapes) or self._compile(function, leaves, shapes):
            return fill(plan.template, [rows[0] for rows in plan.run(leaves, 1, streams)])
        kinds = tuple((leaf.ndim, leaf.shape[1:], leaf.dtype) for leaf in leaves)
        if kinds not in self._graphs:
            self._graphs[kinds] = GraphPlan(self._name, function, leaves)
        return self._graphs[kinds].run(leaves, streams)

    def _compile(
        self, function: Callable[..., object], leaves: list[np.ndarray], shapes: Hashable
    ) -> BlockPlan | None:
        if not self._room or sum(leaf.size for leaf in leaves) > _NATIVE_NUMBERS:
            return None
        stage = Stage(function, [tf.TensorSpec(x.shape, x.dtype) for x in leaves], is_step=False)
        try:
            self._native[shapes] = BlockPlan(
                self._name, stage, [False] * len(leaves), 1, None, None
            )
        except UnsupportedError:
            self._room = 0
            return None
        self._room -= 1
        return self._native[shapes]


def run_now(name: str, function: Callable[[], T], streams: Streams, *, as_arrays: bool) -> T:
    """Runs `function` in the current trace, or else eagerly in one of its own."""
    if (trace := tracing.current()) is not None:
        with trace.activated():
            return function()
    trace = tracing.EagerTrace(streams)
    with trace.activated():
        outputs = function()
    if trace.written:
        trace.commit(name, outputs)
    streams.count += bool(trace.draws)
    if as_arrays:
        return nests.apply(lambda x: x.numpy() if is_tensor(x) else x, outputs)
    return outputs


def is_tensor(value: object) -> bool:
    """TensorFlow takes microseconds to say no to an array."""
    return type(value) is not np.ndarray and tf.is_tensor(value)


def active_trace() -> tracing.Trace:
    """The trace of the graph method that is running."""
    trace = tracing.current()
    assert trace is not None
    return trace


def operand(name: str, value: object, dtype: DTypeLike) -> Array:
    """An argument for a graph method: a tensor stays one, anything else becomes a finite array."""
    if not is_tensor(value):
        return checks.finite(name, value, dtype)
    if not tf.is_symbolic_tensor(value) and tracing.current() is None:
        checks.finite(name, value)
    return tf.cast(value, dtype)


def column(name: str, value: object, dtype: DTypeLike) -> Array:
    """One number for each row, `(B,)`. `(B, 1)` is accepted, since it would broadcast wrongly."""
    shape = tuple((array := operand(name, value, dtype)).shape)
    if len(shape) not in (1, 2) or shape[1:] not in ((), (1,)):
        raise InvalidInputError(f"{name} must have shape (batch,) or (batch, 1), got {shape}.")
    return array[:, 0] if len(shape) == 2 else array


def same_rows(**batches: object) -> None:
    """Refuses batches that are empty or differ in length."""
    if len(sizes := {x.shape[0] for x in nests.flatten(batches)}) == 1 and 0 not in sizes:
        return
    rows = {nests.label(path): leaf.shape[0] for path, leaf in nests.leaves(batches)}
    rows = {name: count for name, count in rows.items() if count is not None}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        lengths = ", ".join(f"{name} has {count}" for name, count in rows.items())
        raise InvalidInputError(f"Batches must have the same, nonzero number of rows: {lengths}.")


def reshape(value: Array, shape: Sequence[int]) -> Array:
    """Reshapes an array or a tensor. An idle reshape would only slow tracing."""
    if not is_tensor(value):
        return np.reshape(value, shape)
    return value if value.shape == shape else tf.reshape(value, shape)


def concatenate(pieces: Sequence[Array]) -> Array:
    """Arrays or tensors as one flat vector."""
    flat = [reshape(piece, [math.prod(piece.shape)]) for piece in pieces]
    return tf.concat(flat, axis=0) if any(map(is_tensor, flat)) else np.concatenate(flat)
