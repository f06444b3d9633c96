import signal

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl.training.logs import read_metrics
from tests.envs import Counter, small, weights

QUIET = {"progress": False}


def cartpole(**options):
    return small("PGPE", "CartPole-v1", **options)


def test_a_run_has_metrics_a_few_checkpoints_and_its_best_policy(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, seen = tmp_path / "a run é", []
    options = {
        "log_every": 100,
        "eval_every": 200,
        "eval_episodes": 2,
        "checkpoint_every": 150,
        "keep_checkpoints": 2,
    }
    agent = cartpole().train(
        650,
        run_dir=run,
        tensorboard=True,
        callbacks=[lambda agent, row: seen.append(row)],
        **options,
    )
    rows = read_metrics(run / "metrics.csv")
    assert rows == seen and [row["steps"] for row in rows] == [100, 200, 300, 400, 500, 600, 650]
    scores = [row["eval_return"] for row in rows if "eval_return" in row]
    assert len(scores) == 3 and symrl.load(run / "best").evaluate(2).mean == max(scores)
    assert sorted(path.name[-3:] for path in (run / "checkpoints").iterdir()) == ["600", "650"]
    assert [
        event.value
        for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("eval_return")
    ] == scores
    np.testing.assert_array_equal(weights(symrl.load(run)), weights(cartpole().train(650, **QUIET)))
    assert agent.train(10, run_dir=run, **QUIET).steps == symrl.load(run).steps == 660


def test_rows_beyond_the_checkpoint_are_made_again(tmp_path):
    cartpole().train(200, run_dir=tmp_path, log_every=100, **QUIET)
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("300,9\n40")
    symrl.load(tmp_path).train(100, run_dir=tmp_path, log_every=100, **QUIET)
    assert [row["steps"] for row in read_metrics(tmp_path / "metrics.csv")] == [100, 200, 300]


def test_another_run_or_an_older_state_may_not_overwrite(tmp_path):
    cartpole().train(20, run_dir=tmp_path / "run", checkpoint_every=10, **QUIET)
    before = (tmp_path / "run/metrics.csv").read_text()
    older = symrl.load(tmp_path / "run/checkpoints/step_0000000010")
    for agent, path, message in [
        (cartpole(), "run", "another run"),
        (older, "run", "further"),
        (older, "", "not empty"),
    ]:
        with pytest.raises(symrl.StorageError, match=message):
            agent.train(1, run_dir=tmp_path / path)
    assert (tmp_path / "run/metrics.csv").read_text() == before


def test_a_run_has_one_writer_at_a_time(tmp_path):
    def intrude(agent, row):
        symrl.load(tmp_path).train(1, run_dir=tmp_path)

    with pytest.raises(symrl.StorageError, match="Another process is training"):
        cartpole().train(10, run_dir=tmp_path, callbacks=intrude, **QUIET)
    assert symrl.load(tmp_path).train(1, run_dir=tmp_path, **QUIET).steps == 11


def test_a_target_return_or_a_callback_stops_the_run():
    assert (
        cartpole().train(999, target_return=5, eval_every=30, eval_episodes=1, **QUIET).steps == 30
    )
    assert (
        cartpole()
        .train(999, log_every=10, callbacks=lambda agent, row: row["steps"] >= 20, **QUIET)
        .steps
        == 20
    )


def test_a_callback_may_answer_with_tensors(tmp_path):
    cartpole().train(
        20,
        run_dir=tmp_path,
        log_every=5,
        callbacks=[lambda *_: {"a": {"b": tf.constant(2.5)}}, lambda *_: tf.constant(True)],
        on_step=lambda *_: {"c": tf.Variable([3])},
        **QUIET,
    )
    (row,) = read_metrics(tmp_path / "metrics.csv")
    assert (row["steps"], row["a/b"], row["c"]) == (5, 2.5, 3)


def test_numbers_from_info_are_logged_and_rewards_stay_raw():
    rows = []
    replay = symrl.UniformSmoothing(symrl.ReplayBuffer(1000), 5, "uniform_after")
    agent = small(
        "DDPG", lambda: Counter(4, True, faults={4: lambda r: r.update(reward=9)}), replay=replay
    )
    agent.train(
        4, eval_every=4, eval_episodes=1, callbacks=lambda agent, row: rows.append(row), **QUIET
    )
    assert (rows[0]["info/is_success"], rows[0]["eval_info/is_success"]) == (1, 1)
    assert rows[0]["episode_return"] == rows[0]["eval_return"] == 12 and "info/note" not in rows[0]


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_finishes_the_step_saves_and_says_how_to_resume(number, raised, tmp_path, capsys):
    handler = signal.getsignal(number)
    with pytest.raises(raised):
        cartpole().train(
            300,
            run_dir=tmp_path,
            log_every=77,
            callbacks=lambda *_: signal.raise_signal(number),
            **QUIET,
        )
    assert f"step 77. Resume with: symrl resume {tmp_path}" in capsys.readouterr().err
    assert signal.getsignal(number) is handler
    np.testing.assert_array_equal(
        weights(symrl.load(tmp_path).train(223, **QUIET)), weights(cartpole().train(300, **QUIET))
    )


def test_an_exception_from_the_environment_leaves_a_usable_agent_and_checkpoint(tmp_path, capsys):
    env = Counter(50, faults={6: lambda result: 1 / 0})
    agent = small("DDPG", env, warmup_steps=99)
    with pytest.raises(ZeroDivisionError):
        agent.train(20, run_dir=tmp_path, **QUIET)
    assert "env=...).train(15" in capsys.readouterr().err
    assert agent.steps == len(symrl.load(tmp_path).replay) == 5
    assert (agent.train(3, run_dir=tmp_path, **QUIET).steps, env.resets) == (8, 2)


def test_evaluation_is_repeatable_and_fair_to_a_vector_environment():
    agent = cartpole()
    assert agent.evaluate(3, seed=1).returns.tolist() == agent.evaluate(3, seed=1).returns.tolist()
    envs = gym.vector.SyncVectorEnv([lambda: Counter(1), lambda: Counter(9)])
    assert sorted(small("PGPE", Counter).evaluate(4, env=envs).returns) == [1, 1, 9, 9]


def test_evaluating_in_the_training_environment_restarts_its_episode():
    env = Counter(5)
    agent = small("DDPG", env, warmup_steps=99).train(2, **QUIET)
    agent.evaluate(1, env=env)
    batch = agent.train(2, **QUIET).replay.sample(50)
    assert (batch["next_obs"] - batch["obs"] == 1).all() and not env.closed


def test_output_that_is_no_terminal_gets_plain_lines(capsys):
    cartpole().train(50)
    lines = "policy: linear, 10 parameters\nPGPE on CartPole-v1  50/50 steps  return "
    assert capsys.readouterr().err.startswith(lines)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps"),
        ({"eval_evry": 5}, "Did you mean 'eval_every'"),
        ({"checkpoint_every": 5}, "run_dir"),
        ({"eval_env": "CartPole-v1"}, "spaces"),
        ({"callbacks": [3]}, "functions"),
    ],
)
def test_bad_options_are_refused_before_any_step(options, message):
    env = Counter()
    with pytest.raises(symrl.SymrlError, match=message):
        small("PGPE", env).train(**{"steps": 10} | options)
    assert env.actions == []


def test_calls_shorter_than_a_vector_step_add_up():
    agent = cartpole(n_envs=8)
    assert [agent.train(2, **QUIET).steps for _ in range(9)] == [8] * 4 + [16] * 4 + [24]


def test_divergence_does_not_displace_the_good_checkpoint(tmp_path):
    with pytest.raises(symrl.DivergenceError):
        cartpole(policy_lr=1e6).train(999, run_dir=tmp_path, keep_checkpoints=1, **QUIET)
    assert symrl.load(tmp_path).steps == 0
