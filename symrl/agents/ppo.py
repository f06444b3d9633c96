"""Proximal policy optimisation with a clipped surrogate (Schulman et al., 2017)."""

import tensorflow as tf

from symrl.agents.batches import Batch, mask_of
from symrl.agents.builder import Builder
from symrl.agents.on_policy import OnPolicyAgent
from symrl.configs import PPOConfig
from symrl.critics import ValueMLP
from symrl.executors import Context
from symrl.parts import minimize


class PPO(OnPolicyAgent):
    """PPO. All epochs of an iteration run in one compiled call."""

    config_type = PPOConfig
    config: PPOConfig
    critic: ValueMLP

    def build(self, builder: Builder) -> None:
        super().build(builder)
        self._clip_range = builder.scheduled("clip_range")
        self._entropy_weight = builder.scheduled("entropy_weight")

    def update(self, ctx: Context, batch: Batch) -> Batch:
        action, advantage, clip_range = batch["action"], batch["advantage"], self._clip_range()
        obs, mask, old = batch["obs"], mask_of(batch), self.policy.from_pdist(batch["pdist"])

        def loss() -> tf.Tensor:
            new = self.policy.distribution(obs, **mask)
            ratio = tf.exp(new.log_prob(action) - old.log_prob(action))
            clipped = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range)
            surrogate = tf.minimum(ratio * advantage, clipped * advantage)
            bonus = self._entropy_weight() * new.entropy() if self.config.entropy_weight else 0
            return -tf.reduce_mean(surrogate + bonus)

        now = self.policy.distribution(obs, **mask)  # outside minimize, so without dropout
        metrics = {"entropy": tf.reduce_mean(now.entropy()), "kl": tf.reduce_mean(old.kl(now))}
        metrics["policy_loss"] = minimize(loss, self.policy)
        return metrics | {"critic_loss": self.critic.update_params(obs, batch["return"])}
