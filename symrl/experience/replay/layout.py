"""The shapes and dtypes in which a replay stores its steps."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from symrl.basics import checks, nests
from symrl.basics.fields import Column
from symrl.errors import InvalidInputError
from symrl.experience.steps import Step, require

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

    def one(self, step: Step) -> tuple[bytes, bytes, bytes, float]:
        """The checked obs, next_obs, action with the extras, and reward of one step."""
        try:
            obs, next_obs, action = step["obs"], step["next_obs"], step["action"]
            reward, _ = step["reward"], step["terminated"]
        except (KeyError, IndexError, TypeError):
            require(step, "obs", "action", "reward", "next_obs", "terminated")
            raise
        if not (isinstance(reward, _FLOATS) and abs(float(reward)) <= self._largest_reward):
            reward = self.reward.one(reward)[()]
        # The usual step, three short vectors as stored, is checked in one go.
        if (
            type(obs) is type(next_obs) is type(action) is np.ndarray
            and (obs.dtype, obs.shape, next_obs.dtype, next_obs.shape, action.dtype, action.shape)
            == self._short_vectors
            and math.isfinite(sum(obs.tolist() + next_obs.tolist() + action.tolist()))
        ):
            return obs.tobytes(), next_obs.tobytes(), action.tobytes(), reward
        if self.extras:
            require(step, *(column.name for column in self.extras))
        return (
            _packed(self.obs, _split("obs", obs, self.template)),
            _packed(self.next_obs, _split("next_obs", next_obs, self.template)),
            _packed([self.action, *self.extras], [action, *(step[c.name] for c in self.extras)]),
            reward,
        )

    def observations(self, name: str, obs: object, count: int) -> list[np.ndarray]:
        """The checked leaves of `count` observations; `name` is "obs" or "next_obs"."""
        columns = self.obs if name == "obs" else self.next_obs
        leaves = _split(name, obs, self.template)
        return [column.batch(leaf, count) for column, leaf in zip(columns, leaves, strict=True)]

    def summary(self) -> dict[str, str]:
        """The dtype and shape of each column, by name."""
        return {c.name: f"{c.dtype}{list(c.shape)}" for c in (*self.obs, self.action, *self.extras)}


def _packed(columns: Sequence[Column], values: Sequence[object]) -> bytes:
    return b"".join(map(np.ndarray.tobytes, map(Column.one, columns, values)))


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
