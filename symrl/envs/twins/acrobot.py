"""Swings two links above a line, with a motor only between them (Sutton, 1996)."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.envs.graph.contract import Tensors
from symrl.envs.graph.env import GraphEnv
from symrl.executors import Context

_DT = 0.2
_HIGH = np.array([1, 1, 1, 1, 4 * np.pi, 9 * np.pi], np.float32)


class Acrobot(GraphEnv):
    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Discrete(3)
    max_episode_steps = 500

    def initial(self, ctx: Context, n: int) -> Tensors:
        return {"joints": 0.2 * ctx.uniform((n, 4)) - 0.1}  # two angles, and their speeds

    def observe(self, state: Tensors) -> tf.Tensor:
        upper, lower, *speeds = tf.unstack(state["joints"], axis=1)
        return tf.stack([tf.cos(upper), tf.sin(upper), tf.cos(lower), tf.sin(lower), *speeds], 1)

    def transition(self, ctx: Context, state: Tensors, action: tf.Tensor) -> tuple[object, ...]:
        start, torque = state["joints"], tf.cast(action - 1, tf.float32)
        slopes = [_slope(start, torque)]
        for share in (0.5, 0.5, 1):  # Runge and Kutta
            slopes.append(_slope(start + share * _DT * slopes[-1], torque))
        end = start + _DT / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        angles = end[:, :2] - 2 * np.pi * tf.round(end[:, :2] / (2 * np.pi))
        joints = tf.concat([angles, tf.clip_by_value(end[:, 2:], -_HIGH[4:], _HIGH[4:])], axis=1)
        is_up = -tf.cos(angles[:, 0]) - tf.cos(angles[:, 0] + angles[:, 1]) > 1
        return {"joints": joints}, tf.where(is_up, 0.0, -1.0), is_up


def _slope(joints: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
    """For links of length, mass and inertia 1, whose centres of mass are half-way along."""
    upper, lower, upper_speed, lower_speed = tf.unstack(joints, axis=1)
    inertia, coupling, bend = 3.5 + tf.cos(lower), 1.25 + 0.5 * tf.cos(lower), 0.5 * tf.sin(lower)
    lower_weight = 0.5 * 9.8 * tf.sin(upper + lower)
    load = (
        1.5 * 9.8 * tf.sin(upper)
        + lower_weight
        - bend * lower_speed * (lower_speed + 2 * upper_speed)
    )
    force = torque + coupling / inertia * load - bend * upper_speed**2 - lower_weight
    lower_change = force / (1.25 - coupling**2 / inertia)
    upper_change = -(coupling * lower_change + load) / inertia
    return tf.stack([upper_speed, lower_speed, upper_change, lower_change], axis=1)
