"""Policies: graphs from observations to actions."""

from symrl.policies.categorical import AtariRAMPolicy, CategoricalMLPPolicy
from symrl.policies.deterministic import DeterministicMLPPolicy
from symrl.policies.gaussian import GaussianMLPPolicy
from symrl.policies.mixed import MixedMLPPolicy
from symrl.policies.policy import Policy
from symrl.policies.stochastic import StochasticPolicy

__all__ = [
    "AtariRAMPolicy",
    "CategoricalMLPPolicy",
    "DeterministicMLPPolicy",
    "GaussianMLPPolicy",
    "MixedMLPPolicy",
    "Policy",
    "StochasticPolicy",
]
