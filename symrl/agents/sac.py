"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math

import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.off_policy import OffPolicyAgent
from symrl.configs import SACConfig
from symrl.critics import ContinuousMLPQ
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.parts import LearnedScalar, minimize
from symrl.policies import GaussianMLPPolicy
from symrl.utils.types import State


class SAC(OffPolicyAgent):
    """Soft actor-critic (Haarnoja et al., 2018), for a bounded Box of actions.

    Its `critic` and `twin_critic` have a `target_critic` and a `target_twin_critic`. The
    temperature is learned, as the `LearnedScalar` `log_temperature`.
    """

    config_type = SACConfig
    config: SACConfig
    policy: GaussianMLPPolicy
    critic: ContinuousMLPQ

    def build(self, builder: Builder) -> None:
        config = self.config
        builder.action_bounds()
        self.policy = builder.policy(
            GaussianMLPPolicy,
            squash=True,
            activation="relu",
            state_dependent=bool(config.sde_steps),
        )
        if not self.policy.squash:
            raise InvalidInputError(
                f"{type(self).__name__} needs a GaussianMLPPolicy with squash=True as its policy."
            )
        self.critic = self._build_critic(
            builder, {"layer_norm": config.layer_norm, "activation": config.critic_activation}
        )
        self.target_critic = builder.target(self.critic)
        self.twin_critic = builder.sibling(self.critic, "twin")
        self.target_twin_critic = builder.target(self.twin_critic)
        scalar = LearnedScalar(math.log(config.initial_temperature), dtype=builder.dtype)
        self.log_temperature = builder.add("log_temperature", scalar, rate="temperature_lr")

    def _build_critic(self, builder: Builder, settings: State) -> ContinuousMLPQ:
        return builder.critic(ContinuousMLPQ, **settings)

    def update(self, ctx: Context, batch: Batch) -> Batch:
        config, obs, next_obs = self.config, batch["obs"], batch["next_obs"]
        temperature = tf.exp(self.log_temperature.value)

        next_action, next_log_prob = self.policy.draw_actions(next_obs)
        next_q = tf.minimum(
            self.target_critic.get_qvals(next_obs, next_action),
            self.target_twin_critic.get_qvals(next_obs, next_action),
        )
        y = batch["reward"] + batch["discount"] * (next_q - temperature * next_log_prob)
        metrics = self.critic.fit(batch, y)
        metrics["twin_critic_loss"] = self.twin_critic.fit(batch, y)["critic_loss"]

        def policy_loss() -> tuple[tf.Tensor, tf.Tensor]:
            action, log_prob = self.policy.draw_actions(obs)
            q = tf.minimum(
                self.critic.get_qvals(obs, action), self.twin_critic.get_qvals(obs, action)
            )
            return tf.reduce_mean(temperature * log_prob - q), -tf.reduce_mean(log_prob)

        _, entropy = minimize(policy_loss, self.policy)
        wanted = -self.spec.action_dim if config.target_entropy is None else config.target_entropy
        minimize(lambda: self.log_temperature.value * (entropy - wanted), self.log_temperature)

        self.critic.sync_weights_to(self.target_critic, tau=config.tau)
        self.twin_critic.sync_weights_to(self.target_twin_critic, tau=config.tau)
        return metrics | {
            "target_q": tf.reduce_mean(y),
            "entropy": entropy,
            "temperature": temperature,
        }
