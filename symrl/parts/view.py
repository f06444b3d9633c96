"""`View`: what a part sees of an observation."""

from collections.abc import Mapping, Sequence
from typing import cast

import gymnasium as gym
import tensorflow as tf

from symrl.errors import InvalidInputError
from symrl.utils import checks
from symrl.utils.spaces import ObservationFormat
from symrl.utils.types import Observation


class View:
    """A `space` without some keys. `seen` and `ignored` are places among the `whole`'s leaves.

    The part's graph still takes every leaf, so that all else can treat it like any other.
    """

    def __init__(self, space: gym.Space, keys: Sequence[str]) -> None:
        self.whole, self.space = ObservationFormat(space), visible_space(space, keys)
        self.format, self._keys = ObservationFormat(self.space), keys
        self.seen = [*map(self.whole.paths.index, self.format.paths)]
        self.ignored = [i for i in range(len(self.whole.paths)) if i not in self.seen]

    def completed(self, obs: Observation) -> Observation:
        """With blanks under the ignored keys, where it has none."""
        if not self._keys or not isinstance(obs, Mapping) or obs.keys() >= {*self._keys}:
            return obs
        first, field = self.format.split(obs)[0], self.format.fields[0]
        shape = tuple(first.shape) if tf.is_tensor(first) else checks.array(field.name, first).shape
        rows = shape[: len(shape) > len(field.shape)]
        blanks = self.whole.join([x.blank(rows) for x in self.whole.fields])
        return cast(dict[str, Observation], blanks) | dict(obs)


def visible_space(space: gym.Space, keys: Sequence[str]) -> gym.Space:
    if not keys:
        return space
    if not isinstance(space, gym.spaces.Dict):
        raise InvalidInputError(
            f"Only a Dict observation has keys to keep from a policy, not {space}."
        )
    for key in keys:
        if key not in space.spaces:
            raise checks.unknown("observation key", key, map(str, space.spaces))
    if not (rest := [(key, child) for key, child in space.items() if key not in keys]):
        raise InvalidInputError(f"Without {', '.join(keys)}, the policy would see nothing.")
    return gym.spaces.Dict(rest)
