import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import symrl
from symrl import SGD, ContinuousMLPQ, DeterministicMLPPolicy, EnvSpec, Updater
from symrl.gradcheck import check_gradients, numerical_diff_function
from symrl.graphs import dense
from symrl.graphs.initializers import normal
from tests.envs import SPEC

OBS = np.random.default_rng(0).normal(size=(5, 3))


def make(kind=DeterministicMLPPolicy, **options):
    return kind(SPEC, hidden=(4,), **options).define_exe(Updater(SGD(1.0)), init=normal(0.5))


def test_the_hook_equals_end_to_end_autodiff_and_finite_differences():
    policy, critic = make(dtype="float64"), make(ContinuousMLPQ, dtype="float64")
    start, critic_before, probe = (
        policy.get_parameters_flat(),
        critic.get_parameters_flat(),
        policy.clone(),
    )

    def loss(flat):
        probe.set_parameters_flat(flat)
        return -critic.get_qvals(OBS, probe.get_actions(OBS)).mean()

    flat = tf.constant(start)
    with tf.GradientTape() as tape:
        tape.watch(flat)
        actions = policy.graph.function(policy.params.named(flat), {"obs": OBS})
        q = critic.graph.function(dict(critic.params), {"obs": OBS, "action": actions})
        end_to_end = -tf.reduce_mean(q)
    policy.update_params(-critic.action_gradient(OBS, policy.get_actions(OBS)) / len(OBS))
    hooked = start - policy.get_parameters_flat()
    assert abs(hooked).max() > 1e-3
    np.testing.assert_allclose(hooked, tape.gradient(end_to_end, flat), atol=1e-12)
    np.testing.assert_allclose(hooked, numerical_diff_function(loss, start), atol=1e-8)
    np.testing.assert_array_equal(critic.get_parameters_flat(), critic_before)


def test_a_gradient_of_1e_8_survives_in_float32():
    policy = DeterministicMLPPolicy(SPEC, hidden=())
    policy.define_exe(Updater(SGD(1e8)), init={"out_weight": 0, "out_bias": 0.5})
    symrl.compile(lambda ctx, g: policy.update_params(g, obs=OBS[:1]))(np.full((1, 2), 1e-8))
    np.testing.assert_allclose(policy.params["out_bias"], 0.5 - (1 - np.tanh(0.5) ** 2), rtol=1e-5)


@settings(max_examples=5)
@given(
    hidden=st.lists(st.integers(1, 9), max_size=3),
    activation=st.sampled_from(["relu", "tanh", "elu", "silu"]),
    layer_norm=st.booleans(),
    shape=st.sampled_from([(1,), (3,), (2, 2)]),
    seed=st.integers(0, 99),
)
def test_single_batch_eager_xla_and_export_agree_after_every_kind_of_change(
    tmp_path_factory, hidden, activation, layer_norm, shape, seed
):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("agree")
    spec = EnvSpec(SPEC.observation_space, spaces.Box(-0.5, 2.0, shape))
    policy = DeterministicMLPPolicy(
        spec, hidden=hidden, activation=activation, layer_norm=layer_norm
    )
    policy.define_exe(Updater(SGD(0.02)), seed=seed)
    other, top = policy.sibling(seed=100), rng.normal(size=(5, *shape))
    compiled = symrl.compile(lambda ctx, obs: policy.get_actions(obs))
    step = symrl.compile(lambda ctx, top: policy.update_params(top, obs=OBS))
    symrl.save_state(folder / "state", policy=policy)
    changes = [
        lambda: policy.set_parameters_flat(rng.normal(0, 0.3, policy.params.size)),
        lambda: policy.params.__setitem__("out_bias", rng.normal(0, 0.3, spec.action_dim)),
        lambda: policy.update_params(top, obs=OBS),
        lambda: step(top),
        lambda: step(top),
        lambda: symrl.minimize(lambda: tf.reduce_sum(policy.get_actions(OBS)), policy),
        lambda: other.sync_weights_to(policy, tau=0.5),
        lambda: symrl.restore_state(folder / "state", policy=policy),
    ]
    exported_after = rng.integers(len(changes))
    for number, change in enumerate(changes):
        before = policy.get_action(OBS[0])
        change()
        single = np.array([policy.get_action(row) for row in OBS])
        results = [policy.get_actions(OBS), compiled(OBS)]
        with symrl.eager():
            results += [policy.get_actions(OBS), np.array([policy.get_action(row) for row in OBS])]
        if number == exported_after:
            model = tf.saved_model.load(str(policy.export(folder / "model")))
            results.append(
                model.signatures["serving_default"](tf.constant(OBS, "float32"))["action"]
            )
        assert policy.backend == "native" and not np.array_equal(single[0], before)
        for result in results:
            np.testing.assert_allclose(result, single, atol=2e-5)


def test_obs_may_be_left_out_only_after_exactly_one_batch():
    policy, twin, top = make(), make(), np.ones((5, 2))
    with pytest.raises(symrl.UsageError, match="0 get_actions"):
        policy.update_params(top)
    obs = OBS.copy()
    policy.get_actions(obs)
    policy.get_action(obs[0])
    obs[:] = 0
    policy.update_params(top)
    twin.update_params(top, obs=OBS)
    np.testing.assert_array_equal(policy.get_parameters_flat(), twin.get_parameters_flat())
    policy.get_actions(OBS), policy.get_actions(OBS)
    with pytest.raises(symrl.UsageError, match="2 get_actions"):
        policy.update_params(top)
    with pytest.raises(symrl.UsageError, match="needs obs="):
        symrl.compile(lambda ctx, top: policy.update_params(top))(top)


def test_batch_sizes_beyond_the_first_few_share_one_trace():
    traces = []

    def network(params, obs):
        traces.append(1)
        return dense(params, "out", obs, 2)

    policy = DeterministicMLPPolicy(SPEC, network=network)
    for rows in range(600, 609):
        policy.get_actions(np.zeros((rows, 3)))
    count = len(traces)
    assert [len(policy.get_actions(np.zeros((n, 3)))) for n in range(1, 501)] == list(range(1, 501))
    assert len(traces) == count


@pytest.mark.parametrize("output", ["linear", "unit"])
def test_actions_are_scaled_once_and_stay_inside_a_float64_box(output):
    space = spaces.Box(np.array([-0.1, 0.0]), np.array([0.1, 1.0]), dtype=np.float64)
    ending = tf.tanh if output == "unit" else tf.identity
    policy = DeterministicMLPPolicy(
        EnvSpec(SPEC.observation_space, space), network=lambda p, x: ending(x[:, :2]), output=output
    )
    np.testing.assert_allclose(
        policy.get_action([0.5, 0.5, 0]), [0.1 * np.tanh(0.5), 0.5 + np.tanh(0.5) / 2], rtol=1e-6
    )
    assert all(space.contains(policy.get_action([sign * 50] * 3)) for sign in (-1, 1))


def test_dict_observations_are_matched_by_key():
    space = spaces.Dict({"a": spaces.Box(-1, 1, (1,)), "b": spaces.Discrete(2, start=5)})
    policy = DeterministicMLPPolicy(
        EnvSpec(space, SPEC.action_space), network=lambda p, x: x[:, ::2], output="unit"
    )
    assert policy.get_action({"b": 6, "a": [0.25]}).tolist() == [0.25, 1]
    assert policy.get_actions({"b": [5], "a": [[0.5]]}).tolist() == [[0.5, 0]]
    for obs, message in [({"a": [0]}, "obs/a, obs/b"), ({"a": [0], "b": 7}, "obs/b must lie in")]:
        with pytest.raises(symrl.InvalidInputError, match=message):
            policy.get_action(obs)


def test_clone_and_soft_sync():
    policy = make()
    target, start = policy.clone(), policy.get_parameters_flat()
    policy.set_parameters_flat(start + 1)
    policy.sync_weights_to(target, tau=0.25)
    np.testing.assert_allclose(target.get_parameters_flat(), start + 0.25, atol=1e-6)
    assert target.updater is None


def test_a_part_used_early_keeps_its_weights_and_is_defined_once():
    policy, updater = DeterministicMLPPolicy(SPEC), Updater(SGD())
    action = policy.get_action(OBS[0])
    with pytest.raises(symrl.UsageError, match="made its parameters already"):
        policy.define_exe(updater, seed=5)
    policy.define_exe(updater)
    np.testing.assert_array_equal(policy.get_action(OBS[0]), action)
    with pytest.raises(symrl.UsageError, match="already called"):
        policy.define_exe(Updater(SGD()))
    with pytest.raises(symrl.UsageError, match="of its own"):
        ContinuousMLPQ(SPEC).define_exe(updater)


def test_symbols():
    policy = make()
    symbols = policy.get_loss_symbols()
    assert symbols["obs"].shape.as_list() == [None, 3] and tf.is_symbolic_tensor(symbols["obs"])
    assert policy.get_output_symbol() is symbols["act"] and symbols["act"].shape[1] == 2


def test_critic_targets_may_be_columns_and_keras_critics_take_one_or_two_inputs():
    one, other, actions = make(ContinuousMLPQ), make(ContinuousMLPQ), OBS[:, :2]
    expected = np.mean((one.get_qvals(OBS, actions) - OBS[:, 0]) ** 2)
    assert (
        one.update_params(OBS, actions, OBS[:, 0])
        == other.update_params(OBS, actions, OBS[:, :1])
        == pytest.approx(expected)
    )
    joined = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)])
    inputs = [keras.Input((3,)), keras.Input((2,))]
    for model in (joined, keras.Model(inputs, joined(keras.layers.concatenate(inputs)))):
        critic = ContinuousMLPQ(SPEC, network=model)
        np.testing.assert_allclose(
            critic.get_qvals(OBS, actions), joined(np.hstack([OBS, actions]))[:, 0], atol=1e-5
        )
        assert not np.array_equal(
            critic.sibling(seed=1).get_parameters_flat(), critic.get_parameters_flat()
        )


@pytest.mark.parametrize("kind", [DeterministicMLPPolicy, ContinuousMLPQ, symrl.ValueMLP])
def test_gradients(kind):
    report = check_gradients(make(kind, layer_norm=True))
    assert report and report.tolerance == 1e-4, report


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda p: p.get_action(OBS), r"shape \(3,\), got \(5, 3\)"),
        (lambda p: p.get_action([1, np.nan, 0]), "finite"),
        (lambda p: p.get_action(None), "numbers"),
        (lambda p: p.get_actions(OBS[0]), r"\(batch, 3\)"),
        (lambda p: p.update_params(np.ones((4, 2)), obs=OBS), "obs has 5, grad_from_top has 4"),
        (lambda p: p.update_params(np.ones((5, 3)), obs=OBS), "grad_from_top"),
        (lambda p: p.update_params(np.full((5, 2), np.inf), obs=OBS), "finite"),
        (lambda p: p.sync_weights_to(DeterministicMLPPolicy(SPEC)), "different networks"),
        (lambda p: p.clone().sync_weights_to(p, tau=2), "tau"),
        (lambda p: p.define_loss(), "update_params"),
        (lambda p: DeterministicMLPPolicy(SPEC, network=lambda p, x: x), r"\(batch, 2\)"),
        (lambda p: DeterministicMLPPolicy(SPEC, dtype="int8"), "dtype"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(action, message):
    policy = make()
    before = policy.get_parameters_flat()
    with pytest.raises(symrl.SymrlError, match=message):
        action(policy)
    np.testing.assert_array_equal(policy.get_parameters_flat(), before)


def fed(kind, obs):
    part = make(kind, normalizer=symrl.ObservationNormalizer(SPEC))
    part.normalizer.update(obs)
    return part


@pytest.mark.parametrize("kind", [DeterministicMLPPolicy, ContinuousMLPQ])
@pytest.mark.parametrize("rows", [5, 100])
@pytest.mark.parametrize("way", ["sync", "state"])
def test_copied_weights_bring_statistics_that_go_on_from_there(kind, rows, way):
    seen = np.random.default_rng(1).normal(4, 3, (rows, 3))
    source, target = fed(kind, seen), fed(kind, OBS[:1])
    source.sync_weights_to(target) if way == "sync" else target.set_state(source.get_state())
    target.normalizer.update(OBS)
    both = np.concatenate([seen, OBS])
    expected = [both.mean(0), 1 / both.std(0)]
    np.testing.assert_allclose(target.params["normalizer"], expected, rtol=1e-5)
    assert (source.normalizer.count, target.normalizer.count) == (rows, rows + 5)


@pytest.mark.parametrize("tau", [0, 0.25])
def test_a_soft_sync_blends_the_statistics_of_two_normalisers(tau):
    source, target = fed(ContinuousMLPQ, OBS * 3 + 8), fed(ContinuousMLPQ, OBS)
    source.sync_weights_to(target, tau)
    mean, variance = OBS.mean(0) * (1 + 2 * tau) + 8 * tau, OBS.var(0) * (1 + 8 * tau)
    target.normalizer.observe(mean)
    expected = [mean, (variance * 5 / 6) ** -0.5]
    np.testing.assert_allclose(target.params["normalizer"], expected, rtol=1e-5)


def test_a_compiled_step_syncs_a_target_that_has_a_normaliser_of_its_own():
    source, target = fed(DeterministicMLPPolicy, OBS + 1), fed(DeterministicMLPPolicy, OBS)
    symrl.compile(lambda ctx: source.sync_weights_to(target))()
    np.testing.assert_array_equal(target.get_actions(OBS), source.get_actions(OBS))


def test_statistics_are_not_written_where_their_normaliser_would_overwrite_them():
    source, target = fed(ContinuousMLPQ, OBS + 1), fed(ContinuousMLPQ, OBS)
    with pytest.raises(symrl.UsageError, match="sync_weights_to"):
        target.params["normalizer"] = source.params["normalizer"]
