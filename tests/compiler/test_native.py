"""What the native back end promises beside its values."""

import concurrent.futures
import copy
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref

import gymnasium as gym
import joblib
import keras
import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl import SGD, Adam, LearnedScalar, Updater
from symrl.compiler.backends.native.threads import thread_count
from symrl.configs import CONFIGS
from symrl.executors import Executor
from symrl.graphs import Graph, dense, dropout, layer_norm
from tests.envs import SPEC, task_of

RNG = np.random.default_rng(0)
OBS, TARGET = np.float32(RNG.normal(size=(5, 200, 3))), np.float32(RNG.normal(size=(5, 200)))


def regression(hidden=(8,), network=None, **options):
    critic = symrl.ValueMLP(SPEC, hidden=hidden, network=network).define_exe(Updater(Adam(0.01)))

    @symrl.compile(repeat=True, **options)
    def step(ctx, obs, target):
        return critic.update_params(obs + 0.1 * ctx.normal(obs.shape), target)

    return critic, step


def helper_threads():
    return [thread for thread in threading.enumerate() if thread.name == "symrl"]


def small(name, **options):
    sizes = {"warmup_steps": 20, "batch_size": 8, "rollout_steps": 24, "epochs": 2, "hidden": (6,)}
    sizes |= {"episodes_per_update": 2, "lbfgs_iterations": 2}
    sizes |= {"XQC": {"critic_hidden": (8, 8)}, "SHAC": {"rollout_steps": 3}}.get(name, {})
    options = {k: v for k, v in sizes.items() if hasattr(CONFIGS[name], k)} | options
    return getattr(symrl, name)(task_of(name), env_kwargs={"max_episode_steps": 10}, **options)


# TD7 has all the operations of TD3, and TQC those of SAC.
@pytest.mark.parametrize("name", [x for x in CONFIGS if x not in ("TD3", "SAC")])
def test_every_agent_is_native_by_default_and_learns_what_xla_does(name):
    native, xla = (small(name, **options) for options in ({}, {"backend": "xla"}))
    start = native.policy.get_parameters_flat()
    assert native.backend == native.policy.backend == "native"
    assert native.backend_reason is native.policy.backend_reason is None
    assert (xla.backend, xla.policy.backend) == ("xla", "numpy") and "xla" in xla.backend_reason
    weights = [x.train(52, progress=False).policy.get_parameters_flat() for x in (native, xla)]
    assert abs(weights[0] - start).max() > 1e-3
    np.testing.assert_allclose(*weights, atol=2e-5)
    if native.critic is not None:
        critics = (x.critic.get_parameters_flat() for x in (native, xla))
        np.testing.assert_allclose(*critics, atol=2e-4)


def test_rollouts_of_any_length_take_the_step_of_their_own_rows():
    padded, plain = (small("PolicyGradient", baseline=False) for _ in range(2))
    data = {"obs": OBS[0, :29], "action": OBS[1, :29, :1], "advantage": TARGET[0, :29]}
    loss = plain.policy.update_params(*data.values())
    assert padded.improve(data)["loss"] == pytest.approx(loss, rel=1e-5)
    weights = (agent.policy.get_parameters_flat() for agent in (padded, plain))
    np.testing.assert_allclose(*weights, atol=1e-6)


def own_layers(params, obs):
    hidden = dropout(params, layer_norm(params, "ln", dense(params, "fc", obs, 9)), 0.3)
    return tf.gather(tf.nn.softmax(dense(params, "out", hidden, 4)), [2], axis=1)


def keras_layers():
    layers = keras.layers
    hidden = [layers.Dense(9, "gelu"), layers.BatchNormalization(), layers.Dropout(0.3, seed=1)]
    return keras.Sequential(
        [keras.Input((3,)), *hidden, layers.LayerNormalization(), layers.Dense(1)]
    )


@pytest.mark.parametrize("make", [lambda: own_layers, keras_layers])
def test_norms_and_dropout_run_natively_as_they_do_eagerly(make):
    network = make()
    (critic, step), (reference, slow) = (
        regression(network=network, backend="native") for _ in "ab"
    )
    with symrl.eager():
        expected = slow(OBS, TARGET)
    np.testing.assert_allclose(step(OBS, TARGET), expected, rtol=1e-4)
    np.testing.assert_allclose(critic.get_values(OBS[0]), reference.get_values(OBS[0]), atol=1e-3)


def convolution(x):
    return tf.nn.conv1d(x[None, :, None], tf.ones((2, 1, 1)), 1, "VALID")[0, :, 0]


@pytest.mark.parametrize(
    ("function", "expected", "obstacle"),
    [
        (lambda x: tf.round(tf.sinh(x)), [1, 4, 10], "Sinh"),
        (convolution, [3, 5], "Conv2D"),
        (lambda x: tf.exp(tf.cast(x, tf.float64) * 0), [1, 1, 1], "float64"),
        (lambda x: x[tf.cast(x[0], tf.int32)], 2, "StridedSlice"),
    ],
)
def test_a_fallback_says_why_and_native_refuses_by_name(function, expected, obstacle):
    step = symrl.compile(lambda ctx, x: function(x))
    assert step.backend is None
    assert step([1.0, 2.0, 3.0]).tolist() == expected
    assert step.backend == "xla" and obstacle in step.backend_reason
    with pytest.raises(symrl.InvalidInputError, match=obstacle):
        symrl.compile(lambda ctx, x: function(x), backend="native")([1.0, 2.0, 3.0])


def test_an_effect_that_no_result_needs_is_not_dropped():
    calls = tf.Variable(0.0)
    step = symrl.compile(lambda ctx, x: (calls.assign_add(1.0), x)[1])
    step(1.0)
    before = calls.numpy()
    step(1.0)
    assert calls.numpy() == before + 1 and "Variable" in step.backend_reason


def test_a_skipped_branch_sends_no_gradient():
    @symrl.compile
    def gradient(ctx, x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = x * x + ctx.every(2, lambda: x / n)
        return tape.gradient(loss, x)

    assert [gradient(1.0, n) for n in (1.0, 0.0)] == [3, 2]
    assert "ctx.every" in gradient.backend_reason


def test_floats_beyond_an_integer_type_saturate():
    step = symrl.compile(lambda ctx, x: (tf.cast(x, tf.uint8), tf.cast(x, tf.int32)))
    assert [x.tolist() for x in step([300.0, 1e11])] == [[255, 255], [300, 2**31 - 1]]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_acting_refuses_an_index_outside_its_table(dtype):
    def network(params, i):
        table = params.get("table", (4, 2), lambda rng, shape: np.eye(*shape))
        return tf.argmax(tf.cond(i[0] < 9, lambda: tf.gather(table, i), lambda: table[:1]), 1)

    inputs = {"i": tf.TensorSpec([], tf.int32)}
    single = Executor(Graph(network, inputs, dtype=dtype)).single()
    assert single.backend == "native" and [single.forward({"i": i}) for i in (1, 9)] == [1, 0]
    with pytest.raises(symrl.InvalidInputError, match="outside an array"):
        single.forward({"i": 7})


def test_a_policys_own_update_is_compiled_and_used():
    class Idle(symrl.GaussianMLPPolicy):
        def update_params(self, obs, action, advantage, mask=None):
            return super().update_params(obs, action, 0 * advantage, mask=mask)

    policy = Idle(gym.make("Pendulum-v1"), hidden=(6,))
    agent = small("PolicyGradient", policy=policy, baseline=False)
    before = policy.get_parameters_flat()
    assert agent.train(60, progress=False).updates == 2 and agent.backend == "native"
    np.testing.assert_array_equal(policy.get_parameters_flat(), before)


def test_agents_fall_back_or_are_refused_at_construction():
    def policy():
        return symrl.GaussianMLPPolicy(gym.make("Pendulum-v1"), hidden=(), dtype="float64")

    agent = small("PGPE", policy=policy(), hidden=())
    assert (agent.backend, agent.policy.backend) == ("xla", "numpy")
    assert "float64" in agent.backend_reason and "float64" in agent.policy.backend_reason
    with pytest.raises(symrl.InvalidInputError, match="float64"):
        small("PGPE", policy=policy(), hidden=(), backend="native")
    for options in ({"backend": "llvm"}, {"threads": 0}):
        with pytest.raises(symrl.InvalidInputError, match=next(iter(options))):
            symrl.compile(lambda ctx: 0.0, **options)


def test_a_step_for_another_device_goes_to_xla():
    scalar = LearnedScalar(3.0)
    scalar.params.flat_cell.device = "/job:localhost/replica:0/task:0/device:CPU:0"
    step = symrl.compile(lambda ctx: 2 * scalar.value)
    assert step() == 6 and step.backend == "xla" and "task:0" in step.backend_reason


def test_no_result_depends_on_the_threads_and_they_end_with_their_step(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 5)
    gc.collect()
    before, results = len(helper_threads()), []
    for threads in (1, 2, 9):
        critic, step = regression(hidden=(150, 150), threads=threads)
        losses = [step(OBS, TARGET) for _ in range(8)]
        results.append(np.append(losses, critic.get_parameters_flat()).tobytes())
        assert len(helper_threads()) == before + min(threads, 5) - 1
        del step
        gc.collect()
        assert len(helper_threads()) == before
    assert len(set(results)) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_respect_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert thread_count(None) == thread_count(8) == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_helpers_and_the_process_can_exit():
    code = """
import gc, os, joblib
from tests.compiler.test_native import OBS, TARGET, regression
joblib.cpu_count = lambda: 3
critic, step = regression(hidden=(150, 150))
step(OBS, TARGET)
child = os.fork()
os.write(1, step(OBS, TARGET).tobytes().hex().encode() + b" ")
if child == 0:
    del step
    gc.collect()
    os._exit(0)
os.waitpid(child, 0)
"""
    first, second = subprocess.check_output([sys.executable, "-c", code], timeout=200).split()
    assert first == second


def test_arrays_that_a_user_holds_never_change():
    critic, step = regression()
    policy = symrl.DeterministicMLPPolicy(SPEC, hidden=(4,))
    held = [step(OBS, TARGET), critic.params["fc1_weight"], policy.get_action(OBS[0, 0])]
    held.append(critic.updater.get_state()["slots"]["fc1_weight"]["mean"])
    copies = copy.deepcopy(held)
    for blocks in (1, 2, 3):
        step(OBS[:blocks], TARGET[:blocks])
        policy.get_action(OBS[blocks, 0])
    np.testing.assert_equal(held, copies)
    assert (critic.params["fc1_weight"] != held[1]).any()


def test_back_ends_take_turns_on_one_set_of_parameters():
    scalar = LearnedScalar(0.0).define_exe(Updater(SGD(1.0)))
    seen = tf.function(lambda: scalar.value)

    def descend(ctx=None):
        symrl.minimize(lambda: -scalar.value, scalar)

    native, xla = (symrl.compile(descend, backend=name) for name in ("native", "xla"))
    moves = [native, xla, native, descend, native, lambda: scalar.params.set_flat([6]), native]
    for count, move in enumerate(moves, start=1):
        move()
        assert scalar.value == seen() == count


def test_a_copy_of_a_policy_acts_on_its_own_weights():
    policy = symrl.DeterministicMLPPolicy(SPEC, hidden=(4,))
    action = policy.get_action(OBS[0, 0])
    twin = copy.deepcopy(policy)
    policy.set_parameters_flat(policy.get_parameters_flat() + 1)
    assert (twin.get_action(OBS[0, 0]) == action).all()
    assert (policy.get_action(OBS[0, 0]) != action).all()


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("bad", [np.nan, 1e30])
def test_after_a_failed_block_the_run_goes_on_as_if_it_had_not_been(backend, bad):
    (critic, step), (reference, unbroken) = (regression(backend=backend) for _ in "ab")
    target = TARGET.copy()
    target[3, 7] = bad
    with pytest.raises(symrl.InvalidInputError if bad != 1e30 else symrl.DivergenceError):
        step(OBS, target)
    unbroken.prepare(OBS, TARGET)
    np.testing.assert_equal(step(OBS[:2], TARGET[:2]), unbroken(OBS[:2], TARGET[:2]))
    np.testing.assert_equal(critic.get_state(), reference.get_state())


def test_threads_may_share_a_policy_and_the_parts_of_a_step():
    policy = symrl.DeterministicMLPPolicy(SPEC, hidden=(64, 64))
    expected = [policy.get_action(obs) for obs in OBS[0]]
    scalar = LearnedScalar(0.0).define_exe(Updater(SGD(1.0)))
    steps = [
        symrl.compile(lambda ctx, x: symrl.minimize(lambda: x * scalar.value, scalar), repeat=True)
        for _ in range(2)
    ]

    def work(i):
        steps[i % 2](np.full(500, -1.0))
        return policy.get_action(OBS[0, i])

    for step in steps:
        step.prepare(np.ones(500))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(work, range(200))), expected)
    assert scalar.value == scalar.updater.count == 100_000


def test_denormals_are_flushed_inside_a_call_only():
    tiny = np.float32(1e-30)
    assert symrl.compile(lambda ctx, x: x * 1e-10, backend="native")(tiny) == 0
    assert tiny * np.float32(1e-10) > 0


def test_a_dropped_agent_leaves_neither_code_nor_graphs():
    def graphs():
        gc.collect()
        return sum(isinstance(thing, tf.Graph) for thing in gc.get_objects())

    small("DDPG").prepare()
    before, agent = graphs(), small("DDPG").train(40, progress=False)
    code = weakref.ref(agent._step._latest.backend._engine)
    del agent
    assert graphs() <= before and code() is None


def test_acting_needs_no_tensorflow():
    policy = symrl.DeterministicMLPPolicy(SPEC, hidden=(4,))
    job = pickle.dumps((policy.actor().backend, policy.actor().values(), OBS[0, :1]))
    code = """
import pickle, sys
function, values, obs = pickle.load(sys.stdin.buffer)
print(function.name, function.bind(*values)(obs)[0].tobytes().hex(), "tensorflow" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], input=job).decode().split()
    assert printed == ["native", policy.get_action(OBS[0, 0]).tobytes().hex(), "False"]


def test_xla_follows_an_input_that_decides_a_slice():
    """In a process of its own, since other programs in XLA's cache would hide a stale one."""
    script = (
        "import symrl, tensorflow as tf\n"
        "step = symrl.compile(lambda ctx, x: x[tf.cast(x[0], tf.int32)], backend='xla')\n"
        "print([int(step(x)) for x in ([1.0, 5, 6], [2.0, 5, 6], [1.0, 7, 8], [1.0, 5, 6])])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[5, 6, 7, 5]\n"
