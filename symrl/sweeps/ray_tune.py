"""Runs trials on Ray Tune, reports on them, and lets them save before it stops."""

import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from ray import tune
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from symrl.checkpoint import files
from symrl.distributed import cluster
from symrl.errors import StorageError, UsageError
from symrl.sweeps import directory
from symrl.sweeps.search import Search
from symrl.sweeps.trial import Trial, surroundings
from symrl.training.interrupts import Interrupts
from symrl.training.logs import read_metrics
from symrl.training.progress import Progress
from symrl.training.run_directory import RunDirectory

_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's would kill trials before they have saved
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # each run has its own metrics
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even when told to be silent
}


class Queue(tune.search.Searcher):
    """Hands Tune the `runs` below `root`, and then the `undrawn` trials of a search."""

    def __init__(
        self, root: Path, runs: Mapping[str, RunDirectory], search: Search | None, undrawn: int
    ) -> None:
        super().__init__()
        self.runs, self.search, self.size = dict(runs), search, len(runs) + undrawn
        self._names = self._in_turn(root)

    def suggest(self, trial_id: str) -> dict[str, object]:
        return {"name": next(self._names), "bars": self.search.bars() if self.search else []}

    def on_trial_complete(self, trial_id: str, result: object = None, error: bool = False) -> None:
        """The runs themselves say how they went."""

    def save(self, checkpoint_path: str) -> None:
        """Nor is there anything else to keep."""
        Path(checkpoint_path).touch()

    def _in_turn(self, root: Path) -> Iterator[str]:
        yield from [*self.runs]
        for setting in self.search or ():
            self.runs |= directory.runs_of(root, setting.trials)
            yield from setting.trials


def run(
    root: Path,
    queue: Queue,
    *,
    steps: int,
    envs: Sequence[str],
    parallel: int | None,
    gpu: bool,
    allow_import: bool,
    progress: bool,
) -> None:
    """Trains each trial of the queue for `steps`, or until it is stopped or fails."""
    caller = surroundings(envs)
    ray, root = cluster.connect(), root.resolve()
    if gpu and not ray.cluster_resources().get("GPU"):
        raise UsageError("The trials are to use a GPU, but Ray has none. Use --device cpu.")
    with _scratch(root / ".tune") as stop_file:
        _require_shared(ray, root, stop_file)
        with (
            Interrupts() as interrupts,
            contextlib.closing(_Monitor(queue, steps, interrupts, stop_file, progress)) as monitor,
            cluster.environment(_ENVIRONMENT),
            contextlib.redirect_stdout(sys.stderr),  # Ray prints its complaints as output
            contextlib.suppress(_Stopped),
        ):
            tune.run(
                Trial,
                config={
                    "root": str(root),
                    **caller,
                    "stop_file": str(stop_file),
                    "allow_import": allow_import,
                    "gpu": gpu,
                },
                resources_per_trial={"cpu": 1, "gpu": int(gpu)},
                search_alg=queue,
                num_samples=queue.size,
                reuse_actors=True,  # starting TensorFlow takes longer than a small trial
                max_concurrent_trials=parallel
                or max(int(ray.cluster_resources().get("CPU", 1)), 1),
                storage_path=str(stop_file.parent),
                trial_dirname_creator=lambda trial: trial.trial_id,
                callbacks=[monitor],
                raise_on_failed_trial=False,
                verbose=0,
            )


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """An empty file of a new name, in a folder for Tune's own state, which is never read back."""
    file = folder / secrets.token_hex(8)
    with files.writing(folder):
        folder.mkdir(exist_ok=True)
        file.touch()
    try:
        yield file
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _require_shared(ray: ModuleType, root: Path, file: Path) -> None:
    sees = ray.remote(num_cpus=0)(lambda path: os.access(path, os.W_OK))
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = ray.get([sees.options(scheduling_strategy=at).remote(str(file)) for at in places])
    blind = [node["NodeManagerAddress"] for node, ok in zip(nodes, answers, strict=True) if not ok]
    if blind:
        raise StorageError(
            f"On a cluster, {root} must be on a shared file system, at the same path on every "
            f"node. These nodes do not see it, or cannot write to it: {', '.join(blind)}."
        )


class _Stopped(Exception):
    """Leaves Tune's loop, which then releases its actors."""


class _Monitor(tune.Callback):
    def __init__(
        self, queue: Queue, steps: int, interrupts: Interrupts, stop_file: Path, bar: bool
    ) -> None:
        self._queue, self._interrupts, self._stop_file = queue, interrupts, stop_file
        self._running: set[str] = set()
        self._ended = 0
        self._is_stopping = False
        self._steps = {name: max(run.checkpoints(), default=0) for name, run in queue.runs.items()}
        self._target = steps * queue.size
        self._progress = Progress("Sweep", sum(self._steps.values()), self._target, bar)
        self._read_at = time.monotonic()

    def on_trial_start(
        self, iteration: int, trials: object, trial: tune.experiment.Trial, **info: object
    ) -> None:
        if not self._is_stopping:  # a later one ends by itself, with nothing to save
            self._running.add(trial.config["name"])

    def on_trial_complete(
        self, iteration: int, trials: object, trial: tune.experiment.Trial, **info: object
    ) -> None:
        self._end(trial.config["name"], trial.last_result)

    def on_trial_error(
        self, iteration: int, trials: object, trial: tune.experiment.Trial, **info: object
    ) -> None:
        cause = "Its process died or could not start, as Ray reports above."
        self._end(trial.config["name"], {"outcome": "failed", "cause": cause})

    def on_step_end(self, iteration: int, trials: object, **info: object) -> None:
        if self._interrupts.received is not None and not self._is_stopping:
            self._is_stopping = True
            print("Stopping when the trials have saved. Ctrl-C again stops now.", file=sys.stderr)
            with files.writing(self._stop_file):
                self._stop_file.write_text("stop")
        if self._is_stopping and not self._running:
            raise _Stopped
        if time.monotonic() >= max(self._progress.due, self._read_at + 2):
            self._read_at, before = time.monotonic(), dict(self._steps)
            for name in self._running:
                self._read(name)
            if self._steps != before:
                self._progress.show(sum(self._steps.values()), {})

    def close(self) -> None:
        self._progress.close(sum(self._steps.values()), {})

    def _read(self, name: str) -> None:
        run = self._queue.runs[name]
        with contextlib.suppress(StorageError, IndexError):
            steps = int(read_metrics(run.metrics)[-1]["steps"])
            self._steps[name] = min(steps, run.record["target_steps"])

    def _end(self, name: str, result: Mapping[str, object]) -> None:
        self._running.discard(name)
        self._read(name)
        if result["outcome"] == "was stopped early":
            self._steps[name] = self._target // self._queue.size
        if result["outcome"] == "failed" and self._queue.search is not None:
            self._queue.search.failed.add(name)
        if result["outcome"] != "stopped":
            self._ended += 1
            ending = f": {result['cause']}" if "cause" in result else "."
            count = f"[{self._ended}/{self._queue.size}]"
            print(f"{count} {name} {result['outcome']}{ending}", file=sys.stderr)
