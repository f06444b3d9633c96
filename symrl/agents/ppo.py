"""Proximal policy optimisation with a clipped surrogate (Schulman et al., 2017)."""

import numpy as np
import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.on_policy import OnPolicyAgent
from symrl.compiler.frontend import recording
from symrl.configs import PPOConfig
from symrl.critics import ValueMLP
from symrl.critics.value import SharedValue
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.graphs.distributions import Distribution
from symrl.parts import minimize
from symrl.utils import nests
from symrl.utils.spaces import is_continuous


class PPO(OnPolicyAgent):
    """Proximal policy optimisation with a clipped surrogate (Schulman et al., 2017).

    The critic reads, and helps to train, the policy's convolutions and its memory.
    """

    config_type = PPOConfig
    config: PPOConfig
    critic: ValueMLP

    def build(self, builder: Builder) -> None:
        config = self.config
        settings = {"memory": config.memory, "memory_size": config.memory_size}
        if is_continuous(self.spec.action_space):
            settings["state_dependent"] = bool(config.sde_steps)
        elif config.sde_steps:
            raise InvalidInputError("sde_steps needs continuous actions alone.")
        self.policy = self._build_policy(builder, **settings)
        if self.policy.graph.shared_size and not builder.has_given("critic"):
            self.critic = self._build_critic(
                builder, SharedValue, spec=self.spec, policy=self.policy
            )
        else:
            self.critic = self._build_critic(builder)
            builder.no_use_for("value_weight")
        if self.policy.state_field is None:
            builder.no_use_for("memory_size", "sequence_length")
        self._clip_range = builder.scheduled("clip_range")
        self._entropy_weight = builder.scheduled("entropy_weight")
        self._drift = builder.compile("drift", self._measure_drift)

    def update(self, ctx: Context, batch: Batch) -> Batch:
        critic, advantage, clip_range = self.critic, batch["advantage"], self._clip_range()

        def loss() -> tuple[tf.Tensor, Batch]:
            new = self.distribution(batch)
            ratio = tf.exp(self._log_ratio(new, batch))
            clipped = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range)
            surrogate = tf.minimum(ratio * advantage, clipped * advantage)
            bonus = self._entropy_weight() * new.entropy() if self.config.entropy_weight else 0
            total = policy_loss = -tf.reduce_mean(surrogate + bonus)
            if not isinstance(critic, SharedValue):
                return total, {"policy_loss": policy_loss}
            critic_loss = tf.reduce_mean(tf.square(critic.of(new) - batch["return"]))
            total += self.config.value_weight * critic_loss
            return total, {"policy_loss": policy_loss, "critic_loss": critic_loss}

        now = self.distribution(batch)  # outside minimize, so without dropout
        change = self._log_ratio(now, batch)
        metrics = {
            "entropy": tf.reduce_mean(now.entropy()),
            "kl": tf.reduce_mean(self.policy.from_pdist(batch["pdist"]).kl(now)),
            "approx_kl": _approx_kl(change),
            "clip_fraction": tf.reduce_mean(
                tf.cast(tf.abs(tf.exp(change) - 1) > clip_range, change.dtype)
            ),
        }
        if isinstance(critic, SharedValue):
            return metrics | minimize(loss, self.policy, critic)[1]
        metrics |= minimize(loss, self.policy)[1]
        return metrics | {"critic_loss": critic.update_params(batch["obs"], batch["return"])}

    def _log_ratio(self, new: Distribution, batch: Batch) -> tf.Tensor:
        old = self.policy.from_pdist(batch["pdist"])
        return new.log_prob(batch["action"]) - old.log_prob(batch["action"])

    def _measure_drift(self, ctx: Context, rows: tf.Tensor, data: Batch) -> tf.Tensor:
        batch = self._minibatch(rows, data)
        return _approx_kl(self._log_ratio(self.distribution(batch), batch))

    def _run_minibatches(self, order: np.ndarray, data: Batch) -> Batch:
        """All in one call; or, with `target_kl`, one by one while the policy stays near."""
        if (target := self.config.target_kl) is None:
            return super()._run_minibatches(order, data)
        recording.on_host("target_kl decides after each minibatch")
        done: list[Batch] = []
        for rows in order:
            if done and self._drift(rows, data) > 1.5 * target:
                break
            done.append(super()._run_minibatches(rows[None], data))
        return nests.concatenate(done)

    def prepare_learning(self) -> None:
        super().prepare_learning()
        if self.config.target_kl is not None:
            shape = self._minibatch_shape(self.config.rollout_size)
            self._drift.prepare(np.zeros(shape, np.int32), self._blank_data())


def _approx_kl(log_ratio: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.exp(log_ratio) - 1 - log_ratio)
