"""The steps that an on-policy agent has gathered since its last update."""

import collections
import math

import numpy as np

from symrl.basics.spaces import ObservationFormat
from symrl.basics.types import Observation, State
from symrl.experience.transitions import Transitions

_NEGLIGIBLE = 1e-4  # as the discount of a reward


class Rollout:
    """Checked steps in the order in which they came, from any number of environments."""

    def __init__(self, format: ObservationFormat) -> None:
        self._format = format
        self._parts: list[Transitions] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, steps: Transitions) -> None:
        self._parts.append(steps)
        self._size += len(steps.worker)

    def end_episode(self, worker: int | None) -> None:
        """Marks the newest step of one worker, or of each, as truncated."""
        newest = {env: (part, row) for part in self._parts for row, env in enumerate(part.worker)}
        for env, (part, row) in newest.items():
            if worker in (None, env):
                part.is_last[row] = True

    def take(self, size: int) -> dict[str, Observation]:
        """The newest `size` steps, stacked. All are removed: after an update they are stale."""
        steps = Transitions.concatenate(self._parts)
        self._parts, self._size = [], 0
        if len(steps) > size:
            steps = steps.rows(range(len(steps) - size, len(steps)))
        return self._stacked(steps)

    def get_state(self) -> State | None:
        return Transitions.concatenate(self._parts).get_state() if self._parts else None

    def set_state(self, state: State | None) -> None:
        self._parts = [] if state is None else [Transitions.from_state(self._format, state)]
        self._size = sum(map(len, self._parts))

    def _stacked(self, steps: Transitions) -> dict[str, Observation]:
        join, columns = self._format.join, steps.get_state()
        extras = columns.pop("extras")
        return columns | extras | {"obs": join(steps.obs), "next_obs": join(steps.next_obs)}


class EpisodeRollout(Rollout):
    """For a learner without values: it holds each step until its reward-to-go is known.

    That is when its episode has ended, or has gone on until the discount leaves nothing.
    """

    def __init__(self, format: ObservationFormat, gamma: float) -> None:
        super().__init__(format)
        self._gamma = gamma
        self._horizon = math.log(_NEGLIGIBLE, max(gamma, _NEGLIGIBLE)) if gamma < 1 else math.inf
        self._waiting: collections.Counter[int] = collections.Counter()
        """For each worker, how many of its newest steps lack their reward-to-go."""

    @property
    def complete(self) -> int:
        """The number of steps whose reward-to-go is known."""
        return len(self) - self._waiting.total()

    def add(self, steps: Transitions) -> None:
        super().add(steps)
        for worker, is_last in zip(steps.worker, steps.is_last, strict=True):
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
        steps = Transitions.concatenate(self._parts)
        workers, waits = np.array(steps.worker), np.zeros(len(steps), bool)
        for worker, count in self._waiting.items():
            own = np.flatnonzero(workers == worker)
            waits[own[-count:]] = True
            if len(own) > count and not steps.is_last[last := own[-count - 1]]:
                later = [steps.reward[row] for row in own[-count:]]
                steps.reward[last] += float(self._gamma ** np.arange(1, count + 1) @ later)
        rest = steps.rows(np.flatnonzero(waits).tolist())
        self._parts, self._size = [rest] if len(rest) else [], len(rest)
        return self._stacked(steps.rows(np.flatnonzero(~waits).tolist()))

    def set_state(self, state: State | None) -> None:
        super().set_state(None)
        self._waiting.clear()
        if state is not None:
            self.add(Transitions.from_state(self._format, state))
