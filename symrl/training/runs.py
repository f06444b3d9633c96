"""A run directory: `run.json`, `metrics.csv`, `checkpoints/step_*` and `best`."""

import re
from pathlib import Path
from typing import Any

import filelock

from symrl.errors import CheckpointError, StorageError
from symrl.storage import checkpoints, files

FORMAT, VERSION = "symrl-run", 1
RECORD, LOCK = "run.json", "run.lock"


class RunDirectory:
    """`record` is the content of `run.json`: whose run it is, its goal and its options."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.as_path(path)
        self.best = self.path / "best"
        self._lock = filelock.FileLock(self.path / LOCK)  # the system frees it if we are killed
        self.metrics = self.path / "metrics.csv"
        self.record: dict[str, Any] = {}
        if (self.path / RECORD).exists():
            self.record = files.read_record(self.path / RECORD, FORMAT, VERSION)

    @classmethod
    def existing(cls, path: files.PathLike) -> "RunDirectory":
        run = cls(path)
        if not run.record:
            reason = f"it has no {RECORD}" if run.path.exists() else "it does not exist"
            raise StorageError(f"{run.path} is not a run directory: {reason}.")
        return run

    def create(self, **record: Any) -> None:
        """Starts a new run, where there is nothing yet."""
        if self.record:
            raise self._taken()
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if any(entry.name != RECORD + files.PARTIAL for entry in self.path.iterdir()):
                raise StorageError(
                    f"{self.path} is not empty. Give the run a directory of its own."
                )
        self.update(**record)

    def claim(self, identity: str, steps: int, **record: Any) -> None:
        """Starts a run, or goes on with one if this agent is the one that it last saved."""
        if not self.record:
            self.create(**record)
        files.acquire(self._lock, f"Another process is training in {self.path}.")
        if self.record.get("identity") not in (None, identity):
            raise self._taken()
        if steps < max(self.checkpoints(), default=0):
            raise StorageError(
                f"{self.path} has got further than this agent's {steps:,} steps. Load the run's "
                "newest checkpoint, or train on in another directory."
            )
        self.update(**record)

    def release(self) -> None:
        self._lock.release()

    def update(self, **fields: Any) -> None:
        self.record = {"format": FORMAT, "version": VERSION} | self.record | fields
        files.write_json(self.path / RECORD, self.record)

    def checkpoint_path(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"step_{steps:010d}"

    def checkpoints(self) -> dict[int, Path]:
        """The finished checkpoints by step, oldest first."""
        return {n: path for n, path in self._all().items() if checkpoints.exists(path)}

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` checkpoints, and unfinished ones."""
        kept = list(self.checkpoints())[-keep:]
        with files.writing(self.path):
            for steps, path in self._all().items():
                if steps not in kept and checkpoints.is_ours(path):
                    checkpoints.remove(path)

    def _all(self) -> dict[int, Path]:
        paths = self.path.glob("checkpoints/step_*")
        found = {int(p.name[5:]): p for p in paths if re.fullmatch(r"step_[0-9]+", p.name)}
        return dict(sorted(found.items()))

    def _taken(self) -> StorageError:
        return StorageError(
            f"{self.path} holds another run, which this one would overwrite. Choose a new "
            "directory, or go on with that run by `symrl resume` or symrl.load."
        )


def find_checkpoint(path: files.PathLike) -> Path:
    """`path` itself, or the newest checkpoint if it is a run directory."""
    path = files.as_path(path)
    if checkpoints.exists(path) or not (path / RECORD).exists():
        return path
    found = list(RunDirectory(path).checkpoints().values())
    if not found:
        raise CheckpointError(f"The run in {path} has no checkpoint yet.")
    return found[-1]
