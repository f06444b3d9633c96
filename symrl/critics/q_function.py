"""Q(s, a) for continuous actions."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from symrl.executors.methods import column, graph_method, same_rows
from symrl.graphs import Scope
from symrl.graphs.initializers import uniform
from symrl.graphs.layers import flatten
from symrl.parts import ObservationNormalizer, minimize
from symrl.parts.observing import ObservingPart, batch_of
from symrl.spaces import ActionBounds, EnvSpec, as_spec, continuous_bounds


class ContinuousMLPQ(ObservingPart):
    """An MLP over the observation and the action, the latter rescaled to [-1, 1].

    `network` replaces the MLP: a function `(params, obs, action)`, or a Keras model of two inputs
    or of their concatenation. It gets actions in the environment's units.
    """

    def __init__(
        self,
        spec: EnvSpec,
        *,
        hidden: Sequence[int] = (128, 128),
        activation: Any = "relu",
        layer_norm: bool = False,
        network: Any = None,
        normalizer: ObservationNormalizer | None = None,
        dtype: Any = "float32",
    ) -> None:
        continuous_bounds("ContinuousMLPQ", as_spec(spec).action_space, float, bounded=False)
        super().__init__(
            spec,
            network=network,
            hidden=hidden,
            activation=activation,
            layer_norm=layer_norm,
            normalizer=normalizer,
            dtype=dtype,
            takes_action=True,
        )

    def get_qvals(self, obs: Any, action: Any) -> Any:
        """Q, `(B,)`."""
        return self._qvals(self._inputs(obs, action))

    def action_gradient(self, obs: Any, action: Any) -> Any:
        """dQ/da for each row, shaped like the actions."""
        return self._action_gradient(self._inputs(obs, action))

    def update_params(self, obs: Any, action: Any, target: Any, *, weight: Any = None) -> Any:
        """One step on mean(weight * (Q - target)²), which it returns as it was before the step."""
        inputs = self._inputs(obs, action)
        columns = {"target": target} if weight is None else {"target": target, "weight": weight}
        columns = {name: column(name, value, self.dtype) for name, value in columns.items()}
        same_rows(obs=inputs[0], **columns)
        return self._update_params(inputs, *columns.values())

    def _inputs(self, obs: Any, action: Any) -> tuple[Any, ...]:
        leaves, action = self._observations(obs), batch_of(self._action, action)
        same_rows(obs=leaves[0], action=action)
        return (*leaves, action)

    def _compute(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        if self._network is not None:
            return self._run_network(params, [1], obs, *action)[:, 0]
        bounds = ActionBounds(self._action.space, params.dtype)
        unit = (action[0] - bounds.center) * (1 / (bounds.radius + (bounds.radius == 0)))
        features = tf.concat([flatten(obs), flatten(unit)], axis=1)
        return tf.squeeze(self._mlp(params, features, 1, None, uniform(3e-3)), axis=1)

    @graph_method
    def _qvals(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._forward(*inputs)

    @graph_method
    def _action_gradient(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs[-1])
            qvals = self._forward(*inputs)
        return tape.gradient(qvals, inputs[-1], unconnected_gradients="zero")

    @graph_method
    def _update_params(self, inputs: Any, target: tf.Tensor, weight: Any = 1.0) -> tf.Tensor:
        return minimize(
            lambda: tf.reduce_mean(weight * tf.square(self._forward(*inputs) - target)), self
        )
