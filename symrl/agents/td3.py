"""Twin delayed DDPG (Fujimoto et al., 2018)."""

import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.cloning import squared_error
from symrl.agents.ddpg import DDPG
from symrl.configs import TD3Config
from symrl.executors import Context
from symrl.parts import minimize


class TD3(DDPG):
    """Twin delayed DDPG (Fujimoto et al., 2018), for a bounded Box of actions.

    It adds a `twin_critic` with its `target_twin_critic`, noise on the target actions, and delayed
    policy updates. With `bc_weight` it is TD3+BC (Fujimoto and Gu, 2021).
    """

    config_type = TD3Config
    config: TD3Config

    def build(self, builder: Builder) -> None:
        super().build(builder)
        self.twin_critic = builder.sibling(self.critic, "twin")
        self.target_twin_critic = builder.target(self.twin_critic)
        if self.config.bc_weight:
            builder.no_use_for("saturation_penalty", "saturation_limit")

    def update(self, ctx: Context, batch: Batch) -> Batch:
        config, bounds = self.config, self.action_bounds
        obs, next_obs = batch["obs"], batch["next_obs"]

        noise = config.target_noise * ctx.normal(batch["action"].shape)
        noise = tf.clip_by_value(noise, -config.target_noise_clip, config.target_noise_clip)
        next_action = self.target_policy.get_actions(next_obs) + bounds.radius * noise
        next_action = tf.clip_by_value(next_action, bounds.low, bounds.high)
        next_q = tf.minimum(
            self.target_critic.get_qvals(next_obs, next_action),
            self.target_twin_critic.get_qvals(next_obs, next_action),
        )
        y = batch["reward"] + batch["discount"] * next_q
        metrics = self.critic.fit(batch, y)
        metrics["twin_critic_loss"] = self.twin_critic.fit(batch, y)["critic_loss"]

        def update_policy_and_targets() -> None:
            if config.bc_weight:
                self._update_policy_towards(obs, batch["action"])
            else:
                self.update_policy(obs)
            self.policy.sync_weights_to(self.target_policy, tau=config.tau)
            self.critic.sync_weights_to(self.target_critic, tau=config.tau)
            self.twin_critic.sync_weights_to(self.target_twin_critic, tau=config.tau)

        ctx.every(config.policy_delay, update_policy_and_targets)
        return metrics | {"target_q": tf.reduce_mean(y)}

    def _update_policy_towards(self, obs: tf.Tensor, recorded: tf.Tensor) -> None:
        """TD3+BC (Fujimoto and Gu, 2021): up the critic, but not far from the recorded actions."""

        def loss() -> tf.Tensor:
            action = self.policy.get_actions(obs)
            q = self.critic.get_qvals(obs, action)
            size = tf.stop_gradient(tf.maximum(tf.reduce_mean(tf.abs(q)), 1e-12))
            pull = self.config.bc_weight * squared_error(self.policy, action, recorded)
            return pull - tf.reduce_mean(q) / size

        minimize(loss, self.policy)
