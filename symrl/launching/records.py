"""What a run or a checkpoint says about itself, read without TensorFlow."""

from dataclasses import dataclass
from pathlib import Path

from symrl.basics import recipes
from symrl.basics.types import State
from symrl.configs import CONFIGS
from symrl.errors import CheckpointError
from symrl.storage import checkpoints, files
from symrl.training.runs import RECORD, RunDirectory, find_checkpoint


@dataclass(frozen=True)
class Launch:
    """What makes an agent. `env` is None if a script gave it something other than an id."""

    algo: str
    env: str | None
    env_kwargs: State
    config: State
    steps: int = 0
    """Where the next training counts from."""

    @classmethod
    def of_checkpoint(cls, path: Path) -> "Launch":
        manifest = checkpoints.read_manifest(path)  # the arrays may be gigabytes
        with checkpoints.restoring(str(path)):
            if manifest["kind"] != "agent":
                raise CheckpointError("it holds a script's own parts, not an agent.")
            state = manifest["state"]
            origin = state["env"] or {"id": None, "kwargs": []}
            kwargs = dict(recipes.build(origin["kwargs"]))
            config, loop = _completed(state["agent"], state["config"]), state["parts"]["trainer"]
            name = state.get("home", state["class"])
            return cls(name, origin["id"], kwargs, config, loop["steps"] - loop["overshoot"])

    @classmethod
    def of_record(cls, run: RunDirectory) -> "Launch":
        with checkpoints.restoring(str(run.path / RECORD)):
            launch = cls(**run.record["launch"])
            config = _completed(str(launch.algo), launch.config)
            steps = run.record.get("origin", {}).get("steps", 0)
            return cls(str(launch.algo), str(launch.env), {**launch.env_kwargs}, config, steps)


def _completed(algo: str, config: State) -> State:
    return CONFIGS[algo].completed(config) if algo in CONFIGS else {**config}


def choose_checkpoint(path: files.PathLike, latest: bool) -> tuple[Path, str]:
    """The checkpoint to use, and words that say which it is."""
    path = files.as_path(path)
    if checkpoints.exists(path) or not (path / RECORD).exists():
        return path, "the checkpoint"
    best = RunDirectory(path).best
    if checkpoints.exists(best) and not latest:
        return best, "the best checkpoint"
    return find_checkpoint(path), "the latest checkpoint"
