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

        def loss() -> tf.Tensor:
            new = self.policy.distribution(batch["obs"])
            ratio = tf.exp(new.log_prob(action) - old.log_prob(action))
            clipped = tf.clip_by_value(ratio, 1 - config.clip_range, 1 + config.clip_range)
            surrogate = tf.minimum(ratio * advantage, clipped * advantage)
            bonus = config.entropy_weight * new.entropy() if config.entropy_weight else 0
            return -tf.reduce_mean(surrogate + bonus)

        now = self.policy.distribution(batch["obs"])  # outside minimize, so without dropout
        metrics = {"entropy": tf.reduce_mean(now.entropy()), "kl": tf.reduce_mean(old.kl(now))}
        return metrics | {"policy_loss": minimize(loss, self.policy)} | super()._update(batch)
