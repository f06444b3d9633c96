import collections
import copy

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import ClipReward, TransformObservation, TransformReward
from minari.data_collector import EpisodeBuffer

import symrl
from symrl.experience.replay.goals import GoalFunction
from tests.envs import Line, small, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*no update yet")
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


@pytest.mark.parametrize("name", ["DDPG", "TD3", "SAC", "DQN"])
def test_every_kind_of_replay_agent_resumes_exactly(name, tmp_path):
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
    agent = symrl.SAC(SPEC, hindsight=4, compute_reward=FUNCTIONS["compute_reward"])
    [*walk(agent, 0, [0, 1], 1, (1, 0))]
    obs = Line().reset()[0]
    with pytest.raises(symrl.InvalidInputError, match=r"KeyError.*toll"):
        agent.observe(obs, [0], 0, obs, False, False)
    assert len(agent.replay) == 1


class Stairs(gym.Env):
    """Climbs one stair a step, for four. The goal's stair pays 1, less any cost in `info`."""

    observation_space, action_space = Line.observation_space, Line().action_space

    def __init__(self, goals=(40,), stops=False, falls_at=None):
        self.goals, self.stops, self.falls_at, self.episodes = goals, stops, falls_at, 0
        self.stairs = 8

    def reset(self, *, seed=None, options=None):
        self.x, self.goal = 0, self.goals[self.episodes % len(self.goals)]
        self.episodes += 1
        return self.observation(), self.info()

    def step(self, action):
        self.x += 1
        obs, info = self.observation(), self.info()
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
        is_end = (self.stops and self.x == self.goal) or self.x == self.falls_at
        return obs, float(reward), is_end, self.x == 4, info

    def observation(self):
        values = {"observation": self.x, "achieved_goal": self.x, "desired_goal": self.goal}
        return {key: np.float32([value]) for key, value in values.items()}

    def info(self):
        return {"is_success": self.x == self.goal, "is_top": self.x == 4, "goal": self.goal}

    def compute_reward(self, reached, wanted, info):
        return 1.0 * (abs(reached - wanted)[..., 0] < 0.5)


def stairs(base=Stairs, **methods):
    return type("Changed", (base,), methods)


def relabelled(agent, n_step=1, unit=1, zero=0):
    """The reward and discount of each (stair after the first step, goal), at a gamma of 0.5."""
    batch, found = agent.replay.sample(4000, gamma=0.5, n_step=n_step), {}
    places = (batch["obs"][key][:, 0] for key in ("achieved_goal", "desired_goal"))
    start, goal = (((x - zero) / unit).round().tolist() for x in places)
    for x, y, *outcome in zip(start, goal, batch["reward"], batch["discount"], strict=True):
        assert found.setdefault((x + 1, y), outcome) == outcome
    return found


def trained(env, steps=24, **options):
    agent = small("TD3", env, hindsight=4, warmup_steps=10**4, **options)
    return agent.train(steps, progress=False)


class StopsOnSuccess(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or info["is_success"], truncated, info


@pytest.mark.parametrize(
    "env",
    [
        lambda: Stairs((40, 2), stops=True, falls_at=3),
        lambda: StopsOnSuccess(stairs(compute_terminated=lambda *_: False)((40, 2), falls_at=3)),
        lambda: stairs(compute_terminated=lambda _, a, b, info: a[0] == info["goal"])(
            (40, 2), stops=True, falls_at=3
        ),
    ],
    ids=["no compute_terminated", "a wrapper", "one that reads the real goal"],
)
def test_a_goal_ends_relabelled_episodes_as_it_does_real_ones(env, tmp_path):
    agent = trained(env, 25)
    agent.save(tmp_path)
    for one in (agent, symrl.load(tmp_path, env=env)):
        found = relabelled(one)
        assert found == {(x, y): [x == y, 0 if x in (y, 3) else 0.5] for x, y in found}
        assert {(1, 1), (2, 3), (3, 40)} < found.keys()
        assert relabelled(one, n_step=3)[1, 2] == [0.5, 0]


def test_a_goal_that_ends_no_real_episode_ends_no_relabelled_one():
    found = relabelled(trained(lambda: Stairs((40, 3, 2), falls_at=3)))
    assert found == {(x, y): [x == y, 0 if x == 3 else 0.5] for x, y in found}


def test_a_reward_that_depends_on_the_goal_only_at_times():
    def at_the_top(self, reached, wanted, info):
        return float(info["is_top"] and reached[0] == wanted[0])

    found = relabelled(trained(lambda: stairs(compute_reward=at_the_top)((4, 40))))
    assert found == {(x, y): [x == y == 4, 0.5] for x, y in found}


class Rescales(gym.Wrapper):
    def rescaled(self, obs):
        return {key: value / self.unwrapped.stairs - 1 for key, value in obs.items()}

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return self.rescaled(obs), info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return self.rescaled(obs), 3 * reward, *rest


def observed(env, change):
    return TransformObservation(env, change, env.observation_space)


def tenth(obs):
    return {key: value / 10 for key, value in obs.items()}


@pytest.mark.parametrize(
    ("env", "unit", "zero", "rewards"),
    [
        (lambda: observed(Stairs(), tenth), 0.1, 0, (0, 1)),
        (lambda: observed(Rescales(Stairs()), tenth), 1 / 80, -0.1, (0, 3)),
        (lambda: ClipReward(TransformReward(Stairs(), lambda r: 9 * r - 2), -5, 5), 1, 0, (-2, 5)),
        (
            lambda: gym.wrappers.vector.TransformReward(
                gym.wrappers.vector.TransformObservation(SyncVectorEnv([Stairs] * 2), tenth),
                lambda rewards: 2 * rewards,
            ),
            *(0.1, 0, (0, 2)),
        ),
    ],
    ids=["goals", "a wrapper of one's own", "rewards", "vector"],
)
def test_wrappers_apply_to_relabelled_steps_too(env, unit, zero, rewards):
    agent = trained(env)
    found = relabelled(agent, unit=unit, zero=zero)
    assert found == {(x, y): [rewards[x == y], 0.5] for x, y in found} and len(found) == 14


def test_trying_the_wrappers_leaves_the_environment_alone():
    env = Rescales(Stairs())
    trained(env, 0)
    assert env.unwrapped.episodes == 0 and not hasattr(env.unwrapped, "x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda obs: {key: np.tanh(x) for key, x in obs.items()}, "Pass compute_reward="),
        (lambda obs: obs | {"desired_goal": obs["desired_goal"] / 2}, "Pass compute_reward="),
        (lambda obs: obs | {"observation": obs["desired_goal"]}, "in other keys"),
    ],
)
def test_a_wrapper_that_cannot_be_undone_is_refused_before_any_step(change, message):
    with pytest.raises(symrl.InvalidInputError, match=f"TransformObservation.*{message}"):
        trained(lambda: observed(Stairs(), change), 0)


def test_a_function_of_ones_own_speaks_of_what_the_agent_sees():
    env = observed(Stairs(), lambda obs: {key: x**2 for key, x in obs.items()})
    batch = trained(env, compute_reward=lambda a, b, _: a[0] == b[0]).replay.sample(99)
    is_reached = batch["next_obs"]["achieved_goal"] == batch["obs"]["desired_goal"]
    np.testing.assert_array_equal(batch["reward"], is_reached[:, 0])


class Taxed(Stairs):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - 0.5, *rest


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"compute_reward": lambda _, a, b, info: a[0] == info["goal"]}, "same for every goal"),
        ({"compute_reward": lambda self, a, b, _: -abs(a[0] - self.goal)}, "same for every goal"),
        ({"compute_reward": lambda self, a, b, _: (a[0] == b[0]) - self.x}, "that changes"),
        ({"compute_reward": lambda _, a, b, i: i["is_success"] - abs(a - b)[0]}, "real goal was"),
        ({"compute_terminated": lambda _, a, b, info: info["is_success"]}, "real goal was"),
        ({"compute_terminated": lambda _, a, b, info: a[0] > 1.5}, "did not terminate"),
        ({"compute_reward": lambda _, a, b, info: -abs(a - b)[0] // 2}, "compute_terminated="),
        ({"base": Taxed}, "paid -0.5, for which compute_reward gives 0"),
    ],
)
def test_functions_that_would_misjudge_other_goals_are_refused_in_the_first_episode(
    methods, message
):
    with pytest.raises(symrl.InvalidInputError, match=message):
        trained(lambda: stairs(**methods)(falls_at=4), 4)


def test_a_goal_that_rounding_moves_across_the_threshold_is_no_disagreement():
    agent = symrl.SAC(SPEC, hindsight=4, compute_reward=lambda a, b, _: abs(a - b)[0] > 0.25)
    obs = {"observation": [0], "achieved_goal": [1.0], "desired_goal": [1.25 + 1e-9]}
    agent.observe(obs, [0], 1, obs, False, False)
    assert len(agent.replay) == 1


class Tolled(Stairs):
    def info(self):
        return {"toll/paid": {"coins": self.x / 8}, "side": "left" if self.x < 3 else "right"}

    def compute_reward(self, reached, wanted, info):
        toll = info.get("toll/paid", {}).get("coins", 0) + info.get("fine", 0)
        return super().compute_reward(reached, wanted, info) - toll * (info.get("side") == "left")


def test_recorded_infos_reach_the_reward(tmp_path):
    env = stairs(Tolled, info=lambda self: Tolled.info(self) | ({"fine": 2} if self.x == 2 else {}))
    recording = small("PPO", env).record(2)
    recording.save(tmp_path / "steps.npz")
    assert recording[1]["info"]["toll/paid"]["coins"].tolist() == [1 / 8, 2 / 8, 3 / 8, 4 / 8]
    agents = [trained(env, 0).fit(data, 0) for data in (recording, tmp_path / "steps.npz")]
    agents.append(trained(env, 0))
    agents[-1].replay.extend(recording[0])
    for agent in agents:
        found, tolls = relabelled(agent), {1: 1 / 8, 2: 2.25, 3: 0, 4: 0}
        assert found == {(x, y): [(x == y) - tolls[x], 0.5] for x, y in found}
    agent, without = trained(env, 0), [{**episode, "info": {}} for episode in recording]
    with pytest.raises(symrl.InvalidInputError, match="recorded data"):
        agent.fit([recording[0], *without], 0)
    with pytest.raises(symrl.InvalidInputError, match="recorded data"):
        agent.replay.extend(without[0])
    assert len(agent.replay) == 0


def test_minaris_infos_reach_the_reward(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    kind = stairs(
        info=lambda self: {"toll": self.x / 8, "side": "left" if self.x < 3 else "right"},
        compute_reward=lambda _, a, b, i: (a[0] == b[0]) - i["toll"] * (i["side"] == "left"),
    )
    env = kind()
    steps = [env.reset(), *(env.step(0) for _ in range(4))]
    episode = EpisodeBuffer(
        observations=symrl.utils.nests.stack([step[0] for step in steps]),
        actions=np.zeros((4, 1), np.float32),
        rewards=[step[1] for step in steps[1:]],
        terminations=[False] * 4,
        truncations=[False, False, False, True],
        infos={key: [step[-1][key] for step in steps] for key in ("toll", "side")},
    )
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with pytest.warns(UserWarning):  # of all that it is not told
        minari.create_dataset_from_buffers("stairs-v0", [episode], **spaces)
    found = relabelled(trained(kind, 0).fit("stairs-v0", 0))
    assert found == {(x, y): [(x == y) - x / 8 * (x < 3), 0.5] for x, y in found}


def test_steps_from_before_hindsight_are_examined_too(tmp_path):
    def without(kind):
        agent = small("TD3", kind, warmup_steps=10**4).train(24, progress=False)
        agent.save(tmp_path)
        return agent.replay

    replay = without(Line)  # whose rewards need the infos
    with pytest.raises(symrl.InvalidInputError, match="stored without hindsight"):
        small("TD3", Line, hindsight=4, replay=replay)
    assert replay.hindsight is None
    with pytest.raises(symrl.CheckpointError, match="stored without hindsight"):
        symrl.load(tmp_path, env=Line, hindsight=4)
    assert not len(symrl.load(tmp_path, env=Line, hindsight=4, reset="replay").replay)

    without(stopping := lambda: Stairs(goals=(2, 40), stops=True))
    loaded = symrl.load(tmp_path, env=stopping, hindsight=4)
    assert relabelled(loaded) == relabelled(trained(stopping))
