"""A sweep's directory: `sweep.json`, and a run directory for each trial."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from symrl.checkpoint import files, migrations
from symrl.errors import StorageError
from symrl.experiments import planning, running
from symrl.plots import curves
from symrl.sweeps.grid import Sweep
from symrl.training.run_directory import RECORD as RUN_RECORD
from symrl.training.run_directory import RunDirectory
from symrl.utils.types import State

FORMAT, VERSION = "symrl-sweep", 1
RECORD, DRAWS, LOCK, LOG = "sweep.json", "draws.json", "sweep.lock", "output.log"


@contextlib.contextmanager
def claim(path: Path, sweep: Sweep) -> Iterator[State]:
    """Yields the identity as it was stored when the sweep began.

    How far each trial has come is in its run alone, so no kill can leave the two at odds.
    """
    _check(path, sweep)  # before the lock's file is put into what may be someone else's directory
    with _locked(path):
        if (stored := _check(path, sweep)) is None:
            files.write_json(
                path / RECORD, {"format": FORMAT, "version": VERSION, "sweep": sweep.identity}
            )
        try:
            yield stored or sweep.identity
        except Exception:
            runs = [RunDirectory(path / name) for name in sweep.trials]
            if (runs or not (path / DRAWS).exists()) and not any(x.checkpoints() for x in runs):
                _take_back(path, runs)
            raise


def runs_of(path: Path, trials: Mapping[str, State]) -> dict[str, RunDirectory]:
    """By name. It makes those that are missing."""
    runs = {name: RunDirectory(path / name) for name in trials}
    for run, record in zip(runs.values(), trials.values(), strict=True):
        if not run.record:
            # A trial's own progress goes to its log, whatever the terminal is to show.
            run.create(**record | {"options": record["options"] | {"progress": True}})
    return runs


def read_trial(path: Path, steps: int) -> curves.Run:
    """Without what `symrl resume` may have added beyond the sweep's `steps`."""
    run = curves.read_run(path)
    logged = run.points("steps", "steps")[:, 0]
    beyond = {*logged[logged >= steps].tolist()}
    beyond -= {min(beyond, default=0)}  # the row at which it ended, as vector steps overshoot
    return dataclasses.replace(run, rows=[x for x in run.rows if x.get("steps") not in beyond])


def _check(path: Path, sweep: Sweep) -> State | None:
    """Returns the stored identity, if there is one. The sweep then keeps its defaults."""
    file = path / RECORD
    with files.writing(path):
        names = files.names_in(path)
    if RECORD not in names:
        if names - {LOCK, RECORD + files.PARTIAL}:
            raise StorageError(f"{path} is not empty. Give the sweep a directory of its own.")
        return None
    record = files.read_record(file, FORMAT, VERSION)
    if not isinstance(record.get("sweep"), dict):
        raise StorageError(f"{file} is damaged: it describes no sweep.")
    kind = planning.config_of(sweep.identity["algo"])
    stored = {"wrappers": [], "ranges": {}} | record["sweep"]
    if stored.get("algo") == sweep.identity["algo"]:
        stored |= migrations.with_former_options(kind.completed(stored), kind.options())
    unstated = _unstated(path, sweep) & stored.keys()
    sweep.keep_defaults({k: stored[k] for k in unstated if stored[k] != sweep.identity[k]})
    present = sweep.identity | sweep.defaults
    # By the stored names, so that an option that symrl has gained since is no difference.
    for name, value in stored.items():
        old, new = (json.dumps(one, sort_keys=True) for one in (value, present.get(name)))
        if old != new:
            raise StorageError(
                f"{path} holds another sweep: its {name} is {old:.200}, not {new:.200}. "
                "Repeat that sweep's command to go on with it, or choose a new directory."
            )
    return record["sweep"]


def _unstated(path: Path, sweep: Sweep) -> set[str]:
    """The agent's options that both this command and the sweep's first one leave to defaults."""
    found = (path.glob(f"{setting}seed-*/{RUN_RECORD}") for setting in ("", "*/"))
    if (file := next(itertools.chain(*found), None)) is None:
        return set()
    example, first = sweep.examples[-1], RunDirectory(file.parent).record
    options = {*example["launch"]["config"]}
    return options - {*example["stated"], *first.get("stated", options)}


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = files.lock_at(path / LOCK)
    with files.writing(path):
        path.mkdir(parents=True, exist_ok=True)
    files.acquire(lock, f"Another process is running the sweep in {path}.")
    try:
        yield
    finally:
        lock.release()


def _take_back(path: Path, runs: list[RunDirectory]) -> None:
    """Frees the directory of a sweep that never trained, for the corrected command."""
    with contextlib.suppress(OSError):
        for run in runs:
            (run.path / LOG).unlink(missing_ok=True)
            running.remove(run, [run.path, run.path.parent])
        if files.names_in(path) <= {RECORD, DRAWS, LOCK}:
            (path / DRAWS).unlink(missing_ok=True)
            (path / RECORD).unlink()
            (path / LOCK).unlink()
