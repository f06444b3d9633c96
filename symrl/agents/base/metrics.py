"""The metrics of the latest update, which compiled code leaves for Python to fetch."""

from collections.abc import Mapping

import numpy as np

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Buffer, Held
from symrl.utils.types import Metrics


class LatestMetrics:
    _is_fresh = Held[bool](bool)

    def __init__(self) -> None:
        self._is_fresh, self._given = False, Metrics()
        self._buffers: dict[str, Buffer] = {}

    def put(self, metrics: Mapping[str, float]) -> None:
        self._is_fresh = recording.current() is not None
        if recording.current() is None:
            self._given = dict(metrics)
            return
        for name, value in metrics.items():
            self._buffers.setdefault(name, Buffer.zeros((), np.float64)).set(value)

    def take(self) -> Metrics:
        """Nothing, if there has been no update since the last call."""
        if recording.current() is not None:
            return {}
        found = (
            {k: x.array.item() for k, x in self._buffers.items()} if self._is_fresh else self._given
        )
        self._is_fresh, self._given = False, {}
        return found
