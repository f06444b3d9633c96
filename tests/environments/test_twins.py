"""The twins against Gymnasium's own tasks, and `MujocoEnv`."""

import copy
import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import symrl
from tests.environments.graphs import Choices, Slider
from tests.envs import small, weights

# The twin's state for Gymnasium's, and the box that states are drawn from.
CLASSIC = {
    "CartPole-v1": (("x", "speed", "angle", "spin"), [2.6, 3, 0.25, 3]),
    "Pendulum-v1": (("angle", "speed"), [10, 8]),
    "Acrobot-v1": (None, [np.pi, np.pi, 6, 12]),
    "MountainCar-v0": (("x", "speed"), [0.9, 0.07]),
    "MountainCarContinuous-v0": (("x", "speed"), [0.9, 0.07]),
}
ROBOTS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5"]


def pair(name, copies):
    own, twin = gym.make(name), gym.make(f"symrl/{name}")
    assert (twin.observation_space, twin.action_space) == (own.observation_space, own.action_space)
    for key in ("max_episode_steps", "reward_threshold"):
        assert getattr(twin.spec, key) == getattr(own.spec, key)
    simulator = twin.unwrapped.graph_env.simulator(copies)
    starts = simulator.reset(np.ones(copies, bool)).obs[0]
    own_starts = np.array([own.reset(seed=seed)[0] for seed in range(copies)])
    spread = own_starts.std(0)
    np.testing.assert_allclose(starts.std(0), spread, rtol=0.35, atol=1e-6)
    assert (abs(starts.mean(0) - own_starts.mean(0)) <= 0.5 * spread + 1e-6).all()
    own.action_space.seed(0)
    return own.unwrapped, simulator


def assert_agree(result, outcomes, atol):
    obs, rewards, terminated, *_ = zip(*outcomes, strict=True)
    np.testing.assert_allclose(result.obs[0], obs, atol=atol, rtol=1e-5)
    np.testing.assert_allclose(result.outcome["reward"], rewards, atol=atol, rtol=1e-5)
    np.testing.assert_array_equal(result.outcome["terminated"], terminated)


@pytest.mark.parametrize("name", CLASSIC)
def test_a_classic_task_steps_as_gymnasiums_does(name):
    (own, simulator), (keys, high) = pair(name, 1000), CLASSIC[name]
    states = np.random.default_rng(0).uniform(-1, 1, (1000, len(high))) * high
    states = np.float32(states - [0.3, 0] if "Car-" in name or "CarC" in name else states)
    actions = np.array([own.action_space.sample() for _ in states])
    for key, values in zip(keys, states.T, strict=True) if keys else [("joints", states)]:
        simulator.state[key].set(values)
    outcomes = []
    for state, action in zip(states, actions, strict=True):
        own.reset()
        own.state = np.float64(state)
        outcomes.append(own.step(action))
    assert_agree(simulator.step(actions), outcomes, 2e-4 if keys is None else 1e-5)
    assert name == "Pendulum-v1" or 0 < sum(outcome[2] for outcome in outcomes) < 1000


@pytest.mark.parametrize("name", ROBOTS)
def test_a_robot_steps_as_gymnasiums_does(name):
    (own, simulator), ends, touches = pair(name, 100), 0, 0
    batch = simulator._batch
    for step in range(24):
        actions = np.array([own.action_space.sample() for _ in range(100)])
        before = [x.copy() for x in (batch.qpos, batch.qvel, batch.qacc_warmstart, batch.xpos)]
        result, outcomes = simulator.step(actions), []
        if step % 6 == 5:
            for qpos, qvel, warm, places, action in zip(*before, actions, strict=True):
                own.set_state(qpos, qvel)
                own.data.qacc_warmstart[:], own.data.xpos[:] = warm, places
                outcomes.append(own.step(action))
            assert_agree(result, outcomes, 1e-4)
            ends += result.outcome["terminated"].sum()
            touches += np.count_nonzero(result.obs[0][:, 27:])
    assert bool(ends) == (name != "HalfCheetah-v5") and bool(touches) == (name == "Ant-v5")


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric|spec|render)")
@pytest.mark.parametrize("env", ["symrl/CartPole-v1", "symrl/Hopper-v5", Choices, Slider])
def test_to_gymnasium_passes_gymnasiums_checker(env):
    env = gym.make(env) if isinstance(env, str) else env().to_gymnasium()
    check_env(env.unwrapped)
    assert env.observation_space.contains(env.reset(seed=0)[0])


def test_a_copy_of_a_twin_goes_on_from_its_state():
    env = gym.make("symrl/Pendulum-v1")
    with pytest.raises(gym.error.ResetNeeded):
        env.unwrapped.step([0])
    env.reset(seed=0)
    assert copy.deepcopy(env).step([1])[1] == env.step([1])[1] < -0.1


def test_the_state_follows_an_actuators_activation(tmp_path):
    motor = '<general joint="x" dyntype="integrator" ctrlrange="-1 1"/>'
    (path := tmp_path / "é.xml").write_text(re.sub("<motor.*?>", motor, Slider.xml))
    simulator = type("Lagging", (Slider,), {"xml": path})().simulator(1)
    simulator.reset(np.ones(1, bool))
    simulator.step(np.ones((1, 1), np.float32))
    assert simulator.arrays()["act"].item() == pytest.approx(0.02)


def test_a_policy_from_the_twin_scores_on_gymnasiums_own():
    agent = symrl.PPO("symrl/CartPole-v1", n_envs=8).train(60_000, progress=False)
    assert agent.evaluate(5, env="CartPole-v1").mean > 450


def test_each_simulation_has_the_mass_and_gain_of_its_episode():
    simulator = Slider(gear=3.0).simulator(50)
    masses = []
    for ended in (np.ones(50, bool), np.arange(50) < 20):
        position, speed, mass, place = simulator.reset(ended).obs[0].T
        np.testing.assert_allclose(place[ended], position[ended])
        after = simulator.step(np.full((50, 1), 0.5, np.float32)).obs[0]
        np.testing.assert_allclose(after[:, 1] - speed, 0.02 * 3 * 0.5 / mass, rtol=1e-4)
        masses.append(mass)
    assert simulator.arrays()["age"].tolist() == [1] * 20 + [2] * 30
    assert len({*masses[0]}) == 50 and ((masses[0] != masses[1]) == ended).all()


@pytest.mark.parametrize("env", [Slider, "symrl/Ant-v5"])
def test_a_mujoco_run_resumes_in_mid_episode_bit_for_bit(env, tmp_path):
    agent = small("PPO", env, n_envs=3).train(69, progress=False)
    agent.save(tmp_path / "agent")
    loaded = symrl.load(tmp_path / "agent", env=env)
    results = [weights(x.train(123, progress=False)).tobytes() for x in (agent, loaded)]
    assert results[0] == results[1] and "MuJoCo" in agent.loop_reason


def test_an_unstable_simulation_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    agent = small("PPO", Slider, env_kwargs={"gear": 1e15}, n_envs=2)
    with pytest.raises(symrl.InvalidInputError, match=r"Simulation 0 failed at step 1 .* unstable"):
        agent.train(10, progress=False)
    assert agent.steps == 0


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"xml": "absent.xml"}, "xml is no model"),
        ({"fields": ("xpoz",)}, "xpos"),
        ({"outcome": lambda *given: given[4].update(qvel=0)}, "cannot change qvel"),
        ({"frame_skip": 0}, "frame_skip"),
        (
            {"initial": lambda self, ctx, n: {"body_mass": np.ones((n, 1))}},
            r"body_mass .* \(n, 2\)",
        ),
    ],
)
def test_a_mistake_in_a_mujoco_environment_is_named(attributes, message):
    with pytest.raises(symrl.InvalidInputError, match=message):
        small("PPO", type("Mistaken", (Slider,), attributes)).train(1, progress=False)


def test_a_change_of_the_model_is_not_ignored():
    env = (slider := Slider()).to_gymnasium()
    env.reset(seed=0)
    slider.model.opt.gravity[2] = -1
    with pytest.raises(symrl.UsageError, match="model has changed"):
        env.step(env.action_space.sample())


def test_a_model_that_changes_before_training_is_followed():
    agent = symrl.PPO(env := Slider(), n_envs=2)
    before = agent.evaluate(1).mean
    env.model.opt.gravity[0] = 1000
    assert agent.evaluate(1).mean < before - 3


def test_mixed_actions_and_applied_forces_reach_a_simulation():
    class Geared(Slider):
        action_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (1,))])

        def initial(self, ctx, n):
            return {"qfrc_applied": np.full((n, 1), 3.0)}

        def observe(self, state):
            return state["qvel"] + np.zeros(4)

        def control(self, state, action):
            return action[1] / 2

        def outcome(self, ctx, before, action, after):
            return action[0], False

    env = Geared().to_gymnasium()
    env.reset(seed=0)
    obs, reward, *_ = env.step((2, np.float32([1])))
    assert reward == 2 and obs[0] == pytest.approx(0.02 * 3.5)
