"""A function, traced for one kind of arguments and ready to call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl import checks, nests
from symrl.errors import InvalidInputError
from symrl.executors import runtime
from symrl.executors.staging import GraphTrace, Survey, as_tensors, draw_dtype, fill, present
from symrl.executors.tracing import Clock, divergence
from symrl.randomness import Streams


class Plan:
    """What both kinds of plan share: storing the results of a call, unless they are not finite."""

    def __init__(self, name: str, survey: Survey) -> None:
        self._name, self._survey = name, survey
        self._written = list(survey.written)
        self._output_names = [
            nests.label(path)
            for path, leaf in nests.leaves(survey.outputs, ("output",))
            if leaf is not None
        ]

    def _table(self, clock: Clock, steps: int) -> list[Sequence[float]]:
        """The clock's rows for as many updates as `steps` steps can make."""
        first = clock.count
        return [clock.row(n) for n in range(first, first + steps * self._survey.ticks[clock])]

    def _commit(self, values: Sequence[tf.Tensor], ticks: Sequence[int]) -> None:
        for cell, value in zip(self._written, values, strict=True):
            cell.store(value)
        for clock, used in zip(self._survey.ticks, ticks, strict=True):
            clock.count += int(used)

    def _diverged(self, values: Sequence[tf.Tensor], outputs: Sequence[np.ndarray]) -> Exception:
        names = self._output_names + [cell.name for cell in self._written]
        results = zip(names, [*outputs, *map(runtime.view, values)], strict=True)
        culprits = [name for name, result in results if not checks.all_finite(result)]
        return divergence(self._name, culprits[0] if culprits else "the sum of the weights")


class GraphPlan(Plan):
    """A plain graph that takes any batch size."""

    def __init__(self, name: str, function: Callable[..., Any], arrays: Sequence[Any]) -> None:
        specs = [tf.TensorSpec([None, *a.shape[1:]][: a.ndim], a.dtype) for a in arrays]
        survey = Survey(function, specs)
        super().__init__(name, survey)
        groups = [
            specs,
            [tf.TensorSpec(cell.shape, cell.dtype) for cell in survey.cells],
            [tf.TensorSpec(np.shape(self._table(c, 1)), c.dtype) for c in survey.ticks],
            [tf.TensorSpec(shape, draw_dtype(kind)) for kind, shape in survey.draws],
        ]

        def pure(*tensors: tf.Tensor) -> list[tf.Tensor]:
            arguments, values, tables, draws = _split(tensors, map(len, groups))
            trace = GraphTrace(
                dict(zip(survey.cells, values, strict=True)),
                dict(zip(survey.ticks, tables, strict=True)),
                dict.fromkeys(survey.ticks, 0),
                draws,
            )
            with trace.activated():
                outputs = as_tensors(function(*arguments))
            return [trace.values[cell] for cell in self._written] + present(outputs)

        flat_specs = [spec for group in groups for spec in group]
        self._call = runtime.DirectCall(pure, flat_specs, jit=False, device=survey.device)

    def run(self, arrays: Sequence[np.ndarray], streams: Streams) -> Any:
        survey = self._survey
        tensors = [tf.constant(array) for array in arrays] + [c.tensor() for c in survey.cells]
        tensors += [tf.constant(self._table(clock, 1), clock.dtype) for clock in survey.ticks]
        for place, (kind, shape) in enumerate(survey.draws):
            shape = tuple(len(arrays[0]) if size is None else size for size in shape)
            tensors.append(tf.constant(streams.draw(place, kind, shape)))
        results = self._call(tensors)
        values = results[: len(self._written)]
        outputs = [tensor.numpy() for tensor in results[len(values) :]]
        if values and not all(map(checks.all_finite, [*outputs, *map(runtime.view, values)])):
            raise self._diverged(values, outputs)
        self._commit(values, list(survey.ticks.values()))
        return fill(survey.outputs, outputs)


class XlaPlan(Plan):
    """One XLA program that runs up to `capacity` steps, for fixed shapes.

    Arguments for which `blocked` is true have a leading axis with a row for each step. Each tensor
    that crosses into TensorFlow costs microseconds, so everything but the cells travels packed.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        survey: Survey,
        specs: Sequence[tf.TensorSpec],
        blocked: Sequence[bool],
        capacity: int,
    ) -> None:
        super().__init__(name, survey)
        self.capacity = capacity
        self._function, self._blocked = function, blocked
        arguments = [
            ((capacity, *spec.shape) if rows else tuple(spec.shape), spec.dtype.name)
            for spec, rows in zip(specs, blocked, strict=True)
        ]
        tables = [(np.shape(self._table(clock, capacity)), clock.dtype) for clock in survey.ticks]
        draws = [((capacity, *shape), draw_dtype(kind)) for kind, shape in survey.draws]
        # The number of steps travels as a float, which saves a tensor where count is unused.
        counters = [((), np.float32)] + [((), np.int64)] * survey.uses_count
        self._sizes = [len(group) for group in (arguments, tables, draws, counters)]
        self._inputs = Packing([*arguments, *tables, *draws, *counters])
        checks.fits_in_memory(f"A call of {name}", 3 * self._inputs.nbytes, "Pass fewer rows.")
        self._buffers = [
            runtime.aligned_zeros([n], dtype) for dtype, n in self._inputs.sizes.items()
        ]
        self._slots = _split(self._inputs.views(self._buffers), self._sizes)

        outputs = [((capacity, *spec.shape), spec.dtype.name) for spec in present(survey.outputs)]
        if any(None in shape for shape, _ in outputs):
            raise InvalidInputError(
                f"The outputs of {name} must have shapes that data cannot change."
            )
        # One more output holds a checksum of the written cells, then the ticks of each clock.
        self._outputs = Packing([*outputs, ((1 + len(survey.ticks),), np.float32)])
        inputs: list[Any] = [*self._buffers, *survey.cells]
        flat_specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
        self._call = runtime.DirectCall(self._pure, flat_specs, jit=True, device=survey.device)

    def compile(self) -> None:
        """Makes XLA compile the program, by running it on zeros and dropping the results."""
        self._execute()

    def run(
        self, arrays: Sequence[np.ndarray], steps: int, count: int, streams: Streams
    ) -> list[Any] | None:
        """The outputs, each with a row for each step; None if an argument is not finite."""
        survey = self._survey
        arguments, tables, draws, counters = self._slots
        for slot, array, blocked in zip(arguments, arrays, self._blocked, strict=True):
            slot[slice(steps) if blocked else ...] = array
        if not all(map(checks.all_finite, self._buffers)):  # XLA's ReLU would swallow a NaN
            for buffer in self._buffers:
                buffer.fill(0)
            return None
        for slot, clock in zip(tables, survey.ticks, strict=True):
            slot[: steps * survey.ticks[clock]] = self._table(clock, steps)
        for place, (kind, shape) in enumerate(survey.draws):
            draws[place][:steps] = streams.draw(place, kind, (steps, *shape))
        for slot, value in zip(counters, (steps, count), strict=False):
            slot[...] = value

        results = self._execute()
        values = results[: len(self._written)]
        packed = [runtime.view(tensor).copy() for tensor in results[len(values) :]]
        *outputs, status = self._outputs.views(packed)
        if not all(map(checks.all_finite, packed)):
            raise self._diverged(values, outputs)
        self._commit(values, status[1:].tolist())
        return [output[:steps] for output in outputs]

    def _execute(self) -> list[tf.Tensor]:
        tensors = [runtime.borrow(buffer) for buffer in self._buffers]
        return self._call(tensors + [cell.tensor() for cell in self._survey.cells])

    def _pure(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        survey = self._survey
        packed, values = _split(tensors, [len(self._buffers), len(survey.cells)])
        arguments, tables, draws, counters = _split(self._inputs.unpack(packed), self._sizes)
        initial = dict(zip(survey.cells, values, strict=True))

        def step(i: Any, written: list[Any], ticks: list[Any]) -> tuple[list[Any], ...]:
            trace = GraphTrace(
                initial | dict(zip(self._written, written, strict=True)),
                dict(zip(survey.ticks, tables, strict=True)),
                dict(zip(survey.ticks, ticks, strict=True)),
                [draw[i] for draw in draws],
                counters[1] + tf.cast(i, tf.int64) if survey.uses_count else None,
            )
            rows = [
                x[i] if blocked else x for x, blocked in zip(arguments, self._blocked, strict=True)
            ]
            with trace.activated():
                outputs = present(as_tensors(self._function(*rows)))
            return [trace.values[c] for c in self._written], list(trace.ticks.values()), outputs

        def loop(i: tf.Tensor, written: list[Any], ticks: list[Any], stacks: list[Any]) -> Any:
            written, ticks, outputs = step(i, written, ticks)
            return (
                i + 1,
                written,
                ticks,
                [s.write(i, x) for s, x in zip(stacks, outputs, strict=True)],
            )

        written = [initial[cell] for cell in self._written]
        ticks = [tf.constant(0)] * len(survey.ticks)
        if self.capacity == 1:
            written, ticks, outputs = step(0, written, ticks)
        else:
            stacks = [
                tf.TensorArray(spec.dtype, self.capacity, element_shape=spec.shape)
                for spec in present(survey.outputs)
            ]
            steps = tf.cast(counters[0], tf.int32)
            start = (0, written, ticks, stacks)
            _, written, ticks, stacks = tf.while_loop(lambda i, *_: i < steps, loop, start)
            outputs = [stack.stack() for stack in stacks]
        status = tf.stack([_checksum(written), *(tf.cast(n, tf.float32) for n in ticks)])
        return [*written, *self._outputs.pack([*outputs, status])]


class Packing:
    """The layout of arrays, given as (shape, dtype), in one flat buffer for each dtype."""

    def __init__(self, arrays: Sequence[tuple[tuple[int, ...], Any]]) -> None:
        self.sizes: dict[np.dtype, int] = {}
        self._places = []
        for shape, dtype in arrays:
            dtype = np.dtype(dtype)
            start = self.sizes.setdefault(dtype, 0)
            self.sizes[dtype] += math.prod(shape)
            buffer = list(self.sizes).index(dtype)
            self._places.append((buffer, slice(start, self.sizes[dtype]), shape))
        self.nbytes = sum(dtype.itemsize * size for dtype, size in self.sizes.items())

    def views(self, buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [buffers[buffer][span].reshape(shape) for buffer, span, shape in self._places]

    def unpack(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.reshape(buffers[buffer][span], shape) for buffer, span, shape in self._places]

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        pieces: list[list[tf.Tensor]] = [[] for _ in self.sizes]
        for tensor, (buffer, _, _) in zip(tensors, self._places, strict=True):
            pieces[buffer].append(tf.reshape(tensor, [-1]))
        return [tf.concat(piece, axis=0) for piece in pieces]


def _checksum(values: Sequence[tf.Tensor]) -> tf.Tensor:
    """A float32 that is finite if all the values are. Like shapes share one pass over memory."""
    alike: dict[Any, list[tf.Tensor]] = {}
    for value in values:
        if value.dtype.is_floating:
            alike.setdefault((tuple(value.shape), value.dtype), []).append(value)
    sums = [tf.reduce_sum(tf.add_n(group)) for group in alike.values()]
    return tf.add_n([tf.constant(0.0), *(tf.cast(total - total, tf.float32) for total in sums)])


def _split(items: Sequence[Any], sizes: Any) -> list[list[Any]]:
    remaining = iter(items)
    return [[next(remaining) for _ in range(size)] for size in sizes]
