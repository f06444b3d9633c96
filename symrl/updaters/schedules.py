"""Learning-rate schedules. Any function from the number of updates so far to a rate is one."""

import math
from typing import Any

from symrl import checks
from symrl.recipes import HasRecipe


class _Schedule(HasRecipe):
    def __init__(self, start: float, end: float, updates: int) -> None:
        self.start = checks.number("start", start, at_least=0)
        self.end = checks.number("end", end, at_least=0)
        self.updates = checks.integer("updates", updates)

    def __call__(self, count: int) -> float:
        weight = self._weight(min(count / self.updates, 1.0))
        return (1 - weight) * self.start + weight * self.end

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.start}, {self.end}, {self.updates})"

    def _weight(self, progress: float) -> float:
        return progress

    def _recipe(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.end, "updates": self.updates}


class LinearSchedule(_Schedule):
    """From `start` to `end` in a straight line over `updates` updates, then `end`."""


class CosineSchedule(_Schedule):
    """From `start` to `end` along half a cosine over `updates` updates, then `end`."""

    def _weight(self, progress: float) -> float:
        return (1 - math.cos(math.pi * progress)) / 2
