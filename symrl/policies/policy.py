"""What all policies offer: acting on one observation or on a batch, and export."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from symrl.executors.methods import graph_method
from symrl.executors.single import HostFunction
from symrl.export import Model, write_model
from symrl.parts.observing import ObservingPart
from symrl.spaces import ActionBounds, is_continuous

_MAX_HOST_FUNCTIONS = 8


class Policy(ObservingPart):
    """The base of all policies. Actions are in the environment's units, and inside its space."""

    def _reset(self) -> None:
        super()._reset()
        self._host_functions: dict[tuple[int, bool], HostFunction] = {}
        self._wanted_backend = "auto"

    def get_action(self, obs: Any) -> Any:
        """The greedy action for one observation, from the single-observation executor."""
        return self._host()(*self._format.row(obs))[0][0]

    def get_actions(self, obs: Any) -> Any:
        """The greedy actions for a batch, `(B, *action_shape)`, from the batch executor."""
        return self._actions(self._observations(obs))

    @property
    def route(self) -> str:
        """How `get_action` runs: "numpy" (without TensorFlow), or "tensorflow: <why>"."""
        return self._host().route

    @property
    def backend(self) -> str:
        """What runs `get_action`: "native", "numpy" or "tensorflow"."""
        return self._host().backend.name

    @property
    def backend_reason(self) -> str | None:
        """Why that is not a faster one; None if it is "native"."""
        return self._host().reason

    def get_output_symbol(self) -> tf.Tensor:
        """The symbolic tensor of the actions in the traced graph."""
        return self._symbols["act"]

    def get_loss_symbols(self) -> dict[str, Any]:
        """The symbolic tensors `obs` and `act` of the traced graph."""
        return dict(self._symbols)

    def export(self, path: str | os.PathLike[str], *, format: str | None = None) -> Path:
        """Writes a model from raw observations to greedy actions, and checks it by running it.

        `format` is "savedmodel", "onnx" or "litert". By default the endings `.onnx` and `.tflite`
        decide, and anything else is a SavedModel directory.
        """
        values = {name: self.params[name] for name in self.graph.parameters | self.graph.state}

        def frozen(*leaves: tf.Tensor) -> dict[str, tf.Tensor]:
            constants = {
                name: tf.constant(x.astype(np.float32) if x.dtype.kind == "f" else x)
                for name, x in values.items()
            }
            return self._exported(self.graph._call(constants, leaves, dtype="float32")[0])

        model = Model(frozen, self.spec, self._reference, self._typical_observations())
        return write_model(model, path, format)

    def _greedy(self, outputs: tf.Tensor) -> tf.Tensor:
        """The greedy actions, given the graph's outputs."""
        raise NotImplementedError

    def _exported(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"action": self._greedy(outputs)}

    def _in_space(self, actions: tf.Tensor) -> tf.Tensor:
        """Continuous actions clipped to their Box; discrete ones in their space's dtype."""
        if not is_continuous(self.action_space):
            return tf.cast(actions, self._action.dtype)
        bounds = ActionBounds(self._action.space, actions.dtype.name)
        largest = np.finfo(actions.dtype.name).max  # runtimes disagree about infinite constants
        low, high = np.maximum(bounds.low, -largest), np.minimum(bounds.high, largest)
        return tf.minimum(tf.maximum(actions, low), high)

    def _use_backend(self, backend: str) -> None:
        if backend != self._wanted_backend:
            self._wanted_backend, self._host_functions = backend, {}

    def _host(self, rows: int = 1, sampling: bool = False) -> HostFunction:
        """The executor that acts on `rows` observations without TensorFlow."""
        function = self._host_functions.get((rows, sampling))
        if function is None:
            if len(self._host_functions) == _MAX_HOST_FUNCTIONS:
                self._host_functions.clear()
            function = self._host_functions[rows, sampling] = self._lower(rows, sampling)
        return function

    def _lower(self, rows: int, sampling: bool) -> HostFunction:
        def head(outputs: tf.Tensor) -> list[tf.Tensor]:
            return [self._greedy(outputs)]

        return HostFunction(self.params, rows, head, backend=self._wanted_backend)

    @graph_method
    def _actions(self, leaves: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._greedy(self._forward(*leaves))

    @graph_method
    def _outputs(self, leaves: tuple[tf.Tensor, ...]) -> dict[str, tf.Tensor]:
        return self._exported(self._forward(*leaves))

    def _reference(self, leaves: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return self._outputs(self._observations(self._format.join(list(leaves))))

    @functools.cached_property
    def _symbols(self) -> dict[str, Any]:
        symbols = {}

        def trace(values: dict[str, tf.Tensor], inputs: dict[str, tf.Tensor]) -> tf.Tensor:
            leaves = [inputs[name] for name in self.graph.inputs]
            symbols["obs"] = self._format.join(leaves)
            symbols["act"] = self._greedy(self.graph._call(values, leaves)[0])
            return symbols["act"]

        signature = self.graph.function.input_signature  # type: ignore[attr-defined]
        self._traced = tf.function(trace, autograph=False).get_concrete_function(*signature)
        return symbols
