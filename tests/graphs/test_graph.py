import keras
import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl.executors import Executor
from symrl.graphs import Graph, dense, dropout, initializers, inject_gradient, mlp


def two_layers(params, obs):
    return dense(params, "out", tf.nn.relu(dense(params, "fc1", obs, 4)), 2)


def test_names_shapes_and_summary():
    graph = Graph(two_layers, inputs={"obs": (3,)})
    assert graph.list_arguments() == ["obs", "fc1_weight", "fc1_bias", "out_weight", "out_bias"]
    assert graph.infer_shape()["fc1_weight"] == (3, 4)
    assert graph.infer_shape(obs=(7, 3))["output"] == (7, 2)
    assert "26 trainable values" in graph.summary()


@pytest.mark.parametrize("spec", [3, [3], (None, 3), tf.TensorSpec([3]), tf.TensorSpec([None, 3])])
def test_ways_to_give_an_input(spec):
    assert Graph(two_layers, {"obs": spec}).infer_shape()["obs"] == (None, 3)


def test_function_is_a_tf_function_of_the_values():
    executor = Executor(Graph(two_layers, {"obs": (3,)}))
    inputs = {"obs": np.ones((2, 3), np.float32)}
    direct = executor.graph.function(dict(executor.params), inputs)
    np.testing.assert_allclose(direct, executor.forward(inputs), atol=1e-6)


def test_inputs_are_matched_by_name():
    graph = Graph(lambda params, a, b: a - b, {"b": (1,), "a": (1,)})
    assert Executor(graph).forward({"a": [[5]], "b": [[2]]}).item() == 3


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda p, x: dense(p, "a", dense(p, "a", x, 4), 2), "declared twice"),
        (lambda p, x: dense(p, "a", x, 0), "whole number"),
        (lambda p, x: mlp(p, x, (10**6, 10**6), 1), "GiB"),
        (lambda p, x: mlp(p, x, (4,), 1, activation="rlu"), "Did you mean 'relu'"),
        (lambda p, x: dropout(p, x, 1.0), "dropout rate"),
        (lambda p, x: x + p.normal(x.shape), "outside training"),
        (lambda p, x: x + p.normal(tf.shape(x)) if p.training else x, "static shape"),
        (lambda p, x: tf.matmul(x, tf.ones((2, 2))), "network fails"),
        (lambda p, x, layer=keras.layers.Dense(2): layer(x), "creates tf.Variables"),  # noqa: B008
        (lambda p, x: None, "must return tensors"),
        ("mlp", "must be a function"),
    ],
)
def test_bad_networks_are_refused(network, message):
    with pytest.raises(symrl.InvalidInputError, match=message):
        Graph(network, {"obs": (3,)})


def test_initializers():
    rng = np.random.default_rng(0)
    tall, wide = (initializers.orthogonal(2)(rng, shape) for shape in [(9, 4), (4, 9)])
    np.testing.assert_allclose(tall.T @ tall, 4 * np.eye(4), atol=1e-12)
    np.testing.assert_allclose(wide @ wide.T, 4 * np.eye(4), atol=1e-12)
    assert initializers.normal(0.1)(rng, (100, 100)).std() == pytest.approx(0.1, rel=0.03)
    assert initializers.fan_in_uniform()(rng, (100, 50)).max() == pytest.approx(0.1, rel=0.01)
    assert initializers.glorot_uniform()(rng, (100, 50)).max() == pytest.approx(0.2, rel=0.01)


def test_the_hook_passes_values_on_and_a_tiny_gradient_back():
    x, source = tf.constant([100.0, -3.0]), tf.constant([1e-8, -1e-20])
    with tf.GradientTape() as tape:
        tape.watch([x, source])
        y = inject_gradient(x, source)
    into_x, into_source = tape.gradient(y, [x, source])
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(into_x, source)
    assert into_source is None
    with pytest.raises(symrl.InvalidInputError, match="shape"):
        inject_gradient(x, np.ones((2, 1)))


def keras_model():
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(32),
            layers.BatchNormalization(),
            layers.Dropout(0.5, seed=1),
            layers.Dense(2),
        ]
    )


def test_a_keras_model_keeps_its_weights_and_gets_names_by_position():
    model, inputs = keras_model(), {"obs": np.random.default_rng(0).normal(size=(5, 3))}
    executor = Executor(Graph(model, {"obs": (3,)}))
    np.testing.assert_allclose(executor.forward(inputs), model(inputs["obs"]), atol=1e-5)
    assert list(executor.params) == list(Graph(keras_model(), {"obs": (3,)}).parameters)
    assert list(executor.params)[:3] == ["layer1_weight", "layer1_bias", "layer2_gamma"]


def test_keras_state_is_fed_back_in_training_only():
    model, inputs = keras_model(), {"obs": np.random.default_rng(0).normal(3, 1, (5, 3))}
    executor = Executor(Graph(model, {"obs": (3,)}))
    executor.forward(inputs)
    assert not executor.params["layer2_moving_mean"].any()
    first, second = (executor.forward(inputs, training=True) for _ in range(2))
    assert not np.allclose(first, second)
    assert executor.params["layer2_moving_mean"].any()
    assert not model.layers[1].moving_mean.numpy().any()
