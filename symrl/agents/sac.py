"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from symrl.agents.assembly import Assembly
from symrl.agents.off_policy import OffPolicyAgent
from symrl.configs import SACConfig
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.experience.explorers import SamplingExplorer
from symrl.parts import LearnedScalar, minimize
from symrl.policies import GaussianMLPPolicy
from symrl.updaters import Adam, Updater


class SAC(OffPolicyAgent):
    """SAC, for a bounded Box of actions.

    Keywords are the fields of `symrl.configs.SACConfig`, and the parts `policy`, `critic` and
    `replay`. `twin_critic` is a sibling of `critic`.
    """

    config_type = SACConfig

    def _build_policy(self, assembly: Assembly) -> None:
        if not getattr(assembly.given.get("policy"), "squash", "policy" not in assembly.given):
            raise InvalidInputError("SAC needs a GaussianMLPPolicy with squash=True as its policy.")
        self.policy = assembly.part(
            "policy", GaussianMLPPolicy, GaussianMLPPolicy, squash=True, activation="relu"
        )
        space, size = self.spec.action_space, self.spec.action_dim
        self._explorer = SamplingExplorer(space, assembly.seed("explore"), "normal", size)

    def _build(self, assembly: Assembly) -> None:
        super()._build(assembly)
        config = self.config
        self.twin_critic = self.critic.sibling(seed=assembly.seed("twin"))
        self.target_twin_critic = self.twin_critic.clone()
        self.log_temperature = LearnedScalar(
            math.log(config.initial_temperature), dtype=assembly.dtype
        )
        self.log_temperature.define_exe(Updater(Adam(config.temperature_lr)), device=config.device)

    def _update(self, ctx: Context, batch: dict[str, Any]) -> dict[str, Any]:
        config, obs, next_obs = self.config, batch["obs"], batch["next_obs"]
        temperature = tf.exp(self.log_temperature.value)

        next_action, next_log_prob = self._act(next_obs)
        next_q = tf.minimum(
            self.target_critic.get_qvals(next_obs, next_action),
            self.target_twin_critic.get_qvals(next_obs, next_action),
        )
        y = batch["reward"] + batch["discount"] * (next_q - temperature * next_log_prob)
        metrics = self._fit(self.critic, batch, y)
        metrics["twin_critic_loss"] = self._fit(self.twin_critic, batch, y)["critic_loss"]

        def policy_loss() -> tuple[tf.Tensor, tf.Tensor]:
            action, log_prob = self._act(obs)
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

    def _act(self, obs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """A sample, and its log-density on [-1, 1], so that the action's units do not matter."""
        distribution = self.policy.distribution(obs)
        action, radius = distribution.sample(), self._bounds.radius
        return action, distribution.log_prob(action) + float(np.log(radius[radius > 0]).sum())
