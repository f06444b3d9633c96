import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import symrl
from tests.environments.graphs import Choices, Drift, Slider


def test_it_swings_up_gymnasiums_pendulum_too():
    agent = symrl.SHAC("symrl/Pendulum-v1").train(150_000, progress=False)
    assert agent.loop == "native" and agent.evaluate(10, env="Pendulum-v1").mean > -300


def test_its_step_follows_the_gradient_of_the_return_as_worked_by_hand():
    """Through steps, but not through an episode's end; with a value only where one is cut."""

    class Calm(Drift):
        max_episode_steps = 3

        def transition(self, ctx, state, action):
            x = state["x"] + action[:, 0]
            return {"x": x, "age": state["age"] + 1}, -(x**2), abs(x) > 1.2

    policy = symrl.GaussianMLPPolicy(Calm(), hidden=(), squash=True)
    policy.define_exe(symrl.SGD(1.0), init={"out_bias": [0.3, -15]})  # as good as no noise
    options = {"normalize_observations": False, "normalize_rewards": False, "gamma": 0.9}
    agent = symrl.SHAC(Calm, policy=policy, n_envs=8, rollout_steps=5, **options)
    with pytest.warns(UserWarning, match="no update"):
        agent.train(32, progress=False)
    held, start = agent.rollout._columns, policy.get_parameters_flat()
    other, critic = policy.clone(), agent.critic.clone()
    agent.train(8, progress=False)
    obs = held.obs[0].array.reshape(5, 8, 2)
    last, ended = held.is_last.array.reshape(5, 8), held.terminated.array.reshape(5, 8)
    assert ended.any() and (last & ~ended).any()

    def mean_return(parameters):
        other.set_parameters_flat(parameters)
        total, now, discount = 0.0, obs[0], np.ones(8)
        for t in range(5):
            x = now[:, 0] + other.get_actions(now)[:, 0]
            now = np.stack([x, now[:, 1] + 1], axis=1)
            is_cut = (last[t] | (t == 4)) & ~ended[t]
            total += (discount * (-(x**2) + 0.9 * is_cut * critic.get_values(now))).sum()
            discount = np.where(last[t], 1, 0.9 * discount)
            now = np.where(last[t][:, None], obs[min(t + 1, 4)], now)
        return total / 40

    shifts = 1e-2 * np.eye(len(start))
    slope = [(mean_return(start + shift) - mean_return(start - shift)) / 2e-2 for shift in shifts]
    np.testing.assert_allclose(policy.get_parameters_flat() - start, slope, rtol=0.02, atol=2e-3)


def test_noise_in_a_transition_and_a_changed_attribute_count():
    class Gamble(Drift):
        """The noise that an action causes is paid for a step later."""

        pay = 0.5

        def transition(self, ctx, state, action):
            x = action[:, 0] * ctx.normal(state["x"].shape)
            reward = self.pay * action[:, 0] - state["x"] ** 2
            return state | {"x": x}, reward, False

    policy = symrl.GaussianMLPPolicy(env := Gamble(), hidden=(), squash=True)
    policy.define_exe(symrl.Adam(3e-3), init={"out_bias": [0, -15]})
    agent = symrl.SHAC(env, policy=policy, n_envs=32, rollout_steps=3)
    for env.pay in (0.5, -0.5):
        assert agent.train(40_000, progress=False).predict([0, 0]) == pytest.approx(
            [env.pay / 2], abs=0.12
        )


class Rounded(Drift):
    def push(self, action):
        return tf.round(action[:, 0])


class Switched(Drift):
    action_space = spaces.Box(-1, 1, (2,))

    def push(self, action):
        return action[:, 0] + tf.cast(action[:, 1] > 0, tf.float32)


class Stopped(Drift):
    def push(self, action):
        return tf.sign(action[:, 0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v1", "needs a symrl.GraphEnv"),
        (Slider, "all TensorFlow"),
        (Choices, "Box|continuous"),
        (Rounded, "with respect to the action is 0"),
        (Stopped, "with respect to the action is 0"),
        (Switched, r"is 0 in the components \[1\]"),
    ],
)
def test_an_environment_without_gradients_is_refused(env, message):
    with pytest.raises(symrl.InvalidInputError, match=message):
        symrl.SHAC(env)


def test_an_action_that_has_no_effect_at_first_is_taken():
    class Late(Drift):
        def transition(self, ctx, state, action):
            speed = tf.cast(state["age"][:, None] > 2, tf.float32)
            return super().transition(ctx, state, speed * action)

    assert symrl.SHAC(Late).predict([0, 0]).shape == (1,)


def test_a_gradient_that_is_nan_names_the_usual_causes():
    class Rooted(Drift):
        def push(self, action):
            return tf.where(action[:, 0] > 0, tf.sqrt(action[:, 0]), 0.0)

    with pytest.raises(symrl.InvalidInputError, match=r"NaN.*tf\.where"):
        symrl.SHAC(Rooted)


def test_it_loads_without_its_environment_and_is_saved_again(tmp_path):
    agent = symrl.SHAC(Drift, hidden=(4,), rollout_steps=2).train(20, progress=False)
    agent.save(tmp_path / "first")
    (loaded := symrl.load(tmp_path / "first")).save(tmp_path / "second")
    assert loaded.predict([0.5, 1]) == agent.predict([0.5, 1])
    assert symrl.load(tmp_path / "second", env=Drift).train(20, progress=False).updates > 2
    with pytest.raises(symrl.UsageError, match="only in train"):
        agent.observe([0, 0], [0], 0, [0, 1], False, False)


def test_a_clone_is_held_while_the_critic_learns_also_after_loading(tmp_path):
    data = {"obs": [[0.5, 0], [-0.5, 1]], "action": [[0.2], [0.2]]}
    agent = symrl.SHAC(Drift, hidden=(4,), rollout_steps=2).imitate(data, 1, progress=False)
    clone, critic = agent.policy.get_parameters_flat(), agent.critic.get_parameters_flat()
    agent.save(tmp_path)
    agent = symrl.load(tmp_path, env=Drift).train(20_000, progress=False)
    np.testing.assert_array_equal(agent.policy.get_parameters_flat(), clone)
    assert agent.loop == "native" and (agent.critic.get_parameters_flat() != critic).any()
    assert (agent.train(8, progress=False).policy.get_parameters_flat() != clone).any()
