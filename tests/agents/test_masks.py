"""`Choosy` fails on any action that its mask forbids."""

import functools
import itertools
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import symrl
from symrl.graphs import dense
from symrl.utils import nests
from tests.envs import Choosy, Counter, small, weights
from tests.runtimes import FORMATS, describe, run_export

NAMES, WAYS = ["PPO", "PenaltyPPO", "PolicyGradient", "DQN"], ["method", "info", "obs"]
SPACES = [None, spaces.MultiDiscrete([3, 2], start=[1, -1]), spaces.MultiBinary(2)]


def masked(name, env, **options):
    return small(name, env, action_masks=True, **options)


@pytest.mark.parametrize(
    ("name", "way"),
    [*itertools.product(["PPO", "DQN"], WAYS), ("PenaltyPPO", "method"), ("PolicyGradient", "obs")],
)
def test_training_evaluation_and_exports_keep_to_the_mask(name, way, tmp_path):
    turn = NAMES.index(name) + WAYS.index(way)
    make = functools.partial(Choosy, way, None if name == "DQN" else SPACES[turn % 3])
    agent = masked(name, make, n_envs=2, normalize_observations=True)
    before = weights(agent)
    agent.train(40, progress=False).save(tmp_path / "agent")
    assert (weights(agent) != before).any() and agent.backend == "native"
    played = symrl.load(tmp_path / "agent", env=make).record(1)[0]
    assert symrl.evaluate(agent, make, episodes=1).mean == played["reward"].sum()
    mask = {} if way == "obs" else {"mask": played["action_mask"]}
    np.testing.assert_array_equal(agent.predict(played["obs"], **mask), played["action"])
    format = FORMATS[WAYS.index(way)]
    path = agent.export(tmp_path / "model", format=format)
    exported = run_export(path, format, played["obs"], **mask)
    np.testing.assert_array_equal(exported["action"], played["action"])
    np.testing.assert_array_equal(exported["pdist"] > 0, played["action_mask"])
    assert [name for name in describe(path)["inputs"] if "mask" in name] == ["action_mask"]
    header = run_export(agent.export(tmp_path / "model.h"), "c", played["obs"], **mask)
    np.testing.assert_array_equal(header["action"], played["action"])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("way", WAYS)
def test_the_replay_has_each_observations_own_mask(way, mode):
    envs = SyncVectorEnv([lambda n=n: Choosy(way, length=n) for n in (4, 5)], autoreset_mode=mode)
    agent = masked("DQN", envs, warmup_steps=99)
    if way == "method" and mode is AutoresetMode.SAME_STEP:
        with pytest.raises(symrl.InvalidInputError, match="another autoreset_mode"):
            agent.train(1)
        masked("PPO", envs, rollout_steps=99).train(30, progress=False)
        return
    batch = agent.train(30, progress=False).replay.sample(200, n_step=2)
    for key in ("", "next_"):
        counts = nests.leaves(batch[f"{key}obs"])[-1][1][:, 0]
        np.testing.assert_array_equal(batch[f"{key}action_mask"], [*map(Choosy().mask, counts)])


def test_probabilities_entropy_and_kl_against_worked_numbers():
    policy = symrl.CategoricalMLPPolicy(Choosy(), hidden=(), masked=True)
    obs, mask = [[0]], [[1, 0, 1, 0]]
    old = policy.get_pdist(obs, mask=mask)
    policy.params["out_bias"] = np.log([1, 50, 3, 70])
    np.testing.assert_allclose(new := policy.get_probs(obs, mask=mask), [[0.25, 0, 0.75, 0]], 1e-6)
    assert policy.compute_entropy(new) == pytest.approx(np.log(4) - 0.75 * np.log(3))
    surrogate, kl = policy.compute_surr_kl(old, obs, [3], [2.0], mask=mask)
    assert (surrogate, kl) == pytest.approx((3, np.log(4 / 3) / 2), 1e-5)
    gradient = policy.compute_lagrangian(1.0, old, obs, [3], [2.0], mask=mask)[1]
    np.testing.assert_allclose(gradient[-4:], [-0.5, 0, 0.5, 0], atol=1e-6)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_resume_and_a_loop_of_ones_own_equal_train(name, tmp_path):
    task = {"env_kwargs": {"way": "info"}}
    masked(name, "Choosy-v0", **task).train(18, progress=False).save(tmp_path)
    with warnings.catch_warnings(action="error"):
        resumed = symrl.load(tmp_path).train(22, progress=False)
    env = Choosy("info")
    agent, (obs, info) = masked(name, symrl.EnvSpec.from_env(env)), env.reset()
    for _ in range(40):
        action = agent.sample(obs, mask=info["action_mask"])
        next_obs, *outcome, info = env.step(action)
        extras = {"next_action_mask": info["action_mask"]} if name == "DQN" else None
        agent.observe(obs, action, outcome[0], next_obs, *outcome[1:], extras=extras)
        agent.learn()
        obs, info = env.reset() if outcome[2] else (next_obs, info)
    assert weights(agent).tobytes() == weights(resumed).tobytes()


def test_a_network_of_ones_own_stays_masked_without_its_code(tmp_path):
    def policy():
        return symrl.CategoricalMLPPolicy(Choosy(), network=lambda p, x: dense(p, "fc", x, 4))

    masked("DQN", "Choosy-v0", policy=policy()).train(20, progress=False).save(tmp_path)
    for options in ({"acting_only": True}, {"policy": policy()}):
        loaded = symrl.load(tmp_path, **options)
        assert [loaded.predict([0], mask=mask) for mask in np.eye(4)] == [1, 2, 3, 4]
        with pytest.raises(symrl.InvalidInputError, match="needs mask="):
            loaded.predict([0])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1], r"bad mask at step 6: action_mask must have shape \(5,\), got \(2,\)"),
        ([1, 1, 1, 0, 0], "bad mask at step 6: action_mask allows no action in component 1"),
        (([0, 0, 0], [1, 1]), "allows no action in component 0"),
        ([0.5] * 5, "only 0 and 1"),
        (None, "no action mask at step 6"),
    ],
)
def test_a_bad_mask_names_the_environment_and_the_step(mask, message):
    envs = [Choosy("method", SPACES[1]) for _ in range(2)]
    usual = envs[1].action_masks
    envs[1].action_masks = lambda: mask if envs[1].count == 3 else usual()
    with pytest.raises(symrl.InvalidInputError, match=f"Environment 1 gave .*{message}"):
        masked("PPO", iter(envs).__next__, n_envs=2).train(9, progress=False)


def test_masks_that_would_be_ignored_are_refused():
    with pytest.raises(symrl.InvalidInputError, match="masks need Discrete"):
        masked("PPO", Counter())
    with pytest.raises(symrl.InvalidInputError, match="needs action_masks=True"):
        small("PPO", Choosy()).predict([0], mask=[1, 1, 0, 0])
    agent = masked("DQN", Choosy())
    agent.sample([0], mask=[1, 1, 0, 0])
    with pytest.raises(symrl.InvalidInputError, match="next_action_mask"):
        agent.observe([0], 1, 0, [1], False, False)
    with pytest.raises(symrl.InvalidInputError, match="forbids"):
        agent.observe([0], 3, 0, [1], True, False)
