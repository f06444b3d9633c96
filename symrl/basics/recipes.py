"""Describes built-in objects as JSON, so that a checkpoint rebuilds them without running code."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from symrl.errors import CheckpointError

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
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return describe(value.item())
    if isinstance(value, list):
        return [describe(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": describe(list(value))}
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
    if "tuple" in recipe:
        return tuple(build(recipe["tuple"]))
    if "items" in recipe:
        return {build(key): build(item) for key, item in recipe["items"]}
    if (name := recipe["class"]) not in _CLASSES:
        raise CheckpointError(f"The checkpoint names {name!r}, which symrl does not have.")
    stored = {key: build(item) for key, item in recipe["keywords"].items()}
    return _CLASSES[name](**stored | keywords)
