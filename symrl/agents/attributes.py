"""Finds the state that an agent holds without having told its builder, so that none is lost."""

import collections
import copy
from collections.abc import Container, Iterator, Mapping
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from symrl.basics.types import State, Stateful
from symrl.storage.checkpoints import stateful

_MAX_ITEMS = 10_000


def parts_in(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """All that has a state of its own within dicts, lists and the like, by its path."""
    value = vars(value) if isinstance(value, SimpleNamespace) else value
    if isinstance(value, np.random.Generator | tf.Variable) or hasattr(type(value), "set_state"):
        yield path, value
    elif isinstance(value, dict | list | tuple | collections.deque) and path.count("/") < 4:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from parts_in(item, f"{path}/{key}".lstrip("/"))


def as_stateful(name: str, part: object) -> Stateful:
    return _Variable(part) if isinstance(part, tf.Variable) else stateful(name, part)


class PlainAttributes:
    """An object's numbers, text and arrays, as far as building it again would not give them."""

    def __init__(
        self, owner: object, ignored: Container[str], earlier: Container[str] = ()
    ) -> None:
        """`earlier` are the names that it had before it was built."""
        self._ignored = ignored
        self._built = copy.deepcopy({k: x for k, x in self._plain(owner) if k not in earlier})

    def changed(self, owner: object) -> State:
        return {
            name: value
            for name, value in self._plain(owner)
            if name not in self._built or not _is_same(value, self._built[name])
        }

    def _plain(self, owner: object) -> Iterator[tuple[str, object]]:
        for name, value in vars(owner).items():
            is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            if name not in self._ignored and (is_array or _is_plain(value)):
                yield name, value


def _is_plain(value: object) -> bool:
    if type(value) is dict and all(isinstance(key, str) for key in value):
        value = [*value.values()]
    if type(value) is list:
        return len(value) <= _MAX_ITEMS and all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.number | np.bool_ | None)


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)  # type: ignore[arg-type]
    return one == other


class _Variable:
    def __init__(self, variable: tf.Variable) -> None:
        self._variable = variable

    def get_state(self) -> State:
        return {"value": np.array(self._variable.numpy())}

    def set_state(self, state: State) -> None:
        self._variable.assign(state["value"])
