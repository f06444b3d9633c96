"""What all policies offer: acting on one observation or on a batch, and export."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import tensorflow as tf

from symrl.basics.spaces import ActionBounds, ObservationFormat, is_continuous
from symrl.basics.types import Observation, State
from symrl.compiler.devices import CPU, refuse_if_forked
from symrl.executors import Executor
from symrl.executors.methods import Array, graph_method
from symrl.executors.single import HostFunction
from symrl.export import Model, write_model
from symrl.graphs.concrete import concrete_function
from symrl.parts.observing import ObservingPart

_MAX_HOST_FUNCTIONS = 8


class Policy(ObservingPart):
    """The base of all policies. Actions are in the environment's units, and inside its space."""

    _REBUILT: ClassVar[tuple[str, ...]] = (
        *ObservingPart._REBUILT,  # noqa: SLF001
        *("_host_functions", "_symbols", "_traced", "_frozen_graph"),
    )
    _ENDINGS: ClassVar[dict[str | None, str]] = {}
    """The `output` that a network's last operation implies; for None, the default one."""
    _is_inferred: bool | None = None
    """Whether the network's own last operation has decided `output`."""

    def _note_ending(self, operation: str) -> None:
        if self._is_inferred is None and (endings := self._ENDINGS):
            self._is_inferred = operation in endings and vars(self)["output"] == endings[None]
            if self._is_inferred:
                vars(self)["output"] = endings[operation]

    def adapt_to(self, state: State) -> None:
        """The first release applied that operation twice, and its weights were learned so."""
        if self._is_inferred and not state.get("is_inferred"):
            self._is_inferred, vars(self)["output"] = False, self._ENDINGS[None]
            self._plans.clear()
            self._host_functions.clear()

    def get_state(self) -> State:
        return super().get_state() | ({"is_inferred": True} if self._is_inferred else {})

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.adapt_to(state)

    def _reset(self, executor: Executor | None = None) -> None:
        super()._reset(executor)
        self._host_functions: dict[tuple[int, bool], HostFunction] = {}
        self._wanted_backend = "auto"

    def get_action(self, obs: Observation) -> np.ndarray:
        """The greedy action for one observation, from the single-observation executor."""
        return self.actor()(*self.observation_format.row(obs))[0][0]

    def get_actions(self, obs: Observation) -> Array:
        """The greedy actions for a batch, `(B, *action_shape)`, from the batch executor."""
        return self._actions(self._observations(obs))

    def predict(self, obs: Observation) -> np.ndarray:
        """What `env.step` takes: the greedy action, or for a batch of observations one for each."""
        is_batch = self.observation_format.is_batch(obs)
        actions = self._actions(self._observations(obs)) if is_batch else self.get_action(obs)
        return actions.astype(self.action_space.dtype, copy=False)

    @property
    def route(self) -> str:
        """How `get_action` runs: "numpy" (without TensorFlow), or "tensorflow: <why>"."""
        return self.actor().route

    @property
    def backend(self) -> str:
        """What runs `get_action`: "native", "numpy" or "tensorflow"."""
        return self.actor().backend.name

    @property
    def backend_reason(self) -> str | None:
        """Why that is not a faster one; None if it is "native"."""
        return self.actor().reason

    def get_output_symbol(self) -> tf.Tensor:
        """The symbolic tensor of the actions in the traced graph."""
        return self._symbols["act"]

    def get_loss_symbols(self) -> dict[str, tf.Tensor]:
        """The symbolic tensors `obs` and `act` of the traced graph."""
        return dict(self._symbols)

    def export(self, path: str | os.PathLike[str], *, format: str | None = None) -> Path:
        """Writes a model from raw observations to greedy actions, and checks it by running it.

        `format` is "savedmodel", "onnx" or "litert". By default the endings `.onnx` and `.tflite`
        decide, and anything else is a SavedModel directory.
        """
        values = self._float32_values()

        def constant(*leaves: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._in_float32(leaves, [*map(tf.constant, values)])

        refuse_if_forked()
        with tf.device(CPU):  # a GPU's TF32 products are too rough for the check
            model = Model(constant, self.spec, self._reference, self.typical_observations())
            return write_model(model, path, format)

    def frozen(self) -> State | None:
        """What an export computes, as data for a `StoredPolicy`; None if it has no export."""
        if self._frozen_graph is None:
            return None
        graph, captured = self._frozen_graph
        return graph | {"values": self._float32_values() + captured}

    @functools.cached_property
    def _frozen_graph(self) -> tuple[State, list[np.ndarray]] | None:
        fields = ObservationFormat(self.observation_space).fields
        specs = [tf.TensorSpec([None, *field.shape], field.dtype) for field in fields]
        specs += [tf.TensorSpec(value.shape, value.dtype) for value in self._float32_values()]
        count = len(fields)
        try:
            traced = concrete_function(lambda *x: self._in_float32(x[:count], x[count:]), specs)
            captured = [np.array(tensor.numpy()) for tensor in traced.captured_inputs]
        except Exception:  # whatever the user's network raises must not cost the checkpoint
            return None
        return {
            "graph": np.frombuffer(traced.graph.as_graph_def().SerializeToString(), np.uint8),
            "inputs": [tensor.name for tensor in traced.inputs],
            "outputs": {name: x.name for name, x in traced.graph.structured_outputs.items()},
        }, captured

    def _float32_values(self) -> list[np.ndarray]:
        values = [self.params[name] for name in self.graph.parameters | self.graph.state]
        return [x.astype(np.float32) if x.dtype.kind == "f" else x for x in values]

    def _in_float32(
        self, leaves: Sequence[tf.Tensor], values: Sequence[tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        named = dict(zip(self.graph.parameters | self.graph.state, values, strict=True))
        return self._exported(self.graph.apply(named, leaves, dtype="float32")[0])

    def _greedy(self, outputs: tf.Tensor) -> tf.Tensor:
        """The greedy actions, given the graph's outputs."""
        raise NotImplementedError

    def _exported(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"action": self._greedy(outputs)}

    def _in_space(self, actions: tf.Tensor) -> tf.Tensor:
        """Continuous actions clipped to their Box; discrete ones in their space's dtype."""
        if not is_continuous(self.action_space):
            return tf.cast(actions, self.action_field.dtype)
        bounds = ActionBounds(self.action_field.space, actions.dtype.name)
        largest = np.finfo(actions.dtype.name).max  # runtimes disagree about infinite constants
        low, high = np.maximum(bounds.low, -largest), np.minimum(bounds.high, largest)
        return tf.minimum(tf.maximum(actions, low), high)

    def use_backend(self, backend: str) -> None:
        """Chooses what runs `get_action`, as an agent's `backend` does."""
        if backend != self._wanted_backend:
            self._wanted_backend, self._host_functions = backend, {}

    def actor(self, rows: int = 1, sampling: bool = False) -> HostFunction:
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
        """What the policy answers in its own dtype, computed on the caller's device."""
        values = {
            name: tf.constant(self.params[name])
            for name in self.graph.parameters | self.graph.state
        }
        inputs = self._observations(self.observation_format.join(list(leaves)))

        def run() -> dict[str, tf.Tensor]:
            return self._exported(self.graph.apply(values, [*map(tf.constant, inputs)])[0])

        return {name: x.numpy() for name, x in concrete_function(run, [])().items()}

    @functools.cached_property
    def _symbols(self) -> dict[str, tf.Tensor]:
        symbols = {}

        def trace(values: dict[str, tf.Tensor], inputs: dict[str, tf.Tensor]) -> tf.Tensor:
            leaves = [inputs[name] for name in self.graph.inputs]
            symbols["obs"] = self.observation_format.join(leaves)
            symbols["act"] = self._greedy(self.graph.apply(values, leaves)[0])
            return symbols["act"]

        signature = self.graph.function.input_signature  # type: ignore[attr-defined]
        self._traced = tf.function(trace, autograph=False).get_concrete_function(*signature)
        return symbols
