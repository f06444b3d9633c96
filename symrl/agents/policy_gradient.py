"""REINFORCE (Williams, 1992)."""

import math

import numpy as np
import tensorflow as tf

from symrl.agents.batches import Batch, checked_batch, mask_of, take
from symrl.agents.builder import Builder
from symrl.agents.on_policy import OnPolicyAgent
from symrl.basics.types import Metrics, Observation
from symrl.compiler import recording
from symrl.compiler.arrays import as_number
from symrl.compiler.recording import traceable
from symrl.configs import PolicyGradientConfig
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.executors.methods import any_rows
from symrl.experience.rollout import EpisodeRollout, Rollout
from symrl.experience.slots import Slots
from symrl.policies import StochasticPolicy


class PolicyGradient(OnPolicyAgent):
    """One step on mean(-log π · advantage) for each rollout, with the reward-to-go.

    `learn(obs=, action=, reward=)` takes that step with `reward` as the advantage.
    """

    config_type = PolicyGradientConfig
    config: PolicyGradientConfig

    def build(self, builder: Builder) -> None:
        super().build(builder)
        self._step = builder.compile("reinforce", self._reinforce)
        self._step.streams = self.policy.streams  # so that both paths draw the same dropout
        self._obstacle = self._find_obstacle()
        if self._obstacle and self.config.backend == "native":
            raise InvalidInputError(f'backend="native" is not possible: {self._obstacle}.')

    def _make_rollout(self, like: Slots) -> Rollout:
        if self.critic is None:  # so nothing can stand in for the rest of an episode
            return EpisodeRollout(like, self.config.rollout_size, self.config.gamma)
        return super()._make_rollout(like)

    def _find_obstacle(self) -> str | None:
        """Why the policy has to get each rollout as it is, in arrays."""
        policy, params = self.policy, self.policy.params
        if type(policy).update_params is not StochasticPolicy.update_params:
            return f"{type(policy).__name__} has an update_params of its own"
        if self.critic is None and any(params[k].dtype.kind == "f" for k in params.own_state()):
            return "rollouts differ in length, and padding would change the policy's statistics"
        return None

    def _reinforce(
        self, ctx: Context, obs: tf.Tensor, action: tf.Tensor, advantage: tf.Tensor, mask: Batch
    ) -> tf.Tensor:
        return self.policy.update_params(obs, action, advantage, **mask)

    def _padded(self, data: Batch) -> tuple[object, ...]:
        """The same loss on 1, 2, 4, ... rollouts, so that few shapes are compiled."""
        length, size = len(data["advantage"]), self.config.rollout_size
        rows = np.arange(size * 2 ** (math.ceil(length / size) - 1).bit_length())
        obs, action, advantage, mask = take(_arguments(data), rows % length)
        return obs, action, advantage * (rows < length) * (len(rows) / length), mask

    @property
    def backend(self) -> str:
        return "tensorflow" if self._obstacle else super().backend

    @property
    def backend_reason(self) -> str | None:
        return self._obstacle or super().backend_reason

    @traceable
    def improve(self, data: Batch) -> Metrics:
        if self._obstacle:
            recording.on_host(self._obstacle)
            with any_rows():
                loss = self.policy.update_params(*_arguments(data)[:3], **mask_of(data))
        else:
            loss = self._step(*self._padded(data))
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
        return self.iterate(self.rollout.take_complete())

    def learn_batch(self, batch: Batch) -> Metrics:
        masks = [self.policy.mask_field] if self.policy.mask_field else []
        batch = checked_batch(self.policy, batch, ("obs", "action", "reward"), (), masks)
        if self.policy.normalizer is not None:
            self.policy.normalizer.update(batch["obs"])
        loss = self.policy.update_params(
            batch["obs"], batch["action"], batch["reward"], **mask_of(batch)
        )
        self.updates += 1
        return {"loss": float(loss)}

    def prepare_learning(self) -> None:
        super().prepare_learning()
        data, state = self.blank_data(), self.policy.get_state()
        if not self._obstacle:
            self._step.prepare(*self._padded(data))
            if self.critic is None:  # a rollout that waits for its episode's end
                self._step.prepare(*self._padded(take(data, [0] * (self.config.rollout_size + 1))))
            return
        with any_rows():
            self.policy.update_params(*_arguments(data)[:3], **mask_of(data))
        self.policy.set_state(state)


def _arguments(data: Batch) -> tuple[Observation, np.ndarray, np.ndarray, Batch]:
    return data["obs"], data["action"], data["advantage"], mask_of(data)
