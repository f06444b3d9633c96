"""What DDPG, TD3 and SAC share: the replay, warm-up, and blocks of updates."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from symrl import checks
from symrl.agents.agent import Agent
from symrl.agents.assembly import Assembly
from symrl.agents.batches import blank_batch, checked_batch, last_values, take
from symrl.critics import ContinuousMLPQ
from symrl.errors import InvalidInputError
from symrl.executors import Context
from symrl.experience import ReplayBuffer
from symrl.spaces import continuous_bounds

# Longer blocks are split, so that image observations do not take gigabytes.
_MAX_BLOCK_BYTES = 64 * 2**20
_MAX_BLOCK = 256
_KEYS = ("obs", "action", "reward", "next_obs", "discount", "weight")


class OffPolicyAgent(Agent):
    """Subclasses write `_build_policy` and `_update`, one compiled step on one minibatch."""

    _part_names: ClassVar[tuple[str, ...]] = ("policy", "critic", "replay")

    def _build(self, assembly: Assembly) -> None:
        config = self.config
        self._bounds = continuous_bounds(
            type(self).__name__, self.spec.action_space, assembly.dtype
        )
        self.replay = assembly.given.get("replay")
        if self.replay is None:
            self.replay = ReplayBuffer(
                config.replay_capacity, assembly.seed("replay"), recency=config.replay_recency
            )
        if not all(hasattr(self.replay, name) for name in ("add", "sample", "__len__")):
            raise InvalidInputError(f"replay needs add, sample and len; got {self.replay!r:.80}.")
        self._build_policy(assembly)
        if hasattr(self.replay, "reserve"):
            self.replay.reserve(blank_batch(self.policy, ()))
        self.critic = assembly.part(
            "critic",
            ContinuousMLPQ,
            ContinuousMLPQ,
            layer_norm=config.layer_norm,
            activation=config.critic_activation,
        )
        self.target_critic = self.critic.clone()
        assembly.check_batch("batch_size", config.batch_size, self.policy, self.critic)

        self._is_prioritized = hasattr(self.replay, "update_priorities")
        self._step = self._compile(self._update, repeat=True, seed=assembly.seed("update"))
        self._is_prepared = False
        self._steps_in_block, self._updates_due = 0, 0.0
        blocks_at_once = math.ceil(config.n_envs / config.update_every)
        wanted = math.ceil(blocks_at_once * config.update_every * config.updates_per_step)
        fitting = _MAX_BLOCK_BYTES // (2 * config.batch_size * self.policy._format.nbytes)
        self._block = max(1, min(wanted, fitting, _MAX_BLOCK))

    def _build_policy(self, assembly: Assembly) -> None:
        raise NotImplementedError

    def _update(self, ctx: Context, batch: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _fit(self, critic: ContinuousMLPQ, batch: dict[str, Any], target: Any) -> dict[str, Any]:
        """One step of a critic towards `target`, with its metrics."""
        obs, action = batch["obs"], batch["action"]
        errors = {"td_error": target - critic.get_qvals(obs, action)} if "weight" in batch else {}
        return errors | {
            "critic_loss": critic.update_params(obs, action, target, weight=batch.get("weight"))
        }

    def _acts_randomly(self, steps: int) -> bool:
        return steps < self.config.warmup_steps and self.config.warmup == "random"

    def _block_steps(self) -> int:
        return max(super()._block_steps(), self.config.update_every // self.config.n_envs)

    def _stored_action(self, action: np.ndarray, env: int) -> Any:
        if (abs(action - self._bounds.clip(action)) > 1e-3 * self._bounds.radius + 1e-6).any():
            raise InvalidInputError(f"action must lie in {self.spec.action_space}, got {action}.")
        return action

    def _store(self, step: dict[str, Any], env: int) -> None:
        config = self.config
        self.replay.add(step, env)
        if self.policy.normalizer is not None:
            self.policy.normalizer._take(step["obs"])
        if self._trainer.steps >= config.warmup_steps:
            self._steps_in_block += 1
            if self._steps_in_block >= config.update_every:
                self._steps_in_block = 0
                self._updates_due += config.update_every * config.updates_per_step

    def _cut(self, env: int | None) -> None:
        if hasattr(self.replay, "end_episode"):
            self.replay.end_episode(env)

    def _prepare_learning(self) -> None:
        rows = (self._block, self.config.batch_size)
        blank, zeros = blank_batch(self.policy, rows), np.zeros(rows, np.float32)
        weight = {"weight": zeros} if self._is_prioritized else {}
        self._step.prepare(
            _ordered(
                blank | {"reward": zeros, "next_obs": blank["obs"], "discount": zeros} | weight
            )
        )
        self._is_prepared = True

    def _learn_due(self, limit: int | None) -> dict[str, float]:
        due = int(self._updates_due + 1e-9)  # ten times 0.1 is one update
        if due == 0:
            return {}
        if len(self.replay) == 0:
            self._updates_due -= due
            return {}
        if not self._is_prepared:  # one program for all block lengths, so a resumed run has it too
            self._prepare_learning()
        config, remaining = self.config, min(due, limit or due)
        while remaining:
            blocks = min(remaining, self._block)
            remaining -= blocks
            self._updates_due -= blocks
            batch = self.replay.sample(
                config.batch_size, blocks=blocks, gamma=config.gamma, n_step=config.n_step
            )
            metrics = self._step(batch if tuple(batch) == _KEYS[:-1] else _ordered(batch))
            self.updates += blocks
            errors = metrics.pop("td_error", None)
            if self._is_prioritized:
                self.replay.update_priorities(batch["index"], errors)
        return last_values(metrics)

    def _learn_from(self, batch: dict[str, Any]) -> dict[str, float]:
        optional = ("terminated", "truncated", "is_last", "discount", "weight", "index")
        batch = checked_batch(self.policy, batch, ("obs", "action", "reward", "next_obs"), optional)
        if "discount" not in batch:
            if "terminated" not in batch:
                raise InvalidInputError("learn needs terminated, or discount.")
            batch["discount"] = self.config.gamma * ~batch["terminated"]
        if len(batch["reward"]) == self.config.batch_size and not self._is_prepared:
            self._prepare_learning()
        if self.policy.normalizer is not None:
            self.policy.normalizer.update(batch["obs"])
        metrics = self._step(take(_ordered(batch), None))
        self.updates += 1
        metrics.pop("td_error", None)
        return last_values(metrics)

    def _stateful(self) -> dict[str, Any]:
        return super()._stateful() | {"step": self._step}

    def _get_progress(self) -> dict[str, Any]:
        return {"steps_in_block": self._steps_in_block, "updates_due": self._updates_due}

    def _set_progress(self, state: Mapping[str, Any]) -> None:
        self._steps_in_block = checks.integer("steps_in_block", state["steps_in_block"], at_least=0)
        self._updates_due = checks.number("updates_due", state["updates_due"])


def _ordered(batch: Mapping[str, Any]) -> dict[str, Any]:
    """What an update reads, always in one order so that it is compiled once."""
    return {key: batch[key] for key in _KEYS if key in batch}
