"""A run directory: `run.json`, `metrics.csv`, `checkpoints/step_*` and `best`."""

import re
import secrets
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from symrl.checkpoint import checkpoints, files
from symrl.errors import CheckpointError, DamagedCheckpointError, StorageError
from symrl.utils.types import State

FORMAT, VERSION = "symrl-run", 1
RECORD, LOCK = "run.json", "run.lock"
T = TypeVar("T")


class RunDirectory:
    """`record` is the content of `run.json`: whose run it is, its goal and its options."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.as_path(path)
        self.best = self.path / "best"
        self._lock = files.lock_at(self.path / LOCK)
        self.metrics = self.path / "metrics.csv"
        self.record: State = {}
        if (self.path / RECORD).exists():
            self.record = files.read_record(self.path / RECORD, FORMAT, VERSION)

    @classmethod
    def existing(cls, path: files.PathLike) -> "RunDirectory":
        run = cls(path)
        if not run.record:
            reason = f"it has no {RECORD}" if run.path.exists() else "it does not exist"
            raise StorageError(f"{run.path} is not a run directory: {reason}.")
        return run

    def create(self, **record: object) -> None:
        """Starts a new run, where there is nothing yet."""
        if self.record:
            raise self._taken()
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if files.names_in(self.path) - {RECORD + files.PARTIAL}:
                raise StorageError(
                    f"{self.path} is not empty. Give the run a directory of its own."
                )
        self.update(**record)

    def claim(self, identity: str, steps: int, **record: object) -> None:
        """Starts a run, or goes on with one if this agent is the one that it last saved."""
        if not self.record:
            self.create(**record)
        files.acquire(self._lock, f"Another process is training in {self.path}.")
        if self.record.get("identity") not in (None, identity):
            raise self._taken()
        if steps < max(self.checkpoints(), default=0):
            self.set_aside_damaged()
        if steps < max(self.checkpoints(), default=0):
            raise StorageError(
                f"{self.path} has got further than this agent's {steps:,} steps. Load the run's "
                "newest checkpoint, or train on in another directory."
            )
        self.update(**record)

    def set_aside_damaged(self) -> None:
        """Renames the newest checkpoints that are damaged, if there is a whole one before them."""
        if self.checkpoints():
            whole, _ = read_newest(self.path, lambda path: checkpoints.read(path, None))
            with files.writing(self.path):
                for path in (path for path in self.checkpoints().values() if path > whole):
                    path.rename(f"{path}.damaged-{secrets.token_hex(2)}")

    def release(self) -> None:
        self._lock.release()

    def update(self, **fields: object) -> None:
        self.record = {"format": FORMAT, "version": VERSION} | self.record | fields
        files.write_json(self.path / RECORD, self.record)

    def checkpoint_path(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"step_{steps:010d}"

    def checkpoints(self) -> dict[int, Path]:
        """The finished checkpoints by step, oldest first."""
        return _finished(self.path)

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` checkpoints, and unfinished ones."""
        kept = list(self.checkpoints())[-keep:]
        with files.writing(self.path):
            for steps, path in _all(self.path).items():
                if steps not in kept and checkpoints.is_ours(path):
                    checkpoints.remove(path)

    def _taken(self) -> StorageError:
        return StorageError(
            f"{self.path} holds another run, which this one would overwrite. Choose a new "
            "directory, or go on from that run's newest checkpoint by `symrl resume` or "
            "symrl.load; its best has no replay."
        )


def _all(run: Path) -> dict[int, Path]:
    paths = run.glob("checkpoints/step_*")
    found = {int(p.name[5:]): p for p in paths if re.fullmatch(r"step_[0-9]+", p.name)}
    return dict(sorted(found.items()))


def _finished(run: Path) -> dict[int, Path]:
    return {steps: path for steps, path in _all(run).items() if checkpoints.exists(path)}


def read_newest(path: files.PathLike, read: Callable[[Path], T]) -> tuple[Path, T]:
    """Reads the checkpoint `path`; or, of a run that may be moving on, the newest whole one."""
    path = files.as_path(path)
    if checkpoints.exists(path) or not ((path / RECORD).exists() or _all(path)):
        return path, read(path)
    damaged: dict[Path, Exception] = {}
    while found := [one for one in _finished(path).values() if one not in damaged]:
        try:
            content = read(found[-1])
        except CheckpointError as error:
            if checkpoints.exists(found[-1]):  # else the run has just pruned it
                if not isinstance(error, DamagedCheckpointError):
                    raise
                damaged[found[-1]] = error
            continue
        for reason in damaged.values():
            warnings.warn(f"{reason} Going back to {found[-1].name}.", stacklevel=2)
        return found[-1], content
    raise next(iter(damaged.values()), CheckpointError(f"The run in {path} has no checkpoint yet."))
