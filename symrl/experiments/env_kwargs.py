"""An environment's keywords: as people type them, and as a run's record holds them."""

import configparser
import contextlib
import importlib
import inspect
import re
from collections.abc import Callable
from numbers import Real

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from symrl.errors import InvalidInputError
from symrl.utils import recipes, spelling
from symrl.utils.types import State

_RECIPE = "$recipe"
_SWITCHES = configparser.ConfigParser.BOOLEAN_STATES


def named(keywords: State) -> State:
    """Flags and files may have `-` for `_`."""
    return {key.strip().replace("-", "_"): value for key, value in keywords.items()}


def to_record(keywords: State) -> State:
    """JSON data, in which what JSON would change, such as a path or a tuple, is a recipe."""
    record = {}
    for key, value in keywords.items():
        try:
            record[key] = value if _is_json(value) else {_RECIPE: recipes.describe(value)}
        except recipes.NoRecipeError:
            raise InvalidInputError(
                f"A run's record cannot hold {key}={value!r:.80}. Give numbers, text, paths, "
                "arrays or nests of them, or register an environment that has this keyword."
            ) from None
    return record


def from_record(record: State) -> State:
    return {
        key: recipes.build(x[_RECIPE]) if isinstance(x, dict) and _RECIPE in x else x
        for key, x in record.items()
    }


def _is_json(value: object) -> bool:
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(k) is str and k != _RECIPE and _is_json(x) for k, x in value.items())
    return value is None or type(value) in (bool, int, float, str)


def as_meant(env: str, typed: State) -> State:
    """Text becomes the switch or the number that it spells, where `env` takes one.

    Only the environment can tell whether "1" is a number or the name of a level.
    """
    keywords = named(typed)
    examples = _examples(env) if _has_text(keywords) else {}
    return {key: _like(examples.get(key), key, value) for key, value in keywords.items()}


def _has_text(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _like(example: object, key: str, value: object) -> object:
    """`example` is a value of the kind that is wanted, or None if nothing says."""
    if isinstance(value, dict):
        known = example if isinstance(example, dict) else {}
        return {name: _like(known.get(name), key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        first = example[0] if isinstance(example, list | tuple) and example else example
        return type(value)(_like(first, key, item) for item in value)
    if not isinstance(value, str) or isinstance(example, str):
        return value
    word = value.strip().lower()
    if word == "none" and example is not None:
        return None
    if isinstance(example, bool) and word not in _SWITCHES:
        raise InvalidInputError(f"The environment's {key} is true or false, got {value!r}.")
    if isinstance(example, bool) or word in ("true", "false"):  # as text, "false" would be true
        return _SWITCHES[word]
    return spelling.number(value) if isinstance(example, Real) else value


def _examples(env: str) -> State:
    """For each keyword that `gymnasium.make` or the environment declares, a value of its kind."""

    module, _, name = env.rpartition(":")
    makers: list[Callable[..., object]] = [gym.make]
    registered: State = {}
    with contextlib.suppress(Exception):  # what is wrong is told when the environment is made
        if module or name.lower() not in map(str.lower, gym.registry):
            importlib.import_module(module or "ale_py")  # Atari's ids exist only after that
        spec = {known.lower(): x for known, x in gym.registry.items()}[name.lower()]
        maker: object = spec.entry_point or spec.vector_entry_point
        maker = load_env_creator(maker) if isinstance(maker, str) else maker
        inherited = [vars(base).get("__init__") for base in getattr(maker, "__mro__", ())[::-1]]
        makers += [x for x in (*inherited, maker) if inspect.isfunction(x)]
        registered = {key: x for key, x in spec.kwargs.items() if x is not None}
    declared = (x for maker in makers for x in inspect.signature(maker).parameters.values())
    return registered | {x.name: one for x in declared if (one := _example(x)) is not None}


def _example(parameter: inspect.Parameter) -> object:
    kinds = set(re.findall(r"\w+", str(parameter.annotation)))  # it may be text itself
    for kind in (str, float, int, bool):
        if kind.__name__ in kinds:
            return kind()
    return None if parameter.default is parameter.empty else parameter.default
