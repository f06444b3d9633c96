"""What all policies offer: acting on one observation or on a batch, and export."""

import functools
from collections.abc import Mapping
from typing import ClassVar, cast

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Executor
from symrl.executors.exporting import Snapshot
from symrl.executors.methods import Array, Operand, graph_method, same_rows
from symrl.executors.single import HostFunction
from symrl.experience.masks import MASK, NEXT_MASK, Mask, mask_within
from symrl.export.model import Port, port_names
from symrl.graphs.concrete import concrete_function
from symrl.graphs.graph import STATE
from symrl.graphs.mixed import nested_tensors
from symrl.parts.observing import ObservingPart, batch_of
from symrl.utils import nests
from symrl.utils.actions import MixedField
from symrl.utils.fields import Column, Field
from symrl.utils.spaces import ActionBounds, ObservationFormat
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
        ignore: Keys of a Dict observation that it does without, as for `critic_only`.
        dtype: The float type of the parameters.
    """

    _REBUILT: ClassVar[tuple[str, ...]] = (
        *ObservingPart._REBUILT,  # noqa: SLF001
        *("_host_functions", "_symbols", "_traced", "_frozen_graph"),
    )
    _KIND = "policy"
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
        is_special = self.mask_field or self.graph.state_size or self.ignore
        self._is_plain = not (is_special or isinstance(self.action_field, MixedField))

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
        leaves = self.observation_format.leaves(self.view.completed(obs), is_batch)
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

    def _seen(self, obs: Observation) -> Observation:
        """Without the ignored keys, which may hold anything when it only acts."""
        if not self.ignore or not isinstance(obs, Mapping):
            return obs
        return {key: x for key, x in obs.items() if key == MASK or key not in self.ignore}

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
        inputs, place = super()._typical_inputs(), len(self.observation_format.fields)
        if self.mask_field is not None:
            inputs[place] = Mask(self.action_space, NEXT_MASK).batch(inputs[place])
        return inputs

    def get_action(self, obs: Observation, *, mask: ArrayLike | None = None) -> np.ndarray:
        """Returns the greedy action for one observation, from the single executor.

        Neither `obs`, nor the `mask` of a masked policy, nor the action has a batch axis.
        """
        if mask is None and self._is_plain:
            return self.actor()(*self.observation_format.row(obs))[0][0]
        self._require_no_memory()
        return self._for_env(self.actor()(*self.inputs(self._seen(obs), mask, False))[0][0])

    def _for_env(self, action: np.ndarray) -> np.ndarray:
        field = self.action_field
        return cast(np.ndarray, field.nested(action)) if isinstance(field, MixedField) else action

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
        is_batch = self.view.format.is_batch(obs)
        leaves = self.inputs(self._seen(obs), mask, is_batch)
        states = np.zeros((rows := len(leaves[0]), field.size), field.dtype)
        if state is not None:
            states[:] = field.batch(state, rows) if is_batch else field.one(state)
        actions, states = self.actor(rows)(*leaves, states)
        index = slice(None) if is_batch else 0
        return self.action_field.nested(actions.copy()[index]), states.copy()[index]

    def get_actions(self, obs: Observation, *, mask: "Operand | None" = None) -> Array:
        """Returns the greedy actions, `(B, *action_shape)`, for the batch `obs`, `(B, ...)`.

        A masked policy also needs `mask`, `(B, choices)`.
        """
        return self._actions(self._observations(self._seen(obs), mask))

    def predict(self, obs: Observation, *, mask: ArrayLike | None = None) -> np.ndarray:
        """Gives what `env.step` takes: the greedy action, in the dtype of the action space.

        Args:
            obs: One observation, or a batch of B.
            mask: For a masked policy, the allowed choices: `(choices,)` or `(B, choices)`.

        Returns:
            One action, or `(B, *action_shape)`.
        """
        if self.view.format.is_batch(obs):
            actions = self._actions(self._observations(self._seen(obs), mask))
        else:
            actions = self.action_field.flat(self.get_action(obs, mask=mask))
        return self.action_field.nested(actions)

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

    def frozen(self) -> State | None:
        """What an export computes, as data for a `StoredPolicy`; None if it has no export."""
        if self._frozen_graph is None:
            return None
        graph, captured = self._frozen_graph
        return graph | {
            "values": Snapshot(self.params, self._exported).values + captured,
            "masked": bool(self.mask_field),
            "state_size": self.graph.state_size,
            "ignore": [*self.ignore],
        }

    @functools.cached_property
    def _frozen_graph(self) -> tuple[State, list[np.ndarray]] | None:
        snapshot, count = Snapshot(self.params, self._exported), len(self.graph.inputs)
        specs = [
            tf.TensorSpec(x.shape, tf.float32 if x.dtype.is_floating else x.dtype)
            for x in self.graph.inputs.values()
        ]
        specs += [tf.TensorSpec(x.shape, x.dtype) for x in snapshot.values]
        try:
            traced = concrete_function(lambda *x: snapshot.answers(x[:count], x[count:]), specs)
            captured = [np.array(tensor.numpy()) for tensor in traced.captured_inputs]
        except Exception:  # whatever the user's network raises must not cost the checkpoint
            return None
        return {
            "graph": np.frombuffer(traced.graph.as_graph_def().SerializeToString(), np.uint8),
            "inputs": [tensor.name for tensor in traced.inputs],
            "outputs": {name: x.name for name, x in traced.graph.structured_outputs.items()},
        }, captured

    def _action_parts(self) -> dict[str, tuple[nests.Path, Field]]:
        format = ObservationFormat(self.action_space)
        names = port_names(("action", *path) for path in format.paths)
        return dict(zip(names, zip(format.paths, format.fields, strict=True), strict=True))

    def _model_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        others = dict(self._exported(outputs))
        parts = nests.flatten(nested_tensors(self.action_field, others.pop("action")))
        return dict(zip(self._action_parts(), parts, strict=True)) | others

    def _output_ports(self) -> dict[str, Port]:
        ports = {"pdist": Port("probabilities, or means and then standard deviations")}
        for name, (path, field) in self._action_parts().items():
            facts: State = {"space": str(field.space)} | ({"key": [*path]} if path else {})
            if field.is_float and (bounds := ActionBounds(field.space, np.float32)).is_bounded:
                facts |= {"low": bounds.low.tolist(), "high": bounds.high.tolist()}
            lowest = 0 if field.start is None else int(field.start.min())
            ports[name] = Port("the greedy one, as the environment takes it", facts, lowest)
        return ports

    def _greedy(self, outputs: tf.Tensor) -> tf.Tensor:
        """The greedy actions, given the graph's outputs."""
        raise NotImplementedError

    def _exported(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"action": self._greedy(outputs)}

    def _in_space(self, actions: tf.Tensor) -> tf.Tensor:
        """Continuous actions clipped to their Box; discrete ones in their space's dtype."""
        if not self.action_field.is_float:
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
