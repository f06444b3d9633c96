"""Parts whose graphs take the observations of a space."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from symrl.basics import checks
from symrl.basics.fields import Field
from symrl.basics.spaces import EnvSpec, ObservationFormat, as_spec
from symrl.errors import InvalidInputError
from symrl.executors import Executor
from symrl.executors.methods import operand, same_rows
from symrl.graphs import Graph, Scope, mlp
from symrl.graphs.initializers import Initializer
from symrl.graphs.keras_network import as_network
from symrl.graphs.layers import ACTIVATIONS, flatten
from symrl.parts.normalizer import STATE_NAME, ObservationNormalizer
from symrl.parts.part import Part


@dataclass(eq=False, repr=False, kw_only=True)
class ObservingPart(Part):
    """Turns raw observations into a network's input, and runs an MLP or the user's `network`.

    A network receives floats: a Box in its own shape, and any other space as one flat vector
    with its discrete components one-hot. The fields are the constructor's arguments; subclasses
    add theirs, change defaults, and write `_compute`.
    """

    spec: EnvSpec = dataclasses.field(kw_only=False)
    hidden: Sequence[int] | None = (64, 64)
    activation: str | Callable[[tf.Tensor], tf.Tensor] = "relu"
    layer_norm: bool | None = False
    network: Callable[..., object] | None = None
    normalizer: ObservationNormalizer | None = None
    dtype: DTypeLike = "float32"  # type: ignore[assignment]  # the graph's, once that is made

    def __post_init__(self) -> None:
        self.spec = as_spec(self.spec)
        self.observation_space = self.spec.observation_space
        self.action_space = self.spec.action_space
        if isinstance(self.activation, str):
            self.activation = checks.choice("activation", self.activation, ACTIVATIONS)
        self.dtype, self._network = checks.float_type(self.dtype), None
        if self.network is None:
            self.hidden = checks.widths("hidden", self.hidden)
            self.layer_norm = checks.flag("layer_norm", self.layer_norm)
        else:
            self.hidden = self.layer_norm = None
            self._network, self.dtype = as_network(self.network, self.dtype)
        self.observation_format = ObservationFormat(self.observation_space, self.dtype)
        self.action_field = Field("action", self.action_space, self.dtype)
        self.use_normalizer(self.normalizer)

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

        def network(params: Scope, *inputs: tf.Tensor) -> Any:
            return self._compute(params, self._encode(params, inputs[:count]), *inputs[count:])

        super().__init__(Graph(network, inputs, dtype=self.dtype))

    def _compute(self, params: Scope, obs: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _encode(self, params: Scope, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        pieces = []
        for field, leaf in zip(self.observation_format.fields, leaves, strict=True):
            if field.one_hot:
                index = tf.reshape(tf.cast(leaf, tf.int64), [-1, field.size]) - field.start
                end = 0
                for count, alike in itertools.groupby(field.counts.tolist()):
                    span = slice(end, end := end + len(list(alike)))
                    chosen = tf.equal(tf.expand_dims(index[:, span], 2), np.arange(count))
                    pieces.append(flatten(tf.cast(chosen, params.dtype)))
                continue
            piece = tf.cast(leaf, params.dtype)
            is_bytes = field.dtype == np.uint8 and field.space.high.max() == 255
            scale = is_bytes and self.hidden is not None and self.normalizer is None
            pieces.append(piece / 255 if scale else piece)
        keeps_shape = (
            not self.observation_format.is_nested
            and self.observation_format.fields[0].counts is None
        )
        keeps_shape = keeps_shape and pieces[0].shape.rank > 2
        if keeps_shape and self.normalizer is None:
            return pieces[0]
        features = tf.concat([flatten(piece) for piece in pieces], axis=1)
        if self.normalizer is not None:
            features = self.normalizer.apply(params, features)
        return tf.reshape(features, [-1, *pieces[0].shape[1:]]) if keeps_shape else features

    def _mlp(
        self,
        params: Scope,
        x: tf.Tensor,
        outputs: int,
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
            init=init,
            output_init=output_init,
        )

    def _run_network(self, params: Scope, sizes: Sequence[int], *inputs: tf.Tensor) -> tf.Tensor:
        """The user's network, whose output must have one of `sizes` values in each row."""
        assert self._network is not None
        output = self._network(params, *inputs)
        if isinstance(output, list | tuple) and all(map(tf.is_tensor, output)):
            output = tf.concat([flatten(piece) for piece in output], axis=1)
        shape = output.shape if tf.is_tensor(output) else None
        if shape is None or not shape.rank or shape[1:].num_elements() not in sizes:
            wanted = " or ".join(f"(batch, {size})" for size in sizes)
            raise InvalidInputError(
                f"The network of a {type(self).__name__} for {self.action_space} must return "
                f"shape {wanted}, got {output if shape is None else shape!s:.80}."
            )
        return tf.cast(flatten(output), params.dtype)

    def _observations(self, obs: Any) -> tuple[Any, ...]:
        """The checked leaves of a batch, as arguments for a graph method."""
        pairs = zip(self.observation_format.fields, self.observation_format.split(obs), strict=True)
        leaves = tuple(batch_of(field, leaf) for field, leaf in pairs)
        same_rows(obs=leaves if len(leaves) > 1 else leaves[0])
        return leaves

    def typical_observations(self, rows: int = 16) -> list[np.ndarray]:
        """Leaves of random observations, near those seen if there is a normaliser."""
        generator, leaves, start = np.random.default_rng(0), [], 0
        for field in self.observation_format.fields:
            shape = (rows, field.size)
            if field.counts is not None:
                values = field.start + generator.integers(field.counts, size=shape)
            else:
                values = (
                    generator.standard_normal(shape)
                    if field.is_float
                    else generator.integers(256, size=shape)
                )
                if self.normalizer is not None:
                    span = slice(start, start := start + field.size)
                    spread = np.sqrt(self.normalizer.variance[span])
                    values = self.normalizer.mean[span] + spread * generator.standard_normal(shape)
                values = np.clip(values, field.space.low.ravel(), field.space.high.ravel())
            leaves.append(values.reshape(rows, *field.shape).astype(field.dtype))
        return leaves

    def _adopt(self, executor: Executor) -> None:
        if self.normalizer is not None:
            executor.params.borrow_state({STATE_NAME: self.normalizer.cell})
        super()._adopt(executor)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"normalizer": self.normalizer and self.normalizer.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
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


def batch_of(field: Field, value: Any) -> Any:
    """A checked batch of a field's values, as an array or a tensor."""
    if not tf.is_tensor(value):
        return field.batch(value)
    if not tf.is_symbolic_tensor(value) and field.counts is not None:
        field.batch(value)  # refuses a choice outside the space
    shape = field.batch_shape(tuple(value.shape))
    value = operand(field.name, value, field.dtype)
    return value if tuple(value.shape[1:]) == field.shape else tf.reshape(value, shape)
