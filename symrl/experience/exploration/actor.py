"""`Actor`: turns what the environments show into exploring actions."""

from collections.abc import Callable

import numpy as np

from symrl.compiler import recording
from symrl.compiler.routines import Routine
from symrl.experience.exploration.explorers import Explorer, PolicyFunction
from symrl.experience.slots import Slots


class Actor:
    """`act` fills in the first half of a step, and `note` hears how the step went.

    `policy(rows, samples)` gives the policy's function, and `steps()` those of the run so far.
    """

    def __init__(
        self,
        slots: Slots,
        explorer: Explorer,
        policy: Callable[[int, bool], PolicyFunction],
        steps: Callable[[], int],
    ) -> None:
        self._slots, self._explorer, self._policy, self._steps = slots, explorer, policy, steps
        self.act, self.note = Routine(self._act), Routine(self._note)

    def function(self) -> PolicyFunction:
        explorer = self._explorer
        with recording.into(None):
            return self._policy(1 if explorer.acts_singly else self._slots.rows, explorer.samples)

    def _act(self) -> None:
        slots, explorer = self._slots, self._explorer
        recording.require_traceable(explorer, "choose", "extras", "allowed", "uniform")
        recording.fixed(explorer, "random_steps")
        slots.look()
        explorer.steps = self._steps()
        is_random = bool(explorer.random_steps) and (
            (explorer.steps < explorer.random_steps) & np.logical_not(explorer.is_primed)
        )
        is_chosen = np.logical_not(is_random)
        recording.when(is_random, lambda: slots.choose(*[explorer.allowed(slots.seen())] * 2))
        recording.when(
            is_chosen, lambda: slots.choose(*explorer.choose(self.function(), slots.seen()))
        )
        slots.choose_extras(explorer.extras(slots.seen()))

    def _note(self) -> None:
        recording.require_traceable(self._explorer, "note", "reset")
        if recording.current() is None:
            steps = self._slots.steps().present()
            return self._explorer.note(steps.worker.tolist(), steps.is_last.tolist())
        columns = self._slots.columns
        self._explorer.note(columns.worker.get(), columns.is_last.get())
