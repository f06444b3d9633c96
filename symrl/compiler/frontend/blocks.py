"""What a back end is asked to run: a staged function, for up to `capacity` steps in one call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from symrl.compiler.frontend import randomness, tf_ops
from symrl.compiler.frontend.conditions.rewriting import CheckedGraph
from symrl.compiler.frontend.numpy_ops import node_of, traced
from symrl.compiler.frontend.randomness import draw_dtype
from symrl.compiler.frontend.staging import Stage, present
from symrl.compiler.ir import nodes as ir
from symrl.compiler.ir import ops
from symrl.compiler.ir.primitives import Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Array:
    """An input or an output, of `shape` for one step. Without rows, all steps share one value."""

    shape: Shape
    dtype: np.dtype
    has_rows: bool
    rows: int
    is_checked: bool = False
    """Whether it comes from the user, and so may not be finite."""

    @property
    def whole_shape(self) -> Shape:
        return (self.rows,) * self.has_rows + self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.whole_shape) * self.dtype.itemsize


class Block:
    """`inputs` are the arguments, the rows of the clocks, the draws, and the count if it is used.

    Whatever varies between steps arrives in them, so each step is the same pure function. One that
    `draws_itself` gets a key in the place of the draws, and works them out from that and the count.
    """

    def __init__(
        self, stage: Stage, has_rows: Sequence[bool], capacity: int, draws_itself: bool
    ) -> None:
        self.stage, self.capacity = stage, capacity

        def rows(shape: Sequence[int], dtype: np.dtype) -> Array:
            return Array(tuple(shape), np.dtype(dtype), True, capacity)

        self.inputs = [
            Array(tuple(x.shape), np.dtype(x.dtype.name), flag, capacity if flag else 1, True)
            for x, flag in zip(stage.specs, has_rows, strict=True)
        ]
        width = stage.ticks[-1].span.stop if stage.ticks else 0
        widest = np.result_type(np.float32, *(tick.clock.dtype for tick in stage.ticks))
        self.inputs.append(rows([width], widest))
        draws = [rows(shape, draw_dtype(kind)) for kind, shape in stage.draws]
        has_key = draws_itself and bool(draws)
        self._draws = [Array((1,), np.dtype(np.uint64), False, 1)] if has_key else draws
        self.inputs += self._draws + [rows([], np.dtype(np.int64))] * (stage.uses_count or has_key)
        self.outputs = [rows(x.shape, x.dtype.name) for x in present(stage.outputs)]

    def grouped(self, inputs: Sequence[T]) -> tuple[Sequence[T], ...]:
        """Something for each input, as the four groups."""
        rates = len(self.stage.specs)
        count = rates + 1 + len(self._draws)
        return inputs[:rates], inputs[rates : rates + 1], inputs[rates + 1 : count], inputs[count:]

    def program(self) -> tuple[ir.Program, list[str]]:
        """From one step's inputs and the cells, to its outputs and the written cells.

        If a condition can fail, the status comes last, and there are messages for it.
        """
        stage = self.stage
        if stage.differentiates_every:
            raise ir.UnsupportedError("a gradient passes through ctx.every")
        inputs = [ir.placeholder(x.shape, x.dtype) for x in self.inputs]
        cells = [ir.placeholder(cell.shape, cell.dtype) for cell in stage.cells]
        arguments, (rates,), keys, counts = self.grouped(inputs)
        draws = [
            node_of(randomness.draws(traced(keys[0]), traced(counts[0])[None], place, *draw)[0])
            for place, draw in enumerate(stage.draws)
        ]
        ticks = [
            ops.cast(ops.narrow(rates, 0, x.span.start, x.width), x.clock.dtype)
            for x in stage.ticks
        ]
        nodes = [*arguments, *ticks, *draws, *counts[: stage.uses_count], *cells]
        given = dict(zip(stage.placeholders, nodes, strict=True))
        checked = CheckedGraph(stage.traced.graph)
        program = tf_ops.read(stage.traced, inputs + cells, given, checked)
        return program, checked.messages if len(program.outputs) > len(stage.traced.outputs) else []
