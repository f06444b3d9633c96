"""How far a run has come."""

import numpy as np

from symrl.compiler.frontend.recording import Held
from symrl.utils import checks
from symrl.utils.types import State


class Counts:
    steps = Held[int](np.int64)

    def __init__(self) -> None:
        self.steps, self.episodes, self.seconds = 0, 0, 0.0

    def get_state(self) -> State:
        return {"steps": self.steps, "episodes": self.episodes, "seconds": self.seconds}

    def set_state(self, state: State) -> None:
        self.steps, self.episodes = (
            checks.integer(key, state[key], at_least=0, at_most=2**62)
            for key in ("steps", "episodes")
        )
        self.seconds = float(state["seconds"])
