"""Every agent through every kind of space and environment, a checkpoint and an export."""

import copy
import functools

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import symrl
from symrl import nests
from tests.envs import SMALL, AnySpaces, small, weights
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


@pytest.mark.parametrize("observation", OBSERVATIONS)
@pytest.mark.parametrize("name", SMALL)
def test_conformance(name, observation, tmp_path):
    # Each agent meets every choice in each list; the shift varies which ones meet each other.
    turn = list(OBSERVATIONS).index(observation) + list(SMALL).index(name)
    actions = BOUNDED if name in ("DDPG", "TD3", "SAC") else BOUNDED + OTHERS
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
    format = FORMATS[turn // 2 % 3]
    path = agent.export(tmp_path / "model", format=format)
    for count in (1, 100):
        exported = run_export(path, format, nests.stack(rows[:count]))["action"]
        assert exported.shape == expected[:count].shape
        np.testing.assert_allclose(exported, expected[:count], atol=1e-5)
