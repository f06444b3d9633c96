"""Executors, networks and critics export as policies do."""

import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl.executors import Executor
from symrl.graphs import Graph, dense, gru
from tests.envs import SPEC
from tests.runtimes import FORMATS, describe, run_export

X = np.float32(np.random.default_rng(0).uniform(-1, 1, (4, 3)))


@pytest.mark.parametrize("format", FORMATS)
def test_an_executor_exports_each_output(format, tmp_path):
    def network(params, a, b):
        y = dense(params, "fc", tf.concat([a, b], axis=1), 2)
        return {"Sum": y[:, 0] + y[:, 1], "root": tf.sqrt(y + 0.3), "best": tf.argmax(y, axis=1)}

    executor, inputs = Executor(Graph(network, {"float": (3,), "2 d": (3,)})), {"float": X}
    inputs["2 d"] = X[::-1]
    path = executor.export(tmp_path / "graph", format=format)
    outputs = run_export(path, format, inputs)
    for key, expected in executor.forward(inputs).items():
        np.testing.assert_allclose(outputs[f"output_{key.lower()}"], expected, atol=1e-5)


def test_a_recurrent_executor_exports_its_state(tmp_path):
    executor = Executor(Graph(lambda params, x: gru(params, "gru", x, 3), {"x": (3,)}))
    outputs = run_export(executor.export(tmp_path / "memory.h"), "c", {"x": X}, state=X)
    expected = executor.forward({"x": X, "state": X})
    np.testing.assert_allclose([outputs["output"], outputs["next_state"]], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["ContinuousMLPQ", "CategoricalQ", "QuantileQ", "ValueMLP"])
def test_a_critic_exports_its_value(kind, tmp_path):
    normalizer = symrl.ObservationNormalizer(SPEC)
    normalizer.update(3 * X + 1)
    critic = getattr(symrl, kind)(SPEC, hidden=(8,), normalizer=normalizer, dtype="float64")
    expected = critic.get_values(X) if kind == "ValueMLP" else critic.get_qvals(X, X[:, :2])
    outputs = run_export(critic.export(tmp_path / "critic.h"), "c", X, action=X[:, :2])
    np.testing.assert_allclose(outputs["value"], expected, atol=1e-6)


def test_the_mathematics_of_robots_runs_natively_and_in_c(tmp_path):
    def network(params, a, b):
        angles = tf.atan2(a, b), tf.acos(tf.tanh(a)), tf.asin(tf.tanh(b)), tf.tan(tf.tanh(a))
        moved = tf.linalg.cross(a, b), tf.roll(a, 1, 1), tf.math.cumprod(a, 1)
        return tf.concat([*angles, *moved, tf.math.top_k(a, 2)[0], tf.math.lgamma(a * a + 1)], 1)

    part = symrl.Network((3,), inputs={"b": (3,)}, network=network)
    path, expected = part.export(tmp_path / "robot.h"), network(None, X, X[::-1])
    assert [*describe(path)["inputs"]] == ["observation", "b"]
    np.testing.assert_allclose(run_export(path, "c", X, b=X[::-1])["output"], expected, atol=1e-5)
    step = symrl.compile(lambda ctx, x: part(x, x[::-1]), backend="native")
    np.testing.assert_allclose(step(X), expected, atol=1e-5)


def test_what_has_no_rows_or_reads_the_policy_is_refused(tmp_path):
    executor = Executor(Graph(lambda params, x: tf.reduce_sum(x), {"x": (3,)}))
    with pytest.raises(symrl.InvalidInputError, match="a row for each"):
        executor.export(tmp_path / "total.h")
    with pytest.raises(symrl.UsageError, match="policy's memory"):
        symrl.PPO("CartPole-v1", memory="gru").critic.export(tmp_path / "critic.h")


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_is_right_far_from_the_inputs_that_check_it(format, tmp_path):
    def network(params, x):
        whole = tf.cast(x, tf.int32)
        results = tf.nn.softplus(x), x % 6.25, x // 2.5, whole % 360, whole // -10
        hot = tf.one_hot(whole[:, 0], 3)
        return tf.concat([hot, *(tf.cast(y, tf.float32) for y in results)], axis=1)

    x = np.float32([[-1, -90, 450], [2, -95, 95], [-400, 0.5, 3000]])
    path = Executor(Graph(network, {"x": (3,)})).export(tmp_path / "graph", format=format)
    got = run_export(path, format, {"x": x})["output"]
    np.testing.assert_allclose(got, network(None, tf.constant(x)), atol=1e-5)


def fallible(params, x):
    """It fails for an index below -2, a divisor of -3 and a last input from 3 on."""
    whole = tf.cast(x, tf.int32)
    tf.debugging.assert_less(x[:, 2], 3.0)
    gain = tf.gather([10.0, 20, 30, 40], whole[:, 0] + 2)
    return {"choice": tf.argmax(tf.stack([x[:, 0], gain], 1), 1), "part": 12 // (whole[:, 1] + 3)}


@pytest.mark.parametrize("format", FORMATS)
def test_what_tensorflow_refuses_gives_no_valid_output(format, tmp_path):
    path = Executor(Graph(fallible, {"x": (3,)})).export(tmp_path / "graph", format=format)
    rows = np.float32([[1, 1, 2], [1, 1, 7], [-3, 1, 2], [1, -3, 2]])
    got = run_export(path, format, {"x": rows[:1]})
    assert (got["output_choice"], got["output_part"]) == (1, 3)
    # The other runtimes raise by themselves for the rest.
    for failing in {"c": [rows[1:]], "onnx": [rows[1:2], rows[2:3]]}.get(format, [rows[1:2]]):
        got = run_export(path, format, {"x": failing})
        for name, port in describe(path)["outputs"].items():
            assert (got[name] == port["invalid"]).all()


def test_a_network_that_fails_on_the_inputs_of_the_check_is_refused(tmp_path):
    executor = Executor(Graph(lambda params, x: fallible(params, x + 5), {"x": (3,)}))
    with pytest.raises(symrl.InvalidInputError, match=r"fails on those.*Clip"):
        executor.export(tmp_path / "graph.h")
