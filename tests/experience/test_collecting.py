import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import symrl
from symrl.experience.collecting import open_collector
from symrl.experience.environments import EnvSource
from tests.envs import Counter


def collect(env, rounds, count=1):
    collector = open_collector(EnvSource(env), count, 0, np.float32)

    def choose(observations):
        return np.zeros((len(observations), 1), np.float32), [None] * len(observations)

    return [transition for _ in range(rounds) for transition in collector.collect(choose)]


def moves(transitions, env):
    keys = ("obs", "next_obs", "terminated", "is_last")
    return [
        tuple(np.asarray(step[key]).item() for key in keys)
        for i, step, _ in transitions
        if i == env
    ]


def test_no_transition_spans_a_reset():
    assert (
        moves(collect(Counter(3), 6), 0)
        == [(0, 1, False, False), (1, 2, False, False), (2, 3, False, True)] * 2
    )


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "kind", [SyncVectorEnv, functools.partial(AsyncVectorEnv, context="spawn")]
)
def test_every_autoreset_mode_gives_the_same_experience(kind, mode):
    symrl.LearnedScalar().value  # noqa: B018 - worker processes must start after TensorFlow has
    envs = kind(
        [functools.partial(Counter, 2, True), functools.partial(Counter, 3)], autoreset_mode=mode
    )
    transitions = collect(envs, 9)
    envs.close()
    assert moves(transitions, 0)[:6] == moves(collect(Counter(2, True), 6), 0)
    assert moves(transitions, 1)[:6] == moves(collect(Counter(3), 6), 0)
    episodes = {(i, e.total_reward, e.length, *e.info.items()) for i, _, e in transitions if e}
    assert episodes == {(0, 2, 2, ("is_success", 1)), (1, 3, 3, ("is_success", 0))}


def test_an_environment_that_reuses_its_array_does_not_rewrite_history():
    class Reusing(Counter):
        buffer = np.zeros(1, np.float32)

        def observation(self):
            self.buffer[0] = self.count
            return self.buffer

    assert moves(collect(Reusing(), 4), 0) == moves(collect(Counter(), 4), 0)


class NoSeed(Counter):
    def reset(self):
        return self.observation()


class BareReset(Counter):
    def reset(self, **options):
        return super().reset()[0]


class FourValues(Counter):
    def step(self, action):
        return super().step(action)[:4]


@pytest.mark.parametrize(
    "make", [NoSeed, BareReset, FourValues, lambda: gym.wrappers.TimeLimit(FourValues(), 5)]
)
def test_the_old_gym_api_is_named(make):
    with pytest.raises(symrl.InvalidInputError, match="old Gym API"):
        collect(make, 1)


def test_a_function_must_make_distinct_environments():
    env = Counter()
    with pytest.raises(symrl.InvalidInputError, match="new Env at each call"):
        collect(lambda: env, 1, count=2)
