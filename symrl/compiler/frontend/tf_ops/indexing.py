"""Rules for operations whose indices are data.

An index outside its array is reported through `conditions`, once the call is over. Until then it
must do no harm: reading there gives NaN, or 0 for integers, and adding there is dropped.
"""

import math
from collections.abc import Sequence

from symrl.compiler.frontend.tf_ops.operation import Operation, Rule, integer, integers, require
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, apply, broadcast, constant
from symrl.compiler.ir.primitives import Shape


def _flat_index(coordinates: Sequence[Node], shape: Shape) -> Node:
    """Where the slices `array[coordinates]` lie in a flattened array of `shape`; -1 if outside."""
    count = len(coordinates)
    flat, is_inside = constant(0, ops.INDEX), constant(True)
    for coordinate, size in zip(coordinates, shape, strict=False):
        coordinate = ops.cast(coordinate, ops.INDEX)
        flat = flat * size + coordinate
        is_inside = is_inside & (coordinate >= 0) & (coordinate < size)
    width = math.prod(shape[count:])
    first = ops.select(is_inside, flat, -1) * width
    within = ops.reshape(ops.iota((width,), 0), shape[count:])
    return ops.reshape(first, first.shape + (1,) * len(within.shape)) + within


def _read(x: Node, coordinates: Sequence[Node]) -> Node:
    index = _flat_index(coordinates, x.shape)
    outside = math.nan if x.dtype.kind == "f" else 0
    if x.size == 0:
        return ops.full(index.shape, outside, x.dtype)
    return ops.select(index < 0, outside, ops.take(x, index))


def _gather(op: Operation, x: Node, index: Node, axis: Node) -> Node:
    along, batch = integer(axis) % len(x.shape), op.integer("batch_dims")
    batch += len(index.shape) * (batch < 0)
    shape = x.shape[:along] + index.shape[batch:]
    index = ops.reshape(index, index.shape[:batch] + (1,) * (along - batch) + index.shape[batch:])
    return _read(x, [*(ops.iota(shape, i) for i in range(along)), broadcast(index, shape)])


def _coordinates(index: Node) -> list[Node]:
    require(index.shape[-1] > 0, "needs at least one coordinate")
    pieces = ops.split(index, -1, [1] * index.shape[-1])
    return [ops.reshape(piece, index.shape[:-1]) for piece in pieces]


def _add_at(coordinates: Sequence[Node], values: Node, shape: Shape) -> Node:
    return ops.scatter(_flat_index(coordinates, shape), values, shape)


def _segment_sum(op: Operation, values: Node, segments: Node, count: Node) -> Node:
    return _add_at([segments], values, (integer(count), *values.shape[len(segments.shape) :]))


def _one_hot(op: Operation, index: Node, depth: Node, on: Node, off: Node) -> Node:
    axis = op.integer("axis")
    index = ops.expand(ops.cast(index, ops.INDEX), axis)
    shape = list(index.shape)
    shape[axis] = integer(depth)
    return ops.select(apply("equal", index, ops.iota(tuple(shape), axis)), on, off)


def _top_k(op: Operation, x: Node, count: Node) -> list[Node]:
    """NaN counts as the largest, so that it is not lost."""
    require(integer(count) <= x.shape[-1], "asks for more than there is")
    if x.dtype.kind == "f":
        keys = ops.select(apply("equal", x, x), -x, -math.inf)
    else:  # unlike negation, this cannot overflow
        keys = -1 - ops.cast(x, ops.INDEX)
    index = ops.narrow(ops.argsort(keys), -1, 0, integer(count))
    rows = (ops.iota(index.shape, axis) for axis in range(len(x.shape) - 1))
    return [
        ops.take(x, _flat_index([*rows, index], x.shape)),
        ops.cast(index, op.dtype("index_type")),
    ]


RULES: dict[str, Rule] = {
    "GatherNd": lambda op, x, index: _read(x, _coordinates(index)),
    "GatherV2": _gather,
    "OneHot": _one_hot,
    "ScatterNd": lambda op, index, x, shape: _add_at(_coordinates(index), x, (*integers(shape),)),
    "TensorScatterAdd": lambda op, x, index, added: (
        x + _add_at(_coordinates(index), added, x.shape)
    ),
    "TopKV2": _top_k,
    "UnsortedSegmentSum": _segment_sum,
}
