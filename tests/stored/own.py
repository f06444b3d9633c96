"""The user's code that `release-*.zip` name. Its behaviour must stay as it was when stored."""

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium import spaces

import symrl


class Walk(gym.Env):
    """Draws nothing and pays for where a step began, so no seed changes what comes next."""

    observation_space = spaces.Box(-99, 99, (2,))

    def __init__(self, is_discrete=False, length=7):
        self.length = length
        self.action_space = spaces.Discrete(3) if is_discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.x = 0, 0.0
        return self.observation(), {}

    def step(self, action):
        reward = self.count + self.x / 2
        self.count += 1
        self.x += float(np.sum(action)) - isinstance(self.action_space, spaces.Discrete)
        return self.observation(), reward, False, self.count == self.length, {"toll": self.count}

    def observation(self):
        return np.float32([self.count, self.x])


class Masked(Walk):
    def action_masks(self):
        return (np.arange(3) + self.count) % 3 > 0


class Picture(Walk):
    def __init__(self, side):
        super().__init__(is_discrete=True)
        self.observation_space = spaces.Box(0, 255, (side, side), np.uint8)

    def observation(self):
        picture = np.zeros(self.observation_space.shape, np.uint8)
        picture[self.count % len(picture), int(self.x) % len(picture)] = 255 - self.count
        return picture


class Goal(Walk):
    place = spaces.Box(-99, 99, (1,))
    observation_space = spaces.Dict(observation=place, achieved_goal=place, desired_goal=place)

    def step(self, action):
        obs, _, _, truncated, _ = super().step(action)
        info = {"toll": self.count / 8, "ground": ["ice", "mud"][self.count % 2]}
        goals = obs["achieved_goal"], obs["desired_goal"], info
        return obs, self.compute_reward(*goals), self.compute_terminated(*goals), truncated, info

    def observation(self):
        values = {"observation": self.count, "achieved_goal": self.x, "desired_goal": 2}
        return {key: np.float32([value]) for key, value in values.items()}

    def compute_reward(self, reached, wanted, info):
        return float(reached[0] == wanted[0]) - info["toll"] - 4 * (info["ground"] == "mud")

    def compute_terminated(self, reached, wanted, info):
        return bool(np.linalg.norm(reached - wanted) < 0.5)


for kind in (Walk, Masked, Picture, Goal):
    gym.register(f"Stored{kind.__name__}-v0", kind)


class Wave:
    """A noise that goes on from where it was."""

    def __init__(self):
        self.phase = 0

    def sample(self, shape):
        self.phase += 1
        return np.full(shape, np.sin(self.phase) / 2)

    def reset(self, worker=None):
        pass

    def get_state(self):
        return {"phase": self.phase}

    def set_state(self, state):
        self.phase = state["phase"]


class Swinging(symrl.Explorer):
    """Counts its choices, which decide its actions, and notes twice the observation."""

    def __init__(self, space):
        super().__init__(space)
        self.choices = 0

    def choose(self, actor, leaves):
        self.choices += 1
        actions = np.full((len(leaves[0]), 1), np.cos(self.choices))
        return actions, actions

    def extras(self, leaves):
        return {"double": 2 * leaves[0]}


class Tolled(symrl.DDPG):
    """Has extras, an explorer, a further network and a number of its own."""

    def build(self, builder):
        super().build(builder)
        self.mean_toll = builder.add("mean_toll", symrl.LearnedScalar(), rate="critic_lr")
        self.notes = 0
        builder.remember("notes")
        builder.explore(Swinging(self.spec.action_space))
        builder.extra("double", (2,))
        builder.extra("toll")

    def update(self, ctx, batch):
        symrl.minimize(
            lambda: tf.reduce_mean(tf.square(self.mean_toll.value - batch["toll"])), self.mean_toll
        )
        return super().update(ctx, batch | {"reward": batch["reward"] - batch["toll"]})


class Panel(Walk):
    observation_space = spaces.Dict(seen=Walk.observation_space, secret=spaces.Box(0, 9, (1,)))

    def __init__(self):
        super().__init__()
        self.level = 0
        self.action_space = spaces.Dict(force=self.action_space, mode=spaces.Discrete(2))

    def step(self, action):
        obs, reward, *rest = super().step(action["force"] + action["mode"])
        return obs, reward + self.level, *rest

    def observation(self):
        return {"seen": super().observation(), "secret": np.float32([self.level])}

    def promote(self):
        self.level += 1

    def get_state(self):
        return {"level": self.level, "count": self.count, "x": self.x}

    def set_state(self, state):
        vars(self).update(state)


gym.register("StoredPanel-v0", Panel)
