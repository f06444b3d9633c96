"""Short-horizon actor-critic (Xu et al., 2022)."""

from typing import NoReturn, cast

import gymnasium as gym
import numpy as np
import tensorflow as tf

from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.on_policy import OnPolicyAgent
from symrl.compiler.frontend.numpy_ops import as_array, as_number
from symrl.compiler.frontend.recording import Held, traceable
from symrl.configs import SHACConfig
from symrl.critics import ValueMLP
from symrl.envs.graph.contract import Tensors
from symrl.envs.graph.env import GraphEnv
from symrl.envs.graph.mujoco import MujocoEnv
from symrl.envs.sources import EnvSource
from symrl.errors import DivergenceError, InvalidInputError, UsageError
from symrl.executors import Context
from symrl.executors.compiled import compile
from symrl.experience.collectors.graph import STATE_PREFIX
from symrl.parts import minimize
from symrl.policies import GaussianMLPPolicy
from symrl.updaters import Adam
from symrl.utils import nests
from symrl.utils.spaces import EnvSpec
from symrl.utils.types import Metrics

_PROBES, _PROBED_STEPS = 64, 1000
# What the critic needs to learn a clone's values. They spread back one rollout at a time.
_HELD_STEPS, _HELD_ROLLOUTS = 20_000, 50
_ONLY_IN_TRAIN = "SHAC learns only in train, which knows the states of its environment."


class SHAC(OnPolicyAgent):
    """SHAC (Xu et al., 2022), for a `GraphEnv` with a bounded Box of actions.

    The policy takes the gradient of its return through the environment's own dynamics over each
    rollout, and through a critic beyond it. The critic fits the rollout's λ-returns.
    """

    config_type = SHACConfig
    config: SHACConfig
    policy: GaussianMLPPolicy
    critic: ValueMLP
    _critic_alone = Held[int](np.int64)
    """The rollouts for which a cloned policy is still held."""

    def build(self, builder: Builder) -> None:
        """Makes the networks, and keeps each step's state for the gradient."""
        builder.action_bounds()
        # The objective moves with the critic, so the moments must forget soon.
        optimizers = (Adam(beta_1=0.7, beta_2=0.95) for _ in range(2))
        self.policy = builder.policy(
            GaussianMLPPolicy, squash=True, activation="elu", optimizer=next(optimizers)
        )
        self.critic = builder.critic(
            ValueMLP, activation=self.config.activation or "elu", optimizer=next(optimizers)
        )
        if not self.policy.squash:
            raise InvalidInputError(
                "SHAC needs a GaussianMLPPolicy with squash=True as its policy."
            )
        self.target_critic = builder.target(self.critic)
        self._climb = builder.compile("climb", self._climb_through_the_simulator)
        self._critic_alone = 0
        builder.remember("_critic_alone")
        is_absent = builder.is_loading and not self._setup.source.can_make  # it only has to act
        self._env = None if is_absent else _differentiable(self._setup.source, self.spec)
        for name, buffer in self._env.simulator(1).state.items() if self._env else ():
            builder.extra(STATE_PREFIX + name, buffer.shape[1:], buffer.dtype)

    def _complete(self, builder: Builder) -> None:
        super()._complete(builder)
        if self._env is None:  # its steps would lack their states
            self._registry.remembered.remove("rollout")

    def observe(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UsageError(_ONLY_IN_TRAIN)

    def learn_batch(self, batch: Batch) -> NoReturn:
        raise UsageError(_ONLY_IN_TRAIN)

    @traceable
    def _iterate(self, steps: Batch) -> Metrics:
        """Steps the policy on a rollout, and then fits the critic to it."""
        is_held = as_array(self._critic_alone > 0, np.bool_)
        value = self._climb(self._window(steps), as_array(self.reward_scale), is_held)
        self._critic_alone = np.maximum(self._critic_alone - 1, 0)
        return super()._iterate(steps) | {"policy_value": as_number(value)}

    def prepare_learning(self) -> None:
        if self._env is None:
            return
        super().prepare_learning()
        zeros = np.zeros(self.config.rollout_size, bool)
        blank = self._blank_data() | dict.fromkeys(("is_last", "worker"), zeros)
        self._climb.prepare(self._window(blank), np.ones(()), np.ones((), bool))

    def _start_from_policy(self, demonstrations: Batch) -> None:
        """The critic knows nothing of the clone yet, and following it would undo the cloning."""
        super()._start_from_policy(demonstrations)
        self._critic_alone = max(_HELD_STEPS // self.config.rollout_size, _HELD_ROLLOUTS)

    def _window(self, steps: Batch) -> Batch:
        """What the gradient needs of a rollout, as `(steps, environments, ...)`."""
        names = [name for name in steps if name.startswith(STATE_PREFIX)]
        columns = {name: steps[name] for name in names}
        # Rows that were saved with another n_envs do not follow each other.
        later = (np.arange(len(steps["worker"])) + self.config.n_envs) % len(steps["worker"])
        columns["is_last"] = steps["is_last"] | (steps["worker"] != steps["worker"][later])
        return {k: x.reshape(-1, self.config.n_envs, *x.shape[1:]) for k, x in columns.items()}

    def _climb_through_the_simulator(
        self, ctx: Context, window: Batch, scale: tf.Tensor, is_held: tf.Tensor
    ) -> tf.Tensor:
        self.critic.sync_weights_to(self.target_critic, tau=self.config.tau)
        weights = self.policy.params.flat_cell
        before = weights.get()
        loss = minimize(lambda: -self._mean_return(ctx, window, scale), self.policy)
        weights.set(tf.where(is_held, before, weights.get()))
        return -loss

    def _mean_return(self, ctx: Context, window: Batch, scale: tf.Tensor) -> tf.Tensor:
        """Plays anew from the first states of the rollout, and from those after its resets.

        The draws are fresh, so an episode may end at another step than the recorded one did.
        """
        assert self._env is not None
        columns = {k.removeprefix(STATE_PREFIX): x for k, x in window.items() if k != "is_last"}
        recorded = [
            {k: x[t] for k, x in columns.items()} for t in range(window["is_last"].shape[0])
        ]
        state, count = recorded[0], self.config.n_envs
        discount, is_live = tf.ones(count), tf.ones(count, tf.bool)
        rewards, weights, reached = [], [], []
        for is_last, later in zip(
            tf.unstack(window["is_last"]), [*recorded[1:], recorded[0]], strict=True
        ):
            action = self.policy.distribution(self._env.observe(dict(state))).sample()
            moved, reward, terminated, *_ = self._env.transition(ctx, dict(state), action)
            rewards.append(tf.where(is_live, discount * tf.cast(reward, tf.float32), 0.0))
            discount, is_live = (
                discount * self.config.gamma,
                is_live & ~tf.cast(terminated, tf.bool),
            )

            # The critic stands in for the rest of an episode that is cut off.
            is_cut = is_last | (later is recorded[0])
            weights.append(tf.where(is_cut & is_live, discount, 0.0))
            # One that has ended stands still, since it might otherwise run on into NaN.
            after = {k: _where(is_live, cast(Tensors, moved)[k], x) for k, x in state.items()}
            reached.append(after)
            state = {k: _where(is_last, x, after[k]) for k, x in later.items()}
            discount, is_live = tf.where(is_last, 1.0, discount), is_live | is_last

        states = {key: tf.concat([after[key] for after in reached], 0) for key in columns}
        values = self.target_critic.get_values(self._env.observe(states))
        return tf.reduce_mean(tf.concat(rewards, 0) / scale + tf.concat(weights, 0) * values)


def _differentiable(source: EnvSource, spec: EnvSpec) -> GraphEnv:
    task = source.graph
    if task is None or isinstance(env := cast(GraphEnv, task.env), MujocoEnv):
        raise InvalidInputError(
            "SHAC takes gradients through the environment, so it needs a symrl.GraphEnv that "
            'is all TensorFlow, such as "symrl/Pendulum-v1", without wrappers. For '
            "other environments use PPO or SAC."
        )
    space = cast(gym.spaces.Box, spec.action_space)

    def slope(ctx: Context, state: Tensors) -> tuple[tf.Tensor, Tensors]:
        action = space.low + (space.high - space.low) * ctx.uniform((_PROBES, *space.shape))
        with tf.GradientTape() as tape:
            tape.watch(action)
            after, reward, terminated, *_ = env.transition(ctx, dict(state), action)
            results = [tf.convert_to_tensor(x) for x in nests.flatten((after, reward))]
            results = [x * ctx.normal(x.shape) for x in results if x.dtype == tf.float32]
        goes_on = ~tf.broadcast_to(cast(tf.Tensor, terminated), [_PROBES])
        after = {k: _where(goes_on, cast(Tensors, after)[k], x) for k, x in state.items()}
        return tape.gradient(results, action, unconnected_gradients="zero"), after

    def flat_components() -> list[int]:
        """Over several steps, since steering has no effect on a car that still stands."""
        step, state = compile(slope), compile(lambda ctx: env.initial(ctx, _PROBES))()
        is_flat = np.ones(space.low.size, bool)
        for _ in range(min(task.limit or _PROBED_STEPS, _PROBED_STEPS)):
            gradient, state = step(state)
            if not (is_flat := is_flat & ~gradient.any(axis=0).ravel()).any():
                break
        return np.flatnonzero(is_flat).tolist()

    try:
        flat = flat_components()
        problem = f"is 0 in the components {flat}" if flat else None
    except LookupError as error:
        problem = f"does not exist ({error})"
    except DivergenceError:
        problem = "is NaN, as that of a root or a norm at 0 is, even on the unused side of tf.where"
    if problem:
        raise InvalidInputError(
            f"SHAC cannot learn here: the gradient of {type(env).__name__}'s next state and "
            f"reward with respect to the action {problem}. Mend that, or use PPO or SAC."
        )
    return env


def _where(rows: tf.Tensor, x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    rows = tf.reshape(rows, [-1] + [1] * (other.shape.rank - 1))
    return tf.where(rows, tf.cast(x, other.dtype), other)
