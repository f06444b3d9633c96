import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special, stats

import symrl
from symrl import AtariRAMPolicy, CategoricalMLPPolicy, EnvSpec, GaussianMLPPolicy
from symrl.gradcheck import check_gradients, numerical_diff_function, numerical_diff_policy
from symrl.graphs import dense
from symrl.graphs.initializers import normal
from tests.envs import SPEC

RNG = np.random.default_rng(0)
OBS, ADVANTAGE, RAM = RNG.normal(size=(6, 3)), RNG.normal(size=6), RNG.integers(256, size=(6, 128))
KINDS = {
    "discrete": (CategoricalMLPPolicy, spaces.Discrete(3, start=2), {}),
    "multi": (CategoricalMLPPolicy, spaces.MultiDiscrete([2, 3], start=[-1, 4]), {}),
    "binary": (CategoricalMLPPolicy, spaces.MultiBinary([2, 2]), {}),
    "gaussian": (GaussianMLPPolicy, spaces.Box(0, 3, (2, 1)), {}),
    "squashed": (GaussianMLPPolicy, spaces.Box(0, 3, (2,)), {"squash": True}),
}


def make(name, dtype="float64"):
    kind, space, options = KINDS[name]
    policy = kind(EnvSpec(SPEC.observation_space, space), hidden=(3,), dtype=dtype, **options)
    return policy.define_exe(init=normal(0.5))


@pytest.mark.parametrize("name", KINDS)
def test_gradients_match_central_differences(name):
    policy = make(name)
    assert check_gradients(policy)
    old = policy.step(OBS)
    batch = old["pdist"], OBS, old["action"], ADVANTAGE
    assert policy.compute_surr_kl(*batch) == pytest.approx((ADVANTAGE.mean(), 0), abs=1e-9)
    np.testing.assert_allclose(
        policy.compute_gradient(*batch), policy.compute_gradient(*batch, surrogate="log"), atol=1e-9
    )

    def lagrangian(flat):
        policy.set_parameters_flat(flat)
        surrogate, kl = policy.compute_surr_kl(*batch)
        return surrogate - 0.7 * kl

    moved = policy.get_parameters_flat() + 0.05
    expected = numerical_diff_function(lagrangian, moved)
    policy.set_parameters_flat(moved)
    np.testing.assert_allclose(policy.compute_grad_lagrangian(0.7, *batch), expected, atol=1e-7)
    pair = OBS[0], old["action"][0]
    np.testing.assert_allclose(policy.diff(*pair), numerical_diff_policy(policy, *pair), atol=1e-7)
    np.testing.assert_allclose(policy.diff(*pair), policy(*pair) * policy.diff_log(*pair))


@pytest.mark.parametrize("name", KINDS)
def test_both_executors_act_alike_and_inside_the_space(name):
    policy = make(name, "float32")
    np.testing.assert_allclose(
        [policy.get_action(row) for row in OBS], policy.get_actions(OBS), atol=1e-5
    )
    single = np.array([policy.get_action(OBS[0], sample=True) for _ in range(2000)])
    batch = policy.step(np.tile(OBS[0], (2000, 1)))["action"]
    batch = batch.clip(0, 3) if name == "gaussian" else batch
    assert "tensorflow" not in (policy.backend, policy.actor(1, True).backend.name)
    assert all(map(policy.action_space.contains, single[:200])) and single.std(axis=0).min() > 0.1
    np.testing.assert_allclose(single.mean(axis=0), batch.mean(axis=0), atol=0.1)


def test_pdist_surrogate_kl_and_entropy_agree_with_scipy():
    policy, old = make("discrete"), special.softmax(OBS, axis=1)
    new, action, rows = policy.get_probs(OBS), np.array([2, 3, 4, 4, 3, 2]), np.arange(6)
    surrogate, kl = policy.compute_surr_kl(old, OBS, action[:, None], ADVANTAGE[:, None])
    assert surrogate == pytest.approx(
        np.mean(new[rows, action - 2] / old[rows, action - 2] * ADVANTAGE)
    )
    assert kl == pytest.approx(stats.entropy(old, new, axis=1).mean())
    np.testing.assert_allclose(policy.compute_entropy(old), stats.entropy(old, axis=1))
    gaussian = make("gaussian")
    step = gaussian.step(OBS)
    reference = stats.norm(*np.split(step["pdist"], 2, axis=1))
    log_prob = gaussian.distribution(OBS).log_prob(step["action"])
    np.testing.assert_allclose(log_prob, reference.logpdf(step["action"][..., 0]).sum(axis=1))


def test_a_network_may_end_in_probabilities_if_it_really_does():
    spec = EnvSpec(SPEC.observation_space, spaces.Discrete(3))
    policy = CategoricalMLPPolicy(
        spec, network=lambda p, x: tf.nn.softmax(x), output="probabilities"
    )
    np.testing.assert_allclose(policy.get_probs(OBS), special.softmax(OBS, axis=1), atol=1e-6)
    with pytest.raises(symrl.InvalidInputError, match="sum to one"):
        CategoricalMLPPolicy(
            spec, network=lambda p, x: dense(p, "out", x, 3), output="probabilities"
        )


def test_the_atari_policy_is_the_documented_network():
    policy = AtariRAMPolicy(6)
    p, x = policy.params, (RAM - 128) / 128
    for layer in ("fc1", "fc2"):
        x = np.maximum(x @ p[f"{layer}_weight"] + p[f"{layer}_bias"], 0)
    np.testing.assert_allclose(
        policy.step(RAM.astype(np.uint8))["pdist"], special.softmax(x @ p["out_weight"], axis=1)
    )
    assert (p["fc1_weight"].std(), p["out_weight"].std()) == pytest.approx((0.1, 0.01), rel=0.1)
    assert policy.dtype == np.float64 and check_gradients(policy, samples=8)


def test_atari_dropout_acts_in_training_only():
    policy = AtariRAMPolicy(6, dropout=0.2)
    step = policy.step(RAM)
    batch = step["pdist"], RAM, step["action"], ADVANTAGE
    np.testing.assert_array_equal(step["pdist"], AtariRAMPolicy(6).get_probs(RAM))
    assert policy.compute_surr_kl(*batch)[1] == pytest.approx(0, abs=1e-12)
    assert not np.allclose(*(policy.compute_gradient(*batch, training=True) for _ in range(2)))


def test_pixels_are_refused_with_the_way_out():
    with pytest.raises(symrl.InvalidInputError, match='obs_type="ram"'):
        AtariRAMPolicy(6).step(np.zeros((1, 210, 160, 3), np.uint8))
    with pytest.raises(symrl.InvalidInputError, match='obs_type="ram"'):
        symrl.PPO("ALE/Boxing-v5", policy=AtariRAMPolicy(18))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": [2, 3, 4, 5, 3, 2]}, "action must lie in"),
        ({"action": [2.5] * 6}, "action must lie in"),
        ({"advantage": ADVANTAGE[:5]}, "advantage has 5"),
        ({"advantage": np.ones((6, 2))}, r"\(batch,\)"),
        ({"pdist": np.full((6, 3), 0.5)}, "sum to one"),
        ({"pdist": np.full((6, 2), 0.5)}, r"\(batch, 3\)"),
        ({"surrogate": "clip"}, "ratio, log"),
    ],
)
def test_bad_batches_are_refused(change, message):
    batch = {"pdist": np.full((6, 3), 1 / 3), "obs": OBS, "action": [2] * 6, "advantage": ADVANTAGE}
    with pytest.raises(symrl.InvalidInputError, match=message):
        make("discrete").compute_gradient(**batch | change)


def test_a_policy_must_fit_its_space():
    with pytest.raises(symrl.InvalidInputError, match="GaussianMLPPolicy"):
        CategoricalMLPPolicy(SPEC)
    with pytest.raises(symrl.InvalidInputError, match="discrete or mixed actions"):
        GaussianMLPPolicy(gym.make("CartPole-v1"))


@pytest.mark.parametrize("squash", [False, True])
def test_an_outside_gradient_passes_through_the_sampled_action(squash):
    policy = symrl.GaussianMLPPolicy(SPEC, hidden=(4,), squash=squash, dtype="float64")
    policy.define_exe(symrl.SGD(1.0))
    obs, noise, gradient = (np.random.default_rng(0).normal(size=(5, n)) for n in (3, 2, 2))
    start = policy.get_parameters_flat()

    def loss(weights):
        policy.set_parameters_flat(weights)
        action = (distribution := policy.distribution(obs)).sample(noise)
        return np.sum(gradient * action) + 0.3 * np.mean(distribution.log_prob(action))

    expected = symrl.gradcheck.numerical_diff_function(loss, start)
    policy.set_parameters_flat(start)
    action = policy.distribution(obs).sample(noise).numpy()
    policy.update_through(gradient, obs, action, entropy_weight=0.3)
    np.testing.assert_allclose(start - policy.get_parameters_flat(), expected, atol=1e-6)
