"""Pictures of runs."""

from collections.abc import Iterable
from pathlib import Path

from symrl.basics import checks
from symrl.plots import curves, drawing
from symrl.storage.files import PathLike

__all__ = ["plot"]


def plot(
    runs: PathLike | Iterable[PathLike],
    out: PathLike = "curves.png",
    *,
    metric: str | None = None,
    x: str = "steps",
) -> tuple[str, list[Path], list[Path]]:
    """Draws the runs in or below each path, those that differ only by seed as one line.

    Returns the metric, the runs that have it, and those that were left out for lack of it.
    """
    x = checks.choice("x", x, ("steps", "seconds"))
    found = curves.find_runs(
        [runs] if isinstance(runs, str) or not isinstance(runs, Iterable) else runs
    )
    metric = curves.choose_metric(found, metric)
    lines = curves.make_curves(found, metric, x)
    drawing.save(lines, out, metric=metric, x=x)
    drawn = [path for line in lines for path in line.paths]
    return metric, drawn, [run.path for run in found if run.path not in drawn]
