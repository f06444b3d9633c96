"""The metrics of the latest update, which compiled code leaves for Python to fetch."""

from collections.abc import Mapping

import numpy as np

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array
from symrl.compiler.frontend.recording import Buffer, Held
from symrl.utils.types import Metrics


class LatestMetrics:
    _latest = Held[int](np.int64)
    """Which of `_places` compiled code has written last, or -1."""

    def __init__(self) -> None:
        self._latest, self._given = -1, Metrics()
        self._places: dict[tuple[str, ...], Buffer] = {}

    def put(self, metrics: Mapping[str, float]) -> None:
        if recording.current() is None:
            self._latest, self._given = -1, dict(metrics)
        elif names := tuple(metrics):
            place = self._places.setdefault(names, Buffer.zeros(len(names), np.float64))
            place.set(np.stack([as_array(value, np.float64) for value in metrics.values()]))
            self._latest = [*self._places].index(names)

    def take(self) -> Metrics:
        """Nothing, if there has been no update since the last call."""
        if recording.current() is not None:
            return {}
        found = self._given
        if (latest := self._latest) >= 0:
            names, place = [*self._places.items()][latest]
            found = dict(zip(names, place.array.tolist(), strict=True))
        self._latest, self._given = -1, {}
        return found
