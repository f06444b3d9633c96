"""Array functions, built from the operations in `primitives`. They fold what is constant."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from symrl.compiler.ir.nodes import Node, Operand, apply, broadcast, constant, folded, view
from symrl.compiler.ir.primitives import Shape, row_major

BOOL, INDEX = np.dtype(bool), np.dtype(np.int64)


def full(shape: Sequence[int], value: float, dtype: DTypeLike) -> Node:
    return broadcast(constant(value, dtype), tuple(shape))


def cast(x: Node, dtype: DTypeLike) -> Node:
    return x if x.dtype == dtype else folded(Node("cast", (x,), x.shape, np.dtype(dtype)))


def select(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("select", condition, a, b)


def when(condition: Node, a: Node, b: Node) -> Node:
    if condition.is_constant:
        return a if condition.value() else b
    is_same = a is b or (a.uniform is not None and a.uniform == b.uniform)
    return a if is_same else folded(Node("when", (reshape(condition, ()), a, b), a.shape, a.dtype))


def restride(x: Node, function: Callable[[np.ndarray], np.ndarray]) -> Node:
    """`function(x)` for a NumPy function that gives views, whose strides NumPy then works out."""
    if x.size == 0:
        return constant(function(np.zeros(x.shape, x.dtype)))
    memory = np.empty(x.base.size, np.int8)
    result = function(np.ndarray(x.shape, np.int8, memory, x.offset, x.layout))
    if result.size == 0:
        return constant(np.zeros(result.shape, x.dtype))
    if not np.may_share_memory(result, memory):  # a reshape that strides cannot express
        return view(x, result.shape, row_major(result.shape))
    return view(x.base, result.shape, result.strides, result.ctypes.data - memory.ctypes.data)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return x if tuple(shape) == x.shape else restride(x, lambda a: a.reshape(shape))


def transpose(x: Node, order: Sequence[int]) -> Node:
    return restride(x, lambda a: a.transpose(order))


def transposed(x: Node) -> Node:
    """With the last two axes exchanged."""
    return restride(x, lambda a: a.mT)


def expand(x: Node, axis: int) -> Node:
    return restride(x, lambda a: np.expand_dims(a, axis))


def narrow(x: Node, axis: int, start: int, size: int) -> Node:
    """`size` elements along `axis`. Within one piece of a concatenation, it is of that piece."""
    axis %= len(x.shape)
    if x.op == "concat" and x.axes == (axis,):
        for piece, first in zip(x.operands, starts(x), strict=True):
            if first <= start and start + size <= first + piece.shape[axis]:
                return narrow(piece, axis, start - first, size)
    return restride(x, lambda a: a[(slice(None),) * axis + (slice(start, start + size),)])


def split(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    firsts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, first, size) for first, size in zip(firsts, sizes, strict=False)]


def concat(pieces: Sequence[Node], axis: int) -> Node:
    axis %= len(pieces[0].shape)
    pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    first, sizes = pieces[0], [piece.shape[axis] for piece in pieces]
    shape = _with(first.shape, axis, sum(sizes))
    step = first.layout[axis]
    ends = itertools.accumulate((size * step for size in sizes), initial=first.offset)
    if step and all(  # windows that lie end to end are one window
        (x.base, x.layout, x.offset) == (first.base, first.layout, end)
        for x, end in zip(pieces, ends, strict=False)
    ):
        return view(first.base, shape, first.layout, first.offset)
    return folded(Node("concat", tuple(pieces), shape, pieces[0].dtype, axes=(axis,)))


def starts(joined: Node) -> list[int]:
    """Where each piece of a concatenation begins."""
    sizes = [piece.shape[joined.axes[0]] for piece in joined.operands]
    return list(itertools.accumulate(sizes[:-1], initial=0))


def stack(pieces: Sequence[Node], axis: int) -> Node:
    return concat([expand(piece, axis) for piece in pieces], axis)


def pad(x: Node, widths: Iterable[Sequence[int]], value: Node) -> Node:
    for axis, sizes in enumerate(widths):
        before, after = (broadcast(value, _with(x.shape, axis, size)) for size in sizes)
        x = concat([before, x, after], axis)
    return x


def roll(x: Node, shift: int, axis: int) -> Node:
    moved = shift % max(x.shape[axis], 1)
    return concat(split(x, axis, [x.shape[axis] - moved, moved])[::-1], axis) if moved else x


def tile(x: Node, times: Sequence[int]) -> Node:
    pairs = list(zip(times, x.shape, strict=True))
    spread = reshape(x, [size for _, n in pairs for size in (1, n)])
    return reshape(broadcast(spread, sum(pairs, ())), [count * n for count, n in pairs])


def reduce(op: str, x: Node, axes: Iterable[int], keep: bool = True) -> Node:
    """One of `primitives.REDUCTIONS`. With `keep`, the axes stay, with size 1."""
    axes = sorted({axis % len(x.shape) for axis in axes})
    if real := tuple(axis for axis in axes if x.shape[axis] != 1):
        shape = tuple(1 if axis in real else n for axis, n in enumerate(x.shape))
        x = folded(Node(op, (x,), shape, x.dtype, axes=real))
    return x if keep else reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


def matmul(a: Node, b: Node) -> Node:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if math.prod(b.shape[:-2]) == 1 and batch and a.size:  # one tall product is the quicker
        return reshape(matmul(reshape(a, [-1, a.shape[-1]]), reshape(b, b.shape[-2:])), shape)
    a, b = (broadcast(x, batch + x.shape[-2:]) for x in (a, b))
    return folded(Node("matmul", (a, b), shape, a.dtype))


def iota(shape: Shape, axis: int) -> Node:
    """Each element's index along `axis`."""
    ones = (1,) * len(shape)
    return broadcast(constant(np.arange(shape[axis]).reshape(_with(ones, axis, -1)), INDEX), shape)


def take(x: Node, index: Node) -> Node:
    return folded(Node("take", (x, index), index.shape, x.dtype))


def rows(x: Node, index: Node) -> Node:
    """`x[index]`. An index outside it gives some elements or other."""
    inner = x.shape[1:]
    firsts = reshape(index * math.prod(inner), index.shape + (1,) * len(inner))
    return take(x, firsts + constant(np.arange(math.prod(inner)).reshape(inner), INDEX))


def cumsum(x: Node, axis: int) -> Node:
    axes = (axis % len(x.shape),)
    return x if x.shape[axis] == 1 else folded(Node("cumsum", (x,), x.shape, x.dtype, axes=axes))


def argsort(x: Node) -> Node:
    if x.shape[-1] == 1:
        return full(x.shape, 0, INDEX)
    return folded(Node("argsort", (x,), x.shape, INDEX))


def scatter(index: Node, values: Node, shape: Sequence[int]) -> Node:
    """Zeros of `shape`, with each value added at its index into the flattened result."""
    flat = reshape(broadcast(index, values.shape), [-1]), reshape(values, [-1])
    return reshape(folded(Node("scatter", flat, (math.prod(shape),), values.dtype)), shape)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])
