"""Keys of an observation that only critics see."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces

import symrl
from tests.envs import UNIT, AnySpaces, Levelled, small
from tests.runtimes import FORMATS, describe, run_export

RANDOM = np.random.default_rng(0)
PLACE, WIND, OTHER_WIND = np.float32(RANDOM.uniform(-1, 1, (3, 5, 1)))
SEEN, WHOLE = {"place": PLACE}, {"place": PLACE, "wind": WIND}


def values(agent, obs):
    action = np.zeros((5, 1), np.float32)
    if isinstance(agent, symrl.TD7):
        return agent.critics(obs, action, *agent.fixed_encoder(obs, action))
    if agent.policy.state_field:
        state = np.zeros((5, agent.policy.state_field.size))
        return agent.critic.of(agent.policy.distribution(obs, state=state))
    is_q = isinstance(agent.critic, symrl.ContinuousMLPQ)
    return agent.critic.get_qvals(obs, action) if is_q else agent.critic.get_values(obs)


@pytest.mark.parametrize(
    ("name", "options"),
    [("DDPG", {}), ("TD7", {}), ("SAC", {}), ("PPO", {}), ("PPO", {"memory": "gru"})],
)
def test_the_critic_needs_the_key_and_the_policy_does_not(name, options, tmp_path):
    agent = small(name, "Levelled-v0", critic_only="wind", **options).train(40, progress=False)
    agent.save(tmp_path / "saved")
    agent, other = symrl.load(tmp_path / "saved"), WHOLE | {"wind": OTHER_WIND}
    actions = agent.player()(SEEN)
    assert np.ptp(actions) > 0
    unknown = WHOLE | {"wind": WIND * np.nan}
    for obs in (WHOLE, other, unknown):
        np.testing.assert_array_equal(agent.player()(obs), actions)
    first = {key: x[0] for key, x in unknown.items()}
    np.testing.assert_allclose(agent.player()(first), actions[0], atol=1e-6)
    np.testing.assert_allclose(agent.player()({"place": PLACE[0]}), actions[0], atol=1e-6)
    assert np.not_equal(values(agent, WHOLE), values(agent, other)).all()

    path = agent.export(tmp_path / "policy.h")
    assert describe(path)["inputs"].keys() - {"state"} == {"observation_place"}
    exported = run_export(path, "c", SEEN, state=np.zeros((5, 64)))["action"]
    np.testing.assert_allclose(exported, actions, atol=1e-5)


@pytest.mark.parametrize("format", FORMATS[:3])
def test_no_export_has_an_input_for_it(format, tmp_path):
    normalizer = symrl.ObservationNormalizer(Levelled())
    normalizer.update(WHOLE)
    policy = symrl.GaussianMLPPolicy(Levelled(), ignore=["wind"], normalizer=normalizer)
    path = policy.export(tmp_path / "policy", format=format)
    assert [*describe(path)["inputs"]] == ["observation_place"]
    np.testing.assert_allclose(
        run_export(path, format, SEEN)["action"], policy.predict(WHOLE), atol=1e-6
    )


def test_a_network_of_ones_own_gets_the_other_keys_and_acts_without_its_code(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    policy = symrl.DeterministicMLPPolicy(Levelled(), network=model, ignore="wind")
    agent = symrl.DDPG("Levelled-v0", policy=policy)
    assert agent.config.critic_only == ("wind",)
    agent.save(tmp_path)
    loaded = symrl.load(tmp_path, acting_only=True)
    np.testing.assert_allclose(loaded.predict(SEEN), agent.predict(WHOLE), atol=1e-6)
    assert [*describe(loaded.export(tmp_path / "p.h"))["inputs"]] == ["observation_place"]


def test_an_image_for_the_critic_gives_the_policy_no_convolutions():
    space = spaces.Dict(camera=spaces.Box(0, 255, (12, 12, 1), np.uint8), joints=UNIT)
    agent = symrl.PPO(AnySpaces(space, UNIT), critic_only=["camera"])
    assert agent.policy.describe().startswith("MLP 64-64") and "CNN" in agent.critic.describe()


def test_learning_never_goes_without_it():
    agent = small("SAC", Levelled(), critic_only="wind")
    action = agent.sample(SEEN)
    with pytest.raises(symrl.InvalidInputError, match="obs/wind"):
        agent.observe(SEEN, action, np.zeros(5), SEEN, np.zeros(5), np.zeros(5))
    with pytest.raises(symrl.InvalidInputError, match="obs/wind"):
        agent.critic.get_qvals(SEEN, action)


@pytest.mark.parametrize(
    ("name", "env", "options", "message"),
    [
        ("PPO", "Levelled-v0", {"critic_only": "wnid"}, "Did you mean 'wind'"),
        ("PPO", "Levelled-v0", {"critic_only": ["wind", "place"]}, "would see nothing"),
        ("PPO", "Levelled-v0", {"critic_only": 3}, "tuple of names"),
        ("SAC", "Pendulum-v1", {}, "Only a Dict observation"),
        ("PolicyGradient", "Levelled-v0", {"baseline": False}, "needs a critic"),
        ("DQN", "CartPole-v1", {}, "critic_only"),
    ],
)
def test_what_cannot_work_is_refused(name, env, options, message):
    with pytest.raises(symrl.InvalidInputError, match=message):
        small(name, env, **{"critic_only": "wind"} | options)


def test_a_given_policy_that_sees_the_key_is_refused():
    with pytest.raises(symrl.InvalidInputError, match="ignore="):
        symrl.PPO("Levelled-v0", policy=symrl.GaussianMLPPolicy(Levelled()), critic_only="wind")


@pytest.mark.parametrize("vectorized", [False, True])
def test_an_extra_that_a_reset_gives_belongs_to_the_observation(vectorized):
    class Keeper(symrl.DDPG):
        def build(self, builder):
            super().build(builder)
            builder.extra("place")
            builder.extra("next_place")

    env = gym.make_vec("Levelled-v0", 2) if vectorized else "Levelled-v0"
    batch = Keeper(env).train(40, progress=False).replay.sample(200)
    np.testing.assert_array_equal(batch["place"], batch["obs"]["place"][:, 0])
    np.testing.assert_array_equal(batch["next_place"], batch["next_obs"]["place"][:, 0])
