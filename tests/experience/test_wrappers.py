"""Wrappers as an option, the statistics that they keep, and the scale of rewards."""

import contextlib
import functools
import warnings

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import (
    ClipReward,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TransformReward,
)

import symrl
from symrl.agents import pgpe
from symrl.experience.collectors import single
from symrl.experience.reward_scale import RewardScale
from symrl.experience.transitions import Transitions
from tests.envs import KINDS, Counter, small, task_of, weights

SHORT = {"max_episode_steps": 9}
NORMALIZING = [NormalizeObservation, "gym.wrappers.NormalizeReward(gamma=0.9)"]


class Seen(gym.Wrapper):
    """Reports its last observation, as the agent would see it."""

    def step(self, action):
        obs, *rest, _ = self.env.step(action)
        return obs, *rest, {"seen": obs[0]}


def normalized_counter():
    return Seen(NormalizeObservation(Counter(4)))


def both_normalized():
    return NormalizeReward(NormalizeObservation(Counter()))


@pytest.mark.parametrize("stop", [20, 36])  # within episodes, and at their ends
def test_a_resume_under_normalising_wrappers_is_exact_and_silent(stop, tmp_path):
    wrappers = [*NORMALIZING, "FrameStackObservation(2)"]
    options = {"wrappers": wrappers, "env_kwargs": SHORT, "n_envs": 2, "normalize_rewards": True}
    agent = small("DDPG", "Pendulum-v1", **options).train(stop, progress=False)
    agent.save(tmp_path)
    with warnings.catch_warnings(action="error"):
        loaded = symrl.load(tmp_path)
        assert loaded.evaluate(1).mean == agent.evaluate(1).mean
        ends = [weights(one.train(30, progress=False)) for one in (agent, loaded)]
    assert ends[0].tobytes() == ends[1].tobytes() and agent.spec.observation_space.shape == (2, 3)


@pytest.mark.filterwarnings("ignore:The resume is not exact")
@pytest.mark.parametrize(
    "make",
    [
        lambda: normalized_counter,
        normalized_counter,
        lambda: SyncVectorEnv([normalized_counter] * 2),
        lambda: AsyncVectorEnv([normalized_counter], context="fork"),
        lambda: gym.wrappers.vector.TransformObservation(
            gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([lambda: Counter(4)])),
            lambda obs: obs.clip(-10, 10),
        ),
    ],
    ids=["function", "instance", "sync", "async", "vector wrapper"],
)
def test_evaluations_and_checkpoints_have_the_statistics_of_the_training(make, tmp_path):
    """A wrapper round the normalising one may rely on it, so symrl cannot take its place."""
    agent, stage = small("PPO", make(), rollout_steps=999), normalized_counter()
    agent.train(400, progress=False).save(tmp_path)
    loaded = symrl.load(tmp_path, env=make())
    for evaluate in (agent.evaluate, loaded.evaluate, functools.partial(symrl.evaluate, agent)):
        # Observations are uniform over 0 to 4. Fresh statistics would give 1.41 for the last one.
        seen = evaluate(env=stage, episodes=3).info["seen"]
        mean, variance = (agent.wrapper_statistics[0][key] for key in ("mean", "var"))
        assert seen == pytest.approx((4 - mean[0]) / variance[0] ** 0.5, abs=1e-6)
    assert stage.env.obs_rms.count < 1 and stage.env.update_running_mean
    assert loaded.train(2, progress=False).wrapper_statistics[0]["count"] > 200
    for misses_them in (agent.export, agent.imitate):
        with pytest.raises(symrl.UsageError, match="normalize_observations=True in its place"):
            misses_them(tmp_path / "policy.onnx")
    with pytest.raises(symrl.InvalidInputError, match="which has none"):
        symrl.evaluate(agent, Counter(4))


@pytest.mark.filterwarnings("ignore:The resume is not exact")
@pytest.mark.parametrize(
    "make",
    [
        lambda: both_normalized,
        both_normalized,
        lambda: SyncVectorEnv([both_normalized]),
        lambda: AsyncVectorEnv([both_normalized], context="fork"),
        lambda: gym.wrappers.vector.NormalizeReward(
            gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter]), epsilon=0.75)
        ),
    ],
    ids=["function", "instance", "sync", "async", "vector wrapper"],
)
def test_symrls_own_normalisers_do_the_work_of_gymnasiums(make, tmp_path):
    own = small("PPO", Counter, normalize_observations=True, normalize_rewards=True)
    own.train(48, progress=False)
    small("PPO", make(), normalize_observations=False).train(24, progress=False).save(tmp_path)
    agent = symrl.load(tmp_path, env=make()).train(24, progress=False)
    assert agent.policy.normalizer.mean == pytest.approx(own.policy.normalizer.mean)
    assert agent.reward_scale == pytest.approx(own.reward_scale)
    recording = agent.record(1, env=both_normalized())
    assert recording["obs"].ravel().tolist() == [0, 1, 2] and recording.evaluation.mean == 3


def test_an_export_under_a_normalising_wrapper_takes_raw_observations(tmp_path):
    agent = small("SAC", "Pendulum-v1", wrappers=NORMALIZING).train(40, progress=False)
    with pytest.warns(UserWarning, match="run it without NormalizeObservation"):
        model = tf.saved_model.load(str(agent.export(tmp_path / "policy")))
    played = agent.record(1)[0]
    np.testing.assert_allclose(
        np.hypot(*played["obs"][:, :2].T), 1, atol=1e-6
    )  # a cosine and a sine
    found = model.signatures["serving_default"](observation=tf.constant(played["obs"]))["action"]
    np.testing.assert_allclose(found, played["action"], atol=1e-4)


class Shaped(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 100, *rest


def halved():
    return ClipReward(RecordEpisodeStatistics(Counter()), 0, 0.5)


@pytest.mark.parametrize(
    ("env", "wrappers", "score"),
    [
        (Counter, ["ClipReward(0, 0.5)"], 3),
        (Counter, [Shaped, "TimeLimit(2)"], 2),
        (Counter, [NormalizeReward, "ClipReward(0, 0.5)"], 3),
        (lambda: Shaped(Counter()), ["ClipReward(0, 0.5)"], 303),
        (lambda: ClipReward(TransformReward(Counter(), lambda cost: -cost), -0.5, 0), [], -3),
        (lambda: gym.wrappers.vector.ClipReward(SyncVectorEnv([Counter] * 2), 0, 0.5), [], 3),
        *(
            (lambda x=x: SyncVectorEnv([halved] * 2, autoreset_mode=x), [], 3)
            for x in AutoresetMode
        ),
        (lambda: AsyncVectorEnv([halved], context="fork"), [], 3),
    ],
)
def test_every_return_is_the_tasks_own(env, wrappers, score):
    returns, rewards = [], []
    with small("DDPG", env, wrappers=wrappers) as agent:
        agent.train(
            24,
            on_episode=lambda _, episode: returns.append(episode["return"]),
            on_step=lambda _, step: rewards.append(step["reward"]),
            progress=False,
        )
        assert {*returns} == {agent.evaluate(3).mean} == {agent.record(1).returns[0]} == {score}
    assert abs(rewards[-1]) != 1  # it still learns from what the wrappers give


def test_rewards_that_are_changed_out_of_reach_are_refused():
    envs = AsyncVectorEnv([lambda: ClipReward(Counter(), 0, 0.5)], context="fork")
    with contextlib.closing(envs), pytest.raises(symrl.InvalidInputError, match="EpisodeStat"):
        small("PPO", envs).train(1)


class Centred(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = gym.wrappers.utils.RunningMeanStd(shape=(1,))

    def observation(self, obs):
        self.moments.update(obs[None])
        return np.float32(obs - self.moments.mean)


class Peak(gym.ObservationWrapper):
    peak = 0.0

    def observation(self, obs):
        self.peak = 0.9 * self.peak + 1
        return obs / self.peak


def test_what_an_observation_wrapper_of_ones_own_has_learned_is_carried(tmp_path):
    agent = small("PPO", lambda: Seen(Centred(Counter(4)))).train(400, progress=False)
    seen = agent.evaluate(1).info["seen"]
    assert seen == pytest.approx(2, abs=0.01) and agent.wrapper_statistics[0]["count"] > 400
    small("PPO", Counter, wrappers=[Peak, Seen]).train(150, progress=False).save(tmp_path)
    loaded = symrl.load(tmp_path, env=Counter, wrappers=[Peak, Seen])
    assert loaded.evaluate(1).info["seen"] == pytest.approx(3 / 10)  # a new one would give 3 / 3.4


def test_statistics_are_saved_when_the_user_owns_the_loop(tmp_path):
    env, fresh = normalized_counter(), normalized_counter()
    agent = small("PPO", env)
    env.reset()
    env.step(np.zeros(1, np.float32))
    agent.save(tmp_path)
    symrl.load(tmp_path, env=fresh)
    assert fresh.env.obs_rms.mean == env.env.obs_rms.mean != 0


def test_a_saved_wrapper_from_elsewhere_needs_permission_and_a_function_is_asked_for(tmp_path):
    small("PGPE", "CartPole-v1", wrappers=[f"{__name__}:Seen()"]).save(tmp_path / "text")
    for env in (None, "CartPole-v1"):
        symrl.load(tmp_path / "text").save(tmp_path / "text")
        with pytest.raises(symrl.UsageError, match="allow_import"):
            symrl.load(tmp_path / "text").evaluate(1, env=env)
    assert "seen" in symrl.load(tmp_path / "text", allow_import=True).evaluate(1).info
    small("PGPE", "CartPole-v1", wrappers=Seen).save(tmp_path / "function")
    with pytest.raises(symrl.UsageError, match="wrappers="):
        symrl.load(tmp_path / "function").train(1)
    with pytest.raises(symrl.MissingCodeError, match="wrappers="):
        symrl.load(tmp_path / "function", env="CartPole-v1")
    assert "seen" in symrl.load(tmp_path / "function", wrappers=[Seen]).evaluate(1).info


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("TimeLimit(2 + 3)", "literal arguments"),
        ("TimeLimit(env, 3)", "without the environment"),
        ("TimeLimit(3)(4)", "literal arguments"),
        ("TimeLimit(3); 4", "literal arguments"),
        ("gymnasium.wrappers.NormaliseObservation", "Did you mean 'NormalizeObservation'"),
        ("RescaleAction(0, 1)", "Cannot apply the wrapper RescaleAction"),
        (lambda env: None, "not an environment"),
        (3, "function or its name"),
    ],
)
def test_a_bad_wrapper_is_named(wrapper, message):
    with pytest.raises(symrl.InvalidInputError, match=message):
        symrl.PPO("CartPole-v1", wrappers=[wrapper])


class Curriculum(gym.Wrapper):
    level = 0

    def reset(self, **options):
        self.level += 1
        return self.env.reset(**options)


class Visited(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.starts = []

    def reset(self, **options):
        self.starts.append(1)
        return self.env.reset(**options)


class HiddenBonus(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.reward = lambda reward, bonus=iter(range(999)): reward + next(bonus)  # noqa: B008


@pytest.mark.parametrize(
    ("env", "wrappers", "steps", "cause"),
    [
        ("Pendulum-v1", [Curriculum], 18, "Curriculum.level depends on more"),
        ("Pendulum-v1", [Visited], 18, "Visited.starts"),
        ("Pendulum-v1", [HiddenBonus], 12, "other rewards"),
        ("Pendulum-v1", [], 7, "an episode was longer than 6 steps"),
        ("BipedalWalker-v3", [], 3, "remembers earlier episodes"),
        (functools.partial(gym.make, "Pendulum-v1"), [], 9, "from an id"),
    ],
)
def test_a_resume_that_cannot_be_exact_says_why(env, wrappers, steps, cause, tmp_path, monkeypatch):
    if "longer" in cause:
        monkeypatch.setattr(single, "MAX_REPLAYED_ACTIONS", 6)
    task = {"env_kwargs": SHORT, "wrappers": wrappers}
    small("PPO", env, rollout_steps=99, **task).train(steps, progress=False).save(tmp_path)
    with pytest.warns(UserWarning, match=f"not exact: .*{cause}"):
        symrl.load(tmp_path, env=env, **task).train(1, progress=False)


def test_the_record_of_actions_has_one_bound_for_all_environments(monkeypatch):
    monkeypatch.setattr(single, "_ROOM_FOR_ACTIONS", 400)
    agent = small("PPO", "Pendulum-v1", n_envs=4, rollout_steps=999).train(600, progress=False)
    assert sum(map(len, agent._trainer.envs.collector._history)) == 400


def test_the_scale_is_the_deviation_of_each_environments_discounted_return():
    scale = RewardScale(0.5)
    assert scale.value == 1
    for rewards, lasts in [([1, 10], [False, True]), ([2, 20], [False, False]), ([4, 2], [0, 0])]:
        ends = np.array(lasts, bool)
        scale.observe(Transitions([], [], None, np.array(rewards), ends, ends, np.arange(2)))
    assert scale.value == pytest.approx(np.std([1, 10, 2.5, 20, 5.25, 12]))


@pytest.mark.parametrize("length", [10, 50, 1000, 10**6])
def test_values_fit_a_limit_whatever_the_time_limit(length):
    scale, steps = RewardScale(0.99), 20_000
    scale.limit = 5
    lasts = [(step + 1) % length == 0 for step in range(steps)]
    scale.observe_series(0, [7.0] * steps, [False] * steps, lasts)
    assert 700 / scale.value == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("name", [*KINDS, "XQC", "PolicyGradient"])
def test_with_normalised_rewards_their_unit_is_irrelevant(name):
    def train(unit):
        wrappers, rows = [lambda env: TransformReward(env, lambda reward: reward * unit)], []
        options = {"wrappers": wrappers, "env_kwargs": SHORT, "normalize_rewards": True}
        agent = small(name, task_of(name), **options)
        agent.train(48, progress=False, callbacks=lambda agent, row: rows.append(row))
        return weights(agent), rows[-1]["episode_return"], agent.updates

    tiny, huge = train(2.0**-20), train(2.0**20)  # powers of two round alike
    assert tiny[0].tobytes() == huge[0].tobytes() and tiny[1] == huge[1] and tiny[2] > 0


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("as_list", [False, True])
def test_every_form_of_info_is_read(mode, as_list):
    class Informing(Counter):
        def step(self, action):
            info = {"cost": {"fuel": np.float32(2), "deep": {"x": np.ones(1)}}, "a\r\nb": True}
            return *super().step(action)[:4], info

    env, rows = SyncVectorEnv([Informing] * 2, autoreset_mode=mode), []
    agent = small("PPO", gym.wrappers.vector.DictInfoToList(env) if as_list else env)
    agent.train(8, progress=False, callbacks=lambda agent, row: rows.append(row))
    infos = {key: value for key, value in rows[0].items() if key.startswith("info/")}
    assert infos == {"info/cost/fuel": 2, "info/cost/deep/x": 1, "info/a b": 1}


def test_ids_of_every_age_and_errors_without_words():
    assert small("PGPE", "breakout-v4", env_kwargs={"obs_type": "ram"}).spec.observation_dim == 128

    def make():
        raise AssertionError

    gym.register("Speechless-v0", make)
    with pytest.raises(symrl.InvalidInputError, match="AssertionError"):
        symrl.PPO("Speechless-v0")
    with pytest.raises(symrl.InvalidInputError, match="need an id or a function"):
        symrl.PPO(Counter(), wrappers=[NormalizeReward])


def test_pgpe_says_why_it_does_not_learn(monkeypatch):
    monkeypatch.setattr(pgpe, "MAX_EPISODE_STEPS", 50)
    agent = small("PGPE", "Pendulum-v1", n_envs=2)
    with pytest.warns(UserWarning, match="no update yet.*learns only when episodes end"):
        agent.train(90, progress=False)
    with pytest.raises(symrl.UsageError, match="No episode has ended in 100 steps"):
        agent.train(20, progress=False)
