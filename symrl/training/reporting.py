"""What happens every so many steps: evaluation, metrics, callbacks and checkpoints."""

import contextlib
import dataclasses
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from symrl.checkpoint import checkpoints, files
from symrl.checkpoint.classes import names_a_module
from symrl.configs import RunOptions
from symrl.envs.sources import Environment
from symrl.errors import InvalidInputError, StorageError
from symrl.experience.collectors.base import Episode
from symrl.training.counts import Counts
from symrl.training.driver import Driver
from symrl.training.evaluation import Evaluation, mean_info, success_rate
from symrl.training.logs import CsvLog, TensorBoardLog
from symrl.training.run_directory import RunDirectory
from symrl.training.step_callbacks import StepCallback, StepCallbacks, metrics_in, says_stop
from symrl.utils import checks
from symrl.utils.types import State

Callback = Callable[[Any, dict[str, float]], Any]
"""Called with the agent and each row of metrics. True stops the training; a dict adds metrics."""
Callbacks = Iterable[Callback] | Callback

# Without these, a run that goes on would lose checkpoints, or leave `best` behind.
_KEPT_OPTIONS = ("keep_checkpoints", "eval_every", "eval_episodes", "eval_in_place")
_CHECKPOINT_EVERY, _MAX_INFO_NAMES = 50_000, 100


class Request:
    """What `train` or `fit` is told, beside how long."""

    def __init__(
        self,
        run_dir: files.PathLike | None,
        eval_env: Environment | None,
        callbacks: Callbacks,
        options: Mapping[str, object],
        on_step: StepCallback | None = None,
        on_episode: StepCallback | None = None,
    ) -> None:
        self.run_dir, self.eval_env = run_dir, eval_env
        is_watched = on_step is not None or on_episode is not None
        self.step_callbacks = StepCallbacks(on_step, on_episode) if is_watched else None
        earlier = {} if run_dir is None else RunDirectory(run_dir).record
        kept = {k: x for k, x in earlier.get("options", {}).items() if k in _KEPT_OPTIONS}
        if eval_env is not None:
            kept.pop("eval_in_place", None)
        elif (kept | dict(options)).get("eval_every") and not options.get("eval_in_place"):
            self.eval_env = eval_env = _named(earlier.get("eval_env"))
        self.settings = settings = RunOptions.from_keywords(kept | dict(options))
        if settings.eval_in_place and eval_env is not None:
            raise InvalidInputError("eval_in_place contradicts eval_env. Leave one of them out.")
        evaluates = (
            eval_env is not None or settings.target_return is not None or settings.eval_in_place
        )
        if evaluates and settings.eval_every is None:
            self.settings = dataclasses.replace(settings, eval_every=5000)
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, self.callbacks)):
            raise InvalidInputError("callbacks must be functions (agent, metrics).")
        if run_dir is None and (settings.checkpoint_every or settings.tensorboard):
            raise InvalidInputError("checkpoint_every and tensorboard need a run_dir to write to.")
        if settings.tensorboard:
            checks.optional_module("tensorboard", extra="tensorboard")


def _named(env: object) -> str | None:
    """A record's id of an environment, unless making it would import a module."""
    if not isinstance(env, str):
        return None
    return None if names_a_module(env) and env.partition(":")[0] not in sys.modules else env


class Reporter:
    """Serves one call of `train`. The loop calls `report` whenever its steps reach `due`."""

    def __init__(
        self,
        driver: Driver,
        counts: Counts,
        request: Request,
        evaluate: Callable[[], Evaluation],
        can_evaluate: Callable[[], bool],
        task: Callable[[], State],
        has_reward_wrappers: Callable[[], bool],
        target: int,
    ) -> None:
        """`task` and `has_reward_wrappers` describe the environment that `evaluate` plays in."""
        self._has_reward_wrappers = has_reward_wrappers
        options, run_dir, self._callbacks = request.settings, request.run_dir, request.callbacks
        self._driver, self._counts, self.step_callbacks = driver, counts, request.step_callbacks
        self.options, self._evaluate, self._task = options, evaluate, task
        self._can_evaluate, self.is_postponed = can_evaluate, False
        """Whether an evaluation waits for its environment."""
        self._run = None if run_dir is None else RunDirectory(run_dir)
        self._eval_env, self._target = request.eval_env, target
        self._logs: list[CsvLog | TensorBoardLog] = []
        self._episodes: list[Episode] = []
        self.note_episode = self._episodes.append
        self.metrics: Mapping[str, float] = {}
        self.evaluation: Evaluation | None = None
        self.wants_stop = False
        self._has_begun = self._owes_evaluation = False
        self._info_names: dict[str, None] = {}
        self._clock = time.monotonic()
        self._last_row = (counts.steps, counts.seconds)
        self._periods = {
            "log": options.log_every,
            "evaluate": options.eval_every,
            "save": self._run and (options.checkpoint_every or _CHECKPOINT_EVERY),
        }
        self._saved_at: int | None = None
        self._schedule()

    @property
    def scores(self) -> dict[str, float]:
        """Of the latest evaluation."""
        return {} if self.evaluation is None else {"eval": self.evaluation.mean}

    def begin(self, identity: str, **record: object) -> None:
        run, steps = self._run, self._counts.steps
        if run is None:
            return
        is_id = isinstance(self._eval_env, str | None)
        run.claim(
            identity,
            steps,
            target_steps=self._target,
            options=dataclasses.asdict(self.options),
            eval_env=self._eval_env if is_id else False,  # False: one that a file cannot hold
            stopped_at=None,
            **record,
        )
        if not run.checkpoints():
            self._save()
        run.update(identity=identity)
        self._logs.append(CsvLog(run.metrics, steps))
        if self.options.tensorboard:
            self._logs.append(TensorBoardLog(run.path / "tensorboard", steps))
        self._has_begun = True
        if run.record.get("unreported") == steps and self.options.eval_every:
            self._report_evaluation()
        run.update(unreported=None)

    def report(self) -> None:
        if self.step_callbacks is not None:
            self.wants_stop |= self.step_callbacks.tell(self._driver.agent)
        due = {task for task, steps in self._next.items() if self._counts.steps >= steps}
        self._schedule()
        self.is_postponed |= "evaluate" in due
        if self.is_postponed and self._can_evaluate():
            self._report_evaluation()
        elif "log" in due:
            self._write_row({})
        if self._run is not None and self.wants_stop and self._counts.steps < self._target:
            self._run.update(stopped_at=self._counts.steps)  # before the checkpoint that ends it
        if "save" in due:
            self._save()

    def note_curriculum(self) -> None:
        """A resume without the callbacks would be another run."""
        if self._run is not None and not self._run.record.get("has_curriculum"):
            self._run.update(has_curriculum=True)

    def finish(self, interrupted: bool) -> None:
        if self.is_postponed and not interrupted:
            self._report_evaluation()
            self._saved_at = None
        if self._counts.steps > self._last_row[0]:
            self._write_row({})
        self._tick()
        if self._run is not None:
            if self.is_postponed:  # a resume makes up for it
                self._run.update(unreported=self._counts.steps)
            if self._saved_at != self._counts.steps:
                self._save()
            if interrupted:
                self._say_how_to_resume()

    def rescue(self) -> None:
        """Saves after an error, without hiding that error behind a failure to save."""
        if self._has_begun:
            with contextlib.suppress(StorageError):
                if self._run is not None and self._owes_evaluation:  # a resume makes up for it
                    self._run.update(unreported=self._counts.steps)
                self._save()
                self._say_how_to_resume()

    def close(self) -> None:
        for log in self._logs:
            log.close()
        if self._run is not None:
            self._run.release()

    def _schedule(self) -> None:
        """Periods count from the start of the run, so that a resumed run keeps them."""
        steps = self._counts.steps
        self._next = {
            task: (steps // n + 1) * n for task, n in self._periods.items() if isinstance(n, int)
        }
        self.due = min(self._next.values())

    def _tick(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self._counts.seconds += self._clock - before

    def _report_evaluation(self) -> None:
        self._owes_evaluation, self.is_postponed = True, False
        self.evaluation = result = self._evaluate()
        run, goal = self._run, self.options.target_return
        if run is not None and result.mean > self._score_to_beat(run):
            if self._driver.can_save:
                self._driver.save(run.best, False)
            run.update(
                best_return=result.mean, best_steps=self._counts.steps, best_task=self._task()
            )
        self.wants_stop |= goal is not None and result.mean >= goal
        info = self._columns("eval_info/", result.info)
        if result.success_rate is not None:
            info = {"eval_success_rate": result.success_rate} | info
        self._write_row({"eval_return": result.mean, "eval_std": result.std, **info})

    def _score_to_beat(self, run: RunDirectory) -> float:
        """One from another task counts for nothing. The policy that made it is set aside."""
        if "best_return" not in run.record:
            return -np.inf
        if run.record.get("best_task") == self._task() or self._is_task_of_unlabelled_best(run):
            return float(run.record["best_return"])
        if run.best.exists():
            with files.writing(run.best):
                run.best.rename(f"{run.best}_step_{run.record['best_steps']:010d}")
        return -np.inf

    def _is_task_of_unlabelled_best(self, run: RunDirectory) -> bool:
        """Release 0.2 recorded no task, and took its returns outside all wrappers."""
        if "best_task" in run.record or not checkpoints.exists(run.best):
            return False
        best = checkpoints.read(run.best, None)
        is_same = self._eval_env is not None or best["env"] in (None, self._task()["env"])
        return is_same and not (best["wrappers"] or self._has_reward_wrappers())

    def _columns(self, prefix: str, info: Mapping[str, float]) -> dict[str, float]:
        """Each new column rewrites the file, so their number is limited."""
        known, new = self._info_names, [key for key in info if key not in self._info_names]
        if len(new) > (room := _MAX_INFO_NAMES - len(known)):
            message = f"Only the first {_MAX_INFO_NAMES} names from infos and callbacks are logged."
            warnings.warn(message, stacklevel=2)
        known |= dict.fromkeys(new[:room])
        return {prefix + key: value for key, value in info.items() if key in known}

    def _write_row(self, evaluated: dict[str, float]) -> None:
        counts, episodes = self._counts, self._episodes
        self._tick()
        steps, seconds = self._last_row
        row: dict[str, float] = {
            "steps": counts.steps,
            "episodes": counts.episodes,
            "seconds": round(counts.seconds, 3),
            "steps_per_second": round(
                (counts.steps - steps) / max(counts.seconds - seconds, 1e-9), 1
            ),
        }
        if episodes:
            row["episode_return"] = float(np.mean([episode.total_reward for episode in episodes]))
            row["episode_length"] = float(np.mean([episode.length for episode in episodes]))
        if (rate := success_rate(episodes)) is not None:
            row["success_rate"] = rate
        row |= evaluated
        row |= {str(k): float(np.mean(v)) for k, v in self.metrics.items() if k not in row}
        row |= self._columns("info/", mean_info(episodes))
        episodes.clear()
        self.metrics, self._last_row = {}, (counts.steps, counts.seconds)
        try:
            row |= self._added(
                row, self.step_callbacks.take_metrics() if self.step_callbacks else {}
            )
            for callback in self._callbacks:
                answer = callback(self._driver.agent, given := dict(row))
                self.wants_stop |= says_stop(answer)
                new = {name: x for name, x in given.items() if name not in row}
                row |= self._added(row, metrics_in(new) | metrics_in(answer))
        finally:
            for log in self._logs:
                log.write(row)
            self._owes_evaluation = False

    def _added(self, row: dict[str, float], own: dict[str, float]) -> dict[str, float]:
        """A callback's metrics. One with a name that is taken gets `callback/` in front."""
        new = {k: x for k, x in own.items() if row.get(k) != x}
        return self._columns("", {"callback/" * (k in row) + k: x for k, x in new.items()})

    def _save(self) -> None:
        assert self._run is not None
        self._tick()
        steps = self._counts.steps
        path = self._run.checkpoint_path(steps)
        if self._driver.can_save:
            self._driver.save(path, self.options.save_replay)
            self._saved_at = steps
            self._run.prune(self.options.keep_checkpoints)

    def _say_how_to_resume(self) -> None:
        if self._run is not None and self._saved_at is not None:
            advice = self._driver.advise(
                str(self._run.path), max(0, self._target - self._saved_at), self._eval_env
            )
            print(f"Stopped and saved at step {self._saved_at:,}. {advice}", file=sys.stderr)
