"""Training on a `GraphEnv`, by the native driver and by the Python one."""

import copy
import os
import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl import cli
from tests.environments.graphs import Choices, Drift
from tests.envs import SMALL, small, weights

ON_THE_HOST = {"PGPE": "ParameterExplorer", "PenaltyPPO": "PenaltyPPO"}


def make(name, env=None, **options):
    options = {"n_envs": 3, "normalize_observations": True, "normalize_rewards": True} | options
    if name == "SHAC":
        return symrl.SHAC(env or Drift, hidden=(8,), rollout_steps=3, batch_size=4, **options)
    if name == "PGPE":
        del options["normalize_rewards"]
    if name == "DQN":
        env, options = env or Choices, options | {"action_masks": True}
    return small(name, env or Drift, **options)


def trained(agent, *calls, **options):
    rows = []
    for steps in calls:
        agent.train(steps, progress=False, callbacks=lambda _, row: rows.append(row), **options)
    return rows


def steps_of(agent, steps):
    seen = []
    agent.train(steps, progress=False, on_step=lambda _, step: seen.append(step))
    return seen


@pytest.mark.parametrize("name", [*SMALL, "SHAC"])
def test_both_drivers_give_the_same_weights_wherever_a_run_is_cut(name, tmp_path):
    first = make(name)
    if name in ON_THE_HOST:
        assert first.loop == "python" and ON_THE_HOST[name] in first.loop_reason
    else:
        assert (first.loop, first.loop_reason) == ("native", None)
    before = weights(first)
    trained(first, 100, 31)
    first.save(tmp_path / "agent")
    second = symrl.load(tmp_path / "agent", env=Choices if name == "DQN" else Drift, loop="python")
    trained(first, 169)
    trained(second, 2, 167)
    assert second.loop == "python" and first.updates == second.updates > 0
    assert weights(first).tobytes() == weights(second).tobytes() != before.tobytes()


def test_both_drivers_log_the_same_from_the_first_step():
    agents = [make("PPO", Choices, action_masks=True, loop=x) for x in ("native", "python")]
    native, python = (trained(agent, 600, log_every=150, eval_every=300) for agent in agents)
    for row in (*native, *python):
        for key in [key for key in row if "second" in key]:
            del row[key]
    assert native == python and [row["steps"] for row in native][-1] == 600
    assert weights(agents[0]).tobytes() == weights(agents[1]).tobytes()
    assert native[-1]["episode_return"] > -100  # no forbidden choice


@pytest.mark.parametrize(("copies", "steps"), [(8, 128), (64, 16), (1024, 16)])
def test_many_copies_still_have_rollouts_that_look_ahead(copies, steps):
    assert symrl.PPO(Drift, n_envs=copies).config.rollout_steps == steps


def test_a_native_run_makes_few_calls_however_many_episodes_end(monkeypatch):
    agent, calls = make("DDPG", updates_per_step=0.01), []
    trained(agent, 300)
    native = agent._trainer.envs.native
    monkeypatch.setattr(native, "run", lambda n, run=native.run: calls.append(run(n)))
    trained(agent, 60_000, log_every=60_000)
    assert agent._trainer.episodes > 8192 and 0 < len(calls) < 500


def test_limits_terminations_last_observations_and_fresh_starts():
    agent = make("DDPG", n_envs=4, warmup_steps=10_000)
    with pytest.warns(UserWarning, match="no update"):
        trained(agent, 800)
    batch = agent.replay.sample(4000, gamma=1.0)
    (x, age), (next_x, next_age) = batch["obs"].T, batch["next_obs"].T
    np.testing.assert_array_equal(next_age, age + 1)
    np.testing.assert_array_equal(batch["discount"] == 0, abs(next_x) > 1)
    np.testing.assert_allclose(batch["reward"], -(next_x**2), rtol=1e-6)
    assert next_age.max() == 7 and (batch["discount"][next_age == 7] == 1).any()
    assert len({*x[age == 0]}) > 100


def test_evaluation_is_seeded_has_infos_and_leaves_training_alone():
    watched, plain = make("PPO"), make("PPO")
    trained(watched, 200, eval_every=50)
    trained(plain, 200)
    assert weights(watched).tobytes() == weights(plain).tobytes()
    one, again, other = (watched.evaluate(8, seed=seed) for seed in (1, 1, 2))
    assert one.returns.tolist() == again.returns.tolist() != other.returns.tolist()
    assert len({*one.returns}) == 8 and one.success_rate == one.info["is_success"]
    assert watched.record(8, seed=1).evaluation.returns.tolist() == one.returns.tolist()


def test_a_setting_changes_without_compiling_and_is_saved(tmp_path):
    agent = make("PPO", env := Drift())
    trained(agent, 200)
    program = agent._trainer.envs.native.routine._sequence
    env.wind = 5
    assert trained(agent, 60, log_every=30)[-1]["episode_length"] == 1
    assert agent._trainer.envs.native.routine._sequence is program
    agent.save(tmp_path / "agent")
    assert symrl.load(tmp_path / "agent", env=Drift).evaluate(1).info["wind"] == 5
    copy.deepcopy(agent).save(tmp_path / "copy")
    assert symrl.load(tmp_path / "copy", env=Drift).evaluate(1).info["wind"] == 5
    (chosen := copy.copy(env)).wind = 2
    assert env.wind == 5
    assert symrl.load(tmp_path / "agent", env=chosen).evaluate(1).info["wind"] == 2
    for bad in (np.nan, [1, 2]):
        with pytest.raises(symrl.InvalidInputError, match="wind"):
            env.wind = bad


def test_best_is_judged_under_the_present_settings(tmp_path):
    def harden(agent, row):
        env.wind = 5 * (agent.steps >= 60)

    agent = make("PPO", env := Drift())
    agent.train(90, run_dir=tmp_path, eval_every=30, progress=False, callbacks=harden)
    assert symrl.load(tmp_path / "best").steps == 90 and len([*tmp_path.glob("best_step_*")]) == 1


def test_hindsight_finds_the_environments_own_reward():
    class Reach(Drift):
        place = gym.spaces.Box(-9, 9, (1,))
        observation_space = gym.spaces.Dict(achieved_goal=place, desired_goal=place)

        def observe(self, state):
            return {"achieved_goal": state["x"][:, None], "desired_goal": 0 * state["x"][:, None]}

        def compute_reward(self, reached, wanted, info):
            return -np.square(reached - wanted).sum(-1)

    agent = small("DDPG", Reach(edge=99.0), hindsight=4).train(70, progress=False)
    assert agent.replay.sample(99)["obs"]["desired_goal"].any()


def test_a_plain_attribute_that_changes_is_seen_too():
    agent = make("PPO", env := Drift(edge=100.0))
    assert trained(agent, 210)[-1]["episode_length"] == 7
    for edge, length in ((tf.constant(0.0), 1), (tf.constant(99.0), 7)):
        env.edge = edge
        assert trained(agent, 60, log_every=30)[-1]["episode_length"] == length
    with pytest.raises(symrl.UsageError, match="max_episode_steps cannot change"):
        env.max_episode_steps = 3


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_it_counts_past_two_to_the_31(name, tmp_path):
    agent, start = make(name, policy_lr="linear:1e-3:0:4.294967296e9"), 2**31 - 98
    agent._trainer.steps = start
    rows = trained(agent, 300, log_every=3)
    assert agent.steps == start + 300 and agent.updates > 0 and agent.loop == "native"
    assert np.diff([row["steps"] for row in rows]).tolist() == [3] * (len(rows) - 1)
    assert agent.policy.updater.optimizer.learning_rate == pytest.approx(5e-4)
    agent.save(tmp_path / "agent")
    assert symrl.load(tmp_path / "agent").steps == start + 300


def test_ctrl_c_ends_a_native_run_with_a_checkpoint(tmp_path):
    agent = make("PPO")
    trained(agent, 200)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            periods = dict.fromkeys(("log_every", "checkpoint_every"), 10**12)
            timer.start()
            agent.train(10**12, run_dir=tmp_path, progress=False, **periods)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert weights(symrl.load(tmp_path)).tobytes() == weights(agent).tobytes()


def test_what_keeps_a_loop_in_python_is_named():
    assert "no symrl.GraphEnv" in small("PPO", "Pendulum-v1").loop_reason
    wrapped = make("PPO", wrappers=["FrameStackObservation(2)"])
    assert "wrappers" in wrapped.loop_reason and trained(wrapped, 100) and wrapped.updates
    with pytest.raises(symrl.InvalidInputError, match=r'loop="native".*target_kl'):
        make("PPO", target_kl=0.1, loop="native")
    with pytest.raises(symrl.UsageError, match="on_step"):
        steps_of(make("PPO", loop="native"), 3)
    with pytest.raises(symrl.InvalidInputError, match="raise n_envs"):
        make("PPO", workers=1)
    assert len(steps_of(make("PPO"), 120)) == 120


def test_the_commands_take_a_class_by_its_name(tmp_path, capsys):
    def run(words):
        assert not cli.main(words.split())

    home, sizes = "tests.environments.graphs:Drift", "--n-envs 4 --rollout-steps 8 --hidden 8"
    run(f"train ppo {home} --env-kwargs edge=100 {sizes} --steps 128 --out {tmp_path}/run")
    run(f"resume {tmp_path}/run --steps 128 --allow-import")
    run(f"eval {tmp_path}/run --allow-import")
    assert "Mean length: 7.0" in capsys.readouterr().out
    run(f"export {tmp_path}/run --format c --out {tmp_path}/policy.h")
    assert symrl.load(tmp_path / "run").steps == 256 and (tmp_path / "policy.h").exists()


def test_an_id_takes_keywords_and_a_limit(tmp_path):
    kwargs = {"g": 1.0, "max_episode_steps": 4}
    agent = make("PPO", "symrl/Pendulum-v1", env_kwargs=kwargs)
    assert agent.loop == "native" and trained(agent, 120)[-1]["episode_length"] == 4
    assert gym.make("symrl/Pendulum-v1", g=1.0).unwrapped.graph_env.g == 1
    with pytest.raises(symrl.UsageError, match="draws no pictures"):
        agent.record(1, video=tmp_path / "film.gif")
