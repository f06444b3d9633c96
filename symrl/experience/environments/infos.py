"""What a step's `info` says, in each of Gymnasium's forms."""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symrl.basics.types import State

_MAX_DEPTH, _MAX_ARRAY = 4, 1024


def of_member(index: int, infos: Mapping[str, Any] | Sequence[State]) -> State:
    """One environment's part of a vector environment's `info`."""
    if not isinstance(infos, Mapping):
        return infos[index]
    return {
        key: of_member(index, values) if isinstance(values, Mapping) else values[index]
        for key, values in infos.items()
        if isinstance(values, np.ndarray | Mapping)
        and f"_{key}" in infos
        and infos[f"_{key}"][index]
    }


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
            found[key] = value
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            found[key] = storable(value, depth + 1)
        elif isinstance(value, np.ndarray | list | tuple):
            with contextlib.suppress(ValueError, TypeError):
                array = np.asarray(value)
                if array.dtype.kind in "biuf" and array.size <= _MAX_ARRAY:
                    found[key] = copy.deepcopy(value)
    return found
