"""Collecting and storing experience. Nothing here imports TensorFlow."""

from symrl.experience.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from symrl.experience.prioritized import PrioritizedReplayBuffer
from symrl.experience.replay import ReplayBuffer
from symrl.experience.returns import generalized_advantages
from symrl.experience.smoothing import (
    ExponentialSmoothing,
    GaussianSmoothing,
    UniformSmoothing,
    exponential_rewards,
    gaussian_rewards,
    uniform_rewards,
)

__all__ = [
    "ExponentialSmoothing",
    "GaussianNoise",
    "GaussianSmoothing",
    "OrnsteinUhlenbeckNoise",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "UniformSmoothing",
    "exponential_rewards",
    "gaussian_rewards",
    "generalized_advantages",
    "uniform_rewards",
]
