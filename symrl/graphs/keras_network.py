"""Keras 3 models as networks, with the meaning that they have in Keras."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.graphs.initializers import constant
from symrl.graphs.layers import flatten
from symrl.graphs.scope import Scope
from symrl.utils import checks, nests

Network = Callable[..., tf.Tensor]
_SPELLINGS = {"obs": r"(.*_)?(obs|state).*|s", "action": r"(.*_)?act.*|a"}


def as_network(network: object, dtype: np.dtype, names: Sequence[str]) -> tuple[Network, np.dtype]:
    """A function of the inputs `names`, and its dtype; a Keras model keeps its own."""
    if isinstance(network, keras.Layer):
        if keras.backend.backend() != "tensorflow":
            raise InvalidInputError(
                f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow."
            )
        dtypes = [variable.dtype for variable in network.trainable_variables]
        return KerasNetwork(network, names), checks.float_type(
            dtypes[0] if dtypes else network.dtype
        )
    if not callable(network):
        raise InvalidInputError(
            f"network must be a function (params, inputs...) or a Keras model, got {network!r:.80}."
        )
    return network, dtype


def declared_inputs(model: object) -> dict[str, keras.KerasTensor]:
    """A functional model's inputs in their own order, by key or else by name."""
    is_functional = isinstance(model, keras.Model) and not isinstance(model, keras.Sequential)
    inputs = getattr(model, "input", ()) if is_functional else ()
    found = {}
    for path, x in keras.tree.flatten_with_path(inputs):
        keys = tuple(key for key in path if isinstance(key, str))
        is_wrapped = len(keys) > 1 and re.fullmatch("obs|observations?|states?", keys[0])
        found[nests.label(keys[bool(is_wrapped) :]) or x.name] = x
    return found


def in_order(outputs: object, model: object) -> object:
    """A Gaussian's two outputs with the deviations last, if their keys or layers' names tell."""
    names = [*outputs] if isinstance(outputs, Mapping) else getattr(model, "output_names", None)
    pieces = [*outputs.values()] if isinstance(outputs, Mapping) else outputs
    if isinstance(pieces, list | tuple) and names and len(names) == len(pieces) == 2:
        is_spread = [bool(re.search("std|sigma|scale", name.lower())) for name in names]
        if is_spread[0] != is_spread[1]:
            return pieces[::-1] if is_spread[0] else pieces
    return outputs


def _words(name: str) -> str:
    """inputAction and input-action as input_action."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()


class KerasNetwork:
    """Runs a model on symrl's parameters, which start as copies of the model's own weights."""

    def __init__(self, model: keras.Layer, names: Sequence[str]) -> None:
        self._model, self._names = model, names
        self._variables: dict[str, keras.Variable] = {}
        self._starts: dict[str, np.ndarray] = {}
        self.trainable: set[str] = set()
        self.unfrozen_names: dict[str, str] = {}
        """What each variable would be called if no layer were frozen."""
        self.trainable_unfrozen: set[str] = set()

    def __call__(self, params: Scope, *inputs: tf.Tensor) -> tf.Tensor:
        x = self._arranged(inputs)
        if not self._variables:
            with tf.init_scope():
                self._survey(x)
        values = {
            name: params.get(name, v.shape, constant(self._starts[name]), constraint=v.constraint)
            if name in self.trainable
            else params.state(name, v.shape, constant(self._starts[name]), v.dtype)
            for name, v in self._variables.items()
        }
        mapping = [(self._variables[name], value) for name, value in values.items()]
        with _Updates(mapping, collect_losses=params.training) as scope, self._adjusted(params):
            outputs = self._model(x, training=params.training)
            if params.training:
                for loss in self._model.losses:
                    params.add_loss(loss)
        for name, variable in self._variables.items():
            if id(variable) in scope.changed:  # dropout's seed too: unfed, its mask repeats
                params.set_state(name, scope.get_current_value(variable))
        return outputs

    def _arranged(self, inputs: Sequence[tf.Tensor]) -> object:
        """The inputs as the model takes them: by name, or else by shape, or else in order."""
        model, slots = self._model, declared_inputs(self._model)
        if len(inputs) > 1 and (len(slots) == 1 or isinstance(model, keras.Sequential)):
            inputs = [tf.concat([flatten(x) for x in inputs], axis=1)]
        if len(slots) != len(inputs):
            return inputs[0] if len(inputs) == 1 else list(inputs)
        waiting, placed = dict(zip(self._names, inputs, strict=False)), {}
        for name in [*waiting]:
            pattern = re.compile(_SPELLINGS.get(name, re.escape(_words(name))))
            fitting = (
                [name] if name in slots else [k for k in slots if pattern.fullmatch(_words(k))]
            )
            if len(fitting) == 1 and fitting[0] not in placed:
                placed[fitting[0]] = waiting.pop(name)
        free, rest = [key for key in slots if key not in placed], [*waiting.values()]
        wanted, got = ([tuple(x.shape[1:]) for x in xs] for xs in ([slots[k] for k in free], rest))
        placed |= zip(free, rest[::-1] if wanted != got == wanted[::-1] else rest, strict=True)
        by_tensor = {id(slots[key]): x for key, x in placed.items()}
        return keras.tree.map_structure(lambda slot: by_tensor[id(slot)], model.input)

    def _survey(self, x: object) -> None:
        model = self._model
        if not model.built:
            model(tf.nest.map_structure(lambda t: tf.zeros([1, *t.shape[1:]], t.dtype), x))
        self._variables = _named(model.variables, model.trainable_variables)
        self._starts = {name: variable.numpy() for name, variable in self._variables.items()}
        self.trainable = {*[*self._variables][: len(model.trainable_variables)]}
        # Freezing changes a variable's flag, but not the list in which its layer keeps it.
        born = [v for layer in _layers(model) for v in layer._trainable_variables]  # noqa: SLF001
        unfrozen = {id(v): name for name, v in _named(model.variables, born).items()}
        self.unfrozen_names = {name: unfrozen[id(v)] for name, v in self._variables.items()}
        self.trainable_unfrozen = {unfrozen[id(variable)] for variable in born}

    @contextlib.contextmanager
    def _adjusted(self, params: Scope) -> Iterator[None]:
        """Half precision would need loss scaling, and LiteRT's loops a fixed batch size.

        A Normalization computes from copies of its variables, which have to be renewed.
        """
        with contextlib.ExitStack() as undo:
            for layer in _layers(self._model):
                changes: dict[str, object] = {}
                if layer.dtype_policy.name.startswith("mixed_"):
                    changes["dtype_policy"] = layer.variable_dtype
                if params.is_converted and isinstance(layer, keras.layers.RNN):
                    changes["unroll"] = True
                if isinstance(layer, keras.layers.Normalization) and layer.variables:
                    for name, x in {
                        "mean": layer.adapt_mean,
                        "variance": layer.adapt_variance,
                    }.items():
                        changes[name] = keras.ops.reshape(x, getattr(layer, name).shape)
                for name, value in changes.items():
                    undo.callback(setattr, layer, name, getattr(layer, name))
                    setattr(layer, name, value)
            yield


class _Updates(keras.StatelessScope):
    """Notes what a pass assigns to. SpectralNormalization does so to a trainable kernel."""

    def __init__(self, mapping: object, collect_losses: bool) -> None:
        super().__init__(mapping, collect_losses)
        self.changed: set[int] = set()

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if variable.trainable:  # an assignment has no gradient of its own
            before = self.get_current_value(variable)
            value = before + tf.stop_gradient(value - before)
        self.changed.add(id(variable))
        super().add_update((variable, value))


def _layers(model: keras.Layer) -> list[keras.Layer]:
    return model._flatten_layers()  # noqa: SLF001  # `layers` omits those inside other layers


def _named(
    variables: Sequence[keras.Variable], trainable: Sequence[keras.Variable]
) -> dict[str, keras.Variable]:
    """Keras numbers its layers by what the process built before, so names go by position here.

    The trainable variables come first.
    """
    first = {*map(id, trainable)}
    layers: dict[str, int] = {}
    named: dict[str, keras.Variable] = {}
    for variable in sorted(variables, key=lambda variable: id(variable) not in first):
        layer = layers.setdefault(variable.path.rpartition("/")[0], len(layers) + 1)
        name = f"layer{layer}_{'weight' if variable.name == 'kernel' else variable.name}"
        named[f"{name}_{len(named)}" if name in named else name] = variable
    return named


def frozen_in(function: Callable[[], object]) -> set[int]:
    """The ids of the handles of the frozen Keras weights that `function` reads.

    Freezing a layer does not tell the `tf.Variable`s under its weights.
    """
    frozen = []

    class Watching(keras.StatelessScope):
        def get_current_value(self, variable: keras.Variable) -> object:
            if not variable.trainable:
                frozen.append(variable)
            return super().get_current_value(variable)

    with Watching():
        function()
    return {id(variable.value.handle) for variable in frozen}
