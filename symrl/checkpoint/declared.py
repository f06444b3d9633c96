"""State that is declared once, as the names of attributes."""

import copy
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from symrl.utils import checks
from symrl.utils.types import State, Stateful


class HasState:
    """Saves and restores the attributes in `_SAVED`, and those that its bases name there.

    Each holds data that the codec takes, or something with a state of its own. A number must come
    back as a number of its kind and an array as a finite array, or nothing is restored.
    """

    _SAVED: ClassVar[tuple[str, ...]] = ()

    def get_state(self) -> State:
        """All that changes as it is used, as dicts of numbers and arrays."""
        return state_of(self, self._saved())

    def set_state(self, state: State) -> None:
        """Restores a copy of what `get_state` gave."""
        keys = {_key(name): getattr(self, name) for name in self._saved()}
        restore(self, self._saved(), {k: _checked(k, state[k], now) for k, now in keys.items()})

    def _saved(self) -> list[str]:
        return [name for base in type(self).__mro__[::-1] for name in vars(base).get("_SAVED", ())]


def state_of(owner: object, names: Iterable[str]) -> State:
    values = {_key(name): getattr(owner, name) for name in names}
    return {key: x.get_state() if isinstance(x, Stateful) else x for key, x in values.items()}


def restore(owner: object, names: Iterable[str], state: State) -> None:
    """An attribute that the state lacks stays as it is."""
    for name in (name for name in names if _key(name) in state):
        if isinstance(place := getattr(owner, name), Stateful):
            place.set_state(state[_key(name)])
        else:
            setattr(owner, name, copy.deepcopy(state[_key(name)]))


def _key(name: str) -> str:
    return name.lstrip("_")


def _checked(key: str, value: object, now: object) -> object:
    if isinstance(now, bool):
        return checks.flag(key, value)
    if isinstance(now, int):
        return checks.integer(key, value, at_least=0, at_most=2**62)
    if isinstance(now, float):
        return checks.number(key, value)
    return (
        np.array(checks.finite(key, value))
        if isinstance(now, np.ndarray) and value is not None
        else value
    )
