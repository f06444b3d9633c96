"""Layers. Each declares its parameters, by name, on the `params` of its network."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.graphs.initializers import Initializer, constant, fan_in_uniform, orthogonal
from symrl.graphs.scope import Scope
from symrl.utils import checks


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
    """Applies a fully connected layer, without an activation.

    Args:
        params: The network's `Scope`.
        name: The layer declares `<name>_weight`, `(in, units)`, and `<name>_bias`, `(units,)`.
        x: The input, `(B, ...)`, which is flattened.
        units: The width of the output.
        init: The initialiser of the weight; by default `fan_in_uniform()`.

    Returns:
        A tensor `(B, units)`.
    """
    x = flatten(tf.cast(x, params.dtype))
    weight = params.get(f"{name}_weight", (x.shape[1], units), init or fan_in_uniform())
    bias = params.get(f"{name}_bias", (units,))
    return tf.nn.bias_add(tf.matmul(x, weight), bias)


def layer_norm(params: Scope, name: str, x: tf.Tensor, *, epsilon: float = 1e-5) -> tf.Tensor:
    """Applies layer normalisation (Ba et al., 2016) to the last axis of `x`, and keeps its shape.

    It declares the scale `<name>_gamma` and the shift `<name>_beta`. `epsilon` is added to the
    variance.
    """
    gamma = params.get(f"{name}_gamma", x.shape[-1:], constant(1))
    beta = params.get(f"{name}_beta", x.shape[-1:])
    centered = x - tf.reduce_mean(x, axis=-1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centered), axis=-1, keepdims=True)
    return centered * tf.math.rsqrt(variance + epsilon) * gamma + beta


def batch_norm(
    params: Scope, name: str, x: tf.Tensor, *, momentum: float = 0.99, epsilon: float = 1e-3
) -> tf.Tensor:
    """Applies batch normalisation (Ioffe and Szegedy, 2015) to `x`, `(B, F)`, and keeps its shape.

    It declares the scale `<name>_gamma` and the shift `<name>_beta`. Training uses the batch's
    statistics, and moves the running ones that all other passes use; `momentum` is the share of
    those that stays. `epsilon` is added to the variance.
    """
    momentum = checks.number("momentum", momentum, at_least=0, at_most=1)
    scale, shift = _affine(params, name, x if params.training else x.shape[-1], momentum, epsilon)
    return x * scale + shift


def _affine(
    params: Scope, name: str, x: tf.Tensor | int, momentum: float = 0.99, epsilon: float = 1e-3
) -> tuple[tf.Tensor, tf.Tensor]:
    """A batch norm as a scale and a shift: of the batch `x`, or the running one of `x` features."""
    shape = [x] if isinstance(x, int) else x.shape[-1:]
    gamma, beta = params.get(f"{name}_gamma", shape, constant(1)), params.get(f"{name}_beta", shape)
    mean = params.state(f"{name}_mean", shape)
    variance = params.state(f"{name}_variance", shape, constant(1))
    if not isinstance(x, int):
        old_mean, old_variance, axes = mean, variance, list(range(x.shape.rank - 1))
        mean = tf.reduce_mean(x, axes)
        variance = tf.reduce_mean(tf.square(x - tf.stop_gradient(mean)), axes)
        params.set_state(f"{name}_mean", momentum * old_mean + (1 - momentum) * mean)
        params.set_state(f"{name}_variance", momentum * old_variance + (1 - momentum) * variance)
    scale = gamma * tf.math.rsqrt(variance + epsilon)
    return scale, beta - mean * scale


def _normed_dense(
    params: Scope, depth: int, x: tf.Tensor, units: int, init: Initializer | None
) -> tf.Tensor:
    """A product and its batch norm, which an export folds into one dense layer."""
    weight = params.get(f"fc{depth}_weight", (x.shape[1], units), init or orthogonal())
    if not params.is_converted or params.training:
        return batch_norm(params, f"bn{depth}", tf.matmul(x, weight))
    scale, shift = _affine(params, f"bn{depth}", units)
    return tf.nn.bias_add(tf.matmul(x, weight * scale), shift)


_layer_norm, _batch_norm = layer_norm, batch_norm  # for `mlp`, whose options have these names


def dropout(params: Scope, x: tf.Tensor, rate: float) -> tf.Tensor:
    """Applies dropout (Srivastava et al., 2014) to `x`, and keeps its shape.

    In training, it zeroes each element with probability `rate` and scales up the rest.
    """
    rate = checks.number("The dropout rate", rate, at_least=0, below=1)
    if rate == 0 or not params.training:
        return x
    return x * tf.cast(params.uniform(x.shape) >= rate, x.dtype) / (1 - rate)


def mlp(
    params: Scope,
    x: tf.Tensor,
    hidden: Sequence[int],
    outputs: int | None,
    *,
    activation: str | Callable[[tf.Tensor], tf.Tensor] = "relu",
    layer_norm: bool = False,
    batch_norm: bool = False,
    init: Initializer | None = None,
    output_init: Initializer | None = None,
) -> tf.Tensor:
    """Applies the dense layers `fc1`, `fc2`, ..., each with an activation, and then `out`.

    Args:
        params: The network's `Scope`.
        x: The input, `(B, ...)`.
        hidden: The widths of the hidden layers.
        outputs: The width of `out`. None leaves that layer out.
        activation: "relu", "tanh", "elu", "silu" or a function.
        layer_norm: Whether the layer norms `ln1`, `ln2`, ... come before the activations.
        batch_norm: Whether `bn1`, `bn2`, ... do so in place of the biases; `bn0` takes the input.
        init: The initialiser of the weights.
        output_init: That of the weight of `out`; by default `init`.

    Returns:
        A tensor `(B, outputs)`, or else the last hidden layer.
    """
    if isinstance(activation, str):
        activation = ACTIVATIONS[checks.choice("activation", activation, ACTIVATIONS)]
    if not callable(activation):
        raise InvalidInputError(f"activation must be a name or a function, got {activation!r}.")
    if batch_norm:
        x = _batch_norm(params, "bn0", flatten(tf.cast(x, params.dtype)))
    for depth, width in enumerate(checks.widths("hidden", hidden), start=1):
        if batch_norm:
            x = _normed_dense(params, depth, x, width, init)
        else:
            x = dense(params, f"fc{depth}", x, width, init=init)
        x = activation(_layer_norm(params, f"ln{depth}", x) if layer_norm else x)
    return x if outputs is None else dense(params, "out", x, outputs, init=output_init or init)
