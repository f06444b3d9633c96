"""Learning from fresh rollouts: advantages, and epochs of minibatches."""

import math
import warnings
from typing import ClassVar

import numpy as np
import tensorflow as tf

from symrl.agents.agent import Agent
from symrl.agents.batches import Batch, blank_batch, checked_batch, mask_of, named_metrics
from symrl.agents.builder import Builder
from symrl.basics import nests
from symrl.basics.randomness import Streams
from symrl.basics.spaces import is_continuous
from symrl.basics.types import Metrics
from symrl.configs import OnPolicyConfig
from symrl.critics import ValueMLP
from symrl.executors import Context
from symrl.experience import generalized_advantages
from symrl.experience.rollout import Rollout
from symrl.experience.transitions import Transitions
from symrl.policies import CategoricalMLPPolicy, GaussianMLPPolicy, StochasticPolicy

# A worker's block is what its death loses, and what Ctrl-C waits for.
_MAX_BLOCK_STEPS = 64


class OnPolicyAgent(Agent):
    """Owns the rollout and its advantages. Subclasses write `update`, or else `improve`."""

    config_type: ClassVar[type[OnPolicyConfig]] = OnPolicyConfig
    config: OnPolicyConfig
    policy: StochasticPolicy
    critic: ValueMLP | None

    def build(self, builder: Builder) -> None:
        """A policy that fits the actions, and a `critic`. Without one, all values count as 0."""
        kind = GaussianMLPPolicy if is_continuous(self.spec.action_space) else CategoricalMLPPolicy
        self.policy = builder.policy(kind, accepts=StochasticPolicy)
        if getattr(self.config, "baseline", True):
            self.critic = builder.critic(ValueMLP)

    def update(self, ctx: Context, batch: Batch) -> Batch | None:
        """One compiled step on a minibatch of what `improve` got. This one fits the critic."""
        assert self.critic is not None
        return {"critic_loss": self.critic.update_params(batch["obs"], batch["return"])}

    def improve(self, data: Batch) -> Metrics:
        """Runs all epochs of `update` in one call, and gives the mean metrics of the last.

        `data` has `obs`, `action`, `pdist`, `advantage`, `return` and the extras of a rollout.
        """
        size = len(data["return"])
        batch_size = min(self.config.batch_size, size)
        count = size // batch_size
        order = self._shuffler.draw(0, "permutation", (self.config.epochs, size))
        metrics = self._minibatches(order[:, : count * batch_size].reshape(-1, batch_size), data)
        return {
            name: float(values[-count:].mean()) for name, values in named_metrics(metrics).items()
        }

    def iterate(self, steps: Batch) -> Metrics:
        """Finds the advantages of what `rollout.take` gave, and calls `improve`."""
        config, normalizer = self.config, self._normalizer
        # Statistics change after learning, so that the old policy is the one that acted. The
        # first rollout is the exception: raw observations could wreck the fresh networks.
        is_first = normalizer is not None and normalizer.count == 0
        if normalizer is not None and is_first:
            normalizer.update(steps["obs"])
        data = {key: steps[key] for key in ("obs", "action", *self._extra_names)}
        value = next_value = np.zeros_like(steps["reward"])
        if self.critic is not None:
            data["pdist"], value, next_value = self._assess(
                steps["obs"], steps["next_obs"], mask_of(steps)
            )
        else:  # by a graph for any length, which such rollouts may have
            data["pdist"] = self.policy.get_pdist(steps["obs"], **mask_of(steps))
        ends = steps["terminated"], steps["is_last"]
        advantage = generalized_advantages(
            steps["reward"] / self.reward_scale,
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
        metrics = self.improve(data | {"advantage": advantage, "return": returns})
        if normalizer is not None and not is_first:
            normalizer.update(steps["obs"])
        self.updates += 1
        return metrics | (
            {} if self.critic is None else {"explained_variance": float(1 - unexplained)}
        )

    def blank_data(self) -> Batch:
        """Arrays like those that `improve` gets, to compile against."""
        size = self.config.rollout_size
        blank = blank_batch(self.policy, (size,), self._inventory.extras)
        pdist = np.ones((size, self.policy.pdist_size))
        return blank | {"pdist": pdist, "advantage": np.zeros(size), "return": np.zeros(size)}

    def take_steps(self, steps: Transitions) -> None:
        self.rollout.add(steps)

    def cut_episodes(self, env: int | None) -> None:
        self.rollout.end_episode(env)

    def is_due(self) -> bool:
        return len(self.rollout) >= self.config.rollout_size

    def learn_due(self, limit: int | None) -> Metrics:
        return self.iterate(self.rollout.take(self.config.rollout_size))

    def learn_batch(self, batch: Batch) -> Metrics:
        required = ("obs", "action", "reward", "next_obs", "terminated")
        steps = checked_batch(self.policy, batch, required, ("truncated",), self._inventory.extras)
        steps["is_last"] = steps["terminated"] | steps.pop("truncated", False)
        if self._rewards is not None:
            rewards, lasts = steps["reward"].tolist(), steps["is_last"].tolist()
            ends = steps["terminated"].tolist()
            self._rewards.observe([-1] * len(rewards), rewards, ends, [*lasts[:-1], True])
        return self.iterate(steps | {"worker": None})

    def prepare_learning(self) -> None:
        config, data = self.config, self.blank_data()
        if self.critic is not None:
            self._assess.prepare(data["obs"], data["obs"], mask_of(data))
        if self.critic is not None or type(self).update is not OnPolicyAgent.update:
            batch_size = min(config.batch_size, config.rollout_size)
            blocks = config.epochs * (config.rollout_size // batch_size)
            self._minibatches.prepare(np.zeros((blocks, batch_size), np.int32), data)

    def worker_steps(self) -> int:
        """No block outlasts the rollout, so every step comes from the present policy."""
        missing = self.config.rollout_size - len(self.rollout)
        return min(max(math.ceil(missing / self.config.n_envs), 1), _MAX_BLOCK_STEPS)

    def _complete(self, builder: Builder) -> None:
        builder.check_rows("A rollout", self.config.rollout_size)
        self.rollout = Rollout(self.policy.observation_format)
        builder.remember("rollout")
        self._extra_names = [column.name for column in self._inventory.extras]
        self._shuffler = builder.keep("shuffler", Streams(builder.seed("shuffle")))
        self._assess = builder.compile("assessment", self._assessment)
        self._minibatches = builder.compile(
            "step", self._on_rows, repeat=True, shared=["data"], seed=builder.seed("update")
        )

    def _start_from_policy(self) -> None:
        super()._start_from_policy()
        self.rollout.set_state(None)  # those steps are another policy's

    def _audit(self) -> None:
        super()._audit()
        if self.critic is not None and not self._inventory.trains(self.critic):
            message = "The critic never learns, so advantages are wrong: call super().update too."
            warnings.warn(message, stacklevel=3)

    def _on_rows(self, ctx: Context, rows: tf.Tensor, data: Batch) -> Batch | None:
        return self.update(ctx, nests.apply(lambda leaf: tf.gather(leaf, rows), data))

    def _assessment(
        self, ctx: Context, obs: tf.Tensor, next_obs: tf.Tensor, mask: Batch
    ) -> tuple[tf.Tensor, ...]:
        assert self.critic is not None
        pdist = self.policy.distribution(obs, **mask).pdist()
        return pdist, self.critic.get_values(obs), self.critic.get_values(next_obs)
