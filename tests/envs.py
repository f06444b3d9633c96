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
    "SAC": OFF_POLICY,
    "XQC": OFF_POLICY | {"critic_hidden": (8, 8), "atoms": 21},
    "PolicyGradient": ON_POLICY,
    "PPO": ON_POLICY,
    "PenaltyPPO": ON_POLICY | {"lbfgs_iterations": 3},
    "PGPE": {"episodes_per_update": 2},
    "REDQ": OFF_POLICY | {"n_critics": 3},
    "A2C": ON_POLICY | {"bonus": "linear:0.1:0:100"},
}
"""Each agent with small options. One that is named here goes through the conformance suite."""


def agent_class(name):
    return getattr(symrl, name, None) or getattr(importlib.import_module("tests.agents.own"), name)


def is_off_policy(name):
    return "replay_capacity" in SMALL[name]


def small(name, env, **options):
    return agent_class(name)(env, **SMALL[name] | options)


def varied(name):
    """An agent with as many kinds of state as it can have."""
    options = {"n_envs": 2, "normalize_observations": True, "seed": 1}
    if name in ("DDPG", "TD3"):
        options |= {"noise": symrl.OrnsteinUhlenbeckNoise(), "n_step": 2, "updates_per_step": 0.6}
    if name == "XQC":
        options["replay"] = symrl.PrioritizedReplayBuffer(1000)
    if name == "TD3":
        options["replay"] = symrl.GaussianSmoothing(symrl.PrioritizedReplayBuffer(1000), 2)
    env = "CartPole-v1" if name in ("PPO", "PenaltyPPO", "PGPE") else "Pendulum-v1"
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
