"""A policy over a Dict or Tuple of actions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.graphs import Categorical, DiagonalGaussian, Scope, dense
from symrl.graphs.distributions import safe_log
from symrl.graphs.initializers import constant, orthogonal
from symrl.graphs.mixed import MixedDistribution
from symrl.policies.choosing import ChoosingPolicy
from symrl.utils import checks
from symrl.utils.actions import MixedField, is_mixed
from symrl.utils.spaces import ActionBounds, as_spec


@dataclass(eq=False, repr=False, kw_only=True)
class MixedMLPPolicy(ChoosingPolicy):
    """One MLP for a Dict or Tuple of Box, Discrete, MultiDiscrete and MultiBinary actions.

    The parts are independent: Gaussian for a Box, and else categorical. `predict` and `get_action`
    give the dict or tuple. In batches for learning an action is one vector, with the continuous
    parts first and each kind in the sorted order of its keys. A `network` gives the means and then
    the logits in that order. It takes the arguments that `StochasticPolicy` describes, and these.

    Args:
        initial_std: The first standard deviation of the continuous parts, in half their ranges.
        masked: Whether it takes a `mask` for the discrete parts.
    """

    activation: str | Callable[[tf.Tensor], tf.Tensor] = "tanh"
    initial_std: float = 0.5
    noise_kind = "normal"

    def __post_init__(self) -> None:
        if not is_mixed(space := as_spec(self.spec).action_space):
            raise InvalidInputError(
                f"MixedMLPPolicy needs a Dict or Tuple of actions, got {space}."
            )
        self.initial_std = checks.number("initial_std", self.initial_std, above=0)
        field = MixedField(space, np.float32)
        self._means, self._choices = field.continuous, field.choices
        self.noise_size = self._means + (field.choices.flat_dim if field.choices else 0)
        self.pdist_size = self.noise_size + self._means
        super().__post_init__()

    def _compute(self, params: Scope, obs: tf.Tensor, *mask: tf.Tensor) -> tf.Tensor:
        """The means, the log standard deviations, and the logits."""
        if self._network is not None:
            output = self._run_network(params, [self.noise_size], obs)
        else:
            features = self._mlp(params, obs, None, orthogonal(2**0.5), None)
            output = dense(params, "out", features, self.noise_size, init=orthogonal(0.01))
        size, pieces = self._means, []
        if size:
            bounds = ActionBounds(self.action_field.space, params.dtype)
            center, radius = bounds.center[:size], (bounds.radius + (bounds.radius == 0))[:size]
            log_std = params.get("log_std", (size,), constant(math.log(self.initial_std)))
            mean = center + radius * output[:, :size]
            pieces = [
                mean,
                tf.clip_by_value(log_std, -20, 20) + np.log(radius) + tf.zeros_like(mean),
            ]
        if self._choices is not None:
            pieces.append(self._allowed(output[:, size:], *mask))
        return tf.concat(pieces, axis=1)

    def from_outputs(self, outputs: tf.Tensor) -> MixedDistribution:
        return self._distribution(outputs, lambda logarithms: logarithms)

    def from_pdist(self, pdist: tf.Tensor) -> MixedDistribution:
        return self._distribution(pdist, safe_log)

    def _distribution(
        self, x: tf.Tensor, log: Callable[[tf.Tensor], tf.Tensor]
    ) -> MixedDistribution:
        size, choices = self._means, self._choices
        return MixedDistribution(
            DiagonalGaussian(x[:, :size], log(x[:, size : 2 * size])) if size else None,
            None
            if choices is None
            else Categorical(log(x[:, 2 * size :]), counts=choices.counts, start=choices.start),
            x.dtype,
        )

    def _check_pdist(self, pdist: np.ndarray) -> None:
        if (pdist[:, self._means :] < 0).any():
            raise InvalidInputError(
                "The deviations and probabilities in pdist must not be negative."
            )
