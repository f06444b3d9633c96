"""What all agents share: acting, the training loop, saving and export."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from symrl import checkpoints, checks, files
from symrl.agents.assembly import Assembly, recipe_of, resolve_config
from symrl.agents.training import AgentTrainer
from symrl.configs import AgentConfig
from symrl.errors import InvalidInputError, UsageError
from symrl.executors.compiled import Compiled, compile
from symrl.executors.methods import same_rows
from symrl.experience.environments import EnvSource
from symrl.experience.explorers import Actor, Choice, Explorer
from symrl.experience.transitions import Transitions, checked_outcome
from symrl.parts import Part
from symrl.space_records import space_to_record
from symrl.spaces import ObservationFormat
from symrl.training import Evaluation
from symrl.training.reporting import Callback


class Agent:
    """The base of the built-in agents.

    `env` is an id, an Env, a VectorEnv, a function that makes an Env, or an `EnvSpec` if you own
    the loop. Keywords are the fields of the agent's config, and parts to swap in.
    """

    config_type: ClassVar[type[AgentConfig]]
    _part_names: ClassVar[tuple[str, ...]] = ("policy", "critic")
    config: Any
    policy: Any
    critic: Any = None
    replay: Any = None
    _explorer: Explorer

    def __init__(
        self, env: Any, *, env_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        parts = {k: part for k in self._part_names if (part := options.pop(k, None)) is not None}
        self.config_type.from_keywords(options)  # before the environment, which may be slow
        source = EnvSource(env, env_kwargs)
        before = [(part, dict(vars(part))) for part in parts.values() if isinstance(part, Part)]
        try:
            self._assemble(source, resolve_config(self.config_type, options, source, parts), parts)
        except BaseException:
            for part, attributes in before:  # takes back any weights or updater that we gave it
                part.__dict__ = attributes
            source.close()
            raise

    def _assemble(self, source: EnvSource, config: Any, parts: Mapping[str, Any]) -> None:
        if config.workers and source.fixed_count is not None:
            raise InvalidInputError(
                "Each worker makes its own environments, so workers needs an id, or a function "
                "that makes one Env; not an Env or a VectorEnv."
            )
        self.config, self.spec = config, source.spec
        self.updates = 0
        self._sampled: dict[int, tuple[np.ndarray, Any]] = {}
        self._trainer = AgentTrainer(self, source, n_envs=config.n_envs, seed=config.seed)
        self._compiled: list[Compiled] = []
        self._build(Assembly(type(self).__name__, source, config, parts))
        self.policy._use_backend(config.backend)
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
        return self._trainer.steps

    def train(
        self,
        steps: int,
        *,
        run_dir: files.PathLike | None = None,
        eval_env: Any = None,
        callbacks: Iterable[Callback] | Callback = (),
        **options: Any,
    ) -> Self:
        """Trains for `steps` more environment steps; two calls equal one. Returns the agent.

        `run_dir` receives metrics, checkpoints and the best policy. Each callback is called with
        the agent and each row of metrics, and stops the training by returning True. `options` are
        the fields of `symrl.configs.RunOptions`, such as `progress`, `eval_every`,
        `target_return` and `checkpoint_every`.
        """
        self._trainer.train(
            steps, run_dir=run_dir, eval_env=eval_env, callbacks=callbacks, **options
        )
        return self

    def evaluate(self, episodes: int = 10, *, seed: int | None = 0, env: Any = None) -> Evaluation:
        """Plays greedy episodes in `env`, or in a new copy of the training environment."""
        return self._trainer.evaluate(episodes, seed=seed, env=env)

    def predict(self, obs: Any) -> Any:
        """The greedy action for `env.step`; for a batch of observations, a batch of actions."""
        policy = self.policy
        if policy._format.is_batch(obs):
            actions = policy._actions(policy._observations(obs))
        else:
            actions = policy.get_action(obs)
        return actions.astype(self.spec.action_space.dtype, copy=False)

    def prepare(self) -> None:
        """Compiles acting and learning now, so that neither stalls later. Changes nothing."""
        self._actor(self.config.n_envs)
        self.policy._host()
        self._prepare_learning()

    def sample(self, obs: Any) -> Any:
        """An exploring action; or, for a batch with a row for each environment, one for each."""
        format = self.policy._format
        is_batch = format.is_batch(obs)
        actions, stored = self._explore(_leaves(format, obs, is_batch))
        self._sampled = dict(enumerate(zip(actions, stored, strict=True)))
        return actions.copy() if is_batch else actions[0].copy()

    def observe(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        worker: int = 0,
    ) -> None:
        """Takes one transition of environment `worker`, or a batch with a row for each."""
        format, field = self.policy._format, self.policy._action
        worker = checks.integer("worker", worker, at_least=0)
        is_batch = format.is_batch(obs)
        obs = _leaves(format, obs, is_batch)
        action = field.batch(action) if is_batch else field.one(action)[None]
        try:
            next_obs = _leaves(format, next_obs, is_batch)
        except InvalidInputError as error:
            raise InvalidInputError(f"next_{error}") from None
        if is_batch:
            reward = np.ravel(checks.array("reward", reward))
            ends = {"terminated": np.ravel(terminated), "truncated": np.ravel(truncated)}
            same_rows(obs=obs[0], action=action, reward=reward, next_obs=next_obs[0], **ends)
            outcomes = list(map(checked_outcome, reward, *ends.values()))
        else:
            outcomes = [checked_outcome(reward, terminated, truncated)]
        rewards, terminations, lasts = map(list, zip(*outcomes, strict=True))
        envs = list(range(worker, worker + len(action)))
        stored = [self._stored_action(*row) for row in zip(action, envs, strict=True)]
        self._record(Transitions(obs, stored, next_obs, rewards, terminations, lasts, envs))

    def learn(self, *, max_updates: int | None = None, **batch: Any) -> dict[str, float]:
        """Makes the updates that are due, at most `max_updates`; returns the last one's metrics.

        Given a batch as `obs=`, `action=`, `reward=`, ..., it takes one update on that instead.
        """
        if batch:
            return self._learn_from(batch)
        if max_updates is not None:
            max_updates = checks.integer("max_updates", max_updates, at_least=0)
        return {} if max_updates == 0 else self._learn_due(max_updates)

    def end_episode(self, worker: int | None = None) -> None:
        """Cuts the episode of one environment, or of all, so that no return spans the gap."""
        if worker is not None:
            worker = checks.integer("worker", worker, at_least=0)
        self._explorer.reset(worker)
        self._cut(worker)

    def save(self, path: files.PathLike, *, replay: bool = True) -> None:
        """Writes a checkpoint that `symrl.load` opens. Without the replay it is far smaller."""
        source = self._trainer.source
        state = {name: part.get_state() for name, part in self._stateful().items()}
        keeps_replay = checks.flag("replay", replay) and hasattr(self.replay, "get_state")
        content = {
            "agent": self.config_type.__name__.removesuffix("Config"),
            "class": type(self).__name__,
            "config": dataclasses.asdict(self.config),
            "env": source.origin,
            "observation_space": space_to_record(self.spec.observation_space),
            "action_space": space_to_record(self.spec.action_space),
            "recipes": {
                name: recipe_of(getattr(self, name))
                for name in self._part_names
                if getattr(self, name) is not None
            },
            "normalizes": self.policy.normalizer is not None,
            "parts": state,
            "replay": self.replay.get_state() if keeps_replay else None,
            "updates": self.updates,
            "sampled": [[env, *choice] for env, choice in self._sampled.items()],
            "progress": self._get_progress(),
        }
        checkpoints.write(path, "agent", content)

    def export(self, path: files.PathLike, *, format: str | None = None) -> Path:
        """Writes the greedy policy as "savedmodel", "onnx" or "litert". Returns the path."""
        return self.policy.export(path, format=format)

    def close(self) -> None:
        """Closes the environments that symrl made."""
        self._trainer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = self._trainer.source.id or self.spec
        return f"<{type(self).__name__} on {where}, {self.steps:,} steps, {self.updates:,} updates>"

    def _compile(self, function: Callable[..., Any], **options: Any) -> Compiled:
        config = self.config
        step = compile(function, backend=config.backend, threads=config.threads, **options)
        self._compiled.append(step)
        return step

    def _find_backend(self) -> tuple[str, str | None]:
        """That of the first step that is not native, with the reason."""
        self._prepare_learning()
        found = ((step.backend, step.backend_reason) for step in self._compiled)
        return next(((name, why) for name, why in found if name and why), ("native", None))

    def _explore(self, leaves: list[np.ndarray]) -> Choice:
        self._explorer.acts_randomly = self._acts_randomly(self._trainer.steps)
        return self._explorer(self._actor(len(leaves[0])), leaves)

    def _acts_randomly(self, steps: int) -> bool:
        return False

    def _block_steps(self) -> int:
        """The steps that workers take in each environment before they get new parameters."""
        return 16

    def _actor(self, rows: int) -> Actor:
        return self.policy._host(rows, self._explorer.samples)

    def _record(self, steps: Transitions) -> None:
        for env, step in steps.each(self.policy._format):
            self._store(step, env)
            self._trainer.steps += 1
            if step["is_last"]:
                self._explorer.reset(env)

    def _stored_action(self, action: np.ndarray, env: int) -> Any:
        """What to store for an action that the user reports: the record of our own sample."""
        sampled, stored = self._sampled.get(env, (None, None))
        if sampled is None or not np.allclose(action, sampled, rtol=1e-6, atol=1e-7):
            raise UsageError(
                f"{type(self).__name__} learns only from its own choices, so observe needs the "
                f"action that sample last returned ({sampled}); got {action}. If a filter changes "
                "the action, still report the sampled one. With several environments, give "
                "sample one batch with a row for each."
            )
        return stored

    def _stateful(self) -> dict[str, Any]:
        """Everything with `get_state` that a checkpoint holds, apart from the replay."""
        parts = {
            name: part
            for name, part in vars(self).items()
            if isinstance(part, Part) and name[0] != "_"
        }
        return parts | {"explorer": self._explorer, "trainer": self._trainer}

    # Each family of agents writes the methods below.

    def _build(self, assembly: Assembly) -> None:
        raise NotImplementedError

    def _store(self, step: dict[str, Any], env: int) -> None:
        raise NotImplementedError

    def _cut(self, env: int | None) -> None:
        raise NotImplementedError

    def _prepare_learning(self) -> None:
        raise NotImplementedError

    def _learn_due(self, limit: int | None) -> dict[str, float]:
        raise NotImplementedError

    def _learn_from(self, batch: dict[str, Any]) -> dict[str, float]:
        raise UsageError(f"{type(self).__name__} learns from whole episodes, not from a batch.")

    def _get_progress(self) -> dict[str, Any]:
        """What has been gathered towards the next update."""
        raise NotImplementedError

    def _set_progress(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError


def _leaves(format: ObservationFormat, obs: Any, is_batch: bool) -> list[np.ndarray]:
    """The checked leaves of a batch, or of one observation as a batch of one."""
    if not is_batch:
        return format.row(obs)
    leaves = format.split(format.batch(obs))
    if len(lengths := {len(leaf) for leaf in leaves}) > 1 or 0 in lengths:
        rows = {field.name: len(leaf) for field, leaf in zip(format.fields, leaves, strict=True)}
        raise InvalidInputError(f"obs is a batch without rows, or with unequal numbers: {rows}.")
    return leaves
