"""Learning from a replay: the warm-up, and blocks of updates."""

import contextlib
import math
from typing import Any, ClassVar, Self

import numpy as np

from symrl.agents.agent import Agent
from symrl.agents.batches import Batch, blank_batch, checked_batch, last_values, named_metrics, take
from symrl.agents.builder import Builder
from symrl.agents.goals import add_hindsight
from symrl.agents.guide import Guide
from symrl.agents.intake import RECORDED, Intake
from symrl.basics import checks
from symrl.basics.spaces import ActionBounds, is_continuous
from symrl.basics.types import Metrics, State
from symrl.configs import OffPolicyConfig, ReplayConfig
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Context
from symrl.experience import ReplayProtocol
from symrl.experience.environments.collecting import Collector
from symrl.experience.environments.sources import Environment
from symrl.experience.environments.statistics import OBSERVATIONS, REWARDS
from symrl.experience.masks import NEXT_MASK, Mask
from symrl.experience.steps import Step
from symrl.experience.transitions import Transitions
from symrl.storage.files import PathLike
from symrl.training import datasets
from symrl.training.datasets import Data
from symrl.training.offline import run_offline
from symrl.training.reporting import Callbacks, Request

# Longer blocks are split, so that image observations do not take gigabytes.
_MAX_BLOCK_BYTES = 64 * 2**20
_MAX_BLOCK = 256
_RELABELLED = RECORDED - 1
_PATIENCE = 5000  # steps of each environment


class OffPolicyAgent(Agent):
    """Owns a replay and the schedule of updates. Subclasses write `build` and `update`."""

    config_type: ClassVar[type[ReplayConfig]] = OffPolicyConfig
    config: ReplayConfig
    replay: ReplayProtocol
    _intake: Intake
    _refilled: int | None

    def update(self, ctx: Context, batch: Batch) -> Batch | None:
        """One compiled step on a minibatch; returns metrics.

        `batch` has `obs`, `action`, `reward`, `next_obs`, `discount` and the extras. A prioritised
        replay adds `weight`, and needs `td_error`, `(B,)`, among the metrics.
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
        """Puts recorded steps into the replay, once, and makes `updates` more updates from it.

        The other arguments are those of `train`, but count updates. Returns the agent.
        """
        self._require_own_class()
        self._require_rates()
        self._require_no_statistics("fit", OBSERVATIONS, REWARDS)
        request = Request(run_dir, eval_env, callbacks, options)
        checks.integer("updates", updates, at_least=0)
        extras, infos = self._inventory.extras, self._inventory.keeps_infos
        steps = datasets.read(
            data, self.spec, self.policy.dtype, extras, outcomes=True, with_infos=infos
        )
        with self._loop.alone():
            with self._loop.turns:
                self._take_data(steps)
                self._explorer.is_primed |= updates > 0
            name = datasets.name_of(data)
            run_offline(self._loop, self._trainee(), self._learn_offline, updates, request, name)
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
        if key in self._fitted and (since <= held or size <= held < capacity):
            return
        format, extras = self.policy.observation_format, self._inventory.extras
        obs, next_obs = (format.split(steps[name]) for name in ("obs", "next_obs"))
        outcomes = {name: steps[name].tolist() for name in ("reward", "terminated", "is_last")}
        named = {column.name: steps[column.name] for column in extras}
        taken = Transitions(
            obs, steps["action"], next_obs, **outcomes, worker=[RECORDED] * size, extras=named
        )
        if hindsight := getattr(self.replay, "hindsight", None):
            taken.infos = steps["info"].tolist()
            hindsight.tried_on(step for _, step in taken.each(format))
        for env, step in taken.each(format):
            self._store(step, env)
        if self._rewards is not None:
            self._rewards.observe(taken.worker, taken.reward, taken.terminated, taken.is_last)
        self._fitted.append(key)
        self._fitted_at[key], self._refilled = self._intake.count, None
        self._intake.skip(size)

    def _learn_offline(self, updates: int) -> Metrics:
        self._follow_schedules()
        with getattr(self.replay, "timeless", contextlib.nullcontext)():
            if not self._is_prioritized:
                return self._update_from_replay(updates)
            # Priorities change between blocks, so a result would depend on where those end.
            return [self._update_from_replay(1) for _ in range(updates)][-1]

    def _complete(self, builder: Builder) -> None:
        config, extras, space = self.config, self._inventory.extras, self.spec.action_space
        if self.policy.mask_field is not None:
            extras.append(Mask(space, NEXT_MASK))
        self._limits = ActionBounds(space, builder.dtype) if is_continuous(space) else None
        if config.warmup == "random":
            self._explorer.random_steps = config.warmup_steps
            if self._limits is not None:
                builder.action_bounds()
        replay, _ = self._inventory.asked.get("replay") or (builder.replay(), True)
        self.replay = vars(self).get("replay", replay)  # another one is refused
        self._keys = ("obs", "action", "reward", "next_obs", "discount", *(x.name for x in extras))
        if reserve := getattr(replay, "reserve", None):
            named = {"extras": self._keys[5:]} if extras else {}
            reserve(blank_batch(self.policy, (), extras), **named)
        self._as_success = None
        if config.hindsight:
            hindsight = add_hindsight(builder, replay, self._loop.source, config.hindsight)
            self._as_success, self._inventory.keeps_infos = hindsight.as_success, True
        builder.check_rows("batch_size", config.batch_size)

        self._is_prioritized = hasattr(replay, "update_priorities")
        self._guide = Guide(self.policy, config.guided_updates, builder.seed("guide"))
        self._step = builder.compile(
            "step", self._whole_update, repeat=True, seed=builder.seed("update")
        )
        self._step.__name__ = f"{type(self).__name__}.update"
        self._is_prepared = False
        self._steps_in_block, self._updates_due = 0, 0.0
        self._refilled = None
        """The steps since it was loaded without its replay, until there are enough again."""
        self._fitted: list[str] = []
        """The digests of the recorded data in the replay."""
        self._fitted_at: dict[str, int] = {}
        """How many steps had entered it before each, which tells when they begin to drop out."""
        self._intake = Intake(self.replay, self._normalizer, self._rewards)
        if builder.is_loading:  # the checkpoint says what its statistics lack
            self._intake.skip(0)
        self._intake.catch_up(self.replay)
        builder.remember("_steps_in_block", "_updates_due", "_refilled", "_fitted", "_fitted_at")
        builder.remember("_intake", "_guide")
        blocks_at_once = math.ceil(config.n_envs / config.update_every)
        wanted = math.ceil(blocks_at_once * config.update_every * config.updates_per_step)
        row_bytes = 2 * self.policy.observation_format.nbytes + sum(x.nbytes for x in extras)
        fitting = _MAX_BLOCK_BYTES // (config.batch_size * row_bytes)
        self._block = max(1, min(wanted, fitting, _MAX_BLOCK))

    def _whole_update(self, ctx: Context, batch: Batch, shown: Batch | None = None) -> Batch:
        def update() -> Batch:
            return named_metrics(self.update(ctx, batch))

        metrics = update() if shown is None else self._guide.blend(update, shown)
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

    def _open_collector(self) -> Collector:
        if self._is_prioritized and not self._is_prepared:  # finds a missing td_error in time
            self.prepare_learning()
        return super()._open_collector()

    def take_steps(self, steps: Transitions) -> None:
        config, policy, position = self.config, self.policy, self._loop.steps
        warmup = 0 if self._fitted else config.warmup_steps
        if self._guide.has_begun:  # the critics are to learn while the policy is held
            warmup = min(warmup, config.batch_size)
        self._intake.catch_up(self.replay)
        for env, step in steps.each(policy.observation_format):
            self._store(step, env)
            if self._refilled is not None:
                self._refilled += 1
                enough = min(max(config.warmup_steps, config.batch_size), config.replay_capacity)
                if max(self._refilled, len(self.replay)) >= enough:
                    self._refilled = None
            elif position >= warmup:
                self._steps_in_block += 1
                if self._steps_in_block >= config.update_every:
                    self._steps_in_block = 0
                    self._updates_due += config.update_every * config.updates_per_step
            position += 1
        self._intake.skip(len(steps.worker))

    def _store(self, step: Step, env: int) -> None:
        success = None if self._as_success is None else self._as_success(step)
        self.replay.add(step, env)
        if self._normalizer is not None:
            self._normalizer.observe_checked(step["obs"])
        # The statistics must cover relabelled steps too, whose goals and rewards may be others.
        if success and self._normalizer is not None:
            self._normalizer.observe_checked(success["obs"])
        if success and self._rewards is not None:
            is_end = success["terminated"]
            self._rewards.observe([_RELABELLED], [success["reward"]], [is_end], [is_end])

    def cut_episodes(self, env: int | None) -> None:
        if hasattr(self.replay, "end_episode"):
            self._intake.catch_up(self.replay)
            self.replay.end_episode(env)  # which may pass on steps that it has held
            self._intake.skip(0)

    def is_due(self) -> bool:
        return self._updates_due + 1e-9 >= 1  # ten times 0.1 is one update

    def waits_for(self) -> str:
        if not self.config.updates_per_step:
            return "updates_per_step is 0"
        return f"the first block follows warmup_steps={self.config.warmup_steps:,}"

    def learn_due(self, limit: int | None) -> Metrics:
        due = int(self._updates_due + 1e-9)
        if len(self.replay) == 0:
            self._updates_due -= due
            if self.steps > self.config.warmup_steps + _PATIENCE * self.config.n_envs:
                raise UsageError(
                    f"Nothing can be learned: the replay is still empty at step {self.steps:,}, "
                    "as when it holds steps until an episode ends. Give the environment a time "
                    "limit, or use a replay that takes steps as they come."
                )
            return {}
        self._updates_due -= (count := min(due, limit or due))
        return self._update_from_replay(count)

    def _update_from_replay(self, remaining: int) -> Metrics:
        self._intake.catch_up(self.replay)
        if not self._is_prepared:  # one program for all block lengths, so a resumed run has it too
            self.prepare_learning()
        config = self.config
        while remaining:
            blocks = min(remaining, self._block, self._guide.remaining or remaining)
            remaining -= blocks
            batch = self.replay.sample(
                config.batch_size, blocks=blocks, gamma=config.gamma, n_step=config.n_step
            )
            is_ready = self._rewards is None and tuple(batch) == self._keys
            metrics = self._run_block(batch if is_ready else self._ordered(batch))
            self.updates += blocks
            errors = metrics.pop("td_error", None)
            if self._is_prioritized:
                self.replay.update_priorities(batch["index"], errors)  # type: ignore[attr-defined]
        return last_values(metrics)

    def learn_batch(self, batch: Batch) -> Metrics:
        optional = ("terminated", "truncated", "is_last", "discount", "weight", "index")
        batch = checked_batch(self.policy, batch, self._keys[:4], optional, self._inventory.extras)
        if "discount" not in batch:
            if "terminated" not in batch:
                raise InvalidInputError("learn needs terminated, or discount.")
            batch["discount"] = self.config.gamma * ~batch["terminated"]
        if len(batch["reward"]) == self.config.batch_size and not self._is_prepared:
            self.prepare_learning()
        if self._normalizer is not None:
            self._normalizer.update(batch["obs"])
        if self._rewards is not None and not self.steps:  # rows in no order: each is a return
            rows, ends = len(batch["reward"]), (batch["discount"] == 0).tolist()
            self._rewards.observe([0] * rows, batch["reward"].tolist(), ends, [True] * rows)
        metrics = self._run_block(take(self._ordered(batch), None))
        self.updates += 1
        metrics.pop("td_error", None)
        return last_values(metrics)

    def prepare_learning(self) -> None:
        rows = (self._block, self.config.batch_size)
        blank = blank_batch(self.policy, rows, self._inventory.extras)
        names = ["reward", "discount"] + ["weight"] * self._is_prioritized
        blank |= dict.fromkeys(names, np.zeros(rows, np.float32))
        batch = self._ordered(blank | {"next_obs": blank["obs"]})
        self._step.prepare(batch)
        if (shown := self._guide.blank(rows)) is not None:
            self._step.prepare(batch, shown)
        self._is_prepared = True

    def worker_steps(self) -> int:
        return max(super().worker_steps(), self.config.update_every // self.config.n_envs)

    def _stored_action(self, action: np.ndarray, env: int) -> np.ndarray:
        limits = self._limits
        if limits and (abs(action - limits.clip(action)) > 1e-3 * limits.radius + 1e-6).any():
            raise InvalidInputError(f"action must lie in {self.spec.action_space}, got {action}.")
        return action

    def _ordered(self, batch: Batch) -> Batch:
        """What an update reads, always in one order so that it is compiled once."""
        if missing := [key for key in self._keys if key not in batch]:
            raise InvalidInputError(f"The replay's batches lack {', '.join(missing)}.")
        batch = {key: batch[key] for key in (*self._keys, "weight") if key in batch}
        return batch | {"reward": batch["reward"] / self.reward_scale}
