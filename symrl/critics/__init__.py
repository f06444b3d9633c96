"""Critics: graphs that value observations, or observations and actions."""

from symrl.critics.q_function import ContinuousMLPQ
from symrl.critics.value import ValueMLP

__all__ = ["ContinuousMLPQ", "ValueMLP"]
