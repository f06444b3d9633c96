"""Under default settings nothing is lost, and no setting or step is quietly passed over."""

import collections
import copy
import functools
import random
import signal
import sys
import threading
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import SyncVectorEnv

import symrl
from tests.envs import OFF_POLICY, SPEC, Counter, small, weights

QUIET = {"progress": False}
RINGS = collections.deque()
"""What each coming step signals, if anything."""


class Ringing(gym.Wrapper):
    def step(self, action):
        if RINGS and (number := RINGS.popleft()):
            signal.raise_signal(number)
        return super().step(action)


@pytest.mark.parametrize(("name", "exits"), [("SIGUSR1", True), ("SIGALRM", False)])
def test_a_signal_handler_saves_a_whole_step(name, exits, tmp_path):
    whole, broken = (small("TD3", "Pendulum-v1", wrappers=[Ringing], n_envs=2) for _ in range(2))

    def handle(*_):
        broken.save(tmp_path)
        if exits:
            sys.exit()

    before = signal.signal(number := getattr(signal, name), handle)
    RINGS.extend([0] * 22 + [number])
    try:
        broken.train(40, **QUIET)
    except SystemExit:
        assert broken.steps == 24
    finally:
        signal.signal(number, before)
    resumed = symrl.load(tmp_path, wrappers=[Ringing])
    assert resumed.steps == 24
    np.testing.assert_array_equal(
        *(weights(x.train(60 - x.steps, **QUIET)) for x in (whole, resumed))
    )


def test_a_second_train_at_once_is_refused():
    errors = []

    def again():
        with pytest.raises(symrl.UsageError, match="training already") as caught:
            agent.train(5, **QUIET)
        errors.append(caught)

    def callback(agent, row):
        again()
        (thread := threading.Thread(target=again)).start()
        thread.join()

    agent = small("DDPG", Counter)
    assert agent.train(20, callbacks=callback, log_every=20, **QUIET).steps == 20
    assert len(errors) == 2


def test_an_export_from_another_thread_is_of_one_moment(tmp_path):
    agent, done = small("DDPG", Counter, update_every=1, policy_lr=0.1), []

    def export():
        for exporter in (agent, agent.policy) * 2:
            done.append(exporter.export(tmp_path / "policy.h"))

    agent.train(20, **QUIET)
    (thread := threading.Thread(target=export)).start()
    agent.train(10**6, on_step=lambda *_: not thread.is_alive(), **QUIET)
    assert len(done) == 4


def test_what_a_callback_puts_on_an_agent_comes_back(tmp_path):
    notes = {
        "level": 0.7,
        "stage": ("hard", 2),
        "seen": {3, 4},
        "by_level": {1: np.arange(2)},
        "recent": collections.deque([1.0], maxlen=5),
        "history": [*range(20_000)],
        "model": Path("robot.xml"),
    }
    agent = small("SAC", Counter)
    agent.train(20, on_episode=lambda agent, _: vars(agent).update(notes), **QUIET)
    agent.generator = np.random.default_rng(5)
    agent.generator.random()
    agent.save(tmp_path)
    symrl.load(tmp_path).save(tmp_path)
    loaded = symrl.load(tmp_path)
    assert repr({name: getattr(loaded, name) for name in notes}) == repr(notes)
    loaded.generator = np.random.default_rng()
    assert loaded.generator.random() == agent.generator.random()


class Drifting:
    """A noise with no more methods than it must have."""

    def __init__(self):
        self.sources = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.drift = 0.0

    def sample(self, shape):
        self.drift = self.drift / 2 + sum(source.random() - 0.5 for source in self.sources) / 9
        return np.full(shape, self.drift)

    def reset(self, worker=None):
        pass


def test_the_state_of_a_noise_of_ones_own_is_saved(tmp_path):
    agent = small("DDPG", "Pendulum-v1", noise=Drifting()).train(20, **QUIET)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, noise=Drifting())
    np.testing.assert_array_equal(*(weights(x.train(20, **QUIET)) for x in (agent, loaded)))


def test_a_learning_rate_that_was_a_function_must_be_set_again(tmp_path):
    agent = small("PPO", "CartPole-v1")
    agent.policy.updater.optimizer.learning_rate = lambda updates: 1e-7
    agent.save(tmp_path)
    symrl.load(tmp_path).save(tmp_path)
    loaded = symrl.load(tmp_path)
    with pytest.raises(symrl.SymrlError, match="learning rate was a function"):
        loaded.train(16, **QUIET)
    assert loaded.steps == 0
    assert symrl.load(tmp_path, policy_lr=1e-3).train(16, **QUIET).updates == 1


class Paying(Counter):
    def __init__(self, pay):
        super().__init__()
        self.reward = lambda action: pay


gym.register("Paying-v0", Paying)


@pytest.mark.filterwarnings("ignore:The resume is not exact")
@pytest.mark.parametrize(
    "task",
    [
        lambda pay: {"env": "Paying-v0", "env_kwargs": {"pay": pay}},
        lambda pay: {"env": functools.partial(Paying, pay=pay)},
    ],
    ids=["id", "function"],
)
def test_best_is_judged_within_one_task(task, tmp_path):
    options = {"run_dir": tmp_path, "eval_every": 15, "eval_episodes": 1} | QUIET
    symrl.DDPG(**task(1), **OFF_POLICY).train(15, **options)
    symrl.load(tmp_path, **task(1)).train(15, **options)
    assert symrl.load(tmp_path / "best").steps == 15
    symrl.load(tmp_path, **task(-1)).train(30, **options)
    assert [symrl.load(path).steps for path in sorted(tmp_path.glob("best*"))] == [45, 15]


def plays(agent, env):
    env.reset()
    env.step(env.action_space.sample())


@pytest.mark.parametrize("make", [lambda: Counter(9), lambda: SyncVectorEnv([lambda: Counter(9)])])
@pytest.mark.parametrize("use", [functools.partial(symrl.evaluate, episodes=1), plays])
def test_other_use_of_the_training_environment_leaves_no_false_step(make, use):
    agent = small("SAC", env := make()).train(12, **QUIET)
    use(agent, env)
    agent.train(8, callbacks=lambda agent, row: use(agent, env), log_every=4, **QUIET)
    batch = agent.replay.sample(400, gamma=1.0, n_step=2)
    np.testing.assert_array_equal(batch["next_obs"][:, 0], batch["obs"][:, 0] + batch["reward"])
    twin, resets = copy.deepcopy(agent.train(2, **QUIET) and env), agent.steps
    twin.reset()
    steps = []
    agent.train(1, on_step=lambda _, step: steps.append(step["obs"][0]), **QUIET)
    assert (steps, agent.steps) == ([2], resets + 1)  # a copy's use is no concern of the agent's


@pytest.mark.parametrize("name", ["SAC", "PPO"])
@pytest.mark.parametrize("step", [1, 40, 150])
def test_one_wild_observation_does_not_blind_the_policy(name, step):
    faults = {step: lambda result: result.update(obs=np.float32([1e8]))}
    options = {"rollout_steps": 64} if name == "PPO" else {}
    agent = small(name, Counter(7, faults=faults), normalize_observations=True, **options)
    assert agent.train(320, **QUIET).policy.normalizer.variance[0] ** 0.5 < 8  # 2 without it


def test_a_feature_that_moves_for_good_is_followed():
    normalizer, rows = symrl.ObservationNormalizer(SPEC), np.random.default_rng(0).random((640, 3))
    rows[320:] += 1e4
    for row in rows:
        normalizer.observe(row)
    np.testing.assert_allclose(normalizer.variance, rows.var(axis=0), rtol=1e-3)  # 6 were held back


class Quantiles(symrl.OffPolicyAgent):
    def build(self, builder):
        self.policy = builder.policy(symrl.DeterministicMLPPolicy)
        self.values = builder.network("values", symrl.Network, rate="critic_lr", outputs=5)


def test_critic_hidden_shapes_a_critic_that_is_a_network(tmp_path):
    Quantiles(SPEC, critic_hidden=(7, 6)).save(tmp_path)
    assert Quantiles.load(tmp_path).values.hidden == (7, 6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Quantiles, {"layer_norm": True}),
        (Quantiles, {"critic_activation": "tanh"}),
        (symrl.PenaltyPPO, {"policy_lr": 0.1}),
        (symrl.PPO, {"memory_size": 7}),
        (symrl.PPO, {"sequence_length": 4}),
        (symrl.PPO, {"value_weight": 5}),
        (symrl.TD3, {"saturation_penalty": 5, "bc_weight": 0.4}),
        (symrl.PolicyGradient, {"critic_lr": 0.1, "baseline": False}),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(kind, options):
    with pytest.raises(symrl.InvalidInputError, match=f"no use for {next(iter(options))}"):
        kind(SPEC, **options)


def test_a_new_rate_that_would_miss_the_rules_is_refused(tmp_path):
    updater = symrl.Updater(symrl.Adam(), {"out_*": symrl.SGD()})
    symrl.DDPG(SPEC, policy=symrl.DeterministicMLPPolicy(SPEC).define_exe(updater)).save(tmp_path)
    with pytest.raises(symrl.CheckpointError, match="policy_lr would miss"):
        symrl.load(tmp_path, policy_lr=0.1)
    assert symrl.load(tmp_path, critic_lr=0.1).critic.updater.optimizer.learning_rate == 0.1


def test_a_new_schedule_begins_at_loading_and_a_restated_one_goes_on(tmp_path):
    def rate_after(steps, **options):
        agent = symrl.load(tmp_path, **options).train(steps, **QUIET)
        agent.save(tmp_path)
        return agent.policy.updater.optimizer.learning_rate

    small("PPO", "CartPole-v1").train(160, **QUIET).save(tmp_path)
    falling = symrl.LinearSchedule(4e-3, 0, steps=64)
    rates = rate_after(16, policy_lr=falling), rate_after(16), rate_after(16, policy_lr=falling)
    assert rates == pytest.approx([3e-3, 2e-3, 1e-3])


def test_a_new_schedule_counts_from_where_its_own_clock_stands(tmp_path):
    agent = small("DDPG", "Pendulum-v1").train(30, **QUIET)
    agent.fit(agent.record(1), 20, **QUIET).save(tmp_path)
    config = symrl.load(tmp_path, exploration_noise="linear:1:0:9", policy_lr="linear:1:0:9").config
    assert (config.exploration_noise.after, config.policy_lr.after) == (30, 50)
    assert symrl.load(tmp_path, policy_lr="linear:1:0:9:70").config.policy_lr.after == 70
    with pytest.raises(symrl.InvalidInputError, match=r"begun at step 40, but .* at 50"):
        symrl.load(tmp_path, policy_lr="linear:1:0:9:40")


def test_a_train_without_an_update_says_so(tmp_path):
    with pytest.warns(UserWarning, match="no update yet: .*warmup_steps=5,000"):
        symrl.SAC("Pendulum-v1").train(10, **QUIET)
    small("DDPG", "Pendulum-v1").train(30, **QUIET).save(tmp_path, replay=False)
    with pytest.warns(UserWarning, match="loaded DDPG has made no update yet"):
        symrl.load(tmp_path).train(8, **QUIET)
    small("PPO", "CartPole-v1").train(16, **QUIET).save(tmp_path)
    with pytest.warns(UserWarning, match=r"loaded PPO has made no update yet.* 64 steps"):
        symrl.load(tmp_path, n_envs=4).train(32, **QUIET)


def test_loading_leaves_the_steps_in_a_given_replay_alone(tmp_path):
    small("DDPG", "Pendulum-v1").train(5, **QUIET).save(tmp_path)
    replay = small("DDPG", "Pendulum-v1", seed=1).train(9, **QUIET).replay
    with pytest.raises(symrl.InvalidInputError, match="would replace the 9"):
        symrl.load(tmp_path, replay=replay)
    agent = symrl.load(tmp_path, replay=replay, reset="replay").train(1, **QUIET)
    assert (len(replay), agent.policy.normalizer.count) == (9 + 1, 5 + 9 + 1)


SETTINGS = {"bonus": 0.0}


class Bonus(symrl.DDPG):
    def build(self, builder):
        super().build(builder)
        self.bonus, self.table = 0.0, np.zeros(2)
        self.record = types.SimpleNamespace(bonus=0.0)

    def update(self, ctx, batch):
        return super().update(ctx, batch | {"reward": batch["reward"] + self.total()})

    def total(self):
        record = self.record
        return self.bonus + float(self.table[1]) + record.bonus + SETTINGS["bonus"]


@pytest.mark.parametrize(
    "change",
    [
        lambda agent, patch: setattr(agent, "bonus", 5.0),
        lambda agent, patch: agent.table.fill(5),
        lambda agent, patch: setattr(agent.record, "bonus", 5.0),
        lambda agent, patch: patch.setitem(SETTINGS, "bonus", 5.0),
    ],
    ids=["attribute", "array", "record", "global"],
)
def test_update_sees_a_python_value_change(change, monkeypatch):
    agent = Bonus(Counter, **OFF_POLICY).train(20, **QUIET)
    batch = agent.replay.sample(8) | {"discount": np.zeros(8)}
    assert agent.learn(**batch)["target_q"] == 1
    change(agent, monkeypatch)
    assert agent.learn(**batch)["target_q"] == 6


def test_a_value_that_keeps_changing_is_refused_by_name():
    weight = 0.0
    step = symrl.compile(lambda ctx, x: tf.reduce_sum(x) * weight)
    with pytest.raises(symrl.UsageError, match="weight"):
        for _ in range(100):
            weight += 1
            assert step(np.ones(2)) == 2 * weight
    assert weight > 5
