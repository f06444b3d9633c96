import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import symrl
from tests.envs import Counter


class Listener:
    def __init__(self, transitions):
        self.transitions = transitions

    def sample(self, obs):
        return np.zeros((len(obs), 1), np.float32)

    def observe(self, obs, action, reward, next_obs, terminated, truncated, *, worker):
        step = {"obs": obs, "next_obs": next_obs, "terminated": terminated}
        self.transitions.append([worker, step | {"is_last": terminated or truncated}, None])

    def note(self, episode):
        next(x for x in self.transitions[::-1] if x[0] == episode["env"])[2] = episode

    learn = predict = lambda self: None


def collect(env, rounds, count=1, transitions=None):
    listener = Listener([] if transitions is None else transitions)
    steps = rounds * getattr(env, "num_envs", count)
    symrl.Trainer(listener, env, n_envs=count).train(
        steps, on_episode=Listener.note, progress=False
    )
    return listener.transitions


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
    episodes = {(i, e["return"], e["length"], *e["info"].items()) for i, _, e in transitions if e}
    assert episodes == {(0, 2, 2, ("is_success", 1)), (1, 3, 3, ("is_success", 0))}


def test_an_environment_that_reuses_its_array_does_not_rewrite_history():
    class Reusing(Counter):
        buffer = np.zeros(1, np.float32)

        def observation(self):
            self.buffer[0] = self.count
            return self.buffer

    assert moves(collect(Reusing(), 4), 0) == moves(collect(Counter(), 4), 0)
    lengths = iter([2, 3])
    transitions = collect(lambda: Reusing(next(lengths)), 6, count=2)  # they share the array
    for env, length in enumerate([2, 3]):
        assert moves(transitions, env) == moves(collect(Counter(length), 6), 0)


def fail(result):
    raise RuntimeError("the simulator crashed")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (fail, "crashed"),
        (lambda result: result.update(obs=np.zeros(2)), r"Environment 2 .* step 7 .*shape \(1,\)"),
        (lambda result: result.update(obs="near"), "Environment 2 .* step 7 .*observation"),
        (lambda result: result.update(reward=None), "Environment 2 .* step 7 .*reward"),
        (lambda result: result.update(reward=np.inf), "Environment 2 .* step 7 .*reward"),
        (lambda result: result["obs"].fill(np.nan), "Environment 2 .* step 7 .*observation"),
    ],
)
def test_the_steps_before_a_failing_environment_are_kept(fault, message):
    envs = iter([Counter(9), Counter(9), Counter(9, faults={2: fault}), Counter(9)])
    transitions = []
    with pytest.raises((RuntimeError, symrl.InvalidInputError), match=message):
        collect(lambda: next(envs), 3, count=4, transitions=transitions)
    assert [env for env, _, _ in transitions] == [0, 1, 2, 3, 0, 1]
    assert moves(transitions, 1) == [(0, 1, False, False), (1, 2, False, False)]


def test_environments_may_spell_one_observation_in_different_ways():
    def spelt(convert):
        return gym.wrappers.TransformObservation(Counter(3), convert, None)

    envs = iter(map(spelt, [np.float64, list, lambda obs: int(obs[0])]))
    transitions = collect(lambda: next(envs), 4, count=3)
    assert all(moves(transitions, env) == moves(collect(Counter(3), 4), 0) for env in range(3))
    assert {step["next_obs"].dtype.name for _, step, _ in transitions} == {"float32"}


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
