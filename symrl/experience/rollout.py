"""The steps that an on-policy agent has gathered since its last update."""

from symrl.basics.spaces import ObservationFormat
from symrl.basics.types import Observation, State
from symrl.experience.transitions import Transitions


class Rollout:
    """Checked steps in the order in which they came, from any number of environments."""

    def __init__(self, format: ObservationFormat) -> None:
        self._format = format
        self._parts: list[Transitions] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    @property
    def ends_an_episode(self) -> bool:
        return bool(self._parts and self._parts[-1].is_last[-1])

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
        join, columns = self._format.join, steps.get_state()
        extras = columns.pop("extras")
        return columns | extras | {"obs": join(steps.obs), "next_obs": join(steps.next_obs)}

    def get_state(self) -> State | None:
        return Transitions.concatenate(self._parts).get_state() if self._parts else None

    def set_state(self, state: State | None) -> None:
        self._parts = [] if state is None else [Transitions.from_state(self._format, state)]
        self._size = sum(map(len, self._parts))
