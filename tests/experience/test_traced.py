"""The compiled replay and advantages, against plain Python."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from symrl.compiler.frontend.recording import Buffer
from symrl.compiler.runtime.routines import Routine
from symrl.experience import PrioritizedReplayBuffer, ReplayBuffer
from symrl.experience.advantages import advantages
from symrl.experience.rollout import Rollout
from symrl.experience.slots import Slots, StepSpec
from symrl.experience.transitions import ABSENT, Transitions
from symrl.utils.spaces import EnvSpec

ENVS, GAMMA, LAMBDA = 3, 0.5, 0.75
SPEC = EnvSpec(spaces.Box(-1e4, 1e4, (1,)), spaces.Discrete(2))
FATES = st.sampled_from(["goes on"] * 4 + ["terminated", "truncated", "absent"])
ROUNDS = st.lists(st.lists(FATES, min_size=ENVS, max_size=ENVS), min_size=1, max_size=12)


def play(rounds, slots, store):
    """Returns the steps as (id, env, fate). A step's obs and reward are its id."""
    steps = []
    for turn, fates in enumerate(rounds):
        ids, fates = 1 + ENVS * turn + np.arange(ENVS), np.array(fates)
        worker = np.where(fates == "absent", ABSENT, np.arange(ENVS))
        ends = fates == "terminated", fates != "goes on"
        slots.fill(Transitions([ids[:, None]], [-ids[:, None]], ids % 2, ids, *ends, worker))
        store()
        steps += [x for x in zip(ids, worker, fates, strict=True) if x[1] != ABSENT]
    assert store.reason is None
    return steps


def sequel(steps, place):
    """That step, and the later ones of its episode."""
    for number, env, fate in steps[place:]:
        if env == steps[place][1]:
            yield number, fate
            if fate != "goes on":
                return


@functools.cache
def compiled_replay(kind, capacity, n_step):
    slots, replay = Slots(SPEC, np.float32, ENVS, StepSpec()), kind(capacity)
    replay.reserve({"obs": np.zeros(1, np.float32), "action": 0})
    drawn = Buffer.zeros((5, 400), np.float64)

    def sample():
        batch = replay.sample(400, gamma=GAMMA, n_step=n_step)
        names = ("obs", "action", "reward", "next_obs", "discount")
        drawn.set(np.stack([batch[name].reshape(-1) for name in names]))

    return (
        slots,
        replay,
        Routine(lambda: replay.append(slots.steps(), slots.format)),
        Routine(sample),
        drawn,
    )


@pytest.mark.parametrize(
    ("kind", "capacity", "n_step"),
    [
        (ReplayBuffer, 2, 2),
        (ReplayBuffer, 7, 1),
        (ReplayBuffer, 11, 4),
        (PrioritizedReplayBuffer, 17, 3),
    ],
)
@settings(max_examples=25)
@given(ROUNDS)
def test_the_replay(kind, capacity, n_step, rounds):
    slots, replay, store, sample, drawn = compiled_replay(kind, capacity, n_step)
    replay.clear()
    steps, expected = play(rounds, slots, store)[-capacity:], set()
    for place, (first, *_) in enumerate(steps):
        numbers, fates = zip(*[*sequel(steps, place)][:n_step], strict=True)
        reward = sum(GAMMA**k * number for k, number in enumerate(numbers))
        discount = GAMMA ** len(numbers) * (fates[-1] != "terminated")
        expected.add((first, first % 2, reward, -numbers[-1], discount))
    assert len(replay) == len(steps)
    if steps:
        sample()
        assert sample.reason is None and {*map(tuple, drawn.array.T)} == expected


@functools.cache
def compiled_rollout(size):
    slots, found = Slots(SPEC, np.float32, ENVS, StepSpec()), Buffer.zeros(size, np.float64)
    rollout = Rollout(slots, size)

    def estimate():
        steps = rollout.take(size)
        value, ends = steps["obs"][:, 0] / 4, steps["is_last"]
        after = np.where(steps["terminated"], 0, steps["next_obs"][:, 0] / 8)
        found.set(advantages(steps["reward"], value, after, ends, GAMMA, LAMBDA, steps["worker"]))

    return slots, rollout, Routine(lambda: rollout.add(slots.steps())), Routine(estimate), found


@settings(max_examples=100)
@given(ROUNDS, st.sampled_from([1, 2, 5, 16]))
def test_advantages(rounds, size):
    slots, rollout, store, estimate, found = compiled_rollout(size)
    rollout.set_state(None)
    enough = [["goes on"] * ENVS] * (size // ENVS + 1)
    steps = play(enough + rounds, slots, store)[-size:]

    def error(number, fate):
        return number + GAMMA * (-number / 8) * (fate != "terminated") - number / 4

    expected = [
        sum((GAMMA * LAMBDA) ** k * error(*step) for k, step in enumerate(sequel(steps, place)))
        for place in range(size)
    ]
    estimate()
    assert estimate.reason is None and len(rollout) == 0
    np.testing.assert_allclose(found.array, expected, rtol=1e-6)
