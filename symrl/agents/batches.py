"""Checks a batch that the user hands to `learn`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from symrl import checks, nests
from symrl.errors import InvalidInputError
from symrl.executors.methods import column, same_rows
from symrl.experience.steps import flags, length


def checked_batch(
    policy: Any, batch: Mapping[str, Any], required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The arrays of `batch` in the policy's dtype, with `(B,)` for each one number a row."""
    for name in batch:
        if name not in required + optional:
            raise checks.unknown("argument", name, (*required, *optional, "max_updates"))
    if missing := [name for name in required if name not in batch]:
        raise InvalidInputError(
            f"learn needs {', '.join(required)}; missing: {', '.join(missing)}."
        )
    checked = {}
    for name, value in batch.items():
        if name in ("obs", "next_obs"):
            checked[name] = policy._format.batch(value)
        elif name == "action":
            checked[name] = policy._action.batch(value)
        elif name in ("terminated", "truncated"):
            checked[name] = flags(name, value, length(name, value))
        else:
            checked[name] = column(name, checks.array(name, value), policy.dtype)
    same_rows(**checked)
    return checked


def blank_batch(policy: Any, rows: tuple[int, ...]) -> dict[str, Any]:
    """Valid zero-like `obs` and `action` with the leading shape `rows`, to compile against."""

    def blank(field: Any) -> np.ndarray:
        value = np.zeros(field.shape) if field.start is None else field.start.reshape(field.shape)
        return np.broadcast_to(value.astype(field.dtype), (*rows, *field.shape))

    obs = policy._format.join([blank(field) for field in policy._format.fields])
    return {"obs": obs, "action": blank(policy._action)}


def last_values(metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The metrics of the last step of a block."""
    return {name: float(values.item(-1)) for name, values in metrics.items()}


def take(nest: Any, rows: Any) -> Any:
    return nests.apply(lambda leaf: leaf[rows], nest)
