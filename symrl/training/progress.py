"""The progress display: a bar in a terminal or notebook, plain lines anywhere else."""

import math
import time
from collections.abc import Mapping

from rich import progress as columns
from rich.console import Console
from rich.table import Column


class Progress:
    """Shows nothing unless `enabled`. The loop calls `show` whenever the clock passes `due`."""

    def __init__(
        self, title: str, first: int, target: int, enabled: bool, unit: str = "steps"
    ) -> None:
        self._title, self._target, self._unit = title, target, unit
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._last = self._start = (time.monotonic(), first)
        self._speed = 0.0
        self._bar: columns.Progress | None = None
        self._enabled = enabled
        is_live = self._console.is_interactive or self._console.is_jupyter
        self._interval = 0.2 if is_live else 10.0
        self.due = self._last[0] + self._interval if enabled else math.inf
        if enabled and is_live:
            self._console.width -= 3  # a terminal's echo of ^C would wrap a full line
            self._bar = columns.Progress(
                _text("{task.description}", "bold"),
                columns.BarColumn(bar_width=None),
                _text("{task.completed:,}/{task.total:,}", "green"),
                _text("{task.fields[status]}", "none"),
                columns.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
                console=self._console,
                auto_refresh=False,  # a drawing thread would fight the loop for the interpreter
                expand=True,
            )
            self._task = self._bar.add_task(title, total=target, completed=first, status="")
            self._bar.start()

    def say(self, line: str) -> None:
        if self._enabled and line:
            self._console.print(line)

    def show(self, steps: int, scores: Mapping[str, float]) -> None:
        now = time.monotonic()
        speed = (steps - self._last[1]) / max(now - self._last[0], 1e-9)
        self._speed = 0.7 * self._speed + 0.3 * speed if self._speed and self._bar else speed
        self._last, self.due = (now, steps), now + self._interval
        status = "".join(f"{k} {x:{'.3g' if k == 'loss' else ',.1f'}}  " for k, x in scores.items())
        status += f"{self._speed:,.0f} {self._unit}/s"
        if self._bar is None:
            self._console.print(f"{self._title}  {steps:,}/{self._target:,} {self._unit}  {status}")
        else:
            self._bar.update(self._task, completed=steps, status=status, refresh=True)

    def close(self, steps: int, scores: Mapping[str, float]) -> None:
        """Shows the final state, with the speed of the whole call."""
        if self._enabled:
            self._last, self._speed = self._start, 0.0
            self.show(steps, scores)
        if self._bar is not None:
            self._bar.stop()


def _text(template: str, style: str) -> columns.TextColumn:
    return columns.TextColumn(template, style, markup=False, table_column=Column(no_wrap=True))
