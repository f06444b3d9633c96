"""The loop for learning from recorded data. It counts updates where `train` counts steps."""

import time
from collections.abc import Callable

from symrl.training.progress import Progress
from symrl.training.reporting import Request
from symrl.training.trainer import Trainer
from symrl.utils import checks
from symrl.utils.types import Metrics

ROUND = 256
"""The most updates at once, which Ctrl-C waits for. Schedules move only between whole rounds."""


def run_offline(
    trainer: Trainer,
    learn: Callable[[int], Metrics],
    updates: int,
    request: Request,
    data: str | None,
) -> None:
    """`learn(n)` makes n updates. `data` names what they are made on, for a resume."""
    counts = trainer.offline
    target = counts.steps + checks.integer("updates", updates, at_least=0)
    with trainer.reporting(counts, target, request, data=data or False) as (
        reporter,
        goes_on,
    ):
        title = f"{type(trainer.agent).__name__} on recorded data"
        progress = Progress(title, counts.steps, target, request.settings.progress, "updates")
        try:
            while goes_on():
                end = min(target, reporter.due, (counts.steps // ROUND + 1) * ROUND)
                reporter.metrics = learn(end - counts.steps)
                counts.steps = end
                with trainer.resting():
                    reporter.report()
                if time.monotonic() >= progress.due:
                    progress.show(counts.steps, reporter.scores)
        finally:
            progress.close(counts.steps, reporter.scores)
