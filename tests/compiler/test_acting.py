import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

from symrl.executors import Executor
from symrl.graphs import Graph

X = np.random.default_rng(0).normal(size=(1, 6)).astype(np.float32)

OPERATIONS = [
    lambda x: tf.abs(x) ** 1.5 + tf.cos(x) - tf.sin(x) * tf.exp(-x) / tf.sqrt(tf.square(x) + 1),
    lambda x: (
        tf.nn.elu(x) + tf.nn.selu(x) + tf.nn.relu(x) + tf.nn.relu6(9 * x) + tf.nn.leaky_relu(x)
    ),
    lambda x: tf.nn.gelu(x) + tf.nn.silu(x) + tf.nn.softplus(x) + tf.nn.softsign(x) + tf.tanh(x),
    lambda x: (
        tf.math.erf(x)
        + tf.math.erfc(2 * x)
        + tf.math.log1p(x * x)
        + tf.math.log(x * x)
        + tf.sigmoid(200 * x)
    ),
    lambda x: (
        tf.where(x > 0, x, 1.0)
        + tf.cast(x >= 0.1, x.dtype)
        + tf.cast(x < 0, x.dtype)
        + tf.cast(x <= -0.2, x.dtype)
    ),
    lambda x: (
        tf.raw_ops.Add(x=x, y=tf.math.rsqrt(tf.math.squared_difference(x, 5.0)))
        + tf.cast(tf.equal(x, x), x.dtype)
    ),
    lambda x: tf.clip_by_value(x, -0.2, 0.3) + tf.nn.softmax(x) + tf.nn.log_softmax(x),
    lambda x: tf.stack(
        [f(x, axis=1) for f in (tf.reduce_max, tf.reduce_min, tf.reduce_mean, tf.reduce_sum)], 1
    ),
    lambda x: tf.one_hot(tf.argmax(x, axis=1), 6) + tf.zeros_like(x) + tf.fill(tf.shape(x), 2.0),
    lambda x: tf.concat(
        [
            *tf.split(x, 2, axis=-1)[::-1],
            tf.split(x, [1, 5], axis=1)[1],
            x[:, ::-2],
            x[..., None, 2],
        ],
        1,
    ),
    lambda x: tf.unstack(tf.transpose(tf.reshape(x, [tf.shape(x)[0], 2, 3]), [0, 2, 1]), axis=1)[2],
    lambda x: tf.pad(tf.pad(x, [[0, 0], [1, 0]]), [[0, 0], [0, 2]], constant_values=3.0),
    lambda x: tf.squeeze(tf.expand_dims(tf.stop_gradient(tf.ensure_shape(x, [None, 6])), 1), 1),
    lambda x: tf.nn.bias_add(
        tf.matmul(x, np.float32(np.arange(12).reshape(2, 6)), transpose_b=True), [1.0, 2.0]
    ),
    lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)) + tf.raw_ops.ZerosLike(x=x),
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_lowered_operations_agree_with_tensorflow(operation):
    single = Executor(Graph(lambda params, x: operation(x), {"x": (6,)})).single()
    result = single.forward({"x": X[0]})
    assert single.backend != "tensorflow" and result.dtype == np.float32
    np.testing.assert_allclose(result, operation(tf.constant(X))[0], atol=1e-5)


def test_an_unknown_operation_runs_through_tensorflow_and_says_why():
    executor = Executor(Graph(lambda params, x: tf.sinh(x) + params.get("b", (1,)), {"x": (6,)}))
    single = executor.single()
    assert single.backend == "tensorflow" and "Sinh" in single.backend_reason
    for shift in (0, 2):
        executor.params["b"] = [shift]
        np.testing.assert_allclose(single.forward({"x": X[0]}), np.sinh(X[0]) + shift, atol=1e-6)


def test_a_keras_mlp_is_lowered_and_pickles():
    layers = keras.layers
    hidden = [
        layers.Flatten(),
        layers.Dense(4, "gelu"),
        layers.LayerNormalization(),
        layers.BatchNormalization(),
    ]
    model = keras.Sequential(
        [keras.Input((2, 3)), *hidden, layers.Dropout(0.5), layers.Dense(2, "tanh")]
    )
    single = Executor(Graph(model, {"x": (2, 3)})).single()
    assert single.backend != "tensorflow"
    program = pickle.loads(pickle.dumps(single._function.backend))
    (result,) = program.bind(*single._function.values())(X.reshape(1, 2, 3))
    np.testing.assert_allclose(result, model(X.reshape(1, 2, 3)), atol=1e-5)
