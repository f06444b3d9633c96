"""What every agent must do, ours and a user's alike. Its workers are in tests/distributed."""

import copy
import functools
import itertools
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import symrl
from symrl.compiler.backends.native.sequences import Sequence
from symrl.utils import nests
from tests.envs import (
    BUILDS,
    COUSINS,
    KINDS,
    SMALL,
    UNIT,
    AnySpaces,
    Bandit,
    Counter,
    is_off_policy,
    small,
    task_of,
    varied,
    weights,
)
from tests.runtimes import FORMATS, run_export

OBSERVATIONS = {
    "float64": spaces.Box(-3, 3, (2, 2), np.float64),
    "image": spaces.Box(0, 255, (3, 3, 2), np.uint8),
    "Discrete": spaces.Discrete(4, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]),
    "MultiBinary": spaces.MultiBinary(3),
    "Dict": spaces.Dict(
        {
            "goal/x": spaces.Box(-1, 1, ()),
            "Goal x": spaces.Dict({"$array": spaces.Box(-9, 9, (2,), np.int32)}),
        }
    ),
    "Tuple": spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,), np.float16)]),
}
BOUNDED = [
    spaces.Box(-0.1, 0.1, (2,), np.float64),
    spaces.Box(np.float32([[0, -3], [1, 2]]), np.float32([[1, 5], [2, 2]])),
    spaces.Box(-2, 1, ()),
]
OTHERS = [
    spaces.Discrete(3, start=2),
    spaces.MultiDiscrete([3, 2], start=[1, -1]),
    spaces.MultiBinary(2),
    spaces.Box(-np.inf, np.inf, (2,)),
]
LAYOUTS = ["single", "n_envs", *AutoresetMode]


def meetings():
    """Cousins share the spaces out among them, but each build takes the Dict, the hardest."""
    for kind in KINDS:
        family = [name for name in SMALL if COUSINS.get(name, name) == kind]
        for observation, name in zip(OBSERVATIONS, itertools.cycle(family)):
            names = [x for x in family if x in BUILDS] if observation == "Dict" else [name]
            yield from ((x, observation) for x in names)


@pytest.mark.parametrize(("name", "observation"), list(meetings()))
def test_it_trains_saves_and_exports_in_every_kind_of_space(name, observation, tmp_path):
    # Each family meets every choice in each list; the shift varies which ones meet each other.
    turn = list(OBSERVATIONS).index(observation) + KINDS.index(COUSINS.get(name, name))
    actions = BOUNDED if is_off_policy(name) else BOUNDED + OTHERS
    actions = OTHERS[:1] if name == "DQN" else actions
    action_space, layout = actions[turn % len(actions)], LAYOUTS[turn % len(LAYOUTS)]
    make = functools.partial(AnySpaces, OBSERVATIONS[observation], action_space)
    env = (
        SyncVectorEnv([make] * 2, autoreset_mode=layout) if layout in list(AutoresetMode) else make
    )
    agent = small(
        name, env, n_envs=1 if layout == "single" else 2, normalize_observations=turn % 2 == 0
    )
    before = weights(agent)
    agent.train(40, progress=False)
    assert (
        agent.updates > 0 and np.isfinite(weights(agent)).all() and (weights(agent) != before).any()
    )
    assert len(agent.evaluate(2, env=make()).returns) == 2

    space = copy.deepcopy(OBSERVATIONS[observation])
    space.seed(1)
    rows = [space.sample() for _ in range(100)]
    expected = np.array([agent.predict(row) for row in rows])
    assert all(action_space.contains(agent.predict(row)) for row in rows[:10])
    agent.save(tmp_path / "agent")
    loaded = symrl.load(tmp_path / "agent")
    np.testing.assert_array_equal([loaded.predict(row) for row in rows[:2]], expected[:2])
    np.testing.assert_allclose(agent.predict(nests.stack(rows)), expected, atol=1e-5)
    format = FORMATS[turn % len(FORMATS)]
    path = agent.export(tmp_path / format, format=format)
    for count in (1, 100):
        exported = run_export(path, format, nests.stack(rows[:count]))["action"]
        assert exported.shape == expected[:count].shape
        np.testing.assert_allclose(exported, expected[:count], atol=1e-5)


@pytest.mark.parametrize("name", ["DQN", "DDPG", "REDQ", "A2C"])
def test_it_finds_the_best_action(name):
    """Each kind of policy, in a space that is off centre. test_learning has every agent of ours."""
    if name == "DQN":
        agent = small(name, Bandit(spaces.Discrete(3, start=2), 4), policy_lr=0.02)
        qvals = agent.train(640, progress=False).policy.get_logits([[1]])
        assert agent.predict([1]) == 4 and qvals[0] == pytest.approx([-2, -1, 0], abs=0.05)
    elif is_off_policy(name):
        options = {"hidden": (32, 32), "batch_size": 64, "warmup_steps": 200, "updates_per_step": 4}
        options |= {"critic_lr": 3e-3} | ({"temperature_lr": 0.01} if name == "REDQ" else {})
        agent = small(name, Bandit(spaces.Box(0, 1, (1,)), 0.1), **options)
        assert agent.train(700, progress=False).predict([1]) == pytest.approx([0.1], abs=0.04)
    else:
        agent = small(name, Bandit(spaces.Discrete(3, start=2), 4), policy_lr=0.02)
        assert agent.train(640, progress=False).predict([1]) == 4
        assert agent.policy.get_probs([[1]])[0, 2] > 0.7


@pytest.mark.parametrize("name", [*KINDS, "TD3", "REDQ", "A2C"])
def test_the_seed_decides_and_a_loop_of_ones_own_equals_train(name):
    make = functools.partial(Counter, 5, action_space=spaces.Discrete(2) if name == "DQN" else UNIT)
    trained = small(name, make(), seed=1).train(40, progress=False)
    env = make()
    agent, (obs, _) = small(name, symrl.EnvSpec.from_env(env), seed=1), env.reset()
    agent.prepare()
    for _ in range(40):
        action = agent.sample(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        agent.observe(obs, action, reward, next_obs, terminated, truncated)
        agent.learn()
        obs = env.reset()[0] if truncated else next_obs
    assert agent.updates == trained.updates > 0 and agent.backend == "native"
    assert weights(agent).tobytes() == weights(trained).tobytes()
    if name in KINDS:
        other = small(name, make(), seed=2).train(40, progress=False)
        assert (weights(other) != weights(trained)).any()


def test_a_new_process_resumes_every_build_and_repeats_a_seed_bit_for_bit(tmp_path):
    unbroken = {}
    for name in BUILDS:
        agent = varied(name).train(47, progress=False)
        agent.save(tmp_path / name)
        unbroken[name] = weights(agent.train(54, progress=False))
    code = """
import sys, symrl
from tests.envs import varied
varied("DDPG").train(47 + 54, progress=False).save(sys.argv[1])
for path in sys.argv[2:]:
    symrl.load(path, allow_import=True).train(54, progress=False).save(path)
"""
    paths = [tmp_path / name for name in ["afresh", *BUILDS]]
    unbroken["afresh"] = unbroken["DDPG"]
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code, *paths], check=True)
    for name, expected in unbroken.items():
        assert weights(symrl.load(tmp_path / name)).tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("name", [x for x in BUILDS if x != "PGPE"])
def test_training_enters_compiled_code_once_between_two_steps(name, monkeypatch):
    env = gym.make(task_of(name), max_episode_steps=1000)
    agent, events = small(name, env).train(80, progress=False), []
    run, step = Sequence.run, env.step
    monkeypatch.setattr(Sequence, "run", lambda self: events.append("n") or run(self))
    monkeypatch.setattr(env, "step", lambda action: events.append("s") or step(action))
    agent.close()  # so that its routines are made again, with those in place
    before = agent.train(1, progress=False).updates
    events.clear()
    assert agent.train(40, progress=False).updates > before
    assert agent._driver.advance.reason is None
    # The ends of episodes and of the call are handled apart.
    between = "".join(events).strip("n").split("s")[1:-1]
    assert len(between) == 39 and between.count("n") >= 30
