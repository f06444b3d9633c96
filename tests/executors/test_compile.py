import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl import SGD, Adam, LearnedScalar, Updater
from tests.envs import SPEC

OBS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def noisy_descent():
    scalar = LearnedScalar(1.0).define_exe(Updater(Adam(symrl.LinearSchedule(0.1, 0.01, 4))))

    @symrl.compile(repeat=True, seed=3)
    def step(ctx, x):
        def descend():
            return symrl.minimize(lambda: (scalar.value - x + ctx.normal(())) ** 2, scalar)

        loss = ctx.every(2, descend)
        return {
            "loss": loss,
            "count": ctx.count,
            "u": ctx.uniform((2,)),
            "order": ctx.permutation(5),
        }

    return scalar, step


def test_blocks_single_steps_and_eager_mode_agree():
    xs = np.arange(5.0)
    (a, whole), (b, pieces), (c, slow) = (noisy_descent() for _ in range(3))
    expected = whole(xs)
    parts = [pieces(xs[:3]), pieces(xs[3:4]), pieces(xs[4:])]
    with symrl.eager():
        eagerly = slow(xs)
    for key, value in expected.items():
        np.testing.assert_allclose(np.concatenate([p[key] for p in parts]), value, rtol=1e-5)
        np.testing.assert_allclose(eagerly[key], value, rtol=1e-5)
    assert expected["count"].tolist() == [0, 1, 2, 3, 4]
    assert (expected["loss"] > 0).tolist() == [True, False, True, False, True]
    assert (np.sort(expected["order"]) == np.arange(5)).all()
    assert len(set(expected["u"].ravel())) == 10
    assert a.value == pytest.approx(b.value) == pytest.approx(c.value) != 1
    assert a.updater.count == b.updater.count == c.updater.count == 3


def test_eager_mode_gives_real_values():
    seen = []
    with symrl.eager():
        symrl.compile(lambda ctx, x: seen.append(x.numpy().tolist()))([1.0, 2.0])
    assert seen == [[1, 2]]


def test_shorter_blocks_and_new_learning_rates_need_no_new_trace():
    scalar, traces = LearnedScalar(0.0).define_exe(Updater(SGD(1.0))), []

    @symrl.compile(repeat=True, shared=["scale"])
    def step(ctx, x, scale):
        traces.append(1)
        symrl.minimize(lambda: scalar.value * x * scale[1], scalar)

    step.prepare(np.ones(4), [0.0, 1.0])
    prepared = len(traces)
    assert (scalar.value, step.count) == (0, 0)
    for blocks, rate in [(4, 1.0), (1, 10.0), (2, lambda count: 100.0 * count)]:
        scalar.updater.optimizer.learning_rate = rate
        step(np.ones(blocks, np.float32), scale=[0.0, 1.0])
    assert scalar.value == -(4 + 10 + 500 + 600) and len(traces) == prepared


def test_floats_take_the_dtype_of_the_parameters():
    scalar = LearnedScalar(1.0, dtype="float64")
    result = symrl.compile(lambda ctx, x: x + scalar.value + 0 * ctx.normal(()))(1e-12)
    assert result.dtype == np.float64 and result == 1 + 1e-12


@pytest.mark.parametrize("eager", [False, True])
def test_a_failed_call_changes_nothing(eager):
    scalar = LearnedScalar(1.0).define_exe(Updater(Adam(0.1), clip_gradient=1))

    @symrl.compile(repeat=True)
    def step(ctx, batch):
        symrl.minimize(lambda: scalar.value * tf.math.log(tf.nn.relu(batch["x"])), scalar)

    with symrl.eager(eager):
        with pytest.raises(symrl.DivergenceError, match="last finite weights"):
            step({"x": [2.0, 0.0, 2.0]})
        with pytest.raises(symrl.InvalidInputError, match="batch/x must be finite"):
            step({"x": [2.0, 2.0, np.nan]})
        assert (scalar.value, scalar.updater.count, step.count) == (1, 0, 0)
        step({"x": [2.0]})
    assert scalar.value == pytest.approx(0.9, abs=1e-5)


def test_a_plain_tf_function_reads_fresh_weights_and_may_not_change_them():
    policy = symrl.DeterministicMLPPolicy(SPEC, hidden=(4,)).define_exe(Updater(SGD(1.0)))
    act = tf.function(policy.get_actions)
    for _ in range(2):
        np.testing.assert_allclose(act(tf.constant(OBS)), policy.get_actions(OBS), atol=1e-6)
        policy.update_params(np.ones((4, 2)), obs=OBS)
    for change in (
        lambda: policy.update_params(tf.ones((4, 2)), obs=OBS),
        lambda: policy.set_parameters_flat(tf.zeros(26)),
    ):
        with pytest.raises(symrl.UsageError, match=r"symrl\.compile"):
            tf.function(change, autograph=False)()


def test_outside_variables_are_read_at_each_call():
    variable = tf.Variable(2.0)
    step = symrl.compile(lambda ctx, x: x * variable)
    assert step(3.0) == 6
    variable.assign(5.0)
    assert step(3.0) == 15


def test_misuse_is_named():
    scalar, other = LearnedScalar().define_exe(Updater(SGD())), LearnedScalar()
    repeated = symrl.compile(lambda ctx, a, b: a + b, repeat=True)
    for action, message in [
        (lambda: repeated(np.ones(2), np.ones(3)), "block axis"),
        (lambda: repeated(np.ones(2)), "missing"),
        (lambda: symrl.compile(lambda ctx: repeated(np.ones(2), np.ones(2)))(), "inside another"),
        (lambda: symrl.minimize(lambda: other.value, other), "no updater"),
        (lambda: symrl.minimize(lambda: other.value * 2, scalar), "does not depend"),
        (lambda: symrl.minimize(lambda: scalar.value * tf.ones(2), scalar), "scalar"),
    ]:
        with pytest.raises(symrl.SymrlError, match=message):
            action()
