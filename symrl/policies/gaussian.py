"""Gaussian policies over continuous actions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.executors.methods import Operand, graph_method, operand, same_rows
from symrl.graphs import DiagonalGaussian, Scope, SquashedGaussian, dense, inject_gradient
from symrl.graphs.initializers import constant, orthogonal, uniform
from symrl.parts import minimize
from symrl.parts.observing import batch_of
from symrl.policies.stochastic import StochasticPolicy
from symrl.utils import checks
from symrl.utils.fields import Field
from symrl.utils.spaces import ActionBounds, as_spec, continuous_bounds
from symrl.utils.types import Observation

_LOG_STD_RANGE = (-20.0, 2.0)


@dataclass(eq=False, repr=False, kw_only=True)
class GaussianMLPPolicy(StochasticPolicy):
    """An MLP for the mean, and a learned `log_std`, both in units of half the action range.

    A `network` gives the means, or the means and then the log standard deviations. It takes the
    arguments that `StochasticPolicy` describes, and these.

    Args:
        squash: Whether, as in SAC, the MLP also gives the log standard deviations, and tanh keeps
            the samples inside the Box.
        initial_std: The standard deviation at which `log_std` starts.
        state_dependent: Whether a sample's noise is the last hidden layer, at length 1, times a
            matrix of draws (after Raffin et al., 2021). The distribution is the same, but under one
            matrix like observations get like noise.
    """

    activation: str | Callable[[tf.Tensor], tf.Tensor] = "tanh"
    squash: bool = False
    initial_std: float = 0.5
    state_dependent: bool = False
    noise_kind = "normal"

    def __post_init__(self) -> None:
        self.squash, spec = checks.flag("squash", self.squash), as_spec(self.spec)
        continuous_bounds("GaussianMLPPolicy", spec.action_space, float, bounded=self.squash)
        self.initial_std = checks.number("initial_std", self.initial_std, above=0)
        self.noise_size, self.pdist_size = spec.action_dim, 2 * spec.action_dim
        if checks.flag("state_dependent", self.state_dependent):
            if self.network is not None or not (widths := checks.widths("hidden", self.hidden)):
                raise InvalidInputError("State-dependent noise needs the default hidden layers.")
            self.noise_size *= widths[-1] + 1
        super().__post_init__()

    def draw_actions(self, obs: Observation) -> tuple[tf.Tensor, tf.Tensor]:
        """Draws a differentiable action for each row of `obs`.

        Returns:
            The actions, `(B, *action_shape)`, and their log-densities, `(B,)`. Those are for
            actions scaled to [-1, 1], so that units do not matter.
        """
        distribution = self.distribution(obs)
        action = distribution.sample()
        radius = ActionBounds(self.action_field.space, self.dtype).radius
        return action, distribution.log_prob(action) + float(np.log(radius[radius > 0]).sum())

    def update_through(
        self,
        grad_from_top: Operand,
        obs: Observation,
        action: Operand,
        *,
        entropy_weight: Operand = 0.0,
    ) -> None:
        """Takes one step down a loss, given its gradient with respect to sampled actions.

        The gradient reaches the mean and the deviation through the noise that gave each action.

        Args:
            grad_from_top: That gradient, `(B, *action_shape)`. Its rows are summed as they are.
            obs, action: The batch, and the `step(obs)["action"]` that was drawn for it with the
                present weights.
            entropy_weight: Adds this times the actions' mean log-density to the loss, as in SAC.
        """
        leaves, action = self._observations(obs), batch_of(self.action_field, action)
        gradient = batch_of(Field("grad_from_top", self.action_space, self.dtype), grad_from_top)
        same_rows(obs=leaves[0], action=action, grad_from_top=gradient)
        weight = operand("entropy_weight", entropy_weight, self.dtype)
        self._update_through(leaves, action, gradient, weight)

    @graph_method
    def _update_through(
        self,
        leaves: tuple[tf.Tensor, ...],
        action: tf.Tensor,
        gradient: tf.Tensor,
        weight: tf.Tensor,
    ) -> None:
        def loss() -> tf.Tensor:
            distribution = self.from_outputs(self._forward(*leaves))
            drawn = distribution.reparameterized(action)
            density = tf.reduce_mean(distribution.log_prob(drawn))
            return tf.reduce_sum(inject_gradient(drawn, gradient)) + weight * density

        minimize(loss, self)

    def _compute(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        """`(B, 2 * action_dim)`: the means, then the log standard deviations.

        After those comes the direction that a state-dependent noise takes.
        """
        size, direction = self.action_field.size, []
        if self._network is not None:
            output = self._run_network(params, [size, 2 * size], obs)
        else:
            x = self._mlp(params, obs, None, None if self.squash else orthogonal(2**0.5), None)
            units, init = (2 * size, uniform(3e-3)) if self.squash else (size, orthogonal(0.01))
            output = dense(params, "out", x, units, init=init)
            if self.state_dependent:  # the 1 gives it a length where all units are silent
                x = tf.stop_gradient(tf.pad(x, [[0, 0], [0, 1]], constant_values=1))
                direction = [x / tf.norm(x, axis=1, keepdims=True)]
        if output.shape[1] == size:
            log_std = params.get("log_std", (size,), constant(math.log(self.initial_std)))
            # The limits only keep the samples finite, should the parameter run away.
            mean, log_std = output, tf.clip_by_value(log_std, -20, 20) + tf.zeros_like(output)
        else:
            mean, log_std = tf.split(output, 2, axis=1)
            log_std = tf.clip_by_value(log_std, *_LOG_STD_RANGE)
        if self._is_inferred:
            mean = self._unbounded(mean, params.dtype)
        if not self.squash:
            bounds = ActionBounds(self.action_field.space, params.dtype)
            radius = (bounds.radius + (bounds.radius == 0)).ravel()
            mean, log_std = bounds.center.ravel() + radius * mean, log_std + np.log(radius)
        return tf.concat([mean, log_std, *direction], axis=1)

    def _note_ending(self, operation: str) -> None:
        if self._is_inferred is None:
            self._is_scaled = operation == "ScaledTanh"
            self._is_inferred = self._is_scaled or (self.squash and operation == "Tanh")

    def _unbounded(self, mean: tf.Tensor, dtype: np.dtype) -> tf.Tensor:
        """Undoes what the network has done and the policy will do, so that it happens once."""
        if self._is_scaled:
            bounds = ActionBounds(self.action_field.space, dtype)
            mean = (mean - bounds.center.ravel()) / (bounds.radius + (bounds.radius == 0)).ravel()
        if not self.squash:
            return mean
        mean = tf.clip_by_value(mean, 1e-6 - 1, 1 - 1e-6)
        return 0.5 * tf.math.log((1 + mean) / (1 - mean))  # LiteRT has no atanh

    def from_outputs(self, outputs: tf.Tensor) -> DiagonalGaussian:
        return self._gaussian(*tf.split(outputs[:, : self.pdist_size], 2, axis=1))

    def _sampled(self, outputs: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        if self.state_dependent:
            direction = outputs[:, None, self.pdist_size :]
            draws = tf.reshape(noise, [-1, self.action_field.size, direction.shape[2]])
            noise = tf.reduce_sum(direction * tf.cast(draws, direction.dtype), axis=2)
        return super()._sampled(outputs, noise)

    def from_pdist(self, pdist: tf.Tensor) -> DiagonalGaussian:
        mean, std = tf.split(pdist, 2, axis=1)
        return self._gaussian(mean, tf.math.log(std))

    def _gaussian(self, *halves: tf.Tensor) -> DiagonalGaussian:
        mean, log_std = (tf.reshape(half, [-1, *self.action_field.shape]) for half in halves)
        if not self.squash:
            return DiagonalGaussian(mean, log_std)
        bounds = ActionBounds(self.action_field.space, mean.dtype.name)
        return SquashedGaussian(mean, log_std, center=bounds.center, radius=bounds.radius)

    def _check_pdist(self, pdist: np.ndarray) -> None:
        if (pdist[:, self.action_field.size :] <= 0).any():
            raise InvalidInputError(
                "The second half of pdist, the standard deviations, must be positive."
            )
