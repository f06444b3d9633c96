"""`Actor`: turns what the environments show into exploring actions."""

import functools
from collections.abc import Callable

from symrl.compiler.frontend import recording
from symrl.compiler.runtime.routines import Routine
from symrl.experience.exploration.explorers import Explorer, PolicyFunction
from symrl.experience.slots import Slots
from symrl.experience.transitions import ABSENT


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

    @functools.cached_property
    def _function(self) -> PolicyFunction:
        explorer = self._explorer
        with recording.into(None):
            return self._policy(1 if explorer.acts_singly else self._slots.rows, explorer.samples)

    def _act(self) -> None:
        slots, explorer = self._slots, self._explorer
        recording.require_traceable(explorer, "choose", "extras", "allowed", "uniform")
        recording.fixed(explorer, "random_steps")
        slots.look()
        explorer.steps = steps = self._steps()
        warmup = explorer.random_steps
        is_random = warmup > 0 and (steps < warmup) & (explorer.is_primed == 0)
        recording.when(is_random, self._act_at_random)
        recording.when(is_random == 0, self._act_by_policy)
        if slots.step_spec.extras or not recording.is_traceable(explorer, "extras"):
            slots.choose_extras(explorer.extras(slots.seen()))

    def _act_at_random(self) -> None:
        actions = self._explorer.allowed(self._slots.seen())
        self._slots.choose(actions, actions)

    def _act_by_policy(self) -> None:
        self._slots.choose(*self._explorer.choose(self._function, self._slots.seen()))

    def _note(self) -> None:
        explorer, columns = self._explorer, self._slots.columns
        recording.require_traceable(explorer, "note", "reset")
        envs, are_last = columns.worker.get(), columns.is_last.get()
        if not recording.is_traceable(explorer, "note"):
            envs, are_last = (x[envs != ABSENT].tolist() for x in (envs, are_last))
        explorer.note(envs, are_last)
