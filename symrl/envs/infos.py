"""What a step's `info` says, in each of Gymnasium's forms."""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symrl.errors import InvalidInputError
from symrl.utils import nests
from symrl.utils.types import State

_MAX_DEPTH, _MAX_ARRAY = 4, 1024


def of_member(index: int, infos: Mapping[str, Any] | Sequence[State], count: int) -> State:
    """One environment's part of the `info` of `count` of them, or one step's of as many steps.

    A key without the mask `_key` is everyone's, and so is a value without a row for each.
    """
    if not isinstance(infos, Mapping):
        return infos[index]
    found = {}
    for key, values in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_mask or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            found[key] = of_member(index, values, count)
        elif isinstance(values, tuple) and _are_parts(values, count):
            found[key] = nests.apply(lambda rows: None if rows is None else rows[index], values)
        else:
            found[key] = values[index] if rows_in(values) == count else values
    return found


def _are_parts(values: tuple[object, ...], count: int) -> bool:
    """Whether it has a batch for each part, as a Tuple space has, and not a row for each."""
    parts = [x for x in nests.flatten(values) if x is not None]
    return bool(parts) and all(getattr(x, "ndim", 0) > 1 and len(x) == count for x in parts)


def of_steps(told: Mapping[str, object] | Sequence[State], count: int) -> list[State]:
    """The storable `info` of each recorded step, from a list of them or a dict of columns."""
    if not isinstance(told, Mapping) and rows_in(told) != count:
        raise InvalidInputError("info needs a dict for each step, or must be a dict of columns.")
    return [storable(of_member(row, told, count)) for row in range(count)]


def rows_in(values: object) -> int | None:
    """The length of a list, or of any library's array."""
    if isinstance(values, list | tuple):
        return len(values)
    return next(iter(getattr(values, "shape", ())), None)


def as_columns(infos: Sequence[Mapping[str, object]]) -> State:
    """The inverse of `of_member`, in arrays of numbers or text. What makes none is left out."""
    columns: State = {}
    for key in {key: None for info in infos for key in info}:
        values = [info.get(key) for info in infos]
        is_given = np.array([value is not None for value in values])
        example = values[is_given.argmax()]
        if isinstance(example, Mapping):
            columns[key] = as_columns([x if isinstance(x, Mapping) else {} for x in values])
        else:
            with contextlib.suppress(ValueError):
                column = np.array([example if value is None else value for value in values])
                columns |= {key: column} if column.dtype.kind in "biufU" else {}
        if key in columns and not is_given.all():
            columns[f"_{key}"] = is_given
    return columns


def numbers(info: object, prefix: str = "") -> dict[str, float]:
    """Its finite numbers. Nested ones are named `outer/inner`, and each name fits on a line."""
    found = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        name = prefix + " ".join(str(key).split())
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, int | float) and abs(value) < math.inf:
            found[name] = float(value)
        elif name.count("/") < _MAX_DEPTH:
            found |= numbers(value, f"{name}/")
    return found


def storable(info: object, depth: int = 0) -> State:
    """A copy of its numbers, text and small arrays, also of nested ones."""
    found: State = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if not isinstance(key, str):
            continue
        if isinstance(value, int | float | str | np.number | np.bool_ | None):
            found[key] = str(value) if isinstance(value, np.str_) else value
        elif isinstance(value, bytes):  # as HDF5 gives text back
            found[key] = value.decode(errors="replace")
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            found[key] = storable(value, depth + 1)
        elif isinstance(value, np.ndarray | list | tuple):
            with contextlib.suppress(ValueError, TypeError):
                array = np.asarray(value)
                if array.dtype.kind in "biuf" and array.size <= _MAX_ARRAY:
                    found[key] = copy.deepcopy(value)
    return found
