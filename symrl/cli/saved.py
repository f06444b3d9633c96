"""What a run or a checkpoint says about itself, read without TensorFlow."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import symrl
from symrl import checkpoints, files, recipes
from symrl.configs import stored_options
from symrl.errors import CheckpointError, UsageError
from symrl.experience.environments import names_a_module
from symrl.training.runs import RECORD, RunDirectory, find_checkpoint


@dataclass(frozen=True)
class Launch:
    """What makes an agent. `env` is None if a script gave it something other than an id."""

    algo: str
    env: str | None
    env_kwargs: dict[str, Any]
    config: dict[str, Any]

    @classmethod
    def of_checkpoint(cls, path: Path) -> "Launch":
        manifest = checkpoints.read_manifest(path)  # the arrays may be gigabytes
        with checkpoints.restoring(str(path)):
            if manifest["kind"] != "agent":
                raise CheckpointError("it holds a script's own parts, not an agent.")
            state = manifest["state"]
            origin = state["env"] or {"id": None, "kwargs": []}
            kwargs = dict(recipes.build(origin["kwargs"]))
            config = stored_options(state["agent"], state["config"])
            return cls(state["agent"], origin["id"], kwargs, config)

    @classmethod
    def of_record(cls, run: RunDirectory) -> "Launch":
        with checkpoints.restoring(str(run.path / RECORD)):
            launch = cls(**run.record["launch"])
            config = stored_options(str(launch.algo), launch.config)
            return cls(str(launch.algo), str(launch.env), {**launch.env_kwargs}, config)


def choose_checkpoint(path: files.PathLike, latest: bool) -> tuple[Path, str]:
    """The checkpoint to use, and words that say which it is."""
    path = files.as_path(path)
    if checkpoints.exists(path) or not (path / RECORD).exists():
        return path, "the checkpoint"
    best = RunDirectory(path).best
    if checkpoints.exists(best) and not latest:
        return best, "the best checkpoint"
    return find_checkpoint(path), "the latest checkpoint"


def load_for_acting(path: Path) -> Any:
    """The agent without its replay, on the CPU whatever it was trained on."""
    return symrl.load(path, reset="replay", device="cpu", backend="auto")


def permit_import(env_id: str | None, allowed: bool) -> None:
    """Lets "module:Id" find its module in the current directory, or refuses the import."""
    if not names_a_module(env_id):
        return
    if not allowed:
        raise UsageError(
            f"Making the saved environment {env_id!r} would import a module. "
            "If you trust it, add --allow-import."
        )
    if os.getcwd() not in sys.path:  # `python -m` puts it there, but a console script does not
        sys.path.insert(0, os.getcwd())
