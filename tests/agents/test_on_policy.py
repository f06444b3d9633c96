import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import symrl
from symrl import SGD, EnvSpec, Updater
from tests.envs import SPEC, Bandit, Constant, Counter, small, weights

ON_POLICY = ["PolicyGradient", "PPO", "PenaltyPPO"]
CHOICE = EnvSpec(SPEC.observation_space, spaces.Discrete(3))
RNG = np.random.default_rng(0)
OBS, ACTION, REWARD = RNG.normal(size=(6, 3)), RNG.integers(3, size=6), RNG.normal(size=6)


def test_reinforce_takes_one_adam_step_and_reports_the_loss_before_it():
    flat, column = (small("PolicyGradient", CHOICE) for _ in range(2))
    flat.prepare()
    start, probs = flat.policy.get_parameters_flat(), flat.policy.get_probs(OBS)
    gradient = np.mean(
        [r * flat.policy.diff_log(s, a) for s, a, r in zip(OBS, ACTION, REWARD, strict=True)],
        axis=0,
    )
    metrics = flat.learn(obs=OBS, action=ACTION, reward=REWARD)
    assert metrics["loss"] == pytest.approx(
        np.mean(-np.log(probs[np.arange(6), ACTION]) * REWARD), rel=1e-5
    )
    step = flat.config.policy_lr * gradient / (abs(gradient) + 1e-7 / 0.001**0.5)
    np.testing.assert_allclose(flat.policy.get_parameters_flat() - start, step, atol=1e-6)
    assert column.learn(obs=OBS, action=ACTION[:, None], reward=REWARD[:, None]) == metrics
    for change, message in [
        ({"action": ACTION + 3}, "must lie in"),
        ({"reward": REWARD[:5]}, "reward has 5"),
        ({"rewards": 1}, "Did you mean"),
    ]:
        with pytest.raises(symrl.InvalidInputError, match=message):
            column.learn(**{"obs": OBS, "action": ACTION, "reward": REWARD} | change)
    np.testing.assert_array_equal(weights(flat), weights(column))


def test_without_a_baseline_it_uses_the_reward_to_go_of_whole_episodes():
    agent = small(
        "PolicyGradient",
        Counter(3, True),
        baseline=False,
        standardize=False,
        gamma=0.5,
        rollout_steps=4,
    )
    seen = []
    agent.improve = lambda data: seen.append(data["advantage"].tolist()) or {}
    agent.train(6, progress=False)
    assert seen == [[1.75, 1.5, 1] * 2] and agent.critic is None


@pytest.mark.parametrize(("length", "gamma"), [(13, 1), (31, 0.9), (900, 0.5)])
def test_without_a_baseline_no_late_reward_is_lost_in_any_environment(length, gamma, tmp_path):
    seen = []

    class Watching(symrl.PolicyGradient):
        def improve(self, data):
            seen.extend(zip(data["obs"][:, 0], data["advantage"], strict=True))
            return {}

    options = {"baseline": False, "standardize": False, "gamma": gamma, "rollout_steps": 2}
    agent = Watching(EnvSpec.from_env(Counter()), n_envs=3, **options)
    for now in range(100):
        if now == 50:
            agent.save(tmp_path)
            agent = Watching.load(tmp_path)
        ages = (now + np.array([[0], [4], [9]])) % length
        ends = ages[:, 0] == length - 1
        agent.observe(ages, agent.sample(ages), np.ones(3), ages + 1, ends, np.zeros(3, bool))
        agent.learn()
    assert len(seen) > 150 and len(seen) + len(agent.rollout) == 300
    ages, returns = np.transpose(seen)
    expected = [np.sum(gamma ** np.arange(length - age)) for age in ages]
    np.testing.assert_allclose(returns, expected, rtol=2e-4)


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 1.87)])
def test_the_baseline_bootstraps_at_time_limits(terminates, value):
    agent = small(
        "PPO",
        Constant(3, terminates),
        gamma=0.9,
        gae_lambda=1,
        critic_lr=0.02,
        rollout_steps=24,
        batch_size=24,
        epochs=20,
    )
    values = agent.train(1200, progress=False).critic.get_values([[1]]) * agent.reward_scale
    assert values == pytest.approx([value], rel=0.03)


def test_the_environment_gets_a_clipped_action_and_the_learner_the_raw_one():
    env = Counter(action_space=spaces.Box(-0.2, 0.2, (1,)))
    agent = small("PPO", env, rollout_steps=500).train(200, progress=False)
    raw = agent.rollout.take(200)["action"]
    assert abs(raw).max() > 0.2
    np.testing.assert_array_equal(env.actions, raw.clip(-0.2, 0.2))


def test_ppo_clips_the_ratio():
    def moved(clip_range):
        policy = symrl.CategoricalMLPPolicy(
            EnvSpec.from_env(env := Bandit(spaces.Discrete(2), 1)), hidden=()
        )
        policy.define_exe(Updater(SGD(0.01)))
        agent = symrl.PPO(env, policy=policy, rollout_steps=64, epochs=200, clip_range=clip_range)
        return agent.train(64, progress=False).policy.get_probs([[1]])[0, 1]

    assert moved(0.1) == pytest.approx(0.55, abs=0.01) and moved(10) > 0.7


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_rollout_of_one_step_gives_a_finite_update(name):
    agent = small(name, Constant(1, True), rollout_steps=1).train(3, progress=False)
    assert agent.updates == 3 and np.isfinite(weights(agent)).all()


def test_constant_advantages_give_a_finite_update():
    agent = small("PolicyGradient", Constant(1, True), baseline=False).train(32, progress=False)
    assert agent.updates == 2 and np.isfinite(weights(agent)).all()


def test_it_learns_only_from_its_own_choices():
    agent, obs = small("PPO", SPEC), OBS[0]
    with pytest.raises(symrl.UsageError, match="own choices"):
        agent.observe(obs, agent.sample(obs) + 0.1, 1, obs, False, False)


def test_penalty_ppo_on_real_ram_stays_within_max_kl_and_adapts():
    policy, rows = symrl.AtariRAMPolicy(18, dropout=0.2), []
    policy.define_exe(Updater(SGD(), rules={"fc1_*": None}))
    frozen = policy.params["fc1_weight"]
    options = {
        "rollout_steps": 64,
        "penalty": 0.01,
        "max_kl": 0.02,
        "lbfgs_iterations": 8,
        "epochs": 1,
    }
    with symrl.PenaltyPPO(
        "ALE/Boxing-v5", env_kwargs={"obs_type": "ram"}, policy=policy, **options
    ) as agent:
        agent.train(
            192, progress=False, log_every=64, callbacks=lambda agent, row: rows.append(row)
        )
    assert [row["penalty"] for row in rows] == [0.01, 0.02, 0.04]
    for row in rows:
        assert abs(row["kl_before"]) < 1e-9 < row["kl_after"] <= 0.02
        assert row["surrogate_after"] > row["surrogate_before"]
        assert (
            row["perplexity"] == pytest.approx(np.exp(row["entropy"]))
            and "explained_variance" in row
        )
    np.testing.assert_array_equal(policy.params["fc1_weight"], frozen)


@pytest.mark.parametrize("covariance", ["fixed", "diagonal", "cholesky"])
def test_pgpe_ascends_the_score_with_the_optimal_baseline(covariance):
    env = Bandit(spaces.Box(-1, 1, (1,)), 0.3)
    policy = symrl.DeterministicMLPPolicy(EnvSpec.from_env(env), hidden=()).define_exe(
        Updater(SGD(1.0))
    )
    agent = symrl.PGPE(env, policy=policy, episodes_per_update=5, covariance=covariance)
    start, (obs, _) = policy.get_parameters_flat(), env.reset()
    for _ in range(5):
        action = agent.sample(obs)
        agent.observe(obs, action, env.reward(action), obs, True, False)
    g, returns = (np.array(column) for column in zip(*agent._finished, strict=True))
    baseline = np.mean(g**2 * returns[:, None], axis=0) / np.mean(g**2, axis=0)
    entropy = agent.search.entropy()
    agent.learn()
    np.testing.assert_allclose(
        policy.get_parameters_flat() - start,
        np.mean(g * (returns[:, None] - baseline), axis=0)[:2],
        atol=1e-6,
    )
    assert (agent.search.entropy() == entropy) == (covariance == "fixed")


@pytest.mark.parametrize("name", ["PPO", "PenaltyPPO"])
def test_keras_dropout_stays_out_of_the_kl_and_fixed_in_a_line_search(name, monkeypatch):
    model = keras.Sequential(
        [keras.layers.Dense(32), keras.layers.Dropout(0.5), keras.layers.Dense(3)]
    )
    still = {"policy_lr": 0} if name == "PPO" else {}
    agent = small(name, CHOICE, policy=symrl.CategoricalMLPPolicy(CHOICE, network=model), **still)
    values = []
    monkeypatch.setattr(
        "scipy.optimize.minimize", lambda f, x, **_: values.extend([f(x)[0], f(x)[0]])
    )
    with symrl.eager():
        metrics = agent.learn(
            obs=OBS, action=ACTION, reward=REWARD, next_obs=OBS, terminated=[1] * 6
        )
    assert metrics["kl" if name == "PPO" else "kl_after"] == pytest.approx(0, abs=1e-6)
    assert len(set(values)) == (name == "PenaltyPPO")


def test_options_that_a_given_policy_decides_are_adopted_or_refused():
    policy = symrl.CategoricalMLPPolicy(CHOICE, surrogate="log").define_exe(Updater(SGD()))
    assert symrl.PenaltyPPO(CHOICE, policy=policy).config.surrogate == "log"
    with pytest.raises(symrl.InvalidInputError, match="max_grad_norm"):
        symrl.PPO(CHOICE, policy=policy, max_grad_norm=0.1)


def test_a_search_that_meets_a_wall_goes_on():
    def gain(radius):
        def network(params, obs):
            weight = params.get("weight", (3, 3))
            return obs @ weight + tf.sqrt(radius**2 - tf.reduce_sum(weight**2))  # NaN beyond it

        policy = symrl.CategoricalMLPPolicy(CHOICE, network=network)
        agent = symrl.PenaltyPPO(CHOICE, policy=policy, penalty=50, max_kl=9, epochs=1)
        batch = {"obs": OBS, "action": ACTION, "reward": REWARD, "next_obs": OBS}
        return agent.learn(**batch, terminated=[1] * 6)["surrogate_after"]

    assert gain(0.5) == pytest.approx(gain(100), rel=0.02) and gain(0.5) > 0.03
