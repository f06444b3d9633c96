import keras
import numpy as np
import pytest
from gymnasium import spaces

import symrl
from tests.envs import SPEC, Bandit, small

CHOICE = symrl.EnvSpec(SPEC.observation_space, spaces.Discrete(3, start=1))


def test_an_update_against_worked_numbers():
    def table(params, obs):
        return obs @ params.get("q", (3, 3))

    policy = symrl.CategoricalMLPPolicy(CHOICE, network=table, masked=True).define_exe(symrl.SGD(1))
    agent = symrl.DQN(CHOICE, policy=policy, gamma=0.5, tau=0.25)
    policy.params["q"] = [[1, 2, 3], [9, 5, 4], [0, 7, 8]]
    agent.target_policy.params["q"] = target = np.array([[0, 0, 0], [50, 2, 40], [60, 70, 4]])
    metrics = agent.learn(
        obs=np.eye(3)[[0, 0, 0]],
        action=[1, 2, 3],
        reward=[0.5, 6, 2.75],
        next_obs=np.eye(3)[[1, 2, 2]],
        terminated=[False, False, True],
        action_mask=np.ones((3, 3)),
        next_action_mask=[[0, 1, 1], [1, 1, 1], [0, 0, 0]],
    )
    # The targets are 0.5 + 2 / 2, 6 + 4 / 2 and 2.75, so the errors are 0.5, 6 and -0.25.
    assert metrics["q_loss"] == pytest.approx((0.125 + 5.5 + 0.03125) / 3)
    expected = np.array([[1 + 0.5 / 3, 2 + 1 / 3, 3 - 0.25 / 3], [9, 5, 4], [0, 7, 8]])
    np.testing.assert_allclose(policy.params["q"], expected, 1e-6)
    np.testing.assert_allclose(agent.target_policy.params["q"], 0.75 * target + expected / 4, 1e-6)


def test_the_duelling_mean_is_of_all_actions_whatever_the_mask():
    policy = symrl.CategoricalMLPPolicy(CHOICE, hidden=(), dueling=True, masked=True)
    policy.params["out_bias"], policy.params["value_bias"] = [1, 2, 6], [10]
    qvals = policy.get_logits(np.zeros((1, 3)), mask=[[1, 1, 0]])
    np.testing.assert_allclose(qvals, [[8, 9, -1e20]], 1e-6)


def test_epsilon_follows_its_schedule():
    env = Bandit(spaces.Discrete(4), 0)
    agent = small("DQN", env, epsilon="linear:1:0:2000", warmup_steps=0, updates_per_step=0)
    others = np.array(agent.train(2500, progress=False) and env.actions) != agent.predict([1])
    assert others[:2000].reshape(2, -1).mean(1) == pytest.approx([9 / 16, 3 / 16], abs=0.04)
    assert not others[2000:].any()


def test_priorities_as_an_option_also_on_loading(tmp_path):
    small("DQN", "CartPole-v1", replay_priority=0).train(30, progress=False).save(tmp_path)
    agent = symrl.load(tmp_path, replay_priority=0.5).train(30, progress=False)
    assert len(agent.replay) == 60 and agent.replay.sample(64)["weight"].min() < 1
    agent.save(tmp_path)
    agent = symrl.load(tmp_path, replay_priority=0).train(30, progress=False)
    assert len(agent.replay) == 90 and "weight" not in agent.replay.sample(64)
    with pytest.raises(symrl.InvalidInputError, match="needs replay_priority=0"):
        symrl.DQN(CHOICE, replay_recency=1)


def test_what_is_no_q_function_is_refused():
    with pytest.raises(symrl.InvalidInputError, match="DQN needs Discrete actions"):
        symrl.DQN("Pendulum-v1")
    soft = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
    with pytest.raises(symrl.InvalidInputError, match="softmax"):
        symrl.DQN(CHOICE, policy=symrl.CategoricalMLPPolicy(CHOICE, network=soft))
