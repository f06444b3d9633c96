"""A function, traced for one kind of arguments and ready to call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl import checks, nests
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
            arguments, values, tables, draws = split(tensors, map(len, groups))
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


def split(items: Sequence[Any], sizes: Any) -> list[list[Any]]:
    remaining = iter(items)
    return [[next(remaining) for _ in range(size)] for size in sizes]
