"""Trainable networks, and what policies and critics have in common."""

from symrl.parts.network import Network
from symrl.parts.normalizer import ObservationNormalizer
from symrl.parts.part import Part, minimize
from symrl.parts.scalar import LearnedScalar

__all__ = ["LearnedScalar", "Network", "ObservationNormalizer", "Part", "minimize"]
