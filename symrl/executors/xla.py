"""A block of steps as one XLA program."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl import checks
from symrl.errors import InvalidInputError
from symrl.executors import runtime
from symrl.executors.packing import Packing
from symrl.executors.plans import Plan, split
from symrl.executors.staging import GraphTrace, Survey, as_tensors, draw_dtype, present
from symrl.randomness import Streams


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
        self._slots = split(self._inputs.views(self._buffers), self._sizes)
        self._tensors = runtime.lend(self._buffers)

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

    def _execute(self) -> Sequence[tf.Tensor]:
        return self._call(self._tensors() + [cell.tensor() for cell in self._survey.cells])

    def _pure(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        survey = self._survey
        packed, values = split(tensors, [len(self._buffers), len(survey.cells)])
        arguments, tables, draws, counters = split(self._inputs.unpack(packed), self._sizes)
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


def _checksum(values: Sequence[tf.Tensor]) -> tf.Tensor:
    """A float32 that is finite if all the values are. Like shapes share one pass over memory."""
    alike: dict[Any, list[tf.Tensor]] = {}
    for value in values:
        if value.dtype.is_floating:
            alike.setdefault((tuple(value.shape), value.dtype), []).append(value)
    sums = [tf.reduce_sum(tf.add_n(group)) for group in alike.values()]
    return tf.add_n([tf.constant(0.0), *(tf.cast(total - total, tf.float32) for total in sums)])
