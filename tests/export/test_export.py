import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import symrl
from symrl import DeterministicMLPPolicy, EnvSpec
from symrl.graphs.initializers import normal
from tests.envs import SPEC, AnySpaces, small
from tests.runtimes import FORMATS, describe, run_export

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("format", FORMATS)
def test_a_float64_policy_exports_its_action_and_pdist_in_float32(format, tmp_path):
    policy, ram = symrl.AtariRAMPolicy(4, dropout=0.2), RNG.integers(256, size=(100, 128))
    path = policy.export(
        tmp_path / "ma politique é", format=format.upper(), outputs=["pdist", "action"]
    )
    outputs = run_export(path, format, ram)
    np.testing.assert_array_equal(outputs["action"], policy.get_actions(ram))
    np.testing.assert_allclose(outputs["pdist"], policy.get_probs(ram), atol=1e-5)
    assert describe(path)["inputs"]["observation"]["dtype"] == "uint8"
    assert describe(path)["outputs"]["pdist"] == {
        "shape": [1 if format == "c" else None, 4],
        "dtype": "float32",
    }


@pytest.mark.parametrize(
    ("name", "format"), [("m", "savedmodel"), ("m.ONNX", "onnx"), ("m.tflite", "litert")]
)
def test_a_keras_convolution_exports_over_an_earlier_export(name, format, tmp_path):
    layers = [
        keras.layers.Conv2D(2, 3, activation="silu"),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(2),
    ]
    policy = DeterministicMLPPolicy(
        EnvSpec(spaces.Box(0, 1, (4, 4, 1)), SPEC.action_space), network=keras.Sequential(layers)
    )
    images = RNG.random((100, 4, 4, 1))
    DeterministicMLPPolicy(SPEC, hidden=()).export(tmp_path / name)
    exported = run_export(policy.export(tmp_path / name), format, images)
    np.testing.assert_allclose(exported["action"], policy.get_actions(images), atol=1e-5)


def test_statistics_travel_to_a_process_without_symrl_and_evaluation_leaves_them_alone(tmp_path):
    space = spaces.Box(999, 1001, (3,), np.float64)
    policy = DeterministicMLPPolicy(EnvSpec(space, SPEC.action_space), hidden=(8,))
    agent = symrl.DDPG(
        lambda: AnySpaces(space, SPEC.action_space), policy=policy, normalize_observations=True
    )
    agent.policy.params["out_weight"] = normal(0.5)(RNG, (8, 2))
    state = agent.train(200, progress=False).policy.normalizer.get_state()
    agent.evaluate(2)
    np.testing.assert_equal(policy.normalizer.get_state(), state)
    assert state["mean"] == pytest.approx([1000] * 3, abs=0.15) and state[
        "variance"
    ] == pytest.approx([1 / 3] * 3, abs=0.08)
    obs = RNG.uniform(999, 1001, (100, 3))
    np.save(tmp_path / "obs.npy", obs)
    agent.export(tmp_path / "model")
    small("PGPE", "Pendulum-v1").export(tmp_path / "pendulum")
    code = """
import runpy, sys
sys.modules["symrl"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load("model")
obs = tf.constant(np.load("obs.npy"), tf.float32)
np.save("action.npy", model.signatures["serving_default"](observation=obs)["action"])
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
    example = Path(__file__).parents[2] / "examples" / "savedmodel_inference.py"
    output = subprocess.check_output(
        [sys.executable, "-c", code, example, "pendulum", "--episodes", "1"],
        cwd=tmp_path,
        text=True,
    )
    assert "episode 1: return -" in output and agent.predict(obs).std() > 0.05
    np.testing.assert_allclose(np.load(tmp_path / "action.npy"), agent.predict(obs), atol=1e-5)
    assert b"Xla" not in (tmp_path / "model/saved_model.pb").read_bytes()


def test_what_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "notes.onnx").write_text("mine")
    policy = DeterministicMLPPolicy(SPEC, hidden=())
    for path, format in [
        (tmp_path, "savedmodel"),
        (tmp_path, "onnx"),
        (tmp_path / "notes.onnx", None),
    ]:
        with pytest.raises(symrl.StorageError):
            policy.export(path, format=format)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("notes.onnx", "mine")]


@pytest.mark.parametrize(
    ("network", "format", "message"),
    [
        (
            lambda p, x: tf.ensure_shape(tf.numpy_function(np.sin, [x[:, :2]], x.dtype), [None, 2]),
            "savedmodel",
            "Python",
        ),
        (lambda p, x: x[:, :2] + tf.random.normal([2]), "savedmodel", "differs from the policy"),
        (lambda p, x: tf.math.lgamma(tf.math.bessel_i0e(x[:, :2])), "litert", "cannot be exported"),
        (lambda p, x: tf.math.bessel_i0e(x[:, :2]), "c", "BesselI0e"),
        (lambda p, x: x[:, :2] + tf.random.normal([2]), "c", "RandomStandardNormal"),
        (lambda p, x: x[:, :2], "pickle", "savedmodel, onnx, litert"),
    ],
)
def test_what_cannot_be_exported_truly_writes_nothing(network, format, message, tmp_path):
    with pytest.raises(symrl.InvalidInputError, match=message):
        DeterministicMLPPolicy(SPEC, network=network).export(tmp_path / "model", format=format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_the_batch_can_be_fixed_and_pdist_left_out(format, tmp_path):
    policy, obs = symrl.GaussianMLPPolicy(SPEC, hidden=(4,)), RNG.normal(size=(3, 3))
    path = policy.export(tmp_path / "model", format=format, batch=3, outputs="action")
    ((name, action),) = run_export(path, format, obs).items()
    np.testing.assert_allclose(action, policy.get_actions(obs), atol=1e-5)
    assert name == "action" and describe(path)["inputs"]["observation"]["shape"] == [3, 3]
    if format != "c":  # where the rows are no argument
        with pytest.raises(Exception, match=r"(?i)shape|dimension|dims"):
            run_export(path, format, obs[:2])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("p.c", {}, r"\.c names no format"),
        ("p.hpp", {}, r"Use \.onnx, \.tflite or \.h"),
        ("p.h", {"batch": 0}, "batch"),
        ("p.h", {"batch": 10**9}, "4,?096"),
        ("p.h", {"outputs": []}, "needs .action"),
        ("p.h", {"outputs": ["actions"]}, "actions"),
        ("p.h", {"outputs": ["action"]}, "has a memory"),
    ],
)
def test_bad_options_write_nothing(name, options, message, tmp_path):
    policy = symrl.GaussianMLPPolicy(SPEC, hidden=(), memory="gru", memory_size=2)
    with pytest.raises(symrl.InvalidInputError, match=message):
        policy.export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(symrl.MissingExtraError, match=r"symrl\[onnx\]"):
        DeterministicMLPPolicy(SPEC, hidden=()).export(tmp_path / "model.onnx")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("space", "void"),
    [
        (spaces.Discrete(3, start=-1), -2),
        (spaces.MultiDiscrete([2, 3], np.uint8), 255),
        (spaces.MultiBinary(2), -1),
        (spaces.Box(-1, 1, (2,)), np.nan),
    ],
)
def test_a_row_that_is_not_finite_gets_no_valid_action(space, void, format, tmp_path):
    is_box = isinstance(space, spaces.Box)
    kind = symrl.GaussianMLPPolicy if is_box else symrl.CategoricalMLPPolicy
    seen = spaces.Dict({"a": spaces.Discrete(2), "b": spaces.Box(-9, 9, (2, 2))})
    policy = kind(EnvSpec(seen, space), hidden=(4,), activation="relu")
    obs, mask = {"a": np.zeros(5, int), "b": np.float32(RNG.normal(size=(5, 2, 2)))}, None
    if isinstance(space, spaces.Discrete):
        policy.use_masks()
        mask = np.tile([0, 1, 1], (5, 1))
    expected = policy.predict(obs, mask=mask)
    obs["b"][1:4, 1, 0] = np.nan, np.inf, -np.inf
    path = policy.export(tmp_path / "policy", format=format, outputs=["action", "pdist"])
    outputs = run_export(path, format, obs, mask)
    np.testing.assert_allclose(outputs["action"][::4], expected[::4], atol=1e-5)
    np.testing.assert_array_equal(outputs["action"][1:4], void)
    assert np.isnan(outputs["pdist"][1:4]).all() and outputs["action"][1] not in space
    assert describe(path)["outputs"]["action"].get("invalid") == (None if is_box else void)


def test_an_export_is_of_one_moment_though_the_weights_move_meanwhile(tmp_path):
    class Moving(DeterministicMLPPolicy):
        def typical_observations(self, rows=16):
            self.set_parameters_flat(self.get_parameters_flat() + 1)
            return super().typical_observations(rows)

    policy, obs = Moving(SPEC, hidden=(4,)), RNG.normal(size=(3, 3))
    expected = policy.get_actions(obs)
    exported = run_export(policy.export(tmp_path / "policy.h"), "c", obs)
    np.testing.assert_allclose(exported["action"], expected, atol=1e-5)
