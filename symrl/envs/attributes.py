"""The attributes of an environment, by dotted path, and how their values become plain data."""

import copy
import dataclasses
import enum
import functools
import operator
import pickle
import types
from collections import ChainMap
from collections.abc import Mapping
from typing import TypeGuard

import gymnasium as gym
import joblib
import numpy as np

from symrl.checkpoint import codec
from symrl.utils.types import State

OBJECT = "$object"
"""The key of a saved value that is no plain data. With `content`, it can be made again."""
_MOST_SHOWN, _DEPTH = 100, 3
_CLOSED = {"builtins", "numpy", "gymnasium", "symrl", "tensorflow", "keras", "torch", "Box2D"}
_CODE = types.FunctionType, property, staticmethod, classmethod
_MUJOCO = {"MjModel", "MjOption"}


def attributes(thing: object, depth: int = _DEPTH) -> State:
    """Its own, its class's, and the public ones of the objects among those. No property is run."""
    inherited = ChainMap(*map(dict, map(vars, type(thing).__mro__[:-1]))).items()
    found = {name: x for name, x in inherited if name[:2] != "__" and not isinstance(x, _CODE)}
    found |= {name: x for name, x in fields_of(thing).items() if name[:2] != "__"}
    for name, x in [*found.items()]:
        if hasattr(type(x), "is_read_at_each_call"):  # a Setting
            found[name] = getattr(thing, name)
        elif depth and is_open(x):
            inner = attributes(x, depth - 1).items()
            found |= {f"{name}.{path}": y for path, y in inner if path[0] != "_"}
    return {path: x for path, x in found.items() if type(x).__name__ != "MjOption"}


def is_open(value: object) -> bool:
    """Whether it is made of attributes, as a configuration or a MuJoCo model is."""
    kind = type(value)
    if kind.__module__.partition(".")[0] in _CLOSED:
        return False
    if isinstance(value, enum.Enum | gym.Env | type | types.FunctionType):
        return False
    return hasattr(value, "__dict__") or dataclasses.is_dataclass(kind) or kind.__name__ in _MUJOCO


def read(owner: object, path: str) -> object:
    """None if it has no such attribute."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        return None


def write(owner: object, path: str, value: object) -> None:
    """An object on the way is copied if it is frozen, or is the class's and so everyone's."""
    name, _, rest = path.partition(".")
    if not rest:
        (object.__setattr__ if is_frozen(owner) else setattr)(owner, name, value)
    elif is_frozen(inner := getattr(owner, name)) or inner is getattr(type(owner), name, None):
        write(inner := copy.copy(inner), rest, value)
        write(owner, name, inner)
    else:
        write(inner, rest, value)


def saved_form(value: object, like: object, depth: int = _DEPTH) -> object:
    """Plain data, from which `revived` makes the value again if that can be done from `like`."""
    marked: State = {OBJECT: type(value).__name__}
    is_alike = type(value) is type(like)
    if is_alike and isinstance(value, enum.Enum) and codec.is_data(value.value):
        return marked | {"content": value.value}
    if codec.is_data(value):
        return copy.deepcopy(value)
    if not (is_alike and depth and is_open(value)) or marked[OBJECT] in _MUJOCO:
        return marked
    fields = {
        k: x for k, x in fields_of(value).items() if codec.is_data(x) or x is not read(like, k)
    }
    content = {k: saved_form(x, read(like, k), depth - 1) for k, x in fields.items()}
    return marked if any(map(is_lost, content.values())) else marked | {"content": content}


def revived(saved: object, like: object) -> object:
    if not _is_marked(saved):
        return copy.deepcopy(saved)
    if isinstance(like, enum.Enum):
        return type(like)(saved["content"])
    made = copy.copy(like)
    for name, field in saved["content"].items():
        write(made, name, revived(field, read(like, name)))
    return made


def is_lost(saved: object) -> TypeGuard[State]:
    """Whether it stands for an object that data cannot bring back."""
    return _is_marked(saved) and "content" not in saved


def mark(value: object) -> object:
    """Something that is equal for as long as the value is unchanged, and lives."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return pickle.dumps(value) if codec.is_data(value) else [*map(id, within(value))]


def within(value: object) -> list[object]:
    """The value and, if it is a container, what it holds."""
    items = value.values() if isinstance(value, Mapping) else value
    return [value, *items] if isinstance(value, Mapping | list | tuple) else [value]  # type: ignore[misc]


def summary(value: object) -> object:
    """Short JSON data that is equal for equal plain data."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        array = np.asarray(value)
        if array.size <= _MOST_SHOWN and array.dtype.kind in "biuf" and np.isfinite(array).all():
            return array.tolist()
    return joblib.hash(value)


def fields_of(thing: object) -> State:
    kind: type = type(thing)
    if kind.__name__ in _MUJOCO:
        found = {name: getattr(thing, name) for name in _settable(kind)}
        return {name: x for name, x in found.items() if getattr(x, "size", 1)}
    if dataclasses.is_dataclass(thing) and not hasattr(thing, "__dict__"):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    return getattr(thing, "__dict__", {})


@functools.cache
def _settable(kind: type) -> list[str]:
    return [name for name, x in vars(kind).items() if getattr(x, "fset", None) or name == "opt"]


def is_frozen(thing: object) -> bool:
    return bool(read(thing, "__dataclass_params__.frozen"))


def _is_marked(saved: object) -> TypeGuard[State]:
    return isinstance(saved, dict) and OBJECT in saved
