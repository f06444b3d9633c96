"""A function with effects, traced for one kind of arguments and ready to call."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl.compiler import backends, banks, devices
from symrl.compiler.backends.calling import DirectCall
from symrl.compiler.backends.native.learning import NativeSteps
from symrl.compiler.backends.xla import XlaSteps
from symrl.compiler.frontend import conditions, recording
from symrl.compiler.frontend.blocks import Block
from symrl.compiler.frontend.randomness import Streams, draw_dtype
from symrl.compiler.frontend.recording import Buffer
from symrl.compiler.frontend.staging import GraphTrace, Stage, as_tensors, fill, present
from symrl.compiler.frontend.tracing import divergence
from symrl.compiler.ir.nodes import UnsupportedError
from symrl.compiler.runtime.routines import Routine
from symrl.errors import InvalidInputError
from symrl.utils import checks, nests


class Plan:
    """What both kinds of plan share: the clocks, and naming what diverged."""

    def __init__(self, name: str, stage: Stage) -> None:
        self._name, self._stage = name, stage
        self.template, self.written_cells = stage.outputs, stage.written_cells
        self._clocks = list(dict.fromkeys(tick.clock for tick in stage.ticks))

    def _rates(self, first: int, steps: int) -> list[list[float]]:
        """The rows of all ticks, for each step from count `first` on or else for all alike."""
        ticks = self._stage.ticks
        if all(clock.is_steady() for clock in self._clocks):
            return [[rate for tick in ticks for rate in tick.clock.row(0)]]
        recording.on_host("a learning rate is a function")
        counts = {clock: itertools.count(int(clock.count.array())) for clock in self._clocks}
        rows: list[list[float]] = [[] for _ in range(steps)]
        for (step, row), tick in itertools.product(enumerate(rows, first), ticks):
            is_due = step % tick.period == 0
            row += tick.clock.row(next(counts[tick.clock])) if is_due else [0.0] * tick.width
        return rows

    def _diverged(self, results: Sequence[np.ndarray]) -> Exception:
        """`results` are the outputs, then the written cells."""
        outputs = nests.leaves(self.template, ("output",))
        names = [nests.label(path) for path, leaf in outputs if leaf is not None]
        names += [cell.name for cell in self._stage.written_cells]
        culprits = [k for k, x in zip(names, results, strict=False) if not checks.all_finite(x)]
        return divergence(self._name, culprits[0] if culprits else "the sum of the weights")


class BlockPlan(Plan):
    """Runs up to `capacity` steps in one call of a back end, for fixed shapes."""

    def __init__(
        self,
        name: str,
        stage: Stage,
        has_rows: Sequence[bool],
        capacity: int,
        backend: str | None,
        threads: int | None,
    ) -> None:
        """Without a `backend` it is native, or else raises `UnsupportedError`."""
        super().__init__(name, stage)
        if not all(spec.shape.is_fully_defined() for spec in present(stage.outputs)):
            kind = InvalidInputError if backend else UnsupportedError
            raise kind(f"The outputs of {name} must have shapes that data cannot change.")
        own, fed = (
            Block(stage, has_rows, capacity, draws_itself) for draws_itself in (True, False)
        )
        size = sum(array.nbytes for array in fed.inputs)
        checks.fits_in_memory(f"A call of {name}", 3 * size, "Pass fewer rows.")
        self.capacity, self._has_rows = capacity, has_rows

        def native() -> backends.Steps:
            return NativeSteps(own, threads, self._failure)

        self.backend, self.reason = (
            backends.choose(name, backend, native, lambda: XlaSteps(fed, self._failure))
            if backend
            else (native(), None)
        )
        stage.release()
        self._calls: dict[tuple[int, Streams], tuple[Routine, list[np.ndarray]]] = {}
        block = fed if self.reason else own
        self._arguments, (self._rows,), self._draws, self._counts = block.grouped(
            self.backend.inputs
        )

    def run(self, arrays: Iterable[np.ndarray], steps: int, streams: Streams) -> list[np.ndarray]:
        """The outputs, each with a row for each step.

        An argument that is not finite raises `DivergenceError` too, since only the caller knows
        its name.
        """
        if (known := self._calls.get((steps, streams))) is None:
            routine = Routine(functools.partial(self._advance, steps, streams))
            known = self._calls[steps, streams] = routine, self._slots(steps)
        with self.backend.lock:
            list(map(banks.assign, known[1], itertools.repeat(...), arrays))
            known[0]()
            return [output[:steps].copy() for output in self.backend.outputs]

    def record(
        self, arrays: Iterable[np.ndarray], steps: int, streams: Streams
    ) -> list[np.ndarray]:
        """As `run`, as a part of the routine that is being recorded."""
        for slot, value in zip(self._slots(steps), arrays, strict=True):
            Buffer(slot).set(value)
        self._advance(steps, streams)
        return [Buffer(output[:steps]).get() for output in self.backend.outputs]

    def _slots(self, steps: int) -> list[np.ndarray]:
        pairs = zip(self._arguments, self._has_rows, strict=True)
        return [slot[:steps] if has_rows else slot for slot, has_rows in pairs]

    def _advance(self, steps: int, streams: Streams) -> None:
        """Gives the steps all but their arguments, and runs them."""
        if self.reason is not None:
            recording.on_host(f"{self._name} is not native: {self.reason}")
        count = streams.count
        if self._clocks:
            rates = self._rates(count, steps)
            Buffer(self._rows[:steps]).set(
                np.stack(rates[0]) if recording.current() and rates[0] else rates
            )
        for slot in self._counts:
            Buffer(slot[:steps]).set(count + np.arange(steps))
        for place, slot in enumerate(self._draws):
            if self.reason is None:
                Buffer(slot).set(streams.key)
            else:
                slot[:steps] = streams.at(count, steps, place, *self._stage.draws[place])
        self.backend.run(steps)
        if self._stage.counts_calls:
            streams.count = count + steps

    def _failure(
        self, messages: Sequence[str], statuses: np.ndarray, results: Sequence[np.ndarray]
    ) -> Exception:
        """A failed condition comes first, since it may be the cause of a NaN."""
        for slot in self._arguments:  # a shorter block would not overwrite all of them
            slot.fill(0)
        if not statuses.any():
            return self._diverged(results)
        step = int(np.flatnonzero(statuses)[0])
        place = step if any(self._has_rows) else None
        return conditions.failure(self._name, messages, statuses[step], place)


class GraphPlan(Plan):
    """A plain graph that takes any batch size."""

    def __init__(self, name: str, function: Callable[..., Any], arrays: Sequence[Any]) -> None:
        specs = [tf.TensorSpec([None, *a.shape[1:]][: a.ndim], a.dtype) for a in arrays]
        stage = Stage(function, specs, is_step=False)
        stage.release()
        super().__init__(name, stage)
        groups = [
            specs,
            [tf.TensorSpec(cell.shape, cell.dtype) for cell in stage.cells],
            [tf.TensorSpec([x.width], x.clock.dtype) for x in stage.ticks],
            [tf.TensorSpec(shape, draw_dtype(kind)) for kind, shape in stage.draws],
        ]

        def pure(*tensors: tf.Tensor) -> list[tf.Tensor]:
            rest = iter(tensors)
            arguments, values, rows, draws = ([next(rest) for _ in group] for group in groups)
            trace = GraphTrace(dict(zip(stage.cells, values, strict=True)), rows, draws)
            with trace.activated():
                outputs = as_tensors(function(*arguments))
            return [trace.values[cell] for cell in stage.written_cells] + present(outputs)

        flat_specs = [spec for group in groups for spec in group]
        self._call = DirectCall(pure, flat_specs, jit=False, device=stage.device)

    def run(self, arrays: Sequence[np.ndarray], streams: Streams) -> Any:
        stage = self._stage
        (rates,), count = self._rates(0, 1), streams.count
        tensors = [tf.constant(array) for array in arrays] + [c.tensor() for c in stage.cells]
        tensors += [tf.constant(rates[tick.span], tick.clock.dtype) for tick in stage.ticks]
        for place, (kind, shape) in enumerate(stage.draws):
            shape = tuple(len(arrays[0]) if size is None else size for size in shape)
            tensors.append(tf.constant(streams.at(count, 1, place, kind, shape)[0]))
        try:
            results = self._call(tensors)
        except tf.errors.InvalidArgumentError as error:
            raise conditions.refusal(self._name, error.message) from error
        values = results[: len(stage.written_cells)]
        outputs = [tensor.numpy() for tensor in results[len(values) :]]
        found = [*outputs, *map(devices.view, values)]
        if values and not all(map(checks.all_finite, found)):
            raise self._diverged(found)
        for cell, value in zip(stage.written_cells, values, strict=True):
            cell.store(value)
        streams.count = count + stage.counts_calls
        return fill(stage.outputs, outputs)
