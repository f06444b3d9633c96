"""Rocks an underpowered car out of a valley (Moore, 1990)."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.envs.graph.contract import Tensors
from symrl.envs.graph.env import GraphEnv
from symrl.executors import Context


class MountainCar(GraphEnv):
    observation_space = spaces.Box(
        np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32)
    )
    action_space: spaces.Space = spaces.Discrete(3)
    max_episode_steps = 200

    def initial(self, ctx: Context, n: int) -> Tensors:
        return {"x": 0.2 * ctx.uniform((n,)) - 0.6, "speed": tf.zeros(n)}

    def observe(self, state: Tensors) -> tf.Tensor:
        return tf.stack([state["x"], state["speed"]], axis=1)

    def transition(self, ctx: Context, state: Tensors, action: tf.Tensor) -> tuple[object, ...]:
        after = _driven(state, 0.001 * tf.cast(action - 1, tf.float32))
        return after, -1.0, (after["x"] >= 0.5) & (after["speed"] >= 0)


class MountainCarContinuous(MountainCar):
    action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 999

    def transition(self, ctx: Context, state: Tensors, action: tf.Tensor) -> tuple[object, ...]:
        after = _driven(state, 0.0015 * tf.clip_by_value(action[:, 0], -1, 1))
        has_arrived = (after["x"] >= 0.45) & (after["speed"] >= 0)
        return after, tf.where(has_arrived, 100.0, 0.0) - 0.1 * action[:, 0] ** 2, has_arrived


def _driven(state: Tensors, push: tf.Tensor) -> Tensors:
    speed = tf.clip_by_value(state["speed"] + push - 0.0025 * tf.cos(3 * state["x"]), -0.07, 0.07)
    x = tf.clip_by_value(state["x"] + speed, -1.2, 0.6)
    return {"x": x, "speed": tf.where((x <= -1.2) & (speed < 0), 0.0, speed)}
