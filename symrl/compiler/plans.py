"""A function with effects, traced for one kind of arguments and ready to call."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl.basics import checks, nests
from symrl.basics.randomness import Streams
from symrl.compiler import backends, banks, conditions, devices
from symrl.compiler.backends.calling import DirectCall
from symrl.compiler.backends.native.steps import NativeSteps
from symrl.compiler.backends.xla import XlaSteps
from symrl.compiler.blocks import Block
from symrl.compiler.staging import GraphTrace, Stage, as_tensors, draw_dtype, fill, present
from symrl.compiler.tracing import divergence
from symrl.errors import InvalidInputError, SymrlError

_count_of = operator.attrgetter("count")


class Plan:
    """What both kinds of plan share: the clocks, and naming what diverged."""

    def __init__(self, name: str, stage: Stage) -> None:
        self._name, self._stage = name, stage
        self.template, self.written_cells = stage.outputs, stage.written_cells
        self._clocks = list(dict.fromkeys(tick.clock for tick in stage.ticks))
        self._ticks = [
            (x.clock.row, self._clocks.index(x.clock), x.period, [0.0] * x.width)
            for x in stage.ticks
        ]

    def _rates(self, first: int, steps: int) -> tuple[list[float], list[int]]:
        """The rows of all ticks for the steps from count `first` on, and the clocks after them."""
        counts, rates = [*map(_count_of, self._clocks)], []
        for step in range(first, first + steps):
            for row, clock, period, blank in self._ticks:
                if step % period:
                    rates += blank
                else:
                    rates += row(counts[clock])
                    counts[clock] += 1
        return rates, counts

    def _set_clocks(self, counts: Sequence[int]) -> None:
        list(map(setattr, self._clocks, itertools.repeat("count"), counts))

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
        backend: str,
        threads: int | None,
    ) -> None:
        super().__init__(name, stage)
        if not all(spec.shape.is_fully_defined() for spec in present(stage.outputs)):
            raise InvalidInputError(
                f"The outputs of {name} must have shapes that data cannot change."
            )
        block = Block(stage, has_rows, capacity)
        size = sum(array.nbytes for array in block.inputs)
        checks.fits_in_memory(f"A call of {name}", 3 * size, "Pass fewer rows.")
        self.capacity, self._has_rows = capacity, has_rows
        self.backend: backends.Steps
        self.backend, self.reason = backends.choose(
            name, backend, lambda: NativeSteps(block, threads), functools.partial(XlaSteps, block)
        )
        stage.release()
        self._arguments, (rates,), draws, self._counts = block.grouped(self.backend.inputs)
        self._rates_slot = rates.reshape(-1)
        self._draws = [(place, *stage.draws[place], slot) for place, slot in enumerate(draws)]

    def run(
        self, arrays: Iterable[np.ndarray], steps: int, count: int, streams: Streams
    ) -> list[np.ndarray]:
        """The outputs, each with a row for each step.

        An argument that is not finite raises `DivergenceError` too, since only the caller knows
        its name.
        """
        backend, slots = self.backend, self._arguments
        if steps < self.capacity:
            slots = [
                x[:steps] if rows else x for x, rows in zip(slots, self._has_rows, strict=True)
            ]
        with backend.lock:
            rates, counts = self._rates(count, steps)
            list(map(banks.assign, slots, itertools.repeat(...), arrays))
            self._rates_slot[: len(rates)] = rates
            for slot in self._counts:
                slot[:steps] = range(count, count + steps)
            for place, kind, shape, slot in self._draws:
                slot[:steps] = streams.draw(place, kind, (steps, *shape))
            try:
                if (outputs := backend.run(steps)) is None:
                    raise self._failure()
            except SymrlError:
                streams.put_back(len(self._draws))
                for slot in self._arguments:  # a shorter block would not overwrite all of them
                    slot.fill(0)
                raise
            backend.commit()
            self._set_clocks(counts)
        return outputs

    def _failure(self) -> Exception:
        """A failed condition comes first, since it may be the cause of a NaN."""
        statuses, results = self.backend.statuses.copy(), self.backend.discard()
        if not statuses.any():
            return self._diverged(results)
        step = int(np.flatnonzero(statuses)[0])
        place = step if any(self._has_rows) else None
        return conditions.failure(self._name, self.backend.messages, statuses[step], place)


class GraphPlan(Plan):
    """A plain graph that takes any batch size."""

    def __init__(self, name: str, function: Callable[..., Any], arrays: Sequence[Any]) -> None:
        specs = [tf.TensorSpec([None, *a.shape[1:]][: a.ndim], a.dtype) for a in arrays]
        stage = Stage(function, specs)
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
        rates, counts = self._rates(0, 1)
        tensors = [tf.constant(array) for array in arrays] + [c.tensor() for c in stage.cells]
        tensors += [tf.constant(rates[tick.span], tick.clock.dtype) for tick in stage.ticks]
        for place, (kind, shape) in enumerate(stage.draws):
            shape = tuple(len(arrays[0]) if size is None else size for size in shape)
            tensors.append(tf.constant(streams.draw(place, kind, shape)))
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
        self._set_clocks(counts)
        return fill(stage.outputs, outputs)
