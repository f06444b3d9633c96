"""A sweep's directory: `sweep.json`, and a run directory for each trial."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from symrl.checkpoint import files
from symrl.errors import StorageError
from symrl.experiments import running
from symrl.sweeps.grid import Sweep
from symrl.training.run_directory import RunDirectory
from symrl.utils.types import State

FORMAT, VERSION = "symrl-sweep", 1
RECORD, DRAWS, LOCK, LOG = "sweep.json", "draws.json", "sweep.lock", "output.log"


@contextlib.contextmanager
def claim(path: Path, sweep: Sweep) -> Iterator[None]:
    """How far each trial has come is in its run alone, so no kill can leave the two at odds."""
    _check(path, sweep)  # before the lock's file is put into what may be someone else's directory
    with _locked(path):
        _check(path, sweep)
        files.write_json(
            path / RECORD, {"format": FORMAT, "version": VERSION, "sweep": sweep.identity}
        )
        try:
            yield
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


def _check(path: Path, sweep: Sweep) -> None:
    file = path / RECORD
    with files.writing(path):
        names = files.names_in(path)
    if RECORD not in names:
        if names - {LOCK, RECORD + files.PARTIAL}:
            raise StorageError(f"{path} is not empty. Give the sweep a directory of its own.")
        return
    record = files.read_record(file, FORMAT, VERSION)
    if not isinstance(record.get("sweep"), dict):
        raise StorageError(f"{file} is damaged: it describes no sweep.")
    # By the stored names, so that an option that symrl has gained since is no difference.
    for name, value in ({"wrappers": [], "ranges": {}} | record["sweep"]).items():
        old, new = (json.dumps(one, sort_keys=True) for one in (value, sweep.identity.get(name)))
        if old != new:
            raise StorageError(
                f"{path} holds another sweep: its {name} is {old:.200}, not {new:.200}. "
                "Repeat that sweep's command to go on with it, or choose a new directory."
            )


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
