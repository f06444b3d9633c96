"""`Graph`: a network function with named inputs and parameters."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from symrl.errors import InvalidInputError, SymrlError
from symrl.graphs.concrete import concrete_function
from symrl.graphs.keras_network import as_network, frozen_in
from symrl.graphs.scope import Draw, Scope, Shape
from symrl.utils import checks, nests

STATE = "state"


class Graph:
    """A network, traced to find its parameters and shapes. It holds no numbers.

    With recurrent layers, the graph has the further input `state`, `(B, state_size)`, and gives the
    pair of the network's outputs and the next state.

    Args:
        network: A function `(params, *inputs)` in plain TensorFlow, or a Keras 3 model. It returns
            a tensor, or a tuple or dict of tensors, with the batch axis first.
        inputs: A dict from each input's name to the shape of one example, or to a `tf.TensorSpec`.
            A leading None is the batch axis.
        dtype: The float type of the parameters and inputs.
    """

    def __init__(
        self, network: object, inputs: Mapping[str, object], *, dtype: DTypeLike = "float32"
    ) -> None:
        if not isinstance(inputs, Mapping) or not inputs:
            raise InvalidInputError(
                f'inputs must map names to shapes, such as {{"obs": (3,)}}; got {inputs!r}.'
            )
        self._given = network
        self._network, self.dtype = as_network(network, checks.float_type(dtype), [*inputs])
        self.inputs = {name: _input_spec(name, spec, self.dtype) for name, spec in inputs.items()}
        self._own_inputs = dict(self.inputs)
        self._by_keyword = set(inputs) <= set(inspect.signature(self._network).parameters)

        scope, self._outputs = self._survey(training=False)
        declared = scope.declared
        self.state_size = sum(memory.shape[1] for memory in scope.memories.values())
        self.shared_size = 0 if scope.shared is None else scope.shared.shape[1]
        if self.state_size:
            if STATE in inputs:
                raise InvalidInputError(f"A recurrent network needs the name {STATE!r} for itself.")
            self.inputs[STATE] = _input_spec(STATE, [self.state_size], self.dtype)
        if scope.depends_on_training:
            scope = self._survey(training=True)[0]
            declared |= scope.declared
        self.has_penalties = bool(scope.losses)
        self.adjusted = [name for name in scope.new_state if declared[name].dtype.kind == "f"]
        """What a training pass assigns to, such as batch norm's statistics."""
        if clashes := sorted(set(declared) & set(inputs)):
            raise InvalidInputError(f"{clashes[0]!r} names both an input and a parameter.")
        self.parameters = {name: d for name, d in declared.items() if d.trainable}
        self.state = {name: d for name, d in declared.items() if not d.trainable}

    def __reduce__(self) -> tuple[Callable[..., "Graph"], tuple[object, ...]]:
        return functools.partial(type(self), dtype=self.dtype), (self._given, self._own_inputs)

    def apply(
        self,
        values: Mapping[str, tf.Tensor],
        inputs: Sequence[tf.Tensor],
        *,
        training: bool = False,
        draw: Draw | None = None,
        dtype: DTypeLike | None = None,
        losses: list[tf.Tensor] | None = None,
        shared: list[tf.Tensor] | None = None,
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """The outputs and the changed state, for `values` of all parameters and state by name.

        With `dtype`, floats are converted and the network computes in that type instead.
        `losses` receives the sum of the network's own penalties, if it has any, and `shared` what
        it shares. After a `state` may come `follows`, `(T, B / T)`. The rows are then sequences,
        all first steps first; where it is not 0, a row starts from what its forerunner left.
        """
        if dtype is not None:
            values, inputs = nests.apply(
                lambda x: tf.cast(x, dtype) if x.dtype.is_floating else x, (values, tuple(inputs))
            )
        draw = draw if training else None
        own, past = inputs[: len(self._own_inputs)], inputs[len(self._own_inputs) :]
        is_converted = dtype is not None
        scope = Scope(np.dtype(dtype or self.dtype), values, training, draw, is_converted, past)
        outputs = self._run(scope, own)
        if shared is not None and scope.shared is not None:
            shared.append(scope.shared)
        if losses is not None and scope.losses:
            losses.append(tf.add_n(scope.losses))
        return outputs, scope.new_state if training else {}

    @functools.cached_property
    def function(self) -> Callable[..., tf.Tensor]:
        """The `tf.function` `(values, inputs) -> outputs` for inference; both are dicts by name."""
        declared = self.parameters | self.state
        values = {name: tf.TensorSpec(d.shape, d.dtype) for name, d in declared.items()}

        def forward(values: dict[str, tf.Tensor], inputs: dict[str, tf.Tensor]) -> tf.Tensor:
            return self.apply(values, [inputs[name] for name in self.inputs])[0]

        return tf.function(forward, input_signature=[values, self.inputs], autograph=False)

    def list_arguments(self) -> list[str]:
        """Returns the names of the inputs, then of the trainable parameters in their flat order."""
        return [*self.inputs, *self.parameters]

    def infer_shape(self, **input_shapes: Sequence[int]) -> dict[str, Shape]:
        """Returns the shape of each input, parameter, state and output, by name.

        The batch size is None, unless an input's shape fixes it, as `obs=(32, 3)` does.
        """
        rows = None
        for name, shape in input_shapes.items():
            if name not in self.inputs:
                raise checks.unknown("input", name, self.inputs)
            self.check_batch_shape(name, tuple(shape))
            rows = shape[0]
        shapes: dict[str, Shape] = {k: (rows, *spec.shape[1:]) for k, spec in self.inputs.items()}
        shapes |= {name: d.shape for name, d in (self.parameters | self.state).items()}
        for path, spec in nests.leaves(self._outputs, ("output",)):
            shapes[nests.label(path)] = tuple(rows if n is None else n for n in spec.shape)
        return shapes

    def check_batch_shape(self, name: str, shape: Shape) -> None:
        """Refuses a batch for input `name` that has the wrong shape."""
        example = tuple(self.inputs[name].shape[1:])
        if not shape or shape[1:] != example:
            wanted = ", ".join(["batch", *map(str, example)])
            raise InvalidInputError(f"{name} must have shape ({wanted}), got {shape}.")

    def summary(self) -> str:
        """Returns a table of the inputs, parameters, state and outputs, as text."""
        kinds = dict.fromkeys(self.inputs, "input") | dict.fromkeys(self.parameters, "parameter")
        kinds |= dict.fromkeys(self.state, "state")
        shapes = self.infer_shape()
        width = max(map(len, shapes))
        rows = [f"{k:{width}}  {kinds.get(k, 'output'):9}  {shape}" for k, shape in shapes.items()]
        total = sum(declared.size for declared in self.parameters.values())
        return "\n".join([*rows, f"{total:,} trainable values, {self.dtype}"])

    def _run(self, scope: Scope, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        if self._by_keyword:
            outputs = self._network(scope, **dict(zip(self._own_inputs, inputs, strict=True)))
        else:
            outputs = self._network(scope, *inputs)
        outputs = tuple(outputs) if isinstance(outputs, list) else outputs
        memories = [*scope.memories.values()]
        return (outputs, tf.concat(memories, axis=1)) if memories else outputs

    def _survey(self, training: bool) -> tuple[Scope, tf.TensorSpec]:
        """Traces the network; gives its declarations and the specs of its outputs."""
        found = []

        def trace(*inputs: tf.Tensor) -> None:
            def draw(kind: str, shape: Shape) -> tf.Tensor:
                return tf.zeros([tf.shape(inputs[0])[0] if n is None else n for n in shape])

            scope = Scope(self.dtype, None, training, draw if training else None)
            found.append((scope, nests.apply(_output_spec, self._run(scope, inputs))))

        specs = list(self._own_inputs.values())
        try:
            traced = concrete_function(trace, specs)
        except SymrlError:
            raise
        except (TypeError, ValueError) as error:
            shapes = {name: tuple(spec.shape) for name, spec in self.inputs.items()}
            raise InvalidInputError(f"The network fails on inputs {shapes}: {error}") from error
        if len(found) > 1 and traced.variables:  # only new variables make it trace twice
            raise InvalidInputError(
                "The network creates tf.Variables, which symrl could not train or save. Declare "
                "parameters with params.get, or pass a Keras model itself as the network."
            )
        read = {*map(id, traced.captured_inputs)}
        trainable = {id(x.handle) for x in traced.variables if x.trainable} & read
        if trainable and trainable - frozen_in(lambda: concrete_function(trace, specs)):
            raise InvalidInputError(
                "The network reads trainable tf.Variables from outside, which symrl could neither "
                "train nor save. To have a Keras model trained, pass the model itself as the "
                "network. To keep it fixed, set model.trainable = False, or make the variables "
                "with trainable=False."
            )
        return found[0]


def _input_spec(name: str, spec: tf.TensorSpec, dtype: np.dtype) -> tf.TensorSpec:
    if isinstance(spec, tf.TensorSpec):
        spec, dtype = spec.shape.as_list(), spec.dtype
    sizes = list(spec) if isinstance(spec, Sequence | tf.TensorShape) else [spec]
    sizes = sizes[1:] if sizes[:1] == [None] else sizes
    return tf.TensorSpec([None, *(checks.integer(f"Each size of {name}", n) for n in sizes)], dtype)


def _output_spec(output: tf.Tensor) -> tf.TensorSpec:
    if not tf.is_tensor(output):
        raise InvalidInputError(f"The network must return tensors, got {output!r:.80}.")
    return tf.TensorSpec(output.shape, output.dtype)
