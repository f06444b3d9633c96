import keras
import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl import SGD, Adam, RMSProp, Updater
from symrl.executors import Executor
from symrl.graphs import Graph, mlp

GRAPH = Graph(lambda params, obs: mlp(params, obs, (2,), 1), {"obs": (3,)})


def zeroed():
    return Executor(GRAPH, init={"*": 0}).params


def full(params, value):
    return {name: np.full(params[name].shape, value) for name in params}


@pytest.mark.parametrize(
    ("ours", "name", "settings"),
    [
        (SGD, "SGD", {}),
        (SGD, "SGD", {"momentum": 0.9}),
        (SGD, "SGD", {"momentum": 0.9, "nesterov": True}),
        (RMSProp, "RMSprop", {}),
        (Adam, "Adam", {}),
        (Adam, "AdamW", {"weight_decay": 0.1}),
    ],
)
def test_optimisers_follow_keras_for_100_steps(ours, name, settings):
    params, rng = Executor(GRAPH).params, np.random.default_rng(0)
    updater, theirs = (
        Updater(ours(0.01, decay_biases=True, **settings)),
        getattr(keras.optimizers, name)(0.01, **settings),
    )
    variable = keras.Variable(params.get_flat())
    theirs.build([variable])
    step = tf.function(lambda grad: theirs.apply([grad], [variable]), autograph=False)
    for grad in rng.normal(size=(100, params.size)).astype(np.float32):
        updater.apply(params.named(grad), params)
        step(grad)
    np.testing.assert_allclose(params.get_flat(), variable.numpy(), atol=1e-5)


def test_each_parameter_gets_the_optimiser_of_its_first_matching_rule():
    params = zeroed()
    updater = Updater(
        Adam(0.5), rules={"out_bias": SGD(0.1), "out_*": SGD(1, momentum=0.5), "fc1_bias": None}
    )
    for _ in range(2):
        updater.apply(full(params, 2.0) | {"obs": np.ones((9, 3))}, params)
    moved = {name: -params[name].mean() for name in params}
    assert moved == pytest.approx(
        {"fc1_weight": 1, "fc1_bias": 0, "out_weight": 5, "out_bias": 0.4}, abs=1e-4
    )
    slots = {name: list(state) for name, state in updater.get_state()["slots"].items()}
    assert slots == {
        "fc1_weight": ["mean", "square"],
        "fc1_bias": [],
        "out_weight": ["velocity"],
        "out_bias": [],
    }


def test_elements_are_clipped_before_the_norm():
    params = zeroed()
    grads = full(params, 0.0) | {"fc1_bias": [100.0, -3.0]}
    Updater(SGD(1), clip_gradient=4, clip_norm=1).apply(grads, params)
    np.testing.assert_allclose(params["fc1_bias"], [-0.8, 0.6], rtol=1e-6)


def test_biases_take_no_decay_and_parameters_without_a_gradient_rest():
    params = Executor(GRAPH, init={"*": 1}).params
    updater = Updater(SGD(0.5, weight_decay=0.2, momentum=0.9))
    updater.apply(full(params, 0.0), params)
    assert (params["out_weight"].mean(), params["out_bias"].mean()) == pytest.approx((0.9, 1))
    updater.apply({"out_bias": [1.0]}, params)
    assert (params["out_weight"].mean(), params["out_bias"].mean()) == pytest.approx((0.9, 0.5))


def test_schedules():
    assert [symrl.LinearSchedule(1, 0, 4)(n) for n in (0, 1, 4, 9)] == [1, 0.75, 0, 0]
    assert [symrl.CosineSchedule(1, 0, 3)(n) for n in (0, 1, 3)] == pytest.approx([1, 0.75, 0])
    params = zeroed()
    updater = Updater(SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)))
    for _ in range(3):
        updater.apply(full(params, 1.0), params)
    assert params["out_bias"] == -1.75


def test_state_moves_to_a_new_updater():
    first, second, old, new = zeroed(), zeroed(), Updater(Adam(0.1)), Updater(Adam(0.1))
    old.apply(full(first, 1.0), first)
    second.set_flat(first.get_flat())
    new.set_state(old.get_state())
    old.apply(full(first, -3.0), first)
    new.apply(full(first, -3.0), second)
    np.testing.assert_array_equal(first.get_flat(), second.get_flat())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda p: Updater(SGD(), {"conv*": None}).apply(full(p, 1), p), "fc1_weight, fc1_bias"),
        (lambda p: Updater(SGD()).apply(full(p, np.nan), p), "finite"),
        (lambda p: Updater(SGD()).apply({"out_bias": [1, 2]}, p), "shape"),
        (lambda p: Updater(SGD()).apply({"out_bais": [1]}, p), "Did you mean"),
        (lambda p: Updater(SGD(1e30)).apply(full(p, 1e30), p), "diverged"),
        (lambda p: Updater(SGD(lambda n: -1)).apply(full(p, 1), p), "learning rate"),
        (lambda p: Updater("adam"), "SGD, RMSProp or Adam"),
        (lambda p: Updater(SGD(), clip_norm=0), "clip_norm"),
        (lambda p: Adam(-1), "learning_rate"),
        (lambda p: Adam(beta_1=1), "beta_1"),
        (lambda p: setattr(Adam(), "beta_1", 0.5), "only learning_rate"),
        (lambda p: setattr(Adam(), "lr", 0.5), "Unknown setting"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(action, message):
    params = zeroed()
    with pytest.raises(symrl.SymrlError, match=message):
        action(params)
    assert not params.get_flat().any()


def test_a_rate_that_was_a_function_is_asked_for_and_not_replaced(tmp_path):
    agent = symrl.PPO("CartPole-v1", hidden=(4,), rollout_steps=16, batch_size=16, n_envs=1)
    agent.policy.updater.optimizer.learning_rate = lambda updates: 0.0
    agent.save(tmp_path / "first")
    symrl.load(tmp_path / "first").save(tmp_path / "second")
    loaded = symrl.load(tmp_path / "second")
    assert loaded.predict(np.ones(4)) == agent.predict(np.ones(4))
    with pytest.raises(symrl.MissingCodeError, match="learning_rate = function"):
        loaded.train(32, progress=False)
    loaded.policy.updater.optimizer.learning_rate = lambda updates: 0.0
    weights = loaded.train(32, progress=False).policy.get_parameters_flat()
    np.testing.assert_array_equal(weights, agent.policy.get_parameters_flat())
