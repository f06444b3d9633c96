"""Keras 3 models as networks."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from symrl.basics import checks
from symrl.errors import InvalidInputError
from symrl.graphs.initializers import constant
from symrl.graphs.layers import flatten
from symrl.graphs.scope import Scope

Network = Callable[..., Any]


def as_network(network: Any, dtype: np.dtype) -> tuple[Network, np.dtype]:
    """A network function and the dtype that it computes in; a Keras model keeps its own."""
    if isinstance(network, keras.Layer):
        if keras.backend.backend() != "tensorflow":
            raise InvalidInputError(
                f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow."
            )
        dtypes = [variable.dtype for variable in network.trainable_variables]
        return KerasNetwork(network), checks.float_type(dtypes[0] if dtypes else network.dtype)
    if not callable(network):
        raise InvalidInputError(
            f"network must be a function (params, inputs...) or a Keras model, got {network!r:.80}."
        )
    return network, dtype


class KerasNetwork:
    """Runs a model on symrl's parameters, which start as copies of the model's own weights."""

    def __init__(self, model: keras.Layer) -> None:
        self._model = model
        self._variables: list[tuple[str, Any, Any]] | None = None

    def __call__(self, params: Scope, *inputs: tf.Tensor) -> Any:
        model = self._model
        # A critic's model may take the observation and the action as one vector.
        if len(inputs) > 1 and _takes_one_input(model):
            inputs = (tf.concat([flatten(x) for x in inputs], axis=1),)
        x = inputs[0] if len(inputs) == 1 else list(inputs)
        if self._variables is None:
            with tf.init_scope():
                if not model.built:
                    model(tf.nest.map_structure(lambda t: tf.zeros([1, *t.shape[1:]], t.dtype), x))
                self._variables = _named_variables(model)

        trainable = len(model.trainable_variables)
        weights = [params.get(k, v.shape, init) for k, v, init in self._variables[:trainable]]
        fixed = self._variables[trainable:]
        state = [params.state(k, v.shape, init, v.dtype) for k, v, init in fixed]
        outputs, state = model.stateless_call(weights, state, x, training=params.training)
        for (name, _, _), value in zip(fixed, state, strict=True):
            params.set_state(name, value)  # dropout's seed lives here: unfed, its mask repeats
        return outputs


def _takes_one_input(model: keras.Layer) -> bool:
    return isinstance(model, keras.Sequential) or len(getattr(model, "inputs", ())) == 1


def _named_variables(model: keras.Layer) -> list[tuple[str, Any, Any]]:
    """(name, variable, initialiser), trainable first.

    Keras numbers its layers by what the process built before, so names go by position here.
    """
    variables: Sequence[Any] = [*model.trainable_variables, *model.non_trainable_variables]
    layers: dict[str, int] = {}
    named: dict[str, tuple[str, Any, Any]] = {}
    for variable in variables:
        layer = layers.setdefault(variable.path.rpartition("/")[0], len(layers) + 1)
        name = f"layer{layer}_{'weight' if variable.name == 'kernel' else variable.name}"
        name = f"{name}_{len(named)}" if name in named else name
        named[name] = (name, variable, constant(variable.numpy()))
    return list(named.values())
