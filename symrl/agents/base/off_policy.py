"""Learning from a replay: the warm-up, and blocks of updates."""

import contextlib
import functools
import math
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from symrl.agents.base.agent import Agent
from symrl.agents.base.averaging import PolicyAverage
from symrl.agents.base.batches import (
    Batch,
    blank_batch,
    checked_batch,
    last_values,
    named_metrics,
    take,
)
from symrl.agents.base.builder import Builder
from symrl.agents.base.cloning_regularizer import CloningRegularizer
from symrl.agents.base.hindsight_setup import add_hindsight
from symrl.agents.base.replay_watcher import ReplayWatcher
from symrl.checkpoint.files import PathLike
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array
from symrl.compiler.frontend.recording import Held, traceable
from symrl.compiler.runtime.routines import ArrayRoutine, Routine
from symrl.configs import OffPolicyConfig, ReplayConfig
from symrl.envs.sources import Environment
from symrl.envs.statistics import OBSERVATIONS, REWARDS
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Context
from symrl.experience import ReplayBuffer, ReplayProtocol
from symrl.experience.masks import NEXT_MASK, Mask
from symrl.experience.reward_scale import RECORDED, RELABELLED
from symrl.experience.step_checks import Step
from symrl.experience.transitions import ABSENT, Transitions
from symrl.training import datasets
from symrl.training.datasets import Data
from symrl.training.offline import run_offline
from symrl.training.reporting import Callbacks, Request
from symrl.utils import checks
from symrl.utils.spaces import is_continuous
from symrl.utils.types import Metrics, State

# Longer blocks are split, so that image observations do not take gigabytes.
_MAX_BLOCK_BYTES = 64 * 2**20
_MAX_BLOCK, _ROWS_AT_ONCE = 256, 4096
_SLACK = 1e-9  # ten times 0.1 is one update
_PATIENCE = 5000  # steps of each environment


class OffPolicyAgent(Agent):
    """The base of agents that learn from a replay. Subclasses write `build` and `update`.

    It owns the replay, the warm-up and the schedule of updates.
    """

    config_type: ClassVar[type[ReplayConfig]] = OffPolicyConfig
    config: ReplayConfig
    replay: ReplayProtocol
    _intake: ReplayWatcher
    _fitted: list[str]
    _steps_in_block, _updates_due = Held[int](np.int64), Held[float](np.float64)
    _refilled = Held[int](np.int64)
    """The steps since it was loaded without its replay, until there are enough again; else -1."""
    _allowed = Held[int](np.int64)
    """The updates that `_learn` is to make."""

    def update(self, ctx: Context, batch: Batch) -> Batch | None:
        """Takes one learning step on a minibatch. It is compiled, and so works on tensors.

        Args:
            ctx: The `Context`, which gives the step's count and its random draws.
            batch: `obs`, `action` and `next_obs`, each `(B, ...)`; `reward` and `discount`, `(B,)`;
                and the extras. A prioritised replay adds `weight`, `(B,)`.

        Returns:
            Metrics by name. A prioritised replay needs `td_error`, `(B,)`, among them.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an update(self, ctx, batch).")

    def fit(
        self,
        data: Data,
        updates: int,
        *,
        run_dir: PathLike | None = None,
        eval_env: Environment | None = None,
        callbacks: Callbacks = (),
        **options: Any,
    ) -> Self:
        """Puts recorded steps into the replay, once, and learns from it without acting.

        Args:
            data: As for `imitate`, but also with `reward`, `next_obs` and `terminated`.
            updates: How many more updates to make.
            run_dir, eval_env, callbacks, **options: As for `train`, but they count updates.

        Returns:
            The agent.
        """
        super()._before_training()
        self._require_no_statistics("fit", OBSERVATIONS, REWARDS)
        request = Request(run_dir, eval_env, callbacks, options)
        checks.integer("updates", updates, at_least=0)
        extras, infos = self._registry.extras, self._registry.keeps_infos
        steps = datasets.read(
            data, self.spec, self.policy.dtype, extras, outcomes=True, with_infos=infos
        )
        with self._trainer.alone():
            with self._trainer.step_lock:
                self._take_data(steps)
                self._registry.explorer.is_primed |= updates > 0
            name = datasets.name_of(data)
            run_offline(self._trainer, self._learn_offline, updates, request, name)
        return self

    def _take_data(self, steps: State) -> None:
        size, key = len(steps["action"]), datasets.digest(steps)
        capacity = getattr(self.replay, "capacity", math.inf)
        if size > capacity:
            raise InvalidInputError(
                f"The data has {size:,} steps, but replay_capacity is {capacity:,}. Raise that."
            )
        self._intake.catch_up(self.replay)
        since = self._intake.count - self._fitted_at.get(key, -math.inf)
        held = len(self.replay)
        is_counted = self._intake.is_exact and key in self._fitted_at
        if key in self._fitted and (since <= held or (not is_counted and size <= held < capacity)):
            return
        format, extras = self.policy.observation_format, self._registry.extras
        obs, next_obs = (format.split(steps[name]) for name in ("obs", "next_obs"))
        outcomes = steps["reward"], steps["terminated"], steps["is_last"]
        named = {column.name: steps[column.name] for column in extras}
        taken = Transitions(
            obs, next_obs, steps["action"], *outcomes, np.full(size, RECORDED), named
        )
        if hindsight := getattr(self.replay, "hindsight", None):
            taken.infos = steps["info"].tolist()
            hindsight.tried_on(step for _, step in taken.each(format))
        for env, step in taken.each(format):
            self._store(step, env)
        if self._normalizer is not None:
            for first in range(0, size, _ROWS_AT_ONCE):
                self._normalizer.update(take(steps["obs"], slice(first, first + _ROWS_AT_ONCE)))
        if self._rewards is not None:
            self._rewards.observe_series(RECORDED, *outcomes)
        self._fitted = [*self._fitted, key]
        self._fitted_at[key], self._refilled = self._intake.count, -1
        self._intake.skip(size)

    def _learn_offline(self, updates: int) -> Metrics:
        self._driver.catch_up()
        self._driver.follow_schedules()
        with getattr(self.replay, "timeless", contextlib.nullcontext)():
            if not self._is_prioritized:
                return self._update_from_replay(updates)
            # Priorities change between blocks, so a result would depend on where those end.
            return [self._update_from_replay(1) for _ in range(updates)][-1]

    def _complete(self, builder: Builder) -> None:
        config, extras, space = self.config, self._registry.extras, self.spec.action_space
        if self.policy.mask_field is not None:
            extras.append(Mask(space, NEXT_MASK))
        self._registry.takes_any_action = True
        self._normalizer, self._rewards = self._registry.normalizer, self._registry.rewards
        if config.warmup == "random":
            self._registry.explorer.random_steps = config.warmup_steps
            if is_continuous(space):
                builder.action_bounds()
        replay, _ = self._registry.asked.get("replay") or (builder.replay(), True)
        self.replay = vars(self).get("replay", replay)  # another one is refused
        self._keys = ("obs", "action", "reward", "next_obs", "discount", *(x.name for x in extras))
        if reserve := getattr(replay, "reserve", None):
            named = {"extras": self._keys[5:]} if extras else {}
            reserve(blank_batch(self.policy, (), extras), **named)
        self._as_success = None
        if config.hindsight:
            hindsight = add_hindsight(builder, replay, self._trainer.source, config.hindsight)
            self._as_success, self._registry.keeps_infos = hindsight.as_success, True
        builder.check_rows("batch_size", config.batch_size)

        self._is_prioritized = hasattr(replay, "update_priorities")
        self._guide = CloningRegularizer(self.policy, config.guided_updates, builder.seed("guide"))
        self._step = builder.compile(
            "step", self._whole_update, repeat=True, seed=builder.seed("update")
        )
        self._step.__name__ = f"{type(self).__name__}.update"
        self._learn, self._is_prepared = Routine(self._make_updates), False
        self._schedule = ArrayRoutine(self._let_updates_fall_due)
        self._registry.routines.append(self._learn)
        self._steps_in_block, self._updates_due, self._refilled, self._allowed = 0, 0.0, -1, 0
        self._fitted = []
        """The digests of the recorded data in the replay."""
        self._fitted_at: dict[str, int] = {}
        """How many steps had entered it before each, which tells when they begin to drop out."""
        self._intake = ReplayWatcher(self.replay, self._normalizer, self._rewards)
        if builder.is_loading:  # the checkpoint says what its statistics lack
            self._intake.skip(0)
        self._intake.catch_up(self.replay)
        self._registry.catch_ups.append(lambda: self._intake.catch_up(self.replay))
        builder.remember("_steps_in_block", "_updates_due", "_refilled", "_fitted", "_fitted_at")
        builder.remember("_intake", "_guide")
        if config.averaged_updates:
            self._average = PolicyAverage(
                self.policy, config.averaged_updates, self._trainer.step_lock
            )
            self._registry.catch_ups.append(self._average.catch_up)
            builder.remember("_average")
        blocks_at_once = max(config.n_envs // config.update_every, 1)
        wanted = int(blocks_at_once * config.update_every * config.updates_per_step + _SLACK)
        row_bytes = 2 * self.policy.observation_format.nbytes + sum(x.nbytes for x in extras)
        fitting = _MAX_BLOCK_BYTES // (config.batch_size * row_bytes)
        self._block = max(1, min(wanted, fitting, _MAX_BLOCK))

    def _whole_update(self, ctx: Context, batch: Batch, shown: Batch | None = None) -> Batch:
        def update() -> Batch:
            return self._registry.metrics.held(
                ctx, named_metrics(self.update(ctx, batch)), self.policy.params.device
            )

        metrics = update() if shown is None else self._guide.blend(update, shown)
        if self._average is not None:
            self._average.follow(ctx.count)
        if self._is_prioritized and "weight" in batch and "td_error" not in metrics:
            raise InvalidInputError(
                f"A prioritised replay needs {type(self).__name__}.update to return td_error, one "
                "for each row. Return that among the metrics, or pass replay_priority=0."
            )
        return metrics

    def _run_block(self, batch: Batch) -> Batch:
        shown = self._guide.sample(batch["reward"].shape[:2])
        return self._step(batch) if shown is None else self._step(batch, shown)

    def _start_from_policy(self, demonstrations: Batch) -> None:
        super()._start_from_policy(demonstrations)
        self._guide.begin(demonstrations)
        self._is_prepared = False

    def _before_training(self) -> None:
        super()._before_training()
        if self._is_prioritized and not self._is_prepared:  # finds a missing td_error in time
            self.prepare_learning()

    @traceable
    def take_steps(self, steps: Transitions) -> None:
        recording.fixed(self, "replay", "config")
        recording.require_traceable(self.replay, "add")
        replay, format, new = self.replay, self.policy.observation_format, steps.count
        is_plain = isinstance(replay, ReplayBuffer) and recording.is_traceable(replay, "add")
        if is_plain and cast(ReplayBuffer, replay).append(steps, format):
            self._intake.add(new)
        else:
            recording.on_host("its replay takes the steps one at a time, as hindsight needs")
            self._intake.catch_up(replay)
            for env, step in steps.present().each(format):
                self._store(step, env)
            self._intake.skip(new)
        if self._normalizer is not None:
            self._normalizer.observe_rows(steps.worker != ABSENT, *steps.obs)
        self._schedule(as_array(new), as_array(self._stored()))

    def _let_updates_fall_due(self, new: np.ndarray, stored: np.ndarray) -> None:
        config = self.config
        recording.fixed(self, "config")
        recording.fixed(self, "_fitted")
        recording.fixed(self._guide, "has_begun")
        warmup = 0 if self._fitted else config.warmup_steps
        if self._guide.has_begun:  # the critics are to learn while the policy is held
            warmup = min(warmup, config.batch_size)
        counted = np.maximum(np.minimum(new, self.steps + new - warmup), 0) * (self._refilled < 0)
        total, every = self._steps_in_block + counted, config.update_every
        self._steps_in_block = total % every
        self._updates_due += total // every * (every * config.updates_per_step)

        enough = min(max(config.warmup_steps, config.batch_size), config.replay_capacity)
        refilled = self._refilled + new
        is_short = (self._refilled >= 0) & (refilled < enough) & (stored < enough)
        self._refilled = np.where(is_short, refilled, -1)

    def _stored(self) -> int:
        recording.require_traceable(self.replay, "__len__")
        return cast(ReplayBuffer, self.replay).size if recording.current() else len(self.replay)

    def _store(self, step: Step, env: int) -> None:
        success = None if self._as_success is None else self._as_success(step)
        self.replay.add(step, env)
        # The statistics must cover relabelled steps too, whose goals and rewards may be others.
        if success and self._normalizer is not None:
            self._normalizer.observe(success["obs"])
        if success and self._rewards is not None:
            ends = [success["terminated"]]
            self._rewards.observe_series(RELABELLED, [success["reward"]], ends, ends)

    def cut_episodes(self, env: int | None) -> None:
        if hasattr(self.replay, "end_episode"):
            self._intake.catch_up(self.replay)
            self.replay.end_episode(env)  # which may pass on steps that it has held
            self._intake.skip(0)

    @traceable
    def is_due(self) -> bool:
        return self._updates_due + _SLACK >= 1

    def waits_for(self) -> str:
        if not self.config.updates_per_step:
            return "updates_per_step is 0"
        return f"the first block follows warmup_steps={self.config.warmup_steps:,}"

    @traceable
    def learn_due(self, limit: int | None) -> Metrics:
        """The updates that fall due while the replay is empty are dropped."""
        recording.fixed(self, "replay", "config")
        due, has_steps = (self._updates_due + _SLACK) // 1, self._stored() > 0
        patience = self.config.warmup_steps + _PATIENCE * self.config.n_envs
        count = np.where(has_steps, np.minimum(due, limit or math.inf), due)
        recording.fail_on((self._stored() == 0) & (self.steps > patience), self._explain_emptiness)
        self._updates_due -= count
        return self._update_from_replay(count * has_steps)

    def _explain_emptiness(self, status: int) -> Exception:
        return UsageError(
            f"Nothing can be learned: the replay is still empty at step {self.steps:,}, as when "
            "it holds steps until an episode ends. Give the environment a time limit, or use a "
            "replay that takes steps as they come."
        )

    def _update_from_replay(self, count: ArrayLike) -> Metrics:
        self._allowed = count
        self._learn()
        return self._registry.metrics.take()

    def _make_updates(self) -> None:
        """In whole blocks, and the rest one at a time, so that every shape is known beforehand."""
        recording.fixed(self, "replay", "config")
        methods = ["sample", "update_priorities"] if self._is_prioritized else ["sample"]
        recording.require_traceable(self.replay, *methods)
        self._guide.require_no_tracing()
        if not self._is_prepared:  # one program for all block lengths, so a resumed run has it too
            with recording.into(None):
                self.prepare_learning()
        for size in dict.fromkeys((self._block, 1)):
            recording.repeat(
                functools.partial(self._fits, size), functools.partial(self._update_block, size)
            )

    def _fits(self, size: int) -> bool:
        return (self._allowed >= size) & (not 0 < self._guide.remaining < size)

    def _update_block(self, size: int) -> None:
        config = self.config
        batch = self.replay.sample(
            config.batch_size, blocks=size, gamma=config.gamma, n_step=config.n_step
        )
        metrics = self._run_block(self._ordered(batch))
        self.updates += size
        self._allowed -= size
        errors = metrics.pop("td_error", None)
        self._registry.metrics.put(last_values(metrics))
        if self._is_prioritized:
            self.replay.update_priorities(batch["index"], errors)  # type: ignore[attr-defined]

    def learn_batch(self, batch: Batch) -> Metrics:
        optional = ("terminated", "truncated", "is_last", "discount", "weight", "index")
        batch = checked_batch(self.policy, batch, self._keys[:4], optional, self._registry.extras)
        if "discount" not in batch:
            if "terminated" not in batch:
                raise InvalidInputError("learn needs terminated, or discount.")
            batch["discount"] = self.config.gamma * ~batch["terminated"]
        if len(batch["reward"]) == self.config.batch_size and not self._is_prepared:
            self.prepare_learning()
        if self._normalizer is not None:
            self._normalizer.update(batch["obs"])
        if self._rewards is not None and not self.steps:  # rows in no order: each is a return
            ends = batch["discount"] == 0
            self._rewards.observe_series(0, batch["reward"], ends, np.ones_like(ends))
        metrics = self._run_block(take(self._ordered(batch), None))
        self.updates += 1
        metrics.pop("td_error", None)
        return last_values(metrics)

    def prepare_learning(self) -> None:
        rows = (self._block, self.config.batch_size)
        blank = blank_batch(self.policy, rows, self._registry.extras)
        names = ["reward", "discount", "weight"] if self._is_prioritized else ["reward", "discount"]
        blank |= dict.fromkeys(names, np.zeros(rows, np.float32))
        batch = self._ordered(blank | {"next_obs": blank["obs"]})
        self._step.prepare(batch)
        if (shown := self._guide.blank(rows)) is not None:
            self._step.prepare(batch, shown)
        self._is_prepared = True

    def worker_steps(self) -> int:
        return max(super().worker_steps(), self.config.update_every // self.config.n_envs)

    def _ordered(self, batch: Batch) -> Batch:
        """What an update reads, always in one order so that it is compiled once."""
        if missing := [key for key in self._keys if key not in batch]:
            raise InvalidInputError(f"The replay's batches lack {', '.join(missing)}.")
        batch = {key: batch[key] for key in (*self._keys, "weight") if key in batch}
        if self._rewards is not None:
            batch["reward"] = as_array(batch["reward"], np.float64) / self.reward_scale
        return batch
