"""Finds runs, groups those that differ only by seed, and averages each group's metrics."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from symrl.checkpoint import files
from symrl.errors import CheckpointError, InvalidInputError, StorageError
from symrl.experiments import env_kwargs
from symrl.experiments.records import Launch
from symrl.training.logs import column_name, read_metrics
from symrl.training.run_directory import RECORD, RunDirectory
from symrl.utils import checks
from symrl.utils.types import State

_COUNTERS = ("steps", "episodes", "seconds", "updates", "eval_std")
_MAX_PANELS = 16


@dataclass(frozen=True)
class Run:
    """`settings` is all that sets this run apart from others of its agent, but for the seed."""

    path: Path
    algo: str
    env: str
    settings: State
    rows: list[dict[str, float | str]]

    def points(self, metric: str, x: str) -> np.ndarray:
        """The finite (x, value) pairs, of shape (n, 2)."""
        pairs = [(row.get(x, math.nan), row.get(metric, math.nan)) for row in self.rows]
        for name, text in ((k, row[k]) for row in self.rows for k in (x, metric) if k in row):
            if isinstance(text, str):
                raise StorageError(
                    f"The metrics of {self.path} have {text!r:.40} as {name}: no number."
                )
        points = np.array(pairs, float).reshape(-1, 2)
        return points[np.isfinite(points).all(axis=1)]


@dataclass(frozen=True, eq=False)
class Curve:
    """The mean and standard deviation of a group, over the `count` runs that reach each `x`."""

    env: str
    label: str
    paths: list[Path]
    x: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    count: np.ndarray


def find_runs(paths: files.PathLike | Iterable[files.PathLike]) -> list[Run]:
    """The runs at or below each path, each of them once."""
    found: dict[Path, Path] = {}
    paths = [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else paths
    for path in map(files.as_path, paths):
        below = list(_run_paths(path))
        if not below:
            reason = (
                f"there is no {RECORD} in or below it" if path.exists() else "it does not exist"
            )
            raise StorageError(f"{path} holds no run: {reason}.")
        found |= {one.resolve(): one for one in below}
    return [read_run(path) for path in found.values()]


def _run_paths(top: Path) -> Iterator[Path]:
    seen = set()
    for folder, children, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        children.sort()
        if RECORD in names or real in seen:  # links may form a loop
            children.clear()
        if RECORD in names:
            yield Path(folder)
        seen.add(real)


def read_run(path: Path) -> Run:
    run = RunDirectory.existing(path)
    try:
        has_launch = "launch" in run.record
        launch = Launch.of_record(run) if has_launch else Launch.of_checkpoint(path)
    except CheckpointError:  # an agent of the user's own, which only its directory names
        launch = Launch(str(path), None, {}, {})
    settings = {
        name: value for name, value in launch.config.items() if name not in ("seed", "threads")
    }
    settings |= {f"env.{name}": value for name, value in launch.env_kwargs.items()}
    settings |= {"env.wrappers": launch.wrappers} if launch.wrappers else {}
    if "data" in run.record:  # its steps are updates
        settings["data"] = run.record["data"] or "arrays"
    if "origin" in run.record:  # not its path, which differs from seed to seed
        settings["start"] = "checkpoint"
    if run.record.get("eval_env"):
        settings["eval_env"] = run.record["eval_env"]
    return Run(path, launch.algo, launch.env or "", settings, read_metrics(run.metrics))


def choose_metric(runs: Sequence[Run], name: str | None) -> str:
    """The column that `name` means, or by default the best one that makes a curve of each run."""
    started, columns = [run for run in runs if run.rows], _columns(runs)
    if name is not None:
        meant = name if name in columns else column_name(str(name))
        return meant if meant in columns else checks.choice("metric", name, columns)
    evaluated = all(len(run.points("eval_return", "steps")) > 1 for run in started)
    only_evaluated = "eval_return" in columns and "episode_return" not in columns
    return "eval_return" if evaluated or only_evaluated else "episode_return"


def main_metrics(runs: Sequence[Run]) -> list[str]:
    """The first few columns of numbers: returns first, and the environment's own last."""
    others = {*_COUNTERS, *texts(runs)}
    names = [
        name
        for name in _columns(runs)
        if name not in others and any(len(run.points(name, "steps")) for run in runs)
    ]
    kinds = ("eval_return", "episode_return", "success_rate", "loss", "entropy", "steps_per_second")
    names.sort(key=lambda name: ("/" in name, [not name.endswith(kind) for kind in kinds]))
    return names[:_MAX_PANELS]


def texts(runs: Sequence[Run]) -> dict[str, str]:
    """Each column that holds text, with one such cell."""
    cells = (cell for run in runs for row in run.rows for cell in row.items())
    return {name: value for name, value in cells if isinstance(value, str)}


def _columns(runs: Sequence[Run]) -> list[str]:
    columns = list(dict.fromkeys(key for run in runs for row in run.rows for key in row))
    if not columns:
        raise InvalidInputError("There is nothing to plot: no run has written metrics yet.")
    return columns


def group_runs(runs: Iterable[Run]) -> list[list[Run]]:
    """The runs, with those together that differ only by seed."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        settings = {name: _comparable(value) for name, value in run.settings.items()}
        key = json.dumps([run.algo, run.env.lower(), settings], sort_keys=True)
        groups.setdefault(key, []).append(run)
    return list(groups.values())


def _comparable(setting: object) -> object:
    """An array has no plain equality, and its text leaves out values."""
    return env_kwargs.to_record({"setting": [*setting] if isinstance(setting, tuple) else setting})


def label(run: Run, runs: Iterable[Run]) -> str:
    """Names the agent, and the settings in which other runs in the same environment differ."""
    peers = [other for other in runs if other.env.lower() == run.env.lower()]
    words = [run.algo]
    for name, value in run.settings.items():
        # Two algorithms differ in many defaults, which would drown what the user changed.
        is_shared = name.startswith("env.") or name == "eval_env"
        rivals = [other for other in peers if is_shared or other.algo == run.algo]
        if any(_comparable(other.settings.get(name)) != _comparable(value) for other in rivals):
            words.append(f"{name}={value}")
    return ", ".join(words)


def make_curves(runs: Iterable[Run], metric: str, x: str = "steps") -> list[Curve]:
    """One curve for each group. Runs without the metric are left out."""
    runs = [run for run in runs if len(run.points(metric, x))]
    if not runs:
        raise InvalidInputError(f"There is nothing to plot: no run has a value of {metric} yet.")
    curves = []
    for group in group_runs(runs):
        series = [run.points(metric, x).T for run in group]
        # Runs log at different places, above all in time. None is extended beyond its ends.
        grid = np.unique(np.concatenate([xs for xs, _ in series]))
        values = np.array([np.interp(grid, xs, ys, left=np.nan, right=np.nan) for xs, ys in series])
        curves.append(
            Curve(
                env=group[0].env,
                label=label(group[0], runs),
                paths=[run.path for run in group],
                x=grid,
                mean=np.nanmean(values, axis=0),
                std=np.nanstd(values, axis=0),
                count=np.isfinite(values).sum(axis=0),
            )
        )
    return curves
