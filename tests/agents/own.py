"""Agents as a user would write them, from public names alone."""

import dataclasses

import numpy as np
import tensorflow as tf

import symrl
from examples.redq import REDQ as REDQ
from tests.envs import Doubling


@dataclasses.dataclass(frozen=True, kw_only=True)
class A2CConfig(symrl.configs.OnPolicyConfig):
    bonus: symrl.Scheduled = symrl.option(0.01, "The weight of the entropy", at_least=0)


class A2C(symrl.OnPolicyAgent):
    config_type = A2CConfig

    def build(self, builder):
        super().build(builder)
        self.bonus = builder.scheduled("bonus")

    def update(self, ctx, batch):
        def loss():
            now = self.policy.distribution(batch["obs"])
            gain = now.log_prob(batch["action"]) * batch["advantage"]
            return -tf.reduce_mean(gain + self.bonus() * now.entropy())

        metrics = {"loss": symrl.minimize(loss, self.policy), "bonus": tf.identity(self.bonus())}
        return metrics | super().update(ctx, batch)


class ThreeCritics(symrl.SAC):
    """As one had to be written for the first release."""

    def __init__(self, env, **options):
        super().__init__(env, **options)
        self.third_critic = self.critic.sibling(seed=3)


class Auditing:
    """Keeps in `worst` how far its extras ever were from what a `Telling` environment implies."""

    def build(self, builder):
        super().build(builder)
        self.worst = builder.keep("worst", symrl.LearnedScalar())
        builder.explore(Doubling(self.spec.action_space))
        builder.extra("double", (1,), np.int32)
        builder.extra("next_count")

    def update(self, ctx, batch):
        after = batch["next_obs"] if "next_obs" in batch else batch["obs"] + 1
        errors = abs(tf.cast(batch["double"], tf.float32) - 2 * batch["obs"])[:, 0]
        errors += abs(batch["next_count"] - after[:, 0])
        self.worst.params["value"] = tf.maximum(self.worst.value, tf.reduce_max(errors))
        return {"td_error": errors, "count": tf.reduce_mean(batch["next_count"])}


class OffPolicyAuditor(Auditing, symrl.OffPolicyAgent):
    pass


class OnPolicyAuditor(Auditing, symrl.OnPolicyAgent):
    def update(self, ctx, batch):
        return super().update(ctx, batch) | symrl.OnPolicyAgent.update(self, ctx, batch)
