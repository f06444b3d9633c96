"""What all agents share: acting, the training loop, saving and loading."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from symrl.agents.base import saving
from symrl.agents.base.averaging import PolicyAverage
from symrl.agents.base.batches import Batch
from symrl.agents.base.builder import Builder
from symrl.agents.base.cloning import CloningOptions, clone
from symrl.agents.base.critic_values import values_along
from symrl.agents.base.driver import AgentDriver
from symrl.agents.base.loading import Loader, Task
from symrl.agents.base.own_loop import OwnLoop
from symrl.agents.base.setup import Setup, replace_wrappers, settle, warn_of_a_changed_policy
from symrl.agents.base.state_registry import GOAL_FUNCTIONS, PARTS
from symrl.checkpoint import checkpoints, files
from symrl.checkpoint.files import PathLike
from symrl.compiler.frontend.recording import Held, traceable
from symrl.configs import AgentConfig
from symrl.envs.simulated import graph_within
from symrl.envs.sources import Environment, EnvSource
from symrl.envs.statistics import OBSERVATIONS, OPTIONS, is_applied
from symrl.envs.wrappers import Wrapper
from symrl.errors import InvalidInputError, UsageError
from symrl.experience import Explorer, ReplayProtocol
from symrl.experience.reward_scale import RewardScale
from symrl.experience.transitions import Transitions
from symrl.parts import Part
from symrl.policies import (
    CategoricalMLPPolicy,
    DeterministicMLPPolicy,
    GaussianMLPPolicy,
    MixedMLPPolicy,
    Policy,
    StochasticPolicy,
)
from symrl.training import Evaluation, Player, Recording, Trainer, datasets
from symrl.training.datasets import Data
from symrl.training.native_driver import NativeDriver
from symrl.training.reporting import Callbacks
from symrl.training.run_directory import read_newest
from symrl.training.step_callbacks import StepCallback
from symrl.training.training_envs import TrainingEnvs
from symrl.utils import checks
from symrl.utils.actions import is_mixed
from symrl.utils.spaces import ActionBounds, is_continuous
from symrl.utils.types import MAX_ENVS, Metrics, Observation, State

_BUILT_WITH = ("config", "policy", "critic", "noise")


class Agent:
    """The base of all agents. Yours derives from `OffPolicyAgent`, `OnPolicyAgent` or another.

    An agent holds its `config`, the `spec` of its environment and its `policy`; its `critic` and
    `replay` are None if it has none. `updates` counts minibatch updates where there is a replay,
    and iterations otherwise. A subclass names its config class in `config_type`.

    Args:
        env: An id, an Env, a VectorEnv, a `GraphEnv` or its class, a function that makes an Env, or
            an `EnvSpec` if you own the loop.
        env_kwargs: Keywords for making the environment.
        wrappers: These go round each environment that symrl makes, the first innermost.
        **options: The fields of `config_type`, and parts to swap in: `policy`, `critic`, `replay`
            and `noise`.
    """

    config_type: ClassVar[type[AgentConfig]] = AgentConfig
    config: AgentConfig
    policy: Policy
    critic: Part | None = None
    replay: ReplayProtocol | None = None
    updates = Held[int](np.int64)
    _average: PolicyAverage | None = None

    def __init_subclass__(cls) -> None:
        """Shows the options to `help` and to notebooks."""
        cls.__signature__ = None  # type: ignore[attr-defined]
        if cls.__init__ is Agent.__init__:
            _, *named, rest = inspect.signature(cls.__init__).parameters.values()
            parts = {name for base in cls.__mro__[:-2] for name in inspect.get_annotations(base)}
            defaults = {name: one.default for name, one in cls.config_type.options().items()}
            defaults |= {name: None for name in PARTS if name in {"policy", *parts}}
            defaults |= dict.fromkeys(GOAL_FUNCTIONS if "hindsight" in defaults else ())
            named += [
                inspect.Parameter(k, rest.KEYWORD_ONLY, default=x) for k, x in defaults.items()
            ]
            cls.__signature__ = inspect.Signature([*named, rest])  # type: ignore[attr-defined]

    def __init__(
        self,
        env: Environment,
        *,
        env_kwargs: Mapping[str, object] | None = None,
        wrappers: Iterable[Wrapper] | None = None,
        **options: Any,
    ) -> None:
        parts = {k: part for k in PARTS if (part := options.pop(k, None)) is not None}
        setup = options.pop("_setup", None)  # from `load`, with all else settled
        self.config_type.from_keywords(options)  # before the environment, which may be slow
        with contextlib.ExitStack() as undo:
            for part in parts.values():
                if isinstance(part, Part):
                    undo.callback(part.restorer())
            if setup is None:
                source = EnvSource(env, env_kwargs, wrappers)
                undo.callback(source.close)
                is_own = not getattr(self, "update", Agent).__module__.startswith("symrl.")
                config = settle(self.config_type, options, source, parts, has_own_update=is_own)
                setup = Setup(source, config, {*options}, parts)
                if type(self).take_steps.__module__.startswith("symrl."):  # it feeds normalisers
                    replace_wrappers(setup)
                warn_of_a_changed_policy(setup)
            setup.parts = parts | setup.parts
            with setup.config.reads() as setup.read:
                self._construct(setup)
            setup.refuse_unused(type(self).__name__)
            undo.pop_all()

    def _construct(self, setup: Setup) -> None:
        source, config, name = setup.source, setup.config, type(self).__name__
        if config.workers and source.fixed_count is not None:
            raise InvalidInputError(
                "Each worker makes its own environments, so workers needs an id, or a function "
                "that makes one Env; not an Env or a VectorEnv."
            )
        if config.workers and graph_within(source.at_hand):
            raise InvalidInputError(
                "A GraphEnv steps all its copies at once in this process, so workers would only "
                "slow it. Leave workers out, and raise n_envs."
            )
        earlier = {*vars(self)}
        self.config, self.spec, self.updates = config, source.spec, 0
        self._setup, self._registry = setup, (registry := setup.registry)
        builder, kept, asked = Builder(name, setup), registry.kept, registry.asked
        trainer = Trainer(self, source, n_envs=config.n_envs, seed=config.seed)
        self._trainer = builder.keep("trainer", trainer)
        trainer.envs.statistics = setup.statistics
        if config.normalize_rewards:
            registry.rewards = builder.keep("reward_scale", RewardScale(config.gamma))
        self.build(builder)
        if not isinstance(policy := kept.get("policy"), Policy) or "policy" not in asked:
            raise InvalidInputError(f"{name}.build must make a policy, with builder.policy.")
        self.policy, space = policy, self.spec.action_space
        if "explorer" not in kept and isinstance(policy, DeterministicMLPPolicy):
            builder.noise()
        elif "explorer" not in kept and isinstance(policy, StochasticPolicy):
            builder.sampling(policy)
        kept.setdefault("explorer", Explorer(space))
        if policy.mask_field is not None:
            registry.explorer.mask = policy.mask_field
            registry.extras.append(policy.mask_field)
        if (state := policy.state_field) is not None:
            builder.extra(state.name, state.shape)
        registry.normalizer = policy.normalizer or registry.normalizer
        self._driver = trainer.envs.driver = AgentDriver(
            self, registry, source, trainer, trainer.offline
        )
        self._own_loop = OwnLoop(self, registry, trainer)
        self._complete(builder)
        registry.complete(self, earlier)
        if unused := sorted(setup.parts.keys() - asked.keys()):
            raise InvalidInputError(
                f"This {name} has no use for a {unused[0]}. Leave {unused[0]}= out."
            )
        for each in (policy, self.greedy_policy):
            each.use_backend(config.backend)
        if config.backend == "native":  # refuses now what cannot run that way
            self.prepare()
        if config.loop == "native" and not setup.is_loading and (reason := self.loop_reason):
            raise InvalidInputError(f'{name} cannot run with loop="native": {reason}.')

    @property
    def greedy_policy(self) -> Policy:
        """What `predict`, `evaluate` and `export` use: `policy`, or the mean of its weights."""
        return self.policy if self._average is None else self._average.policy

    @property
    def loop(self) -> str:
        """What drives `train`: "native" if all of it is machine code, or else "python"."""
        return "python" if self.loop_reason else "native"

    @property
    def loop_reason(self) -> str | None:
        """Why `loop` is not "native", or None. Asking compiles the loop."""
        if self._trainer.source.graph is None:
            return "the environment is no symrl.GraphEnv, or has wrappers"
        if self.config.loop == "python":
            return 'loop is "python"'
        normalizer = self._registry.normalizer
        with (
            self._trainer.step_lock,
            normalizer.as_if_grown() if normalizer else contextlib.nullcontext(),
        ):
            self._trainer.envs.open()
            return cast(NativeDriver, self._trainer.envs.native).routine.reason

    @property
    def backend(self) -> str:
        """What runs the learning steps: "native" or "xla". Asking compiles them."""
        return self._find_backend()[0]

    @property
    def backend_reason(self) -> str | None:
        """Why `backend` is not "native", or None if it is."""
        return self._find_backend()[1]

    @property
    def steps(self) -> int:
        """The number of environment steps so far, over all environments."""
        return self._trainer.steps

    @property
    def reward_scale(self) -> float:
        """What rewards are divided by for learning: 1 without `normalize_rewards`."""
        return 1.0 if (rewards := self._registry.rewards) is None else rewards.value

    @property
    def training_envs(self) -> TrainingEnvs:
        """The `TrainingEnvs`, whose attributes a curriculum can read and set."""
        return self._trainer.training_envs

    @property
    def wrappers(self) -> list[Wrapper]:
        """The wrappers that go round each environment that the agent makes."""
        source = self._trainer.source
        return [*source.wrappers] if source.can_make else []

    @property
    def wrapper_statistics(self) -> list[State]:
        """The statistics of Gymnasium's normalising wrappers round the first environment.

        Each is a dict with `wrapper`, `mean` and `var`.
        """
        return [state for state in self._trainer.envs.statistics if "mean" in state]

    def train(
        self,
        steps: int,
        *,
        run_dir: PathLike | None = None,
        eval_env: Environment | None = None,
        callbacks: Callbacks = (),
        on_step: StepCallback | None = None,
        on_episode: StepCallback | None = None,
        **options: Any,
    ) -> Self:
        """Trains for more steps. Two calls equal one call with the sum of their steps.

        Any of the three kinds of callback stops the training by returning True, and adds metrics of
        its own by returning a dict of numbers.

        Args:
            steps: How many more environment steps to take.
            run_dir: A directory that receives metrics, checkpoints and the best policy.
            eval_env: Where evaluations play; by default, a copy of the training environment.
            callbacks: Functions that are called with the agent and each row of metrics.
            on_step: A function that is called with the agent and each step.
            on_episode: A function that is called with the agent and each finished episode.
            **options: The fields of `symrl.configs.RunOptions`, such as `progress`, `eval_every`
                and `target_return`.

        Returns:
            The agent.
        """
        self._before_training()
        if self.config.loop == "native" and (on_step or on_episode):
            raise UsageError('on_step and on_episode need Python at each step: not loop="native".')
        step_callbacks: State = {
            "callbacks": callbacks,
            "on_step": on_step,
            "on_episode": on_episode,
        }
        self._trainer.train(steps, run_dir=run_dir, eval_env=eval_env, **step_callbacks, **options)
        if steps and self.updates == self._setup.earlier_updates:
            what = f"{'loaded ' * bool(self.updates)}{type(self).__name__}"
            message = f"This {what} has made no update yet: {self.waits_for()}."
            warnings.warn(message, stacklevel=2)
        return self

    def evaluate(
        self, episodes: int = 10, *, seed: int | None = 0, env: Environment | None = None
    ) -> Evaluation:
        """Plays greedy episodes, and returns their `Evaluation`.

        Args:
            episodes: How many to play.
            seed: The same seed gives the same starting states.
            env: Where to play; by default, a new copy of the training environment.
        """
        return self._trainer.evaluate(episodes, seed=seed, env=env)

    def record(
        self,
        episodes: int = 10,
        *,
        seed: int | None = 0,
        env: Environment | None = None,
        video: PathLike | None = None,
    ) -> Recording:
        """Plays the episodes that `evaluate` would, and keeps their steps.

        Args:
            episodes, seed, env: As for `evaluate`.
            video: A .gif or .mp4 file to film them in.

        Returns:
            A `Recording`, which `imitate` and `fit` take.
        """
        return self._trainer.record(episodes, seed, env, video)

    def critic_values(self, episode: State) -> np.ndarray | None:
        """Estimates the discounted return at each step of an episode.

        Args:
            episode: One episode of a `Recording`, with T steps.

        Returns:
            The values, `(T,)`, in the environment's unit of reward; or None if the agent has no
            critic that symrl knows.
        """
        values = values_along(self.policy, self.critic, episode)
        return None if values is None else values * self.reward_scale

    def imitate(
        self,
        data: Data,
        epochs: int | None = None,
        *,
        batch_size: int = 256,
        learning_rate: float = 3e-3,
        progress: bool = True,
    ) -> Self:
        """Fits the policy to recorded actions, so that `train` goes on from there.

        Args:
            data: A `Recording`, a dict of arrays with `obs` and `action`, an .npz file of those, or
                a Minari dataset or its id.
            epochs: The passes over the data; by default as many as make 8,000 updates, and at least
                20.
            batch_size: The steps in a minibatch.
            learning_rate: The first rate, which falls to 0 over the epochs.
            progress: Whether to show the progress.

        Returns:
            The agent.
        """
        self._registry.require_own_class()
        self._require_no_statistics("imitate", OBSERVATIONS)
        policy, mask = self.policy, self.policy.mask_field
        if policy.state_field is not None:
            raise UsageError("imitate learns from single steps, which cannot train a memory.")
        options = CloningOptions(epochs, batch_size, learning_rate, progress)
        steps = datasets.read(data, self.spec, policy.dtype, [mask] if mask else [], outcomes=False)
        with self._trainer.step_lock, contextlib.ExitStack() as undo:
            undo.callback(policy.set_state, copy.deepcopy(policy.get_state()))
            if self._registry.normalizer is not None:
                self._registry.normalizer.update(steps["obs"])
            clone(policy, steps, self.config, options)
            undo.pop_all()
            self._start_from_policy(steps)
        return self

    def fit(self, data: Data, updates: int, **options: Any) -> Self:
        """Learns from recorded steps, for which it needs a replay."""
        raise UsageError(f"{type(self).__name__} learns only from its own steps. Use imitate.")

    def predict(self, obs: Observation, *, mask: ArrayLike | None = None) -> np.ndarray:
        """Gives the greedy action for `env.step`.

        Args:
            obs: One observation, or a batch of B.
            mask: With `action_masks`, the allowed choices: `(choices,)` or `(B, choices)`.

        Returns:
            One action, or `(B, *action_shape)`, in the dtype of the action space.
        """
        return self.greedy_policy.predict(obs, mask=mask)

    def player(self) -> Player:
        """Returns a `Player`, which acts greedily and carries the policy's memory, if any."""
        return Player(self.policy.act) if self.policy.state_field else Player.of(self.predict)

    def prepare(self) -> None:
        """Compiles acting and learning now, so that neither stalls later. Changes nothing."""
        self.greedy_policy.actor().prepare()
        self.prepare_learning()
        stepper = self._own_loop.stepper(self.config.n_envs)
        for routine in (
            *stepper.routines,
            self._driver.follow_schedules,
            *self._registry.routines,
        ):
            routine.prepare()

    def sample(self, obs: Observation, *, mask: ArrayLike | None = None) -> np.ndarray:
        """Gives an exploring action, as training would take it.

        Args:
            obs: One observation, or a batch with a row for each of N environments.
            mask: With `action_masks`, the allowed choices: `(choices,)` or `(N, choices)`.

        Returns:
            One action, or `(N, *action_shape)`.
        """
        with self._trainer.step_lock:
            return self._own_loop.sample(obs, mask)

    def observe(
        self,
        obs: Observation,
        action: ArrayLike,
        reward: ArrayLike,
        next_obs: Observation,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        worker: int = 0,
        extras: Mapping[str, ArrayLike] | None = None,
        info: State | Sequence[State] | None = None,
    ) -> None:
        """Takes one transition, or a batch with a row for each of N environments.

        Args:
            obs, action: What the agent saw, and what was done.
            reward, next_obs, terminated, truncated: What `env.step` returned. In a batch, the
                reward and the flags are `(N,)`.
            worker: The number of the environment that a single transition comes from.
            extras: Those of the agent's extras that do not come from `sample`, by name.
            info: The step's `info`, for the functions of `hindsight`.
        """
        self._registry.require_own_class()
        outcome = reward, terminated, truncated
        take = self._own_loop.checked(obs, action, next_obs, outcome, worker, extras or {}, info)
        with self._trainer.step_lock:
            self._driver.catch_up()
            take()

    @traceable
    def learn(self, *, max_updates: int | None = None, **batch: Observation) -> Metrics:
        """Makes the updates that are due, or one update on a batch of yours.

        Args:
            max_updates: The most updates to make. The rest stay due.
            **batch: Arrays with B rows to learn from instead: `obs`, `action`, `reward`, `next_obs`
                and `terminated`.

        Returns:
            The last update's metrics by name, or an empty dict if none was due.
        """
        self._registry.require_own_class()
        if max_updates is not None:
            max_updates = checks.integer("max_updates", max_updates, at_least=0)
        if not batch and (max_updates == 0 or not self.is_due()):
            return {}
        with self._trainer.step_lock:
            self._driver.catch_up()
            self._driver.follow_schedules()
            metrics = self.learn_batch(batch) if batch else self.learn_due(max_updates)
        if not self._driver.has_learned and self.updates:  # now, and not at a save after hours
            self._registry.audit(self)
            self._driver.has_learned = True
        return metrics

    def end_episode(self, worker: int | None = None) -> None:
        """Cuts the episode of environment `worker`, or of all, so that no return spans the gap."""
        if worker is not None:
            worker = checks.integer("worker", worker, at_least=0, at_most=MAX_ENVS - 1)
        self._registry.explorer.reset(worker)
        self._own_loop.unobserved = None
        self.cut_episodes(worker)
        if self._registry.rewards is not None:
            self._registry.rewards.end_episode(worker)

    def save(self, path: PathLike, *, replay: bool = True) -> None:
        """Writes a checkpoint that `symrl.load` opens.

        Args:
            path: The checkpoint's directory.
            replay: Whether to include the replay. Without it the checkpoint is far smaller.
        """
        path, replay = files.as_path(path), checks.flag("replay", replay)
        self._trainer.step_lock.between_steps(
            lambda: checkpoints.write(path, "agent", saving.content(self, self._setup, replay))
        )

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        env: Environment | None = None,
        env_kwargs: Mapping[str, object] | None = None,
        wrappers: Iterable[Wrapper] | None = None,
        reset: Iterable[str] = (),
        allow_import: bool = False,
        acting_only: bool = False,
        **options: Any,
    ) -> Self:
        """Opens a checkpoint, and returns its agent.

        Args:
            path: A checkpoint, or a run directory, whose newest checkpoint is taken.
            env: The environment. It is needed for training unless the saved one came from an id.
            env_kwargs, wrappers: These replace the saved ones. Pass any wrappers with code of
                yours.
            reset: What to start afresh: any of "replay", "optimizer" and "normalizer".
            allow_import: Whether to import a saved "module:Class" or "module:Id", which runs that
                module.
            acting_only: Whether to do without parts that have code of yours, and only predict and
                export.
            **options: New values for the config, to fine-tune, and any `policy`, `critic`, `replay`
                or `noise` with code of yours.
        """
        path, state = read_newest(path, lambda found: checkpoints.read(found, "agent"))
        loader = Loader(path, state, (env, env_kwargs, wrappers), reset, allow_import, options)
        loader.require_empty_replay()
        return cast(Self, loader.load(cls, Agent, checks.flag("acting_only", acting_only)))

    def export(
        self,
        path: PathLike,
        *,
        format: str | None = None,
        batch: int | None = None,
        outputs: Iterable[str] | None = None,
    ) -> Path:
        """Writes the greedy policy, with the arguments of `Policy.export`. Returns the path."""
        hint = " Or use agent.greedy_policy.export, and normalise by agent.wrapper_statistics."
        self._require_no_statistics("An export", OBSERVATIONS, hint=hint)
        if any(state["wrapper"] == OBSERVATIONS for state in self.wrapper_statistics):
            message = f"The export normalises for itself, so run it without {OBSERVATIONS}."
            warnings.warn(message, stacklevel=2)
        with self._trainer.step_lock:
            return self.greedy_policy.export(path, format=format, batch=batch, outputs=outputs)

    def close(self) -> None:
        """Closes the environments that symrl made."""
        self._trainer.close()

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """A copy or a pickle is a checkpoint in memory, with all that a file could not hold."""
        with self._trainer.step_lock:
            state, source = (
                copy.deepcopy(saving.content(self, self._setup, replay=True)),
                self._trainer.source,
            )
        parts = {name: self._registry.part(self, name) for name in self._registry.unsaved(self)}
        if self.replay is not None and state["replay"] is None:
            parts["replay"] = self.replay
        env = (source.id or source.factory, source.kwargs, source.wrappers)
        return _revived, (
            type(self),
            state,
            env if source.can_make else (source.instance, None, None),
            parts,
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name in _BUILT_WITH and "_registry" in vars(self) and self._registry.is_complete:
            self._allow_for(name, value)
        object.__setattr__(self, name, value)
        if name[0] != "_" and name not in ("updates", "config") and "_registry" in vars(self):
            self._registry.rehome(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = self._trainer.source.id or self.spec
        return f"<{type(self).__name__} on {where}, {self.steps:,} steps, {self.updates:,} updates>"

    # An algorithm writes `build`. One that learns neither from a replay nor from rollouts also
    # writes those below it.

    def build(self, builder: Builder) -> None:
        """Makes the networks, their targets, the exploration and any other state with `builder`.

        The default makes a policy that fits the actions, deterministic if they have bounds.
        """
        space, kind = self.spec.action_space, cast(type[Policy], CategoricalMLPPolicy)
        if is_continuous(space):
            is_bounded = ActionBounds(space, float).is_bounded
            kind = DeterministicMLPPolicy if is_bounded else GaussianMLPPolicy
        self.policy = builder.policy(MixedMLPPolicy if is_mixed(space) else kind, accepts=Policy)

    def take_steps(self, steps: Transitions) -> None:
        """Stores new steps, which `self.steps` does not count yet.

        Args:
            steps: An object with the columns `action`, `reward`, `terminated`, `is_last` and
                `worker`, each an array with a row for each step. Its `obs` and `next_obs` are lists
                of such arrays, one for each leaf of the observation, and its `extras` is a dict.
        """
        raise NotImplementedError

    def cut_episodes(self, env: int | None) -> None:
        """Hears that the episode of environment `env` was interrupted; None stands for all."""

    def is_due(self) -> bool:
        """Returns whether there is enough to learn from, so that `learn_due` is called."""
        raise NotImplementedError

    def waits_for(self) -> str:
        """Says what the first update needs, for the warning of a `train` that ends without one."""
        return "it needs more steps"

    def learn_due(self, limit: int | None) -> Metrics:
        """Makes the updates that are due, and counts them in `self.updates`.

        Args:
            limit: The most updates to make, or None for no limit.

        Returns:
            Metrics by name.
        """
        raise NotImplementedError

    def learn_batch(self, batch: Batch) -> Metrics:
        """Makes one update on the unchecked arrays that `learn` was given. Returns metrics."""
        raise UsageError(f"{type(self).__name__} learns from whole episodes, not from a batch.")

    def prepare_learning(self) -> None:
        """Compiles the steps that learning will call."""

    def worker_steps(self) -> int:
        """Returns the steps that workers take in each environment between new parameters."""
        return 16

    def _complete(self, builder: Builder) -> None:
        """Adds what a family of agents needs, so that `build` need not call its base's."""

    def _start_from_policy(self, demonstrations: Batch) -> None:
        """Follows a policy that has been cloned from these."""
        self._registry.explorer.is_primed = True
        self._registry.explorer.reset()
        if isinstance(target := self._registry.kept.get("target_policy"), Part):
            self.policy.sync_weights_to(target)

    def _find_backend(self) -> tuple[str, str | None]:
        """That of the first step that is not native, with the reason."""
        self.prepare_learning()
        found = ((step.backend, step.backend_reason) for step in self._registry.steps)
        return next(((name, why) for name, why in found if name and why), ("native", None))

    def _before_training(self) -> None:
        self._registry.require_own_class()
        for _, updater in self._registry.rates:
            updater.check_rates()

    def _allow_for(self, name: str, value: object) -> None:
        """Before a part or the config is assigned."""
        if name == "config":
            self._setup.require_changeable(self.config, cast(AgentConfig, value))
            for step in self._registry.steps:
                step.forget()
        elif name in self._registry.asked and value is not self._registry.asked[name][0]:
            raise UsageError(
                f"The agent would go on using the {name} that it was built with. Change that one, "
                f"or pass {name}= to a new agent or to symrl.load."
            )

    def _require_no_statistics(self, what: str, *kinds: str, hint: str = "") -> None:
        for kind in kinds:
            if is_applied(kind, self._trainer.envs.statistics):
                raise UsageError(
                    f"{what} would miss the statistics of this agent's {kind} wrapper, which are "
                    f"not the agent's own. Train with {OPTIONS[kind]}=True in its place.{hint}"
                )


def _revived(kind: type[Agent], state: State, task: Task, parts: dict[str, object]) -> object:
    return Loader(Path("the copy"), state, task, (), True, parts).load(kind, Agent, False)
