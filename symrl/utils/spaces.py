"""Gymnasium spaces as symrl sees them: checked arrays in, valid actions out."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from symrl.errors import InvalidInputError
from symrl.utils import checks, nests
from symrl.utils.fields import Field
from symrl.utils.types import Observation

# Gymnasium environments write the largest float32 where they mean "no bound".
_UNBOUNDED = 1e30


class ObservationFormat:
    """Checks and converts observations, which have one `Field` for each leaf of their space."""

    def __init__(
        self, space: gym.Space, float_dtype: DTypeLike = np.float32, name: str = "obs"
    ) -> None:
        self._name = name
        nest = _as_nest(space)
        self._template = nests.apply(lambda _: None, nest)
        if not (found := nests.leaves(nest)):
            raise InvalidInputError(f"The space of {name} is empty: {space}.")
        self.paths = [path for path, _ in found]
        self.fields = [Field(nests.label((name, *path)), leaf, float_dtype) for path, leaf in found]
        self.is_nested = self.paths != [()]
        self.flat_dim = sum(field.flat_dim for field in self.fields)
        self.nbytes = sum(field.size * field.dtype.itemsize for field in self.fields)

    def split(self, obs: object) -> list[Any]:
        """The leaves of `obs` in the order of `fields`, matched by key and not yet checked."""
        if not self.is_nested:
            return [obs]
        if _has_structure(obs, self._template):
            return [nests.pick(obs, path) for path in self.paths]
        got = f"the keys {list(obs)}" if isinstance(obs, Mapping) else f"{obs!r:.80}"
        wanted = ", ".join(field.name for field in self.fields)
        raise InvalidInputError(
            f"{self._name} must be a dict or tuple with {wanted}; got {got}. "
            "A batch has that same structure, with a first axis on each array."
        )

    def join(self, leaves: Sequence[Observation]) -> Observation:
        """The inverse of `split`."""
        return nests.rebuild(self._template, leaves) if self.is_nested else leaves[0]

    def one(self, obs: object) -> Observation:
        """A checked copy of one observation."""
        if not self.is_nested:
            return self.fields[0].one(obs)
        return self.join(self._checked(obs))

    def row(self, obs: object) -> list[np.ndarray]:
        """The checked leaves of one observation, as batches of one."""
        if not self.is_nested:
            return [self.fields[0].one(obs)[None]]
        return [leaf[None] for leaf in self._checked(obs)]

    def batch(self, obs: object) -> Observation:
        """A checked copy of a batch."""
        return self.join([f.batch(x) for f, x in zip(self.fields, self.split(obs), strict=True)])

    def leaves(self, obs: Observation, is_batch: bool) -> list[np.ndarray]:
        """The checked leaves of a batch, or of one observation as a batch of one."""
        if not is_batch:
            return self.row(obs)
        leaves = self.split(self.batch(obs))
        rows = {field.name: len(leaf) for field, leaf in zip(self.fields, leaves, strict=True)}
        if len({*rows.values()}) > 1 or 0 in rows.values():
            raise InvalidInputError(
                f"obs is a batch without rows, or with unequal numbers: {rows}."
            )
        return leaves

    def put(self, leaves: list[np.ndarray], row: int, obs: object) -> None:
        """Checks one observation, and writes it into a row of a batch's leaves."""
        for place, value in enumerate(self._checked(obs)):
            leaves[place][row] = value

    def rows(self, leaves: list[np.ndarray]) -> Sequence[Observation] | np.ndarray:
        """The leaves of a batch as a sequence of single observations."""
        return [*map(self.join, zip(*leaves, strict=True))] if self.is_nested else leaves[0]

    def is_batch(self, obs: object) -> bool:
        """Whether `obs` has a batch axis."""
        field = self.fields[0]
        return checks.array(field.name, self.split(obs)[0]).ndim > len(field.shape)

    def _checked(self, obs: object) -> list[np.ndarray]:
        return [field.one(x) for field, x in zip(self.fields, self.split(obs), strict=True)]


def _has_structure(value: object, template: object) -> bool:
    if isinstance(template, dict):
        if not isinstance(value, (dict, Mapping)):
            return False
        return all(k in value and _has_structure(value[k], child) for k, child in template.items())
    if not isinstance(template, tuple):
        return True
    if not isinstance(value, tuple | list) or len(value) != len(template):
        return False
    # A list of tuples is a list of observations, which would be read transposed.
    if isinstance(value, list) and all(isinstance(item, tuple) for item in value):
        return False
    return all(map(_has_structure, value, template))


def _as_nest(space: object) -> object:
    if isinstance(space, spaces.Dict):
        # Spaces that differ only in the order of their keys are equal, and need one layout.
        return {key: _as_nest(space[key]) for key in sorted(space.spaces, key=str)}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_nest(child) for child in space.spaces)
    # A bare tuple or dict is no space; as a leaf it gets Field's message.
    return repr(space) if isinstance(space, tuple | Mapping) else space


class ActionBounds:
    """The limits of a float Box in `dtype`, rounded inward so that they lie inside the space."""

    def __init__(self, space: spaces.Box, dtype: DTypeLike) -> None:
        with np.errstate(over="ignore"):
            low, high = space.low.astype(dtype), space.high.astype(dtype)
            self.low = np.where(low < space.low, np.nextafter(low, high), low)
            self.high = np.where(high > space.high, np.nextafter(high, low), high)
        bounded = (space.low > -_UNBOUNDED) & (space.high < _UNBOUNDED)
        self.is_bounded = bool(bounded.all())
        low = np.where(bounded, space.low, -1).astype(np.float64)
        high = np.where(bounded, space.high, 1).astype(np.float64)
        # A component without both bounds has centre 0 and radius 1.
        self.center = np.asarray((low + high) / 2, dtype)
        self.radius = np.asarray((high - low) / 2, dtype)

    def clip(self, actions: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(actions, self.low), self.high)


class EnvSpec:
    """The `observation_space` and `action_space` of an environment.

    `observation_dim` and `action_dim` are flat sizes, in which a discrete component counts once for
    each of its choices.
    """

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_dim = ObservationFormat(observation_space).flat_dim
        self.action_dim = ObservationFormat(action_space, name="action").flat_dim

    @classmethod
    def from_env(cls, env: object) -> "EnvSpec":
        """Returns the spec of `env`; for a vector environment, that of one member."""
        if isinstance(env, gym.vector.VectorEnv):
            return cls(env.single_observation_space, env.single_action_space)
        if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
            raise InvalidInputError(f"Expected a Gymnasium environment, got {env!r:.80}.")
        if not isinstance(env.observation_space, gym.Space):
            raise old_gym_error("its spaces are not Gymnasium's")
        return cls(env.observation_space, env.action_space)

    def __eq__(self, other: object) -> bool:
        own = self.observation_space, self.action_space
        return isinstance(other, EnvSpec) and own == (other.observation_space, other.action_space)

    def __repr__(self) -> str:
        return f"EnvSpec({self.observation_space}, {self.action_space})"


def is_continuous(space: object) -> TypeGuard[spaces.Box]:
    return isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind == "f"


def continuous_bounds(
    user: str, space: object, dtype: DTypeLike, *, bounded: bool = True
) -> ActionBounds:
    """The bounds of an action space that `user` needs to be a float Box."""
    if not is_continuous(space):
        raise InvalidInputError(
            f"{user} needs continuous actions (a Box of floats), got {space}. "
            "For discrete or mixed actions use PPO."
        )
    bounds = ActionBounds(space, dtype)
    if bounded and not bounds.is_bounded:
        raise InvalidInputError(
            f"{user} squashes its actions and so needs finite bounds, but {space} is unbounded. "
            "Give the space bounds (gymnasium.wrappers.TransformAction), or use PPO."
        )
    return bounds


def old_gym_error(sign: str) -> InvalidInputError:
    return InvalidInputError(
        f"This environment follows the old Gym API: {sign}. symrl needs Gymnasium's, where "
        "reset(seed=) returns (obs, info) and step returns (obs, reward, terminated, truncated, "
        "info). Port the environment, or wrap it with the shimmy package."
    )


def as_spec(spec: object) -> EnvSpec:
    """An `EnvSpec`, given as one or as an environment."""
    return spec if isinstance(spec, EnvSpec) else EnvSpec.from_env(spec)
