"""Q(s, a) as evenly spaced quantiles of the return."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from symrl.critics.q_function import ContinuousMLPQ
from symrl.executors.methods import Array, Operand, graph_method
from symrl.graphs import Scope
from symrl.graphs.initializers import uniform
from symrl.parts import minimize
from symrl.utils import checks
from symrl.utils.types import Observation


@dataclass(eq=False, repr=False, kw_only=True)
class QuantileQ(ContinuousMLPQ):
    """Q(s, a) as the mean of quantiles of the return (Dabney et al., 2018).

    It takes the arguments of `ContinuousMLPQ`, and one more.

    Args:
        quantiles: Their number, which is also the width of what a `network` returns.
    """

    quantiles: int = 25

    def __post_init__(self) -> None:
        self.quantiles = checks.integer("quantiles", self.quantiles, at_most=1000)
        super().__post_init__()

    def get_quantiles(self, obs: Observation, action: Operand) -> Array:
        """Returns the quantiles, `(B, quantiles)`, for batches of `obs` and `action`."""
        return self._quantiles(self._inputs(obs, action))

    def loss(self, quantiles: tf.Tensor, samples: tf.Tensor) -> tf.Tensor:
        """Returns the quantile Huber loss of each row, `(B,)`, for `samples`, `(B, N)`."""
        errors = samples[:, :, None] - quantiles[:, None]
        levels = ((np.arange(self.quantiles) + 0.5) / self.quantiles).astype(self.dtype)
        near = tf.stop_gradient(tf.clip_by_value(errors, -1, 1))  # Huber's slope
        huber = near * (errors - near / 2)
        return tf.reduce_mean(tf.where(errors < 0, 1 - levels, levels) * huber, axis=[1, 2])

    def _compute(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        if self._network is not None:
            return self._run_network(params, [self.quantiles], obs, *action)
        features = self._features(params, obs, *action)
        return self._mlp(params, features, self.quantiles, None, uniform(3e-3))

    def _expected(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(outputs, axis=1)

    @graph_method
    def _quantiles(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._forward(*inputs)

    @graph_method
    def _update_params(
        self, inputs: tuple[tf.Tensor, ...], target: tf.Tensor, weight: Operand = 1.0
    ) -> tf.Tensor:
        return minimize(
            lambda: tf.reduce_mean(weight * self.loss(self._forward(*inputs), target[:, None])),
            self,
        )
