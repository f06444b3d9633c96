import sys

import gymnasium as gym
import numpy as np
import pytest

import symrl
from symrl.checkpoint import checkpoints
from symrl.graphs import dense
from tests.envs import Counter, small, weights
from tests.stored.contents import assert_holds_all_of

RELEASED = ["DDPG", "TD3", "SAC", "PolicyGradient", "PPO", "PenaltyPPO", "PGPE"]


@pytest.mark.parametrize("name", RELEASED)
def test_checkpoints_of_format_1_open_whole(name, stored):
    agent, expected = symrl.load(stored / name), np.load(stored / f"{name}.npz")
    assert (type(agent).__name__, agent.steps) == (name, 48)
    np.testing.assert_array_equal(weights(agent), expected["weights"])
    np.testing.assert_allclose(
        [agent.predict(obs) for obs in expected["obs"]], expected["action"], atol=1e-5
    )
    assert_holds_all_of(stored / name, agent)


@pytest.mark.parametrize("name", RELEASED)
def test_checkpoints_of_format_1_stay_with_xla_and_can_train_on_natively(name, stored):
    assert symrl.load(stored / name).config.backend == "xla"
    agent = symrl.load(stored / name, backend="native").train(16, progress=False)
    with symrl.eager():
        reference = symrl.load(stored / name).train(16, progress=False)
    assert agent.updates == reference.updates > symrl.load(stored / name).updates
    np.testing.assert_allclose(weights(agent), weights(reference), atol=1e-4)


def test_a_run_resumes_bit_for_bit_with_other_threads(tmp_path):
    agent = symrl.TD3("Pendulum-v1", warmup_steps=20, update_every=3, threads=2)
    agent.train(40, progress=False).save(tmp_path)
    ends = [weights(x.train(20, progress=False)) for x in (agent, symrl.load(tmp_path, threads=1))]
    assert ends[0].tobytes() == ends[1].tobytes()


def test_atari_resumes_mid_episode_despite_its_own_generator(tmp_path):
    agent = small("PPO", "ALE/Boxing-v5", env_kwargs={"obs_type": "ram"}, rollout_steps=500)
    agent.train(60, progress=False).save(tmp_path)
    ends = [
        one.train(60, progress=False).rollout.take(120)["next_obs"]
        for one in (agent, symrl.load(tmp_path))
    ]
    np.testing.assert_array_equal(*ends)


def test_actions_are_never_replayed_into_the_users_environment(tmp_path):
    small("DDPG", Counter(50), warmup_steps=99).train(7, progress=False).save(tmp_path)
    with pytest.raises(symrl.UsageError, match="pass env="):
        symrl.load(tmp_path).train(1)
    robot = Counter(50)
    agent = symrl.load(tmp_path, env=robot).train(2, progress=False)
    agent.close()
    assert (robot.resets, len(robot.actions), robot.closed, agent.steps) == (1, 2, False, 9)
    batch = agent.replay.sample(200, gamma=1, n_step=5)
    np.testing.assert_array_equal(batch["next_obs"][:, 0] - batch["obs"][:, 0], batch["reward"])


def test_an_environment_that_does_not_repeat_itself_gets_a_warning(tmp_path):
    class Drifting(Counter):
        starts = iter(range(100))

        def observation(self):
            return np.float32([next(self.starts)])

    gym.register("Drifting-v0", Drifting)
    small("PPO", "Drifting-v0").train(2, progress=False).save(tmp_path)
    with pytest.warns(UserWarning, match="did not reach the saved observation"):
        assert symrl.load(tmp_path).train(1, progress=False).steps == 3


def test_a_module_that_a_checkpoint_names_is_imported_only_on_request(tmp_path, monkeypatch):
    (tmp_path / "named_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    small("PGPE", "named_module:CartPole-v1").save(tmp_path / "agent")
    del sys.modules["named_module"]
    with pytest.raises(symrl.UsageError, match="allow_import"):
        symrl.load(tmp_path / "agent").evaluate(1)
    assert "named_module" not in sys.modules
    symrl.load(tmp_path / "agent", allow_import=True).evaluate(1)
    assert "named_module" in sys.modules


def test_fine_tuning(tmp_path):
    with symrl.eager():
        agent = small("SAC", "Pendulum-v1", normalize_observations=True).train(14, progress=False)
    agent.save(tmp_path)
    tuned = symrl.load(
        tmp_path,
        critic_lr=0.5,
        n_envs=3,
        replay_capacity=5,
        replay_recency=2,
        reset=["optimizer"],
        env_kwargs={"g": 3},
    )
    assert tuned.twin_critic.updater.optimizer.learning_rate == tuned.config.critic_lr == 0.5
    assert (tuned.critic.updater.count, len(tuned.replay), tuned.policy.normalizer.count) == (
        0,
        5,
        agent.policy.normalizer.count,
    )
    assert tuned.replay.recency == 2
    assert tuned.policy.normalizer is tuned.critic.normalizer is tuned.target_twin_critic.normalizer
    fresh = symrl.load(tmp_path, reset=("replay", "normalizer"))
    assert (fresh.critic.updater.count, len(fresh.replay), fresh.policy.normalizer.count) == (
        4,
        0,
        0,
    )
    np.testing.assert_array_equal(weights(fresh), weights(agent))
    for options, message in [
        ({"hidden": (9,)}, "shapes"),
        (
            {"policy": symrl.GaussianMLPPolicy(agent.spec, hidden=(9,), squash=True)},
            "Shapes cannot change",
        ),
        ({"env": "MountainCarContinuous-v0"}, "spaces"),
        ({"reset": "optimiser"}, "Did you mean 'optimizer'"),
        ({"gama": 0.5}, "Did you mean 'gamma'"),
    ]:
        with pytest.raises(symrl.SymrlError, match=message):
            symrl.load(tmp_path, **options)


def test_a_prioritised_replay_cannot_be_given_a_recency_on_loading(tmp_path):
    symrl.DDPG("Pendulum-v1", hidden=4, replay=symrl.PrioritizedReplayBuffer(9)).save(tmp_path)
    with pytest.raises(symrl.SymrlError, match="does not apply to a PrioritizedReplayBuffer"):
        symrl.load(tmp_path, replay_recency=1)


def test_a_replay_given_on_loading_settles_its_options(tmp_path):
    symrl.DDPG("Pendulum-v1", hidden=4).save(tmp_path)
    agent = symrl.load(tmp_path, replay=symrl.ReplayBuffer(7))
    assert (agent.config.replay_capacity, agent.config.replay_recency) == (7, 0)
    agent.save(tmp_path)
    assert symrl.load(tmp_path, replay_recency=1).replay.recency == 1


def test_given_parts_come_back_and_code_is_asked_for(tmp_path):
    spec = symrl.EnvSpec.from_env(Counter())

    def custom():
        return symrl.DeterministicMLPPolicy(
            spec, network=lambda params, obs: dense(params, "out", obs, 1)
        )

    critic = symrl.ContinuousMLPQ(spec, hidden=(3,), activation="tanh")
    critic.define_exe(
        symrl.Updater(symrl.SGD(symrl.CosineSchedule(1, 0, 9), momentum=0.5), {"out_*": None})
    )
    agent = symrl.DDPG(spec, policy=custom(), critic=critic, normalize_observations=False)
    agent.save(tmp_path)
    with pytest.raises(symrl.CheckpointError, match="pass it as policy="):
        symrl.load(tmp_path)
    loaded = symrl.load(tmp_path, policy=custom())
    assert loaded.critic.get_qvals([[1]], [[1]]) == critic.get_qvals([[1]], [[1]])
    assert repr(loaded.critic.updater.optimizer) == repr(critic.updater.optimizer)
    assert loaded.critic.updater.optimizer_of("out_bias") is None and loaded.predict(
        [2]
    ) == agent.predict([2])


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s["recipes"]["policy"]["part"]["keywords"].update(hidden=[10**4, 10**4]),
        lambda s: s["recipes"]["replay"]["part"]["keywords"].update(capacity=10**15),
        lambda s: s["recipes"]["noise"]["part"].update({"class": "os.system"}),
        lambda s: s["config"].update(n_envs=10**9),
        lambda s: s.update(
            observation_space={"type": "Discrete", "n": 10**12, "start": 0, "dtype": "int64"}
        ),
        lambda s: s.update(agent="Dreamer"),
        lambda s: s["parts"].pop("critic"),
    ],
)
def test_forged_claims_are_refused(change, stored, tmp_path):
    state = checkpoints.read(stored / "DDPG", "agent")
    change(state)
    checkpoints.write(tmp_path, "agent", state)
    with pytest.raises(symrl.CheckpointError):
        symrl.load(tmp_path)


def test_a_pending_sample_is_saved_and_a_stated_rate_wins_over_a_schedule(tmp_path):
    agent, obs = symrl.PPO("CartPole-v1"), np.zeros(4)
    agent.policy.updater.optimizer.learning_rate = symrl.LinearSchedule(1, 0, 5)
    action = agent.sample(obs)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, policy_lr=agent.config.policy_lr)
    loaded.observe(obs, action, 1, obs, False, False)
    assert (loaded.steps, loaded.policy.updater.optimizer.learning_rate) == (1, 1e-3)


def test_best_trains_on_without_its_custom_replay_once_there_are_steps_again(tmp_path):
    class Mine(symrl.ReplayBuffer):
        pass

    small("DDPG", "Pendulum-v1", replay=Mine(1000)).train(30, progress=False).save(
        tmp_path, replay=False
    )
    with pytest.raises(symrl.UsageError, match="had a replay of yours"):
        symrl.load(tmp_path).train(1)
    agent = symrl.load(tmp_path, reset="replay")
    before = agent.updates
    assert agent.train(13, progress=False).updates == before and len(agent.replay) == 13
    assert agent.train(1, progress=False).updates == before + 4
