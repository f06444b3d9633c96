"""Trains a small quadrotor to recover from a tumble and hover, and exports the controller to C.

The simulator is a `GraphEnv`, so all of training is machine code, and SHAC takes its gradients
through the physics. Each episode has its own mass and motor lag, which the policy never sees.
"""

import argparse

import numpy as np
import tensorflow as tf
from gymnasium import spaces

import symrl

DT, GRAVITY = 0.02, 9.81
MOST_THRUST, ARM, YAW_ARM = 0.15, 0.033, 0.006  # newtons of one motor, and metres
INERTIA = np.float32([2.4e-5, 2.4e-5, 3.2e-5])
# The torques of the four motors about x, y and z, for each newton.
MIXER = np.float32([[-1, -1, -1], [-1, 1, 1], [1, 1, -1], [1, -1, 1]]) * [ARM, ARM, YAW_ARM]


class Quadrotor(symrl.GraphEnv):
    """It is to hover at the origin. An action sets each motor between off (-1) and full (1)."""

    observation_space = spaces.Box(-np.inf, np.inf, (22,))
    action_space = spaces.Box(-1, 1, (4,))
    max_episode_steps = 250

    def initial(self, ctx, n):
        def within(low, high, *shape):
            return low + (high - low) * ctx.uniform((n, *shape))

        tilt = tf.concat([tf.ones((n, 1)), within(-0.4, 0.4, 3)], axis=1)
        return {
            "position": within(-1, 1, 3),
            "velocity": within(-1, 1, 3),
            "attitude": tf.math.l2_normalize(tilt, axis=1),  # a quaternion
            "spin": within(-2, 2, 3),
            "motors": tf.fill((n, 4), 0.5),
            "command": tf.zeros((n, 4)),
            "mass": within(0.027, 0.033, 1),
            "lag": within(0.03, 0.08, 1),  # seconds
        }

    def observe(self, state):
        seen = [state[name] for name in ("position", "velocity", "spin", "command")]
        return tf.concat([*seen, *axes(state["attitude"])], axis=1)

    def transition(self, ctx, state, action):
        motors = state["motors"] + DT / state["lag"] * ((action + 1) / 2 - state["motors"])
        thrusts, spin, up = MOST_THRUST * motors, state["spin"], axes(state["attitude"])[2]
        lift = up * tf.reduce_sum(thrusts, axis=1, keepdims=True) / state["mass"]
        velocity = state["velocity"] + DT * (lift - [0, 0, GRAVITY] - 0.2 * state["velocity"])
        spin += DT * (thrusts @ MIXER - tf.linalg.cross(spin, INERTIA * spin)) / INERTIA
        spin = tf.clip_by_value(spin, -30, 30)
        real, imaginary = state["attitude"][:, :1], state["attitude"][:, 1:]
        along = tf.reduce_sum(imaginary * spin, axis=1, keepdims=True)
        turn = tf.concat([-along, real * spin + tf.linalg.cross(imaginary, spin)], axis=1)
        after = state | {
            "position": state["position"] + DT * velocity,
            "velocity": velocity,
            "attitude": tf.math.l2_normalize(state["attitude"] + DT / 2 * turn, axis=1),
            "spin": spin,
            "motors": motors,
            "command": action,
        }
        distance = length(after["position"])
        cost = distance + 0.2 * length(velocity) + 0.05 * length(spin) + 0.1 * length(action)
        return after, 4 + up[:, 2] - cost, distance > 3, {"distance": distance}


def axes(quaternion):
    """Where the body's x, y and z point."""
    w, x, y, z = tf.unstack(quaternion, axis=1)
    return [
        tf.stack([1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)], axis=1),
        tf.stack([2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)], axis=1),
        tf.stack([2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)], axis=1),
    ]


def length(vectors):
    """Unlike tf.norm, it has a gradient at 0."""
    return tf.sqrt(tf.reduce_sum(vectors**2, axis=1) + 1e-4)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_500_000)
    parser.add_argument("--out", default="runs/quadrotor.h")
    arguments = parser.parse_args(argv)
    agent = symrl.SHAC(Quadrotor).train(arguments.steps)
    result = agent.evaluate(20)
    print(f"Flights that stayed up: {(result.lengths == Quadrotor.max_episode_steps).sum()} of 20")
    print(f"Final distance: {result.info['distance']:.2f} m")
    print("Wrote", agent.export(arguments.out))


if __name__ == "__main__":
    main()
