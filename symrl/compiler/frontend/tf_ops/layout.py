"""Rules for operations that rearrange elements, and for arithmetic on shapes."""

import math
from types import EllipsisType

import numpy as np

from symrl.compiler.frontend.tf_ops.operation import Operation, Rule, integer, integers, require
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, broadcast, constant

_Index = tuple[int | slice | EllipsisType | None, ...]


def _index(op: Operation, *bounds: Node) -> _Index:
    """A strided slice as NumPy writes it."""
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = [op.integer(f"{name}_mask") for name in names]
    index: _Index = ()
    for axis, (begin, end, step) in enumerate(zip(*map(integers, bounds), strict=True)):
        open_begin, open_end, ellipsis, new, shrink = (mask >> axis & 1 for mask in masks)
        span = slice(None if open_begin else begin, None if open_end else end, step)
        index += (... if ellipsis else None if new else begin if shrink else span,)
    return index if ... in index else (*index, ...)  # so that NumPy gives a view, not a number


def _strided_slice(op: Operation, x: Node, *bounds: Node) -> Node:
    index = _index(op, *bounds)
    return ops.restride(x, lambda a: a[index])


def _strided_slice_grad(op: Operation, shape: Node, *bounds_and_gradient: Node) -> Node:
    *bounds, g = bounds_and_gradient
    sizes = integers(shape)
    places = np.arange(math.prod(sizes)).reshape(sizes)[_index(op, *bounds)]
    if places.size and places.ndim == len(sizes):
        corner = np.unravel_index(places.flat[0], sizes)
        box = tuple(slice(start, start + n) for start, n in zip(corner, places.shape, strict=True))
        if np.array_equal(places, np.arange(math.prod(sizes)).reshape(sizes)[box]):
            widths = [(int(x.start), int(n - x.stop)) for x, n in zip(box, sizes, strict=True)]
            return ops.pad(g, widths, constant(0, g.dtype))  # far quicker than a scatter
    return ops.scatter(constant(places, ops.INDEX), g, sizes)


def _slice(op: Operation, x: Node, begins: Node, sizes: Node) -> Node:
    for axis, (begin, size) in enumerate(zip(integers(begins), integers(sizes), strict=True)):
        size = x.shape[axis] - begin if size < 0 else size
        require(0 <= begin <= x.shape[axis] - size, "reaches outside its input")
        x = ops.narrow(x, axis, begin, size)
    return x


def _split(op: Operation, axis: Node, x: Node) -> list[Node]:
    count = op.integer("num_split")
    return ops.split(x, integer(axis), [x.shape[integer(axis)] // count] * count)


def _split_sizes(op: Operation, x: Node, sizes: Node, axis: Node) -> list[Node]:
    rest = x.shape[integer(axis)] - sum(integers(sizes)) - 1
    return ops.split(x, integer(axis), [rest if n < 0 else n for n in integers(sizes)])


def _unpack(op: Operation, x: Node) -> list[Node]:
    axis = op.integer("axis")
    return [_squeeze(piece, [axis]) for piece in ops.split(x, axis, [1] * x.shape[axis])]


def _squeeze(x: Node, axes: list[int]) -> Node:
    return ops.restride(x, lambda a: a.squeeze(tuple(axes) or None))


def _reverse(op: Operation, x: Node, axes: Node) -> Node:
    return ops.restride(x, lambda a: np.flip(a, (*integers(axes),))) if x.shape else x


def _roll(op: Operation, x: Node, shifts: Node, axes: Node) -> Node:
    for shift, axis in zip(integers(shifts), integers(axes), strict=True):
        x = ops.roll(x, shift, axis)
    return x


def _pad(op: Operation, x: Node, widths: Node, value: Node | None = None) -> Node:
    return ops.pad(x, widths.value().tolist(), value or constant(0, x.dtype))


def _ensure_shape(op: Operation, x: Node) -> Node:
    require(op.shape("shape").is_compatible_with(x.shape), "does not hold")
    return x


def _concat_offset(op: Operation, axis: Node, *shapes: Node) -> list[Node]:
    offsets = np.zeros((len(shapes), shapes[0].size), shapes[0].dtype)
    offsets[1:, integer(axis)] = np.cumsum([integers(s)[integer(axis)] for s in shapes[:-1]])
    return [constant(offset) for offset in offsets]


def _broadcast_axes(op: Operation, *shapes: Node) -> list[Node]:
    """For each of two shapes, the axes along which it is broadcast against the other."""
    sizes = [integers(shape) for shape in shapes]
    rank = max(map(len, sizes))
    ones = [np.array([1] * (rank - len(one)) + one) == 1 for one in sizes]
    axes = [np.flatnonzero(is_one & (sizes[0] != sizes[1])) for is_one in ones]
    return [constant(found, shapes[0].dtype) for found in axes]


def _stitch(op: Operation, *operands: Node) -> Node:
    """Gradients use it on shapes."""
    count = op.integer("N")
    places, values = (
        np.concatenate([x.value().ravel() for x in half])
        for half in (operands[:count], operands[count:])
    )
    require(len(places) == len(values), "is supported for vectors only")
    stitched = np.zeros(places.max(initial=-1) + 1, values.dtype)
    stitched[places] = values
    return constant(stitched)


def _range(op: Operation, start: Node, limit: Node, step: Node) -> Node:
    span, stride = (limit - start).value(), step.value()  # rounded as TensorFlow rounds them
    count = math.ceil(span / stride) if start.dtype.kind == "f" else -(-int(span) // int(stride))
    return start + constant(np.arange(count), start.dtype) * step


RULES: dict[str, Rule] = {
    "BroadcastGradientArgs": _broadcast_axes,
    "BroadcastTo": lambda op, x, shape: broadcast(x, tuple(integers(shape))),
    "ConcatOffset": _concat_offset,
    "ConcatV2": lambda op, *x: ops.concat(x[:-1], integer(x[-1])),
    "Const": lambda op: constant(op.array("value")),
    "DynamicStitch": _stitch,
    "EnsureShape": _ensure_shape,
    "ExpandDims": lambda op, x, axis: ops.expand(x, integer(axis)),
    "Fill": lambda op, shape, x: broadcast(x, tuple(integers(shape))),
    "Identity": lambda op, x: x,
    "IdentityN": lambda op, *x: x,
    "InvertPermutation": lambda op, x: constant(np.argsort(x.value()), x.dtype),
    "Pack": lambda op, *x: ops.stack(x, op.integer("axis")),
    "Pad": _pad,
    "PadV2": _pad,
    "Range": _range,
    "Rank": lambda op, x: constant(len(x.shape), np.int32),
    "Reshape": lambda op, x, shape: ops.reshape(x, integers(shape)),
    "ReverseV2": _reverse,
    "Roll": _roll,
    "Shape": lambda op, x: constant(x.shape, op.dtype("out_type")),
    "ShapeN": lambda op, *xs: [constant(x.shape, op.dtype("out_type")) for x in xs],
    "Size": lambda op, x: constant(x.size, op.dtype("out_type")),
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_sizes,
    "Squeeze": lambda op, x: _squeeze(x, op.integers("squeeze_dims")),
    "StopGradient": lambda op, x: x,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_grad,
    "Tile": lambda op, x, times: ops.tile(x, integers(times)),
    "Transpose": lambda op, x, order: ops.transpose(x, integers(order)),
    "Unpack": _unpack,
}
