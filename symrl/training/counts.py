"""How far a run has come."""

from typing import ClassVar

import numpy as np

from symrl.checkpoint.declared import HasState
from symrl.compiler.frontend.recording import Held


class Counts(HasState):
    _SAVED: ClassVar[tuple[str, ...]] = ("steps", "episodes", "seconds")
    steps = Held[int](np.int64)
    """The environment steps so far."""

    def __init__(self) -> None:
        self.steps, self.episodes, self.seconds = 0, 0, 0.0
