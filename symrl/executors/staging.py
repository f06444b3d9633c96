"""Turns a function with side effects on cells into a pure one, which TensorFlow can run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl import nests
from symrl.errors import UsageError
from symrl.executors import runtime
from symrl.executors.tracing import Cell, Clock, Trace
from symrl.graphs.scope import Shape


class Survey(Trace):
    """A first trace, which only finds out what the function touches."""

    def __init__(
        self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec], float_dtype: Any = None
    ) -> None:
        super().__init__(float_dtype)
        self.ticks: dict[Clock, int] = {}
        self.draws: list[tuple[str, Shape]] = []
        self.uses_count = False

        def trace(*arguments: tf.Tensor) -> None:
            self._arguments = arguments
            self.values, self.written, self.ticks, self.draws = {}, {}, {}, []
            with self.activated():
                outputs = as_tensors(function(*arguments))
            self.outputs = nests.apply(
                lambda x: x if x is None else tf.TensorSpec(x.shape, x.dtype), outputs
            )

        tf.function(trace, autograph=False).get_concrete_function(*specs)
        self.cells = list(self.values)
        self.values, self.notes, self._arguments = {}, {}, ()  # lets the traced graph go
        self.device = next((c.device for c in self.cells if c.device != runtime.CPU), runtime.CPU)

    def _initial(self, cell: Cell) -> tf.Tensor:
        return tf.zeros(cell.shape, cell.dtype)

    def tick(self, clock: Clock) -> tf.Tensor:
        self.ticks[clock] = self.ticks.get(clock, 0) + 1
        with tf.init_scope():  # a Keras schedule computes with tensors
            row = clock.row(clock.count)
        return tf.zeros([len(row)], clock.dtype)

    def draw(self, kind: str, shape: Shape) -> tf.Tensor:
        self.draws.append((kind, shape))
        sizes = [tf.shape(self._arguments[0])[0] if n is None else n for n in shape]
        return tf.zeros(sizes, draw_dtype(kind))

    def count(self) -> tf.Tensor:
        self.uses_count = True
        return tf.zeros([], tf.int64)

    def every(self, period: int, function: Callable[[], Any]) -> Any:
        self.uses_count = True
        return as_tensors(function())


class GraphTrace(Trace):
    """The real trace, in which everything that the survey found arrives as an argument.

    `tables` holds each clock's coming rows, and `ticks` how many of them are used up.
    """

    def __init__(
        self,
        values: Mapping[Cell, tf.Tensor],
        tables: Mapping[Clock, tf.Tensor],
        ticks: Mapping[Clock, Any],
        draws: Sequence[tf.Tensor],
        count: tf.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.values, self.ticks = dict(values), dict(ticks)
        self._tables, self._count = tables, count
        self._draws: Iterator[tf.Tensor] = iter(draws)

    def _initial(self, cell: Cell) -> tf.Tensor:
        raise UsageError(
            f"A compiled function used {cell.name} on its second trace but not on its first. "
            "It must do the same each time: create its parts outside it."
        )

    def tick(self, clock: Clock) -> tf.Tensor:
        row = self._tables[clock][self.ticks[clock]]
        self.ticks[clock] += 1
        return row

    def draw(self, kind: str, shape: Shape) -> tf.Tensor:
        return next(self._draws)

    def count(self) -> tf.Tensor:
        return self._count

    def every(self, period: int, function: Callable[[], Any]) -> Any:
        values, ticks = dict(self.values), dict(self.ticks)
        changed: list[Cell] = []
        outputs: list[Any] = []

        def run() -> list[Any]:
            outputs.append(as_tensors(function()))
            changed.extend(cell for cell in values if self.values[cell] is not values[cell])
            return [
                [self.values[c] for c in changed],
                list(self.ticks.values()),
                present(outputs[0]),
            ]

        def skip() -> list[Any]:  # tf.cond traces this second, when `changed` is known
            zeros = [tf.zeros(x.shape, x.dtype) for x in present(outputs[0])]
            return [[values[cell] for cell in changed], list(ticks.values()), zeros]

        new_values, new_ticks, results = tf.cond(self.count() % period == 0, run, skip)
        self.values = values | dict(zip(changed, new_values, strict=True))
        self.ticks = dict(zip(ticks, new_ticks, strict=True))
        return fill(outputs[0], results)


def draw_dtype(kind: str) -> Any:
    return np.int32 if kind == "permutation" else np.float32


def as_tensors(outputs: Any) -> Any:
    """What a function returned, as a nest of tensors and None."""
    if isinstance(outputs, list):
        outputs = tuple(outputs)
    return nests.apply(lambda x: x if x is None else tf.convert_to_tensor(x), outputs)


def present(outputs: Any) -> list[Any]:
    """The leaves that are not None."""
    return [leaf for _, leaf in nests.leaves(outputs) if leaf is not None]


def fill(template: Any, values: Sequence[Any]) -> Any:
    """The inverse of `present`."""
    remaining = iter(values)
    if type(template) is dict and all(type(x) is tf.TensorSpec for x in template.values()):
        return dict(zip(template, remaining, strict=True))  # the usual metrics, quickly
    return nests.apply(lambda leaf: None if leaf is None else next(remaining), template)
