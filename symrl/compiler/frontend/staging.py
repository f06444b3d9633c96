"""Turns a function with side effects on cells into a pure one."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from symrl.compiler.devices import CPU
from symrl.compiler.frontend.conditions.rewriting import only_if
from symrl.compiler.frontend.randomness import draw_dtype
from symrl.compiler.frontend.tracing import Cell, Clock, T, Trace
from symrl.errors import UsageError
from symrl.graphs.concrete import concrete_function
from symrl.graphs.scope import Shape
from symrl.utils import nests


@dataclass(frozen=True)
class Tick:
    """A place in a function that advances a clock, on steps whose count `period` divides."""

    clock: Clock
    period: int
    span: slice
    """Where the clock's row lies among the rows of all ticks."""

    @property
    def width(self) -> int:
        return self.span.stop - self.span.start


class Stage(Trace):
    """The first trace. Whatever the function turns out to need becomes a placeholder.

    `outputs` is the nest of the specs of its results, and `traced` returns them, then the new
    values of `written_cells`.
    """

    def __init__(
        self,
        function: Callable[..., object],
        specs: Sequence[tf.TensorSpec],
        float_dtype: DTypeLike | None = None,
        *,
        is_step: bool = True,
    ) -> None:
        super().__init__(float_dtype)
        self.function, self.specs = function, specs
        self.traced = concrete_function(self._trace, specs)
        self.cells, self.written_cells = list(self._first), list(self.written)
        self.device = next((c.device for c in self.cells if c.device != CPU), CPU)
        self.placeholders = [
            *(x.name for x in self.traced.inputs[: len(specs)]),
            *self._rows,
            *self._noise,
            *(x.name for x in self._counts),
            *(x.name for x in self._first.values()),
        ]
        """The names of the arguments, the ticks' rows, the draws, the count, and the cells."""
        self.uses_count = bool(self._counts)
        self.is_checked = is_step or bool(self.written)
        """Whether its results must be finite. A mere forward pass may give what it likes."""
        self.counts_calls = is_step or bool(self.draws)
        # The gradient of a `Select` is another, and sends zeros through the side not taken.
        self.differentiates_every = any(len(x.consumers()) > n for x, n in self._selects)

    def release(self) -> None:
        """Lets the traced graph go."""
        del self.traced, self._graph, self._first, self._counts, self._selects
        del self.values, self.notes

    def _trace(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        self._graph, self._period = tf.compat.v1.get_default_graph(), 1
        self.values, self.written = {}, {}
        self.ticks: list[Tick] = []
        self.draws: list[tuple[str, Shape]] = []
        self._first: dict[Cell, tf.Tensor] = {}
        self._rows: list[str] = []
        self._noise: list[str] = []
        self._counts: list[tf.Tensor] = []
        self._selects: list[tuple[tf.Tensor, int]] = []
        with self.activated():
            outputs = as_tensors(self.function(*arguments))
        self.outputs = nests.apply(
            lambda x: x if x is None else tf.TensorSpec(x.shape, x.dtype), outputs
        )
        return present(outputs) + [self.values[cell] for cell in self.written]

    def _placeholder(self, shape: Shape, dtype: DTypeLike) -> tf.Tensor:
        with self._graph.as_default():  # the function may be inside a branch of its own
            return tf.compat.v1.placeholder(dtype, shape)

    def _initial(self, cell: Cell) -> tf.Tensor:
        self._first[cell] = self._placeholder(cell.shape, cell.dtype)
        return self._first[cell]

    def tick(self, clock: Clock) -> tf.Tensor:
        start = self.ticks[-1].span.stop if self.ticks else 0
        self.ticks.append(Tick(clock, self._period, slice(start, start + clock.width)))
        row = self._placeholder((clock.width,), clock.dtype)
        self._rows.append(row.name)
        return row

    def draw(self, kind: str, shape: Shape) -> tf.Tensor:
        self.draws.append((kind, shape))
        noise = self._placeholder(shape, draw_dtype(kind))
        self._noise.append(noise.name)
        return noise

    def count(self) -> tf.Tensor:
        self._counts = self._counts or [self._placeholder((), np.int64)]
        return self._counts[0]

    def every(self, period: int, function: Callable[[], T]) -> T:
        """A `Select` on a scalar is read as a branch, whose other side is not computed."""
        is_due = self.count() % period == 0
        select = functools.partial(tf.raw_ops.Select, condition=is_due)
        before, outer = dict(self.values), self._period
        self._period = math.lcm(outer, period)
        with only_if(is_due):
            outputs = as_tensors(function())
        self._period = outer
        for cell, value in self.values.items():
            if value is not (old := before.get(cell, self._first[cell])):
                self.values[cell] = select(x=value, y=old)
        results = [select(x=x, y=tf.zeros_like(x)) for x in present(outputs)]
        self._selects.append((is_due, len(is_due.consumers())))
        return fill(outputs, results)


class GraphTrace(Trace):
    """A second trace, for TensorFlow to run, in which all that the stage found is given."""

    def __init__(
        self,
        values: Mapping[Cell, tf.Tensor],
        rows: Sequence[tf.Tensor],
        draws: Sequence[tf.Tensor],
        count: tf.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.values = dict(values)
        self._rows, self._draws, self._count = iter(rows), iter(draws), count

    def _initial(self, cell: Cell) -> tf.Tensor:
        raise UsageError(
            f"A compiled function used {cell.name} on its second trace but not on its first. "
            "It must do the same each time: create its parts outside it."
        )

    def tick(self, clock: Clock) -> tf.Tensor:
        return next(self._rows)

    def draw(self, kind: str, shape: Shape) -> tf.Tensor:
        return next(self._draws)

    def count(self) -> tf.Tensor:
        return self._count

    def every(self, period: int, function: Callable[[], T]) -> T:
        values = dict(self.values)
        changed: list[Cell] = []
        outputs: list[T] = []

        def run() -> list[list[tf.Tensor]]:
            outputs.append(as_tensors(function()))
            changed.extend(cell for cell in values if self.values[cell] is not values[cell])
            return [[self.values[cell] for cell in changed], present(outputs[0])]

        def skip() -> list[list[tf.Tensor]]:  # tf.cond traces this second, when `changed` is known
            zeros = [tf.zeros(x.shape, x.dtype) for x in present(outputs[0])]
            return [[values[cell] for cell in changed], zeros]

        new_values, results = tf.cond(self.count() % period == 0, run, skip)
        self.values = values | dict(zip(changed, new_values, strict=True))
        return fill(outputs[0], results)


def as_tensors(outputs: object) -> Any:
    """What a function returned, as a nest of tensors and None."""
    outputs = tuple(outputs) if isinstance(outputs, list) else outputs
    return nests.apply(lambda x: x if x is None else tf.convert_to_tensor(x), outputs)


def present(outputs: object) -> list[tf.Tensor]:
    """The leaves that are not None."""
    return [leaf for _, leaf in nests.leaves(outputs) if leaf is not None]


def fill(template: object, values: Sequence[object]) -> Any:
    """The inverse of `present`."""
    if type(template) is tf.TensorSpec or template is None:
        return values[0] if values else None
    remaining = iter(values)
    if type(template) is dict and {*map(type, template.values())} == {tf.TensorSpec}:
        return dict(zip(template, remaining, strict=True))  # the usual metrics, quickly
    return nests.apply(lambda leaf: None if leaf is None else next(remaining), template)
