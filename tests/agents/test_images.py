"""Convolutions for images, and an encoder for each leaf."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import symrl
from symrl import graphs
from symrl.agents.base.saving import content
from symrl.utils import nests
from symrl.utils.images import image_leaves, sides
from tests.envs import UNIT, AnySpaces, small, weights
from tests.runtimes import run_export


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(("size", "stride"), [(4, 2), (3, 2), (6, 4)])
def test_a_convolution_and_its_gradients_are_tensorflows(size, stride):
    def network(params, x):
        return graphs.conv(params, "c", x, 5, size, stride=stride)

    graph, generator = graphs.Graph(network, {"x": (11, 14, 3)}), np.random.default_rng(0)
    shapes = [(2, 11, 14, 3), (size, size, 3, 5), (5,)]
    inputs = [generator.normal(size=shape).astype(np.float32) for shape in shapes]

    def both(ctx, x, weight, bias):
        with tf.GradientTape() as tape:
            tape.watch([x, weight])
            y = graph.apply({"c_weight": weight, "c_bias": bias}, [x])[0]
            loss = tf.reduce_sum(y**2)
        return y, *tape.gradient(loss, [x, weight])

    x, weight, bias = map(tf.constant, inputs)
    with tf.GradientTape() as tape:
        tape.watch([x, weight])
        y = tf.nn.conv2d(x, weight, stride, "VALID") + bias
        loss = tf.reduce_sum(y**2)
    found = symrl.compile(both, backend="native")(*inputs)
    for got, expected in zip(found, [y, *tape.gradient(loss, [x, weight])], strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("space", "axes"),
    [
        (pixels(84, 84), (0, 1)),
        (pixels(210, 160, 3), (0, 1)),
        (pixels(4, 84, 84), (1, 2)),
        (pixels(4, 84, 84, 1), (1, 2)),
        (pixels(2, 3, 64, 48), (2, 3)),
        (spaces.Box(0, 1, (64, 64, 3)), (0, 1)),
        (spaces.MultiBinary([10, 10, 4]), (0, 1)),
        (pixels(128), None),
        (pixels(4, 128), None),
        (spaces.Box(-np.inf, np.inf, (16, 17)), None),
    ],
)
def test_images_are_told_from_other_arrays(space, axes):
    assert (sides(space.shape) if image_leaves(space, "auto") else None) == axes


@pytest.mark.parametrize(("name", "steps"), [("PPO", 4096), ("DQN", 3500)])
def test_the_default_encoder_learns_from_pixels(name, steps, capsys):
    agent = getattr(symrl, name)("Spot-v0").train(steps)
    assert agent.evaluate(100).mean >= 0.95 and agent.backend == "native"
    size = agent.policy.params.size
    assert f"policy: CNN on 12x12x3 + linear, {size:,} parameters" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "format"), [("PPO", "onnx"), ("TD3", "litert"), ("PGPE", "savedmodel"), ("SAC", "c")]
)
def test_each_leaf_has_its_own_encoder(name, format, tmp_path):
    space = spaces.Dict(
        eye=pixels(2, 10, 12, 1), gear=spaces.Discrete(3), joints=spaces.Box(90, 99, (2,))
    )
    make = functools.partial(AnySpaces, space, UNIT)
    agent = small(name, make, normalize_observations=True).train(20, progress=False)
    assert agent.policy.graph.shared_size == 128 + 3 + 2
    assert agent.policy.normalizer.mean == pytest.approx([94.5, 94.5], abs=2.5)
    batch = nests.stack([make().reset()[0]] * 2)
    agent.save(tmp_path / "agent")
    loaded = symrl.load(tmp_path / "agent")
    assert weights(loaded).tobytes() == weights(agent).tobytes()
    exported = run_export(loaded.export(tmp_path / "model", format=format), format, batch)
    np.testing.assert_allclose(exported["action"], agent.predict(batch), atol=1e-5)


def test_ppos_critic_shares_and_trains_the_convolutions(monkeypatch):
    monkeypatch.setattr("symrl.agents.base.on_policy._MAX_ASSESSED_NUMBERS", 100)
    agent, obs = (
        small("PPO", "Spot-v0", batch_size=6, entropy_weight=0),
        gym.make("Spot-v0").reset(seed=0)[0][None],
    )
    assert "cnn_conv1_weight" not in agent.critic.params
    seen, before = [], dict(agent.policy.params)
    agent.prepare()
    agent.improve = lambda data: seen.append(data) or {}
    (data,) = agent.train(16, progress=False) and seen
    assert data["obs"].dtype == np.uint8
    np.testing.assert_allclose(data["pdist"], agent.policy.get_pdist(data["obs"]), atol=1e-6)
    value = agent.critic.get_values(obs)
    symrl.PPO.improve(agent, data | {"advantage": np.zeros(16), "return": np.full(16, 5.0)})
    assert agent.critic.get_values(obs) > value
    assert (agent.policy.params["cnn_conv1_weight"] != before["cnn_conv1_weight"]).any()


def test_a_checkpoint_from_before_the_encoder_keeps_its_flat_network(tmp_path):
    agent = small("DQN", "Spot-v0", encoder="flat")
    state = content(agent, agent._setup, replay=True)
    del state["config"]["encoder"]
    symrl.checkpoint.checkpoints.write(tmp_path, "agent", state)
    assert symrl.load(tmp_path).policy.params["fc1_weight"].shape == (432, 8)


def test_an_encoder_that_cannot_apply_is_refused():
    with pytest.raises(symrl.InvalidInputError, match="needs an array of 2 to 4 axes"):
        symrl.PPO("CartPole-v1", encoder="cnn")
    for encoder in ("cnn", "auto"):
        with pytest.raises(symrl.InvalidInputError, match="nothing to normalise"):
            symrl.PPO("Spot-v0", normalize_observations=True, encoder=encoder)


def test_a_normaliser_on_an_image_needs_a_flat_network():
    agent = symrl.PPO("Spot-v0", normalize_observations=True, encoder="flat")
    assert agent.policy.params["fc1_weight"].shape == (432, 64)


def test_a_convolutional_policy_of_ones_own_gets_the_defaults_for_images():
    policy = symrl.CategoricalMLPPolicy(symrl.DQN("Spot-v0").spec, encoder="cnn")
    assert symrl.DQN("Spot-v0", policy=policy).config.replay_capacity == 100_000


@pytest.mark.parametrize("kind", [symrl.ReplayBuffer, symrl.PrioritizedReplayBuffer])
def test_a_replay_keeps_each_frame_once(kind):
    frames = np.random.default_rng(0).integers(256, size=(2, 160, 84, 84), dtype=np.uint8)
    replay = kind(100)
    for time, worker in np.ndindex(150, 2):
        obs, next_obs = ({"eye": frames[worker, t : t + 4], "time": t} for t in (time, time + 1))
        step = {"obs": obs, "action": worker, "reward": 0.0, "next_obs": next_obs}
        replay.add(step | {"terminated": False, "is_last": time % 40 == 39}, worker)
    assert replay.nbytes < 1.15 * 100 * 84 * 84
    smaller = kind(30)
    smaller.set_state(replay.get_state())
    obs, next_obs = (
        {"eye": np.stack([frames[1, t : t + 4] for t in times]), "time": times}
        for times in (np.arange(5), np.arange(1, 6))
    )
    ends = dict.fromkeys(("terminated", "is_last"), np.zeros(5, bool))
    steps = {"obs": obs, "action": np.ones(5, int), "reward": np.zeros(5), "next_obs": next_obs}
    smaller.extend(steps | ends)
    assert smaller.nbytes < 50 * 84 * 84
    for one in (replay, smaller):
        batch = one.sample(50, blocks=2, n_step=3)
        for key in ("obs", "next_obs"):
            times = batch[key]["time"][..., None] + np.arange(4)
            assert (batch[key]["eye"] == frames[batch["action"][..., None], times]).all()
