"""Kernels that begin with a matrix product, tiled in registers."""

import contextlib
import math

from symrl.compiler.backends.native.body import Body, Span
from symrl.compiler.backends.native.code import Value, Variable
from symrl.compiler.backends.native.target import Target

# A processor does not foresee strides of this many elements, so the next rows are asked for early.
_FAR, _AHEAD = 128, 8
_LINE, _CACHED = 16, 2**18  # the floats in a cache line, and in a core's own caches


def emit(body: Body, target: Target) -> int:
    """Writes the loops. Returns the number of units of work, which are tiles of rows."""
    code, product = body.code, body.kernel.head
    assert product is not None
    a, b = (body.kernel.loads[operand] for operand in product.operands)
    *batch, m, n = product.shape
    rows, columns = _tile(m, n, target)
    body.arrange({p: p.strides_in(product.shape) for p in body.pointwise_places()}, columns)
    # The other nodes take the tile from here row by row, so that their code is written once.
    vector = code.literal(0, "float", columns.width)
    tile = code.stack(vector.type, rows.width)

    with contextlib.ExitStack() as loops:
        outer = [loops.enter_context(code.loop(size)) for size in batch]
        top = rows.start(loops.enter_context(code.loop(body.end, body.begin)))
        left = columns.start(loops.enter_context(code.loop(columns.count)))
        sums = [Variable(vector) for _ in range(rows.width)]
        with code.loop(a.shape[-1]) as k:
            first = body.address(a, [*outer, top, k], a.strides)
            line = body.address(b, [*outer, k, left], b.strides)
            right = body.read(line, "float", columns)
            if b.strides[-2] >= _FAR and math.prod(b.shape) > _CACHED:
                for column in range(0, columns.width, _LINE):
                    _prefetch(line.moved("float", _AHEAD * b.strides[-2] + column))
            if a.strides[-1] >= _FAR:
                _prefetch(first.moved("float", _AHEAD * a.strides[-1] + rows.width - 1))
            for row, total in enumerate(sums):
                factor = first.moved("float", row * a.strides[-2]).load("float")
                total.set(factor.splat(columns.width).intrinsic("fmuladd", right, total.get()))
        for row, total in enumerate(sums):
            tile.moved(vector.type, row).store(total.get())
        with code.loop(rows.width) as i:
            value = tile.moved(vector.type, i).load("float", columns.width)
            body.compute([*outer, top + i, left], {product: value})
    return rows.count


def _prefetch(address: Value) -> None:
    """Only a hint, so the address may lie outside any buffer."""
    code = address.code
    reading, keep, data = (code.literal(n, "i32") for n in (0, 3, 1))
    code.call(code.symbol("llvm.prefetch"), address, reading, keep, data)


def _tile(m: int, n: int, target: Target) -> tuple[Span, Span]:
    """The tile with the fewest cycles, for two multiply-adds and two loads a cycle."""
    choices = []
    for vectors in (1, 2, 4, 8):
        columns = Span.of_vectors(n, vectors * target.lanes)
        vectors = -(-columns.width // target.lanes)
        most = min((target.registers - vectors - 1) // vectors, 12, m)
        for height in range(1, most + 1):
            rows = Span(m, height)
            each = max(height * vectors, height + 2 * vectors, 8) + 0.25 * (height + vectors)
            choices.append((each * rows.count * columns.count, rows, columns))
    return min(choices, key=lambda choice: choice[0])[1:]
