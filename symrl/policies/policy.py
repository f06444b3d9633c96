"""What all policies offer: acting on one observation or on a batch, and export."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.compiler.devices import CPU, refuse_if_forked
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Executor
from symrl.executors.methods import Array, Operand, graph_method, same_rows
from symrl.executors.single import HostFunction
from symrl.experience.masks import NEXT_MASK, Mask, mask_within
from symrl.export import Model, format_of, write_model
from symrl.graphs.concrete import concrete_function
from symrl.graphs.graph import STATE
from symrl.parts.observing import ObservingPart, batch_of
from symrl.utils import checks
from symrl.utils.fields import Column, Field
from symrl.utils.spaces import ActionBounds, ObservationFormat, is_continuous
from symrl.utils.types import Observation, State

_MAX_HOST_FUNCTIONS = 8


class Policy(ObservingPart):
    """The base of all policies. Actions are in the environment's units, and inside its space.

    The methods of parts take arrays and return arrays, at any batch size B. Inside `symrl.compile`
    and `symrl.minimize` they take and return tensors. A part holds its `graph` and its
    `normalizer`. Policies, critics and `Network` share these arguments.

    Args:
        spec: An `EnvSpec`, or an environment.
        hidden: The widths of the MLP's hidden layers.
        activation: "relu", "tanh", "elu", "silu" or a function.
        layer_norm, batch_norm: Whether such a layer comes before each activation.
        encoder: With "auto" or "cnn", images reach the MLP through convolutions; with "flat" they
            do not.
        network: A function `(params, obs)` or a Keras model that replaces the MLP. It receives
            floats: a Box in its own shape, and any other space as one flat vector with its discrete
            components one-hot.
        normalizer: An `ObservationNormalizer` to put in front.
        dtype: The float type of the parameters.
    """

    _REBUILT: ClassVar[tuple[str, ...]] = (
        *ObservingPart._REBUILT,  # noqa: SLF001
        *("_host_functions", "_symbols", "_traced", "_frozen_graph"),
    )
    _ENDINGS: ClassVar[dict[str | None, str]] = {}
    """The `output` that a network's last operation implies; for None, the default one."""
    mask_field: Mask | None = None
    """The form of its action masks, if it takes any."""
    _is_inferred: bool | None = None
    """Whether the policy has allowed for the network's own last operation, as by its `output`."""

    def _note_ending(self, operation: str) -> None:
        if self._is_inferred is None and (endings := self._ENDINGS):
            self._is_inferred = operation in endings and vars(self)["output"] == endings[None]
            if self._is_inferred:
                vars(self)["output"] = endings[operation]

    def adapt_to(self, state: State) -> None:
        """Weights that were learned with that operation applied twice keep it that way."""
        if self._is_inferred and not state["is_inferred"]:
            self._is_inferred = False
            if self._ENDINGS:
                vars(self)["output"] = self._ENDINGS[None]
            self._plans.clear()
            self._host_functions.clear()

    def get_state(self) -> State:
        return super().get_state() | {"is_inferred": bool(self._is_inferred)}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.adapt_to(state)

    def _reset(self, executor: Executor | None = None) -> None:
        super()._reset(executor)
        self._host_functions: dict[tuple[int, bool], HostFunction] = {}
        self._wanted_backend = "auto"

    def use_masks(self) -> None:
        """From now on it takes a `mask` with each observation. Only some policies can."""
        if self.mask_field is None:
            Mask(self.action_space)  # refuses continuous actions in its own words
            raise InvalidInputError(f"A {type(self).__name__} cannot take action masks.")

    @property
    def state_field(self) -> Column | None:
        """The form of what it remembers from step to step, if it is recurrent."""
        size = self.graph.state_size
        return Column(STATE, (size,), self.dtype) if size else None

    def inputs(self, obs: Observation, mask: ArrayLike | None, is_batch: bool) -> list[np.ndarray]:
        """What an `actor` takes: the checked leaves as batches, and then any masks."""
        leaves = self.observation_format.leaves(obs, is_batch)
        if mask is None and self.mask_field is None:
            return leaves
        field, mask = self._mask_for(obs, mask)
        return [*leaves, field.batch(mask, len(leaves[0])) if is_batch else field.one(mask)[None]]

    def _observations(
        self, obs: Observation, mask: "Operand | None" = None, state: "Operand | None" = None
    ) -> tuple[Array, ...]:
        leaves, further = super()._observations(obs), {}
        if mask is not None or self.mask_field is not None:
            further["mask"] = batch_of(*self._mask_for(obs, mask))
        if state is None:
            self._require_no_memory()
        elif (field := self.state_field) is None:
            raise InvalidInputError("This policy has no memory, so it takes no state.")
        else:
            further[STATE] = batch_of(field, state)
        same_rows(obs=leaves[0], **further)
        return (*leaves, *further.values())

    def _require_no_memory(self) -> None:
        if self.graph.state_size:
            raise UsageError(
                "This policy has a memory, so an observation alone does not decide its action. "
                "Act with player = agent.player(); player(obs), and player.reset() between "
                "episodes. Its act and distribution take the state itself."
            )

    def _parted(self, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The graph's outputs as the network's own, and then any next state."""
        return outputs if self.graph.state_size else (outputs,)

    def _mask_for(self, obs: Observation, mask: "Operand | None") -> tuple[Mask, Operand]:
        if self.mask_field is None:
            raise InvalidInputError("This policy takes no mask: its agent needs action_masks=True.")
        if mask is None and (mask := mask_within(obs)) is None:
            raise InvalidInputError("This policy was made for action masks, so it needs mask=.")
        return self.mask_field, mask

    def _further_fields(self) -> list[Field]:
        return [] if self.mask_field is None else [self.mask_field]

    def _typical_inputs(self) -> list[np.ndarray]:
        leaves = self.typical_observations()
        if (field := self.mask_field) is not None:
            masks = np.random.default_rng(0).integers(2, size=(len(leaves[0]), field.size))
            leaves.append(Mask(self.action_space, NEXT_MASK).batch(masks))
        if size := self.graph.state_size:
            leaves.append(np.random.default_rng(0).uniform(-1, 1, (len(leaves[0]), size)))
        return leaves

    def get_action(self, obs: Observation, *, mask: ArrayLike | None = None) -> np.ndarray:
        """Returns the greedy action for one observation, from the single executor.

        Neither `obs`, nor the `mask` of a masked policy, nor the action has a batch axis.
        """
        if mask is None and self.mask_field is None and not self.graph.state_size:
            return self.actor()(*self.observation_format.row(obs))[0][0]
        self._require_no_memory()
        return self.actor()(*self.inputs(obs, mask, False))[0][0]

    def act(
        self, obs: Observation, state: ArrayLike | None = None, *, mask: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Acts greedily with a memory that you carry yourself.

        Args:
            obs, mask: As for `predict`.
            state: What the last call returned, `(size,)` or `(B, size)`. An episode starts from
                None, which stands for zeros.

        Returns:
            The action or actions, and the next state, which is None without a memory.
        """
        if (field := self.state_field) is None:
            return self.predict(obs, mask=mask), None
        is_batch = self.observation_format.is_batch(obs)
        leaves = self.inputs(obs, mask, is_batch)
        states = np.zeros((rows := len(leaves[0]), field.size), field.dtype)
        if state is not None:
            states[:] = field.batch(state, rows) if is_batch else field.one(state)
        actions, states = self.actor(rows)(*leaves, states)
        index = slice(None) if is_batch else 0
        return actions.astype(self.action_space.dtype)[index], states.copy()[index]

    def get_actions(self, obs: Observation, *, mask: "Operand | None" = None) -> Array:
        """Returns the greedy actions, `(B, *action_shape)`, for the batch `obs`, `(B, ...)`.

        A masked policy also needs `mask`, `(B, choices)`.
        """
        return self._actions(self._observations(obs, mask))

    def predict(self, obs: Observation, *, mask: ArrayLike | None = None) -> np.ndarray:
        """Gives what `env.step` takes: the greedy action, in the dtype of the action space.

        Args:
            obs: One observation, or a batch of B.
            mask: For a masked policy, the allowed choices: `(choices,)` or `(B, choices)`.

        Returns:
            One action, or `(B, *action_shape)`.
        """
        if self.observation_format.is_batch(obs):
            actions = self._actions(self._observations(obs, mask))
        else:
            actions = self.get_action(obs, mask=mask)
        return actions.astype(self.action_space.dtype, copy=False)

    @property
    def backend(self) -> str:
        """What runs `get_action`: "native", "numpy" or "tensorflow"."""
        return self.actor().backend.name

    @property
    def backend_reason(self) -> str | None:
        """Why `backend` is not a faster one, or None if it is "native"."""
        return self.actor().reason

    def get_output_symbol(self) -> tf.Tensor:
        """Returns the symbolic tensor of the greedy actions in the traced graph."""
        return self._symbols["act"]

    def get_loss_symbols(self) -> dict[str, tf.Tensor]:
        """Returns the symbolic tensors `obs` and `act` of the traced graph, by name."""
        return dict(self._symbols)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        batch: int | None = None,
        outputs: Iterable[str] | None = None,
    ) -> Path:
        """Writes a model from raw observations to greedy actions, and checks it by running it.

        Args:
            path: The file or directory to write.
            format: "savedmodel", "onnx", "litert" or "c". By default the endings `.onnx`, `.tflite`
                and `.h` decide, and a path without one is a SavedModel directory.
            batch: A fixed number of rows. By default any number will do, and in C there is one.
            outputs: The names of the outputs to keep. By default C leaves out `pdist`.

        Returns:
            The path that was written.
        """
        format, values = format_of(path, format), self._values()
        if batch is not None:
            batch = checks.integer("batch", batch, at_most=4096)
        if format == "c":
            needed = ["action", "next_state"] if self.graph.state_size else ["action"]
            batch, outputs = batch or 1, needed if outputs is None else outputs

        def constant(*leaves: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._in_float32(leaves, [*map(tf.constant, _as_float32(values))])

        refuse_if_forked()
        with tf.device(CPU):  # a GPU's TF32 products are too rough for the check
            examples, further = self._typical_inputs(), (self.mask_field, self.graph.state_size)
            model = Model(
                constant,
                self.spec,
                functools.partial(self._reference, values),
                examples,
                *further,
                batch=batch,
                outputs=outputs,
            )
            return write_model(model, path, format)

    def frozen(self) -> State | None:
        """What an export computes, as data for a `StoredPolicy`; None if it has no export."""
        if self._frozen_graph is None:
            return None
        graph, captured = self._frozen_graph
        return graph | {
            "values": _as_float32(self._values()) + captured,
            "masked": bool(self.mask_field),
            "state_size": self.graph.state_size,
        }

    @functools.cached_property
    def _frozen_graph(self) -> tuple[State, list[np.ndarray]] | None:
        fields = ObservationFormat(self.observation_space).fields + self._further_fields()
        specs = [tf.TensorSpec([None, *field.shape], field.dtype) for field in fields]
        if self.graph.state_size:
            specs.append(tf.TensorSpec([None, self.graph.state_size]))
        count = len(specs)
        specs += [tf.TensorSpec(x.shape, x.dtype) for x in _as_float32(self._values())]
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

    def _values(self) -> list[np.ndarray]:
        """The parameters and state of one moment, though another thread may be training."""
        cells, versions = self.params.cells, None
        while versions != (versions := [cell.version for cell in cells]):
            flat, *state = (cell.array() for cell in cells)
        named = self.params.named(flat) | dict(zip(self.params.state_cells, state, strict=True))
        return [named[name] for name in self.graph.parameters | self.graph.state]

    def _in_float32(
        self, leaves: Sequence[tf.Tensor], values: Sequence[tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        named = dict(zip(self.graph.parameters | self.graph.state, values, strict=True))
        return self._answers(self.graph.apply(named, leaves, dtype="float32")[0])

    def _answers(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs, *state = self._parted(outputs)
        return self._exported(outputs) | dict(zip(["next_state"], state, strict=False))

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
            outputs, *state = self._parted(outputs)
            return [self._greedy(outputs), *state]

        return HostFunction(self.params, rows, head, backend=self._wanted_backend)

    @graph_method
    def _actions(self, leaves: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._greedy(self._forward(*leaves))

    @graph_method
    def _outputs(self, leaves: tuple[tf.Tensor, ...]) -> dict[str, tf.Tensor]:
        return self._exported(self._forward(*leaves))

    def _reference(self, arrays: Sequence[np.ndarray], *leaves: ArrayLike) -> dict[str, np.ndarray]:
        """What the policy answers in its own dtype, computed on the caller's device."""
        names = self.graph.parameters | self.graph.state
        values = dict(zip(names, map(tf.constant, arrays), strict=True))
        specs = self.graph.inputs.values()
        inputs = [
            np.asarray(x, spec.dtype.as_numpy_dtype) for x, spec in zip(leaves, specs, strict=True)
        ]

        def run() -> dict[str, tf.Tensor]:
            return self._answers(self.graph.apply(values, [*map(tf.constant, inputs)])[0])

        return {name: x.numpy() for name, x in concrete_function(run, [])().items()}

    @functools.cached_property
    def _symbols(self) -> dict[str, tf.Tensor]:
        symbols = {}

        def trace(values: dict[str, tf.Tensor], inputs: dict[str, tf.Tensor]) -> tf.Tensor:
            leaves = [inputs[name] for name in self.graph.inputs]
            symbols["obs"] = self.observation_format.join(leaves)
            symbols["act"] = self._greedy(self._parted(self.graph.apply(values, leaves)[0])[0])
            return symbols["act"]

        signature = self.graph.function.input_signature  # type: ignore[attr-defined]
        self._traced = tf.function(trace, autograph=False).get_concrete_function(*signature)
        return symbols


def _as_float32(values: Iterable[np.ndarray]) -> list[np.ndarray]:
    return [x.astype(np.float32) if x.dtype.kind == "f" else x for x in values]
