"""The options that people bring from other libraries, and defaults that suit the task."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

import symrl
from tests.envs import UNIT, Constant, Counter, small, weights


def test_target_kl_drops_the_rest_of_a_rollouts_minibatches():
    def trained(target):
        agent = small("PPO", "CartPole-v1", target_kl=target, policy_lr=0.05, epochs=5)
        return agent.train(16, progress=False)

    free, loose, tight = map(trained, (None, 1e3, 1e-7))
    assert weights(free).tobytes() == weights(loose).tobytes() and free.policy.updater.count == 10
    assert tight.policy.updater.count == tight.critic.updater.count == 1


def test_approx_kl_and_the_clip_fraction_of_worked_numbers():
    agent = small("PPO", "CartPole-v1", batch_size=2, epochs=1)
    data = {"obs": np.zeros((2, 4)), "action": np.array([0, 0]), "return": np.zeros(2)}
    pdist = np.array([[0.25, 0.75], [0.45, 0.55]])  # the new policy gives 0.5 and 0.5
    metrics = agent.improve(data | {"pdist": pdist, "advantage": np.zeros(2)})
    ratio = 0.5 / pdist[:, 0]
    assert metrics["approx_kl"] == pytest.approx(np.mean(ratio - 1 - np.log(ratio)), rel=1e-4)
    assert metrics["clip_fraction"] == 0.5


def test_the_shape_of_the_networks(tmp_path):
    symrl.PPO("Pendulum-v1", activation="elu", critic_hidden=[5], initial_std=0.2).save(tmp_path)
    agent = symrl.load(tmp_path)
    assert agent.policy.activation == agent.critic.activation == "elu"
    assert agent.critic.hidden == (5,) != agent.policy.hidden
    assert agent.policy.get_pdist(np.zeros((1, 3)))[0, 1] == pytest.approx(0.4)
    assert symrl.SAC("Pendulum-v1", activation="tanh").policy.activation == "tanh"
    for option in ({"initial_std": 0.2}, {"sde_steps": 4}):
        with pytest.raises(symrl.InvalidInputError, match="continuous actions"):
            symrl.PPO("CartPole-v1", **option)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_state_dependent_noise_lasts_and_keeps_the_distribution(name):
    options = {"warmup": "policy"} if name == "SAC" else {"initial_std": 0.1}
    agent = small(name, symrl.EnvSpec(Constant.observation_space, UNIT), sde_steps=4, **options)
    obs = np.tile([[1.0], [30.0]], (1000, 1))
    actions = np.array([agent.sample(obs) for _ in range(5)])[..., 0]
    assert (actions[0] == actions[3]).all() and (actions[3] != actions[4]).all()
    raw = np.arctanh(actions[0, ::2]) if name == "SAC" else actions[0, ::2]
    mean, std = agent.policy.get_pdist(obs[:1])[0].tolist()
    assert (raw.mean(), raw.std()) == pytest.approx((mean, std), abs=0.1 * std)
    again, moved = agent.sample(obs), agent.sample(obs[::-1])
    assert (again != moved).any() and np.corrcoef(again[:, 0], moved[:, 0])[0, 1] > 0


def test_functions_see_each_step_and_episode_and_may_stop_the_run():
    env = Counter(3, action_space=spaces.Box(-1, 1, (1,)))
    agent, steps, episodes = small("PPO", env, initial_std=5), [], []
    agent.train(
        100,
        progress=False,
        on_step=lambda agent, step: steps.append(step),
        on_episode=lambda agent, episode: episodes.append(episode) or len(episodes) == 2,
    )
    assert agent.steps == 6 and [step["next_obs"][0] for step in steps] == [1, 2, 3] * 2
    assert [step["action"] for step in steps] == env.actions and steps[2]["truncated"]
    assert episodes[0] == {"return": 3, "length": 3, "info": {"is_success": 0}, "env": 0}
    assert agent.train(9, progress=False, on_step=lambda agent, step: True).steps == 7


def test_suited_defaults_yield_to_the_user_and_to_a_subclass():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(symrl.configs.PPOConfig):
        epochs: int = 10  # as its base has for other tasks

    class Mine(symrl.PPO):
        config_type = Config

    config = Mine("Spot-v0", entropy_weight=0).config
    assert (config.epochs, config.entropy_weight, config.hidden) == (10, 0, ())


def test_a_default_schedule_yields_to_a_policys_own():
    own = symrl.LinearSchedule(1e-6, 0, updates=100)
    policy = symrl.GaussianMLPPolicy(symrl.PPO("Pendulum-v1").spec, hidden=(8,))
    policy.define_exe(symrl.Updater(symrl.Adam(own)))
    small("PPO", "Pendulum-v1", policy=policy).train(16, progress=False)
    assert policy.updater.count and policy.updater.optimizer.learning_rate is own


def test_a_rate_that_is_set_by_hand_ends_its_schedule_and_a_loaded_one_does_not(tmp_path):
    small("PPO", "Pendulum-v1").train(32, progress=False).save(tmp_path)
    agent = symrl.load(tmp_path).train(16, progress=False)
    assert agent.policy.updater.optimizer.learning_rate == agent.config.policy_lr(48)
    agent.policy.updater.optimizer.learning_rate = 0
    with pytest.warns(UserWarning, match="policy_lr was set by hand"):
        agent.save(tmp_path)
    for one in (agent, symrl.load(tmp_path)):
        assert one.train(16, progress=False).policy.updater.optimizer.learning_rate == 0


def test_a_critic_that_costs_ppo_its_default_normaliser_gets_a_warning():
    with pytest.warns(UserWarning, match="has no normaliser"):
        symrl.PPO("Pendulum-v1", critic=symrl.ValueMLP(symrl.PPO("Pendulum-v1").spec).define_exe())


def test_sampling_with_a_memory_needs_observe():
    agent, obs = small("PPO", "CartPole-v1", memory="gru"), np.zeros(4)
    agent.observe(obs, agent.sample(obs), 1, obs, False, False)
    agent.sample(obs)
    agent.sample(obs)  # the same question again
    with pytest.raises(symrl.UsageError, match="only with observe"):
        agent.sample(obs + 1)
