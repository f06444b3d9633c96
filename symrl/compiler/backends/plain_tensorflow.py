"""Acting through TensorFlow, for graphs that the IR cannot hold; in another process too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import tensorflow as tf

from symrl.compiler.backends import Run, State, rebinding
from symrl.compiler.backends.calling import DirectCall
from symrl.compiler.frontend import conditions
from symrl.compiler.ir.nodes import UnsupportedError
from symrl.errors import InvalidInputError


class GraphFunction:
    name = "tensorflow"

    def __init__(
        self, function: Callable[..., Sequence[tf.Tensor]], specs: Sequence[tf.TensorSpec]
    ) -> None:
        self._call = DirectCall(function, specs, jit=False)

    def __reduce__(self) -> tuple[Callable[..., "GraphFunction"], tuple["_SerialGraph"]]:
        return _SerialGraph.function, (_SerialGraph.of(self._call.concrete),)

    def bind(self, *values: np.ndarray) -> Run:
        constants, call = [tf.constant(value) for value in values], self._call

        def run(*inputs: np.ndarray) -> list[np.ndarray]:
            try:
                return [x.numpy() for x in call([*constants, *map(tf.constant, inputs)])]
            except tf.errors.InvalidArgumentError as error:
                raise conditions.refusal("The network", error.message) from error

        return run

    def follow(self, cells: Sequence[State]) -> Run:
        return rebinding(self, cells)

    def record(self, *values: np.ndarray) -> NoReturn:
        raise UnsupportedError("the policy acts in TensorFlow")


@dataclass(frozen=True)
class _SerialGraph:
    """A traced function in a form that pickles."""

    graph: bytes
    inputs: dict[str, tuple[list[int], str]]
    """The shape and dtype of each argument, by the name of its tensor."""
    captured: dict[str, np.ndarray]
    outputs: list[str]

    @classmethod
    def of(cls, function: Any) -> Self:
        outside = function.captured_inputs
        graph = function.graph.as_graph_def()
        if any(x.dtype == tf.resource for x in outside) or any(
            "PyFunc" in n.op for n in graph.node
        ):
            raise InvalidInputError(
                "The policy's network uses a tf.Variable or a Python function from outside, which "
                "workers cannot be sent. Declare it with params.get or params.state, or use "
                "workers=0."
            )
        count = len(function.inputs) - len(outside)
        return cls(
            graph.SerializeToString(),
            {x.name: (x.shape.as_list(), x.dtype.name) for x in function.inputs[:count]},
            {x.name: v.numpy() for x, v in zip(function.inputs[count:], outside, strict=True)},
            [x.name for x in function.outputs],
        )

    def function(self) -> GraphFunction:
        def imported(*tensors: tf.Tensor) -> list[tf.Tensor]:
            given = dict(zip(self.inputs, tensors, strict=True))
            given |= {name: tf.constant(value) for name, value in self.captured.items()}
            graph = tf.compat.v1.GraphDef.FromString(self.graph)
            return tf.graph_util.import_graph_def(graph, given, self.outputs)

        return GraphFunction(imported, [tf.TensorSpec(*x) for x in self.inputs.values()])
