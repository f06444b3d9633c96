"""A Dict or Tuple of discrete and continuous actions."""

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from gymnasium import spaces

import symrl
from symrl.utils import nests
from tests.envs import MIXED, UNIT, AnySpaces, Panel, small, weights
from tests.runtimes import FORMATS, describe, run_export

SHOWN = np.float32([[-1, 0.5], [0, -0.5], [1, 0]])
gym.register("Panel-v0", Panel)


@pytest.fixture(scope="module")
def trained():
    options = {"n_envs": 4, "rollout_steps": 64, "batch_size": 64, "policy_lr": 2e-3}
    return symrl.PPO("Panel-v0", action_masks=True, **options).train(4000, progress=False)


def test_ppo_learns_both_parts_and_predicts_the_structure(trained):
    actions = trained.predict(SHOWN, mask=np.c_[np.ones((3, 9)), 1 - np.roll(np.eye(3), 1, 1)])
    np.testing.assert_array_equal(actions["gear"], SHOWN[:, 0])
    np.testing.assert_allclose(actions["force"], SHOWN[:, 1], atol=0.15)
    (env := Panel()).reset(seed=0)
    assert trained.predict(env.shown, mask=env.action_masks()) in MIXED
    assert trained.evaluate(20).mean > 0.85


@pytest.mark.parametrize("format", FORMATS)
def test_exports_give_the_structure_and_keep_to_the_mask(trained, format, tmp_path):
    mask = np.ones((3, 12))
    mask[:, [0, 4, 11]] = 0  # the first switch is on, the first dial is 1, and no gear is 1
    path = trained.export(tmp_path / "policy", format=format, outputs="action")
    outputs, expected = run_export(path, format, SHOWN, mask), trained.predict(SHOWN, mask=mask)
    assert len(outputs) == 5 and expected["gear"].max() < 1 and expected["dials"][:, 0].all()
    for name, entry in describe(path)["outputs"].items():
        wanted = nests.pick(expected, entry["key"])
        assert outputs[name].dtype == wanted.dtype
        np.testing.assert_allclose(outputs[name], wanted, atol=1e-5)


def test_its_distribution_is_the_product_of_its_parts():
    policy = symrl.MixedMLPPolicy(symrl.EnvSpec(UNIT, spaces.Tuple([spaces.Discrete(3), UNIT])))
    policy.params["out_bias"] = [0.3, 0, 1, 2]
    obs, probs = np.zeros((20_000, 1)), scipy.special.softmax([0, 1, 2])
    actions, distribution = policy.step(obs)["action"], policy.distribution(obs[:3])
    np.testing.assert_allclose([actions[:, 0].mean(), actions[:, 0].std()], [0.3, 0.5], atol=0.01)
    np.testing.assert_allclose(np.bincount(np.int64(actions[:, 1])) / len(obs), probs, atol=0.01)
    normal = scipy.stats.norm(0.3, 0.5)
    expected = normal.logpdf(actions[:3, 0]) + np.log(probs[np.int64(actions[:3, 1])])
    np.testing.assert_allclose(distribution.log_prob(actions[:3]), expected, 1e-5)
    entropy = normal.entropy() + scipy.stats.entropy(probs)
    np.testing.assert_allclose(distribution.entropy(), entropy, 1e-5)
    other = policy.from_pdist(tf.constant([[0.8, 0.5, 1 / 3, 1 / 3, 1 / 3]] * 3))
    kl = 0.5 + scipy.stats.entropy(probs, [1, 1, 1])
    np.testing.assert_allclose(distribution.kl(other), kl, 1e-5)


def test_no_draw_overrules_a_mask():
    spec = symrl.EnvSpec(UNIT, spaces.Tuple([spaces.Discrete(2)]))
    distribution = symrl.MixedMLPPolicy(spec, masked=True).distribution([[0]], mask=[[1, 0]])
    assert distribution.sample([[9.0, -9.0]]).numpy().tolist() == [[0]]


@pytest.mark.parametrize("name", ["PolicyGradient", "PenaltyPPO", "PGPE"])
def test_the_other_policy_gradients_train_and_resume(name, tmp_path):
    agent = small(name, "Panel-v0").train(20, progress=False)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path).train(20, progress=False)
    assert agent.updates and (weights(loaded) != weights(agent)).any()
    np.testing.assert_array_equal(weights(loaded), weights(agent.train(20, progress=False)))


def test_vectors_callbacks_and_own_loops_get_the_structure():
    seen, envs = [], gym.make_vec("Panel-v0", 2)
    agent = small("PPO", envs, action_masks=True, memory="gru", rollout_steps=99)
    with pytest.warns(match="no update"):
        agent.train(6, progress=False, on_step=lambda agent, step: seen.append(step["action"]))
    assert len(seen) >= 6 and all(action in MIXED for action in seen)

    agent = small("PPO", env := Panel())
    obs, _ = env.reset(seed=0)
    action = agent.sample(obs)
    next_obs, reward, *ends, _ = env.step(action)
    with pytest.raises(symrl.InvalidInputError, match="action/gear must lie in"):
        agent.observe(obs, action | {"gear": 2}, reward, next_obs, *ends)
    agent.observe(obs, action, reward, next_obs, *ends)
    assert agent.steps == 1


def test_it_is_cloned_from_a_recording(trained):
    student = symrl.PPO("Panel-v0", action_masks=True, seed=1)
    student.imitate(trained.record(300), 100, progress=False)
    assert student.evaluate(20).mean > 0.8


class GraphPanel(symrl.GraphEnv):
    observation_space = spaces.Dict(shown=UNIT, secret=UNIT)
    action_space = spaces.Dict(force=UNIT, gear=spaces.Discrete(3))
    max_episode_steps = 5

    def initial(self, ctx, n):
        return {"shown": ctx.uniform((n, 1)), "secret": ctx.uniform((n, 1))}

    def observe(self, state):
        return state

    def action_masks(self, state):
        return {
            "force": None,
            "gear": tf.concat([state["shown"] > 9, *[state["shown"] < 9] * 2], 1),
        }

    def transition(self, ctx, state, action):
        assert (action["gear"].dtype, action["gear"].shape.rank) == (tf.int64, 1)
        reward = -tf.abs(action["force"] - state["shown"])[:, 0]
        return state, reward, action["gear"] == 0


def test_a_graph_environment_takes_them_in_the_native_loop():
    options = {"action_masks": True, "critic_only": "secret", "loop": "native", "n_envs": 2}
    rows, agent = [], small("PPO", GraphPanel, **options)
    agent.train(200, progress=False, callbacks=lambda agent, row: rows.append(row))
    assert agent.updates == 6 and rows[0]["episode_length"] == 5


@pytest.mark.parametrize("name", ["DDPG", "TD7", "SAC", "DQN"])
def test_an_agent_that_cannot_take_them_names_one_that_can(name):
    with pytest.raises(symrl.InvalidInputError, match="PPO"):
        small(name, "Panel-v0")


def test_an_unclear_mask_or_space_is_refused():
    unsorted = spaces.Dict([("b", spaces.Discrete(2)), ("a", spaces.Discrete(2))])
    agent = small("PPO", env := AnySpaces(UNIT, unsorted), action_masks=True)
    env.action_masks = lambda: [1, 0, 0, 1]
    assert agent.predict([0], mask={"a": [0, 1], "b": [1, 0]}) == {"a": 1, "b": 0}
    with pytest.raises(symrl.InvalidInputError, match="order of a flat action_mask"):
        agent.train(1)
    with pytest.raises(symrl.InvalidInputError, match="a mask or None for each of a, b"):
        agent.predict([0], mask={"a": [0, 1]})
    with pytest.raises(symrl.InvalidInputError, match="action/0 is a Box of integers"):
        small("PPO", AnySpaces(UNIT, spaces.Tuple([spaces.Box(0, 3, (1,), int)])))
