"""What all agents share: acting, the training loop, saving and loading."""

import contextlib
import inspect
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from symrl.agents.batches import Batch, checked_steps
from symrl.agents.blueprint import Blueprint, settle, warn_of_a_changed_policy
from symrl.agents.builder import Builder
from symrl.agents.inventory import PARTS
from symrl.agents.loading import Loader
from symrl.basics import checks
from symrl.basics.spaces import ActionBounds, is_continuous
from symrl.basics.types import Metrics, Observation, Stateful
from symrl.configs import AgentConfig
from symrl.distributed.collector import Learner, RemoteCollector
from symrl.distributed.worker import Order
from symrl.errors import InvalidInputError, UsageError
from symrl.executors.single import HostFunction
from symrl.experience import ReplayProtocol
from symrl.experience.environments.collecting import Collector, open_collector
from symrl.experience.environments.sources import Environment, EnvSource
from symrl.experience.exploration.explorers import Choice, Explorer, SamplingExplorer
from symrl.experience.transitions import Transitions, chosen_extras
from symrl.parts import Part
from symrl.policies import (
    CategoricalMLPPolicy,
    DeterministicMLPPolicy,
    GaussianMLPPolicy,
    Policy,
    StochasticPolicy,
)
from symrl.storage import checkpoints, classes
from symrl.storage.classes import names_a_module
from symrl.storage.files import PathLike
from symrl.storage.space_records import space_to_record
from symrl.training import Evaluation
from symrl.training.loop import Loop
from symrl.training.protocol import Trainee
from symrl.training.reporting import Callbacks


class Agent:
    """The base of all agents. Yours derives from `OffPolicyAgent`, `OnPolicyAgent` or another.

    `env` is an id, an Env, a VectorEnv, a function that makes an Env, or an `EnvSpec` if you own
    the loop. Keywords are the fields of the agent's `config_type`, and parts to swap in.
    """

    config_type: ClassVar[type[AgentConfig]] = AgentConfig
    config: AgentConfig
    policy: Policy
    critic: Part | None = None
    replay: ReplayProtocol | None = None

    def __init_subclass__(cls) -> None:
        """Shows the options to `help` and to notebooks."""
        cls.__signature__ = None  # type: ignore[attr-defined]
        if cls.__init__ is Agent.__init__:
            _, *named, rest = inspect.signature(cls.__init__).parameters.values()
            parts = {name for base in cls.__mro__[:-2] for name in inspect.get_annotations(base)}
            defaults = {name: one.default for name, one in cls.config_type.options().items()}
            defaults |= {name: None for name in PARTS if name in {"policy", *parts}}
            named += [
                inspect.Parameter(k, rest.KEYWORD_ONLY, default=x) for k, x in defaults.items()
            ]
            cls.__signature__ = inspect.Signature([*named, rest])  # type: ignore[attr-defined]

    def __init__(
        self, env: Environment, *, env_kwargs: Mapping[str, object] | None = None, **options: Any
    ) -> None:
        parts = {k: part for k in PARTS if (part := options.pop(k, None)) is not None}
        blueprint = options.pop("blueprint", None)  # from `load`, with all else settled
        self.config_type.from_keywords(options)  # before the environment, which may be slow
        with contextlib.ExitStack() as undo:
            for part in parts.values():
                if isinstance(part, Part):
                    undo.callback(part.restorer())
            if blueprint is None:
                source = EnvSource(env, env_kwargs)
                undo.callback(source.close)
                config = settle(self.config_type, options, source, parts)
                blueprint = Blueprint(source, config, {*options}, parts)
                warn_of_a_changed_policy(blueprint)
            blueprint.parts |= parts
            self._construct(blueprint)
            undo.pop_all()

    def _construct(self, blueprint: Blueprint) -> None:
        source, config, name = blueprint.source, blueprint.config, type(self).__name__
        if config.workers and source.fixed_count is not None:
            raise InvalidInputError(
                "Each worker makes its own environments, so workers needs an id, or a function "
                "that makes one Env; not an Env or a VectorEnv."
            )
        self.config, self.spec, self.updates = config, source.spec, 0
        self._inventory, self._is_audited = blueprint.inventory, False
        builder, kept = Builder(name, blueprint), blueprint.inventory.kept
        self._loop = builder.keep("trainer", Loop(source, config.seed))
        self.build(builder)
        if not isinstance(policy := kept.get("policy"), Policy):
            raise InvalidInputError(f"{name}.build must make a policy, with builder.policy.")
        self.policy, space = policy, self.spec.action_space
        if "explorer" not in kept and isinstance(policy, DeterministicMLPPolicy):
            builder.noise()
        elif "explorer" not in kept and isinstance(policy, StochasticPolicy):
            builder.explore(SamplingExplorer(space, policy.noise_kind, policy.noise_size))
        self._explorer = cast(Explorer, kept.setdefault("explorer", Explorer(space)))
        self._complete(builder)
        for part in blueprint.parts.keys() - self._inventory.asked.keys():
            raise InvalidInputError(f"This {name} has no use for a {part}. Leave {part}= out.")
        policy.use_backend(config.backend)
        if config.backend == "native":  # refuses now what cannot run that way
            self.prepare()

    @property
    def backend(self) -> str:
        """What runs the learning steps: "native" or "xla". Asking compiles them."""
        return self._find_backend()[0]

    @property
    def backend_reason(self) -> str | None:
        """Why that is not "native"."""
        return self._find_backend()[1]

    @property
    def steps(self) -> int:
        """Environment steps so far."""
        return self._loop.steps

    def train(
        self,
        steps: int,
        *,
        run_dir: PathLike | None = None,
        eval_env: Environment | None = None,
        callbacks: Callbacks = (),
        **options: Any,
    ) -> Self:
        """Trains for `steps` more environment steps; two calls equal one. Returns the agent.

        `run_dir` receives metrics, checkpoints and the best policy. Each callback is called with
        the agent and each row of metrics, and stops the training by returning True. `options` are
        the fields of `symrl.configs.RunOptions`, such as `progress`, `eval_every`,
        `target_return` and `checkpoint_every`.
        """
        self._require_own_class()
        self._loop.run(self._trainee(), steps, run_dir, eval_env, callbacks, options)
        return self

    def evaluate(
        self, episodes: int = 10, *, seed: int | None = 0, env: Environment | None = None
    ) -> Evaluation:
        """Plays greedy episodes in `env`, or in a new copy of the training environment."""
        return self._loop.assess(self._trainee(), episodes, seed, env)

    def predict(self, obs: Observation) -> np.ndarray:
        """The greedy action for `env.step`; for a batch of observations, a batch of actions."""
        return self.policy.predict(obs)

    def prepare(self) -> None:
        """Compiles acting and learning now, so that neither stalls later. Changes nothing."""
        self._actor(self.config.n_envs)
        self.policy.actor()
        self.prepare_learning()

    def sample(self, obs: Observation) -> np.ndarray:
        """An exploring action; or, for a batch with a row for each environment, one for each."""
        format = self.policy.observation_format
        is_batch = format.is_batch(obs)
        actions, stored, extras = self._explore(format.leaves(obs, is_batch))
        self._inventory.sampled = {
            env: [action, stored[env], {k: np.asarray(x)[env].copy() for k, x in extras.items()}]
            for env, action in enumerate(actions)
        }
        return actions.copy() if is_batch else actions[0].copy()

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
    ) -> None:
        """Takes one transition of environment `worker`, or a batch with a row for each.

        `extras` has those of the agent's extras that do not come from `sample`.
        """
        self._require_own_class()
        worker, outcome = (
            checks.integer("worker", worker, at_least=0),
            (reward, terminated, truncated),
        )
        steps = checked_steps(self.policy, obs, action, next_obs, outcome, worker)
        steps.action = [*map(self._stored_action, steps.action, steps.worker)]
        if self._inventory.extras or extras:
            is_batch = self.policy.observation_format.is_batch(obs)
            given = {k: x if is_batch else [x] for k, x in (extras or {}).items()}
            for name in (
                column.name for column in self._inventory.extras if column.name not in given
            ):
                try:
                    given[name] = [self._inventory.sampled[env][2][name] for env in steps.worker]
                except LookupError:
                    raise InvalidInputError(f"observe needs extras={{{name!r}: ...}}.") from None
            steps.extras = chosen_extras(self._inventory.extras, given, len(steps))
        self._record(steps)

    def learn(self, *, max_updates: int | None = None, **batch: Observation) -> Metrics:
        """Makes the updates that are due, at most `max_updates`; returns the last one's metrics.

        Given a batch as `obs=`, `action=`, `reward=`, ..., it takes one update on that instead.
        """
        self._require_own_class()
        if max_updates is not None:
            max_updates = checks.integer("max_updates", max_updates, at_least=0)
        if not batch and (max_updates == 0 or not self.is_due()):
            return {}
        for follow in self._inventory.followers:
            follow(self.steps)
        metrics = self.learn_batch(batch) if batch else self.learn_due(max_updates)
        if self.updates and not self._is_audited:  # now, and not at a save after hours
            self._inventory.audit(self)
            self._is_audited = True
        return metrics

    def end_episode(self, worker: int | None = None) -> None:
        """Cuts the episode of one environment, or of all, so that no return spans the gap."""
        if worker is not None:
            worker = checks.integer("worker", worker, at_least=0)
        self._explorer.reset(worker)
        self.cut_episodes(worker)

    def save(self, path: PathLike, *, replay: bool = True) -> None:
        """Writes a checkpoint that `symrl.load` opens. Without the replay it is far smaller."""
        self._require_own_class()
        kind, recipes = type(self), self._inventory.recipes(self)
        base = next(base for base in kind.__mro__ if classes.is_built_in(base))
        content = self._inventory.get_state(self) | {
            "agent": base.__name__,
            "class": kind.__name__,
            "home": classes.name_of(kind),
            "config": self.config.record(),
            "env": self._loop.source.origin,
            "observation_space": space_to_record(self.spec.observation_space),
            "action_space": space_to_record(self.spec.action_space),
            "recipes": recipes,
            "frozen_policy": None if recipes["policy"]["part"] else self.policy.frozen(),
            "normalizes": self.policy.normalizer is not None,
            "replay": None,
            "updates": self.updates,
        }
        if checks.flag("replay", replay) and hasattr(self.replay, "get_state"):
            content["replay"] = cast(Stateful, self.replay).get_state()
        checkpoints.write(path, "agent", content)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        env: Environment | None = None,
        env_kwargs: Mapping[str, object] | None = None,
        reset: Iterable[str] = (),
        allow_import: bool = False,
        acting_only: bool = False,
        **options: Any,
    ) -> Self:
        """The agent in a checkpoint, or in the newest checkpoint of a run directory.

        Pass what a file cannot hold: `env`, unless it was made from an id, and any `policy`,
        `critic`, `replay` or `noise` that has code of yours; `acting_only` does without those
        parts. Other keywords override the config, to fine-tune, and `reset` names what to start
        afresh: "replay", "optimizer", "normalizer". A saved "module:Class" or "module:Id" is
        imported only with `allow_import`, since that runs the module.
        """
        loader = Loader(path, env, env_kwargs, reset, allow_import, options)
        return cast(Self, loader.load(cls, Agent, checks.flag("acting_only", acting_only)))

    def export(self, path: PathLike, *, format: str | None = None) -> Path:
        """Writes the greedy policy as "savedmodel", "onnx" or "litert". Returns the path."""
        return self.policy.export(path, format=format)

    def close(self) -> None:
        """Closes the environments that symrl made."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = self._loop.source.id or self.spec
        return f"<{type(self).__name__} on {where}, {self.steps:,} steps, {self.updates:,} updates>"

    # An algorithm writes `build`. One that learns neither from a replay nor from rollouts also
    # writes those below it.

    def build(self, builder: Builder) -> None:
        """Makes the networks, their targets, the exploration and any other state.

        This one makes a policy that fits the actions, deterministic if they have bounds.
        """
        space, kind = self.spec.action_space, cast(type[Policy], CategoricalMLPPolicy)
        if is_continuous(space):
            is_bounded = ActionBounds(space, float).is_bounded
            kind = DeterministicMLPPolicy if is_bounded else GaussianMLPPolicy
        self.policy = builder.policy(kind, accepts=Policy)

    def take_steps(self, steps: Transitions) -> None:
        """Stores steps, which `self.steps` does not count yet."""
        raise NotImplementedError

    def cut_episodes(self, env: int | None) -> None:
        """Takes note that the episode of one environment, or of all, was interrupted."""

    def is_due(self) -> bool:
        """Whether there is enough to learn from."""
        raise NotImplementedError

    def learn_due(self, limit: int | None) -> Metrics:
        """Makes at most `limit` updates, and counts them in `self.updates`."""
        raise NotImplementedError

    def learn_batch(self, batch: Batch) -> Metrics:
        """One update on the user's own batch, which is not yet checked."""
        raise UsageError(f"{type(self).__name__} learns from whole episodes, not from a batch.")

    def prepare_learning(self) -> None:
        """Compiles the steps that learning will call."""

    def worker_steps(self) -> int:
        """The steps that workers take in each environment before they get new parameters."""
        return 16

    def _complete(self, builder: Builder) -> None:
        """Adds what a family of agents needs, so that `build` need not call its base's."""

    def _find_backend(self) -> tuple[str, str | None]:
        """That of the first step that is not native, with the reason."""
        self.prepare_learning()
        found = ((step.backend, step.backend_reason) for step in self._inventory.steps)
        return next(((name, why) for name, why in found if name and why), ("native", None))

    def _actor(self, rows: int) -> HostFunction:
        return self.policy.actor(1 if self._explorer.acts_singly else rows, self._explorer.samples)

    def _explore(self, leaves: list[np.ndarray]) -> Choice:
        self._explorer.steps = self._loop.steps
        return self._explorer(self._actor(len(leaves[0])), leaves)

    def _record(self, steps: Transitions) -> None:
        self.take_steps(steps)
        self._loop.steps += len(steps.worker)
        if True in steps.is_last:
            for env, is_last in zip(steps.worker, steps.is_last, strict=True):
                if is_last:
                    self._explorer.reset(env)

    def _stored_action(self, action: np.ndarray, env: int) -> ArrayLike:
        """What to store for an action that the user reports: the record of our own sample."""
        sampled, stored, *_ = self._inventory.sampled.get(env, (None, None))
        if sampled is None or not np.allclose(action, sampled, rtol=1e-6, atol=1e-7):
            raise UsageError(
                f"{type(self).__name__} learns only from its own choices, so observe needs the "
                f"action that sample last returned ({sampled}); got {action}. If a filter changes "
                "the action, still report the sampled one. With several environments, give "
                "sample one batch with a row for each."
            )
        return cast(ArrayLike, stored)

    def _trainee(self) -> Trainee:
        return Trainee(
            self,
            self._open_collector,
            self._explore,
            self._record,
            self.learn,
            self.predict,
            self.end_episode,
            lambda path, replay: self.save(path, replay=replay),
            self._resume_advice,
        )

    def _open_collector(self) -> Collector:
        config, source, dtype = self.config, self._loop.source, self.policy.dtype

        def order(position: int) -> Order:
            self._explorer.steps = position
            values = [cell.array() for cell in self.policy.params.cells]
            return Order(self.worker_steps(), values, self._explorer.get_settings())

        collector: Collector
        if config.workers and source.can_make:
            overlaps = self.replay is not None  # off-policy agents can learn from an older policy
            learner = Learner(
                overlaps, self._explorer, lambda n: self._actor(n).backend, order, self.end_episode
            )
            collector = RemoteCollector(
                source, config.n_envs, config.workers, config.seed, dtype, learner
            )
        else:
            collector = open_collector(source, config.n_envs, config.seed, dtype)
        collector.extras = self._inventory.extras
        return collector

    def _resume_advice(self, run_dir: str, remaining: int, eval_env: object) -> str:
        source, home = self._loop.source, classes.name_of(type(self))
        needed = [
            k
            for k, recipe in self._inventory.recipes(self).items()
            if not (recipe["part"] or recipe["made"])
        ]
        needed += [] if source.origin else ["env"]
        imports = names_a_module(source.id)
        if not needed and "<locals>" not in home and isinstance(eval_env, str | None):
            permission = " --allow-import" * any(map(names_a_module, (source.id, eval_env, home)))
            return f"Resume with: symrl resume {shlex.quote(run_dir)}{permission}"
        arguments = "".join(f", {name}=..." for name in needed) + ", allow_import=True" * imports
        rest = f"{remaining}, run_dir={run_dir!r}" + ", eval_env=..." * (eval_env is not None)
        return f"Resume with: symrl.load({run_dir!r}{arguments}).train({rest})"

    def _require_own_class(self) -> None:
        if self._inventory.refusal is not None:
            raise UsageError(self._inventory.refusal)
