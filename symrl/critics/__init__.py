"""Critics: graphs that value observations, or observations and actions."""

from symrl.critics.categorical import CategoricalQ
from symrl.critics.q_function import ContinuousMLPQ
from symrl.critics.quantile import QuantileQ
from symrl.critics.value import ValueMLP

__all__ = ["CategoricalQ", "ContinuousMLPQ", "QuantileQ", "ValueMLP"]
