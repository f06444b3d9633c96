"""Trains a policy by gradients that symrl did not compute.

The "critic" is a NumPy model of a two-link arm: it gives the gradient of the squared distance
from the hand to a target with respect to the joint angles. A Keras or PyTorch model, or a
simulator's adjoint, fits in the same place.
"""

import argparse

import numpy as np
from gymnasium.spaces import Box

import symrl


def miss_and_gradient(target, angles):
    """The distance from the hand to `target`, (B,), and its square's gradient, (B, 2)."""
    directions = np.cumsum(angles, axis=1)
    links = np.stack([np.cos(directions), np.sin(directions)], axis=2)
    error = links.sum(axis=1) - target
    per_link = 2 * (links[..., 0] * error[:, 1:] - links[..., 1] * error[:, :1])
    return np.linalg.norm(error, axis=1), np.cumsum(per_link[:, ::-1], axis=1)[:, ::-1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args(argv).steps

    joints = Box(np.float32([-np.pi, 0]), np.float32([np.pi, np.pi]))
    policy = symrl.DeterministicMLPPolicy(
        symrl.EnvSpec(Box(0.3, 1.3, (2,)), joints), hidden=(64, 64)
    )
    policy.define_exe(symrl.Updater(symrl.Adam(symrl.CosineSchedule(3e-3, 0, steps))), seed=0)
    generator = np.random.default_rng(0)
    for step in range(steps):
        targets = generator.uniform(0.3, 1.3, (64, 2))
        miss, gradient = miss_and_gradient(targets, policy.get_actions(targets))
        policy.update_params(gradient / len(targets))
        if step % max(1, steps // 5) == 0 or step == steps - 1:
            print(f"step {step:5}: the hand misses by {miss.mean():.3f}")


if __name__ == "__main__":
    main()
