"""Small graph environments that the tests share."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

import symrl


class Drift(symrl.GraphEnv):
    """A point that is to stay at 0 in a gusty wind. Episodes end at the edge, or at the limit."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,))
    max_episode_steps = 7
    wind = symrl.Setting(0.0)

    def __init__(self, edge=1.0):
        self.edge = edge

    def initial(self, ctx, n):
        return {"x": 2 * ctx.uniform((n,)) - 1, "age": tf.zeros(n, tf.int32)}

    def observe(self, state):
        return tf.stack([state["x"], tf.cast(state["age"], tf.float32)], axis=1)

    def push(self, action):
        return action[:, 0]

    def transition(self, ctx, state, action):
        x = state["x"] + 0.3 * self.push(action) + self.wind + 0.1 * ctx.normal(state["x"].shape)
        infos = {"wind": self.wind + 0 * x, "is_success": abs(x) < 0.5}
        return {"x": x, "age": state["age"] + 1}, -(x**2), abs(x) > self.edge, infos


class Choices(Drift):
    """It has a Dict observation and masks, and pays -1,000 for a forbidden choice."""

    observation_space = spaces.Dict(x=spaces.Box(-9, 9, ()), age=spaces.Discrete(8))
    action_space = spaces.Discrete(3, start=-1)

    def observe(self, state):
        return state

    def action_masks(self, state):
        return state["age"][:, None] % 3 != np.arange(3)

    def push(self, action):
        return tf.cast(action, tf.float32)

    def transition(self, ctx, state, action):
        after, reward, *rest = super().transition(ctx, state, action)
        is_forbidden = tf.cast(action + 1, tf.int32) == state["age"] % 3
        return after, tf.where(is_forbidden, -1000.0, reward), *rest


class Slider(symrl.MujocoEnv):
    """A block without friction, whose mass is drawn for each episode."""

    xml = """
    <mujoco>
      <option timestep="0.01" gravity="0 0 0"/>
      <worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/>
      </body></worldbody>
      <actuator><motor joint="x" ctrlrange="-1 1"/></actuator>
    </mujoco>"""
    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    frame_skip, max_episode_steps, fields = 2, 5, ("xpos",)

    def __init__(self, gear=1.0):
        self.gear = gear

    def initial(self, ctx, n):
        mass = tf.concat([tf.zeros((n, 1)), 1 + ctx.uniform((n, 1))], axis=1)
        gear = np.tile([[[self.gear, 0, 0, 0, 0, 0]]], (n, 1, 1))
        return {"qpos": ctx.normal((n, 1)), "body_mass": mass, "actuator_gear": gear} | {
            "age": tf.zeros(n)
        }

    def observe(self, state):
        seen = state["qpos"], state["qvel"], state["body_mass"][:, 1:], state["xpos"][:, 1, :1]
        return tf.concat(seen, axis=1)

    def outcome(self, ctx, before, action, after):
        after["age"] += 1
        return -abs(after["qpos"][:, 0]), False, {"age": after["age"]}
