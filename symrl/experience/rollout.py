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
        stacked = self._stacked(steps)
        return stacked | {key: self._format.join(stacked[key]) for key in _OBSERVATIONS}

    def get_state(self) -> dict[str, Any] | None:
        return self._stacked(self._steps) if self._steps else None

    def set_state(self, state: Mapping[str, Any] | None) -> None:
        columns: dict[str, Any] = {}
        if state is not None:
            for key in _OBSERVATIONS:
                columns[key] = nests.unstack(self._format.batch(self._format.join(state[key])))
            columns["action"] = np.array(state["action"])
            columns |= {key: state[key].tolist() for key in _COLUMNS[1:]}
        self._steps = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]

    def _stacked(self, steps: list[dict[str, Any]]) -> dict[str, Any]:
        leaves = {key: self._format.stack([step[key] for step in steps]) for key in _OBSERVATIONS}
        return leaves | {key: np.array([step[key] for step in steps]) for key in _COLUMNS}
