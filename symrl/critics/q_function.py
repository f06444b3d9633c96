"""Q(s, a) for continuous actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from symrl.executors.methods import Array, Operand, column, graph_method, same_rows
from symrl.graphs import Scope
from symrl.graphs.initializers import uniform
from symrl.graphs.layers import flatten
from symrl.parts import minimize
from symrl.parts.observing import ObservingPart, batch_of
from symrl.utils.fields import Field
from symrl.utils.spaces import ActionBounds, as_spec, continuous_bounds
from symrl.utils.types import Observation


@dataclass(eq=False, repr=False, kw_only=True)
class ContinuousMLPQ(ObservingPart):
    """Q(s, a) as an MLP over the observation and the action, the latter rescaled to [-1, 1].

    It takes the arguments that `Policy` describes. Its `network` is a function
    `(params, obs, action)`, or a Keras model of two inputs or of their concatenation, and gets
    actions in the environment's units.
    """

    hidden: Sequence[int] | None = (128, 128)
    _KIND = "critic"

    def __post_init__(self) -> None:
        continuous_bounds("ContinuousMLPQ", as_spec(self.spec).action_space, float, bounded=False)
        super().__post_init__()

    def get_qvals(self, obs: Observation, action: Operand) -> Array:
        """Returns Q, `(B,)`, for `obs`, `(B, ...)`, and `action`, `(B, *action_shape)`."""
        return self._qvals(self._inputs(obs, action))

    def action_gradient(self, obs: Observation, action: Operand) -> Array:
        """Returns dQ/da, `(B, *action_shape)`, for batches of `obs` and `action`."""
        return self._action_gradient(self._inputs(obs, action))

    def update_params(
        self, obs: Observation, action: Operand, target: Operand, *, weight: "Operand | None" = None
    ) -> Array:
        """Takes one step on mean(weight * (Q - target)²); a `CategoricalQ` uses cross-entropy.

        Args:
            obs, action: Batches of B rows.
            target: The values to move towards, `(B,)`.
            weight: The weight of each row, `(B,)`; by default 1.

        Returns:
            The loss as it was before the step.
        """
        inputs = self._inputs(obs, action)
        columns = {"target": target} if weight is None else {"target": target, "weight": weight}
        columns = {name: column(name, value, self.dtype) for name, value in columns.items()}
        same_rows(obs=inputs[0], **columns)
        return self._update_params(inputs, *columns.values())

    def fit(self, batch: Mapping[str, Array], target: Array) -> dict[str, Array]:
        """Calls `update_params` on a replay's batch.

        Args:
            batch: A dict with `obs`, `action` and, from a prioritised replay, `weight`.
            target: The values to move towards, `(B,)`.

        Returns:
            A dict with `critic_loss`; if the batch has weights, also `td_error`, `(B,)`.
        """
        obs, action, weight = batch["obs"], batch["action"], batch.get("weight")
        errors = {} if weight is None else {"td_error": target - self.get_qvals(obs, action)}
        return errors | {"critic_loss": self.update_params(obs, action, target, weight=weight)}

    def _further_fields(self) -> list[Field]:
        return [self.action_field]

    def _inputs(self, obs: Observation, action: Operand) -> tuple[Array, ...]:
        leaves, action = self._observations(obs), batch_of(self.action_field, action)
        same_rows(obs=leaves[0], action=action)
        return (*leaves, action)

    def _compute(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        if self._network is not None:
            return self._run_network(params, [1], obs, *action)[:, 0]
        features = self._features(params, obs, *action)
        return tf.squeeze(self._mlp(params, features, 1, None, uniform(3e-3)), axis=1)

    def _features(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        bounds = ActionBounds(self.action_field.space, params.dtype)
        unit = (action[0] - bounds.center) * (1 / (bounds.radius + (bounds.radius == 0)))
        return tf.concat([flatten(obs), flatten(unit)], axis=1)

    def _value(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._expected(self._forward(*inputs))

    def _expected(self, outputs: tf.Tensor) -> tf.Tensor:
        """Q, `(B,)`, given the graph's outputs."""
        return outputs

    def _model_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"value": self._expected(outputs)}

    @graph_method
    def _qvals(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._value(inputs)

    @graph_method
    def _action_gradient(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs[-1])
            qvals = self._value(inputs)
        return tape.gradient(qvals, inputs[-1], unconnected_gradients="zero")

    @graph_method
    def _update_params(
        self, inputs: tuple[tf.Tensor, ...], target: tf.Tensor, weight: Operand = 1.0
    ) -> tf.Tensor:
        return minimize(
            lambda: tf.reduce_mean(weight * tf.square(self._forward(*inputs) - target)), self
        )
