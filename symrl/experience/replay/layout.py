"""The shapes and dtypes in which a replay stores its steps."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError
from symrl.experience.step_checks import Step, episode_ends, flags, require
from symrl.experience.transitions import Transitions
from symrl.utils import checks, nests
from symrl.utils.fields import Column
from symrl.utils.spaces import ObservationFormat

_FLOATS = (float, np.float32)
Template: TypeAlias = "dict[str | int, Template] | tuple[Template, ...] | None"


class Layout:
    """The columns of a step. `template` is the observation's nest, with None for each leaf."""

    def __init__(
        self, template: Template, obs: list[Column], action: Column, extras: Sequence[Column] = ()
    ) -> None:
        self.template, self.obs, self.action, self.extras = template, obs, action, extras
        self.paths = [path for path, _ in nests.leaves(template)]
        if not obs:
            raise InvalidInputError("obs holds no array.")
        if not all(isinstance(key, str | int) for path in self.paths for key in path):
            raise InvalidInputError(f"The keys of obs must be text or ints, got {self.paths}.")
        self.next_obs = [Column(f"next_{leaf.name}", leaf.shape, leaf.dtype) for leaf in obs]
        is_double = any(column.dtype == np.float64 for column in (*obs, action))
        self.reward = Column("reward", (), np.float64 if is_double else np.float32)
        self._largest_reward = float(np.finfo(self.reward.dtype).max)
        self._short_vectors = None
        are_short = all(len(c.shape) == 1 and c.size <= 64 for c in (*obs, action))
        if template is None and not extras and are_short:
            self._short_vectors = (obs[0].dtype, obs[0].shape) * 2 + (action.dtype, action.shape)

    @classmethod
    def like(cls, step: Step, *, batched: bool = False, extras: Sequence[str] = ()) -> "Layout":
        """The layout of this step, or of these steps if they are `batched`."""
        require(step, "obs", "action", "next_obs", *extras)
        template = _template(step["obs"])
        paths = [path for path, _ in nests.leaves(template)]
        examples = [_split(name, step[name], template) for name in ("obs", "next_obs")]
        obs = [
            _column_like(nests.label(("obs", *path)), values, batched)
            for path, *values in zip(paths, *examples, strict=True)
        ]
        action, *others = (_column_like(k, [step[k]], batched) for k in ("action", *extras))
        return cls(template, obs, action, others)

    def one(self, step: Step) -> list[ArrayLike]:
        """The checked leaves of obs and of next_obs, the action, the reward and the extras."""
        try:
            obs, next_obs, action = step["obs"], step["next_obs"], step["action"]
            reward, _ = step["reward"], step["terminated"]
        except (KeyError, IndexError, TypeError):
            require(step, "obs", "action", "reward", "next_obs", "terminated")
            raise
        if not (isinstance(reward, _FLOATS) and abs(float(reward)) <= self._largest_reward):
            reward = self.reward.one(reward)
        # The usual step, three short vectors as stored, is checked in one go.
        if (
            type(obs) is type(next_obs) is type(action) is np.ndarray
            and (obs.dtype, obs.shape, next_obs.dtype, next_obs.shape, action.dtype, action.shape)
            == self._short_vectors
            and math.isfinite(sum(obs.tolist() + next_obs.tolist() + action.tolist()))
        ):
            return [obs, next_obs, action, reward]
        require(step, *(column.name for column in self.extras))
        leaves = (*self.split("obs", obs), *self.split("next_obs", next_obs), action)
        values = map(Column.one, (*self.obs, *self.next_obs, self.action), leaves)
        return [*values, reward, *(column.one(step[column.name]) for column in self.extras)]

    def many(self, steps: Step, count: int) -> Transitions:
        """Consecutive steps, checked. The final one ends its episode."""
        require(steps, *(column.name for column in self.extras))
        ends = flags("terminated", steps["terminated"], count), episode_ends(steps, count)
        obs, next_obs = (
            [
                x.batch(leaf, count)
                for x, leaf in zip(own, self.split(name, steps[name]), strict=True)
            ]
            for name, own in (("obs", self.obs), ("next_obs", self.next_obs))
        )
        action, reward = (x.batch(steps[x.name], count) for x in (self.action, self.reward))
        extras = {x.name: x.batch(steps[x.name], count) for x in self.extras}
        return Transitions(obs, next_obs, action, reward, *ends, np.zeros(count, int), extras)

    def blank(self) -> Transitions:
        """One step of zeros."""

        def row(column: Column) -> np.ndarray:
            return np.zeros((1, *column.shape), column.dtype)

        obs, next_obs = ([*map(row, self.obs)] for _ in range(2))
        scalars = row(self.reward), np.zeros(1, bool), np.zeros(1, bool), np.zeros(1, np.int64)
        return Transitions(
            obs, next_obs, row(self.action), *scalars, {x.name: row(x) for x in self.extras}
        )

    def fitted(self, steps: Transitions, format: ObservationFormat) -> Transitions | None:
        """An agent's checked steps with their leaves in this order; None if values may not fit."""
        obs, next_obs = (self.split("obs", format.join(x)) for x in (steps.obs, steps.next_obs))
        values = (*obs, steps.action, *(steps.extras.get(x.name) for x in self.extras))
        fits = all(
            x is not None and x.size == len(steps) * own.size and np.can_cast(x.dtype, own.dtype)
            for own, x in zip((*self.obs, self.action, *self.extras), values, strict=True)
        )
        if not fits:
            return None
        extras = {column.name: steps.extras[column.name] for column in self.extras}
        return dataclasses.replace(steps, obs=obs, next_obs=next_obs, extras=extras)

    def split(self, name: str, obs: object) -> list[np.ndarray]:
        return cast(list[np.ndarray], _split(name, obs, self.template))

    def summary(self) -> dict[str, str]:
        """The dtype and shape of each column, by name."""
        return {c.name: f"{c.dtype}{list(c.shape)}" for c in (*self.obs, self.action, *self.extras)}


def _template(obs: object) -> Template:
    if isinstance(obs, Mapping):
        return {key: _template(child) for key, child in obs.items()}
    if not isinstance(obs, tuple):
        return None
    # (0.5, 1.0) is a vector, but (14, 10, 0) is what a Tuple of Discrete spaces gives.
    if all(isinstance(item, int | float) for item in obs) and float in map(type, obs):
        return None
    return tuple(_template(child) for child in obs)


def _split(name: str, obs: object, template: Template) -> list[object]:
    """The leaves of `obs` in the order of `template`, matched by key."""
    if template is None:
        return [obs]
    if isinstance(template, dict):
        if not isinstance(obs, dict | Mapping) or obs.keys() != template.keys():
            got = list(obs) if isinstance(obs, Mapping) else f"{obs!r:.80}"
            raise InvalidInputError(f"{name} must be a dict with keys {list(template)}, got {got}.")
        return [x for k, part in template.items() for x in _split(f"{name}/{k}", obs[k], part)]
    if not isinstance(obs, tuple | list) or len(obs) != len(template):
        raise InvalidInputError(f"{name} must be a tuple of {len(template)}, got {obs!r:.80}.")
    return [x for i, part in enumerate(template) for x in _split(f"{name}/{i}", obs[i], part)]


def _column_like(name: str, values: list[object], batched: bool = False) -> Column:
    """The column for these examples, of which the first gives the shape."""
    arrays = [checks.array(name, value) for value in values]
    shape = arrays[0].shape[batched:]
    dtypes = [a.dtype for a, v in zip(arrays, values, strict=True) if hasattr(v, "dtype")]
    dtype = np.result_type(*(dtypes or arrays))
    # Python's numbers state no dtype, and [0, 0] is usually followed by fractions.
    # A lone int is a discrete choice.
    if not dtypes and (dtype == np.float64 or (dtype == np.int64 and shape)):
        dtype = np.dtype(np.float32)
    return Column(name, shape, dtype)
