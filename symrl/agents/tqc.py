"""Truncated quantile critics (Kuznetsov et al., 2020)."""

import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.sac import SAC
from symrl.configs import TQCConfig
from symrl.critics import QuantileQ
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.parts import minimize
from symrl.utils.types import State


class TQC(SAC):
    """Truncated quantile critics (Kuznetsov et al., 2020), for a bounded Box of actions.

    It is SAC with two `QuantileQ` critics. Against overestimation it drops the highest of their
    pooled quantiles, where SAC takes the lower critic.
    """

    config_type = TQCConfig
    config: TQCConfig
    critic: QuantileQ
    twin_critic: QuantileQ
    target_critic: QuantileQ
    target_twin_critic: QuantileQ

    def _build_critic(self, builder: Builder, settings: State) -> QuantileQ:
        critic = builder.critic(QuantileQ, quantiles=self.config.quantiles, **settings)
        if self.config.dropped_quantiles >= critic.quantiles:
            raise InvalidInputError(f"dropped_quantiles must be below {critic.quantiles}.")
        return critic

    def update(self, ctx: Context, batch: Batch) -> Batch:
        config, obs, next_obs = self.config, batch["obs"], batch["next_obs"]
        critics = self.critic, self.twin_critic
        targets = self.target_critic, self.target_twin_critic
        temperature = tf.exp(self.log_temperature.value)

        next_action, next_log_prob = self.policy.draw_actions(next_obs)
        pooled = tf.sort(tf.concat([x.get_quantiles(next_obs, next_action) for x in targets], 1))
        kept = pooled[:, : pooled.shape[1] - 2 * config.dropped_quantiles]
        soft = kept - temperature * next_log_prob[:, None]
        y = batch["reward"][:, None] + batch["discount"][:, None] * soft

        def critic_loss() -> tuple[tf.Tensor, tf.Tensor]:
            found = [critic.get_quantiles(obs, batch["action"]) for critic in critics]
            losses = sum(self.critic.loss(quantiles, y) for quantiles in found) / 2
            error = tf.reduce_mean(y, axis=1) - tf.reduce_mean(found[0], axis=1)
            return tf.reduce_mean(batch.get("weight", 1.0) * losses), error

        def policy_loss() -> tuple[tf.Tensor, tf.Tensor]:
            action, log_prob = self.policy.draw_actions(obs)
            q = sum(critic.get_qvals(obs, action) for critic in critics) / 2
            return tf.reduce_mean(temperature * log_prob - q), -tf.reduce_mean(log_prob)

        loss, error = minimize(critic_loss, *critics)
        _, entropy = minimize(policy_loss, self.policy)
        wanted = -self.spec.action_dim if config.target_entropy is None else config.target_entropy
        minimize(lambda: self.log_temperature.value * (entropy - wanted), self.log_temperature)

        for critic, target in zip(critics, targets, strict=True):
            critic.sync_weights_to(target, tau=config.tau)
        return ({"td_error": error} if "weight" in batch else {}) | {
            "critic_loss": loss,
            "target_q": tf.reduce_mean(y),
            "entropy": entropy,
            "temperature": temperature,
        }
