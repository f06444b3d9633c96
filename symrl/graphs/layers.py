"""Layers. Each declares its parameters, by name, on the `params` of its network."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from symrl.basics import checks
from symrl.errors import InvalidInputError
from symrl.graphs.initializers import Initializer, constant, fan_in_uniform
from symrl.graphs.scope import Scope


def _silu(x: tf.Tensor) -> tf.Tensor:
    """`tf.nn.silu` has a custom gradient, which takes several times as long to trace."""
    return x * tf.sigmoid(x)


ACTIVATIONS = {"relu": tf.nn.relu, "tanh": tf.tanh, "elu": tf.nn.elu, "silu": _silu}


def flatten(x: tf.Tensor) -> tf.Tensor:
    """`(B, ...)` to `(B, features)`."""
    return x if x.shape.rank == 2 else tf.reshape(x, [-1, x.shape[1:].num_elements()])


def dense(
    params: Scope, name: str, x: tf.Tensor, units: int, *, init: Initializer | None = None
) -> tf.Tensor:
    """`(B, ...)` to `(B, units)`, with `<name>_weight` of shape `(in, units)` and `<name>_bias`."""
    x = flatten(tf.cast(x, params.dtype))
    weight = params.get(f"{name}_weight", (x.shape[1], units), init or fan_in_uniform())
    bias = params.get(f"{name}_bias", (units,))
    return tf.nn.bias_add(tf.matmul(x, weight), bias)


def layer_norm(params: Scope, name: str, x: tf.Tensor, *, epsilon: float = 1e-5) -> tf.Tensor:
    """Standardises the last axis, then applies `<name>_gamma` and `<name>_beta`."""
    gamma = params.get(f"{name}_gamma", x.shape[-1:], constant(1))
    beta = params.get(f"{name}_beta", x.shape[-1:])
    centered = x - tf.reduce_mean(x, axis=-1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centered), axis=-1, keepdims=True)
    return centered * tf.math.rsqrt(variance + epsilon) * gamma + beta


_layer_norm = layer_norm  # for `mlp`, whose option has the same name


def dropout(params: Scope, x: tf.Tensor, rate: float) -> tf.Tensor:
    """In training, zeroes each element with probability `rate` and scales up the rest."""
    rate = checks.number("The dropout rate", rate, at_least=0, below=1)
    if rate == 0 or not params.training:
        return x
    return x * tf.cast(params.uniform(x.shape) >= rate, x.dtype) / (1 - rate)


def mlp(
    params: Scope,
    x: tf.Tensor,
    hidden: Sequence[int],
    outputs: int,
    *,
    activation: str | Callable[[tf.Tensor], tf.Tensor] = "relu",
    layer_norm: bool = False,
    init: Initializer | None = None,
    output_init: Initializer | None = None,
) -> tf.Tensor:
    """`(B, ...)` to `(B, outputs)` through layers `fc1`, `fc2`, ..., `out`.

    With `layer_norm`, layer norms `ln1`, `ln2`, ... come before the activations.
    """
    if isinstance(activation, str):
        activation = ACTIVATIONS[checks.choice("activation", activation, ACTIVATIONS)]
    if not callable(activation):
        raise InvalidInputError(f"activation must be a name or a function, got {activation!r}.")
    for depth, width in enumerate(checks.widths("hidden", hidden), start=1):
        x = dense(params, f"fc{depth}", x, width, init=init)
        x = activation(_layer_norm(params, f"ln{depth}", x) if layer_norm else x)
    return dense(params, "out", x, outputs, init=output_init or init)
