"""A Python value as it stands now, so that a later change can be told."""

import collections
import dataclasses
import types
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from symrl.utils.origins import is_users

ABSENT = object()
MAX_ITEMS, MAX_DEPTH = 10_000, 3


def snapshot(value: object, depth: int = 0) -> object:
    """Something that is equal for equal data. `ABSENT` if the value is not data."""
    if isinstance(value, int | float | str | np.generic | None):
        return value if value == value else "NaN"
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        is_small = value.shape.num_elements() <= MAX_ITEMS
        return snapshot(np.array(value)) if is_small else id(value)
    if isinstance(value, np.ndarray):
        is_fixed = value.size > MAX_ITEMS and not value.flags.writeable
        return id(value) if is_fixed else (value.shape, value.tobytes())
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if dataclasses.is_dataclass(value) and type(value).__dataclass_params__.frozen:  # type: ignore[union-attr]
        return value
    if depth >= MAX_DEPTH or (items := items_of(value)) is None:
        return ABSENT
    if len(items) > MAX_ITEMS:
        return [*map(id, items.values())]
    taken = ((key, snapshot(item, depth + 1)) for key, item in items.items())
    return [each for each in taken if each[1] is not ABSENT]


def items_of(value: object) -> Mapping[object, object] | None:
    """Of a container or a record. Any other object may change in ways that no step looks at."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    is_record = dataclasses.is_dataclass(value) and is_users(type(value))
    is_part = hasattr(value, "set_state") or callable(value)
    if (is_record or isinstance(value, types.SimpleNamespace)) and not is_part:
        return getattr(value, "__dict__", None)
    return None
