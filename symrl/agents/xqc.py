"""XQC: SAC with a well-conditioned critic (Palenicek et al., 2025)."""

import math

import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.off_policy import OffPolicyAgent
from symrl.configs import XQCConfig
from symrl.critics import CategoricalQ
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.parts import LearnedScalar, minimize
from symrl.policies import GaussianMLPPolicy
from symrl.updaters import UnitLength


class XQC(OffPolicyAgent):
    """XQC (Palenicek et al., 2025), for a bounded Box of actions.

    It is SAC with batch norm, unit-length weights and categorical critics. It holds the lists
    `critics` and `target_critics`, and the `LearnedScalar` `log_temperature`.
    """

    config_type = XQCConfig
    config: XQCConfig
    policy: GaussianMLPPolicy
    critic: CategoricalQ

    def build(self, builder: Builder) -> None:
        config, unit = self.config, {"*_weight": UnitLength()}
        builder.action_bounds()
        self.policy = builder.policy(
            GaussianMLPPolicy,
            squash=True,
            activation="relu",
            batch_norm=True,
            state_dependent=bool(config.sde_steps),
            constraints=unit,
        )
        if not self.policy.squash:
            raise InvalidInputError("XQC needs a GaussianMLPPolicy with squash=True as its policy.")
        self.critic = builder.critic(
            CategoricalQ,
            atoms=config.atoms,
            activation=config.critic_activation,
            layer_norm=config.layer_norm,
            batch_norm=not config.layer_norm,
            constraints=unit,
        )
        self.critics = [self.critic, builder.sibling(self.critic, "twin")]
        self.target_critics = [builder.target(critic) for critic in self.critics]
        scalar = LearnedScalar(math.log(config.initial_temperature), dtype=builder.dtype)
        self.log_temperature = builder.add("log_temperature", scalar, rate="temperature_lr")

    def update(self, ctx: Context, batch: Batch) -> Batch:
        config, critic, rows = self.config, self.critic, batch["reward"].shape[0]
        temperature = tf.exp(self.log_temperature.value)
        next_action, next_log_prob = self.policy.draw_actions(batch["next_obs"])

        # Batch norm sees present and next pairs as one batch, so that it treats both alike.
        obs, action = tf.nest.map_structure(
            lambda *halves: tf.concat(halves, axis=0),
            (batch["obs"], batch["action"]),
            (batch["next_obs"], next_action),
        )

        # The lower target's whole distribution, moved by the soft Bellman equation.
        one, other = (
            tf.nn.softmax(target.get_logits(obs, action, rows=slice(rows, None), training=True))
            for target in self.target_critics
        )
        next_probs = tf.where((critic.mean(one) <= critic.mean(other))[:, None], one, other)
        soft_values = critic.support - temperature * next_log_prob[:, None]
        values = batch["reward"][:, None] + batch["discount"][:, None] * soft_values
        probs = critic.project(values, next_probs)

        def critic_loss() -> tuple[tf.Tensor, tf.Tensor]:
            logits = [each.get_logits(obs, action, rows=slice(rows)) for each in self.critics]
            terms = tf.reduce_sum(probs * sum(map(tf.nn.log_softmax, logits)), axis=1)
            error = critic.mean(probs - tf.nn.softmax(logits[0]))
            return -tf.reduce_mean(batch.get("weight", 1.0) * terms), error

        loss, error = minimize(critic_loss, *self.critics)
        ctx.every(config.policy_delay, lambda: self.update_policy(batch["obs"]))
        for each, target in zip(self.critics, self.target_critics, strict=True):
            each.sync_weights_to(target, tau=config.tau)
        return ({"td_error": error} if "weight" in batch else {}) | {
            "critic_loss": loss,
            "target_q": tf.reduce_mean(critic.mean(probs)),
            "entropy": -tf.reduce_mean(next_log_prob),
            "temperature": temperature,
        }

    def update_policy(self, obs: tf.Tensor) -> None:
        """Steps the policy up the lower critic, and the temperature, on `obs`, `(B, ...)`."""
        temperature, wanted = tf.exp(self.log_temperature.value), self.config.target_entropy
        wanted = -self.spec.action_dim / 2 if wanted is None else wanted

        def policy_loss() -> tuple[tf.Tensor, tf.Tensor]:
            action, log_prob = self.policy.draw_actions(obs)
            q = tf.minimum(*(critic.get_qvals(obs, action) for critic in self.critics))
            return tf.reduce_mean(temperature * log_prob - q), -tf.reduce_mean(log_prob)

        _, entropy = minimize(policy_loss, self.policy)
        minimize(
            lambda: tf.exp(self.log_temperature.value) * (entropy - wanted), self.log_temperature
        )
