"""What a class of the user's gets: options, state, extras, and its place in checkpoints."""

import dataclasses
import inspect
import shutil
import types

import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl.checkpoint import checkpoints
from tests.agents.own import REDQ, OffPolicyAuditor, OnPolicyAuditor, ThreeCritics
from tests.envs import OFF_POLICY, ON_POLICY, SPEC, Counter, Doubling, Telling, small
from tests.stored.contents import assert_holds_all_of

OBS = np.random.default_rng(0).normal(size=(4, 3))


def rename(path, home):
    checkpoints.write(path, "agent", checkpoints.read(path, "agent") | {"home": home})


def test_a_field_describes_itself_to_checks_signatures_and_loading(tmp_path):
    with pytest.raises(symrl.InvalidInputError, match=r"n_critics .* at least 2, got 1"):
        REDQ(SPEC, n_critics=1)
    with pytest.raises(symrl.InvalidInputError, match="Did you mean 'n_critics'"):
        REDQ(SPEC, ncritics=3)
    assert inspect.signature(REDQ).parameters["n_critics"].default == 10
    small("REDQ", SPEC).save(tmp_path)
    with pytest.raises(symrl.InvalidInputError, match="n_critics cannot change"):
        REDQ.load(tmp_path, n_critics=4)
    with pytest.raises(symrl.CheckpointError, match="REDQ, which is no SAC"):
        symrl.SAC.load(tmp_path)


def test_a_plain_field_needs_no_description_and_an_old_checkpoint_gets_its_former_value(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(symrl.configs.DDPGConfig):
        plain: int = 3
        later: float = symrl.option(0.5, "Added since", formerly=0.0)

    class Mine(symrl.DDPG):
        config_type = Config

    symrl.DDPG(SPEC, hidden=4).save(tmp_path)
    config = Mine.load(tmp_path, plain=4).config
    assert (config.plain, config.later, Mine(SPEC, hidden=4).config.later) == (4, 0, 0.5)


def test_every_critic_of_a_list_is_saved_and_follows_a_new_rate(tmp_path):
    agent = small("REDQ", "Pendulum-v1").train(20, progress=False)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, critic_lr=0.5)
    assert type(loaded) is REDQ
    flats = [
        [x.get_parameters_flat().tobytes() for x in one.critics + one.targets]
        for one in (agent, loaded)
    ]
    assert flats[0] == flats[1] and len({*flats[0]}) == 6
    assert [critic.updater.optimizer.learning_rate for critic in loaded.critics] == [0.5] * 3


def test_a_network_that_no_checkpoint_would_hold_is_refused_at_the_first_update():
    hidden = symrl.LearnedScalar().define_exe(symrl.Adam())

    class Forgetful(symrl.DDPG):
        def update(self, ctx, batch):
            symrl.minimize(lambda: hidden.value, hidden)
            return super().update(ctx, batch)

    with pytest.raises(symrl.UsageError, match="could not save"):
        Forgetful(Counter, **OFF_POLICY).train(20, progress=False)


@pytest.mark.parametrize("name", ["REDQ", "ThreeCritics"])
def test_without_its_class_an_agent_acts_and_exports_but_does_not_train(name, tmp_path):
    agent = {"REDQ": REDQ, "ThreeCritics": ThreeCritics}[name]("Pendulum-v1", hidden=4)
    agent.save(path := tmp_path / "agent")
    rename(path, "absent_module:Gone")
    with pytest.warns(UserWarning, match="absent_module:Gone can predict and export, but not"):
        stand_in = symrl.load(path)
    np.testing.assert_array_equal(stand_in.predict(OBS), agent.predict(OBS))
    assert stand_in.export(tmp_path / "policy.onnx").exists()
    for action in (lambda: stand_in.train(1), stand_in.learn, lambda: stand_in.save(path)):
        with pytest.raises(symrl.UsageError, match="allow_import"):
            action()
    with pytest.raises(symrl.InvalidInputError, match="Cannot import absent_module"):
        symrl.load(path, allow_import=True)
    assert type(type(agent).load(path)) is type(agent)  # as after renaming the class


def test_a_released_checkpoint_of_a_subclass_opens_whole(stored, tmp_path):
    expected = np.load(stored / "ThreeCritics.npz")
    symrl.load(stored / "ThreeCritics").save(tmp_path / "again")
    for path in (stored / "ThreeCritics", tmp_path / "again"):
        agent = symrl.load(path)
        assert type(agent) is ThreeCritics
        np.testing.assert_array_equal(agent.third_critic.get_parameters_flat(), expected["third"])
        assert_holds_all_of(stored / "ThreeCritics", agent)
    with symrl.eager():
        agent.train(16, progress=False)
    assert agent.updates > symrl.load(stored / "ThreeCritics").updates

    shutil.copytree(stored / "ThreeCritics", tmp_path / "orphan")
    state = checkpoints.read(tmp_path / "orphan", "agent")
    checkpoints.write(tmp_path / "orphan", "agent", state | {"home": "Gone"})
    with pytest.warns(UserWarning, match="Gone can predict"):
        orphan = symrl.load(tmp_path / "orphan")
    np.testing.assert_allclose(orphan.predict(expected["obs"]), expected["action"], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (OnPolicyAuditor, lambda: ON_POLICY),
        (OffPolicyAuditor, lambda: OFF_POLICY | {"n_step": 3, "replay_capacity": 20}),
        (OffPolicyAuditor, lambda: OFF_POLICY | {"replay": symrl.PrioritizedReplayBuffer(1000)}),
        (
            OffPolicyAuditor,
            lambda: OFF_POLICY | {"replay": symrl.GaussianSmoothing(symrl.ReplayBuffer(1000), 1)},
        ),
    ],
    ids=["rollout", "n-step", "priorities", "smoothing"],
)
def test_extras_reach_the_update_with_their_steps_also_through_a_checkpoint(
    kind, options, tmp_path
):
    rows = []
    kind(lambda: Telling(7), n_envs=2, **options()).train(38, progress=False).save(tmp_path)
    agent = symrl.load(tmp_path, env=lambda: Telling(7))
    agent.train(40, progress=False, callbacks=lambda agent, row: rows.append(row))
    assert agent.worst.value == 0 and 1 < rows[-1]["count"] <= 7


def test_extras_in_a_loop_of_ones_own_and_their_faults():
    agent = OffPolicyAuditor(symrl.EnvSpec.from_env(Counter()), **OFF_POLICY)
    step = [1], agent.sample([1]), 0, [2], False, False
    with pytest.raises(symrl.InvalidInputError, match=r"needs extras=\{'next_count'"):
        agent.observe(*step)
    with pytest.raises(symrl.InvalidInputError, match="'other' is no extra"):
        agent.observe(*step, extras={"next_count": 2, "other": 1})
    for _ in range(14):
        agent.observe(*step, extras={"next_count": 5})
    assert agent.learn()["count"] == 5 and agent.worst.value == 3
    with pytest.raises(symrl.InvalidInputError, match=r"environment 0 .* extra 'next_count'"):
        OffPolicyAuditor(Counter, **OFF_POLICY).train(1, progress=False)


def test_a_network_of_any_purpose_trains_follows_and_is_saved(tmp_path):
    class Dreaming(symrl.DDPG):
        def build(self, builder):
            super().build(builder)
            shapes = {"action": self.spec.action_space.shape}
            self.model = builder.network(
                "model", symrl.Network, rate="critic_lr", inputs=shapes, outputs=1
            )
            self.slow_model = builder.target(self.model)

        def update(self, ctx, batch):
            def loss():
                guess = self.model(batch["obs"], batch["action"])
                return tf.reduce_mean(tf.square(guess - batch["next_obs"]))

            symrl.minimize(loss, self.model)
            self.model.sync_weights_to(self.slow_model, tau=0.1)

    options = OFF_POLICY | {"hidden": 32, "critic_lr": "linear:1e-2:0:500", "batch_size": 32}
    options |= {"updates_per_step": 4, "normalize_observations": False}
    assert (Dreaming(Counter).config.n_step, symrl.DDPG(Counter).config.n_step) == (1, 3)
    Dreaming(Counter, **options).train(500, progress=False).save(tmp_path)
    guess = Dreaming.load(tmp_path).slow_model([[0], [1], [2]], [[0.5]] * 3)
    np.testing.assert_allclose(guess, [[1], [2], [3]], atol=0.05)


def test_a_network_on_its_own_takes_a_shape_and_may_give_a_nest():
    def heads(params, x):
        return {name: symrl.graphs.dense(params, name, x, 2) for name in ("mean", "spread")}

    network = symrl.Network((3,), network=heads)
    np.testing.assert_allclose(network(OBS)["mean"], OBS @ network.params["mean_weight"], atol=1e-6)
    with pytest.raises(symrl.InvalidInputError, match="takes obs; got 2"):
        network(OBS, OBS)


def test_schedules_count_environment_steps_and_are_saved(tmp_path):
    falling = symrl.LinearSchedule(0.4, 0, steps=40)
    options = {"critic_lr": falling, "exploration_noise": "Linear:0.8:0:4e1", "updates_per_step": 3}
    small("TD3", Counter, **options).train(12, progress=False).save(tmp_path)
    agent = symrl.load(tmp_path, env=Counter).train(18, progress=False)
    assert agent.config.critic_lr == falling
    assert agent.twin_critic.updater.optimizer.learning_rate == pytest.approx(0.1)
    assert agent.noise.sigma == pytest.approx(0.8 * (1 - 29 / 40))

    rows = []
    options = {"log_every": 16, "callbacks": lambda agent, row: rows.append(row["bonus"])}
    small("A2C", Counter).train(32, progress=False, **options)
    assert rows == pytest.approx([0.084, 0.068])
    with pytest.raises(symrl.InvalidInputError, match="schedule in environment steps"):
        symrl.PPO(SPEC, clip_range=symrl.LinearSchedule(0.2, 0.1, updates=5))
    with pytest.raises(symrl.InvalidInputError, match="counts updates, not steps"):
        symrl.Adam(falling)


def test_surprises_are_spoken():
    with pytest.warns(UserWarning, match="policy has none either"):
        symrl.DDPG(SPEC, hidden=4, critic=symrl.ContinuousMLPQ(SPEC, hidden=4))
    with pytest.raises(symrl.InvalidInputError, match="no use for policy_lr"):
        symrl.PenaltyPPO(SPEC, policy_lr=0.1)
    for kind, name, ours in [
        (symrl.PPO, "n_steps", "rollout_steps"),
        (symrl.SAC, "buffer_size", "replay_capacity"),
    ]:
        with pytest.raises(symrl.InvalidInputError, match=f"Did you mean '{ours}'"):
            kind(SPEC, **{name: 5})


def test_a_stand_in_acts_with_the_saved_network_and_not_with_its_bases(tmp_path):
    class Rectified(symrl.PPO):
        def build(self, builder):
            self.policy = builder.policy(symrl.GaussianMLPPolicy, activation="relu")
            self.critic = builder.critic(symrl.ValueMLP)

    (agent := Rectified(SPEC, hidden=4)).save(tmp_path)
    rename(tmp_path, "absent_module:Gone")
    with pytest.warns(UserWarning, match="can predict"):
        np.testing.assert_array_equal(symrl.load(tmp_path).predict(OBS), agent.predict(OBS))


def test_state_that_the_builder_was_not_told_of_is_saved_too(tmp_path):
    class Fading(Doubling):
        rate = 1.0

        def extras(self, leaves):
            self.rate /= 2
            return {}

    class Hoarder(symrl.DDPG):
        def __init__(self, env, scale=1, **options):
            self.scale = scale
            super().__init__(env, **options)

        def build(self, builder):
            super().build(builder)
            builder.explore(Fading(self.spec.action_space))
            self.calls, self.horizon = [], 1 / (1 - self.config.gamma)
            self.box = types.SimpleNamespace(generator=np.random.default_rng(0), sum=tf.Variable(0))

        def take_steps(self, steps):
            super().take_steps(steps)
            self.calls.append(self.box.generator.random())
            self.box.sum.assign_add(1)

    agent = Hoarder("Pendulum-v1", scale=7, **OFF_POLICY).train(3, progress=False)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, gamma=0.5).train(1, progress=False)
    assert loaded.calls == agent.train(1, progress=False).calls
    assert (loaded.scale, loaded.horizon, loaded.box.sum, loaded._registry.explorer.rate) == (
        7,
        2,
        4,
        1 / 16,
    )
    assert symrl.load(tmp_path, scale=3).scale == 3


def test_a_new_value_of_an_own_option_reaches_the_replay_that_build_makes(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(symrl.configs.DDPGConfig):
        beta: float = 0.4

    class Prioritising(symrl.DDPG):
        config_type = Config

        def build(self, builder):
            super().build(builder)
            builder.replay(symrl.PrioritizedReplayBuffer(99, beta=self.config.beta))

    Prioritising(SPEC, hidden=4).save(tmp_path)
    assert symrl.load(tmp_path, beta=0.9, reset="replay").replay.beta == 0.9


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda self, b: setattr(self, "replay", symrl.ReplayBuffer(9)), "builder.replay"),
        (lambda self, b: setattr(self, "noise", symrl.GaussianNoise()), "builder.noise"),
        (lambda self, b: b.remember("cuont"), "remember 'cuont'"),
        (lambda self, b: b.network("noise", symrl.ValueMLP, rate="tau"), "builder.noise makes"),
        (lambda self, b: b.add("cost", self.critic.sibling(seed=1), rate="tau"), "shares its"),
        (lambda self, b: b.policy(symrl.DeterministicMLPPolicy), "by keyword"),
    ],
)
def test_a_build_that_would_not_do_what_it_says_is_refused(build, message):
    class Mistaken(symrl.DDPG):
        def build(self, builder):
            super().build(builder)
            build(self, builder)

    with pytest.raises(symrl.InvalidInputError, match=message):
        Mistaken(SPEC, hidden=4)


def test_updates_that_would_go_wrong_in_silence_are_named():
    class Idle(symrl.PPO):
        def update(self, ctx, batch):
            return None

    class Bare(symrl.DDPG):
        def update(self, ctx, batch):
            return batch["reward"]

    with pytest.raises(symrl.UsageError, match="critic never learns"):
        Idle(Counter, **ON_POLICY).train(16, progress=False)
    with pytest.raises(symrl.InvalidInputError, match="dict of metrics"):
        Bare(Counter, **OFF_POLICY).train(16, progress=False)


@pytest.mark.parametrize("base", ["DDPG", "PPO"])
def test_a_delayed_metric_is_logged_with_its_last_value(base):
    class Delayed(getattr(symrl, base)):
        def update(self, ctx, batch):
            return super().update(ctx, batch) | {"late": ctx.every(2, lambda: tf.constant(3.0))}

    rows, agent = [], Delayed("Pendulum-v1", **OFF_POLICY if base == "DDPG" else ON_POLICY)
    agent.train(48, progress=False, callbacks=lambda agent, row: rows.append(row))
    assert rows[-1]["late"] == 3 and agent.backend == "native"
