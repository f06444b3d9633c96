"""V(s)."""

import tensorflow as tf

from symrl.basics.types import Observation
from symrl.executors.methods import Array, Operand, column, graph_method, same_rows
from symrl.graphs import Scope
from symrl.graphs.initializers import orthogonal
from symrl.parts import minimize
from symrl.parts.observing import ObservingPart


class ValueMLP(ObservingPart):
    """The value of an observation. `network` is a function `(params, obs)` or a Keras model."""

    def get_values(self, obs: Observation) -> Array:
        """V, `(B,)`."""
        return self._values(self._observations(obs))

    def update_params(self, obs: Observation, target: Operand) -> Array:
        """One step on mean((V - target)²), which it returns as it was before the step."""
        leaves, target = self._observations(obs), column("target", target, self.dtype)
        same_rows(obs=leaves[0], target=target)
        return self._update_params(leaves, target)

    def _compute(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        if self._network is not None:
            return self._run_network(params, [1], obs)[:, 0]
        return tf.squeeze(self._mlp(params, obs, 1, orthogonal(2**0.5), orthogonal()), axis=1)

    @graph_method
    def _values(self, leaves: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._forward(*leaves)

    @graph_method
    def _update_params(self, leaves: tuple[tf.Tensor, ...], target: tf.Tensor) -> tf.Tensor:
        return minimize(lambda: tf.reduce_mean(tf.square(self._forward(*leaves) - target)), self)
