"""`record`, `imitate` and `fit`."""

import csv

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import symrl
from symrl.cli import main
from symrl.graphs import initializers
from symrl.plots import curves
from tests.envs import (
    BUILDS,
    SPEC,
    UNIT,
    Bandit,
    Choosy,
    Counter,
    Line,
    small,
    task_of,
    weights,
)

SHORT = {"env_kwargs": {"max_episode_steps": 9}}


def steps(rows=6, **changes):
    obs = np.arange(3.0 * rows + 3).reshape(-1, 3)
    data = {"obs": obs[:-1], "next_obs": obs[1:], "action": np.zeros((rows, 2))}
    return data | {"reward": np.ones(rows), "terminated": np.zeros(rows)} | changes


@pytest.mark.parametrize("name", ["DDPG", "PPO"])
def test_imitate_leaves_the_policys_rate_alone(name):
    agent = small(name, SPEC, policy_lr=0.25).imitate(steps(), 1, progress=False)
    assert agent.policy.updater.optimizer.learning_rate == 0.25


def test_a_recording_has_the_episodes_of_an_evaluation():
    agent = small("DDPG", lambda: Counter(3, terminates=True))
    recording = agent.record(2)
    assert len(recording) == 2 and recording.returns.tolist() == [3, 3]
    assert (
        recording["next_obs"][:, 0].tolist() == [1, 2, 3] * 2 and not recording["truncated"].any()
    )
    np.testing.assert_allclose(recording[1]["action"], agent.predict([[0], [1], [2]]), atol=1e-7)
    assert recording[:1]["terminated"].tolist() == [False, False, True]


@pytest.mark.parametrize("name", BUILDS)
def test_any_agent_clones_and_trains_on_from_there(name, tmp_path):
    is_choice = name == "DQN" or name in ("PPO", "PGPE")
    env = Counter(
        4, action_space=spaces.Discrete(2, start=3) if is_choice else spaces.Box(0, 8, (1,))
    )
    obs = np.tile(np.arange(4.0), 16)[:, None]
    action = 3 + (obs[:, 0] > 1) if is_choice else 2 + obs
    agent = small(name, lambda: env, normalize_observations=True, hidden=(16,))
    agent.imitate({"obs": obs, "action": action}, 300, learning_rate=0.03, progress=False)
    np.testing.assert_allclose(agent.predict(obs), action, atol=0.1)
    assert agent.policy.normalizer.mean == [1.5] and agent.policy.updater.count == agent.steps == 0
    if name in ("DDPG", "TD3"):
        np.testing.assert_array_equal(agent.target_policy.predict(obs), agent.predict(obs))
        agent.save(tmp_path)
        symrl.load(tmp_path, env=env, exploration_noise=0).train(4, progress=False)
        np.testing.assert_allclose(env.actions, action[:4], atol=0.1)  # no random warm-up
    assert agent.train(32, progress=False).updates > 0


def shown(action, rows=32):
    return {"obs": np.ones((rows, 1)), "action": np.full((rows, *np.shape(action)), action)}


@pytest.mark.parametrize("name", ["DDPG", "TD3", "SAC", "DQN", "REDQ"])
def test_training_holds_a_cloned_policy_at_first_and_then_improves_on_it(name, tmp_path):
    """The teacher is wrong, so nothing but the guidance can keep the pupil with it."""
    space, taught, best = (spaces.Discrete(2), 0, 1) if name == "DQN" else (UNIT, [-0.5], 0.5)
    options = {"guided_updates": 2000, "hidden": (16,), "batch_size": 32, "policy_lr": 0.01}
    agent = small(name, Bandit(space, best), **options)
    agent.imitate(shown(taught), 300, progress=False).save(tmp_path)
    agent = type(agent).load(tmp_path, env=Bandit(space, best))
    assert agent.train(400, progress=False).predict([1]) == pytest.approx(taught, abs=0.15)
    assert agent.train(3000, progress=False).predict([1]) == pytest.approx(best, abs=0.3)


@pytest.mark.parametrize("covariance", ["fixed", "diagonal"])
def test_pgpe_searches_near_a_cloned_policy_and_improves_on_it(covariance, tmp_path):
    agent = symrl.PGPE(Bandit(UNIT, 0.5), hidden=(32, 32), covariance=covariance)
    agent.imitate(shown([-0.5]), 100, progress=False).save(tmp_path)
    agent = symrl.load(tmp_path, env=(env := Bandit(UNIT, 0.5)))
    assert agent.train(20, progress=False).predict([1]) == pytest.approx(-0.5, abs=0.3)
    assert np.abs(np.array(env.actions) + 0.5).mean() < 0.15
    assert agent.train(2000, progress=False).predict([1]) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("name", ["TD3", "XQC", "DQN"])
def test_a_resume_is_exact_while_demonstrations_guide_and_after(name, tmp_path):
    agent = small(name, task_of(name), guided_updates=50, **SHORT)
    agent.imitate(agent.record(2), 2, progress=False).train(20, progress=False).save(tmp_path)
    resumed = symrl.load(tmp_path).train(50, progress=False)
    assert weights(resumed).tobytes() == weights(agent.train(50, progress=False)).tobytes()


def test_a_narrow_replay_does_not_drag_a_cloned_policys_batch_norm_away():
    obs = np.linspace(0, 20, 64)[:, None]
    agent = small("XQC", Bandit(UNIT, 0), policy_lr=1e-5)
    before = agent.imitate({"obs": obs, "action": obs / 20 - 0.5}, 300, progress=False).predict(obs)
    np.testing.assert_allclose(agent.train(200, progress=False).predict(obs), before, atol=0.05)


def test_a_rollout_does_not_shift_the_inputs_of_a_policy_cloned_from_few_rows():
    obs = np.linspace(0, 4, 16)[:, None]
    agent = small("PPO", Counter(16), policy_lr=0)
    before = agent.imitate({"obs": obs, "action": obs / 4 - 0.5}, 300, progress=False).predict(obs)
    np.testing.assert_allclose(agent.train(64, progress=False).predict(obs), before, atol=0.02)


def test_two_fits_equal_one_as_the_demonstrations_let_go():
    def cloned():
        return small("DDPG", SPEC, guided_updates=6).imitate(steps(), 2, progress=False)

    once, twice = cloned(), cloned()
    start = once.policy.get_parameters_flat()
    once.fit(steps(), 12, progress=False)
    twice.fit(steps(), 3, progress=False).fit(steps(), 9, progress=False)
    assert weights(once).tobytes() == weights(twice).tobytes()
    assert (once.policy.get_parameters_flat() != start).any()


def test_cloning_fits_few_rows_by_default():
    obs = np.linspace(-1, 1, 200)[:, None]
    agent = symrl.PPO(symrl.EnvSpec(UNIT, UNIT))
    agent.imitate({"obs": obs, "action": np.sin(6 * obs)}, progress=False)
    assert np.abs(agent.predict(obs) - np.sin(6 * obs)).mean() < 0.03


@pytest.mark.parametrize(("options", "strays"), [({}, 0.01), ({"epsilon": 0.6}, 0.3)])
def test_a_cloned_dqn_acts_as_it_was_taught_unless_told_to_explore(options, strays):
    env = Bandit(spaces.Discrete(2), 0)
    agent = symrl.DQN(env, hidden=(4,), updates_per_step=0, **options)
    agent.imitate(shown(0), 50, progress=False).train(600, progress=False)
    assert np.mean(env.actions) == pytest.approx(strays, abs=0.08)


def test_after_fit_there_is_no_warm_up(tmp_path):
    agent = small("TD3", "Pendulum-v1", warmup_steps=500, **SHORT)
    agent.fit(agent.record(2), 3, progress=False).save(tmp_path)
    assert symrl.load(tmp_path).train(20, progress=False).updates == 23
    assert symrl.load(tmp_path, reset="replay").train(20, progress=False).updates == 3


def test_fit_takes_its_data_again_only_once_some_has_left_a_full_replay(tmp_path):
    agent = small("TD3", "Pendulum-v1", replay_capacity=20, updates_per_step=0, **SHORT)
    data = agent.train(30, progress=False).record(1)
    agent.fit(data, 0, progress=False).save(tmp_path)
    whole = symrl.load(tmp_path).fit(data, 6, progress=False)
    agent.fit(data, 2, progress=False).fit(data, 4, progress=False)
    assert weights(agent).tobytes() == weights(whole).tobytes()
    for more, taken in [(11, 0), (1, 9)]:
        before = agent.train(more, progress=False).replay.added
        assert agent.fit(data, 0, progress=False).replay.added - before == taken


@pytest.mark.parametrize("sigma", [None, 1])
def test_fit_takes_its_data_again_after_the_replay_was_cleared(sigma):
    replay = symrl.ReplayBuffer(1000)
    replay = symrl.GaussianSmoothing(replay, sigma) if sigma else replay
    agent = small("TD3", "Pendulum-v1", replay=replay, updates_per_step=0, **SHORT)
    data = agent.record(1)
    for clears, taken in [(False, 9), (False, 0), (True, 9), (False, 0)]:
        if clears:
            replay.clear()
        before = agent.train(18, progress=False).replay.added
        assert agent.fit(data, 0, progress=False).replay.added - before == taken


@pytest.mark.parametrize(
    "way", ["extend", "add", "given", "assigned", "smoothed", "saved", "reset"]
)
def test_steps_reach_the_normalisers_once_however_they_enter_the_replay(way, tmp_path):
    data = steps(40, reward=np.full(40, 100.0), terminated=np.arange(40) % 10 == 9)
    data["truncated"] = np.zeros(40, bool)
    replay = symrl.ReplayBuffer(1000)
    replay = symrl.GaussianSmoothing(replay, 1) if way == "smoothed" else replay
    if way == "given":
        replay.extend(data)
    agent = small("TD3", SPEC, replay=replay, normalize_rewards=True)
    if way == "reset":
        agent.save(tmp_path)
        agent = symrl.load(tmp_path, reset="replay")
    if way == "assigned":
        agent.replay = symrl.ReplayBuffer(500)
    if way == "add":  # from four workers in turn
        for row in np.arange(40).reshape(4, 10).T.ravel():
            agent.replay.add({key: x[row] for key, x in data.items()}, int(row) // 10)
    elif way != "given":
        agent.replay.extend(data)
    if way == "saved":
        agent.save(tmp_path)
        agent = symrl.load(tmp_path)
    fitted = small("TD3", SPEC, normalize_rewards=True).fit(data, 0, progress=False)
    for one in (agent, agent, fitted, fitted):
        one.observe(data["obs"][0], [0, 0], 1, data["obs"][1], True, False)
    state = agent.policy.normalizer.get_state()
    assert state["count"] == 42
    np.testing.assert_allclose(state["mean"], data["obs"].mean(axis=0), rtol=0.06)
    assert agent.reward_scale == pytest.approx(fitted.reward_scale, rel=1e-4)


def test_what_a_replay_of_ones_own_holds_reaches_the_normaliser():
    class Own:
        def __init__(self, inner):
            self.inner, self.add, self.sample = inner, inner.add, inner.sample

        def __len__(self):
            return len(self.inner)

    inner = symrl.ReplayBuffer(1000)
    inner.extend(steps(900, truncated=np.zeros(900, bool)))
    normalizer = small("TD3", SPEC, replay=Own(inner)).policy.normalizer
    assert normalizer.count == 900 and normalizer.mean == pytest.approx([1350] * 3, rel=0.1)


def test_td3_bc_against_worked_numbers():
    spec = symrl.EnvSpec(UNIT, spaces.Box(-2, 2, (1,)))

    def line(params, obs, action):
        return action * params.get("slope", (), initializers.constant(3)) - 10

    policy = symrl.DeterministicMLPPolicy(spec, hidden=()).define_exe(symrl.SGD(1))
    critic = symrl.ContinuousMLPQ(spec, network=line).define_exe(symrl.SGD(0))
    agent = symrl.TD3(spec, policy=policy, critic=critic, bc_weight=0.4)
    zeros = np.zeros((2, 1))
    agent.learn(obs=zeros, action=[[-2], [1]], reward=[0, 0], next_obs=zeros, terminated=[1, 1])
    # At a = 2 tanh(b) = 0: Q has size 10 and slope 6, and the unit actions have mean -0.25.
    assert policy.params["out_bias"] == pytest.approx([6 / 10 - 0.4 * 2 * 0.25])


@pytest.mark.parametrize("name", ["TD3", "XQC", "DQN"])
def test_fit_logs_saves_and_resumes_exactly(name, tmp_path):
    def make():
        return small(name, task_of(name), normalize_rewards=True, **SHORT)

    data, options = make().record(3), {"progress": False, "run_dir": tmp_path, "eval_every": 10}
    make().fit(data, 13, eval_episodes=1, **options)
    resumed, whole = (
        symrl.load(tmp_path).fit(data, 7, **options),
        make().fit(data, 20, progress=False),
    )
    assert weights(resumed).tobytes() == weights(whole).tobytes()
    assert (resumed.steps, resumed.updates, len(resumed.replay)) == (0, 20, len(data["reward"]))
    with (tmp_path / "metrics.csv").open() as file:
        assert [row["steps"] for row in csv.DictReader(file) if row["eval_return"]] == ["10", "20"]
    with pytest.raises(symrl.StorageError, match="another run"):
        resumed.train(5, run_dir=tmp_path)
    assert resumed.train(20, progress=False).updates > 20


def test_fit_draws_uniformly_and_sums_only_steps_that_follow_each_other():
    data = {key: x[[0, 1, 3, 4, 5]] for key, x in steps(reward=np.arange(6.0)).items()}
    data["truncated"] = [0, 0, 1, 0, 0]

    class Watching(symrl.TD3):
        def update(self, ctx, batch):
            return {"drawn": batch["obs"][:, 0]}

    rows, agent = [], Watching(SPEC, batch_size=4000)
    agent.fit(data, 1, progress=False, callbacks=lambda _, row: rows.append(row))
    assert rows[0]["drawn"] == pytest.approx(7.8, abs=0.3) and agent.replay.recency == 1
    batch = agent.replay.sample(500, gamma=1, n_step=3)
    sums = dict(zip(batch["obs"][:, 0] / 3, batch["reward"], strict=True))
    assert sums == {0: 1, 1: 1, 3: 3, 4: 9, 5: 5} and agent.policy.normalizer.count >= 4


@pytest.mark.parametrize("env", [Choosy, lambda: Choosy("obs"), lambda: Line(is_discrete=True)])
def test_every_form_of_the_data_gives_the_same_agent(env, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    options = {"action_masks": not isinstance(env(), Line)}
    recording = small("DQN", env, **options).record(2)
    recording.save(tmp_path / "steps.npz")

    def timeline(episode, name):
        last = symrl.utils.nests.apply(lambda leaf: leaf[-1:], episode[f"next_{name}"])
        return symrl.utils.nests.concatenate([episode[name], last])

    buffers = [
        EpisodeBuffer(
            observations=timeline(x, "obs"),
            actions=x["action"],
            rewards=x["reward"],
            terminations=x["terminated"],
            truncations=x["truncated"],
            infos={"action_mask": timeline(x, "action_mask")} if "action_mask" in x else {},
        )
        for x in recording
    ]
    with pytest.warns(UserWarning):  # of all that it is not told
        sizes = {name: getattr(env(), name) for name in ("observation_space", "action_space")}
        dataset = minari.create_dataset_from_buffers("own/steps-v0", buffers, **sizes)
    names = {"obs": "observations", "terminated": "terminals", "truncated": "timeouts"}
    arrays = {names.get(key, key): recording[key] for key in recording[0]}
    forms = recording, arrays, tmp_path / "steps.npz", dataset, "own/steps-v0"
    agent = small("DQN", env, **options)
    agent.save(tmp_path / "start")
    with symrl.eager():
        fitted = (symrl.load(tmp_path / "start").fit(x, 1, progress=False) for x in forms)
        assert len({weights(one).tobytes() for one in (*fitted, agent)}) == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (steps(reward=[1, 1, 1, 1, np.nan, 1]), "reward, row 4: .*finite"),
        (steps(action=np.eye(6, 2, -3) * 2), "action lies outside .* in row 3"),
        (steps(next_obs=[[0] * 3] * 5 + [[0] * 2]), r"next_obs, row 5: .*shape \(3,\)"),
        (steps(obs=np.zeros((6, 4))), r"obs, row 0: .*got \(4,\)"),
        ([steps(), steps(terminated=[0, 2] * 3)], "Episode 1 .*terminated, row 1"),
        (steps(reward=[1]), "'reward': 1"),
        ({"obs": steps()["obs"], "action": np.zeros((6, 2))}, "has no next_obs"),
        (steps(actions=0), "action twice"),
        (steps(1001), "replay_capacity is 1,000"),
        ([], "no steps"),
        (3, "must be a recording"),
        ("nobody/nothing-v0", "minari download"),
        ("absent.npz", "Cannot read"),
    ],
)
def test_data_that_does_not_fit_is_refused_and_leaves_nothing(data, message, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    agent = small("TD3", SPEC)
    with pytest.raises(symrl.SymrlError, match=message):
        agent.fit(data, 1)
    assert len(agent.replay) == agent.policy.normalizer.count == 0


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small("PPO", "Pendulum-v1", **SHORT).save("teacher")
    task = "Pendulum-v1 --data steps.npz --hidden 4 --env-kwargs max_episode_steps=9"
    for command in [
        "eval teacher --episodes 2 --record steps.npz",
        f"imitate ppo {task} --epochs 2 --cloning-batch-size 4 --out cloned",
        "train --from cloned --steps 9 --out on",
        f"fit td3 {task} --bc-weight 0.4 --updates 8 --out fitted",
        "resume fitted --steps 4",
        "fit --from fitted --data steps.npz --updates 3 --out further",
    ]:
        assert main(command.split()) == 0, capsys.readouterr().err
    assert [symrl.load(run).updates for run in ("fitted", "further")] == [12, 15]
    assert len(curves.group_runs(curves.find_runs(["fitted", "further"]))) == 2
    assert main(["eval", "further", "--latest"]) == 0 and "update 15" in capsys.readouterr().out
    assert main(f"fit ppo {task} --updates 8 --out no".split()) == 1
    assert "Use imitate" in capsys.readouterr().err and not (tmp_path / "no").exists()
