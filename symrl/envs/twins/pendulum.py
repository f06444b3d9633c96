"""Swings a pendulum up, with too little torque to do so at once."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.envs.graph.contract import Tensors
from symrl.envs.graph.env import GraphEnv, Setting
from symrl.executors import Context

_HIGH = np.array([1, 1, 8], np.float32)


class Pendulum(GraphEnv):
    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Box(-2, 2, (1,))
    max_episode_steps = 200
    g = Setting(10.0)

    def __init__(self, g: float = 10.0) -> None:
        self.g = g

    def initial(self, ctx: Context, n: int) -> Tensors:
        return {"angle": np.pi * (2 * ctx.uniform((n,)) - 1), "speed": 2 * ctx.uniform((n,)) - 1}

    def observe(self, state: Tensors) -> tf.Tensor:
        return tf.stack([tf.cos(state["angle"]), tf.sin(state["angle"]), state["speed"]], axis=1)

    def transition(self, ctx: Context, state: Tensors, action: tf.Tensor) -> tuple[object, ...]:
        angle, speed, torque = state["angle"], state["speed"], tf.clip_by_value(action[:, 0], -2, 2)
        from_upright = angle - 2 * np.pi * tf.round(angle / (2 * np.pi))
        cost = from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2
        speed = tf.clip_by_value(speed + 0.05 * (1.5 * self.g * tf.sin(angle) + 3 * torque), -8, 8)
        return {"angle": from_upright + 0.05 * speed, "speed": speed}, -cost, False
