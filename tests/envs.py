"""Tiny environments and helpers that the tests share."""

import copy
import importlib
import os
import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import symrl

UNIT = spaces.Box(-1, 1, (1,), np.float32)
SPEC = symrl.EnvSpec(spaces.Box(-5, 5, (3,), np.float32), spaces.Box(-1, 1, (2,), np.float32))

OFF_POLICY = {
    "hidden": (8,),
    "batch_size": 8,
    "warmup_steps": 10,
    "update_every": 4,
    "replay_capacity": 1000,
}
ON_POLICY = {"hidden": (8,), "batch_size": 8, "rollout_steps": 16, "epochs": 2}
SMALL = {
    "DDPG": OFF_POLICY,
    "TD3": OFF_POLICY,
    "TD7": OFF_POLICY | {"embedding_size": 4, "target_period": 5},
    "SAC": OFF_POLICY,
    "TQC": OFF_POLICY | {"quantiles": 5, "dropped_quantiles": 1},
    "XQC": OFF_POLICY | {"critic_hidden": (8,), "atoms": 21},
    "DQN": OFF_POLICY | {"epsilon": 0.3},
    "PolicyGradient": ON_POLICY,
    "PPO": ON_POLICY,
    "PenaltyPPO": ON_POLICY | {"lbfgs_iterations": 3},
    "PGPE": {"episodes_per_update": 2},
    "REDQ": OFF_POLICY | {"n_critics": 3},
    "A2C": ON_POLICY | {"bonus": "linear:0.1:0:100"},
}
"""Each agent with small options. One that is named here goes through the conformance suite."""

COUSINS = {"TD3": "DDPG", "TD7": "DDPG", "TQC": "SAC", "XQC": "SAC", "REDQ": "SAC"}
COUSINS |= dict.fromkeys(["PolicyGradient", "PenaltyPPO", "A2C"], "PPO")
"""Agents that act, explore and store as another does, and differ from it in their update."""

KINDS = [name for name in SMALL if name not in COUSINS]
"""For tests that the update has no say in, since compiling one takes a second or more."""

BUILDS = [*KINDS, "TD7", "XQC", "A2C"]
"""Those, and the cousins whose networks or state are of another sort."""


def agent_class(name):
    return getattr(symrl, name, None) or getattr(importlib.import_module("tests.agents.own"), name)


def is_off_policy(name):
    return "replay_capacity" in SMALL[name]


def task_of(name):
    return {"DQN": "CartPole-v1", "SHAC": "symrl/Pendulum-v1"}.get(name, "Pendulum-v1")


def small(name, env, **options):
    return agent_class(name)(env, **SMALL[name] | options)


def varied(name):
    """An agent with as many kinds of state as it can have."""
    options = {"n_envs": 2, "normalize_observations": True, "seed": 1}
    if name in ("DDPG", "TD3"):
        options |= {"noise": symrl.OrnsteinUhlenbeckNoise(), "n_step": 2, "updates_per_step": 0.6}
    if name == "DQN":
        options |= {"epsilon": "linear:1:0.1:80"}
    if name == "XQC":
        options["replay"] = symrl.PrioritizedReplayBuffer(1000)
    if name == "TD3":
        options["replay"] = symrl.GaussianSmoothing(symrl.PrioritizedReplayBuffer(1000), 2)
    env = "CartPole-v1" if name in ("PPO", "PenaltyPPO", "PGPE") else task_of(name)
    return small(name, env, env_kwargs={"max_episode_steps": 9}, **options)


def weights(agent):
    parts = [agent.policy, agent.critic]
    return np.concatenate([part.get_parameters_flat() for part in parts if part is not None])


class Counter(gym.Env):
    """Counts from 0 to `length`, with reward 1 a step. `faults` maps a total step to a change."""

    observation_space = spaces.Box(0, 1000, (1,), np.float32)

    def __init__(self, length=3, terminates=False, action_space=UNIT, faults=None):
        self.length, self.terminates, self.action_space = length, terminates, action_space
        self.faults = faults or {}
        self.actions, self.resets, self.closed = [], 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        self.resets += 1
        return self.observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(copy.copy(action))
        self.count += 1
        over = self.count == self.length
        result = {"obs": self.observation(), "reward": self.reward(action)}
        self.faults.get(len(self.actions), lambda result: None)(result)
        info = {"is_success": self.terminates, "note": "text"}
        return *result.values(), over and self.terminates, over and not self.terminates, info

    def observation(self):
        return np.array([self.count], np.float32)

    def reward(self, action):
        return 1.0

    def close(self):
        self.closed = True


class Telling(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"next_count": self.count}


class Doubling(symrl.Explorer):
    """Acts at random, and notes twice the observation with each step.

    It is here, and not with the agents that use it, so that their workers need no TensorFlow.
    """

    def choose(self, actor, leaves):
        actions = self.uniform(len(leaves[0]))
        return actions, actions

    def extras(self, leaves):
        return {"double": (2 * leaves[0]).astype(np.int32)}


class Constant(Counter):
    def observation(self):
        return np.ones(1, np.float32)


class Bandit(Constant):
    """One step, rewarded for its nearness to `best`."""

    def __init__(self, action_space, best):
        super().__init__(1, True, action_space)
        self.best = best

    def reward(self, action):
        return -np.abs(np.asarray(action, float) - self.best).sum()


class Witness(Bandit):
    """Reports on the process that steps it."""

    def __init__(self, best):
        super().__init__(UNIT, best)

    def step(self, action):
        info = {
            "pid": os.getpid(),
            "parent": os.getppid(),
            "tensorflow": "tensorflow" in sys.modules,
        }
        return *super().step(action)[:4], info


class AnySpaces(Counter):
    """Random observations from any space; rewards are 0-d arrays."""

    def __init__(self, observation_space, action_space, length=5):
        super().__init__(length, True, action_space)
        self.observation_space = copy.deepcopy(observation_space)
        self.observation_space.seed(0)

    def observation(self):
        return self.observation_space.sample()

    def reward(self, action):
        return np.array(np.sum(action), np.float32)


class Choosy(Counter):
    """Allows other choices at each step, says so in one of the usual ways, and insists."""

    def __init__(self, way="method", space=None, length=5):
        super().__init__(length, False, space or spaces.Discrete(4, start=1))
        space = self.action_space
        is_binary = isinstance(space, spaces.MultiBinary)
        counts = space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n
        self.counts = np.ravel([2] * counts if is_binary else counts)
        self.way, self.start = way, np.ravel(getattr(space, "start", 0))
        if way == "method":
            self.action_masks = lambda: self.mask(self.count) > 0
        if way == "obs":
            mask = spaces.Box(0, 1, (self.counts.sum(),))
            self.observation_space = spaces.Dict(
                action_mask=mask, observation=self.observation_space
            )

    def mask(self, count):
        return np.concatenate(
            [(np.arange(n) + count + i) % 3 > 0 for i, n in enumerate(self.counts)]
        ).astype(np.int8)

    def allows(self, count, action):
        return self.mask(count)[self.counts.cumsum() - self.counts + action - self.start].all()

    def reset(self, **options):
        self.actions, self.resets = [], 0  # or a resume would rightly warn of them
        return super().reset(**options)[0], self.info()

    def step(self, action):
        assert self.allows(self.count, action), (self.count, action)
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"action_mask": self.mask(self.count)} if self.way == "info" else {}

    def observation(self):
        obs = super().observation()
        mask = np.float32(self.mask(self.count))
        return {"action_mask": mask, "observation": obs} if self.way == "obs" else obs

    def reward(self, action):
        return float(np.sum(action))


class Line(gym.Env):
    """Walks along a line towards a goal. Its functions take single steps, and need `info`."""

    place = spaces.Box(-99, 99, (1,))
    observation_space = spaces.Dict(observation=place, achieved_goal=place, desired_goal=place)

    def __init__(self, length=6, is_discrete=False):
        self.length, self.action_space = length, spaces.Discrete(2) if is_discrete else UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.x, self.goal = 0, 0.0, self.np_random.choice([-3, 3])
        return self.observation(), {}

    def step(self, action):
        self.count, self.x = self.count + 1, self.x + (1 if np.sum(action) > 0 else -1)
        obs, info = self.observation(), {"toll": self.count / 8, "is_success": self.x == self.goal}
        goals = obs["achieved_goal"], obs["desired_goal"], info
        outcome = self.compute_reward(*goals), self.compute_terminated(*goals)
        return obs, *outcome, self.count == self.length, info

    def observation(self):
        values = {"observation": self.count, "achieved_goal": self.x, "desired_goal": self.goal}
        return {key: np.float32([value]) for key, value in values.items()}

    def compute_reward(self, reached, wanted, info):
        return float(reached[0] == wanted[0]) - info["toll"]

    def compute_terminated(self, reached, wanted, info):
        return bool(np.linalg.norm(reached - wanted) < 0.5)


class Cue(gym.Env):
    """Shows -1 or 1, and then zeros. The last action earns 1 if it names what was shown."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.np_random.integers(3, 6)
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.left -= 1
        is_over = not self.left
        return np.zeros(1, np.float32), float(is_over and action == self.cue), is_over, False, {}


class Spot(gym.Env):
    """A bright square somewhere in a noisy picture. Naming its quarter earns 1."""

    observation_space, action_space = spaces.Box(0, 255, (12, 12, 3), np.uint8), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = self.np_random.integers(60, size=(12, 12, 3), dtype=np.uint8)
        self.quarter = self.np_random.integers(4)
        top, left = 6 * np.array(divmod(self.quarter, 2)) + self.np_random.integers(4, size=2)
        self.picture[top : top + 3, left : left + 3] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.quarter), True, False, {}


gym.register("Choosy-v0", Choosy)
gym.register("Line-v0", Line)
gym.register("Cue-v0", Cue)
gym.register("Spot-v0", Spot)


MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    arm=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(2, 6, (2, 1))]),
    dials=spaces.MultiDiscrete([2, 3]),
    force=spaces.Box(-1, 1, ()),
)


class Panel(gym.Env):
    """Pays for the gear and the force that it shows, and forbids one gear at each step."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = MIXED

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.float32([self.np_random.integers(-1, 2), self.np_random.uniform(-1, 1)])
        self.forbidden = None
        return self.shown, {}

    def action_masks(self):
        self.forbidden = (self.shown[0] + 2) % 3 - 1
        gears = np.arange(-1, 2) != self.forbidden
        return {"gear": gears, "arm": (None, None), "dials": ([1, 0], [1, 1, 1]), "force": None}

    def step(self, action):
        assert action in self.action_space and action["gear"] != self.forbidden, action
        reward = (action["gear"] == self.shown[0]) - abs(action["force"] - self.shown[1])
        return self.shown, float(reward), True, False, {}


class Levelled(gym.Env):
    """A walk whose steps grow with its `level`, which only `get_state` can bring back."""

    observation_space = spaces.Dict(place=spaces.Box(-np.inf, np.inf, (1,)), wind=UNIT)
    action_space = UNIT

    def __init__(self, level=1):
        self.level, self.colour = level, "red"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.wind = np.float32(0), self.np_random.uniform(-1, 1)
        return self.observation(), {"place": self.place}

    def step(self, action):
        self.place += self.level * (action[0] + self.wind + self.np_random.normal()) * 0.1
        self.place = np.float32(self.place)
        return self.observation(), -abs(self.place), False, False, {"place": self.place}

    def observation(self):
        return {"place": np.float32([self.place]), "wind": np.float32([self.wind])}

    def promote(self, by=1):
        self.level += by
        return self.level

    def get_state(self):
        return {"level": self.level, "place": self.place, "wind": self.wind}

    def set_state(self, state):
        vars(self).update(state)


gym.register("Levelled-v0", Levelled, max_episode_steps=7)
