"""Kernels that do little but move elements: transpositions, scatters, running sums and sorting."""

import contextlib
import math

from symrl.compiler.backends.native import elementwise
from symrl.compiler.backends.native.body import Body, Span
from symrl.compiler.backends.native.code import Value, Variable
from symrl.compiler.backends.native.target import Target
from symrl.compiler.ir.nodes import Node


def emit_transpose(body: Body, target: Target) -> int:
    """Square blocks are turned in registers, which is far quicker than gathering."""
    code, (source, result) = body.code, body.kernel.places
    *batch, height, width = result.shape
    side = min(target.lanes, 1 << (min(height, width).bit_length() - 1))
    side = side if source.strides[-2] == 1 else 1
    rows, columns = Span(height, side), Span(width, side)
    with contextlib.ExitStack() as loops:
        outer = [loops.enter_context(code.loop(size)) for size in batch]
        left = columns.start(loops.enter_context(code.loop(body.end, body.begin)))
        top = rows.start(loops.enter_context(code.loop(rows.count)))
        first, corner = (body.address(p, [*outer, top, left], p.strides) for p in (source, result))
        block = [
            first.moved("float", i * source.strides[-1]).load("float", side) for i in range(side)
        ]
        half = side // 2
        zips = [[start + i // 2 + i % 2 * side for i in range(side)] for start in (0, half)]
        for _ in range(side.bit_length() - 1):
            block = [
                block[i].shuffle(block[i + half], order) for i in range(half) for order in zips
            ]
        for i, row in enumerate(block):
            corner.moved("float", i * result.strides[-2]).store(row)
    return columns.count


def emit_scatter(body: Body, target: Target) -> int:
    node, (indices, values), result = _serial(body)
    code, kind = body.code, elementwise.element(node.dtype)
    with code.loop(node.size) as i:
        result.moved(kind, i).store(code.literal(0, kind))
    with code.loop(node.operands[0].size) as i:
        index = indices.moved("i64", i).load("i64")
        with code.when(index.compare("ult", node.size)):
            total = result.moved(kind, index)
            total.store(total.load(kind) + values.moved(kind, i).load(kind))
    return 1


def emit_cumsum(body: Body, target: Target) -> int:
    node, (values,), result = _serial(body)
    code, kind, (axis,) = body.code, elementwise.element(node.dtype), node.axes
    size, inner = node.shape[axis], math.prod(node.shape[axis + 1 :])
    with code.loop(node.size // (size * inner)) as outer, code.loop(inner) as column:
        total = Variable(code.literal(0, kind))
        with code.loop(size) as row:
            place = (outer * size + row) * inner + column
            total.set(total.get() + values.moved(kind, place).load(kind))
            result.moved(kind, place).store(total.get())
    return 1


def emit_merge(body: Body, target: Target) -> int:
    """A merge sort of indices, whose passes take turns in the two halves and end in the first."""
    node, (keys,), result = _serial(body)
    code, dtype, size = body.code, node.operands[0].dtype, node.shape[-1]
    kind, less = elementwise.element(dtype), elementwise.operations(dtype)["less"]
    passes, half = (size - 1).bit_length(), node.size // 2
    with code.loop(half // size) as row:

        def order(turn: Value) -> Value:
            return result.moved("i64", ((passes - turn) & 1) * half + row * size)

        with code.loop(size) as i:
            order(code.literal(0)).moved("i64", i).store(i)
        with code.loop(passes) as turn:
            source, merged, width = (
                order(turn),
                order(turn + 1),
                code.literal(1).binary("shl", turn),
            )
            with code.loop((width * 2 + (size - 1)) / (width * 2)) as run:
                first = run * width * 2
                middle, end = ((first + width * n).intrinsic("smin", size) for n in (1, 2))
                left, right = Variable(first), Variable(middle)
                with code.loop(end, first) as i:
                    heads = (x.get().intrinsic("smin", size - 1) for x in (left, right))
                    a, b = (source.moved("i64", head).load("i64") for head in heads)
                    key_a, key_b = (keys.moved(kind, row * size + x).load(kind) for x in (a, b))
                    takes_b = (right.get() < end) & (~(left.get() < middle) | less(key_b, key_a))
                    merged.moved("i64", i).store(takes_b.select(b, a))
                    right.set(right.get() + takes_b.convert("zext", "i64"))
                    left.set(left.get() + (~takes_b).convert("zext", "i64"))
    return 1


def _serial(body: Body) -> tuple[Node, list[Value], Value]:
    """The kernel's one node, and the addresses of its operands and of its result."""
    kernel, node = body.kernel, body.kernel.nodes[0]
    operands = [body.addresses[kernel.loads[x]] for x in node.operands]
    return node, operands, body.addresses[kernel.stores[0][1]]
