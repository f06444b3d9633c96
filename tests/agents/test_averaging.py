"""The mean of a replay agent's weights, which `predict`, `evaluate` and `export` use."""

import gymnasium as gym
import numpy as np
import pytest

import symrl
from tests.envs import small
from tests.runtimes import run_export

OBS = np.float32([[0.6, 0.8, 1.0]])


def trained(**options):
    agent = small("DDPG", "Pendulum-v1", averaged_updates=5, policy_lr=0.003, **options)
    return agent.train(110, progress=False)


def test_it_spans_a_tenth_of_the_updates_and_at_most_the_option():
    agent, history = small("DDPG", "Pendulum-v1", averaged_updates=5, update_every=1), []
    agent.train(
        90,
        progress=False,
        on_step=lambda *_: history.append(agent.policy.get_parameters_flat()),
    )
    mean = 0.0
    for count, latest in enumerate(history[-agent.updates :]):
        mean += (latest - mean) / min(max(count / 10, 1), 5)
    assert abs(mean - history[-1]).max() > 1e-3
    np.testing.assert_allclose(agent.greedy_policy.get_parameters_flat(), mean, atol=1e-6)


def test_it_begins_after_one_span():
    agent = small("DDPG", "Pendulum-v1", averaged_updates=100).train(90, progress=False)
    assert 50 < agent.updates < 100
    assert agent.predict(OBS) == agent.policy.predict(OBS)
    assert agent.train(60, progress=False).predict(OBS) != agent.policy.predict(OBS)


def test_all_that_acts_greedily_uses_it_and_learning_does_not(tmp_path):
    agent, plain = trained(), small("DDPG", "Pendulum-v1", averaged_updates=0, policy_lr=0.003)
    assert plain.greedy_policy is plain.train(110, progress=False).policy
    assert agent.policy.predict(OBS) == plain.predict(OBS)
    action = agent.greedy_policy.predict(OBS)
    assert abs(action - plain.predict(OBS)) > 1e-4
    assert agent.predict(OBS) == agent.player()(OBS) == action
    assert (
        agent.evaluate(1).mean
        == symrl.evaluate(agent.greedy_policy, "Pendulum-v1", episodes=1).mean
    )
    exported = run_export(agent.export(tmp_path / "policy.h"), "c", OBS)["action"]
    assert exported == pytest.approx(action, abs=1e-5)
    agent.save(tmp_path / "agent")
    assert symrl.load(tmp_path / "agent").predict(OBS) == action
    assert symrl.load(tmp_path / "agent", averaged_updates=0).predict(OBS) == plain.predict(OBS)
    plain.save(tmp_path / "plain")
    assert symrl.load(tmp_path / "plain", averaged_updates=9).predict(OBS) == plain.predict(OBS)


@pytest.mark.parametrize(
    "network", [None, lambda params, obs: symrl.graphs.dense(params, "a", obs, 1)]
)
def test_an_agent_that_only_acts_has_it_too(network, tmp_path):
    class Lost(symrl.DDPG):
        def __init__(self, env):
            policy = symrl.DeterministicMLPPolicy(gym.make(env), network=network)
            options = {"hidden": policy.hidden or (8,), "warmup_steps": 10, "averaged_updates": 9}
            super().__init__(env, policy=policy, **options)

    (agent := Lost("Pendulum-v1").train(100, progress=False)).save(tmp_path / "agent")
    loaded = symrl.load(tmp_path / "agent", acting_only=True)
    with pytest.raises(symrl.SymrlError, match="not learn"):
        loaded.train(1, progress=False)
    assert abs(agent.predict(OBS) - agent.policy.predict(OBS)) > 1e-4
    assert loaded.predict(OBS) == pytest.approx(agent.predict(OBS), abs=1e-6)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_weights_that_the_user_sets_count_at_once(backend):
    agent = trained(backend=backend)
    assert agent.predict(OBS) != agent.policy.predict(OBS)
    agent.policy.params["out_bias"] = [9.0]
    assert agent.predict(OBS) == agent.policy.predict(OBS)
    agent.policy.params["out_bias"] = [-9.0]
    assert agent.train(4, progress=False).greedy_policy.params["out_bias"] < -8


def test_weights_that_are_set_on_the_mean_hold_for_both():
    agent = trained()
    agent.greedy_policy.params["out_bias"] = [9.0]
    assert agent.predict(OBS) == agent.policy.predict(OBS) == pytest.approx(2)
    assert agent.train(4, progress=False).greedy_policy.params["out_bias"] > 8
