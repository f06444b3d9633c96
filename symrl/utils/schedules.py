"""Values that change during training."""

import math
import re
from dataclasses import KW_ONLY, asdict, dataclass

import numpy as np

from symrl.errors import InvalidInputError
from symrl.utils import checks
from symrl.utils.recipes import HasRecipe


@dataclass(unsafe_hash=True, repr=False)
class Schedule(HasRecipe):
    start: float
    end: float
    updates: int | None = None
    _: KW_ONLY
    steps: int | None = None
    after: int = 0

    def __post_init__(self) -> None:
        self.start = checks.number("start", self.start, at_least=0)
        self.end = checks.number("end", self.end, at_least=0)
        self.after = checks.integer("after", self.after, at_least=0)
        if self.steps is not None and self.updates is None:
            self.steps = checks.integer("steps", self.steps)
        elif self.steps is None and self.updates is not None:
            self.updates = checks.integer("updates", self.updates)
        else:
            raise InvalidInputError(
                "A schedule needs steps= (environment steps, for an agent's option) or updates= "
                "(minibatches, for an optimiser), and not both."
            )

    def __call__(self, count: int) -> float:
        """Returns the value after `count` steps or updates."""
        progress = (count - self.after) / (self.steps or self.updates or 1)
        # Without min and max, which could not be traced.
        weight = self._weight(progress * ((progress > 0) & (progress < 1)) + (progress >= 1))
        return (1 - weight) * self.start + weight * self.end

    def __repr__(self) -> str:
        length = self.updates or f"steps={self.steps}"
        length = f"{length}, after={self.after}" if self.after else length
        return f"{type(self).__name__}({self.start}, {self.end}, {length})"

    def _weight(self, progress: float) -> float:
        return progress

    def _recipe(self) -> dict[str, object]:
        return {k: x for k, x in asdict(self).items() if x or k in ("start", "end")}


class LinearSchedule(Schedule):
    """A value that moves in a straight line, and then stays at its end.

    Args:
        start, end: The first and the last value.
        updates: Its length in updates, for an optimiser.
        steps: Its length in environment steps, for an agent's option. Give this or `updates`.
        after: The steps or updates that pass before it begins to move.
    """


class CosineSchedule(Schedule):
    """A value that moves along half a cosine (Loshchilov and Hutter, 2017), without restarts.

    The arguments are those of `LinearSchedule`.
    """

    def _weight(self, progress: float) -> float:
        return (1 - np.cos(math.pi * progress)) / 2


Scheduled = float | Schedule
"""The type of an option that is a number, or changes with the environment steps."""
_KINDS = {"linear": LinearSchedule, "cosine": CosineSchedule}


def spell(schedule: Schedule) -> str:
    """The text for flags and files."""
    name = next(name for name, kind in _KINDS.items() if type(schedule) is kind)
    after = f":{schedule.after}" if schedule.after else ""
    return f"{name}:{schedule.start!r}:{schedule.end!r}:{schedule.steps}{after}"


def as_option(name: str, value: object) -> Schedule:
    """A schedule in environment steps, given as one or as `spell` writes it."""
    if isinstance(value, str):
        kind, *words = re.findall(r"[^\s:(),]+", value.lower()) or [""]
        try:
            start, end, steps, after = map(float, [*words, 0] if len(words) == 3 else words)
            return _KINDS[kind](start, end, steps=steps, after=after)  # type: ignore[arg-type]
        except (KeyError, ValueError):
            pass
    elif isinstance(value, Schedule) and type(value) in _KINDS.values() and value.steps:
        return value
    raise InvalidInputError(
        f"{name} must be a number, or a schedule in environment steps such as "
        f"LinearSchedule(1e-3, 0, steps=100_000) or linear:1e-3:0:1e5; got {value!r:.80}."
    )
