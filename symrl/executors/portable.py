"""Acting through TensorFlow, for graphs that cannot be lowered; in another process too."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.executors.runtime import DirectCall


def bind(call: DirectCall, values: Sequence[np.ndarray]) -> Callable[..., Sequence[np.ndarray]]:
    """`call` as a function on arrays, with its first arguments fixed."""
    constants = [tf.constant(value) for value in values]
    return lambda *inputs: [x.numpy() for x in call([*constants, *map(tf.constant, inputs)])]


@dataclass(frozen=True)
class GraphProgram:
    """A traced function as a serialised graph, with the interface of `LoweredProgram`."""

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

    def bind(self, *values: np.ndarray) -> Callable[..., Sequence[np.ndarray]]:
        return bind(self._call, values)

    @functools.cached_property
    def _call(self) -> DirectCall:
        def imported(*tensors: tf.Tensor) -> list[tf.Tensor]:
            given = dict(zip(self.inputs, tensors, strict=True))
            given |= {name: tf.constant(value) for name, value in self.captured.items()}
            graph = tf.compat.v1.GraphDef.FromString(self.graph)
            return tf.graph_util.import_graph_def(graph, given, self.outputs)

        return DirectCall(imported, [tf.TensorSpec(*x) for x in self.inputs.values()], jit=False)
