"""A function with effects, traced for one kind of arguments and ready to call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl import checks, nests
from symrl.compiler import backends, devices
from symrl.compiler.backends.calling import DirectCall
from symrl.compiler.backends.native.steps import NativeSteps
from symrl.compiler.backends.xla import XlaSteps
from symrl.compiler.blocks import Block
from symrl.compiler.staging import GraphTrace, Stage, as_tensors, draw_dtype, fill, present
from symrl.compiler.tracing import Clock, divergence
from symrl.errors import InvalidInputError
from symrl.randomness import Streams


class Plan:
    """What both kinds of plan share: the clocks, and naming what diverged."""

    def __init__(self, name: str, stage: Stage) -> None:
        self._name, self._stage = name, stage
        self.template = stage.outputs

    def _rates(self, first: int, steps: int) -> tuple[list[float], dict[Clock, int]]:
        """The rows of all ticks for the steps from count `first` on, and the clocks after them."""
        ticks = self._stage.ticks
        counts = {tick.clock: tick.clock.count for tick in ticks}
        rates: list[float] = []
        for step in range(first, first + steps):
            for tick in ticks:
                if step % tick.period:
                    rates += [0.0] * (tick.span.stop - tick.span.start)
                else:
                    rates += tick.clock.row(counts[tick.clock])
                    counts[tick.clock] += 1
        return rates, counts

    def _diverged(self, results: Sequence[np.ndarray]) -> Exception:
        """`results` are the outputs, then the written cells."""
        outputs = nests.leaves(self.template, ("output",))
        names = [nests.label(path) for path, leaf in outputs if leaf is not None]
        names += [cell.name for cell in self._stage.written_cells]
        culprits = [k for k, x in zip(names, results, strict=True) if not checks.all_finite(x)]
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
        self._arguments, (rates,), self._draws, self._counts = block.grouped(self.backend.inputs)
        self._rates_slot = rates.reshape(-1)

    def run(
        self,
        arrays: Sequence[np.ndarray],
        steps: int,
        count: int,
        streams: Streams,
        check_arguments: Callable[[], None],
    ) -> list[np.ndarray]:
        """The outputs, each with a row for each step. `check_arguments` explains a failure."""
        backend = self.backend
        with backend.lock:
            rows = ... if steps == self.capacity else slice(steps)
            for slot, array, has_rows in zip(self._arguments, arrays, self._has_rows, strict=True):
                slot[rows if has_rows else ...] = array
            rates, counts = self._rates(count, steps)
            self._rates_slot[: len(rates)] = rates
            for slot in self._counts:
                slot[rows] = range(count, count + steps)
            before = streams.get_state() if self._draws else None
            for place, (kind, shape) in enumerate(self._stage.draws):
                self._draws[place][rows] = streams.draw(place, kind, (steps, *shape))

            outputs = backend.run(steps)
            if outputs is None:
                if before is not None:
                    streams.set_state(before)
                for slot in self._arguments:  # a shorter block would not overwrite all of them
                    slot.fill(0)
                results = backend.discard()
                check_arguments()
                raise self._diverged(results)
            backend.commit()
            for clock, ticks in counts.items():
                clock.count = ticks
        return outputs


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
            [tf.TensorSpec([x.span.stop - x.span.start], x.clock.dtype) for x in stage.ticks],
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
        results = self._call(tensors)
        values = results[: len(stage.written_cells)]
        outputs = [tensor.numpy() for tensor in results[len(values) :]]
        found = [*outputs, *map(devices.view, values)]
        if values and not all(map(checks.all_finite, found)):
            raise self._diverged(found)
        for cell, value in zip(stage.written_cells, values, strict=True):
            cell.store(value)
        for clock, ticks in counts.items():
            clock.count = ticks
        return fill(stage.outputs, outputs)
