"""Collecting and storing experience. Nothing here imports TensorFlow."""

from symrl.experience.advantages import generalized_advantages
from symrl.experience.exploration.explorers import EpsilonExplorer, Explorer
from symrl.experience.exploration.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from symrl.experience.protocols import NoiseProtocol, ReplayProtocol
from symrl.experience.replay.buffer import ReplayBuffer
from symrl.experience.replay.prioritized import PrioritizedReplayBuffer
from symrl.experience.replay.smoothing import (
    ExponentialSmoothing,
    GaussianSmoothing,
    UniformSmoothing,
    exponential_rewards,
    gaussian_rewards,
    uniform_rewards,
)

__all__ = [
    "EpsilonExplorer",
    "Explorer",
    "ExponentialSmoothing",
    "GaussianNoise",
    "GaussianSmoothing",
    "NoiseProtocol",
    "OrnsteinUhlenbeckNoise",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "ReplayProtocol",
    "UniformSmoothing",
    "exponential_rewards",
    "gaussian_rewards",
    "generalized_advantages",
    "uniform_rewards",
]
