import gc
import random

import numpy as np
import pytest
from gymnasium import spaces

import symrl
from symrl import SGD, ContinuousMLPQ, DeterministicMLPPolicy, EnvSpec, Updater
from symrl.compiler.frontend.randomness import Streams
from symrl.graphs.initializers import constant, normal
from symrl.utils.seeds import derive
from tests.envs import SPEC, UNIT, AnySpaces, Constant, Counter, small, weights

RNG = np.random.default_rng(0)
BATCH = {
    "obs": RNG.normal(size=(8, 3)),
    "action": RNG.uniform(-1, 1, (8, 2)),
    "reward": RNG.normal(size=8),
    "next_obs": RNG.normal(size=(8, 3)),
    "terminated": np.arange(8) % 3 == 0,
}


def forward(p, x):
    hidden = np.maximum(x @ p["fc1_weight"] + p["fc1_bias"], 0)
    return hidden @ p["out_weight"] + p["out_bias"], hidden


def backward(p, x, top):
    hidden = forward(p, x)[1]
    inner = (top @ p["out_weight"].T) * (hidden > 0)
    grads = {
        "fc1_weight": x.T @ inner,
        "fc1_bias": inner.sum(0),
        "out_weight": hidden.T @ top,
        "out_bias": top.sum(0),
    }
    return grads, inner @ p["fc1_weight"].T


def q(p, obs, action):
    return forward(p, np.hstack([obs, action]))[0][:, 0]


def parts(policy=DeterministicMLPPolicy, **options):
    made = (
        policy(SPEC, hidden=(5,), dtype="float64", **options),
        ContinuousMLPQ(SPEC, hidden=(5,), dtype="float64"),
    )
    made = [
        part.define_exe(Updater(SGD(0.1)), seed=i, init=normal(0.5)) for i, part in enumerate(made)
    ]
    return dict(zip(["policy", "critic"], made, strict=True))


@pytest.mark.parametrize("options", [{}, {"saturation_penalty": 0.3}])
def test_one_ddpg_update_equals_plain_numpy(options):
    agent = symrl.DDPG(SPEC, gamma=0.9, tau=0.3, **parts(), **options)
    np.testing.assert_array_equal(
        agent.target_policy.get_parameters_flat(), agent.policy.get_parameters_flat()
    )
    for target in (agent.target_policy, agent.target_critic):
        target.set_parameters_flat(target.get_parameters_flat() * 0.8)
    networks = agent.policy, agent.critic, agent.target_policy, agent.target_critic
    mu, critic, target_mu, target_critic = (dict(part.params) for part in networks)
    obs, action, reward, next_obs, terminated = BATCH.values()

    y = reward + 0.9 * ~terminated * q(
        target_critic, next_obs, np.tanh(forward(target_mu, next_obs)[0])
    )
    error = q(critic, obs, action) - y
    grads, _ = backward(critic, np.hstack([obs, action]), 2 * error[:, None] / 8)
    critic = {k: critic[k] - 0.1 * grads[k] for k in critic}
    chosen = np.tanh(forward(mu, obs)[0])
    dq_da = backward(critic, np.hstack([obs, chosen]), np.full((8, 1), -1 / 8))[1][:, 3:]
    pull = options.get("saturation_penalty", 0) * abs(dq_da).mean() * chosen
    pull *= dq_da * chosen >= 0  # no action here is near enough to a bound to be held back
    grads, _ = backward(mu, obs, dq_da * (1 - chosen**2) + pull)
    mu = {k: mu[k] - 0.1 * grads[k] for k in mu}
    targets = [
        {k: 0.7 * old[k] + 0.3 * new[k] for k in new}
        for old, new in [(target_mu, mu), (target_critic, critic)]
    ]

    assert agent.learn(**BATCH)["critic_loss"] == pytest.approx(np.mean(error**2))
    for part, expected in zip(networks, [mu, critic, *targets], strict=True):
        for name, value in expected.items():
            np.testing.assert_allclose(part.params[name], value, atol=1e-12)


def test_one_sac_update_equals_plain_numpy():
    given = parts(symrl.GaussianMLPPolicy, squash=True, activation="relu")
    agent = symrl.SAC(SPEC, gamma=0.9, tau=0.3, target_entropy=-0.5, temperature_lr=0.01, **given)
    targets = agent.target_critic, agent.target_twin_critic
    for part in (*targets, agent.twin_critic):
        part.set_parameters_flat(RNG.normal(0, 0.5, part.params.size))
    networks = agent.policy, agent.critic, agent.twin_critic, *targets
    pi, *critics = (dict(part.params) for part in networks)
    obs, action, reward, next_obs, terminated = BATCH.values()
    streams = Streams(derive(0, "update"))
    next_noise, noise = (
        streams.at(0, 1, place, "normal", (8, 2))[0].astype(float) for place in (0, 1)
    )

    def draw(obs, noise):
        mean, raw = np.split(forward(pi, obs)[0], 2, axis=1)
        log_std = raw.clip(-20, 2)
        action = np.tanh(mean + np.exp(log_std) * noise)
        density = -(noise**2) / 2 - log_std - np.log(2 * np.pi) / 2 - np.log(1 - action**2)
        return action, density.sum(axis=1), np.exp(log_std), raw == log_std

    next_action, next_log_prob, *_ = draw(next_obs, next_noise)
    next_q = np.minimum(*(q(target, next_obs, next_action) for target in critics[2:]))
    y = reward + 0.9 * ~terminated * (next_q - 0.2 * next_log_prob)
    for i, critic in enumerate(critics[:2]):
        error = q(critic, obs, action) - y
        grads, _ = backward(critic, np.hstack([obs, action]), 2 * error[:, None] / 8)
        critics[i] = {k: critic[k] - 0.1 * grads[k] for k in critic}
        critics[i + 2] = {k: 0.7 * critics[i + 2][k] + 0.3 * critics[i][k] for k in critic}
    chosen, log_prob, std, is_free = draw(obs, noise)
    is_first = q(critics[0], obs, chosen) < q(critics[1], obs, chosen)
    slopes = [backward(x, np.hstack([obs, chosen]), np.ones((8, 1)))[1][:, 3:] for x in critics[:2]]
    by_mean = 0.2 * 2 * chosen - np.where(is_first[:, None], *slopes) * (1 - chosen**2)
    grads, _ = backward(pi, obs, np.hstack([by_mean, (by_mean * std * noise - 0.2) * is_free]) / 8)
    pi = {k: pi[k] - 0.1 * grads[k] for k in pi}

    assert 0 < is_first.sum() < 8
    assert agent.learn(**BATCH)["entropy"] == pytest.approx(-log_prob.mean())
    for part, expected in zip(networks, [pi, *critics], strict=True):
        for name, value in expected.items():
            np.testing.assert_allclose(part.params[name], value, atol=1e-8)
    first_adam_step = -0.01 * np.sign(-log_prob.mean() + 0.5)
    assert agent.log_temperature.value == pytest.approx(np.log(0.2) + first_adam_step, abs=1e-6)


@pytest.mark.parametrize("name", ["DDPG", "TD3"])
@pytest.mark.parametrize(("options", "reach"), [({"saturation_limit": 0}, 0.951), ({}, 0.997)])
def test_the_saturation_penalty_keeps_actions_off_the_bounds_in_any_units(name, options, reach):
    """Without a limit, a constant push ends where tanh's slope is 0.1 of the action: at 0.951."""
    low, high = np.float32([-2, 100, 5]), np.float32([2, 300, 5])
    spec = EnvSpec(UNIT, spaces.Box(low, high))

    def linear(params, obs, action):
        slopes = params.get("slopes", (3, 1), constant([[1e3 / 2], [-1e3 / 100], [7]]))
        return action @ slopes

    critic = ContinuousMLPQ(spec, network=linear).define_exe(Updater(None))
    agent = getattr(symrl, name)(
        spec, hidden=(), critic=critic, policy_lr=0.05, saturation_penalty=0.15, **options
    )
    step = {"obs": [[1]], "action": [low], "reward": [0], "next_obs": [[1]], "terminated": [True]}
    for _ in range(600):
        agent.learn(**step)
    np.testing.assert_allclose(agent.predict([1]), [2 * reach, 200 - 100 * reach, 5], rtol=3e-3)


@pytest.mark.parametrize("name", ["DDPG", "TD3"])
def test_a_policy_reaches_a_bound_and_leaves_it_when_the_critic_turns(name):
    def linear(params, obs, action):
        return action * params.get("slope", (), constant(1))

    spec = EnvSpec(UNIT, UNIT)
    critic = ContinuousMLPQ(spec, network=linear).define_exe(Updater(None))
    options = {"hidden": (8,), "policy_lr": 0.02, "normalize_observations": False}
    agent = getattr(symrl, name)(spec, critic=critic, **options)
    step = {"obs": [[1]], "action": [[0]], "reward": [0], "next_obs": [[1]], "terminated": [True]}
    for slope in (1, -1):
        critic.params["slope"] = slope
        for _ in range(1500):
            agent.learn(**step)
        assert 0.99 < slope * agent.predict([1])[0] < 0.9995


def test_a_missing_td_error_is_refused_before_any_step():
    class Silent(symrl.DDPG):
        def update(self, ctx, batch):
            return {"critic_loss": super().update(ctx, batch)["critic_loss"]}

    env = Counter()
    agent = Silent(env, hidden=(4,), replay_priority=0.5)
    for start in (agent.prepare, lambda: agent.train(10, progress=False)):
        with pytest.raises(symrl.InvalidInputError, match="update to return td_error"):
            start()
    assert not env.actions


def test_a_replay_that_stays_empty_ends_the_training():
    class Hoarding(symrl.ReplayBuffer):
        def add(self, step, worker=0):
            pass

    agent = small("DDPG", Counter, replay=Hoarding(1000))
    with pytest.raises(symrl.UsageError, match="still empty"):
        agent.train(6000, progress=False)


def test_the_critics_activation_is_chosen_kept_and_not_contradicted(tmp_path):
    agent = symrl.SAC(SPEC, hidden=(4,), critic_activation="Tanh", normalize_observations=False)
    agent.save(tmp_path / "agent")
    for critic in (agent.target_twin_critic, symrl.load(tmp_path / "agent").critic):
        p, inputs = critic.params, np.hstack([BATCH["obs"], BATCH["action"]])
        expected = np.tanh(inputs @ p["fc1_weight"] + p["fc1_bias"]) @ p["out_weight"]
        got = critic.get_qvals(BATCH["obs"], BATCH["action"])
        np.testing.assert_allclose(got, (expected + p["out_bias"])[:, 0], atol=1e-7)
    with pytest.raises(symrl.InvalidInputError, match="critic_activation cannot change"):
        symrl.load(tmp_path / "agent", critic_activation="relu")
    assert symrl.SAC(SPEC, critic=ContinuousMLPQ(SPEC)).config.critic_activation == "relu"
    with pytest.raises(symrl.InvalidInputError, match="contradicts the critic"):
        symrl.SAC(SPEC, critic=ContinuousMLPQ(SPEC), critic_activation="silu")


def test_td3_takes_the_smaller_target_and_a_skipped_step_leaves_the_actor_alone():
    agent = symrl.TD3(SPEC, hidden=(5,), gamma=1, target_noise=0, normalize_observations=False)
    next_action = agent.policy.get_actions(BATCH["next_obs"])
    both = [
        critic.get_qvals(BATCH["next_obs"], next_action)
        for critic in (agent.critic, agent.twin_critic)
    ]
    assert not np.allclose(*both)
    expected = np.mean(BATCH["reward"] + ~BATCH["terminated"] * np.minimum(*both))

    def snapshot():
        slots = agent.policy.updater.get_state()["slots"]["out_bias"]
        slow = agent.policy, agent.target_policy, agent.target_twin_critic
        return [
            *(part.get_parameters_flat().tobytes() for part in slow),
            slots["mean"].tobytes(),
            agent.policy.updater.count,
        ]

    assert agent.learn(**BATCH)["target_q"] == pytest.approx(expected, abs=1e-6)
    first, critic = snapshot(), agent.twin_critic.get_parameters_flat()
    agent.learn(**BATCH)
    assert snapshot() == first and not np.array_equal(
        agent.twin_critic.get_parameters_flat(), critic
    )
    agent.learn(**BATCH)
    assert all(now != before for now, before in zip(snapshot(), first, strict=True))


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 2.5)])
def test_truncation_bootstraps_and_termination_does_not(terminates, value):
    options = {
        "gamma": 0.9,
        "tau": 0.2,
        "critic_lr": 5e-3,
        "policy_lr": 0,
        "batch_size": 128,
        "updates_per_step": 4,
        "n_step": 1,
    }
    agent = small("DDPG", Constant(3, terminates), exploration_noise=1, **options).train(
        450, progress=False
    )
    assert agent.critic.get_qvals([[1]], [[0]]) == pytest.approx([value], rel=0.12)


def test_updates_fall_due_in_blocks_and_two_calls_equal_one():
    state = random.getstate(), np.random.get_state()[1].tobytes()  # noqa: NPY002
    one, two = (
        small("DDPG", Counter, n_envs=3, update_every=10, updates_per_step=0.25) for _ in range(2)
    )
    for agent in (one, two):
        agent.policy.updater.optimizer.learning_rate = symrl.LinearSchedule(0.01, 0, 20)
    one.train(50, progress=False)
    two.train(25, progress=False).train(25, progress=False)
    assert (one.steps, one.updates) == (two.steps, two.updates) == (51, 10)
    np.testing.assert_array_equal(weights(one), weights(two))
    assert state == (random.getstate(), np.random.get_state()[1].tobytes())  # noqa: NPY002


def test_a_loop_of_ones_own():
    env = Counter(100)
    agent = small("DDPG", EnvSpec.from_env(env), warmup="policy", exploration_noise=0)
    before = weights(agent)
    agent.prepare()
    np.testing.assert_array_equal(weights(agent), before)
    obs, _ = env.reset()
    for _ in range(18):
        assert agent.sample(obs) == pytest.approx(agent.predict(obs))
        filtered = np.float32([0.25])
        next_obs, reward, terminated, truncated, _ = env.step(filtered)
        agent.observe(obs, filtered, reward, next_obs, terminated, truncated)
        obs = next_obs
        agent.end_episode()
    assert [(bool(agent.learn(max_updates=3)), agent.updates) for _ in range(4)] == [
        (True, 3),
        (True, 6),
        (True, 8),
        (False, 8),
    ]
    batch = agent.replay.sample(50, n_step=3)
    assert (batch["action"] == 0.25).all() and (batch["reward"] == 1).all()
    assert len(agent._step._plans) == 1
    with pytest.raises(symrl.InvalidInputError, match="next_obs must be finite"):
        agent.observe(obs, filtered, 1, [np.nan], False, False)
    with pytest.raises(symrl.UsageError, match="sample, observe and learn"):
        agent.train(1)
    assert agent.steps == len(agent.replay) == 18


def test_priorities_are_updated_and_their_weights_reach_the_loss():
    replay = symrl.GaussianSmoothing(symrl.PrioritizedReplayBuffer(100), sigma=1)
    agent = small(
        "TD3",
        lambda: AnySpaces(SPEC.observation_space, SPEC.action_space, 20),
        replay=replay,
        replay_capacity=100,
        n_step=2,
    )
    agent.train(19, progress=False)
    assert agent.updates == 8 and len(replay) == 19 - 4  # the wrapper holds 4 sigma of them
    agent.train(11, progress=False)
    assert agent.updates == 20 and len(set(replay.sample(64)["weight"])) > 5
    assert agent.learn(**BATCH, weight=np.zeros(8))["critic_loss"] == 0


@pytest.mark.parametrize(
    ("options", "recency"),
    [
        ({}, 1),
        ({"replay_recency": 3}, 3),
        ({"replay": symrl.ReplayBuffer(9)}, 0),
        ({"replay": symrl.PrioritizedReplayBuffer(9)}, 0),
        ({"replay": symrl.GaussianSmoothing(symrl.ReplayBuffer(9, recency=2), sigma=1)}, 2),
    ],
)
def test_a_given_replay_keeps_its_recency(options, recency):
    agent = symrl.DDPG(SPEC, hidden=4, **options)
    assert agent.config.replay_recency == agent.replay.recency == recency


def test_a_foreign_replay_may_have_attributes_of_the_same_names():
    class Foreign(list):
        capacity = recency = add = sample = None

    assert symrl.DDPG(SPEC, hidden=4, replay=Foreign()).config.replay_recency == 0


def test_blocks_of_images_are_capped_in_bytes():
    spec = EnvSpec(spaces.Box(0, 255, (128, 128, 3), np.uint8), UNIT)
    agent = small("DDPG", spec, batch_size=256, update_every=64, encoder="flat")
    assert 2 * agent._block * 256 * 128 * 128 * 3 <= 64 * 2**20


@pytest.mark.parametrize(("field", "named"), [("obs", "observation"), ("reward", "reward")])
def test_nan_from_the_environment_is_named_and_not_stored(field, named):
    envs = iter(
        [
            Counter(50),
            Counter(50, faults={5: lambda result: result.update({field: result[field] * np.nan})}),
        ]
    )
    agent = small("DDPG", lambda: next(envs), n_envs=2, warmup_steps=100)
    before = weights(agent)
    with pytest.raises(symrl.InvalidInputError, match=f"Environment 1 .* step 10 .*{named}"):
        agent.train(20, progress=False)
    assert agent.steps == len(agent.replay) == 9
    np.testing.assert_array_equal(weights(agent), before)
    assert np.isfinite(agent.train(10, progress=False).replay.sample(200)["next_obs"]).all()


def test_divergence_is_named_and_leaves_finite_weights():
    agent = small("DDPG", "Pendulum-v1", hidden=(32, 32), policy_lr=1e6, critic_lr=1e6)
    with pytest.raises(symrl.DivergenceError, match="learning rate"):
        agent.train(500, progress=False)
    assert np.isfinite(weights(agent)).all() and np.isfinite(agent.predict([1, 0, 0]))


def test_dropped_agents_free_their_parameters_and_graphs():
    from symrl.compiler.frontend.tracing import Cell
    from symrl.compiler.runtime.plans import Plan

    def alive():
        gc.collect()
        return sum(type(x) is Cell or issubclass(type(x), Plan) for x in gc.get_objects())

    before = alive()
    agent = small("DDPG", Counter).train(20, progress=False)
    assert alive() > before
    del agent
    assert alive() == before


def box(low, high):
    return EnvSpec(SPEC.observation_space, spaces.Box(low, high, (1,)))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "needs continuous actions.*PPO"),
        (box(-np.inf, np.inf), {}, "unbounded.*Give the space bounds"),
        (box(np.finfo("f").min, np.finfo("f").max), {}, "unbounded"),
        ("Pendulm-v1", {}, "Pendulum"),
        (42, {}, "environment id"),
        ("Pendulum-v1", {"env_kwargs": {"gravity": 1}}, "gravity"),
        (SPEC, {"batchsize": 3}, "Did you mean 'batch_size'"),
        (SPEC, {"gamma": 1.5}, "gamma"),
        (SPEC, {"tau": float("nan")}, "tau"),
        (SPEC, {"batch_size": 2.5}, "whole number"),
        (SPEC, {"layer_norm": "no"}, "True or False"),
        (SPEC, {"hidden": (10**6, 10**6)}, "GiB"),
        (SPEC, {"replay_capacity": 10**12}, "GiB"),
        (SPEC, {"batch_size": 10**11}, "GiB"),
        (SPEC, {"device": "gpu:9"}, "sees only"),
        (Counter(), {"n_envs": 2}, "n_envs=2 contradicts"),
        (SPEC, {"hidden": (6,), **parts()}, "hidden.*contradicts"),
        (SPEC, {"policy_lr": 0.5, **parts()}, "policy_lr.*contradicts"),
        (SPEC, {"normalize_observations": True, **parts()}, "normalize_observations.*contradicts"),
        (SPEC, {"replay": symrl.ReplayBuffer(5), "replay_capacity": 6}, "contradicts the replay"),
        (SPEC, {"replay": symrl.ReplayBuffer(5), "replay_recency": 1}, "contradicts the replay"),
        (SPEC, {"replay_recency": -1}, "replay_recency"),
        (SPEC, {"policy": symrl.GaussianMLPPolicy(SPEC)}, "needs a DeterministicMLPPolicy"),
        ("Pendulum-v1", parts(), "spaces"),
    ],
)
def test_bad_construction_is_refused(env, options, message):
    with pytest.raises(symrl.InvalidInputError, match=message):
        symrl.DDPG(env, **options)


def test_ordinary_variations_work():
    agent = symrl.DDPG(
        " pendulum-V1", hidden=[np.int64(4)], replay_capacity=1e3, warmup="POLICY", device="CPU"
    )
    assert (agent.config.hidden, agent.config.replay_capacity, agent.config.warmup) == (
        (4,),
        1000,
        "policy",
    )
    assert agent.predict([1, 0, 0]).shape == (1,) and agent.predict(np.zeros((7, 3))).shape == (
        7,
        1,
    )


def test_a_refused_agent_leaves_the_given_part_untouched():
    policy = DeterministicMLPPolicy(SPEC)
    with pytest.raises(symrl.InvalidInputError):
        symrl.DDPG(SPEC, policy=policy, batch_size=10**12, normalize_observations=True)
    assert policy.updater is None and policy.normalizer is None
    assert (
        symrl.DDPG(SPEC, policy=policy, policy_lr=0.5).policy.updater.optimizer.learning_rate == 0.5
    )


def test_batches_reach_the_normaliser_and_bad_steps_reach_nothing():
    agent, obs = small("DDPG", SPEC, normalize_observations=True), BATCH["obs"][0]
    for action, terminated, message in [([9, 0], False, "must lie in"), ([0, 0], -3.2, "True or")]:
        with pytest.raises(symrl.InvalidInputError, match=message):
            agent.observe(obs, action, 1, obs, terminated, False)
    with pytest.raises(symrl.InvalidInputError, match="True and False"):
        agent.learn(**BATCH | {"terminated": BATCH["reward"]})
    with symrl.eager():
        agent.learn(**BATCH)
    np.testing.assert_allclose(agent.policy.normalizer.mean, BATCH["obs"].mean(axis=0), atol=1e-6)
    assert agent.steps == 0
