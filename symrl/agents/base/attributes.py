"""Finds the state that an agent holds without having told its builder, so that none is lost."""

import collections
import contextlib
import copy
import random
from collections.abc import Container, Iterator, Mapping
from types import SimpleNamespace

import joblib
import numpy as np
import tensorflow as tf

from symrl.checkpoint import codec
from symrl.checkpoint.checkpoints import stateful
from symrl.utils.reseeding import Generator
from symrl.utils.types import State, Stateful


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
        for name, value in changed.items():
            object.__setattr__(owner, name, copy.deepcopy(value))

    def _plain(self, owner: object) -> Iterator[tuple[str, object]]:
        for name, value in vars(owner).items():
            with contextlib.suppress(RecursionError):
                if name not in self._ignored and codec.is_data(value):
                    yield name, value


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
