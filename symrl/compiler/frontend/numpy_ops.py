"""`Tracer`: stands in for a NumPy array, and turns what is done to it into nodes of the IR.

So one function on arrays is both the code that NumPy runs and the source of a native program.
Whatever would need the values themselves raises `UnsupportedError`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from symrl.compiler.ir import nodes as ir
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, Program, UnsupportedError


class Tracer(NDArrayOperatorsMixin):
    def __init__(self, node: Node) -> None:
        self.node, self.shape, self.dtype = node, node.shape, node.dtype
        self.ndim, self.size = len(node.shape), node.size

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError("it needs the values of an array in Python")

    __bool__ = __index__ = __float__ = tolist = __array__

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: ArrayLike, **options: object
    ) -> np.ndarray:
        """`x += y` arrives with `out`, and makes a new array as it does for a number."""
        if method != "__call__" or ufunc not in _UFUNCS or options.keys() - {"out"}:
            raise UnsupportedError(f"np.{ufunc.__name__} cannot be traced like this")
        *dtypes, _ = ufunc.resolve_dtypes((*map(_kind, inputs), None))
        return traced(_UFUNCS[ufunc](*map(node_of, inputs, dtypes)))

    def __array_function__(
        self, function: object, _: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> np.ndarray:
        if function not in _FUNCTIONS:
            raise UnsupportedError(f"{function} cannot be traced")
        return traced(_FUNCTIONS[function](*args, **kwargs))

    def __getitem__(
        self, index: "np.ndarray | int | slice | tuple[object, ...] | None"
    ) -> np.ndarray:
        """Slices, or one array of whole numbers for the first axis."""
        if isinstance(index, Tracer | np.ndarray):
            return traced(ops.rows(self.node, node_of(index, ops.INDEX)))
        parts = index if isinstance(index, tuple) else (index,)
        parts = parts if Ellipsis in parts else (*parts, ...)  # which keeps even one number a view
        return traced(ops.restride(self.node, lambda x: x[parts]))  # type: ignore[index]

    def astype(self, dtype: DTypeLike) -> np.ndarray:
        return traced(ops.cast(self.node, dtype))

    def reshape(self, *shape: int | tuple[int, ...]) -> np.ndarray:
        return traced(ops.restride(self.node, lambda x: x.reshape(*shape)))  # type: ignore[arg-type]

    def sum(self, axis: int | None = None, keepdims: bool = False) -> np.ndarray:
        wide = self.dtype if self.dtype.kind == "f" else ops.INDEX
        return _reduced("sum", ops.cast(self.node, wide), axis, keepdims)

    def mean(self, axis: int | None = None) -> np.ndarray:
        return self.sum(axis) / (self.size if axis is None else self.shape[axis])

    def var(self) -> np.ndarray:
        return np.square(self - self.mean()).mean()

    def max(self, axis: int | None = None, keepdims: bool = False) -> np.ndarray:
        return _reduced("max", self.node, axis, keepdims)

    def min(self, axis: int | None = None, keepdims: bool = False) -> np.ndarray:
        return _reduced("min", self.node, axis, keepdims)

    def any(self, axis: int | None = None) -> np.ndarray:
        return _reduced("max", ops.cast(self.node, bool), axis, False)

    def all(self, axis: int | None = None) -> np.ndarray:
        return _reduced("min", ops.cast(self.node, bool), axis, False)

    def argmax(self, axis: int) -> np.ndarray:
        places = traced(ops.iota(self.shape, axis))
        return np.where(self == self.max(axis, keepdims=True), places, self.size).min(axis)

    def cumsum(self, axis: int = 0, dtype: DTypeLike | None = None) -> np.ndarray:
        wide = dtype or (self.dtype if self.dtype.kind == "f" else ops.INDEX)
        return traced(ops.cumsum(ops.cast(self.node, wide), axis))


def traced(node: Node) -> np.ndarray:
    """A tracer, under the type that it stands in for."""
    return cast(np.ndarray, Tracer(node))


def is_traced(value: object) -> bool:
    return type(value) is Tracer


def node_of(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    if not isinstance(value, Tracer):
        return ir.constant(value, dtype)
    return value.node if dtype is None else ops.cast(value.node, dtype)


def as_array(value: ArrayLike, dtype: DTypeLike | None = None) -> np.ndarray:
    """`np.asarray`, which lets a tracer pass."""
    return traced(node_of(value, dtype)) if is_traced(value) else np.asarray(value, dtype)


def as_number(value: ArrayLike) -> float:
    """`float`, which lets a tracer pass."""
    return cast(float, value if is_traced(value) else float(cast(float, value)))


def inlined(program: Program, inputs: Sequence[ArrayLike]) -> list[np.ndarray]:
    """The outputs of a program that has been traced before, for other inputs."""
    given = {
        x: ops.reshape(node_of(value, x.dtype), x.shape)
        for x, value in zip(program.inputs, inputs, strict=True)
    }
    return [*map(traced, program.rewritten(lambda node: given.get(node, node)).outputs)]


def _kind(value: ArrayLike) -> np.dtype | type:
    """Python's numbers take the dtype of the arrays beside them."""
    return type(value) if type(value) in (int, float) else as_array(value).dtype


def _reduced(op: str, x: Node, axis: int | None, keep: bool) -> np.ndarray:
    return traced(ops.reduce(op, x, range(len(x.shape)) if axis is None else [axis], keep))


def _common(values: Sequence[ArrayLike]) -> list[Node]:
    kinds = (x if type(x) in (int, float) else as_array(x).dtype for x in values)
    dtype = np.result_type(*kinds)
    return [node_of(x, dtype) for x in values]


def _modulo(a: Node, b: Node) -> Node:
    """For a divisor above 0."""
    rest = ir.apply("remainder", a, b)
    return ops.select(rest < 0, rest + b, rest)


def _floor_divide(a: Node, b: Node) -> Node:
    return ir.apply("floor", a / b) if a.dtype.kind == "f" else (a - _modulo(a, b)) / b


def _is_finite(x: Node) -> Node:
    return ir.apply("abs", x) < np.inf if x.dtype.kind == "f" else ops.full(x.shape, True, bool)


def _op(name: str) -> Callable[..., Node]:
    return functools.partial(ir.apply, name)


_SAME_NAME = "add subtract multiply divide maximum minimum sqrt floor log cos less less_equal equal"
_UFUNCS: dict[np.ufunc, Callable[..., Node]] = {
    **{getattr(np, name): _op(name) for name in _SAME_NAME.split()},
    np.negative: _op("negate"),
    np.absolute: _op("abs"),
    np.float_power: _op("power"),
    np.bitwise_and: _op("and"),
    np.bitwise_or: _op("or"),
    np.bitwise_xor: _op("xor"),
    np.right_shift: _op("shift_right"),
    np.remainder: _modulo,
    np.floor_divide: _floor_divide,
    np.isfinite: _is_finite,
    np.square: lambda x: x * x,
    np.invert: lambda x: x ^ ir.constant(~np.zeros((), x.dtype)),
    np.logical_not: lambda x: ~ops.cast(x, bool),
    np.greater: lambda a, b: a > b,
    np.greater_equal: lambda a, b: a >= b,
    np.not_equal: lambda a, b: ~ir.apply("equal", a, b),
}
_FUNCTIONS: dict[object, Callable[..., Node]] = {
    np.where: lambda condition, *sides: ops.select(node_of(condition, bool), *_common(sides)),
    np.concatenate: lambda pieces, axis=0: ops.concat(_common(pieces), axis),
    np.stack: lambda pieces, axis=0: ops.stack(_common(pieces), axis),
    np.broadcast_to: lambda x, shape: ir.broadcast(x.node, tuple(shape)),
    np.zeros_like: lambda x: ops.full(x.shape, 0, x.dtype),
    np.argsort: lambda x, kind: ops.argsort(x.node),
}
