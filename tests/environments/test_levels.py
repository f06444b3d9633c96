"""However the level of a task is changed, checkpoints keep it and evaluations follow it."""

import dataclasses
import enum

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl.cli import main
from tests.environments.graphs import Drift

pytestmark = pytest.mark.filterwarnings("ignore:.*no update yet", "ignore:The resume is not exact")


class Paid(Drift):
    """An episode is one step, and returns `bonus` plus `wind`."""

    max_episode_steps = 1

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def transition(self, ctx, state, action):
        return state, self.bonus + self.wind, False

    def promote(self, by):
        self.bonus += by


class PaidInPython(gym.Env):
    observation_space, action_space = Drift.observation_space, Drift.action_space
    bonus, seen = 0.0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.seen += 1
        return np.zeros(2, np.float32), self.bonus, True, False, {}

    def promote(self, by):
        self.bonus += by

    def promote_veterans(self):
        self.bonus += self.seen > 0

    def count_from(self, start):
        self.seen = start


gym.register("PaidInPython-v0", PaidInPython)
STACKED = {"wrappers": ["FrameStackObservation(2)"]}


def idle(env, **options):
    return symrl.PGPE(env, episodes_per_update=1000, n_envs=2, **options)


@pytest.mark.parametrize("how", ["set_attr", "call"])
@pytest.mark.parametrize(
    ("make", "options"),
    [(Paid, {}), (Paid, STACKED), (lambda: Paid, STACKED), (lambda: PaidInPython, {})],
    ids=["graph", "wrapped instance", "wrapped class", "gymnasium"],
)
def test_a_level_is_evaluated_and_saved(make, options, how, tmp_path):
    agent = idle(make(), **options)
    getattr(agent.training_envs, how)({"set_attr": "bonus", "call": "promote"}[how], 3.0)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, env=make())
    assert agent.evaluate(1).mean == loaded.evaluate(1).mean == 3
    assert loaded.training_envs.get_attr("bonus") == (3, 3)


@pytest.mark.parametrize("name", [f"{__name__}:Paid", "PaidInPython-v0"])
def test_the_command_line_evaluates_at_the_saved_level(name, tmp_path, capsys):
    agent = idle(name)
    agent.training_envs.set_attr("bonus", 3.0)
    agent.save(tmp_path)
    main(["eval", str(tmp_path), "--allow-import", "--episodes", "1"])
    assert "Return: 3.00" in capsys.readouterr().out


def test_a_call_may_promote_only_some(tmp_path):
    agent = idle("PaidInPython-v0")
    agent.training_envs.set_attr("seen", [0, 5])
    agent.training_envs.call("promote_veterans")
    agent.save(tmp_path)
    assert symrl.load(tmp_path).training_envs.get_attr("bonus") == (0, 1)


def test_what_steps_change_after_a_call_is_no_level(tmp_path):
    def restart_the_count(agent, row):
        agent.training_envs.call("count_from", -row["steps"])

    options = {"run_dir": tmp_path, "callbacks": restart_the_count, "log_every": 4, "eval_every": 4}
    idle("PaidInPython-v0").train(4, progress=False, **options)
    symrl.load(tmp_path).train(12, progress=False, **options)
    assert symrl.load(tmp_path / "best").steps == 4 and not [*tmp_path.glob("best_step_*")]


def test_best_belongs_to_the_arguments_of_an_instance(tmp_path):
    idle(Paid(5.0)).train(4, run_dir=tmp_path, eval_every=4, progress=False)
    symrl.load(tmp_path, env=Paid(5.0)).train(4, run_dir=tmp_path, progress=False)
    assert symrl.load(tmp_path / "best").steps == 4
    symrl.load(tmp_path, env=Paid(-5.0)).train(4, run_dir=tmp_path, progress=False)
    assert symrl.load(tmp_path / "best").steps == 12


def test_a_graphs_own_state_is_saved(tmp_path):
    class Hidden(Paid):
        def __init__(self):
            self.bonus, self.box = 0.0, gym.spaces.Discrete(1)

        def get_state(self):
            return int(self.box.n)

        def set_state(self, state):
            self.box = gym.spaces.Discrete(state)

    agent = idle(env := Hidden())
    env.set_state(4)
    agent.save(tmp_path)
    symrl.load(tmp_path, env=(other := Hidden()))
    assert other.box.n == 4


def test_a_keyword_at_load_outranks_a_saved_setting(tmp_path):
    agent = idle("symrl/Pendulum-v1")
    agent.training_envs.set_attr("g", 5.0)
    agent.save(tmp_path)
    assert symrl.load(tmp_path, env_kwargs={"g": 10.0}).training_envs.get_attr("g") == (10, 10)


class Mode(enum.Enum):
    EASY, HARD = 0, 3


@dataclasses.dataclass
class Terms:
    bonus: float = 0.0
    mode: Mode = Mode.EASY


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenTerms:
    bonus: float = 0.0


def three():
    return 3.0


class Parts:
    """Each attribute adds to the bonus."""

    frozen, rival, league = FrozenTerms(), None, ()

    def __init__(self):
        self.terms, self.mode = Terms(), Mode.EASY

    @property
    def bonus(self):
        rivals = sum(rival() for rival in filter(None, (self.rival, *self.league)))
        terms = self.terms.bonus + self.terms.mode.value + self.frozen.bonus
        return terms + self.mode.value + vars(self).get("new", 0.0) + rivals

    def change(self, how, *arguments):
        how(self, *arguments)


class PaidByParts(Parts, PaidInPython):
    pass


class GraphPaidByParts(Parts, Paid):
    pass


class Shadow(gym.Wrapper):
    mode = "the wrapper's own"


DATA = {
    "enum": lambda env: setattr(env, "mode", Mode.HARD),
    "dataclass": lambda env: setattr(env, "terms", Terms(3.0)),
    "frozen": lambda env: setattr(env, "frozen", FrozenTerms(3.0)),
    "field": lambda env: setattr(env.terms, "bonus", 3.0),
    "enum field": lambda env: setattr(env.terms, "mode", Mode.HARD),
}


def in_processes(kind):
    return gym.vector.AsyncVectorEnv([kind] * 2)


def assert_kept(agent, make, path):
    agent.save(path)
    loaded = symrl.load(path, env=make)
    assert agent.evaluate(1).mean == loaded.evaluate(1).mean == 3
    assert loaded.training_envs.get_attr("bonus") == (3, 3)
    assert (
        make().get_wrapper_attr("bonus") == 0 if isinstance(make(), gym.Env) else not make().bonus
    )


@pytest.mark.parametrize("how", [*DATA, "new"])
@pytest.mark.parametrize(
    "make", [PaidByParts, lambda: Shadow(PaidByParts())], ids=["bare", "shadow"]
)
def test_a_call_may_change_any_data(make, how, tmp_path):
    agent = idle(make)
    agent.training_envs.call("change", DATA.get(how, lambda env: setattr(env, "new", 3.0)))
    assert_kept(agent, make, tmp_path)


@pytest.mark.parametrize("how", DATA)
def test_a_graph_may_change_any_data(how, tmp_path):
    agent = idle(GraphPaidByParts)
    agent.training_envs.call("change", DATA[how])
    assert_kept(agent, GraphPaidByParts, tmp_path)


@pytest.mark.parametrize(("name", "value"), [("mode", Mode.HARD), ("terms", Terms(mode=Mode.HARD))])
def test_enums_and_records_can_be_set(name, value, tmp_path):
    agent = idle(PaidByParts)
    agent.training_envs.set_attr(name, value)
    assert_kept(agent, PaidByParts, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda envs: envs.set_attr("rival", three),
        lambda envs: envs.call("change", lambda env, x: setattr(env, "league", [x]), three),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_evaluated_and_asked_for_again(change, tmp_path):
    agent = idle(PaidByParts)
    change(agent.training_envs)
    assert agent.evaluate(1).mean == 3
    agent.save(tmp_path)
    symrl.load(tmp_path, env=PaidByParts).save(tmp_path / "again")
    loaded = symrl.load(tmp_path / "again", env=PaidByParts)
    for use in (loaded.evaluate, loaded.train):
        with pytest.raises(symrl.UsageError, match=r"(rival|league) .* Set it again"):
            use(2)
    change(loaded.training_envs)
    assert loaded.train(2, progress=False).evaluate(1).mean == 3


def test_each_rival_has_a_best_of_its_own(tmp_path):
    agent = idle(PaidByParts)
    for rival in (three, three, lambda: 1.0):
        agent.training_envs.set_attr("rival", rival)
        agent.train(4, run_dir=tmp_path, eval_every=4, progress=False)
    assert symrl.load(tmp_path / "best", env=PaidByParts).steps == 12
    assert [x.name[-2:] for x in tmp_path.glob("best_step_*")] == ["04"]


def test_a_graph_refuses_what_a_checkpoint_cannot_hold_and_keeps_a_tensor(tmp_path):
    with pytest.raises(symrl.UsageError, match="rival cannot become a function"):
        idle(GraphPaidByParts).training_envs.set_attr("rival", three)
    agent = idle(env := Paid(tf.constant(0.0)))
    env.bonus = tf.constant(3.0)
    agent.save(tmp_path)
    assert symrl.load(tmp_path, env=Paid(tf.constant(0.0))).evaluate(1).mean == 3


class OnTheMoon(gym.Wrapper):
    def land(self):
        self.unwrapped.model.opt.gravity[2] = -1.6
        self.unwrapped.model.body_mass[1] = 9.0


@pytest.mark.parametrize("is_twin", [False, True])
def test_a_mujoco_model_is_part_of_the_level(is_twin, tmp_path):
    def make():
        return OnTheMoon(gym.make("Hopper-v5"))

    agent = idle(env := "symrl/Hopper-v5" if is_twin else make)
    on_earth = agent.evaluate(1).mean
    if is_twin:
        model = agent.training_envs.get_attr("model")[0]
        model.opt.gravity[2], model.body_mass[1] = -1.6, 9.0
    else:
        agent.training_envs.call("land")
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, env=env)
    assert loaded.evaluate(1).mean == agent.evaluate(1).mean != on_earth
    model = loaded.training_envs.get_attr("model")[1]
    assert (model.opt.gravity[2], model.body_mass[1]) == (-1.6, 9)


def test_the_command_line_plays_a_graph_as_a_script_does(tmp_path, capsys):
    (agent := idle("symrl/Pendulum-v1")).save(tmp_path)
    main(["eval", str(tmp_path), "--episodes", "2", "--seed", "5"])
    assert f"Return: {agent.evaluate(2, seed=5).mean:.2f}" in capsys.readouterr().out


class Reach(gym.Env):
    line = gym.spaces.Box(-9, 9, (1,))
    observation_space = gym.spaces.Dict(achieved_goal=line, desired_goal=line)
    action_space, tolerance = gym.spaces.Box(-1, 1, (1,)), 0.5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.float32(self.np_random.normal(size=(2, 1)))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = self.place + 0.3 * action
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, float(self.compute_reward(self.place, self.goal, {})), False, False, {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (abs(achieved - desired)[..., 0] > self.tolerance)


gym.register("LevelledReach-v0", Reach, max_episode_steps=10)


def test_hindsight_judges_at_the_level(tmp_path):
    agent = symrl.SAC("LevelledReach-v0", hindsight=4, warmup_steps=1000, hidden=(8,))
    agent.evaluate(1)
    agent.training_envs.set_attr("tolerance", 0.1)
    agent.train(100, progress=False).save(tmp_path)
    for one in (agent, symrl.load(tmp_path), symrl.load(tmp_path).train(50, progress=False)):
        batch = one.replay.sample(500)
        distance = abs(batch["next_obs"]["achieved_goal"] - batch["next_obs"]["desired_goal"])
        np.testing.assert_array_equal(batch["reward"], -1.0 * (distance[:, 0] > 0.1))
    agent.training_envs.set_attr("tolerance", 2.0)
    assert agent.train(50, progress=False).steps == 150


class Promoted(PaidByParts):
    def change(self, name):
        DATA[name](self)


@pytest.mark.parametrize("change", DATA)
def test_a_call_in_another_process_is_saved(change, tmp_path):
    agent = idle(in_processes(Promoted))
    agent.training_envs.call("change", change)
    agent.training_envs.call("count_from", 0)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, env=in_processes(Promoted))
    assert loaded.training_envs.get_attr("bonus") == (3, 3)


def test_other_processes_keep_their_own_levels_and_not_their_counts(tmp_path):
    def make():
        return in_processes(PaidInPython)

    agent = idle(make)
    agent.training_envs.set_attr("seen", [5, 0])
    agent.training_envs.call("promote_veterans")
    assert agent.evaluate(2).mean == 1
    agent.save(tmp_path)
    assert symrl.load(tmp_path, env=make).training_envs.get_attr("bonus") == (1, 0)

    agent = idle(make)
    for start in (5, 50):
        agent.training_envs.call("count_from", start)
        agent.train(4, progress=False).save(tmp_path)
    assert symrl.load(tmp_path, env=make).training_envs.get_attr("seen") == (0, 0)


def test_other_processes_may_differ_in_their_attributes():
    agent = idle(gym.vector.AsyncVectorEnv([Promoted, PaidInPython]))
    agent.training_envs.call("count_from", 7)
    assert agent.training_envs.get_attr("seen") == (7, 7)
