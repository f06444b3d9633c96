"""What an environment holds that symrl cannot see into, and whether anyone else has moved it."""

import collections
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from numbers import Real

import gymnasium as gym
import numpy as np

from symrl.envs.wrapper_stack import Env, is_users, layers


def fingerprint(env: Env) -> dict[str, str]:
    """A digest of each number that the user's environment and wrappers hold, by name.

    symrl cannot restore these, but can tell when a rebuilt episode leaves one different.
    """
    return {
        name: hashlib.sha256(np.asarray(value, float).tobytes()).hexdigest()[:16]
        for layer in filter(is_users, layers(env))
        for name, value in _numbers(type(layer).__name__, layer, depth=2)
    }


def keeps_its_world(env: Env) -> bool:
    """A Box2D world orders its contacts by all that it ever held. LunarLander makes a new one."""
    *_, inner = layers(env)
    is_box2d = type(getattr(inner, "world", None)).__module__.startswith("Box2D")
    return is_box2d and type(inner).__name__ != "LunarLander"


def _numbers(path: str, owner: object, depth: int) -> Iterator[tuple[str, object]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        if name.startswith("_symrl"):
            continue
        if is_array or isinstance(value, int | float):
            yield f"{path}.{name}", value
        elif isinstance(value, list | tuple | dict | set | collections.deque):
            items = itertools.islice(value.values() if isinstance(value, dict) else value, 1000)
            yield f"{path}.{name}", [len(value), *(x for x in items if isinstance(x, Real))]
        elif depth > 1 and not (isinstance(value, Env | gym.Space) or callable(value)):
            yield from _numbers(f"{path}.{name}", value, depth - 1)


class Tripwire:
    """While it is set, the first reset or step of the environment calls `on_use` beforehand.

    It is set whenever training lets go of an environment that the user can reach too.
    """

    _METHODS = ("reset", "step")

    def __init__(self, env: Env, on_use: Callable[[], None]) -> None:
        *_, self._env = layers(env)
        self._on_use = weakref.WeakMethod(on_use)  # the environment must not keep its agent alive
        self._is_set = False

    def set(self) -> None:
        self.clear()
        vars(self._env).update({name: _Wire(self, self._env, name) for name in self._METHODS})
        self._is_set = True

    def clear(self) -> None:
        self._is_set, own = False, vars(self._env)
        for name in self._METHODS:
            if isinstance(wire := own.get(name), _Wire) and wire.tripwire is self:
                del own[name]
                own |= wire.hidden

    def trip(self) -> None:
        on_use = self._is_set and self._on_use()
        self.clear()
        if on_use:
            on_use()


class _Wire:
    """Takes the place of one method."""

    def __init__(self, tripwire: Tripwire, env: Env, name: str) -> None:
        self.tripwire, self.__wrapped__ = tripwire, getattr(env, name)
        self.hidden = {name: vars(env)[name]} if name in vars(env) else {}

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.tripwire.trip()
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the environment has no tripwire."""
        return functools.partial, (self.__wrapped__,)
