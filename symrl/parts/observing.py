"""Parts whose graphs take the observations of a space."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from numpy.typing import DTypeLike

from symrl.checkpoint.files import PathLike
from symrl.errors import InvalidInputError
from symrl.executors import Executor
from symrl.executors.exporting import Snapshot, example_of, named_outputs
from symrl.executors.methods import Array, is_tensor, operand, same_rows
from symrl.export.model import Port
from symrl.graphs import Graph, Scope, mlp
from symrl.graphs.initializers import Initializer
from symrl.graphs.keras_network import KerasNetwork, as_network, declared_inputs, in_order
from symrl.graphs.layers import ACTIVATIONS, flatten
from symrl.parts import encoding
from symrl.parts.freezing import renamed
from symrl.parts.model_inputs import ModelInputs
from symrl.parts.normalizer import STATE_NAME, ObservationNormalizer
from symrl.parts.part import Part
from symrl.parts.view import View
from symrl.utils import checks, nests
from symrl.utils.actions import action_field
from symrl.utils.fields import Column, Field
from symrl.utils.images import image_leaves
from symrl.utils.spaces import EnvSpec, ObservationFormat, as_spec
from symrl.utils.types import Observation, State

_PASSING = {"Identity", "Cast", "Reshape", "ConcatV2", "Squeeze", "StridedSlice", "Transpose"}
_PASSING |= {"Maximum", "Minimum"}


@dataclass(eq=False, repr=False, kw_only=True)
class ObservingPart(Part):
    """Turns raw observations into a network's input, and runs an MLP or the user's `network`.

    A network receives floats: a Box in its own shape, and any other space as one flat vector
    with its discrete components one-hot. With `encoder` "auto" or "cnn", images reach the MLP
    through convolutions. The fields are the constructor's arguments; subclasses add theirs, change
    defaults, and write `_compute`.
    """

    spec: EnvSpec = dataclasses.field(kw_only=False)
    hidden: Sequence[int] | None = (64, 64)
    activation: str | Callable[[tf.Tensor], tf.Tensor] = "relu"
    layer_norm: bool | None = False
    batch_norm: bool = False
    encoder: str = "flat"
    network: Callable[..., object] | None = None
    normalizer: ObservationNormalizer | None = None
    ignore: Sequence[str] = ()
    dtype: DTypeLike = "float32"  # type: ignore[assignment]  # the graph's, once that is made

    _KIND: ClassVar[str] = "network"
    _REBUILT: ClassVar[tuple[str, ...]] = (*Part._REBUILT, "graph", "_network")  # noqa: SLF001

    def __post_init__(self) -> None:
        self.spec = as_spec(self.spec)
        self.observation_space = self.spec.observation_space
        self.action_space = self.spec.action_space
        if isinstance(self.activation, str):
            self.activation = checks.choice("activation", self.activation, ACTIVATIONS)
        self.action_field = action_field(self.action_space)
        self.ignore = checks.names("ignore", self.ignore)
        self.view = View(self.observation_space, self.ignore)
        self.dtype = checks.float_type(self.dtype)
        self._network: Callable[..., tf.Tensor] | None = None
        self._keyed: dict[str, tuple[int, ...]] = {}
        """The shapes of a Keras model's inputs, if it has one for each key of the observation."""
        self.batch_norm = checks.flag("batch_norm", self.batch_norm)
        self.images = image_leaves(self.view.space, self.encoder)
        """Their places among the leaves that it sees."""
        if self.images and self.network is not None:
            raise InvalidInputError(
                "encoder shapes the default network, which yours replaces. Use graphs.cnn in it."
            )
        if self.network is None:
            self.hidden = checks.widths("hidden", self.hidden)
            self.layer_norm = checks.flag("layer_norm", self.layer_norm)
        else:
            self.hidden = self.layer_norm = None
            self._adapt(self.network)
        self.observation_format = ObservationFormat(self.observation_space, self.dtype)
        self.action_field = action_field(self.action_space, self.dtype)
        self.use_normalizer(self.normalizer)

    def _rebuild(self) -> None:
        self._network = None
        if self.network is not None:
            self._adapt(self.network)
        self.use_normalizer(self.normalizer)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Shares a Keras model, whose weights it never changes, and which may defy copying."""
        if isinstance(self._network, KerasNetwork):
            memo[id(self.network)] = self.network
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def renamed(self, state: State, source: State) -> State:
        network = self._network
        return renamed(state, source, network) if isinstance(network, KerasNetwork) else state

    def _adapt(self, network: object) -> None:
        paths, slots = self.view.format.paths, declared_inputs(network)
        if all(path and nests.label(path) in slots for path in paths):
            self._keyed = {key: slots[key].shape[1:] for key in map(nests.label, paths)}
        elif isinstance(self.observation_space, spaces.Discrete) and _embeds(network):
            self._keyed = {"obs": (1,)}
        names = [*(self._keyed or ["obs"]), *(field.name for field in self._further_fields())]
        self._network, self.dtype = as_network(network, np.dtype(self.dtype), names)

    def _further_fields(self) -> list[Field]:
        """The inputs after the observation."""
        return []

    def use_normalizer(self, normalizer: ObservationNormalizer | None) -> None:
        """Builds the graph. An agent calls this again to give an unused part its normaliser."""
        if normalizer is not None and (
            getattr(normalizer, "observation_space", None) != self.observation_space
        ):
            raise InvalidInputError(
                f"normalizer must be an ObservationNormalizer of {self.observation_space}."
            )
        self.normalizer = normalizer
        fields = self.observation_format.fields + self._further_fields()
        inputs = {f.name: tf.TensorSpec([None, *f.shape], f.dtype) for f in fields}
        if len(inputs) < len(fields):
            raise InvalidInputError(f"Two keys of {self.observation_space} have the same path.")
        count = len(self.observation_format.fields)

        def network(params: Scope, *inputs: tf.Tensor) -> tf.Tensor:
            outputs = self._compute(params, self._encode(params, inputs[:count]), *inputs[count:])
            if params.shared is not None and self.ignore:  # a critic that reads these sees all
                ignored = self._floats(params, inputs, self.view.ignored, ())
                params.share(encoding.joined([params.shared, *ignored]))
            return outputs

        super().__init__(Graph(network, inputs, dtype=self.dtype))

    def _compute(self, params: Scope, obs: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _encode(self, params: Scope, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        format, places = self.view.format, self.view.seen
        pieces = self._floats(params, leaves, places, [places[i] for i in self.images])
        if self.images:
            covered = [i for i, place in enumerate(places) if place in self._normalized]
            return encoding.seen(params, format.fields, pieces, self.images, covered)
        if self._keyed:
            raw, shapes = (leaves[i] for i in places), self._keyed.values()
            return tuple(map(encoding.as_input, format.fields, raw, pieces, shapes))
        keeps_shape = not format.is_nested and format.fields[0].counts is None
        return pieces[0] if keeps_shape and pieces[0].shape.rank > 2 else encoding.joined(pieces)

    @property
    def _normalized(self) -> Sequence[int]:
        return () if self.normalizer is None else self.normalizer.leaves

    def _floats(
        self, params: Scope, leaves: Sequence[tf.Tensor], places: list[int], images: Sequence[int]
    ) -> list[tf.Tensor]:
        """The leaves in those places, standardised or scaled, but for images."""
        fields, unscaled = self.observation_format.fields, (*self._normalized, *images)
        scales = self.hidden is not None
        pieces = {
            i: encoding.as_floats(params, fields[i], leaves[i], scales and i not in unscaled)
            for i in places
        }
        if covered := {i: x for i, x in pieces.items() if i in self._normalized}:
            assert self.normalizer is not None
            pieces |= encoding.normalized(params, covered, self.normalizer)
        return [*pieces.values()]

    def export(
        self,
        path: PathLike,
        *,
        format: str | None = None,
        batch: int | None = None,
        outputs: Iterable[str] | None = None,
    ) -> Path:
        """Writes a model from raw observations to its outputs, and checks it by running it.

        A policy's model gives the greedy `action`, a critic's the `value`, and a `Network`'s its
        `output`.

        Args:
            path: The file or directory to write.
            format: "savedmodel", "onnx", "litert" or "c". By default the endings `.onnx`, `.tflite`
                and `.h` decide, and a path without one is a SavedModel directory.
            batch: A fixed number of rows. By default any number will do, and in C there is one.
            outputs: The names of the outputs to keep. By default C leaves out `pdist`.

        Returns:
            The path that was written.
        """
        snapshot = Snapshot(self.params, self._model_outputs)
        inputs = ModelInputs(self.graph, self.view, self._typical_inputs())
        return snapshot.export(
            path,
            format,
            batch,
            outputs,
            kind=self._KIND,
            examples=inputs.examples,
            ports=inputs.ports | self._output_ports(),
            feed=inputs.feed,
        )

    def _model_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Those of an export, given the graph's."""
        return named_outputs(outputs)

    def _output_ports(self) -> dict[str, Port]:
        return {}

    def _typical_inputs(self) -> list[np.ndarray]:
        leaves, generator = self.typical_observations(), np.random.default_rng(0)
        further = [*self.graph.inputs.values()][len(leaves) :]
        return leaves + [example_of(spec, generator, len(leaves[0])) for spec in further]

    def describe(self) -> str:
        """Its layers and its size in a line, such as "MLP 64-64, 4,610 parameters"."""
        size = sum(declared.size for declared in self.graph.parameters.values())
        return f"{' + '.join(self._layer_names())}, {size:,} parameters"

    def _layer_names(self) -> list[str]:
        if self.hidden is None:
            return ["your network"]
        shapes = (self.view.format.fields[i].shape for i in self.images)
        names = [f"CNN on {'x'.join(map(str, shape))}" for shape in shapes]
        return [*names, f"MLP {'-'.join(map(str, self.hidden))}" if self.hidden else "linear"]

    def _mlp(
        self,
        params: Scope,
        x: tf.Tensor,
        outputs: int | None,
        init: Initializer | None,
        output_init: Initializer | None,
    ) -> tf.Tensor:
        return mlp(
            params,
            x,
            self.hidden or (),
            outputs,
            activation=self.activation,
            layer_norm=bool(self.layer_norm),
            batch_norm=self.batch_norm,
            init=init,
            output_init=output_init,
        )

    def _run_network(self, params: Scope, sizes: Sequence[int], *inputs: tf.Tensor) -> tf.Tensor:
        """The user's network, whose output must have one of `sizes` values in each row."""
        assert self._network is not None
        output: tf.Tensor = in_order(self._network(params, *tf.nest.flatten(inputs)), self.network)
        if isinstance(output, list | tuple) and all(map(is_tensor, output)):
            output = tf.concat([flatten(piece) for piece in output], axis=1)
        if tf.is_symbolic_tensor(output):
            self._note_ending(_last_operation(output))
        shape = output.shape if is_tensor(output) else None
        if shape is None or not shape.rank or shape[1:].num_elements() not in sizes:
            wanted = " or ".join(f"(batch, {size})" for size in sizes)
            raise InvalidInputError(
                f"The network of a {type(self).__name__} for {self.action_space} must return "
                f"shape {wanted}, got {output if shape is None else shape!s:.80}."
            )
        return tf.cast(flatten(output), params.dtype)

    def _note_ending(self, operation: str) -> None:
        """Learns the last operation of the user's network."""

    def _observations(self, obs: Observation) -> tuple[Array, ...]:
        """The checked leaves of a batch, as arguments for a graph method."""
        obs = self.view.completed(obs)
        pairs = zip(self.observation_format.fields, self.observation_format.split(obs), strict=True)
        leaves = tuple(batch_of(field, leaf) for field, leaf in pairs)
        same_rows(obs=leaves if len(leaves) > 1 else leaves[0])
        return leaves

    def typical_observations(self, rows: int = 16) -> list[np.ndarray]:
        """Leaves of random observations, near those seen if there is a normaliser."""
        generator, leaves, start = np.random.default_rng(0), [], 0
        for place, field in enumerate(self.observation_format.fields):
            shape = (rows, field.size)
            if field.counts is not None:
                values = field.start + generator.integers(field.counts, size=shape)
            else:
                values = (
                    generator.standard_normal(shape)
                    if field.is_float
                    else generator.integers(256, size=shape)
                )
                if self.normalizer is not None and place in self.normalizer.leaves:
                    span = slice(start, start := start + field.size)
                    spread = np.sqrt(self.normalizer.variance[span])
                    values = self.normalizer.mean[span] + spread * generator.standard_normal(shape)
                values = np.clip(values, field.space.low.ravel(), field.space.high.ravel())
            leaves.append(values.reshape(rows, *field.shape).astype(field.dtype))
        return leaves

    def _adopt(self, executor: Executor) -> None:
        if self.normalizer is not None:
            executor.params.borrow_state(STATE_NAME, self.normalizer)
        super()._adopt(executor)

    def get_state(self) -> State:
        names = self._network.unfrozen_names if isinstance(self._network, KerasNetwork) else None
        normalizer = self.normalizer and self.normalizer.get_state()
        return super().get_state() | {"unfrozen_names": names, "normalizer": normalizer}

    def set_state(self, state: State) -> None:
        if (self.normalizer is None) != (state["normalizer"] is None):
            has = "has no" if self.normalizer is None else "has a"
            raise InvalidInputError(
                f"This {type(self).__name__} {has} normaliser, unlike the saved one."
            )
        super().set_state(state)
        if self.normalizer is not None:
            self.normalizer.set_state(state["normalizer"])

    def _recipe(self) -> dict[str, object]:
        """It can be described only while `network` is None."""
        fields = {x.name for x in dataclasses.fields(self) if x.init} - {"spec", "normalizer"}
        return {name: getattr(self, name) for name in sorted(fields)} | {
            "dtype": self.graph.dtype.name
        }


def _last_operation(tensor: tf.Tensor) -> str:
    """The last one that does more than move or clip; "ScaledTanh" for tanh(x) * a + b."""
    while tensor.op.type in _PASSING:
        tensor = tensor.op.inputs[0]
    if tensor.op.type in ("Mul", "AddV2"):
        varying = [x for x in tensor.op.inputs if tf.get_static_value(x) is None]
        if len(varying) == 1 and _last_operation(varying[0]).endswith("Tanh"):
            return "ScaledTanh"
    return tensor.op.type


def _embeds(network: object) -> bool:
    layers = [
        x for x in getattr(network, "layers", ()) if not isinstance(x, keras.layers.InputLayer)
    ]
    return bool(layers) and isinstance(layers[0], keras.layers.Embedding)


def batch_of(field: Column, value: tf.Tensor) -> Array:
    """A checked batch of a field's values, as an array or a tensor."""
    if not is_tensor(value):
        return field.batch(value)
    if not tf.is_symbolic_tensor(value) and getattr(field, "counts", None) is not None:
        field.batch(value)  # refuses a choice outside the space
    shape = field.batch_shape(tuple(value.shape))
    value = operand(field.name, value, field.dtype)
    return value if tuple(value.shape[1:]) == field.shape else tf.reshape(value, shape)
