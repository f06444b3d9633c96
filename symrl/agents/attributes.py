"""Finds the state that an agent holds without having told its builder, so that none is lost."""

import collections
import contextlib
import copy
import pathlib
import random
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import cast

import joblib
import numpy as np
import tensorflow as tf

from symrl.basics.generators import Generator
from symrl.basics.types import State, Stateful
from symrl.storage.checkpoints import stateful

_KIND = "$kind"
_KINDS: dict[str, Callable[..., object]] = {
    kind.__name__: kind for kind in (tuple, set, frozenset, dict, collections.deque)
} | {"path": pathlib.Path}


def parts_in(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """All that has a state of its own within dicts, lists and the like, by its path."""
    value = vars(value) if isinstance(value, SimpleNamespace) else value
    if isinstance(value, Generator | tf.Variable) or hasattr(type(value), "set_state"):
        yield path, value
    elif isinstance(value, dict | list | tuple | collections.deque) and path.count("/") < 4:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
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
        self._built = {k: joblib.hash(x) for k, x in self._plain(owner) if k not in earlier}

    def changed(self, owner: object) -> State:
        return {k: x for k, x in self._plain(owner) if joblib.hash(x) != self._built.get(k)}

    @staticmethod
    def restore(owner: object, changed: State) -> None:
        vars(owner).update({name: _decoded(value) for name, value in changed.items()})

    def _plain(self, owner: object) -> Iterator[tuple[str, object]]:
        for name, value in vars(owner).items():
            if name not in self._ignored:
                with contextlib.suppress(_NotDataError, RecursionError):
                    yield name, _encoded(value)


class _NotDataError(Exception):
    pass


def _encoded(value: object) -> object:
    """In the forms that a checkpoint holds. The others are tagged with their kind."""
    if isinstance(value, int | float | str | np.number | np.bool_ | None):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value
    if isinstance(value, pathlib.PurePath):
        return {_KIND: "path", "items": str(value)}
    if type(value) is dict and all(isinstance(key, str) and key != _KIND for key in value):
        return {key: _encoded(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(_encoded, value)]
    if _KINDS.get(kind := type(value).__name__) is not type(value):
        raise _NotDataError
    items = value.items() if isinstance(value, dict) else cast(Iterable[object], value)
    limit = {"maxlen": value.maxlen} if isinstance(value, collections.deque) else {}
    return {_KIND: kind, "items": [*map(_encoded, items)]} | limit


def _decoded(value: object) -> object:
    if isinstance(value, list):
        return [*map(_decoded, value)]
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    fields = {key: _decoded(item) for key, item in value.items()}
    if _KIND not in fields:
        return fields
    return _KINDS[str(fields.pop(_KIND))](fields.pop("items"), **fields)


class _OlderGenerator:
    def __init__(self, generator: np.random.RandomState | random.Random) -> None:
        self._generator = generator

    def get_state(self) -> State:
        own = self._generator
        state = own.getstate() if isinstance(own, random.Random) else own.get_state()
        return {"state": _encoded(state)}

    def set_state(self, state: State) -> None:
        own = self._generator
        restore = own.setstate if isinstance(own, random.Random) else own.set_state
        restore(_decoded(state["state"]))  # type: ignore[arg-type]


class _Variable:
    def __init__(self, variable: tf.Variable) -> None:
        self._variable = variable

    def get_state(self) -> State:
        return {"value": np.array(self._variable.numpy())}

    def set_state(self, state: State) -> None:
        self._variable.assign(state["value"])
