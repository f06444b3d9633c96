import numpy as np
import pytest

from symrl.errors import CheckpointError, InvalidInputError
from symrl.experience.replay.buffer import ReplayBuffer
from symrl.experience.replay.prioritized import PrioritizedReplayBuffer
from symrl.utils import nests, recipes


def steps(start, stop):
    t = np.arange(start, stop, dtype=np.float32)
    flags = {"terminated": t < 0, "is_last": t < 0}
    return {"obs": t, "action": t, "reward": t, "next_obs": t + 1, **flags}


def filled(count, capacity=100, **options):
    replay = PrioritizedReplayBuffer(capacity, **{"alpha": 1, "epsilon": 0} | options)
    replay.extend(steps(0, count))
    return replay


@pytest.mark.parametrize("size", [4, 70_001])
def test_draws_are_proportional_and_weights_undo_it(size):
    replay = filled(size, size, alpha=0.5, beta=1)
    chosen = np.linspace(0, size - 1, 4).astype(int)
    replay.update_priorities(np.arange(size), np.zeros(size))
    replay.update_priorities(chosen, [1, -4, 9, 16])
    batch = replay.sample(5000, blocks=4)
    np.testing.assert_array_equal(batch["obs"], batch["index"])
    for priority, index in enumerate(chosen, 1):
        drawn = batch["index"] == index
        assert drawn.mean() == pytest.approx(priority / 10, abs=0.015)
        np.testing.assert_allclose(batch["weight"][drawn], 1 / priority, rtol=1e-6)
    assert (batch["weight"].shape, batch["weight"].dtype) == ((4, 5000), np.float32)


def test_new_steps_get_the_highest_priority_also_where_they_overwrite():
    replay = filled(3, capacity=4)
    replay.update_priorities([[0, 1], [2, 2]], [[1, 5], [3, 2]])
    for row in nests.unstack(steps(3, 5)):
        replay.add(row)
    assert replay.get_state()["priorities"]["values"].tolist() == [5, 5, 2, 5]
    replay.clear()
    replay.extend(steps(0, 2))
    assert replay.get_state()["priorities"]["values"].tolist() == [1, 1]
    assert set(replay.sample(50)["index"]) == {0, 1}


@pytest.mark.parametrize("fraction", [0, 1 - 2**-53])
@pytest.mark.parametrize("count", [1, 17, 257, 1000])
def test_extreme_draws_never_reach_an_empty_slot(count, fraction):
    class Extreme:
        def draw(self, kind, shape, calls):
            return np.full(shape, fraction)

    replay, rng = filled(count, 100_000), np.random.default_rng(0)
    replay._streams = Extreme()
    for _ in range(20):
        replay.update_priorities(np.arange(count), 10 ** rng.uniform(-60, 60, count))
        batch = replay.sample(1)
        assert 0 <= batch["index"][0] < count
        assert batch["weight"] == 1


def test_blocks_draw_what_single_batches_do():
    one, other = filled(50), filled(50)
    for replay in (one, other):
        replay.update_priorities(np.arange(50), np.arange(50))
    singles = nests.stack([other.sample(8, n_step=2) for _ in range(3)])
    np.testing.assert_equal(one.sample(8, blocks=3, n_step=2), singles)


def train(replay, start, stop):
    batches = []
    for row in nests.unstack(steps(start, stop)):
        replay.add(row)
        batches.append(replay.sample(8, blocks=2, n_step=2))
        replay.update_priorities(batches[-1]["index"], np.sin(batches[-1]["reward"]) * 3)
    return batches


@pytest.mark.parametrize("capacity", [20, 100_000])
def test_a_restored_replay_goes_on_bit_for_bit(capacity):
    replay = PrioritizedReplayBuffer(capacity, 3, alpha=0.7, beta=0.5)
    train(replay, 0, 33)
    replay.extend(steps(33, 35))
    restored = recipes.build(recipes.describe(replay))
    restored.set_state(replay.get_state())
    np.testing.assert_equal(train(restored, 35, 45), train(replay, 35, 45))


@pytest.mark.parametrize("capacity", [4, 30])
def test_priorities_follow_their_steps_into_another_capacity(capacity):
    replay, other = filled(13, capacity=10), filled(0, capacity)
    replay.update_priorities(np.arange(10), np.arange(10) == 1)
    other.set_state(replay.get_state())
    assert set(other.sample(30)["obs"]) == {11}


def test_a_uniform_replays_state_fits():
    uniform, replay = ReplayBuffer(10), filled(9)
    uniform.extend(steps(0, 3))
    replay.set_state(uniform.get_state())
    assert set(replay.sample(50)["obs"]) == {0, 1, 2}


@pytest.mark.parametrize("values", [[1, 1], [1, 0, 1], [1, np.nan, 1], None])
def test_damaged_priorities_change_nothing(values):
    state, replay = filled(3).get_state(), filled(5)
    state["priorities"]["values"] = values
    with pytest.raises(CheckpointError, match="priorities"):
        replay.set_state(state)
    np.testing.assert_equal(replay.get_state(), filled(5).get_state())


@pytest.mark.parametrize(
    ("index", "error", "name"),
    [
        ([0, 5], [2, 2], "index"),
        ([-1], [2], "index"),
        ([0.5], [2], "index"),
        ([0, 1], [2], "td_error"),
        ([0, 1], [2, np.nan], "td_error"),
    ],
)
def test_bad_priorities_change_nothing(index, error, name):
    replay = filled(5)
    with pytest.raises(InvalidInputError, match=f"^{name} "):
        replay.update_priorities(index, error)
    np.testing.assert_equal(replay.get_state(), filled(5).get_state())


@pytest.mark.parametrize("name", ["capacity", "seed", "alpha", "beta", "epsilon"])
def test_bad_options(name):
    with pytest.raises(InvalidInputError, match=name):
        PrioritizedReplayBuffer(**{"capacity": 10, name: -1})
