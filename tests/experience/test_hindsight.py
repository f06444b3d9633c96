import collections
import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import TransformReward

import symrl
from symrl.experience.replay.goals import GoalFunction
from tests.envs import SMALL, Line, is_off_policy, small, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SPEC = symrl.EnvSpec.from_env(Line())
FUNCTIONS = {k: getattr(Line(), k) for k in ("compute_reward", "compute_terminated")}


def walk(agent, worker, places, goal, end):
    """Reports one step at a time. `end` is the last one's terminated and truncated."""
    for count in range(len(places) - 1):
        obs, next_obs = (
            {"observation": [10 * worker + n], "achieved_goal": [places[n]], "desired_goal": [goal]}
            for n in (count, count + 1)
        )
        info, flags = {"toll": (count + 1) / 8}, end if count == len(places) - 2 else (False, False)
        reward = (places[count + 1] == goal) - info["toll"]
        yield agent.observe(obs, [0], reward, next_obs, *flags, worker=worker, info=info)


def drawn(agent, n_step):
    """The share of each (step, goal, reward, discount, following step)."""
    batch = agent.replay.sample(10_000, blocks=4, gamma=0.5, n_step=n_step)
    obs, next_obs = batch["obs"], batch["next_obs"]
    np.testing.assert_array_equal(obs["desired_goal"], next_obs["desired_goal"])
    columns = obs["observation"], obs["desired_goal"], batch["reward"], batch["discount"]
    rows = zip(*(x.ravel().tolist() for x in (*columns, next_obs["observation"])), strict=True)
    return {row: count / 40_000 for row, count in collections.Counter(rows).items()}


def test_relabelled_steps_against_worked_numbers(tmp_path):
    options = {"hindsight": 3, "replay_recency": 0, "replay_capacity": 4, "warmup_steps": 99}
    agent = symrl.SAC(SPEC, **options, **FUNCTIONS)
    arrives, falls = walk(agent, 0, [0, 1, 2, 3], 3, (1, 0)), walk(agent, 1, [0, 5, 6], 9, (1, 0))
    for steps in (arrives, falls, arrives, falls, arrives):  # the first is overwritten
        next(steps)
        agent.replay.sample(1)
    one_step = {
        (1, 2, 0.75, 0, 2): 3,
        (1, 3, -0.25, 0.5, 2): 3 + 2,
        (2, 3, 0.625, 0, 3): 6 + 2,
        (10, 5, 0.875, 0, 11): 3,
        (10, 6, -0.125, 0.5, 11): 3,
        (10, 9, -0.125, 0.5, 11): 2,
        (11, 6, 0.75, 0, 12): 6,
        (11, 9, -0.25, 0, 12): 2,
    }
    two_steps = {row: n for row, n in one_step.items() if row[3] == 0} | {
        (1, 3, -0.25 + 0.625 / 2, 0, 3): 5,
        (10, 6, -0.125 + 0.75 / 2, 0, 12): 3,
        (10, 9, -0.125 - 0.25 / 2, 0, 12): 2,
    }
    agent.save(tmp_path)
    with pytest.raises(symrl.MissingCodeError, match="pass it as compute_reward="):
        symrl.load(tmp_path)
    for one in (agent, copy.deepcopy(agent), symrl.load(tmp_path, replay_capacity=9, **FUNCTIONS)):
        for n_step, expected in {1: one_step, 2: two_steps}.items():
            shares = {row: n / 32 for row, n in expected.items()}
            assert drawn(one, n_step) == pytest.approx(shares, abs=0.01)


@pytest.mark.parametrize(("goal", "discount"), [(2, 0.5), (9, 0)])
def test_only_an_end_that_the_goal_caused_is_lifted(goal, discount):
    ends = {"compute_terminated": lambda reached, wanted, info: wanted[0] == 2}
    agent = symrl.SAC(SPEC, hindsight=1000, **FUNCTIONS | ends)
    [*walk(agent, 0, [0, 1], goal, (1, 0))]
    assert drawn(agent, 1)[0, 1, 0.875, discount, 1] > 0.99


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, info: np.linalg.norm(a - b, axis=-1),
        lambda a, b, info: np.linalg.norm(a - b),
        lambda a, b, info: np.hypot(a[0] - b[0], a[1] - b[1]),  # two rows give two wrong numbers
        lambda a, b, info: np.hypot(*(a - b)[:, :2].T)[:, None],
        lambda a, b, info: np.linalg.norm(a - b, axis=-1) * info["one"],
    ],
    ids=["vectorised", "whole norm", "indexing", "only batches", "info"],
)
def test_functions_may_be_vectorised_or_not(function):
    wrapped, reached = GoalFunction("f", function), np.array([[3.0, 4], [5, 12]])
    for _ in range(2):
        np.testing.assert_allclose(wrapped(reached, 0 * reached, [{"one": 1}] * 2), [5, 13])


@pytest.mark.parametrize("name", [name for name in SMALL if is_off_policy(name)])
def test_every_replay_agent_resumes_exactly(name, tmp_path):
    options = {"n_envs": 2, "n_step": 2, "replay_capacity": 25, "normalize_rewards": True}
    options |= {"env_kwargs": {"is_discrete": name == "DQN"}, "replay_priority": len(name) % 2 / 2}
    agent, rows = small(name, "Line-v0", hindsight=4, **options), []
    agent.train(46, progress=False, eval_every=46, callbacks=lambda _, row: rows.append(row))
    agent.save(tmp_path)
    ends = [weights(one.train(30, progress=False)) for one in (agent, symrl.load(tmp_path))]
    assert ends[0].tobytes() == ends[1].tobytes()
    assert rows[0]["success_rate"] == rows[0]["info/is_success"] and "eval_success_rate" in rows[0]


def test_the_statistics_cover_the_relabelled_goals():
    agent = symrl.XQC(SPEC, hindsight=4, normalize_observations=True, **FUNCTIONS)
    [*walk(agent, 0, [0, 1, 2], 50, (0, 1))]
    assert agent.policy.normalizer.get_state()["variance"][1] > 400


def test_gymnasium_robotics_and_environments_in_other_processes():
    maze = small("SAC", "gymnasium_robotics:PointMaze_UMaze-v3", hindsight=4)
    batch = maze.train(40, progress=False).replay.sample(256)
    gap = batch["next_obs"]["achieved_goal"] - batch["obs"]["desired_goal"]
    np.testing.assert_array_equal(batch["reward"], np.linalg.norm(gap, axis=1) <= 0.45)
    assert 0.7 < batch["reward"].mean() < 0.9 and maze.evaluate(1).success_rate == 0
    envs = AsyncVectorEnv([Line], context="spawn")
    assert small("TD3", envs, hindsight=4).train(20, progress=False).updates
    envs.close()


def test_what_is_lacking_is_named():
    smoothing = symrl.GaussianSmoothing(symrl.ReplayBuffer(9), 1)
    for env, options, message in [
        ("Pendulum-v1", {}, "lacks achieved_goal and desired_goal"),
        (SPEC, {}, "no environment to ask: pass compute_reward="),
        (Line, {"replay": smoothing}, "Smoothing would apply"),
    ]:
        with pytest.raises(symrl.InvalidInputError, match=message):
            symrl.SAC(env, hindsight=4, **options)
    with pytest.raises(symrl.InvalidInputError, match="no use for a compute_reward"):
        symrl.SAC(SPEC, **FUNCTIONS)
    with pytest.warns(UserWarning, match="does not give the rewards"):
        symrl.SAC(TransformReward(gym.make("Line-v0"), abs), hindsight=4).train(1, progress=False)
    agent = symrl.SAC(SPEC, hindsight=4, compute_reward=FUNCTIONS["compute_reward"])
    with pytest.warns(UserWarning, match="no compute_terminated"):
        [*walk(agent, 0, [0, 1], 1, (1, 0))]
    obs = Line().reset()[0]
    with pytest.raises(symrl.InvalidInputError, match=r"KeyError.*toll"):
        agent.observe(obs, [0], 0, obs, False, False)
    assert len(agent.replay) == 1
