import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from symrl.checkpoint.migrations import upgraded
from symrl.errors import CheckpointError, InvalidInputError, UsageError
from symrl.experience.replay.buffer import ReplayBuffer
from symrl.utils import nests, recipes


def vector(t):
    return np.full(3, t, np.float32)


def image(t):
    return np.full((4, 4, 3), t, np.uint8)


def nested(t):
    return {"pixels": image(t), 7: (np.float64(t), {"goal": vector(t)})}


def flat_nested(t):
    return {"b": vector(t), "a": (np.int8(t), np.float32(t))}


def step(t, make=vector, **changes):
    return {
        "obs": make(t),
        "action": np.array([t], np.float32),
        "reward": float(t),
        "next_obs": make(t + 1),
        "terminated": False,
        "is_last": False,
    } | changes


def filled(count, capacity=100, make=vector):
    replay = ReplayBuffer(capacity)
    for t in range(count):
        replay.add(step(t, make, is_last=t % 7 == 6), worker=t % 2)
    return replay


def stored(state):
    """The state as a checkpoint returns it: through JSON, with read-only arrays."""
    if isinstance(state, np.ndarray):
        assert state.dtype.kind in "biuf"
        state = state.copy()
        state.flags.writeable = False
        return state
    if isinstance(state, dict):
        assert all(type(key) is str for key in state)
        return {key: stored(value) for key, value in state.items()}
    if isinstance(state, list):
        return [stored(value) for value in state]
    assert state is None or type(state) in (bool, int, float, str)
    return json.loads(json.dumps(state))


def assert_observations(batch, make, values):
    for path, leaf in nests.leaves(nests.stack([make(value) for value in values])):
        np.testing.assert_array_equal(nests.pick(batch, path), leaf, strict=True)


events = st.tuples(
    st.integers(0, 2),
    st.sampled_from([*["add"] * 6, "jump", "first", "truncate", "terminate", "cut", "demo"]),
)


@given(
    st.lists(events, min_size=1, max_size=40),
    st.integers(1, 30),
    st.integers(1, 5),
    st.sampled_from([vector, image, nested, flat_nested]),
    st.none() | st.integers(1, 40),
)
def test_n_step_returns_match_a_plain_loop(script, capacity, n_step, make, new_capacity):
    replay, log, newest = ReplayBuffer(capacity), [], {}
    for worker, event in script:
        t = len(log)
        if event == "demo":
            replay.extend(nests.stack([step(t + i, make) for i in range(3)]))
            log += [{"obs": i, "next": i + 1, "then": i + 1} for i in (t, t + 1)]
            log += [{"obs": t + 2, "next": t + 3}]
            continue
        if event == "cut":
            replay.end_episode(worker)
        previous = newest.pop(worker, None)
        obs = t if previous is None or event == "jump" else previous["next"]
        if previous is not None and event not in ("cut", "first"):
            previous["then"] = t
        log.append({"obs": obs, "next": 127 - t, "terminated": event == "terminate"})
        if event not in ("truncate", "terminate"):
            newest[worker] = log[-1]
        flags = {"terminated": event == "terminate", "is_last": event == "truncate"}
        flags["is_first"] = event == "first"
        replay.add(step(t, make, obs=make(obs), next_obs=make(127 - t), **flags), worker)
    if new_capacity:
        state, replay = stored(replay.get_state()), ReplayBuffer(new_capacity)
        replay.set_state(state)
        capacity = min(capacity, new_capacity)

    assert len(replay) == min(capacity, len(log))
    batch = replay.sample(60, gamma=0.5, n_step=n_step)
    starts, ends = batch["action"][:, 0].astype(int).tolist(), []
    assert min(starts) >= len(log) - capacity
    for i, start in enumerate(starts):
        path = [start]
        while len(path) < n_step and "then" in log[path[-1]]:
            path.append(log[path[-1]]["then"])
        ends.append(log[path[-1]])
        assert batch["reward"][i] == sum(0.5**k * t for k, t in enumerate(path))
        assert batch["discount"][i] == (0 if ends[-1].get("terminated") else 0.5 ** len(path))
    assert_observations(batch["obs"], make, [log[start]["obs"] for start in starts])
    assert_observations(batch["next_obs"], make, [end["next"] for end in ends])


@pytest.mark.parametrize("make", [vector, image])
def test_a_reset_is_never_stored_as_a_transition(make):
    replay = ReplayBuffer(10)
    for t in range(25):
        replay.add(step(t % 3, make, is_last=t % 3 == 2))
    batch = replay.sample(200)
    pairs = zip(*(batch[key].reshape(200, -1)[:, 0] for key in ("obs", "next_obs")), strict=True)
    assert set(pairs) == {(0, 1), (1, 2), (2, 3)}


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.81), (True, 0)])
def test_three_steps_stop_after_two_at_an_episodes_end(terminated, discount):
    replay = ReplayBuffer(10)
    for t in range(4):
        row = step(t, reward=1, terminated=terminated and t == 1, truncated=t == 1)
        del row["is_last"]
        replay.add(row)
    batch = replay.sample(50, gamma=0.9, n_step=3)
    first = batch["obs"][:, 0].argmin()
    assert batch["reward"][first] == pytest.approx(1.9)
    assert batch["discount"][first] == pytest.approx(discount)
    assert batch["next_obs"][first, 0] == 2


def test_blocks_draw_what_single_batches_do_and_reach_every_step():
    blocks, replay = filled(20).sample(64, blocks=3, n_step=2), filled(20)
    np.testing.assert_equal(blocks, nests.stack([replay.sample(64, n_step=2) for _ in range(3)]))
    assert blocks["obs"].shape == (3, 64, 3)
    assert blocks["reward"].shape == blocks["discount"].shape == (3, 64)
    assert {array.dtype for array in blocks.values()} == {np.dtype(np.float32)}
    assert set(blocks["action"].ravel()) == set(range(20))


def test_seeds():
    draws = []
    for seed in (1, 1, 2):
        replay = ReplayBuffer(50, seed)
        replay.extend(nests.stack([step(t) for t in range(50)]))
        draws.append(replay.sample(20)["reward"].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_steps_and_batches_are_copies():
    replay, row = ReplayBuffer(1), step(1)
    replay.add(row)
    row["obs"][:] = 9
    replay.sample(1)["obs"][:] = 9
    assert replay.sample(1)["obs"].tolist() == [[1, 1, 1]]


def test_integers_in_the_first_step_do_not_truncate_later_floats():
    replay = ReplayBuffer(1)
    replay.add(step(0, obs=[0, 0], next_obs=[1, 1], action=[0], reward=np.int64(0)))
    replay.add(step(0, obs=[0.5, 0.5], next_obs=(1.5, 1), action=0.25, reward=np.array([0.75])))
    batch = replay.sample(1, gamma=0.5)
    assert [array.ravel()[0] for array in batch.values()] == [0.5, 0.25, 0.75, 1.5, 0.5]


def test_a_lone_int_is_discrete_and_refuses_fractions():
    replay = ReplayBuffer(5)
    replay.add(step(0, action=2))
    with pytest.raises(InvalidInputError, match="action is stored as int64"):
        replay.add(step(0, action=0.5))
    np.testing.assert_array_equal(replay.sample(1)["action"], np.array([2]), strict=True)


def test_tuples_of_plain_numbers():
    position, cards = ReplayBuffer(5), ReplayBuffer(5)
    position.add(step(0, obs=(0.5, 1), next_obs=(1, 2)))
    cards.add(step(0, obs=(14, 10, False), next_obs=(20, 10, True)))
    assert position.sample(1)["obs"].tolist() == [[0.5, 1]]
    assert [leaf.tolist() for leaf in cards.sample(1)["obs"]] == [[14], [10], [False]]


def test_dict_keys_are_matched_by_name():
    replay = ReplayBuffer(1)
    replay.add(step(0, obs={"a": 0.0, "b": 0.0}, next_obs={"a": 0.0, "b": 0.0}))
    replay.add(step(0, obs={"b": 2.0, "a": 1.0}, next_obs={"b": 4.0, "a": 3.0}))
    batch = replay.sample(1)
    assert (batch["obs"], batch["next_obs"]) == ({"a": 1, "b": 2}, {"a": 3, "b": 4})
    with pytest.raises(InvalidInputError, match=r"obs must be a dict with keys \['a', 'b'\]"):
        replay.add(step(0, obs={"a": 1.0}))


def test_float64_stays_exact_and_aligned():
    replay = ReplayBuffer(5)
    replay.add(step(0, obs=np.array([0.1]), next_obs=np.array([0.2]), action=[1, 2], reward=0.1))
    batch = replay.sample(2, gamma=0.9)
    assert (batch["obs"][0, 0], batch["reward"][0], batch["discount"][0]) == (0.1, 0.1, 0.9)
    assert all(array.flags.aligned for array in batch.values())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("obs", np.zeros(4, np.float32)),
        ("obs", np.array([0, np.nan, 0], np.float32)),
        ("obs", 1.0),
        ("obs", {"a": 1}),
        ("next_obs", np.array([0, 0, 1e300])),
        ("next_obs", [[1, 2], 3]),
        ("action", np.array([np.inf], np.float32)),
        ("action", "left"),
        ("reward", np.nan),
        ("reward", 1e300),
        ("reward", [1, 2]),
        ("reward", None),
        ("terminated", "no"),
        ("terminated", None),
        ("is_last", np.array([True, False])),
        ("is_first", 2),
    ],
)
def test_a_bad_step_is_refused_by_name_and_changes_nothing(name, value):
    replay = filled(5, capacity=5)
    before = stored(replay.get_state())
    with pytest.raises(InvalidInputError, match=f"^{name} "):
        replay.add(step(9, **{name: value}))
    np.testing.assert_equal(replay.get_state(), before)


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("key", list(step(0)))
def test_a_missing_key_is_named(key, count):
    replay, row = filled(count), step(0)
    del row[key]
    with pytest.raises(InvalidInputError, match=f"'{key}' is missing"):
        replay.add(row)
    assert len(replay) == count


def test_a_refused_first_step_sets_no_layout():
    replay = ReplayBuffer(5)
    with pytest.raises(InvalidInputError, match="reward"):
        replay.add(step(0, image, reward=np.nan))
    replay.add(step(0))
    assert replay.sample(1)["obs"].shape == (1, 3)


def test_extend_is_all_or_nothing():
    replay, steps = filled(3), nests.stack([step(t) for t in range(4)])
    before = stored(replay.get_state())
    with pytest.raises(InvalidInputError, match=r"action must have shape \(4, 1\)"):
        replay.extend(steps | {"action": steps["action"][:3]})
    with pytest.raises(InvalidInputError, match="reward must be finite"):
        replay.extend(steps | {"reward": [0, 0, 0, np.nan]})
    replay.extend(nests.apply(lambda array: array[:0], steps))
    np.testing.assert_equal(replay.get_state(), before)


@pytest.mark.parametrize("make", [vector, nested])
def test_extend_equals_adding_each_step(make):
    rows = [step(t, make, is_first=t == 2, is_last=t == 4, terminated=t == 7) for t in range(10)]
    one, other = ReplayBuffer(9), ReplayBuffer(9)
    one.extend(nests.stack(rows))
    for row in rows:
        other.add(row)
    np.testing.assert_equal(one.sample(99, n_step=4), other.sample(99, n_step=4))


def test_reserve_and_clear_keep_the_layout():
    replay = ReplayBuffer(5)
    replay.reserve(step(0))
    with pytest.raises(UsageError, match="empty"):
        replay.sample(1)
    replay.add(step(1, obs=np.zeros(3, np.int64)))
    assert replay.sample(1)["obs"].dtype == np.float32
    replay.clear()
    assert (len(replay), replay.nbytes, replay.capacity) == (0, 0, 5)
    with pytest.raises(InvalidInputError, match="obs must have shape"):
        replay.reserve(step(0, image))


def test_what_cannot_fit_in_memory_is_refused():
    with pytest.raises(InvalidInputError, match="smaller capacity"):
        ReplayBuffer(10**15)
    with pytest.raises(InvalidInputError, match="smaller capacity"):
        ReplayBuffer(10**7).reserve(step(0, lambda _: np.zeros((4000, 4000), np.uint8)))
    with pytest.raises(InvalidInputError, match="smaller batch_size"):
        filled(1).sample(10**7, blocks=10**7)


@pytest.mark.parametrize(
    ("name", "value"), [("batch_size", 0), ("blocks", 1.5), ("gamma", np.nan), ("n_step", True)]
)
def test_bad_sample_options(name, value):
    with pytest.raises(InvalidInputError, match=name):
        filled(1).sample(**{"batch_size": 1, name: value})


def test_bytes_stay_near_the_data():
    assert filled(100).nbytes <= 1.1 * 100 * 34
    replay, sizes = ReplayBuffer(200), []
    for t in range(1000):
        row = step(t % 50, lambda t: np.full((32, 32, 3), t, np.uint8), is_last=t % 50 == 49)
        replay.add(row)
        sizes.append(replay.nbytes)
    assert max(sizes) <= 1.1 * 200 * (32 * 32 * 3 + 10)


def memory_of_a_huge_replay():
    filled(10).sample(8, n_step=3)  # what a first use loads is not the replay's
    before = psutil.Process().memory_info().rss
    replay = filled(10, capacity=10**7)
    replay.sample(8, n_step=3)
    ReplayBuffer(10**7).set_state(replay.get_state())
    return psutil.Process().memory_info().rss - before


def test_memory_is_touched_only_as_it_fills():
    """In a new process, since in a used one the allocator clears and hands out freed memory."""
    script = "from tests.experience.test_replay import *; print(memory_of_a_huge_replay())"
    grown = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert int(grown) < 50e6


@pytest.mark.parametrize("make", [vector, image, nested, flat_nested])
@pytest.mark.parametrize("count", [0, 5, 10, 24])
def test_a_restored_or_copied_replay_goes_on_bit_for_bit(make, count):
    replay = filled(count, 10, make)
    if count:
        replay.sample(3)
    restored = ReplayBuffer(10, seed=5)
    restored.set_state(stored(replay.get_state()))
    batches = []
    for each in (replay, restored, copy.deepcopy(replay), pickle.loads(pickle.dumps(replay))):
        for t in range(count, count + 4):
            each.add(step(t, make), worker=t % 2)
        batches.append(each.sample(50, n_step=3))
    np.testing.assert_equal(batches[1:], batches[:1] * 3)


@pytest.mark.parametrize("capacity", [4, 50])
def test_episodes_go_on_in_another_capacity(capacity):
    replay = ReplayBuffer(capacity)
    replay.set_state(filled(24, 10, image).get_state())
    replay.add(step(24, image), worker=0)
    batch = replay.sample(200, gamma=1, n_step=2)
    assert set(batch["reward"][batch["action"][:, 0] == 22]) == {22 + 24}


def test_the_first_stored_format_opens():
    steps = {
        "count": 3,
        "structure": {"dict": [["x", {"plain": [None]}]]},
        "obs": [np.array([2.0, 1.0])],
        "next_obs": [np.array([3.0, 2.0])],
        "action": np.array([0, 1]),
        "reward": np.array([8.0, 4.0]),
        "link": np.array([-1, 1], np.int32),
    }
    replay = ReplayBuffer(2)
    state = {"steps": steps, "open_episodes": [], "generator": np.random.PCG64(0).state}
    replay.set_state(upgraded(state, 1, Path()))
    batch = replay.sample(20, gamma=0.25, n_step=2)
    assert set(zip(batch["obs"]["x"], batch["reward"], strict=True)) == {(1, 6), (2, 8)}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("count", 2),
        ("count", 10**30),
        ("link", np.full(5, 1)),
        ("link", np.zeros(5)),
        ("reward", np.full(5, np.nan)),
        ("action", np.zeros((4, 1), np.float32)),
        ("obs", []),
        ("obs", [np.zeros((5, 2, 2), np.uint8)]),
        ("final_slots", np.zeros(5, np.int64)),
        ("structure", {"code": [0]}),
        ("generator", {"bit_generator": "other"}),
        ("open_episodes", [[0, 99]]),
        ("open_episodes", [[0, 0]]),
        ("steps", {}),
    ],
)
def test_a_damaged_state_changes_nothing(key, value):
    state, replay = filled(5, make=image).get_state(), filled(3, make=image)
    (state if key in state else state["steps"])[key] = value
    before = stored(replay.get_state())
    with pytest.raises(CheckpointError, match="does not fit ReplayBuffer"):
        replay.set_state(state)
    np.testing.assert_equal(replay.get_state(), before)


@pytest.mark.parametrize("recency", [0, 1, 2.5])
@pytest.mark.parametrize(("count", "capacity"), [(5, 9), (5, 5), (13, 5)])
def test_recency_favours_new_steps_wherever_they_lie_in_the_ring(recency, count, capacity):
    replay = ReplayBuffer(capacity, recency=recency)
    for t in range(count):
        replay.add(step(t))
    places = replay.sample(100_000)["reward"].astype(int) - (count - 5)
    wanted = np.diff(np.linspace(0, 1, 6) ** (recency + 1))
    np.testing.assert_allclose(np.bincount(places) / 100_000, wanted, atol=0.005)


@pytest.mark.parametrize("recency", [1e-300, 1, 1e300])
def test_the_extreme_draws_stay_among_the_stored_steps(recency):
    class Extremes:
        def draw(self, kind, shape, calls):
            return np.array([0, np.nextafter(1, 0)])

    replay = ReplayBuffer(9, recency=recency)
    for t in (1, 2, 3):
        replay.add(step(t))
    replay._streams = Extremes()
    assert replay.sample(2)["reward"].tolist() == [3, 3 if recency > 1 else 1]


def test_recipe():
    replay = recipes.build(recipes.describe(ReplayBuffer(1e3, seed=4, recency=2)))
    assert replay.recency == 2
    np.testing.assert_equal(replay.get_state(), ReplayBuffer(1000, 4).get_state())
    assert replay.capacity == 1000
