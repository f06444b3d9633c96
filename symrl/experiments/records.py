"""What a run or a checkpoint says about itself, read without TensorFlow."""

from dataclasses import dataclass, field
from pathlib import Path

from symrl.checkpoint import checkpoints, files, migrations
from symrl.configs import CONFIGS
from symrl.errors import CheckpointError, UsageError
from symrl.experiments import env_kwargs
from symrl.training.run_directory import RECORD, RunDirectory, read_newest
from symrl.utils import recipes
from symrl.utils.types import State


@dataclass(frozen=True)
class Launch:
    """What makes an agent. `env` is None if a script gave it something other than an id."""

    algo: str
    env: str | None
    env_kwargs: State
    config: State
    steps: int = 0
    """Where the next training counts from."""
    wrappers: list[str | None] = field(default_factory=list)
    """None stands for a function."""

    @classmethod
    def of_checkpoint(cls, path: files.PathLike, is_offline: bool = False) -> "Launch":
        """Of a checkpoint, or of a run's newest. For an offline run, `steps` are its updates."""
        path, state = read_newest(path, _read_summary)
        with checkpoints.restoring(str(path)):
            origin = state["env"] or {"id": None, "kwargs": []}
            kwargs = dict(recipes.build(origin["kwargs"]))
            config, loop = _completed(state["agent"], state["config"]), state["parts"]["trainer"]
            steps, wrappers = loop["steps"] - loop["overshoot"], [*state["wrappers"]]
            steps = loop["offline"]["steps"] if is_offline else steps
            return cls(str(state["home"]), origin["id"], kwargs, config, steps, wrappers)

    @classmethod
    def of_record(cls, run: RunDirectory) -> "Launch":
        with checkpoints.restoring(str(run.path / RECORD)):
            launch = cls(**run.record["launch"])
            config = _completed(str(launch.algo), launch.config)
            steps = run.record.get("origin", {}).get("steps", 0)
            kwargs, wrappers = env_kwargs.from_record(launch.env_kwargs), [*launch.wrappers]
            return cls(str(launch.algo), str(launch.env), kwargs, config, steps, wrappers)

    def text_wrappers(self) -> list[str]:
        if None in self.wrappers:
            raise UsageError(
                "One of this agent's wrappers is a function, which a file cannot hold. In Python, "
                "pass wrappers= to symrl.load."
            )
        return [*map(str, self.wrappers)]


def _read_summary(path: Path) -> State:
    """Without the networks and the replay, which may be gigabytes."""

    def pick(state: State) -> State:
        names = state.keys() & {"agent", "class", "home", "config", "env", "wrappers"}
        loop = state["parts"]["trainer"] | {"environments": None}
        return {name: state[name] for name in names} | {"parts": {"trainer": loop}, "recipes": {}}

    if checkpoints.read_manifest(path).get("kind") != "agent":
        raise CheckpointError(f"Cannot load {path}: it holds a script's own parts, not an agent.")
    return checkpoints.read(path, "agent", pick)


def _completed(algo: str, config: State) -> State:
    return (
        migrations.with_former_options(config, CONFIGS[algo].options())
        if algo in CONFIGS
        else {**config}
    )


def choose_checkpoint(path: files.PathLike, latest: bool) -> tuple[Path, str]:
    """What to load, and words for it. A run stands for its newest checkpoint at that moment."""
    path = files.as_path(path)
    if checkpoints.exists(path) or not (path / RECORD).exists():
        return path, "the checkpoint"
    best = RunDirectory(path).best
    if checkpoints.exists(best) and not latest:
        return best, "the best checkpoint"
    return path, "the latest checkpoint"
