"""V(s)."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from symrl.errors import UsageError
from symrl.executors.methods import Array, Operand, column, graph_method, is_tensor, same_rows
from symrl.graphs import Graph, Scope
from symrl.graphs.distributions import Distribution
from symrl.graphs.initializers import orthogonal
from symrl.parts import minimize
from symrl.parts.observing import ObservingPart
from symrl.utils.spaces import EnvSpec, ObservationFormat
from symrl.utils.types import Observation


class ValueMLP(ObservingPart):
    """V(s), the value of an observation.

    It takes the arguments that `Policy` describes.
    """

    _KIND = "critic"

    def get_values(self, obs: Observation) -> Array:
        """Returns V, `(B,)`, for the batch `obs`, `(B, ...)`."""
        return self._values(self._observations(obs))

    def update_params(self, obs: Observation, target: Operand) -> Array:
        """Takes one step on mean((V - target)²), for `obs`, `(B, ...)`, and `target`, `(B,)`.

        Returns:
            The loss as it was before the step.
        """
        leaves, target = self._observations(obs), column("target", target, self.dtype)
        same_rows(obs=leaves[0], target=target)
        return self._update_params(leaves, target)

    def _compute(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        if self._network is not None:
            return self._run_network(params, [1], obs)[:, 0]
        return tf.squeeze(self._mlp(params, obs, 1, orthogonal(2**0.5), orthogonal()), axis=1)

    def _model_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"value": outputs}

    @graph_method
    def _values(self, leaves: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return self._forward(*leaves)

    @graph_method
    def _update_params(self, leaves: tuple[tf.Tensor, ...], target: tf.Tensor) -> tf.Tensor:
        return minimize(lambda: tf.reduce_mean(tf.square(self._forward(*leaves) - target)), self)


class Sharer(Protocol):
    """A policy whose network shares features."""

    graph: Graph
    observation_format: ObservationFormat

    def distribution(self, obs: Observation) -> Distribution: ...


@dataclass(eq=False, repr=False, kw_only=True)
class SharedValue(ValueMLP):
    """An MLP on the features of `policy`. A loss on `of` also trains the layers that made them."""

    policy: Sharer

    def __post_init__(self) -> None:
        features = spaces.Box(-np.inf, np.inf, (self.policy.graph.shared_size,))
        self.spec = EnvSpec(features, self.spec.action_space)
        super().__post_init__()

    def of(self, distribution: Distribution) -> tf.Tensor:
        """V, `(B,)`, of the rows that the policy's distribution is for."""
        return self._values((distribution.features,))

    def _observations(self, obs: Observation) -> tuple[Array, ...]:
        self.policy.observation_format.split(obs)  # the policy would do without some keys
        features: tf.Tensor = self.policy.distribution(obs).features
        is_array = not any(map(is_tensor, tf.nest.flatten(obs)))
        return (features.numpy() if is_array and tf.executing_eagerly() else features,)

    def _typical_inputs(self) -> list[np.ndarray]:
        raise UsageError(
            "This critic reads the policy's memory or convolutions, so it has no export of its own."
        )

    def _layer_names(self) -> list[str]:
        return ["the policy's features", *super()._layer_names()]
