"""What a step must hold, and the checks that turn one into values a replay can store."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from symrl import checks, nests
from symrl.errors import InvalidInputError

Step = Mapping[str, Any]
Worker = int | str

_FLOATS = (float, np.float32)


def require(step: Any, *keys: str) -> None:
    """Refuses anything but a dict with these keys."""
    if not isinstance(step, Mapping):
        raise InvalidInputError(f"Expected a dict with {', '.join(keys)}; got {step!r:.80}.")
    for key in keys:
        if key not in step:
            raise InvalidInputError(f"The key {key!r} is missing; got the keys {list(step)}.")


def worker_key(worker: Any) -> Worker:
    """The worker as a plain int or str, which a checkpoint can hold."""
    if isinstance(worker, int | np.integer):
        return int(worker)
    if isinstance(worker, str):
        return str(worker)
    raise InvalidInputError(f"worker must be a whole number or a name, got {worker!r:.80}.")


def flag(name: str, value: Any) -> bool:
    """One flag: a bool, 0 or 1, or an array that holds one of them."""
    if value is False or value is np.False_:
        return False
    if value is True or value is np.True_:
        return True
    array = np.asarray(value, object)
    if array.size != 1 or array.item() not in (0, 1):
        raise InvalidInputError(f"{name} must be True or False, got {value!r:.80}.")
    return bool(array.item())


def flags(name: str, value: Any, count: int) -> np.ndarray:
    """`count` flags as a bool array."""
    array = series(name, value, count)
    if array.dtype != bool and not ((array == 0) | (array == 1)).all():
        raise InvalidInputError(f"{name} must hold only True and False, or 0 and 1.")
    return array.astype(bool)


def series(name: str, value: Any, count: int) -> np.ndarray:
    """One number for each of `count` steps, shaped `(count,)`."""
    array = checks.array(name, value)
    if array.shape not in ((count,), (count, 1)):
        raise InvalidInputError(f"{name} must have shape ({count},), got {array.shape}.")
    return array.reshape(count)


def length(name: str, value: Any) -> int:
    """The number of steps in an array that has one row for each."""
    array = checks.array(name, value)
    if array.ndim == 0:
        raise InvalidInputError(f"{name} must have one row for each step, got {value!r:.80}.")
    return len(array)


def boundaries(step: Step) -> tuple[bool, bool, bool]:
    """Whether the step is its episode's first, whether it terminated, and whether it is last."""
    first, terminated = step.get("is_first", False), step.get("terminated", False)
    last, truncated = step.get("is_last", False), step.get("truncated", False)
    if "is_last" not in step and "truncated" not in step:
        require(step, "is_last")
    if first is terminated is last is truncated is False:
        return False, False, False
    terminated = flag("terminated", terminated)
    last = terminated | flag("is_last", last) | flag("truncated", truncated)
    return flag("is_first", first), terminated, last


def episode_ends(steps: Step, count: int) -> np.ndarray:
    """Which of `count` consecutive steps end an episode. The final one always does."""
    if "truncated" not in steps:
        require(steps, "is_last")
    ends = np.zeros(count, bool)
    for name in ("terminated", "is_last", "truncated"):
        if name in steps:
            ends |= flags(name, steps[name], count)
    if "is_first" in steps:
        ends[:-1] |= flags("is_first", steps["is_first"], count)[1:]
    ends[-1:] = True
    return ends


class Column:
    """The shape and dtype in which one array of every step is stored."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        self.name, self.shape, self.size = name, shape, math.prod(shape)
        self.dtype = np.dtype(np.dtype(dtype).name)  # In this machine's byte order.
        self.nbytes = self.size * self.dtype.itemsize
        if self.size == 0:
            raise InvalidInputError(f"{name} is empty: its shape is {shape}.")

    @classmethod
    def like(cls, name: str, values: list[Any], batched: bool) -> "Column":
        """The column for these examples, of which the first gives the shape."""
        arrays = [checks.array(name, value) for value in values]
        shape = arrays[0].shape[batched:]
        dtypes = [a.dtype for a, v in zip(arrays, values, strict=True) if hasattr(v, "dtype")]
        dtype = np.result_type(*(dtypes or arrays))
        # Python's numbers state no dtype, and [0, 0] is usually followed by fractions.
        # A lone int is a discrete choice.
        if not dtypes and (dtype == np.float64 or (dtype == np.int64 and shape)):
            dtype = np.dtype(np.float32)
        return cls(name, shape, dtype)

    def one(self, value: Any) -> bytes:
        """One checked value, as stored."""
        if type(value) is not np.ndarray or value.dtype != self.dtype:
            value = checks.array(self.name, value)
        if value.shape != self.shape and not value.size == self.size == 1:
            raise InvalidInputError(f"{self.name} must have shape {self.shape}, got {value.shape}.")
        return self._converted(value).tobytes()

    def many(self, value: Any, count: int) -> np.ndarray:
        """`count` checked values, shaped `(count, *shape)`."""
        array, shape = checks.array(self.name, value), (count, *self.shape)
        if array.shape != shape and not (self.size == 1 and array.shape in ((count,), (count, 1))):
            raise InvalidInputError(f"{self.name} must have shape {shape}, got {array.shape}.")
        return self._converted(array.reshape(shape))

    def _converted(self, array: np.ndarray) -> np.ndarray:
        if not checks.all_finite(array):
            raise InvalidInputError(f"{self.name} must be finite, but holds NaN or infinity.")
        if array.dtype == self.dtype:
            return array
        with np.errstate(over="ignore", invalid="ignore"):
            result = array.astype(self.dtype)
        if not (checks.all_finite(result) if self.dtype.kind == "f" else (result == array).all()):
            raise InvalidInputError(
                f"{self.name} is stored as {self.dtype}, which cannot hold {array!s:.80}. "
                "The first step sets each dtype, so give it arrays of a wider one."
            )
        return result


class Layout:
    """The columns of a step. `template` is the observation's nest, with None for each leaf."""

    def __init__(self, template: Any, obs: list[Column], action: Column) -> None:
        self.template, self.obs, self.action = template, obs, action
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
        if template is None and all(len(c.shape) == 1 and c.size <= 64 for c in (*obs, action)):
            self._short_vectors = (obs[0].dtype, obs[0].shape) * 2 + (action.dtype, action.shape)

    @classmethod
    def like(cls, step: Step, *, batched: bool = False) -> "Layout":
        """The layout of this step, or of these steps if they are `batched`."""
        require(step, "obs", "action", "next_obs")
        template = _template(step["obs"])
        paths = [path for path, _ in nests.leaves(template)]
        examples = [_split(name, step[name], template) for name in ("obs", "next_obs")]
        obs = [
            Column.like(nests.label(("obs", *path)), values, batched)
            for path, *values in zip(paths, *examples, strict=True)
        ]
        return cls(template, obs, Column.like("action", [step["action"]], batched))

    def one(self, step: Step) -> tuple[bytes, bytes, bytes, float]:
        """The checked obs, next_obs, action and reward of one step."""
        try:
            obs, next_obs, action = step["obs"], step["next_obs"], step["action"]
            reward, _ = step["reward"], step["terminated"]
        except (KeyError, IndexError, TypeError):
            require(step, "obs", "action", "reward", "next_obs", "terminated")
            raise
        if not (isinstance(reward, _FLOATS) and abs(float(reward)) <= self._largest_reward):
            reward = np.frombuffer(self.reward.one(reward), self.reward.dtype)[0]
        # The usual step, three short vectors as stored, is checked in one go.
        if (
            type(obs) is type(next_obs) is type(action) is np.ndarray
            and (obs.dtype, obs.shape, next_obs.dtype, next_obs.shape, action.dtype, action.shape)
            == self._short_vectors
            and math.isfinite(sum(obs.tolist() + next_obs.tolist() + action.tolist()))
        ):
            return obs.tobytes(), next_obs.tobytes(), action.tobytes(), reward
        if self.template is None:
            obs, next_obs = self.obs[0].one(obs), self.next_obs[0].one(next_obs)
        else:
            obs = b"".join(map(Column.one, self.obs, _split("obs", obs, self.template)))
            next_leaves = _split("next_obs", next_obs, self.template)
            next_obs = b"".join(map(Column.one, self.next_obs, next_leaves))
        return obs, next_obs, self.action.one(action), reward

    def observations(self, name: str, obs: Any, count: int) -> list[np.ndarray]:
        """The checked leaves of `count` observations; `name` is "obs" or "next_obs"."""
        columns = self.obs if name == "obs" else self.next_obs
        leaves = _split(name, obs, self.template)
        return [column.many(leaf, count) for column, leaf in zip(columns, leaves, strict=True)]

    def summary(self) -> dict[str, str]:
        """The dtype and shape of each column, by name."""
        return {c.name: f"{c.dtype}{list(c.shape)}" for c in (*self.obs, self.action)}


def _template(obs: Any) -> Any:
    if isinstance(obs, Mapping):
        return {key: _template(child) for key, child in obs.items()}
    if not isinstance(obs, tuple):
        return None
    # (0.5, 1.0) is a vector, but (14, 10, 0) is what a Tuple of Discrete spaces gives.
    if all(isinstance(item, int | float) for item in obs) and float in map(type, obs):
        return None
    return tuple(_template(child) for child in obs)


def _split(name: str, obs: Any, template: Any) -> list[Any]:
    """The leaves of `obs` in the order of `template`, matched by key."""
    if template is None:
        return [obs]
    if isinstance(template, dict):
        if not isinstance(obs, dict | Mapping) or obs.keys() != template.keys():
            got = list(obs) if isinstance(obs, Mapping) else f"{obs!r:.80}"
            raise InvalidInputError(f"{name} must be a dict with keys {list(template)}, got {got}.")
        children: Any = template.items()
    else:
        if not isinstance(obs, tuple | list) or len(obs) != len(template):
            raise InvalidInputError(f"{name} must be a tuple of {len(template)}, got {obs!r:.80}.")
        children = enumerate(template)
    return [leaf for key, child in children for leaf in _split(f"{name}/{key}", obs[key], child)]
