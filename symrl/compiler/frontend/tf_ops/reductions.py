"""Rules for operations that sum or compare along axes: reductions, softmax and products."""

import math

from symrl.compiler.frontend.tf_ops.operation import Operation, Rule, integer, integers, require
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, apply, constant
from symrl.compiler.ir.primitives import REDUCTIONS, identity


def _reduction(kind: str) -> Rule:
    return lambda op, x, axes: ops.reduce(kind, x, integers(axes), op.flag("keep_dims"))


def _mean(op: Operation, x: Node, axes: Node) -> Node:
    require(x.dtype.kind == "f", "is supported for floats only")
    total = ops.reduce("sum", x, integers(axes), op.flag("keep_dims"))
    return total / (x.size // max(total.size, 1))


def _position(kind: str) -> Rule:
    """The index of the first extreme; with a NaN among the values, 0."""

    def rule(op: Operation, x: Node, axis: Node) -> Node:
        along = integer(axis)
        extreme = ops.reduce(kind, x, [along])
        is_beaten = x < extreme if kind == "max" else x > extreme
        places = ops.select(is_beaten, x.shape[along] - 1, ops.iota(x.shape, along))
        return ops.cast(ops.reduce("min", places, [along], keep=False), op.dtype("output_type"))

    return rule


def _exponentials(logits: Node) -> tuple[Node, Node, Node]:
    """The logits less their maximum, the exponentials of those, and their sum."""
    shifted = logits - ops.reduce("max", logits, [-1])
    powers = apply("exp", shifted)
    return shifted, powers, ops.reduce("sum", powers, [-1])


def _softmax(logits: Node) -> Node:
    _, powers, total = _exponentials(logits)
    return powers * (1 / total)


def _log_softmax(logits: Node) -> Node:
    shifted, _, total = _exponentials(logits)
    return shifted - apply("log", total)


def _cross_entropy(op: Operation, logits: Node, labels: Node) -> list[Node]:
    loss = ops.reduce("sum", labels * -_log_softmax(logits), [-1], keep=False)
    return [loss, _softmax(logits) - labels]


def _sparse_cross_entropy(op: Operation, logits: Node, labels: Node) -> list[Node]:
    """A label outside the classes gives NaN, as it does in TensorFlow on a GPU."""
    label = ops.expand(ops.cast(labels, ops.INDEX), 1)
    is_chosen = apply("equal", label, ops.iota(logits.shape, 1))
    is_valid = (label >= 0) & (label < logits.shape[1])
    terms = ops.select(is_valid, ops.select(is_chosen, -_log_softmax(logits), 0), math.nan)
    gradient = ops.select(is_valid, _softmax(logits) - ops.cast(is_chosen, logits.dtype), math.nan)
    return [ops.reduce("sum", terms, [-1], keep=False), gradient]


def _product(*flags: str) -> Rule:
    def rule(op: Operation, *sides: Node) -> Node:
        pairs = zip(sides, flags, strict=True)
        return ops.matmul(*(ops.transposed(x) if op.flag(flag) else x for x, flag in pairs))

    return rule


def _einsum(op: Operation, *operands: Node) -> Node:
    """Two operands, as one batched product."""
    *sides, result = terms = op.text("equation").replace("->", ",").split(",")
    is_plain = all(len(set(term)) == len(term) for term in terms) and len(sides) == 2
    require(is_plain, "is supported for two operands without an ellipsis or a repeated index")
    left, right = sides
    require(set(left) ^ set(right) <= set(result), "cannot sum over an index of one operand")
    sizes = dict(zip(left + right, operands[0].shape + operands[1].shape, strict=True))
    batch = [i for i in result if i in left and i in right]
    rows, columns = ([i for i in side if i in result and i not in batch] for side in sides)
    inner = [i for i in left if i not in result]

    def grouped(x: Node, indices: str, *groups: list[str]) -> Node:
        x = ops.transpose(x, [indices.index(i) for group in groups for i in group])
        return ops.reshape(x, [math.prod(sizes[i] for i in group) for group in groups])

    product = ops.matmul(
        grouped(operands[0], left, batch, rows, inner),
        grouped(operands[1], right, batch, inner, columns),
    )
    order = batch + rows + columns
    return ops.transpose(
        ops.reshape(product, [sizes[i] for i in order]), [*map(order.index, result)]
    )


def _cross(op: Operation, a: Node, b: Node) -> Node:
    return ops.roll(a * ops.roll(b, -1, -1) - ops.roll(a, -1, -1) * b, -1, -1)


def _delayed(x: Node, axis: int, by: int, first: float) -> Node:
    """Moved along `axis`, with `first` in the places that fall free."""
    widths = [(by * (i == axis), 0) for i in range(len(x.shape))]
    return ops.pad(ops.narrow(x, axis, 0, x.shape[axis] - by), widths, constant(first, x.dtype))


def _running(reduction: str) -> Rule:
    """Each round doubles the run of elements that one holds."""

    def rule(op: Operation, x: Node, axis: Node) -> Node:
        along, step = integer(axis) % len(x.shape), -1 if op.flag("reverse") else 1
        order, first = (
            (*[slice(None)] * along, slice(None, None, step)),
            identity(reduction, x.dtype),
        )
        x = ops.restride(x, lambda a: a[order])
        x = _delayed(x, along, 1, first) if op.flag("exclusive") else x
        for power in range((x.shape[along] - 1).bit_length()):
            x = apply(REDUCTIONS[reduction], x, _delayed(x, along, 2**power, first))
        return ops.restride(x, lambda a: a[order])

    return rule


RULES: dict[str, Rule] = {
    "All": _reduction("min"),
    "Any": _reduction("max"),
    "ArgMax": _position("max"),
    "ArgMin": _position("min"),
    "BatchMatMulV2": _product("adj_x", "adj_y"),
    "Cross": _cross,
    "Cumprod": _running("product"),
    "Cumsum": _running("sum"),
    "Einsum": _einsum,
    "L2Loss": lambda op, x: 0.5 * ops.reduce("sum", x * x, range(len(x.shape)), keep=False),
    "LogSoftmax": lambda op, x: _log_softmax(x),
    "MatMul": _product("transpose_a", "transpose_b"),
    "Max": _reduction("max"),
    "Mean": _mean,
    "Min": _reduction("min"),
    "Prod": _reduction("product"),
    "Softmax": lambda op, x: _softmax(x),
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "Sum": _reduction("sum"),
}
