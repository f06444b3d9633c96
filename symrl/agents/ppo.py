"""Proximal policy optimisation with a clipped surrogate (Schulman et al., 2017)."""

from typing import Any

import tensorflow as tf

from symrl.agents.on_policy import OnPolicyAgent
from symrl.configs import PPOConfig
from symrl.parts import minimize


class PPO(OnPolicyAgent):
    """PPO. All epochs of an iteration run in one compiled call.

    Keywords are the fields of `symrl.configs.PPOConfig`, and the parts `policy` and `critic`.
    """

    config_type = PPOConfig

    def _improve(self, data: dict[str, Any]) -> dict[str, float]:
        return self._run_epochs(data)

    def _update(self, batch: dict[str, Any]) -> dict[str, Any]:
        config, action, advantage = self.config, batch["action"], batch["advantage"]
        old = self.policy._from_pdist(batch["pdist"])

        def loss() -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            new = self.policy.distribution(batch["obs"])
            ratio = tf.exp(new.log_prob(action) - old.log_prob(action))
            clipped = tf.clip_by_value(ratio, 1 - config.clip_range, 1 + config.clip_range)
            surrogate = tf.reduce_mean(tf.minimum(ratio * advantage, clipped * advantage))
            entropy = tf.reduce_mean(new.entropy())
            bonus = config.entropy_weight * entropy if config.entropy_weight else 0
            metrics = {
                "surrogate": surrogate,
                "entropy": entropy,
                "kl": tf.reduce_mean(old.kl(new)),
            }
            return -surrogate - bonus, metrics

        return minimize(loss, self.policy)[1] | super()._update(batch)
