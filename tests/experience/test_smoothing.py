import copy
import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d

from symrl.checkpoint.migrations import upgraded
from symrl.errors import CheckpointError, InvalidInputError, UsageError
from symrl.experience.replay.buffer import ReplayBuffer
from symrl.experience.replay.prioritized import PrioritizedReplayBuffer
from symrl.experience.replay.smoothing import (
    ExponentialSmoothing,
    GaussianSmoothing,
    UniformSmoothing,
    exponential_rewards,
    gaussian_rewards,
    uniform_rewards,
)
from symrl.utils import nests, recipes
from tests.envs import Counter, small

FUNCTIONS = {
    GaussianSmoothing: gaussian_rewards,
    ExponentialSmoothing: exponential_rewards,
    UniformSmoothing: uniform_rewards,
}
each_kind = pytest.mark.parametrize(
    ("wrapper", "amount"),
    [(GaussianSmoothing, 1), (ExponentialSmoothing, 0.25), (UniformSmoothing, 3)],
)


class Foreign:
    """A Dreamer-style replay."""

    def __init__(self):
        self.calls = []

    def add(self, step, worker=0, load=False):
        if "refuse" in step:
            raise step["refuse"]
        self.calls.append((step, worker, load))

    def __len__(self):
        return len(self.calls)

    def column(self, key, worker=0):
        return [step[key] for step, owner, _ in self.calls if owner == worker]


def step(t, reward, last=False, **more):
    flags = {"terminated": False, "is_last": last}
    return {"obs": [t], "action": 0.0, "reward": reward, "next_obs": [t + 1], **flags, **more}


def smoothed(wrapper, rewards, *options, **keywords):
    episode = {"reward": rewards}
    FUNCTIONS[wrapper](episode, *options, **keywords)
    return episode["reward"]


def play(replay, rewards):
    for t, reward in enumerate(rewards):
        replay.add(step(t, reward, t == len(rewards) - 1))
    return replay


MIDDLE = [0.647894, 2.903657, 4.787322, 2.903657, 0.647894]
EDGE = [0.001606, 0.054788, 0.702682, 3.606339, 8.393661]
TABLE = {
    (UniformSmoothing, 2, "uniform"): [[0, 6, 6, 0, 0], [0, 0, 0, 6, 12], [6, 0, 0, 0, 0]],
    (UniformSmoothing, 3, "uniform"): [[0, 4, 4, 4, 0], [0, 0, 0, 4, 8], [8, 4, 0, 0, 0]],
    (UniformSmoothing, 3, "uniform_before"): [[4, 4, 4, 0, 0], [0, 0, 4, 8, 12], [4, 0, 0, 0, 0]],
    (UniformSmoothing, 3, "uniform_after"): [[0, 0, 4, 4, 4], [0, 0, 0, 0, 4], [12, 8, 4, 0, 0]],
    (ExponentialSmoothing, 0.25): [
        [0, 0, 9, 2.25, 0.5625],
        [0, 0, 0, 0, 9],
        [12, 3, 0.75, 0.1875, 0.046875],
    ],
    (GaussianSmoothing, 1): [MIDDLE, EDGE, EDGE[::-1]],
}


@pytest.mark.parametrize("case", TABLE)
def test_worked_examples_from_integer_rewards(case):
    wrapper, *options = case
    for place, expected in zip((2, 4, 0), TABLE[case], strict=True):
        rewards = [12 * (t == place) for t in range(5)]
        np.testing.assert_allclose(smoothed(wrapper, rewards, *options), expected, atol=1e-6)
        replay = play(wrapper(Foreign(), *options), rewards)
        np.testing.assert_allclose(replay.column("reward"), expected, atol=1e-6)
        assert replay.column("reward_raw") == rewards


def plain_loop(wrapper, rewards, amount, kind=None):
    if wrapper is GaussianSmoothing:
        return gaussian_filter1d(np.array(rewards), amount, mode="nearest").tolist()
    if wrapper is ExponentialSmoothing:
        result = rewards[:1]
        for reward in rewards[1:]:
            result.append(amount * result[-1] + (1 - amount) * reward)
        return result
    window = {
        "uniform": range(-((amount - 1) // 2), amount // 2 + 1),
        "uniform_before": range(amount),
        "uniform_after": range(1 - amount, 1),
    }[kind]
    last = len(rewards) - 1
    return [np.mean([rewards[min(max(t + i, 0), last)] for i in window]) for t in range(last + 1)]


cases = st.one_of(
    st.tuples(st.just(GaussianSmoothing), st.floats(0.01, 20)),
    st.tuples(st.just(ExponentialSmoothing), st.floats(0.01, 0.99)),
    st.tuples(
        st.just(UniformSmoothing),
        st.integers(1, 30),
        st.sampled_from(["uniform", "uniform_before", "uniform_after"]),
    ),
)
numbers = st.floats(-100, 100)
events = st.tuples(st.integers(0, 2), numbers, st.sampled_from([*"......", "last", "first", "cut"]))


@given(cases, st.lists(events, max_size=40))
def test_interleaved_workers_match_a_plain_loop(case, script):
    wrapper, *options = case
    replay, episodes = wrapper(Foreign(), *options), {worker: [[]] for worker in range(3)}
    for worker, reward, event in script:
        if event == "cut":
            replay.flush(worker)
        if event in ("first", "cut"):
            episodes[worker].append([])
        replay.add(
            {"reward": reward, "is_last": event == "last", "is_first": event == "first"}, worker
        )
        episodes[worker][-1].append(reward)
        if event == "last":
            episodes[worker].append([])
    replay.flush()
    for worker, own in episodes.items():
        expected = [r for rewards in own if rewards for r in plain_loop(wrapper, rewards, *options)]
        np.testing.assert_allclose(replay.column("reward", worker), expected, atol=1e-9)


@given(cases, st.lists(numbers, min_size=1, max_size=30))
def test_preserve_return_keeps_the_total(case, rewards):
    wrapper, *options = case
    result = smoothed(wrapper, rewards, *options, preserve_return=True)
    assert result.sum() == pytest.approx(sum(rewards), abs=1e-8)
    replay = play(wrapper(Foreign(), *options, preserve_return=True), rewards)
    assert replay.column("reward") == result.tolist()


def test_clamping_changes_the_total_and_preserving_still_spreads():
    final = [0] * 29 + [1]
    assert smoothed(GaussianSmoothing, final, 3).sum() == pytest.approx(1.75, abs=0.01)
    assert smoothed(UniformSmoothing, final, 5, "uniform_after").sum() == pytest.approx(0.2)
    spread = partial(smoothed, preserve_return=True)
    np.testing.assert_allclose(spread(UniformSmoothing, [0, 6, 0], 3, "uniform_before"), [3, 3, 0])
    np.testing.assert_allclose(spread(ExponentialSmoothing, [7, 0, 0], 0.5), [4, 2, 1])


@each_kind
def test_one_step_is_unchanged(wrapper, amount):
    assert smoothed(wrapper, [0.1], amount).tolist() == [0.1]
    assert play(wrapper(Foreign(), amount), [0.1]).column("reward") == [0.1]


@each_kind
def test_columns_are_smoothed_along_time_and_keep_their_form(wrapper, amount):
    rewards = np.array([[0], [12], [0]], np.float32)
    expected = smoothed(wrapper, rewards[:, 0], amount)[:, None]
    np.testing.assert_array_equal(smoothed(wrapper, rewards, amount), expected, strict=True)
    result = np.array(play(wrapper(Foreign(), amount), rewards).column("reward"))
    np.testing.assert_array_equal(result, expected, strict=True)
    assert expected.dtype == np.float32
    assert rewards.tolist() == [[0], [12], [0]]


@each_kind
def test_functions_do_nothing_at_zero_or_a_second_time(wrapper, amount):
    episode = {"reward": [0, 12, 0]}
    FUNCTIONS[wrapper](episode, 0)
    assert episode == {"reward": [0, 12, 0]}
    for _ in range(2):
        FUNCTIONS[wrapper](episode, amount)
    once = smoothed(wrapper, [0, 12, 0], amount)
    np.testing.assert_equal(episode, {"reward": once, "reward_raw": np.array([0, 12, 0])})
    assert play(wrapper(Foreign(), 0), [0, 12, 0]).column("reward") == [0, 12, 0]


@each_kind
def test_nested_wrappers_smooth_once(wrapper, amount):
    replay = play(wrapper(GaussianSmoothing(Foreign(), 5), amount), [0, 12, 0])
    assert replay.column("reward") == smoothed(wrapper, [0, 12, 0], amount).tolist()


@each_kind
def test_only_exponential_passes_steps_on_at_once(wrapper, amount):
    replay = wrapper(Foreign(), amount)
    replay.add(step(0, 1), worker=3, load=True)
    assert len(replay) == (wrapper is ExponentialSmoothing)
    replay.end_episode()
    assert replay.calls == [(step(0, 1, reward_raw=1), 3, True)]


def test_held_steps_are_copies_and_the_callers_are_unharmed():
    replay, row = UniformSmoothing(Foreign(), 3), step(0, np.array(3.0), obs={"x": np.zeros(1)})
    replay.add(row)
    row["obs"]["x"] += 1
    row["reward"] += 3
    replay.add(row)
    replay.flush()
    assert replay.column("obs") == [{"x": 0}, {"x": 1}]
    assert replay.column("reward") == [4, 5]
    assert row == step(0, 6, obs={"x": 1})


@each_kind
def test_attributes_and_copies(wrapper, amount):
    replay = play(wrapper(PrioritizedReplayBuffer(9), amount), [1, 2])
    assert hasattr(replay, "update_priorities")
    assert not hasattr(wrapper(ReplayBuffer(9), amount), "update_priorities")
    for twin in (copy.copy(replay), copy.deepcopy(replay), pickle.loads(pickle.dumps(replay))):
        assert (type(twin), len(twin), twin.capacity) == (wrapper, 2, 9)
    replay.add(step(0, 1))
    replay.clear()
    replay.flush()
    assert len(replay) == 0


@each_kind
@pytest.mark.parametrize("end", ["flush", "end_episode"])
def test_n_step_returns_use_smoothed_rewards_and_stop_at_a_gap(wrapper, amount, end):
    replay = wrapper(ReplayBuffer(9), amount)
    replay.add(step(0, 0))
    replay.add(step(1, 12))
    getattr(replay, end)()
    replay.add(step(5, 100, last=True))
    batch = replay.sample(50, gamma=1, n_step=3)
    total = smoothed(wrapper, [0, 12], amount).sum()
    assert batch["reward"][batch["obs"].argmin()] == pytest.approx(total)


@each_kind
def test_extend_smooths_each_episode(wrapper, amount):
    rows = [step(t, t**2, last=t in (2, 6)) for t in range(7)]
    one, other = wrapper(ReplayBuffer(9), amount), wrapper(ReplayBuffer(9), amount)
    one.extend(nests.stack([row | {"action": np.float32(0)} for row in rows]))
    for row in rows:
        other.add(row)
    np.testing.assert_equal(one.sample(50), other.sample(50))
    with pytest.raises(UsageError, match="no extend"):
        wrapper(Foreign(), amount).extend(nests.stack(rows))


@each_kind
@pytest.mark.parametrize(
    ("inner", "name", "value"),
    [
        (partial(ReplayBuffer, 9), "obs", [1, 2]),
        (partial(ReplayBuffer, 9), "action", np.inf),
        (Foreign, "reward", np.nan),
        (Foreign, "reward", [1, 2]),
        (Foreign, "is_last", "yes"),
    ],
)
def test_a_bad_step_is_refused_at_once_and_loses_nothing(wrapper, amount, inner, name, value):
    replay = wrapper(inner(), amount)
    replay.add(step(0, 1))
    before = copy.deepcopy(replay.get_state())
    with pytest.raises(InvalidInputError, match=name):
        replay.add(step(1, 5, last=True) | {name: value})
    np.testing.assert_equal(replay.get_state(), before)
    replay.add(step(1, 1, last=True))
    assert len(replay) == 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_step_that_a_foreign_replay_refuses_takes_no_other_with_it(error):
    replay = UniformSmoothing(Foreign(), 3)
    replay.add(step(0, 0))
    replay.add(step(1, 12, refuse=error))
    with pytest.raises(error):
        replay.add(step(2, 0, last=True))
    replay.add(step(3, 7, last=True))
    assert replay.column("reward") == [4, 4, 7]


@pytest.mark.parametrize(
    ("wrapper", "name", "value"),
    [
        (GaussianSmoothing, "sigma", -1),
        (GaussianSmoothing, "sigma", np.nan),
        (ExponentialSmoothing, "alpha", 1),
        (UniformSmoothing, "delta", 2.5),
        (UniformSmoothing, "kernel_type", "before"),
    ],
)
def test_bad_amounts_are_refused_by_name(wrapper, name, value):
    options = {"delta": 3, name: value} if wrapper is UniformSmoothing else {name: value}
    with pytest.raises(InvalidInputError, match=name):
        wrapper(Foreign(), **options)
    with pytest.raises(InvalidInputError, match=name):
        FUNCTIONS[wrapper]({"reward": [1]}, **options)


def through_json(state):
    def pack(array):
        assert type(array) is np.ndarray
        assert array.dtype.kind in "biuf"
        return {"data": array.tolist(), "dtype": array.dtype.name}

    def unpack(item):
        return np.array(item["data"], item["dtype"]) if "dtype" in item else item

    return json.loads(json.dumps(state, default=pack), object_hook=unpack)


@each_kind
@pytest.mark.parametrize("preserve", [False, True])
def test_a_restored_wrapper_goes_on_bit_for_bit(wrapper, amount, preserve):
    rows = [step(t, np.float32(np.sin(t)), last=t in (2, 10, 11)) for t in range(12)]
    replay = wrapper(UniformSmoothing(ReplayBuffer(20, seed=3)), amount, preserve_return=preserve)
    for t in range(8):
        replay.add(rows[t], t % 2)
    restored = recipes.build(recipes.describe(replay))
    restored.set_state(through_json(replay.get_state()))
    for each in (replay, restored):
        for t in range(8, 12):
            each.add(rows[t], t % 2)
    assert len(restored) == 12
    np.testing.assert_equal(restored.sample(80, n_step=2), replay.sample(80, n_step=2))


def test_held_steps_of_a_foreign_replay_come_back_as_they_were():
    replay, restored = GaussianSmoothing(Foreign()), GaussianSmoothing(Foreign())
    replay.add(step(0, 1, obs={3: (np.ones(2, np.uint8), None)}, note="a"), "left")
    replay.add(step(1, np.float32(2), obs=np.array(0.5), ids=[1, 2.5]), "left", load=True)
    restored.set_state(through_json(replay.get_state()))
    replay.flush()
    restored.flush()
    assert len(restored) == 2
    assert repr(restored.calls) == repr(replay.calls)


@pytest.mark.parametrize(
    "damage",
    [{"smoothing": "uniform"}, {"held": [{"worker": 0}]}, {"held": 3}, {"replay": {}}],
)
def test_a_damaged_state_changes_nothing(damage):
    replay = play(GaussianSmoothing(ReplayBuffer(9)), [1, 2])
    replay.add(step(0, 1))
    before = copy.deepcopy(replay.get_state())
    with pytest.raises(CheckpointError, match="does not fit"):
        replay.set_state(GaussianSmoothing(ReplayBuffer(9)).get_state() | damage)
    np.testing.assert_equal(replay.get_state(), before)


@pytest.mark.parametrize("preserve", [False, True])
@pytest.mark.parametrize(
    ("kind", "function", "amount"),
    [
        (GaussianSmoothing, gaussian_rewards, 2.6),
        (UniformSmoothing, uniform_rewards, 8),
        (ExponentialSmoothing, exponential_rewards, 0.7),
    ],
)
def test_a_long_episode_is_passed_on_as_it_goes_with_the_same_rewards(
    kind, function, amount, preserve
):
    class Steps(list):
        def add(self, step, worker, load):
            self.append(step["reward"])

    episode, passed = {"reward": np.random.default_rng(0).normal(size=4000)}, Steps()
    replay = kind(passed, amount, preserve_return=preserve)
    for t, reward in enumerate(episode["reward"].tolist()):
        replay.add({"reward": reward, "mixed": [1, np.ones(2), 0.5][t % 3], "is_last": t == 3999})
        assert t - len(passed) < 1300
        if t == 1500:
            state, replay = replay.get_state(), kind(passed, amount, preserve_return=preserve)
            replay.set_state(state)
            assert repr(state).count("array(") < 12
    function(episode, amount, preserve_return=preserve)
    np.testing.assert_allclose(passed, episode["reward"], rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("case", "preserve", "lag"),
    [
        ((GaussianSmoothing, 3), False, 12),
        ((GaussianSmoothing, 3), True, 24),
        ((UniformSmoothing, 8), False, 4),
        ((UniformSmoothing, 8), True, 7),
        ((UniformSmoothing, 8, "uniform_before"), False, 7),
        ((UniformSmoothing, 8, "uniform_after"), False, 0),
        ((UniformSmoothing, 8, "uniform_after"), True, 7),
        ((ExponentialSmoothing, 0.33), False, 0),
        ((ExponentialSmoothing, 0.33), True, 34),
    ],
)
def test_each_step_is_passed_on_once_nothing_can_change_it(case, preserve, lag):
    (wrapper, *options), inner = case, Foreign()
    rewards, state = np.random.default_rng(0).normal(size=60).tolist(), None
    for t, reward in enumerate(rewards):
        replay = wrapper(inner, *options, preserve_return=preserve)
        replay.set_state(state or replay.get_state())
        replay.add(step(t, reward))
        state = replay.get_state()
        assert len(inner) == max(t + 1 - lag, 0)
    for future in ([], [1e3] * 50):
        whole = smoothed(wrapper, rewards + future, *options, preserve_return=preserve)
        np.testing.assert_allclose(inner.column("reward"), whole[: 60 - lag], rtol=0, atol=1e-13)


def test_many_endless_environments_are_learned_from():
    replay = GaussianSmoothing(ReplayBuffer(1000), sigma=1)
    agent = small("TD3", lambda: Counter(10**9), replay=replay, n_envs=8).train(80, progress=False)
    assert len(agent.replay) == 80 - 8 * 4 and agent.updates > 0


def test_an_average_as_earlier_releases_saved_it_goes_on():
    replay = ExponentialSmoothing(Foreign(), 0.25)
    state = replay.get_state() | {"averages": [[0, np.array([8.0])]]}
    replay.set_state(upgraded(state, 1, Path()))
    assert play(replay, [0, 2]).column("reward") == [2, 2]
