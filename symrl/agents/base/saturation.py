"""Keeps a deterministic policy's tanh from saturating."""

import tensorflow as tf

from symrl.configs import DDPGConfig, TD7Config
from symrl.utils.spaces import ActionBounds


def with_inward_pull(
    gradient: tf.Tensor, action: tf.Tensor, bounds: ActionBounds, config: DDPGConfig | TD7Config
) -> tf.Tensor:
    """Adds the gradient of -log(1 - u²) / 2 for actions u in [-1, 1], at the scale of `gradient`.

    A saturated tanh passes no gradient, so a policy that reaches the bounds stays there. This one
    grows as fast as tanh flattens, up to where rounding would spoil it, and so holds the policy
    back in time. Scaling it by the critic's makes the units of reward irrelevant. Within
    `saturation_limit` it never opposes the critic, since the best action may lie on a bound.
    """
    if not config.saturation_penalty:
        return gradient
    radius = bounds.radius + (bounds.radius == 0)
    unit = (action - bounds.center) / radius
    scale = tf.reduce_mean(tf.abs(gradient * bounds.radius))
    pull = scale * unit / (radius * tf.maximum(1 - unit * unit, 1e-4))
    is_spared = (gradient * unit < 0) & (tf.abs(unit) < config.saturation_limit)
    return gradient + config.saturation_penalty * tf.where(is_spared, tf.zeros_like(pull), pull)
