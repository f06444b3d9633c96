"""Describes data and built-in objects as JSON, from which they are rebuilt without running code."""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from symrl.errors import CheckpointError
from symrl.utils.types import State

_CLASSES: dict[str, type] = {}


class NoRecipeError(Exception):
    """The object holds code, such as a network function or a class of the user's own."""


class HasRecipe:
    """A base for objects that can list the keywords that construct them."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("symrl."):
            _CLASSES[cls.__name__] = cls

    def _recipe(self) -> dict[str, object]:
        raise NoRecipeError


def describe(value: object) -> object:
    """`value` as JSON data. Raises `NoRecipeError` if data cannot hold it."""
    if isinstance(value, np.ndarray | np.generic):  # first, as np.float64 is a float too
        return {"array" if isinstance(value, np.ndarray) else "scalar": describe_array(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PurePath):
        return {"path": value.as_posix()}
    if isinstance(value, list):
        return [describe(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": describe(list(value))}
    if isinstance(value, set | frozenset):  # sorted, so that equal sets have equal recipes
        return {
            "set" if isinstance(value, set) else "frozen": sorted(map(describe, value), key=str)
        }
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        return {"items": [[describe(key), describe(item)] for key, item in value.items()]}
    if isinstance(value, HasRecipe) and _CLASSES.get(type(value).__name__) is type(value):
        keywords = {key: describe(item) for key, item in value._recipe().items()}  # noqa: SLF001
        return {"class": type(value).__name__, "keywords": keywords}
    raise NoRecipeError


def describe_if_plain(value: object) -> object:
    """As `describe`, but None for what holds code."""
    try:
        return describe(value)
    except NoRecipeError:
        return None


def build(recipe: object, **keywords: object) -> Any:
    """The object that `describe` described; `keywords` are added to those of the outermost one."""
    if isinstance(recipe, list):
        return [build(item) for item in recipe]
    if not isinstance(recipe, dict):
        return recipe
    if "class" not in recipe:
        [(kind, content)] = recipe.items()
        return _BUILDERS[kind](content)
    if (name := recipe["class"]) not in _CLASSES:
        raise CheckpointError(f"The checkpoint names {name!r}, which symrl does not have.")
    stored = {key: build(item) for key, item in recipe["keywords"].items()}
    return _CLASSES[name](**stored | keywords)


def describe_array(array: np.ndarray | np.generic) -> State:
    """Its very bytes, so that no digit is lost and a NaN equals itself."""
    array = np.asarray(array)
    if array.dtype.kind not in "biufcmMSU":
        raise NoRecipeError
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.str, "shape": [*array.shape], "data": data}


def build_array(recipe: State) -> np.ndarray:
    data = bytearray(base64.b64decode(recipe["data"]))
    return np.frombuffer(data, recipe["dtype"]).reshape(recipe["shape"])


_BUILDERS: dict[str, Callable[..., object]] = {
    "array": build_array,
    "scalar": lambda recipe: build_array(recipe)[()],
    "path": Path,
    "tuple": lambda items: tuple(build(items)),
    "set": lambda items: set(build(items)),
    "frozen": lambda items: frozenset(build(items)),
    "range": lambda bounds: range(*bounds),
    "bytes": bytes.fromhex,
    "items": lambda pairs: {build(key): build(item) for key, item in pairs},
}
