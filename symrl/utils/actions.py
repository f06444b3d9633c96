"""Actions of a Dict or Tuple space, which symrl holds as one vector."""

from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from symrl.errors import InvalidInputError
from symrl.utils import checks
from symrl.utils.fields import Field
from symrl.utils.spaces import ObservationFormat
from symrl.utils.types import Observation

_EXACT = 2**24  # the whole numbers that float32 holds


def action_field(space: spaces.Space, dtype: DTypeLike = np.float32) -> Field:
    return MixedField(space, dtype) if is_mixed(space) else Field("action", space, dtype)


def is_mixed(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


class MixedField(Field):
    """The continuous parts, and then the discrete ones, each flat and in the order of their keys.

    `space` is the Box of that vector, and `choices` the field of its discrete end, if any. What
    checks a value takes the vector or the dict or tuple.
    """

    def __init__(self, space: spaces.Space, dtype: DTypeLike) -> None:
        self.format = format = ObservationFormat(space, np.float64, "action")
        self._order = sorted(range(len(format.fields)), key=lambda i: not format.fields[i].is_float)
        parts = [format.fields[i] for i in self._order]
        low, high = np.concatenate([*map(_limits, parts)], axis=1)
        self.continuous = first = sum(part.size for part in parts if part.is_float)
        """The number of continuous components."""
        is_wide = any(part.is_float and part.space.dtype.itemsize > 4 for part in parts)
        own = np.float64 if is_wide else np.float32
        super().__init__("action", spaces.Box(low.astype(own), high.astype(own), dtype=own), dtype)
        self.short_shape, self.choices = None, None
        if first < self.size:
            counts, start = (x[first:].astype(np.int64) for x in (high - low + 1, low))
            self.choices = Field("action", spaces.MultiDiscrete(counts, start=start))

    def one(self, value: object) -> np.ndarray:
        return super().one(self.flat(value))

    def batch(self, value: object, rows: int | None = None) -> np.ndarray:
        return super().batch(self.flat(value), rows)

    def flat(self, value: object) -> object:
        if not isinstance(value, Mapping | tuple | list):
            return value
        is_batch = self.format.is_batch(value)
        leaves = self.format.leaves(value, is_batch)
        flat = np.concatenate([leaves[i].reshape(len(leaves[i]), -1) for i in self._order], axis=1)
        return flat if is_batch else flat[0]

    def nested(self, value: np.ndarray) -> Observation:
        rows = value.shape[:-1]
        return self.parted(value, lambda x, f: f.nested(x.reshape(rows + f.shape))[()])

    def parted(
        self, value: np.ndarray, finish: Callable[[np.ndarray, Field], Observation]
    ) -> Observation:
        """The dict or tuple of what `finish` makes of each part's columns."""
        parts, end = {}, 0
        for place in self._order:
            field = self.format.fields[place]
            parts[place] = finish(value[..., end : (end := end + field.size)], field)
        return self.format.join([parts[place] for place in sorted(parts)])

    def _blank(self) -> np.ndarray:
        return np.clip(0, self.space.low, self.space.high)

    def _converted(self, value: np.ndarray, copy: bool) -> np.ndarray:
        if self.choices is not None:
            self.choices.batch(value.reshape(-1, self.size)[:, self.continuous :])
        return super()._converted(value, copy)


def _limits(part: Field) -> np.ndarray:
    if part.is_float:
        return np.array([part.space.low.ravel(), part.space.high.ravel()], float)
    if part.counts is None:
        raise InvalidInputError(f"{part.name} is a Box of integers. Make it a MultiDiscrete.")
    limits = np.array([part.start, part.start + part.counts - 1], float)
    checks.integer(f"Each choice of {part.name}", abs(limits).max(), at_least=0, at_most=_EXACT)
    return limits
