"""Four robots that are paid for running forward, on Gymnasium's own models."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.envs.graph.contract import Tensors
from symrl.envs.graph.mujoco import MujocoEnv
from symrl.executors import Context

_ASSETS = Path(gym.__file__).parent / "envs/mujoco/assets"


def _unbounded(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float64)


def _effort(action: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(action**2, axis=1)


class HalfCheetah(MujocoEnv):
    xml, frame_skip, max_episode_steps = _ASSETS / "half_cheetah.xml", 5, 1000
    observation_space = _unbounded(17)

    def initial(self, ctx: Context, n: int) -> Tensors:
        pose = self.model.qpos0 + 0.1 * (2 * ctx.uniform((n, self.model.nq)) - 1)
        return {"qpos": pose, "qvel": 0.1 * ctx.normal((n, self.model.nv))}

    def observe(self, state: Tensors) -> tf.Tensor:
        return tf.concat([state["qpos"][:, 1:], state["qvel"]], axis=1)

    def outcome(
        self, ctx: Context, before: Tensors, action: tf.Tensor, after: Tensors
    ) -> tuple[object, ...]:
        speed, cost = (after["qpos"][:, 0] - before["qpos"][:, 0]) / self.dt, 0.1 * _effort(action)
        return speed - cost, False, {"reward_forward": speed, "reward_ctrl": -cost}


class Walker2d(MujocoEnv):
    xml, frame_skip, max_episode_steps = _ASSETS / "walker2d_v5.xml", 4, 1000
    observation_space = _unbounded(17)

    def initial(self, ctx: Context, n: int) -> Tensors:
        pose, speed = (0.005 * (2 * ctx.uniform((n, self.model.nq)) - 1) for _ in range(2))
        return {"qpos": self.model.qpos0 + pose, "qvel": speed}

    def observe(self, state: Tensors) -> tf.Tensor:
        return tf.concat([state["qpos"][:, 1:], tf.clip_by_value(state["qvel"], -10, 10)], axis=1)

    def outcome(
        self, ctx: Context, before: Tensors, action: tf.Tensor, after: Tensors
    ) -> tuple[object, ...]:
        speed, cost = (after["qpos"][:, 0] - before["qpos"][:, 0]) / self.dt, 1e-3 * _effort(action)
        is_healthy = self._is_healthy(after)
        reward = speed + tf.cast(is_healthy, tf.float32) - cost
        return reward, ~is_healthy, {"reward_forward": speed, "reward_ctrl": -cost}

    def _is_healthy(self, state: Tensors) -> tf.Tensor:
        height, tilt = state["qpos"][:, 1], state["qpos"][:, 2]
        return (height > 0.8) & (height < 2) & (abs(tilt) < 1)


class Hopper(Walker2d):
    xml, observation_space = _ASSETS / "hopper.xml", _unbounded(11)

    def _is_healthy(self, state: Tensors) -> tf.Tensor:
        is_calm = abs(tf.concat([state["qpos"][:, 2:], state["qvel"]], axis=1)) < 100
        height, tilt = state["qpos"][:, 1], state["qpos"][:, 2]
        return tf.reduce_all(is_calm, axis=1) & (height > 0.7) & (abs(tilt) < 0.2)


class Ant(HalfCheetah):
    xml, observation_space, fields = _ASSETS / "ant.xml", _unbounded(105), ("cfrc_ext", "xpos")

    def observe(self, state: Tensors) -> tf.Tensor:
        return tf.concat([state["qpos"][:, 2:], state["qvel"], self._contacts(state)], axis=1)

    def outcome(
        self, ctx: Context, before: Tensors, action: tf.Tensor, after: Tensors
    ) -> tuple[object, ...]:
        speed = (after["xpos"][:, 1, 0] - before["xpos"][:, 1, 0]) / self.dt
        cost = 0.5 * _effort(action)
        is_healthy = (after["qpos"][:, 2] >= 0.2) & (after["qpos"][:, 2] <= 1)
        reward = (
            speed + tf.cast(is_healthy, tf.float32) - cost - 5e-4 * _effort(self._contacts(after))
        )
        return reward, ~is_healthy, {"reward_forward": speed, "reward_ctrl": -cost}

    def _contacts(self, state: Tensors) -> tf.Tensor:
        forces = tf.clip_by_value(state["cfrc_ext"][:, 1:], -1, 1)
        return tf.reshape(forces, [forces.shape[0], -1])
