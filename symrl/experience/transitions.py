"""Transitions as columns: the form in which steps travel from environments to agents.

A further column needs no change here or in the replay: declare it as an extra, as masks are.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from symrl.experience.step_checks import Step
from symrl.utils.spaces import ObservationFormat
from symrl.utils.types import State

ABSENT = -1
"""In the place of an environment's number: that row holds no step."""
A = TypeVar("A")
B = TypeVar("B")


@dataclass(slots=True)
class Columns(Generic[A]):
    """Row `i` of each column is a step of environment `worker[i]`. Observations are leaves."""

    obs: list[A]
    next_obs: list[A]
    action: A
    reward: A
    terminated: A
    is_last: A
    worker: A
    extras: dict[str, A] = field(default_factory=dict)
    infos: list[State] = field(default_factory=list)
    """Each step's `info`, where the agent asks for it."""

    def flat(self) -> list[A]:
        scalars = self.action, self.reward, self.terminated, self.is_last, self.worker
        return [*self.obs, *self.next_obs, *scalars, *self.extras.values()]

    def like(self, flat: Iterable[B]) -> "Columns[B]":
        """The inverse of `flat`."""
        flat, count = [*flat], len(self.obs)
        action, reward, terminated, is_last, worker, *extras = flat[2 * count :]
        named = dict(zip(self.extras, extras, strict=True)) if extras else {}
        return Columns(
            flat[:count],
            flat[count : 2 * count],
            action,
            reward,
            terminated,
            is_last,
            worker,
            named,
        )

    def map(self, function: Callable[[A], B]) -> "Columns[B]":
        return self.like(map(function, self.flat()))

    def __len__(self: "Transitions") -> int:
        return len(self.worker)

    @property
    def count(self: "Transitions") -> int:
        """The rows that are not absent."""
        return (self.worker != ABSENT).sum()

    def rows(self: "Transitions", index: Sequence[int] | np.ndarray) -> "Transitions":
        steps = self.map(lambda column: column[index])
        steps.infos = [self.infos[row] for row in index] if self.infos else []
        return steps

    def present(self: "Transitions") -> "Transitions":
        """Without the rows that are `ABSENT`."""
        is_whole = ABSENT not in self.worker.tolist()
        return self if is_whole else self.rows(np.flatnonzero(self.worker != ABSENT))

    def each(self: "Transitions", format: ObservationFormat) -> Iterator[tuple[int, Step]]:
        """The environment of each row, and its step as replays take it."""
        columns = {"obs": format.rows(self.obs), "action": self.action}
        columns |= {"reward": self.reward.tolist(), "next_obs": format.rows(self.next_obs)}
        columns |= {"terminated": self.terminated.tolist(), "is_last": self.is_last.tolist()}
        columns |= self.extras | ({"info": self.infos} if self.infos else {})
        for row, worker in enumerate(self.worker.tolist()):
            yield worker, {name: column[row] for name, column in columns.items()}


Transitions = Columns[np.ndarray]


def concatenated(parts: Sequence[Transitions]) -> Transitions:
    steps = parts[0].like(map(np.concatenate, zip(*(part.flat() for part in parts), strict=True)))
    steps.infos = [info for part in parts for info in part.infos]
    return steps


def numbered(worker: np.ndarray, first: int) -> tuple[np.ndarray, int]:
    """A number for each row that is not absent, from `first` on; and the number after those."""
    is_present = worker != ABSENT
    ends = first + is_present.cumsum()
    return np.where(is_present, ends - 1, ABSENT), ends[-1]
