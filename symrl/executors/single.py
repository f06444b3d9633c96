"""`SingleExecutor`: one example at a time, without entering TensorFlow."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.compiler.frontend import recording, tracing
from symrl.compiler.runtime import acting
from symrl.errors import InvalidInputError
from symrl.executors.parameters import Parameters
from symrl.graphs import Graph
from symrl.utils import checks, nests


class HostFunction:
    """A graph, traced for a fixed number of rows and run on the host with the latest parameters.

    `head(outputs, *extra)` continues the graph and returns a tuple of tensors; `extra` gives the
    specs of its own inputs. Calling this takes unchecked arrays, the graph's inputs and then the
    extra ones, and returns a tuple of arrays.
    """

    def __init__(
        self,
        params: Parameters,
        rows: int,
        head: Callable[..., Sequence[tf.Tensor]],
        extra: Sequence[tf.TensorSpec] = (),
        backend: str = "auto",
    ) -> None:
        graph, self.cells = params.graph, params.cells

        def function(flat: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
            values = params.named(flat) | dict(zip(graph.state, rest, strict=False))
            inputs = rest[len(graph.state) :]
            outputs, _ = graph.apply(values, inputs[: len(graph.inputs)])
            return list(head(outputs, *inputs[len(graph.inputs) :]))

        specs = [tf.TensorSpec(cell.shape, cell.dtype) for cell in self.cells]
        specs += [tf.TensorSpec([rows, *x.shape[1:]], x.dtype) for x in graph.inputs.values()]
        self._function = function
        self.backend, self.reason = acting.build(
            function, [*specs, *extra], len(self.cells), backend
        )

    def __getstate__(self) -> dict[str, object]:
        """A copy follows its own cells."""
        return {name: value for name, value in vars(self).items() if name != "_run"}

    @functools.cached_property
    def _run(self) -> Callable[..., Sequence[np.ndarray]]:
        return self.backend.follow(self.cells)

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if (routine := recording.current()) is not None:
            return self.backend.record(*(routine.read(x.banks()) for x in self.cells), *inputs)
        if recording.is_eager():
            tensors = [cell.tensor() for cell in self.cells] + [tf.constant(x) for x in inputs]
            return [output.numpy() for output in self._function(*tensors)]
        return self._run(*inputs)

    def prepare(self) -> None:
        """Compiles now what the first call would."""
        self._run  # noqa: B018

    def values(self) -> list[np.ndarray]:
        """The flat parameters, then each piece of state."""
        return [cell.array() for cell in self.cells]

    def bind(self, *values: np.ndarray) -> Callable[..., Sequence[np.ndarray]]:
        """The function for given values of the flat parameters and of each piece of state."""
        return self.backend.bind(*values)


class SingleExecutor:
    """Runs a graph on one example, and always sees the latest parameters.

    `backend` is "native", "numpy" or "tensorflow", and `backend_reason` says why it is not a
    faster one.
    """

    def __init__(self, params: Parameters) -> None:
        self.params = params

        def head(outputs: object) -> list[tf.Tensor]:
            self._template = nests.apply(lambda output: None, outputs)
            return [leaf for _, leaf in nests.leaves(outputs)]

        self._function = HostFunction(params, 1, head)
        specs = params.graph.inputs
        self._inputs = {name: (tuple(x.shape[1:]), x.dtype.name) for name, x in specs.items()}
        self.backend, self.backend_reason = self._function.backend.name, self._function.reason

    def forward(self, inputs: Mapping[str, ArrayLike]) -> Any:
        """Returns the outputs for one example, given by name. Neither has a batch axis."""
        rows = []
        for name, value in by_name(self.params.graph, inputs).items():
            shape, dtype = self._inputs[name]
            value = checks.finite(name, value, dtype)
            if value.shape != shape:
                raise InvalidInputError(f"{name} must have shape {shape}, got {value.shape}.")
            rows.append(value[None])
        outputs = self._function(*rows)
        return nests.rebuild(self._template, [x[0] if x.shape[:1] == (1,) else x for x in outputs])


def by_name(graph: Graph, inputs: Mapping[str, tracing.T]) -> dict[str, tracing.T]:
    """The inputs in the graph's order."""
    if not isinstance(inputs, Mapping) or inputs.keys() != graph.inputs.keys():
        got = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
        raise InvalidInputError(f"Expected a dict of the inputs {list(graph.inputs)}, got {got}.")
    return {name: inputs[name] for name in graph.inputs}
