"""Checks the steps and batches that a user hands to an agent, and makes blank ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from symrl.compiler.frontend.numpy_ops import as_number
from symrl.errors import InvalidInputError
from symrl.executors.methods import column, same_rows
from symrl.experience.masks import MASK
from symrl.experience.step_checks import checked_outcome, flags, length
from symrl.experience.transitions import Transitions
from symrl.policies import Policy
from symrl.utils import checks, nests
from symrl.utils.fields import Column
from symrl.utils.types import MAX_ENVS, Metrics, Observation

Batch = dict[str, Any]
"""Arrays by name, and tensors inside `update`. Observations are nested as their space is."""


def checked_steps(
    policy: Policy,
    obs: Observation,
    action: ArrayLike,
    next_obs: Observation,
    outcome: tuple[ArrayLike, ArrayLike, ArrayLike],
    worker: int,
) -> Transitions:
    """One transition or a batch of them; `outcome` is the reward, terminated and truncated."""
    format, field = policy.observation_format, policy.action_field
    is_batch = format.is_batch(obs)
    leaves = format.leaves(obs, is_batch)
    actions = field.batch(action) if is_batch else field.one(action)[None]
    try:
        following = format.leaves(next_obs, is_batch)
    except InvalidInputError as error:
        raise InvalidInputError(f"next_{error}") from None
    if is_batch:
        reward = np.ravel(checks.array("reward", outcome[0]))
        ends = {"terminated": np.ravel(outcome[1]), "truncated": np.ravel(outcome[2])}
        same_rows(obs=leaves[0], action=actions, reward=reward, next_obs=following[0], **ends)
    outcomes = (
        map(checked_outcome, reward, *ends.values()) if is_batch else [checked_outcome(*outcome)]
    )
    rewards, terminations, lasts = map(np.array, zip(*outcomes, strict=True))
    worker = checks.integer("worker", worker, at_least=0, at_most=MAX_ENVS - len(actions))
    envs = np.arange(worker, worker + len(actions))
    return Transitions(leaves, following, actions, rewards, terminations, lasts, envs)


def checked_batch(
    policy: Policy,
    batch: Batch,
    required: tuple[str, ...],
    optional: tuple[str, ...] = (),
    extras: Sequence[Column] = (),
) -> Batch:
    """The arrays of `batch` in the policy's dtype, with `(B,)` for each one number a row."""
    columns = {x.name: x for x in (policy.action_field, *extras)}
    required += tuple(x.name for x in extras)
    for name in batch:
        if name not in required + optional:
            raise checks.unknown("argument", name, (*required, *optional, "max_updates"))
    if missing := [name for name in required if name not in batch]:
        raise InvalidInputError(
            f"learn needs {', '.join(required)}; missing: {', '.join(missing)}."
        )
    checked: Batch = {}
    for name, value in batch.items():
        if name in ("obs", "next_obs"):
            checked[name] = policy.observation_format.batch(value)
        elif name in columns:
            checked[name] = columns[name].batch(value)
        elif name in ("terminated", "truncated"):
            checked[name] = flags(name, value, length(name, value))
        else:
            checked[name] = column(name, checks.array(name, value), policy.dtype)
    same_rows(**checked)
    if policy.mask_field is not None:
        require_allowed(policy, checked[MASK], checked["action"])
    return checked


def blank_batch(policy: Policy, rows: tuple[int, ...], extras: Sequence[Column]) -> Batch:
    """Valid zero-like `obs`, `action` and extras with the leading shape `rows`."""
    format = policy.observation_format
    obs = format.join([field.blank(rows) for field in format.fields])
    return {"obs": obs} | {x.name: x.blank(rows) for x in (policy.action_field, *extras)}


def named_metrics(result: object) -> Batch:
    if not isinstance(result, dict | None):
        raise InvalidInputError("update must return a dict of metrics by name, or None.")
    return result or {}


def last_values(metrics: Mapping[str, np.ndarray]) -> Metrics:
    """The metrics of the last step of a block; of one with a value for each row, their mean."""
    return {k: as_number(x[-1] if x.ndim == 1 else x[-1].mean()) for k, x in metrics.items()}


def take(nest: Any, rows: object) -> Any:
    return nests.apply(lambda leaf: leaf[rows], nest)


def require_allowed(policy: Policy, masks: np.ndarray, actions: ArrayLike) -> None:
    assert policy.mask_field is not None
    if not (is_allowed := policy.mask_field.allows(masks, np.asarray(actions))).all():
        row = is_allowed.argmin()
        raise InvalidInputError(f"The action of row {row:,} is one that its {MASK} forbids.")
