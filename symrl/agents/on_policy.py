"""What PolicyGradient, PPO and PenaltyPPO share: rollouts, advantages and the baseline."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from symrl import nests
from symrl.agents.agent import Agent
from symrl.agents.assembly import Assembly
from symrl.agents.batches import blank_batch, checked_batch
from symrl.critics import ValueMLP
from symrl.executors import Context
from symrl.experience import generalized_advantages
from symrl.experience.explorers import SamplingExplorer
from symrl.experience.rollout import Rollout
from symrl.experience.transitions import Transitions
from symrl.policies import CategoricalMLPPolicy, GaussianMLPPolicy, StochasticPolicy
from symrl.randomness import Streams
from symrl.spaces import is_continuous

# A worker's block is what its death loses, and what Ctrl-C waits for.
_MAX_BLOCK_STEPS = 64


class OnPolicyAgent(Agent):
    """Subclasses write `_improve`, which learns from one assessed rollout."""

    def _build(self, assembly: Assembly) -> None:
        config, space = self.config, self.spec.action_space
        default = GaussianMLPPolicy if is_continuous(space) else CategoricalMLPPolicy
        clip_norm = getattr(config, "max_grad_norm", None)
        self.policy = policy = assembly.part(
            "policy", StochasticPolicy, default, clip_norm=clip_norm
        )
        if getattr(config, "baseline", True):
            self.critic = assembly.part("critic", ValueMLP, ValueMLP)
        assembly.check_batch("A rollout", config.rollout_size, policy)
        self._explorer = SamplingExplorer(
            space, assembly.seed("explore"), policy._noise_kind, policy._noise_size
        )
        self._rollout = Rollout(policy._format)
        self._shuffler = Streams(assembly.seed("shuffle"))
        self._assess = self._compile(self._assessment)
        self._minibatches = self._compile(
            self._on_rows, repeat=True, shared=["data"], seed=assembly.seed("update")
        )

    def _improve(self, data: dict[str, Any]) -> dict[str, float]:
        """`data` has obs, action, pdist, advantage and return for each step."""
        raise NotImplementedError

    def _update(self, batch: dict[str, Any]) -> dict[str, Any]:
        """One compiled step on one minibatch of `data`. By default it fits the baseline."""
        return {"critic_loss": self.critic.update_params(batch["obs"], batch["return"])}

    def _run_epochs(self, data: dict[str, Any]) -> dict[str, float]:
        """All epochs of `_update` in one call; gives the mean metrics of the last epoch."""
        size = len(data["return"])
        batch_size = min(self.config.batch_size, size)
        count = size // batch_size
        order = self._shuffler.draw(0, "permutation", (self.config.epochs, size))
        metrics = self._minibatches(order[:, : count * batch_size].reshape(-1, batch_size), data)
        return {name: float(values[-count:].mean()) for name, values in metrics.items()}

    def _on_rows(self, ctx: Context, rows: tf.Tensor, data: dict[str, Any]) -> dict[str, Any]:
        return self._update(nests.apply(lambda leaf: tf.gather(leaf, rows), data))

    def _assessment(self, ctx: Context, obs: Any, next_obs: Any) -> tuple[tf.Tensor, ...]:
        pdist = self.policy.distribution(obs).pdist()
        return pdist, self.critic.get_values(obs), self.critic.get_values(next_obs)

    def _iterate(self, steps: dict[str, Any]) -> dict[str, float]:
        """One iteration on stacked steps."""
        config, normalizer = self.config, self.policy.normalizer
        # Statistics change after learning, so that the old policy is the one that acted. The
        # first rollout is the exception: raw observations could wreck the fresh networks.
        if is_first := normalizer is not None and normalizer.count == 0:
            normalizer.update(steps["obs"])
        data = {"obs": steps["obs"], "action": steps["action"]}
        value = next_value = np.zeros_like(steps["reward"])
        if self.critic is not None:
            data["pdist"], value, next_value = self._assess(steps["obs"], steps["next_obs"])
        ends = steps["terminated"], steps["is_last"]
        advantage = generalized_advantages(
            steps["reward"],
            value,
            next_value,
            *ends,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
            worker=steps["worker"],
        )
        returns = advantage + value
        unexplained = advantage.var() / returns.var() if returns.var() > 0 else 1.0
        if getattr(config, "standardize", True) and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        metrics = self._improve(data | {"advantage": advantage, "return": returns})
        if normalizer is not None and not is_first:
            normalizer.update(steps["obs"])
        self.updates += 1
        return metrics | (
            {} if self.critic is None else {"explained_variance": float(1 - unexplained)}
        )

    def _block_steps(self) -> int:
        """No block outlasts the rollout, so every step comes from the present policy."""
        missing = self.config.rollout_size - len(self._rollout)
        return min(max(math.ceil(missing / self.config.n_envs), 1), _MAX_BLOCK_STEPS)

    def _record(self, steps: Transitions) -> None:
        self._rollout.add(steps)
        self._trainer.steps += len(steps.worker)

    def _cut(self, env: int | None) -> None:
        self._rollout.end_episode(env)

    def _learn_due(self, limit: int | None) -> dict[str, float]:
        size = self.config.rollout_size
        return self._iterate(self._rollout.take(size)) if len(self._rollout) >= size else {}

    def _learn_from(self, batch: dict[str, Any]) -> dict[str, float]:
        required = ("obs", "action", "reward", "next_obs", "terminated")
        steps = checked_batch(self.policy, batch, required, ("truncated",))
        steps["is_last"] = steps["terminated"] | steps.pop("truncated", False)
        return self._iterate(steps | {"worker": None})

    def _blank_data(self) -> dict[str, Any]:
        size = self.config.rollout_size
        columns = {
            "pdist": np.ones((size, self.policy._pdist_size)),
            "advantage": np.zeros(size),
            "return": np.zeros(size),
        }
        return blank_batch(self.policy, (size,)) | columns

    def _prepare_learning(self) -> None:
        config, data = self.config, self._blank_data()
        if self.critic is not None:
            batch_size = min(config.batch_size, config.rollout_size)
            blocks = config.epochs * (config.rollout_size // batch_size)
            self._assess.prepare(data["obs"], data["obs"])
            self._minibatches.prepare(np.zeros((blocks, batch_size), np.int32), data)

    def _stateful(self) -> dict[str, Any]:
        return super()._stateful() | {"shuffler": self._shuffler, "step": self._minibatches}

    def _get_progress(self) -> dict[str, Any]:
        return {"rollout": self._rollout.get_state()}

    def _set_progress(self, state: Mapping[str, Any]) -> None:
        self._rollout.set_state(state["rollout"])
