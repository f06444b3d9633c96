"""Callbacks that change the environments, and environments that save themselves."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import symrl
from symrl.cli import main
from symrl.training.logs import read_metrics
from tests.envs import Counter, Levelled, small, weights

pytestmark = pytest.mark.filterwarnings("error:The resume is not exact")


class Batched(CartPoleVectorEnv):
    def get_state(self):
        return {name: getattr(self, name) for name in ("state", "steps", "prev_done", "gravity")}

    def set_state(self, state):
        vars(self).update(state)


class Spread(CartPoleVectorEnv):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.level = np.zeros(num_envs)


gym.register("Spread-v0", vector_entry_point=Spread)
gym.register("Batched-v0", vector_entry_point=Batched, max_episode_steps=9)


def limited():
    return gym.wrappers.TimeLimit(Levelled(), 7)


def idle(env, **options):
    """An agent that compiles no update."""
    return symrl.PGPE(env, episodes_per_update=1000, **options)


@pytest.mark.filterwarnings("ignore:.*no update yet")
@pytest.mark.parametrize("mode", ["id", "sync", "async"])
def test_attributes_are_read_called_set_and_saved(mode, tmp_path):
    def env():
        return "Levelled-v0" if mode == "id" else gym.make_vec("Levelled-v0", 2, mode)

    agent = idle(env(), n_envs=2)
    envs = agent.training_envs
    envs.set_attr("level", [3, 5])
    envs.set_attr("colour", "blue")
    with pytest.raises(symrl.InvalidInputError, match="Did you mean 'level'"):
        envs.set_attr("levle", 1)
    with pytest.raises(symrl.InvalidInputError, match="a value for each of 2"):
        envs.set_attr("level", [1, 2, 3])
    with pytest.raises(symrl.InvalidInputError, match="no method"):
        envs.call("level")
    with pytest.raises(symrl.UsageError, match="reset"):
        envs.call("reset")
    assert envs.call("promote", by=0) == envs.get_attr("level") == (3, 5)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, env=env()).training_envs
    assert loaded.get_attr("level") == (3, 5) and loaded.get_attr("colour") == ("blue", "blue")


def test_a_graph_environments_setting_is_one_for_all_copies():
    class Windy(type(gym.make("symrl/Pendulum-v1").unwrapped.graph_env)):
        wind = symrl.Setting([0, 0])

    envs = idle(env := Windy(), n_envs=2).training_envs
    envs.set_attr("wind", [1, 2])
    assert env.wind.tolist() == [1, 2] and np.shape(envs.get_attr("wind")) == (2, 2)


class Gusty(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.gusts = np.random.default_rng(0)

    def reward(self, reward):
        return reward + self.gusts.normal()

    def get_state(self):
        return {"gusts": [self.gusts]}

    def set_state(self, state):
        [self.gusts] = state["gusts"]


def wrapped():
    return gym.wrappers.ClipReward(Gusty(gym.wrappers.RecordEpisodeStatistics(limited())), -2, 2)


@pytest.mark.parametrize("env", ["Levelled-v0", limited, wrapped, "Batched-v0"])
def test_an_environment_with_a_state_resumes_exactly_level_included(env, tmp_path):
    def curriculum(agent, row):
        if env == "Batched-v0":
            agent.training_envs.set_attr("gravity", row["steps"] // 10)
        elif row["steps"] % 10 == 0:
            agent.training_envs.call("promote")

    def train(agent, steps):
        return agent.train(steps, progress=False, log_every=10, callbacks=curriculum)

    whole, cuts = small("PPO", env, n_envs=2), [34, 42]
    for cut in cuts:
        train(whole, cut - whole.steps).save(tmp_path / str(cut))
    train(whole, 100 - whole.steps)
    for cut in cuts:
        loaded = train(symrl.load(tmp_path / str(cut), env=env), 100 - cut)
        np.testing.assert_array_equal(weights(loaded), weights(whole))


@pytest.mark.filterwarnings("ignore:.*no update yet")
def test_another_task_begins_at_its_own_level(tmp_path):
    agent = idle("Levelled-v0").train(3, progress=False)
    agent.training_envs.set_attr("level", 4)
    agent.save(tmp_path)
    assert symrl.load(tmp_path, n_envs=2).training_envs.get_attr("level") == (4, 4)
    assert symrl.load(tmp_path, env_kwargs={"level": 2}).training_envs.get_attr("level") == (2,)


@pytest.mark.filterwarnings("ignore:.*no update yet")
def test_what_get_state_leaves_out_is_named(tmp_path):
    class Forgetful(Levelled):
        def get_state(self):
            return {"place": self.place, "wind": self.wind}

    agent = idle(env := Forgetful()).train(3, progress=False)
    env.promote()
    agent.save(tmp_path)
    with pytest.warns(match="Forgetful.level"):
        symrl.load(tmp_path, env=Forgetful).train(1, progress=False)


@pytest.mark.filterwarnings("ignore:.*no update yet")
def test_the_metrics_of_callbacks_are_logged(tmp_path):
    def by_assignment(agent, row):
        row["assigned"] = 2

    idle("Levelled-v0").train(
        14,
        run_dir=tmp_path,
        progress=False,
        callbacks=[by_assignment, lambda agent, row: {"level": np.int64(3), "steps": 1}],
        on_episode=lambda agent, episode: {"so_far": agent.steps},
    )
    (row,) = read_metrics(tmp_path / "metrics.csv")
    expected = {"steps": 14, "assigned": 2, "level": 3, "callback/steps": 1, "so_far": 10.5}
    assert row.items() >= expected.items()


@pytest.mark.filterwarnings("ignore:.*no update yet")
@pytest.mark.parametrize("is_instance", [True, False])
def test_one_robot_is_evaluated_between_its_episodes(is_instance, tmp_path):
    class Robot(Counter):
        starts, made = [], 0

        def __init__(self):
            super().__init__(length=7)
            Robot.made += 1

        def reset(self, **options):
            result = super().reset(**options)
            self.starts.append(self.np_random.random())
            return result

    lengths, options = [], {} if is_instance else {"eval_in_place": True}
    idle(Robot() if is_instance else Robot).train(
        33,
        run_dir=tmp_path,
        eval_every=10,
        eval_episodes=1,
        progress=False,
        on_episode=lambda agent, episode: lengths.append(episode["length"]),
        **options,
    )
    assert Robot.made == 1 and lengths == [7] * 4 and (tmp_path / "best").exists()
    rows = read_metrics(tmp_path / "metrics.csv")
    assert [row["steps"] for row in rows if "eval_return" in row] == [14, 21, 33]
    assert len(Robot.starts) == 8 and len({*Robot.starts}) == 6  # only evaluations start alike


@pytest.mark.filterwarnings("ignore:.*no update yet")
def test_the_command_line_does_not_resume_a_run_without_its_curriculum(tmp_path, capsys):
    def promote(agent, row):
        agent.training_envs.call("promote")

    idle("Levelled-v0").train(5, run_dir=tmp_path, callbacks=promote, progress=False)
    assert main(["resume", str(tmp_path), "--steps", "5"]) == 1
    assert "has a curriculum" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*no update yet")
def test_a_class_keeps_its_keywords_and_its_level_unless_they_change(tmp_path):
    def level(**task):
        return symrl.load(tmp_path, **task).training_envs.get_attr("level")[0]

    idle(Levelled, env_kwargs={"level": 2}).save(tmp_path)
    assert level(env=Levelled) == 2
    agent = idle(Levelled, env_kwargs={"level": 2}).train(3, progress=False)
    agent.training_envs.set_attr("level", 3)
    agent.training_envs.call("promote")
    agent.save(tmp_path)
    symrl.load(tmp_path).save(tmp_path)
    assert level(env=Levelled) == 4
    with pytest.warns(match="not exact"):
        assert level(env=Levelled, env_kwargs={"level": 7}) == 7 and level(env=Levelled(9)) == 9


@pytest.mark.filterwarnings("ignore:.*no update yet")
def test_evaluations_follow_the_level_and_a_resumed_run_keeps_them(tmp_path):
    agent = idle("Levelled-v0").train(7, run_dir=tmp_path, eval_every=7, progress=False)
    easy = agent.evaluate(3).mean
    agent.training_envs.set_attr("level", 10)
    assert agent.evaluate(3).mean == pytest.approx(10 * easy, rel=0.5)
    agent.train(7, run_dir=tmp_path, progress=False)
    assert symrl.load(tmp_path / "best").steps == 14


@pytest.mark.filterwarnings("ignore:.*no update yet")
def test_a_get_state_that_fails_does_not_cost_the_checkpoint(tmp_path):
    agent = idle(env := Levelled(level=3)).train(3, progress=False)
    agent.save(tmp_path)
    del env.place
    with pytest.warns(match="get_state cannot be saved"):
        agent.save(tmp_path)
    with pytest.warns(match="not exact"):
        assert symrl.load(tmp_path, env=Levelled()).training_envs.get_attr("level") == (3,)


@pytest.mark.filterwarnings("ignore:.*no update yet")
def test_a_batched_simulator_loads_with_another_number_of_copies(tmp_path):
    idle("Batched-v0", n_envs=4).train(8, progress=False).save(tmp_path)
    assert symrl.load(tmp_path, n_envs=2).train(8, progress=False).steps == 16


def test_a_value_for_each_copy_is_repeated_for_more_copies(tmp_path):
    agent = idle("Spread-v0", n_envs=2)
    agent.training_envs.set_attr("level", np.array([1, 2]))
    agent.save(tmp_path)
    assert symrl.load(tmp_path, n_envs=3).training_envs.get_attr("level")[0].tolist() == [1, 2, 1]


def test_evaluating_in_place_needs_one_environment():
    train = functools.partial(idle("Levelled-v0", n_envs=2).train, 5, eval_in_place=True)
    with pytest.raises(symrl.InvalidInputError, match="needs one environment"):
        train()
    with pytest.raises(symrl.InvalidInputError, match="contradicts eval_env"):
        train(eval_env="Levelled-v0")
    with pytest.raises(symrl.InvalidInputError, match="would cut the episodes"):
        idle(gym.make_vec("Levelled-v0", 2)).train(5, eval_every=2)


def test_an_id_with_only_a_vector_entry_point_trains_in_thousands_of_copies():
    agent = symrl.PPO("batched-v0", n_envs=5000, epochs=1, hidden=(8,), batch_size=4000)
    assert agent.config.rollout_steps == 16
    assert agent.training_envs.get_attr("num_envs")[0] == 5000
    assert agent.train(90_000, progress=False).updates == 1 and agent.evaluate(2).lengths.max() <= 9
    assert idle("Batched-v0", env_kwargs={"num_envs": 3}).config.n_envs == 3
