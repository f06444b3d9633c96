"""The metrics of the latest update, which compiled code leaves for Python to fetch."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array
from symrl.compiler.frontend.recording import Buffer, Held
from symrl.compiler.frontend.tracing import Cell
from symrl.executors import Context
from symrl.utils.types import Metrics


class LatestMetrics:
    _latest = Held[int](np.int64)
    """Which of `_places` compiled code has written last, or -1."""

    def __init__(self) -> None:
        self._latest, self._given = -1, Metrics()
        self._places: dict[tuple[str, ...], Buffer] = {}
        self._held: dict[str, Cell] = {}

    def held(
        self, ctx: Context, metrics: Mapping[str, tf.Tensor], device: str
    ) -> dict[str, tf.Tensor]:
        """Within an update: a number from `ctx.every` keeps its last value, in place of a zero."""
        found = dict(metrics)
        for name, value in metrics.items():
            if (
                (is_due := ctx.is_due(value)) is not None
                and tf.is_tensor(value)
                and not value.shape.rank
            ):
                cell = self._held.setdefault(
                    name, Cell(name, np.zeros((), value.dtype.name), device)
                )
                found[name] = tf.where(is_due, value, cell.get())
                cell.set(found[name])
        return found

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
