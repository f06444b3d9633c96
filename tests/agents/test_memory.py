"""Recurrent policies."""

import copy

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import symrl
from symrl import graphs
from symrl.compiler.frontend.randomness import Streams
from symrl.experience import sequences
from tests.envs import Choosy, Counter, small, weights
from tests.runtimes import FORMATS, run_export

SHORT = {"max_episode_steps": 7}


def recurrent(env="Pendulum-v1", **options):
    options = {"memory": "lstm", "memory_size": 4, "sequence_length": 4} | options
    return small("PPO", env, **({"env_kwargs": SHORT} if env == "Pendulum-v1" else {}) | options)


def stacked(params, obs):
    x = graphs.gru(params, "upper", graphs.lstm(params, "lower", obs, 3), 2)
    return graphs.dense(params, "out", x, 1)


def spied(agent, steps):
    """What `improve` gets, with the weights as they were."""
    seen = []
    agent.prepare()
    agent.improve = lambda data: seen.append(data) or {}
    agent.train(steps, progress=False)
    return seen


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_layers_are_those_of_keras(kind):
    graph = graphs.Graph(lambda params, x: getattr(graphs, kind)(params, "m", x, 3), {"x": (2,)})
    executor, x = symrl.executors.Executor(graph), np.random.default_rng(0).normal(size=(5, 6, 2))
    kernel, again = executor.params["m_weight"], executor.params["m_recurrent_weight"]
    executor.params["m_bias"] = bias = np.linspace(-1, 1, kernel.shape[1])
    layer = getattr(keras.layers, kind.upper())(3, return_sequences=True)
    layer.build(x.shape)
    bias = bias + np.repeat([0, 1, 0, 0], 3) if kind == "lstm" else np.stack([bias, 0 * bias])
    layer.set_weights([kernel, again, bias])
    state, expected = np.zeros((5, graph.state_size)), layer(x).numpy()
    for step in range(6):
        output, state = executor.forward({"x": x[:, step], "state": state})
        np.testing.assert_allclose(output, expected[:, step], atol=1e-5)


def test_an_update_is_that_of_a_plain_loop_across_the_ends_of_episodes():
    spec = symrl.EnvSpec.from_env(gym.make("Pendulum-v1"))
    policy = symrl.GaussianMLPPolicy(spec, network=stacked).define_exe(symrl.SGD(1.0), seed=1)
    options = {"n_envs": 2, "batch_size": 32, "sequence_length": 8, "epochs": 1}
    agent = symrl.PPO("Pendulum-v1", env_kwargs=SHORT, policy=policy, rollout_steps=16, **options)
    data = spied(agent, 64)[1]  # its first states are those that the first rollout left
    assert data["state"][:2].all() and not data["follows"].all()
    del agent.improve
    (order,), critic = copy.deepcopy(agent)._order(data)[0], agent.critic
    flats = [tf.constant(part.get_parameters_flat()) for part in (policy, critic)]
    with tf.GradientTape() as tape:
        tape.watch(flats)
        values, loss = policy.params.named(flats[0]), 0
        for rows in order.T:
            for place, row in enumerate(rows):
                if not place or row != rows[place - 1] + 2:  # a sequence, or an environment, begins
                    state = tf.constant(data["state"][row][None])
                if (16 + row // 2) % 7 == 0:  # an episode begins
                    state = tf.zeros((1, 8))
                inputs = [tf.constant(data["obs"][row][None]), state]
                (outputs, state), _ = policy.graph.apply(values, inputs)
                value = critic.graph.apply(critic.params.named(flats[1]), [state[:, 6:]])[0]
                log_prob = policy.from_outputs(outputs).log_prob(data["action"][row][None])
                loss -= log_prob[0] * data["advantage"][row] / 32  # the ratio is 1
                loss += 0.5 * (value[0] - data["return"][row]) ** 2 / 32
    metrics = agent.improve(data)
    change = policy.get_parameters_flat() - flats[0]
    np.testing.assert_allclose(change, -tape.gradient(loss, flats[0]), atol=1e-5)
    assert metrics["approx_kl"] < 1e-6 and agent.backend == policy.backend == "native"


def test_sequences_use_each_row_once_and_know_where_they_break():
    worker, is_last = np.array([0, 1, 0, 0, 1, 0, 1, 0]), np.arange(8) == 2
    lined = sequences.lined_up(worker, is_last)
    assert lined["lineup"].tolist() == [0, 2, 3, 5, 7, 1, 4, 6]
    assert np.flatnonzero(~lined["follows"]).tolist() == [0, 1, 3]
    order = sequences.shuffled(lined["lineup"], (2, 2), 20, Streams(0))
    assert (np.sort(order.reshape(20, 8)) == np.arange(8)).all()
    assert len(np.unique(order[:, :, 0])) == 8


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_episodes_start_blank_and_a_time_limit_is_valued_with_the_memory(mode):
    def make():
        return SyncVectorEnv([lambda: Counter(3), lambda: Counter(5)], autoreset_mode=mode)

    options = {"normalize_rewards": False, "normalize_observations": False, "gae_lambda": 0}
    agent = recurrent(make(), rollout_steps=8, **options)
    player, states, actions = agent.player(), [np.zeros(8)], []
    for count in range(6):
        actions.append(player([count]))
        states.append(player.state)
    for data in spied(agent, 40):
        counts = data["obs"][:, 0].astype(int)
        np.testing.assert_allclose(data["state"], np.array(states)[counts], atol=1e-6)
        after = agent.policy.distribution(data["obs"] + 1, state=np.array(states)[counts + 1])
        np.testing.assert_allclose(data["return"], 1 + 0.99 * agent.critic.of(after), atol=1e-5)
    for episode in agent.record(4, env=make()):
        np.testing.assert_allclose(episode["action"], actions[: len(episode["action"])], atol=1e-6)


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_it_learns_what_only_a_memory_can(memory):
    options = {"n_envs": 4, "rollout_steps": 64, "batch_size": 64, "epochs": 4, "memory_size": 16}
    agent = recurrent("Cue-v0", memory=memory, policy_lr=3e-3, sequence_length=8, **options)
    assert agent.train(6000, progress=False).evaluate(50).mean == 1


def test_it_resumes_exactly_within_an_episode(tmp_path):
    agent = recurrent(n_envs=2, sde_steps=3, target_kl=0.01).train(46, progress=False)
    agent.save(tmp_path)
    ends = [weights(x.train(54, progress=False)) for x in (symrl.load(tmp_path), agent)]
    assert ends[0].tobytes() == ends[1].tobytes() and agent.updates == 3


@pytest.mark.parametrize(
    ("format", "way"), [*zip(FORMATS, ["method", "info", "obs", "info"], strict=True)]
)
def test_an_export_plays_an_episode_as_a_player_does(format, way, tmp_path):
    env = Choosy(way, length=9)
    agent = recurrent(lambda: Choosy(way), action_masks=True, memory="lstm" if way < "m" else "gru")
    path = agent.train(32, progress=False).export(tmp_path / "model", format=format)
    player, state, obs = (
        agent.player(),
        np.zeros((1, agent.policy.graph.state_size)),
        env.reset()[0],
    )
    for count in range(9):
        batch = symrl.utils.nests.stack([obs])
        outputs = run_export(path, format, batch, env.mask(count)[None], state)
        action, state = player(obs, env.mask(count)), outputs["next_state"]
        assert outputs["action"] == [action]
        np.testing.assert_allclose(state[0], player.state, atol=1e-5)
        obs = env.step(action)[0]


def test_a_recurrent_network_of_ones_own_acts_without_its_code(tmp_path):
    spec = symrl.EnvSpec.from_env(gym.make("Pendulum-v1"))
    agent = symrl.PPO("Pendulum-v1", policy=symrl.GaussianMLPPolicy(spec, network=stacked))
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, acting_only=True)
    assert loaded.evaluate(1).mean == pytest.approx(agent.evaluate(1).mean, abs=1e-2)
    player, batch = loaded.player(), np.eye(3)[:2]
    first, second = player(batch), player(batch)
    player.reset(1)
    third = player(batch)
    assert third[1] == first[1] != second[1] and third[0] != first[0]


def test_what_cannot_carry_a_memory_says_so():
    agent, spec = recurrent(), symrl.EnvSpec.from_env(gym.make("Pendulum-v1"))
    for call in (lambda: agent.predict([0, 0, 0]), lambda: agent.policy.step([[0, 0, 0]])):
        with pytest.raises(symrl.UsageError, match=r"agent.player\(\)"):
            call()
    with pytest.raises(symrl.UsageError, match="cannot train a memory"):
        agent.imitate(agent.record(1))
    for kind in (symrl.SAC, symrl.PolicyGradient, symrl.PGPE):
        with pytest.raises(symrl.InvalidInputError, match="cannot train a recurrent policy"):
            kind(spec, policy=symrl.GaussianMLPPolicy(spec, memory="gru", squash=True))
    with pytest.raises(symrl.InvalidInputError, match="cannot train a recurrent critic"):
        symrl.PPO(spec, critic=symrl.ValueMLP(spec, network=stacked))
    with pytest.raises(symrl.InvalidInputError, match="memory='gru' contradicts the policy"):
        symrl.PPO(spec, memory="gru", policy=symrl.GaussianMLPPolicy(spec))
