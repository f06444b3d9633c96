"""For each operation that TensorFlow can refuse for its values: when it does not, and why."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef


@dataclass(frozen=True)
class Condition:
    """`holds(operation, *operands)` gives bools that must all be true. Shapes are not known yet."""

    cause: str
    holds: Callable[..., tf.Tensor]
    operands: tuple[int, ...]
    """The positions of those that it takes."""


def _wide(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.int64)


def _sizes(x: tf.Tensor) -> tf.Tensor:
    is_variable = x.dtype == tf.resource
    shape = tf.raw_ops.VariableShape if is_variable else tf.raw_ops.Shape
    return _wide(shape(input=x))


def _below(index: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    return (_wide(index) >= 0) & (_wide(index) < _wide(limit))


def _gather(op: NodeDef, x: tf.Tensor, index: tf.Tensor, axis: tf.Tensor) -> tf.Tensor:
    return _below(index, _sizes(x)[axis])


def _rows(op: NodeDef, x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return _below(index, _sizes(x)[op.attr["batch_dims"].i])


def _points_within(op: NodeDef, shape: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    is_ignored = op.attr["bad_indices_policy"].s == b"IGNORE"
    return _below(index, shape[: tf.shape(index)[-1]]) | is_ignored


def _points(op: NodeDef, x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return _points_within(op, _sizes(x), index)


def _element(op: NodeDef, x: tf.Tensor, begin: tf.Tensor) -> tf.Tensor:
    """A span is cut to fit, but a single index has to be there."""
    single, new, ellipsis = (
        op.attr[f"{name}_mask"].i for name in ("shrink_axis", "new_axis", "ellipsis")
    )
    sizes, begin, inside = _sizes(x), _wide(begin), []
    for place in (i for i in range(single.bit_length()) if single >> i & 1):
        before = (1 << place) - 1
        axis = place - (new & before).bit_count()
        if ellipsis & before:
            axis += new.bit_count() - tf.size(begin)  # from the end
        inside.append((begin[place] >= -sizes[axis]) & (begin[place] < sizes[axis]))
    return tf.stack(inside)


def _window(op: NodeDef, x: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return (begin >= 0) & (_wide(begin + tf.maximum(size, 0)) <= _sizes(x))


def _item(op: NodeDef, items: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return _below(index, tf.raw_ops.TensorListLength(input_handle=items))


def _each(kinds: str, condition: Condition, prefix: str = "") -> dict[str, Condition]:
    return {prefix + kind: condition for kind in kinds.split()}


_OUTSIDE = "an index is outside an array"
_ON_INTEGERS = {
    **_each(
        "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod",
        Condition("an integer is divided by zero", lambda op, x: tf.not_equal(x, 0), (1,)),
    ),
    "Pow": Condition("an integer has a negative exponent", lambda op, x: _wide(x) >= 0, (1,)),
}
_CONDITIONS = {
    "Assert": Condition("an assertion does not hold", lambda op, x: x, (0,)),
    **_each(
        "CheckNumerics CheckNumericsV2",
        Condition("a value is NaN or infinite", lambda op, x: tf.math.is_finite(x), (0,)),
    ),
    "GatherV2": Condition(_OUTSIDE, _gather, (0, 1, 2)),
    **_each("Gather ResourceGather", Condition(_OUTSIDE, _rows, (0, 1))),
    **_each("Add Sub Update", Condition(_OUTSIDE, _rows, (0, 1)), "ResourceScatter"),
    **_each("GatherNd ResourceGatherNd", Condition(_OUTSIDE, _points, (0, 1))),
    **_each("Add Max Min Sub Update", Condition(_OUTSIDE, _points, (0, 1)), "TensorScatter"),
    **_each("Add Sub Update", Condition(_OUTSIDE, _points, (0, 1)), "ResourceScatterNd"),
    "ScatterNd": Condition(_OUTSIDE, _points_within, (2, 0)),
    "Slice": Condition("a slice is outside an array", _window, (0, 1, 2)),
    "StridedSlice": Condition(_OUTSIDE, _element, (0, 1)),
    "TensorListGetItem": Condition(_OUTSIDE, _item, (0, 1)),
    **_each(  # a negative one asks for its values to be dropped
        "Max Min Prod Sum",
        Condition("a segment is beyond the last", lambda op, i, n: _wide(i) < _wide(n), (1, 2)),
        "UnsortedSegment",
    ),
    **_each("Bincount DenseBincount", Condition("a value is negative", lambda op, x: x >= 0, (0,))),
    "SparseSoftmaxCrossEntropyWithLogits": Condition(
        "a label is outside the classes", lambda op, x, i: _below(i, _sizes(x)[-1]), (0, 1)
    ),
}


def condition_of(node: NodeDef, constant: Callable[[str], np.ndarray | None]) -> Condition | None:
    """None if it cannot fail. `constant` gives the value of an input that is one."""
    if node.op in _ON_INTEGERS:
        is_integer = tf.as_dtype(node.attr["T"].type).is_integer
        second = constant(node.input[1]) if is_integer else None
        is_safe = not is_integer or (second is not None and (second > 0).all())
        return None if is_safe else _ON_INTEGERS[node.op]
    # Tracing has refused constant bounds that do not fit.
    if node.op == "StridedSlice" and (
        not node.attr["shrink_axis_mask"].i or constant(node.input[1]) is not None
    ):
        return None
    if node.op == "Slice" and all(constant(x) is not None for x in node.input[1:3]):
        return None
    return _CONDITIONS.get(node.op)
