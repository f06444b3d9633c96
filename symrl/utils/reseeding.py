"""The random generators that an object of the user's holds."""

import inspect
import random
import types
from collections.abc import Iterator

import numpy as np

from symrl.utils.seeds import derive

Generator = np.random.Generator | np.random.RandomState | random.Random
_SHARED = (type, types.ModuleType)


def reseed_within(owner: object, seed: int) -> None:
    """Gives each one a seed of its own, so that copies of `owner` draw differently."""
    for name, generator in _generators(owner):
        own = derive(seed, name)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def _generators(value: object, path: str = "") -> Iterator[tuple[str, Generator]]:
    if isinstance(value, Generator):
        yield path, value
    elif path.count("/") < 4 and not inspect.isroutine(value) and not isinstance(value, _SHARED):
        items = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        items = items if isinstance(items, dict) else getattr(value, "__dict__", {})
        for key, item in items.items():
            yield from _generators(item, f"{path}/{key}")
