"""Balances a pole by pushing its cart left or right (Barto et al., 1983)."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.envs.graph.contract import Tensors
from symrl.envs.graph.env import GraphEnv
from symrl.executors import Context

_CART, _POLE, _HALF_LENGTH, _DT = 1.0, 0.1, 0.5, 0.02
_TRACK, _TILT = 2.4, np.radians(12)
_HIGH = np.array([2 * _TRACK, np.inf, 2 * _TILT, np.inf], np.float32)


class CartPole(GraphEnv):
    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Discrete(2)
    max_episode_steps = 500

    def initial(self, ctx: Context, n: int) -> Tensors:
        return {name: 0.1 * ctx.uniform((n,)) - 0.05 for name in ("x", "speed", "angle", "spin")}

    def observe(self, state: Tensors) -> tf.Tensor:
        return tf.stack([state[name] for name in ("x", "speed", "angle", "spin")], axis=1)

    def transition(self, ctx: Context, state: Tensors, action: tf.Tensor) -> tuple[object, ...]:
        sin, cos, mass = tf.sin(state["angle"]), tf.cos(state["angle"]), _CART + _POLE
        force = tf.where(action == 1, 10.0, -10.0)
        push = (force + _POLE * _HALF_LENGTH * state["spin"] ** 2 * sin) / mass
        turning = (9.8 * sin - cos * push) / (_HALF_LENGTH * (4 / 3 - _POLE * cos**2 / mass))
        after = {
            "x": state["x"] + _DT * state["speed"],
            "speed": state["speed"] + _DT * (push - _POLE * _HALF_LENGTH * turning * cos / mass),
            "angle": state["angle"] + _DT * state["spin"],
            "spin": state["spin"] + _DT * turning,
        }
        return after, 1.0, (abs(after["x"]) > _TRACK) | (abs(after["angle"]) > _TILT)
