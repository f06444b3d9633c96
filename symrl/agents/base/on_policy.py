"""Learning from fresh rollouts: advantages, and epochs of minibatches."""

import math
from typing import ClassVar

import numpy as np
import tensorflow as tf

from symrl.agents.base.agent import Agent
from symrl.agents.base.batches import (
    Batch,
    blank_batch,
    checked_batch,
    named_metrics,
    take,
)
from symrl.agents.base.builder import Builder
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_number
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.recording import traceable
from symrl.compiler.runtime.routines import Routine
from symrl.configs import OnPolicyConfig
from symrl.critics import ValueMLP
from symrl.critics.value import SharedValue
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Context
from symrl.experience import sequences
from symrl.experience.advantages import advantages
from symrl.experience.masks import MASK
from symrl.experience.reward_scale import RECORDED
from symrl.experience.rollout import Rollout
from symrl.experience.slots import Slots
from symrl.experience.transitions import Transitions
from symrl.graphs.distributions import Distribution
from symrl.graphs.graph import STATE
from symrl.policies import CategoricalMLPPolicy, GaussianMLPPolicy, MixedMLPPolicy, StochasticPolicy
from symrl.utils import nests
from symrl.utils.actions import is_mixed
from symrl.utils.spaces import is_continuous
from symrl.utils.types import Metrics, Observation

# A worker's block is what its death loses, and what Ctrl-C waits for.
_MAX_BLOCK_STEPS = 64
_ASSESSED_ROWS, _MAX_ASSESSED_NUMBERS = 512, 2**22


class OnPolicyAgent(Agent):
    """The base of agents that learn from fresh rollouts. Subclasses write `update` or `improve`.

    It owns the rollout, the epochs and the generalised advantage estimates (Schulman et al., 2016).
    Its `build` makes a stochastic policy and a `ValueMLP`.
    """

    config_type: ClassVar[type[OnPolicyConfig]] = OnPolicyConfig
    config: OnPolicyConfig
    policy: StochasticPolicy
    critic: ValueMLP | None

    def build(self, builder: Builder) -> None:
        """A policy that fits the actions, and a `critic`. Without one, all values count as 0."""
        self.policy = self._build_policy(builder)
        if getattr(self.config, "baseline", True):
            self.critic = self._build_critic(builder)

    def _build_policy(self, builder: Builder, **settings: object) -> StochasticPolicy:
        kind: type[StochasticPolicy] = CategoricalMLPPolicy
        if is_continuous(self.spec.action_space):
            kind, settings["initial_std"] = GaussianMLPPolicy, self.config.initial_std
        elif is_mixed(self.spec.action_space):
            kind, settings["initial_std"] = MixedMLPPolicy, self.config.initial_std
        elif "initial_std" in builder.stated:
            raise InvalidInputError("initial_std is for continuous actions.")
        return builder.policy(kind, accepts=StochasticPolicy, **settings)

    def _build_critic(
        self, builder: Builder, kind: type[ValueMLP] = ValueMLP, **settings: object
    ) -> ValueMLP:
        settings["activation"] = self.config.activation or "relu"
        return builder.critic(kind, accepts=ValueMLP, **settings)

    def distribution(self, batch: Batch) -> Distribution:
        """Returns the policy's distribution for a batch of `update`, with its masks and memory."""
        names = (STATE, "follows") if self.policy.state_field else ()
        past = {name: batch[name] for name in names if name in batch}
        return self.policy.distribution(batch["obs"], mask=batch.get(MASK), **past)

    def update(self, ctx: Context, batch: Batch) -> Batch | None:
        """Takes one compiled step on a minibatch. The default fits the critic.

        Args:
            ctx: The `Context`, which gives the step's count and its random draws.
            batch: B rows of what `improve` got, as tensors.

        Returns:
            Metrics by name.
        """
        assert self.critic is not None
        return {"critic_loss": self.critic.update_params(batch["obs"], batch["return"])}

    @traceable
    def improve(self, data: Batch) -> Metrics:
        """Learns from a whole rollout. The default runs all epochs of `update` in one call.

        Args:
            data: `obs` and `action`, `(N, ...)`; the acting policy's `pdist`, `(N, P)`; `advantage`
                and `return`, `(N,)`; and the extras.

        Returns:
            Metrics by name; by default, their means over the last epoch.
        """
        order = self._order(data)
        metrics = self._run_minibatches(order.reshape(-1, *order.shape[2:]), data)
        return {
            name: as_number(values[-order.shape[1] :].mean()) for name, values in metrics.items()
        }

    def _run_minibatches(self, order: np.ndarray, data: Batch) -> Batch:
        return self._minibatches(order, data)

    def _order(self, data: Batch) -> np.ndarray:
        """The rows, as `(epochs, minibatches, B)`, or with a memory `(..., T, B / T)`."""
        config, size = self.config, len(data["return"])
        shape = self._minibatch_shape(size)
        if len(shape) == 1:
            order = self._shuffler.draw("permutation", (config.epochs, size))
            return order[:, : size - size % shape[0]].reshape(config.epochs, -1, *shape)
        return sequences.shuffled(data["lineup"], shape, config.epochs, self._shuffler)

    def _minibatch_shape(self, size: int) -> tuple[int, ...]:
        rows = min(self.config.batch_size, size)
        if self.policy.state_field is None:
            return (rows,)
        length = min(getattr(self.config, "sequence_length", 16), rows)
        return length, rows // length

    @traceable
    def _iterate(self, steps: Batch) -> Metrics:
        """Finds the advantages of what `rollout.take` gave, and calls `improve`."""
        config, normalizer = self.config, self._registry.normalizer
        recording.require_traceable(self, "improve")
        # Statistics change after learning, so that the old policy is the one that acted. The
        # first rollout is the exception: raw observations could wreck the fresh networks.
        is_first = normalizer is not None and normalizer.is_empty
        if normalizer is not None and is_first:
            normalizer.update(steps["obs"])
        data = {key: steps[key] for key in ("obs", "action", *self._extra_names)}
        assessed = self._assess(*self._in_parts(data, steps["next_obs"]))
        size = len(data["action"])
        data["pdist"], value, next_value = (x.reshape(-1, *x.shape[2:])[:size] for x in assessed)
        if self.policy.state_field is not None:
            data |= sequences.lined_up(steps["worker"], steps["is_last"])
        reward, ends = steps["reward"] / self.reward_scale, steps["terminated"] | steps["is_last"]
        next_value = np.where(steps["terminated"], 0, next_value)
        advantage = advantages(
            reward, value, next_value, ends, config.gamma, config.gae_lambda, steps["worker"]
        )
        returns = advantage + value
        spread = returns.var()
        explained = (spread > 0) - advantage.var() / np.where(spread > 0, spread, np.inf)
        if getattr(config, "standardize", True) and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (np.sqrt(advantage.var()) + 1e-8)
        metrics = self.improve(data | {"advantage": advantage, "return": returns})
        if self.critic is not None and not self._registry.trains(self.critic):
            raise UsageError(
                "The critic never learns, so advantages would be wrong: call super().update too, "
                "or build no critic."
            )
        if normalizer is not None and not is_first:
            normalizer.update(steps["obs"])
        self.updates += 1
        if self.critic is None:
            return metrics
        return metrics | {"explained_variance": as_number(explained)}

    def _blank_data(self) -> Batch:
        """Arrays like those that `improve` gets, to compile against."""
        size = self.config.rollout_size
        blank = blank_batch(self.policy, (size,), self._registry.extras)
        pdist = np.ones((size, self.policy.pdist_size))
        blank["pdist"] = pdist
        if self.policy.state_field is not None:
            blank |= sequences.lined_up(None, np.zeros(size, bool))
        return blank | {"advantage": np.zeros(size), "return": np.zeros(size)}

    @traceable
    def take_steps(self, steps: Transitions) -> None:
        recording.require_traceable(self.rollout, "add")
        self.rollout.add(steps)

    def cut_episodes(self, env: int | None) -> None:
        self.rollout.end_episode(env)

    @traceable
    def is_due(self) -> bool:
        return self.rollout.count >= self.config.rollout_size

    def waits_for(self) -> str:
        return f"its first rollout takes {self.config.rollout_size:,} steps"

    @traceable
    def learn_due(self, limit: int | None) -> Metrics:
        self._learn()
        return self._registry.metrics.take()

    def _learn_from_rollout(self) -> None:
        recording.fixed(self, "config")
        recording.require_traceable(self, "_iterate")
        self._registry.metrics.put(self._iterate(self.rollout.take(self.config.rollout_size)))

    def learn_batch(self, batch: Batch) -> Metrics:
        required = ("obs", "action", "reward", "next_obs", "terminated")
        steps = checked_batch(self.policy, batch, required, ("truncated",), self._registry.extras)
        steps["is_last"] = steps["terminated"] | steps.pop("truncated", False)
        if (rewards := self._registry.rewards) is not None:
            lasts = [*steps["is_last"][:-1], True]
            rewards.observe_series(RECORDED, steps["reward"], steps["terminated"], lasts)
        return self._iterate(steps | {"worker": None})

    def prepare_learning(self) -> None:
        config, data = self.config, self._blank_data()
        self._assess.prepare(*self._in_parts(data, data["obs"]))
        if self.critic is not None or type(self).update is not OnPolicyAgent.update:
            shape = self._minibatch_shape(config.rollout_size)
            blocks = config.epochs * (config.rollout_size // math.prod(shape))
            self._minibatches.prepare(np.zeros((blocks, *shape), np.int32), data)

    def worker_steps(self) -> int:
        """No block outlasts the rollout, so every step comes from the present policy."""
        missing = self.config.rollout_size - len(self.rollout)
        return min(max(math.ceil(missing / self.config.n_envs), 1), _MAX_BLOCK_STEPS)

    def _complete(self, builder: Builder) -> None:
        is_in_minibatches = type(self).improve is OnPolicyAgent.improve
        at_once = max(self.config.batch_size, self.config.n_envs) if is_in_minibatches else None
        builder.check_rows("A rollout", self.config.rollout_size, at_once)
        self.rollout = self._make_rollout(
            Slots(self.spec, self.policy.dtype, 1, self._registry.step_spec)
        )
        self._learn = Routine(self._learn_from_rollout)
        self._registry.routines.append(self._learn)
        self._registry.catch_ups.append(lambda: self.rollout.reserve(self.config.rollout_size))
        builder.remember("rollout")
        self._extra_names = [column.name for column in self._registry.extras]
        self._shuffler = builder.keep("shuffler", Streams(builder.seed("shuffle")))
        self._assess = builder.compile("assessment", self._assessment, repeat=True)
        self._minibatches = builder.compile(
            "step", self._on_rows, repeat=True, shared=["data"], seed=builder.seed("update")
        )

    def _make_rollout(self, like: Slots) -> Rollout:
        return Rollout(like, self.config.rollout_size)

    def _start_from_policy(self, demonstrations: Batch) -> None:
        super()._start_from_policy(demonstrations)
        self.rollout.set_state(None)  # those steps are another policy's

    def _on_rows(self, ctx: Context, rows: tf.Tensor, data: Batch) -> Batch:
        metrics = named_metrics(self.update(ctx, self._minibatch(rows, data)))
        return self._registry.metrics.held(ctx, metrics, self.policy.params.device)

    def _minibatch(self, rows: tf.Tensor, data: Batch) -> Batch:
        batch = nests.apply(lambda leaf: tf.gather(leaf, tf.reshape(rows, [-1])), data)
        if rows.shape.rank == 2:
            batch["follows"] = tf.reshape(batch["follows"], rows.shape)
        return batch

    def _acted_on(self, data: Batch) -> Batch:
        """What the policy saw."""
        state = {STATE: data[STATE]} if self.policy.state_field else {}
        return {name: data[name] for name in ("obs", MASK) if name in data} | state

    def _in_parts(self, data: Batch, next_obs: Observation) -> tuple[Batch, Observation]:
        """As `(parts, rows, ...)`, so that activations stay in the cache. The last part wraps."""
        config, size = self.config, len(data["action"])
        is_large = config.rollout_size * self.spec.observation_dim > _MAX_ASSESSED_NUMBERS
        rows = min(config.rollout_size, _ASSESSED_ROWS, config.batch_size if is_large else size)
        inputs, shape = (self._acted_on(data), next_obs), (math.ceil(size / rows), rows)
        if size % rows:
            return take(inputs, np.resize(np.arange(size), shape))
        return nests.apply(lambda x: x.reshape(*shape, *x.shape[1:]), inputs)

    def _assessment(self, ctx: Context, seen: Batch, next_obs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        critic, now = self.critic, self.distribution(seen)
        if critic is None:
            zeros = tf.zeros_like((pdist := now.pdist())[:, 0])
            return pdist, zeros, zeros
        if not isinstance(critic, SharedValue):
            return now.pdist(), critic.get_values(seen["obs"]), critic.get_values(next_obs)
        # Also at a time limit, what follows is valued with the memory that the step left.
        then = self.distribution(seen | {"obs": next_obs, STATE: now.next_state})
        return now.pdist(), critic.of(now), critic.of(then)
