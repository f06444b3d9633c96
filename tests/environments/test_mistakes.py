"""Each mistake in a graph environment is named, or gives the right result all the same."""

import random

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import symrl
from tests.environments.graphs import Choices, Drift
from tests.envs import small, weights


def changed(place, change):
    """A `Drift` in which `change` alters one result of `transition`."""

    class Mistaken(Drift):
        def transition(self, ctx, state, action):
            results = [*super().transition(ctx, state, action)]
            results[place] = change(results[place])
            return tuple(results)

    return Mistaken


def having(**attributes):
    return type("Mistaken", (Drift,), attributes)


MISTAKES = {
    r"reward must have shape \(n\), but for n = 3 has \(3, 1\)": changed(1, lambda r: r[:, None]),
    "terminated must be bool, got float32": changed(2, lambda x: tf.cast(x, tf.float32)),
    "fourth result must be a dict of infos": changed(3, lambda infos: infos["is_success"]),
    r"keys \['x'\], but initial \['age', 'x'\]": changed(0, lambda state: {"x": state["x"]}),
    "'age' is float32, but in initial int32": changed(0, lambda s: s | {"age": s["x"]}),
    r"state 'x' must have shape \(n\)": changed(0, lambda s: s | {"x": s["x"][:, None] + s["x"]}),
    "Python cannot decide on a tensor": changed(1, lambda r: r if r[0] > 0 else -r),
    "NumPy cannot compute with a tensor": changed(1, np.sin),
    "Draw with ctx": changed(1, lambda r: r + np.random.default_rng().normal(size=r.shape)),
    "draws from tf.random": changed(1, lambda r: r + tf.random.normal(r.shape)),
    "NumPy or Python": changed(1, lambda r: r + random.choice([0.0] * 999 + [1.0])),
    "would not be seeded": changed(1, lambda r: r + tf.random.truncated_normal(r.shape)),
    r"observation must have shape \(n, 2\)": having(observe=lambda self, state: state["x"]),
    "must be whole numbers": having(observation_space=spaces.MultiDiscrete([3, 3])),
    "initial must give a dict": having(initial=lambda self, ctx, n: tf.zeros(n)),
    r"must return \(state, reward, terminated\)": having(transition=lambda *given: given[2]),
    "needs a Gymnasium space as action_space": having(action_space=3),
    "max_episode_steps": having(max_episode_steps=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_it_is_named_before_any_step(message):
    with pytest.raises(symrl.InvalidInputError, match=message):
        small("PPO", MISTAKES[message], n_envs=3).train(3, progress=False)


@pytest.mark.parametrize("loop", ["native", "python"])
def test_nan_in_one_of_1000_copies_is_named_and_reaches_nothing(loop):
    class Failing(Drift):
        def transition(self, ctx, state, action):
            after, reward, _, infos = super().transition(ctx, state, action)
            is_hit = (tf.range(reward.shape[0]) == 617) & (after["age"] == 3)
            return after | {"x": tf.where(is_hit, np.nan, after["x"])}, reward, False, infos

    options = {"n_envs": 1000, "replay_capacity": 9000, "updates_per_step": 0.002, "loop": loop}
    agent = small("DDPG", Failing, normalize_observations=True, **options)
    with pytest.raises(
        symrl.InvalidInputError,
        match=r"Environment 617 .* at step 2,618 \(step 3 of its episode\): state 'x' must be fin",
    ):
        agent.train(9000, progress=False)
    assert agent.steps == len(agent.replay) == agent.policy.normalizer.count == 2000
    assert np.isfinite(weights(agent)).all() and np.isfinite(agent.policy.normalizer.mean).all()
    assert agent.train(2000, progress=False).steps == 4000  # in new episodes


def test_a_choice_outside_its_space_and_a_mask_that_allows_nothing_are_named():
    class Older(Choices):
        max_episode_steps = 20

    class Stuck(Choices):
        def action_masks(self, state):
            return tf.tile(state["age"][:, None] < 2, [1, 3])

    for env, message in {Older: "age.* must lie in Discrete", Stuck: "allows no action"}.items():
        agent = small("PPO", env, env_kwargs={"edge": 100.0}, action_masks=True)
        with pytest.raises(symrl.InvalidInputError, match=message):
            agent.train(20, progress=False)


def test_an_operation_that_is_not_native_runs_on_another_back_end():
    plain = small("PPO", changed(1, lambda r: r + 0), n_envs=3)
    other = small("PPO", changed(1, lambda r: r + 0 * tf.math.bessel_i0e(r)), n_envs=3)
    assert other.loop == "python" and "BesselI0e" in other.loop_reason
    results = [weights(agent.train(96, progress=False)) for agent in (plain, other)]
    np.testing.assert_allclose(*results, atol=1e-4)


def test_an_index_outside_an_array_is_an_error():
    env = changed(0, lambda s: s | {"x": tf.gather([0.0, 0.1, 0.2], s["age"])})
    with pytest.raises(symrl.ConditionError, match="Gather"):
        small("PPO", env).train(9, progress=False)


def test_a_counter_in_python_is_refused():
    class Counting(Drift):
        def initial(self, ctx, n):
            self.age, self.edge = 0, 1.0  # the second changes nothing
            return super().initial(ctx, n)

        def transition(self, ctx, state, action):
            self.age += 1
            return super().transition(ctx, state, action)[0], 0, self.age > 3

    with pytest.raises(symrl.InvalidInputError, match=r"changes self\.age in a method"):
        symrl.PPO(Counting).evaluate(1)
