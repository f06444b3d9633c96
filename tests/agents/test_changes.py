"""What a user changes between two calls reaches the compiled loop."""

import copy
import dataclasses

import joblib
import numpy as np
import pytest
import tensorflow as tf

import symrl
from tests.envs import OFF_POLICY, Counter, small, weights

QUIET = {"progress": False}
STEP = {"obs": [0.0], "action": [0.0], "reward": 100.0, "next_obs": [0.0]}
STEP |= {"terminated": True, "is_last": True}


class Reporting(symrl.DDPG):
    name = "reward"

    def update(self, ctx, batch):
        return {self.name: tf.reduce_max(batch["reward"])}


def last_row(agent, steps):
    rows = []
    agent.train(steps, callbacks=lambda _, row: rows.append(row), **QUIET)
    return rows[-1]


def test_the_replay_inside_a_wrapper_and_the_names_of_metrics():
    replay = symrl.GaussianSmoothing(symrl.ReplayBuffer(99), sigma=0)
    options = {k: x for k, x in OFF_POLICY.items() if k != "replay_capacity"}
    agent = Reporting(Counter, replay=replay, n_step=1, **options)
    assert last_row(agent, 40)["reward"] == 1
    replay.replay = symrl.ReplayBuffer(99)
    for _ in range(50):
        replay.replay.add(STEP)
    assert last_row(agent, 8)["reward"] == 100
    agent.name = "best"
    assert {"reward", "best"} & last_row(agent, 8).keys() == {"best"}


def test_a_copy_goes_on_alike_when_there_is_nothing_to_normalise():
    agent = small("PPO", "FrozenLake-v1", normalize_observations=True).train(40, **QUIET)
    twin = copy.deepcopy(agent)
    np.testing.assert_array_equal(*(weights(x.train(99, **QUIET)) for x in (agent, twin)))
    assert agent._driver.advance.reason is None


def test_a_new_config_holds_as_it_would_after_loading():
    agent = small("DDPG", "Pendulum-v1").train(20, **QUIET)
    unchanged = copy.deepcopy(agent)
    agent.config = dataclasses.replace(agent.config, tau=0.9)
    agents = agent, copy.deepcopy(agent), unchanged
    live, loaded, other = (weights(x.train(20, **QUIET)) for x in agents)
    assert np.array_equal(live, loaded) and not np.array_equal(live, other)


@pytest.mark.parametrize("option", [{"hidden": (4,)}, {"policy_lr": 0.5}, {"replay_capacity": 9}])
def test_a_new_config_cannot_change_what_was_built(option):
    agent = small("DDPG", Counter)
    with pytest.raises(symrl.UsageError, match=f"built with its {next(iter(option))}"):
        agent.config = dataclasses.replace(agent.config, **option)


@pytest.mark.parametrize("name", ["policy", "critic", "noise"])
def test_a_part_cannot_be_swapped_behind_the_agents_back(name):
    agent, other = (small("DDPG", Counter) for _ in "ab")
    setattr(agent, name, getattr(agent, name))
    with pytest.raises(symrl.UsageError, match=f"pass {name}="):
        setattr(agent, name, getattr(other, name))


def test_copies_have_values_of_their_own():
    optimizer, noise = symrl.Adam(1e-3), symrl.GaussianNoise(0.1)
    copy.copy(optimizer).learning_rate = copy.copy(noise).sigma = 0.5
    assert (optimizer.learning_rate, noise.sigma) == (1e-3, 0.1)


class Fading(symrl.GaussianNoise):
    scale = 1.0
    sigma = property(lambda self: self.scale, lambda self, value: None)


@pytest.mark.parametrize(("kind", "name"), [(symrl.GaussianNoise, "sigma"), (Fading, "scale")])
def test_the_size_of_a_noise(kind, name):
    agent = small("DDPG", Counter, noise=kind(1.0), warmup_steps=0)
    assert agent.sample([0]) != agent.predict([0])
    setattr(agent.noise, name, np.zeros(1))
    assert agent.sample([0]) == pytest.approx(agent.predict([0]))


def test_prepare_changes_nothing():
    agent = small("DDPG", Counter, noise=symrl.OrnsteinUhlenbeckNoise(), warmup_steps=0)
    agent.sample(np.zeros((4, 1)))
    before, agent.replay = agent.noise.get_state(), symrl.ReplayBuffer(99)
    agent.prepare()
    np.testing.assert_equal(agent.noise.get_state(), before)


def test_a_replay_that_was_read_into_memory_that_cannot_be_written(tmp_path):
    replay = symrl.ReplayBuffer(99)
    for _ in range(60):
        replay.add(STEP)
    joblib.dump(replay, tmp_path / "replay")
    loaded = joblib.load(tmp_path / "replay", mmap_mode="r")
    assert loaded.sample(1)["reward"] == 100
    loaded.add(STEP)
    assert len(loaded) == 61


def test_steps_that_another_agent_stores_reach_the_normaliser():
    replay = symrl.ReplayBuffer(200)
    one, two = (
        small("DDPG", Counter, replay=replay, replay_capacity=200, normalize_observations=True)
        for _ in "ab"
    )
    one.train(80, **QUIET)
    assert two.train(1, **QUIET).policy.normalizer.count == 81
