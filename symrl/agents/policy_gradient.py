"""REINFORCE (Williams, 1992)."""

import math

import numpy as np
import tensorflow as tf

from symrl.agents.base.batches import Batch, checked_batch, take
from symrl.agents.base.builder import Builder
from symrl.agents.base.on_policy import OnPolicyAgent
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_number
from symrl.compiler.frontend.recording import traceable
from symrl.configs import PolicyGradientConfig
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.experience.masks import MASK
from symrl.experience.rollout import EpisodeRollout, Rollout
from symrl.experience.slots import Slots
from symrl.utils.types import Metrics


class PolicyGradient(OnPolicyAgent):
    """REINFORCE (Williams, 1992), with the reward-to-go and an optional baseline.

    It takes one step on mean(-log π · advantage) for each rollout. `learn(obs=, action=, reward=)`
    takes that step with `reward` as the advantage.
    """

    config_type = PolicyGradientConfig
    config: PolicyGradientConfig

    def build(self, builder: Builder) -> None:
        super().build(builder)
        self._step = builder.compile("reinforce", self._reinforce)
        params = self.policy.params
        has_statistics = any(params[name].dtype.kind == "f" for name in params.own_state())
        if self.critic is None and has_statistics and not builder.is_loading:
            raise InvalidInputError(
                "Without a baseline, rollouts differ in length and are padded, which would change "
                "the policy's batch statistics. Keep the baseline, or take batch norm out."
            )

    def _make_rollout(self, like: Slots) -> Rollout:
        if self.critic is None:  # so nothing can stand in for the rest of an episode
            return EpisodeRollout(like, self.config.rollout_size, self.config.gamma)
        return super()._make_rollout(like)

    def _reinforce(self, ctx: Context, data: Batch) -> tf.Tensor:
        obs, action, advantage = data["obs"], data["action"], data["advantage"]
        return self.policy.update_params(obs, action, advantage, mask=data.get(MASK))

    def _padded(self, data: Batch) -> Batch:
        """The same loss on 1, 2, 4, ... rollouts, so that few shapes are compiled."""
        length, size = len(data["advantage"]), self.config.rollout_size
        rows = np.arange(size * 2 ** (math.ceil(length / size) - 1).bit_length())
        padded = take(
            {k: data[k] for k in ("obs", "action", "advantage", MASK) if k in data}, rows % length
        )
        return padded | {"advantage": padded["advantage"] * (rows < length) * (len(rows) / length)}

    @traceable
    def improve(self, data: Batch) -> Metrics:
        loss = self._step(self._padded(data))
        return {"loss": as_number(loss)} | ({} if self.critic is None else super().improve(data))

    @traceable
    def is_due(self) -> bool:
        if not isinstance(rollout := self.rollout, EpisodeRollout):
            return super().is_due()
        recording.on_host("its rollout waits for episodes to end")
        # Steps that wait for their rewards grow stale with each update, so few may be left over.
        return rollout.complete >= max(self.config.rollout_size, len(rollout) / 2)

    @traceable
    def learn_due(self, limit: int | None) -> Metrics:
        if not isinstance(self.rollout, EpisodeRollout):
            return super().learn_due(limit)
        return self._iterate(self.rollout.take_complete())

    def learn_batch(self, batch: Batch) -> Metrics:
        masks = [self.policy.mask_field] if self.policy.mask_field else []
        batch = checked_batch(self.policy, batch, ("obs", "action", "reward"), (), masks)
        if self.policy.normalizer is not None:
            self.policy.normalizer.update(batch["obs"])
        loss = self.policy.update_params(
            batch["obs"], batch["action"], batch["reward"], mask=batch.get(MASK)
        )
        self.updates += 1
        return {"loss": float(loss)}

    def prepare_learning(self) -> None:
        super().prepare_learning()
        data = self._blank_data()
        self._step.prepare(self._padded(data))
        if self.critic is None:  # a rollout that waits for its episode's end
            self._step.prepare(self._padded(take(data, [0] * (self.config.rollout_size + 1))))
