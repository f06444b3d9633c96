"""Kernels of pointwise nodes and reductions."""

import contextlib
from dataclasses import dataclass

from symrl.compiler.backends.native import elementwise
from symrl.compiler.backends.native.body import Body, Span
from symrl.compiler.backends.native.code import Value, Variable
from symrl.compiler.backends.native.kernels import Kernel, Place
from symrl.compiler.backends.native.target import Target
from symrl.compiler.ir.nodes import Node
from symrl.compiler.ir.primitives import REDUCTIONS, identity


@dataclass
class _Axis:
    size: int
    is_reduced: bool
    strides: dict[Place, int]


def emit(body: Body, target: Target) -> int:
    """Writes the loops, with vectors along the last axis. Returns the number of units of work."""
    kernel, code = body.kernel, body.code
    axes = _axes(kernel, body.pointwise_places())
    # A short reduction waits for its own additions, unless several are under way.
    is_short = kernel.reductions and len(kernel.nodes) <= 3 and axes[-1].size >= 4 * target.lanes
    last = Span.of_vectors(axes[-1].size, target.lanes * (4 if is_short else 1))
    spans = [*(Span(axis.size, 1) for axis in axes[:-1]), last]
    body.arrange({p: tuple(axis.strides[p] for axis in axes) for p in axes[0].strides}, last)
    kept = [i for i, axis in enumerate(axes) if not axis.is_reduced]
    pieces: list[Value | None] = [None] * len(axes)
    index = pieces.copy()

    def open_loops(stack: contextlib.ExitStack, which: list[int]) -> None:
        for i in which:
            bounds = (body.end, body.begin) if kept[:1] == [i] else (spans[i].count, 0)
            piece = pieces[i] = stack.enter_context(code.loop(*bounds))
            index[i] = spans[i].start(piece)

    with contextlib.ExitStack() as outer:
        open_loops(outer, kept)
        totals = {node: Variable(_start(body, node, last)) for node in kernel.reductions}
        result_index = index.copy()
        with contextlib.ExitStack() as inner:
            open_loops(inner, [i for i in range(len(axes)) if i not in kept])
            values = body.compute(index, {})
            for node, total in totals.items():
                term = values[node.operands[0]]
                if axes[-1].is_reduced and pieces[-1] is not None:
                    term = last.is_new(pieces[-1]).select(term, _start(body, node, last))
                total.set(_combine(node, total.get(), term))
        finish = _across_lanes if axes[-1].is_reduced else lambda node, vector: vector
        body.store(result_index, {x: finish(x, total.get()) for x, total in totals.items()})
    return spans[kept[0]].count if kept else 1


def _axes(kernel: Kernel, places: list[Place]) -> list[_Axis]:
    """The kernel's space, in which neighbours that every place runs through evenly are one axis."""
    space, reductions = kernel.space, kernel.reductions
    summed = {p: x.operands[0].shape for x, p in kernel.stores if x.op in REDUCTIONS}
    strides = {place: place.strides_in(space, summed.get(place)) for place in places}
    axes: list[_Axis] = []
    for i, size in enumerate(space):
        if size == 1:
            continue
        is_reduced = bool(reductions) and i in reductions[0].axes
        axis = _Axis(size, is_reduced, {place: strides[place][i] for place in places})
        spanned = {place: stride * size for place, stride in axis.strides.items()}
        if axes and (axes[-1].is_reduced, axes[-1].strides) == (is_reduced, spanned):
            axis.size *= axes.pop().size
        axes.append(axis)
    return axes or [_Axis(1, False, dict.fromkeys(places, 0))]


def _start(body: Body, node: Node, span: Span) -> Value:
    kind = elementwise.element(node.dtype)
    return body.code.literal(identity(node.op, node.dtype), kind, span.width)


def _combine(node: Node, a: Value, b: Value) -> Value:
    return elementwise.operations(node.dtype)[REDUCTIONS[node.op]](a, b)


def _across_lanes(node: Node, vector: Value) -> Value:
    while (half := vector.lanes // 2) > 0:
        halves = (vector.shuffle(vector, range(i, i + half)) for i in (0, half))
        vector = _combine(node, *halves)
    return vector.lane(0)
