"""The steps that an on-policy agent has gathered since its last update."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from symrl import nests
from symrl.spaces import ObservationFormat

_OBSERVATIONS = ("obs", "next_obs")
_COLUMNS = ("action", "reward", "terminated", "is_last", "worker")


class Rollout:
    """Checked steps in the order in which they came, from any number of environments."""

    def __init__(self, format: ObservationFormat) -> None:
        self._format = format
        self._steps: list[dict[str, Any]] = []

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def ends_an_episode(self) -> bool:
        return bool(self._steps and self._steps[-1]["is_last"])

    def add(self, step: dict[str, Any], worker: int) -> None:
        step["worker"] = worker
        self._steps.append(step)

    def end_episode(self, worker: int | None) -> None:
        """Marks the newest step of one worker, or of each, as truncated."""
        for env, step in {step["worker"]: step for step in self._steps}.items():
            if worker in (None, env):
                step["is_last"] = True

    def take(self, size: int) -> dict[str, Any]:
        """The newest `size` steps, stacked. All are removed: after an update they are stale."""
        steps, self._steps = self._steps[-size:], []
        stacked = stack_steps(self._format, steps)
        return stacked | {key: self._format.join(stacked[key]) for key in _OBSERVATIONS}

    def get_state(self) -> dict[str, Any] | None:
        return stack_steps(self._format, self._steps) if self._steps else None

    def set_state(self, state: Mapping[str, Any] | None) -> None:
        self._steps = [] if state is None else unstack_steps(self._format, state)


def stack_steps(format: ObservationFormat, steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Steps as columns, in which each observation is a list of leaves."""
    leaves = {key: format.stack([step[key] for step in steps]) for key in _OBSERVATIONS}
    return leaves | {key: np.array([step[key] for step in steps]) for key in _COLUMNS}


def unstack_steps(format: ObservationFormat, stacked: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The inverse of `stack_steps`. It checks and copies the observations."""
    columns: dict[str, Any] = {
        key: nests.unstack(format.batch(format.join(stacked[key]))) for key in _OBSERVATIONS
    }
    columns["action"] = np.array(stacked["action"])
    columns |= {key: stacked[key].tolist() for key in _COLUMNS[1:]}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
