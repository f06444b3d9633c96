"""The steps that an on-policy agent has gathered since its last update."""

import collections
import math

import numpy as np

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Buffer, Held, traceable
from symrl.errors import InvalidInputError
from symrl.experience.slots import Slots
from symrl.experience.transitions import ABSENT, Transitions, numbered
from symrl.utils import checks
from symrl.utils.types import Observation, State

_NEGLIGIBLE = 1e-4  # as the discount of a reward
_SCALARS = ("action", "reward", "terminated", "is_last", "worker")


class Rollout:
    """The newest `capacity` steps in the order in which they came, from any environments."""

    count = Held[int](np.int64)
    """The steps since the last update."""

    def __init__(self, like: Slots, capacity: int) -> None:
        self._format, self._example, self.count = like.format, like.steps(), 0
        self._allocate(capacity)

    def __len__(self) -> int:
        return self.count

    @traceable
    def add(self, steps: Transitions) -> None:
        if steps.action.shape[1:] != (shape := self._example.action.shape[1:]):
            raise InvalidInputError(
                f"action must have shape {shape}, got {steps.action.shape[1:]}."
            )
        recording.fixed(self, "_columns")
        numbers, self.count = numbered(steps.worker, self.count)
        slots = np.where(numbers == ABSENT, ABSENT, numbers % self._capacity)
        for column, values in zip(self._columns.flat(), steps.flat(), strict=True):
            column.put(slots, values)

    def end_episode(self, worker: int | None) -> None:
        """Marks the newest step of one worker, or of each, as truncated."""
        slots = self._newest(min(self.count, self._capacity))
        newest = dict(zip(self._columns.worker.rows(slots).tolist(), slots.tolist(), strict=True))
        self._columns.is_last.put([x for env, x in newest.items() if worker in (None, env)], True)

    @traceable
    def take(self, size: int) -> dict[str, Observation]:
        """The newest `size` steps, stacked. All are removed: after an update they are stale."""
        steps, self.count = self._steps(size), 0
        return self._stacked(steps)

    def reserve(self, capacity: int) -> None:
        """Makes room for at least so many steps, and keeps those that it has."""
        if capacity > self._capacity:
            kept, self.count = self._steps(self.count), min(self.count, self._capacity)
            self._allocate(capacity)
            for column, values in zip(self._columns.flat(), kept.flat(), strict=True):
                column.array[: len(values)] = values

    def get_state(self) -> State | None:
        steps = self._steps(self.count)
        return (
            {key: getattr(steps, key) for key in ("obs", "next_obs", "extras", *_SCALARS)}
            if self.count
            else None
        )

    def set_state(self, state: State | None) -> None:
        self.count = 0
        if state is not None:
            extras = {name: state["extras"][name] for name in self._example.extras}
            fields: State = state | {"extras": extras}
            steps = Transitions(**fields)
            shapes = ([x.shape[1:] for x in one.flat()] for one in (steps, self._example))
            if len({*map(len, steps.flat())}) > 1 or next(shapes) != next(shapes):
                raise ValueError("the columns of the rollout do not fit each other or the spaces.")
            self.add(steps.map(lambda column: checks.finite("The rollout", column)))

    def _allocate(self, capacity: int) -> None:
        self._capacity = capacity
        self._columns = self._example.map(lambda x: Buffer.zeros((capacity, *x.shape[1:]), x.dtype))

    def _newest(self, size: int) -> np.ndarray:
        return (self.count - size + np.arange(size)) % self._capacity

    def _steps(self, size: int) -> Transitions:
        recording.fixed(self, "_columns")
        slots = self._newest(size if recording.current() else min(size, self.count, self._capacity))
        return self._columns.map(lambda column: column.rows(slots))

    def _stacked(self, steps: Transitions) -> dict[str, Observation]:
        obs, next_obs = map(self._format.join, (steps.obs, steps.next_obs))
        scalars = {key: getattr(steps, key) for key in _SCALARS}
        return {"obs": obs, "next_obs": next_obs} | scalars | steps.extras


class EpisodeRollout(Rollout):
    """For a learner without values: it holds each step until its reward-to-go is known.

    That is when its episode has ended, or has gone on until the discount leaves nothing.
    """

    def __init__(self, like: Slots, capacity: int, gamma: float) -> None:
        super().__init__(like, capacity)
        self._gamma = gamma
        self._horizon = math.log(_NEGLIGIBLE, max(gamma, _NEGLIGIBLE)) if gamma < 1 else math.inf
        self._waiting: collections.Counter[int] = collections.Counter()
        """For each worker, how many of its newest steps lack their reward-to-go."""

    @property
    def complete(self) -> int:
        """The number of steps whose reward-to-go is known."""
        return len(self) - self._waiting.total()

    def add(self, steps: Transitions) -> None:
        steps, start = steps.present(), self.count
        if (end := start + len(steps)) > self._capacity:
            self.reserve(2 * end)
        for column, values in zip(self._columns.flat(), steps.flat(), strict=True):
            column.array[start:end] = values
        self.count = end
        for worker, is_last in zip(steps.worker.tolist(), steps.is_last.tolist(), strict=True):
            if is_last:
                del self._waiting[worker]
            elif self._waiting[worker] < self._horizon:
                self._waiting[worker] += 1

    def end_episode(self, worker: int | None) -> None:
        super().end_episode(worker)
        for env in [*self._waiting] if worker is None else [worker]:
            del self._waiting[env]

    def take_complete(self) -> dict[str, Observation]:
        """Removes those steps. Where an episode goes on, its last reward includes the rest."""
        steps = self._steps(self.count)
        waits = np.zeros(len(steps), bool)
        for worker, count in self._waiting.items():
            own = np.flatnonzero(steps.worker == worker)
            waits[own[-count:]] = True
            if len(own) > count and not steps.is_last[last := own[-count - 1]]:
                later = steps.reward[own[-count:]]
                steps.reward[last] += self._gamma ** np.arange(1, count + 1) @ later
        self.set_state(None)
        self.add(steps.rows(np.flatnonzero(waits)))
        return self._stacked(steps.rows(np.flatnonzero(~waits)))

    def set_state(self, state: State | None) -> None:
        self._waiting.clear()
        super().set_state(state)
