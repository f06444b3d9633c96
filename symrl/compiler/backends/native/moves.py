"""Kernels that only move elements: transpositions and scatters."""

import contextlib

from symrl.compiler.backends.native import elementwise
from symrl.compiler.backends.native.body import Body, Span
from symrl.compiler.backends.native.target import Target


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
    code, node = body.code, body.kernel.head
    assert node is not None
    indices, values = (body.addresses[body.kernel.loads[x]] for x in node.operands)
    result, kind = body.addresses[body.kernel.stores[0][1]], elementwise.element(node.dtype)
    with code.loop(node.size) as i:
        result.moved(kind, i).store(code.literal(0, kind))
    with code.loop(node.operands[0].size) as i:
        index = indices.moved("i64", i).load("i64")
        with code.when(index.compare("ult", node.size)):
            total = result.moved(kind, index)
            total.store(total.load(kind) + values.moved(kind, i).load(kind))
    return 1
