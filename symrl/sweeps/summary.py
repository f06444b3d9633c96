"""The table of a sweep: each setting's mean final evaluation, with its confidence interval."""

import csv
import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table
from scipy import special

from symrl.checkpoint import files
from symrl.plots.curves import Run
from symrl.sweeps.grid import Setting, spell
from symrl.sweeps.search import is_outdone
from symrl.training.run_directory import RunDirectory


@dataclass(frozen=True)
class Row:
    """`margin` is half the width of the 95% interval. What too few seeds cannot give is NaN."""

    values: dict[str, object]
    mean: float
    margin: float
    n: int
    steps: int | None = None
    """In a search, those of its shortest trial."""

    @classmethod
    def of(cls, values: dict[str, object], scores: Sequence[float]) -> "Row":
        n, margin = len(scores), math.nan
        if n > 1:  # Student's t, because the spread is estimated from a few seeds
            margin = float(special.stdtrit(n - 1, 0.975) * np.std(scores, ddof=1) / math.sqrt(n))
        return cls(values, float(np.mean(scores)) if n else math.nan, margin, n)

    @property
    def scores(self) -> dict[str, float]:
        low, high = self.mean - self.margin, self.mean + self.margin
        scores = {"mean": self.mean, "ci_low": low, "ci_high": high, "n": self.n}
        return scores if self.steps is None else scores | {"steps": self.steps}


def tabulate(
    settings: Sequence[Setting], finished: Mapping[str, Run], *, is_search: bool = False
) -> list[Row]:
    """A row for each setting, the best first.

    Those that a search stopped early follow the others, and those with a failed seed come last.
    """
    rows = []
    for setting in settings:
        runs = [finished[name] for name in setting.trials if name in finished]
        series = [run.points("eval_return", "steps") for run in runs]
        lasts = [points[-1] for points in series if len(points)]
        row = Row.of(setting.values, [score for _, score in lasts])
        steps = min((int(steps) for steps, _ in lasts), default=0)
        is_cut = is_search and any(map(is_outdone, (RunDirectory(run.path) for run in runs)))
        rank = not row.n, row.n < len(setting.trials), is_cut, -row.mean
        rows.append((rank, dataclasses.replace(row, steps=steps) if is_search else row))
    rows.sort(key=lambda pair: pair[0])
    return [row for _, row in rows]


def show(rows: Sequence[Row]) -> None:
    columns = [Column(name, overflow="fold") for name in rows[0].values]
    for title in (
        "Final evaluation",
        "95% interval",
        "n",
        *["Steps"] * (rows[0].steps is not None),
    ):
        columns.append(Column(title, justify="right", no_wrap=True))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    # Four digits of the mean that is nearest to zero, so that a huge one cannot blur the others.
    smallest = min((abs(row.mean) for row in rows if row.n and row.mean), default=1)
    form = f",.{min(max(3 - math.floor(math.log10(smallest)), 0), 8)}f"
    for row in rows:
        mean = f"{row.mean:{form}}" if row.n else "-"
        interval = f"{row.mean - row.margin:{form}} to {row.mean + row.margin:{form}}"
        values = map(spell, row.values.values())
        steps = [] if row.steps is None else [f"{row.steps:,}"]
        table.add_row(*values, mean, interval if row.n > 1 else "-", str(row.n), *steps)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a file has no edge to fold at
        console.width = 10_000
    console.print(table)


def save(rows: Sequence[Row], path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*rows[0].values, *rows[0].scores])
    for row in rows:
        cells = ["" if math.isnan(number) else number for number in row.scores.values()]
        writer.writerow([*map(_cell, row.values.values()), *cells])
    files.replace(path, text.getvalue().encode(errors="backslashreplace"))


def _cell(value: object) -> str:
    """A spreadsheet would run text that begins like a formula."""
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{spell(value)}" if is_risky else spell(value)
