"""Finds the state that an agent holds without having told its builder, so that none is lost."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import enum
import random
from collections.abc import Container, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import joblib
import numpy as np
import tensorflow as tf
from gymnasium.wrappers.utils import RunningMeanStd

from symrl.checkpoint import codec
from symrl.checkpoint.checkpoints import stateful
from symrl.envs.attributes import fields_of, is_frozen
from symrl.utils.origins import is_installed
from symrl.utils.reseeding import Generator
from symrl.utils.types import State, Stateful

_DEPTH = 4
_SEQUENCES = list | tuple | collections.deque
_CONTENT = ("content",)
"""Ends the path to a value that is no plain data, but can be made again from such and its like."""
Key = str | tuple[object, ...]
"""An attribute's name, or the names and keys that lead to something within it."""


def parts_in(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """All that has a state of its own within dicts, lists and the like, by its path."""
    if _is_part(value):
        yield path, value
    elif path.count("/") < _DEPTH:
        for key, item in _items(value):
            yield from parts_in(item, f"{path}/{key}".lstrip("/"))


def as_stateful(name: str, part: object) -> Stateful:
    if isinstance(part, np.random.RandomState | random.Random):
        return _OlderGenerator(part)
    return _Variable(part) if isinstance(part, tf.Variable) else stateful(name, part)


class PlainAttributes:
    """An object's numbers, text and arrays, as far as building it again would not give them."""

    def __init__(
        self, owner: object, ignored: Container[str], earlier: Container[str] = ()
    ) -> None:
        """`earlier` are the names that it had before it was built."""
        self._ignored = ignored
        self._built = {
            k: joblib.hash(x) for k, x in self._plain(owner) if name_in(k) not in earlier
        }

    def changed(self, owner: object) -> dict[Key, object]:
        return {k: x for k, x in self._plain(owner) if joblib.hash(x) != self._built.get(k)}

    @staticmethod
    def restore(owner: object, changed: Mapping[Key, object]) -> set[str]:
        """Returns the attributes in which something had no place."""
        lost = set()
        for key, value in copy.deepcopy(changed).items():
            name, *rest = [key] if isinstance(key, str) else key
            try:
                value = _with(getattr(owner, str(name)), rest, value) if rest else value
                object.__setattr__(owner, str(name), value)
            except (AttributeError, LookupError, TypeError, ValueError):
                lost.add(str(name))
        return lost

    def _plain(self, owner: object) -> Iterator[tuple[Key, object]]:
        for name, value in vars(owner).items():
            with contextlib.suppress(RecursionError):
                for path, data in () if name in self._ignored else _data_in(value, (name,)):
                    yield (name if len(path) == 1 else path), data


def name_in(key: Key) -> str:
    return key if isinstance(key, str) else str(key[0])


def _is_part(value: object) -> bool:
    return isinstance(value, Generator | tf.Variable) or hasattr(type(value), "set_state")


def _is_record(value: object) -> bool:
    """Whether its attributes are all there is to it. A library's object may hold a connection."""
    if isinstance(value, SimpleNamespace | argparse.Namespace | RunningMeanStd):
        return True
    kinds = [x for x in type(value).__mro__[:-1] if x.__module__ not in ("abc", "typing")]
    if dataclasses.is_dataclass(value):
        return not any(x.__module__.startswith(("symrl.", "gymnasium.", "builtins")) for x in kinds)
    return hasattr(value, "__dict__") and not any(map(is_installed, kinds))


def _items(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    return fields_of(value).items() if _is_record(value) else ()


def _data_in(
    value: object, path: tuple[object, ...]
) -> Iterator[tuple[tuple[object, ...], object]]:
    if codec.is_data(value):
        yield path, value
    elif codec.is_data(content := _content(value)):
        yield (*path, _CONTENT), content
    elif len(path) <= _DEPTH and not _is_part(value):
        for key, item in _items(value):
            yield from _data_in(item, (*path, key)) if codec.is_data(key) else ()


def _content(value: object) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        return np.array(value)
    return next((kind(value) for kind in (dict, tuple) if isinstance(value, kind)), value)


def _with(old: Any, path: list[Any], value: Any) -> object:
    """`old` with `value` at `path`. It is changed in place if it can be, as others may hold it."""
    key, *rest = path
    if key == _CONTENT:
        return _refilled(old, value)
    if isinstance(old, dict | _SEQUENCES):
        value = _with(old[key], rest, value) if rest else value
        if isinstance(old, tuple):
            return _refilled(old, [*old[:key], value, *old[key + 1 :]])
        old[key] = value
        return old
    if not _is_record(old):
        raise TypeError(old)
    value = _with(getattr(old, key), rest, value) if rest else value
    if is_frozen(old):
        old = copy.copy(old)
    object.__setattr__(old, key, value)
    return old


def _refilled(old: Any, content: Any) -> object:
    if isinstance(old, dict):
        old.clear()
        old.update(content)
        return old
    if isinstance(old, tf.Tensor):
        return tf.constant(content)
    if isinstance(old, enum.Enum | tuple):
        return getattr(old, "_make", type(old))(content)
    raise TypeError(old)


class _OlderGenerator:
    def __init__(self, generator: np.random.RandomState | random.Random) -> None:
        self._generator = generator

    def get_state(self) -> State:
        own = self._generator
        state = own.getstate() if isinstance(own, random.Random) else own.get_state()
        return {"state": state}

    def set_state(self, state: State) -> None:
        own = self._generator
        restore = own.setstate if isinstance(own, random.Random) else own.set_state
        restore(state["state"])


class _Variable:
    def __init__(self, variable: tf.Variable) -> None:
        self._variable = variable

    def get_state(self) -> State:
        return {"value": np.array(self._variable.numpy())}

    def set_state(self, state: State) -> None:
        self._variable.assign(state["value"])
