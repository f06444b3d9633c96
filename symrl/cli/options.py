"""The fields of the configs as flags, and as the keys of a TOML file."""

import argparse
import ast
import dataclasses
import functools
import inspect
import itertools
import re
import tomllib
import typing
from collections.abc import Iterable
from typing import Any

from symrl import checks, configs, files
from symrl.cli.parsing import env_keywords, number
from symrl.errors import InvalidInputError, StorageError

_KINDS: list[type[configs.Options]] = [configs.RunOptions, *configs.CONFIGS.values()]
FIELDS = {field.name: field for kind in _KINDS for field in dataclasses.fields(kind)}
"""Every option of a run or of any agent. A name has one type wherever it occurs."""

_TRAIN_KEYS = ("steps", "eval_env", "env_kwargs")


def find_algorithm(text: str) -> str | None:
    """The agent's own name, given in any letter case and with any `-` or `_`."""
    folded = re.sub("[-_]", "", text.strip().lower())
    return next((name for name in configs.CONFIGS if name.lower() == folded), None)


def fold(key: str) -> str:
    """The name of an option, given in any letter case and with `-` for `_`."""
    return key.strip().lower().replace("-", "_")


def names(kind: type[configs.Options]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def add_flag(group: Any, name: str, help: str) -> None:
    """A flag that is absent from the parsed arguments unless it is given."""
    kind = FIELDS[name].type
    form: dict[str, Any] = {"metavar": "N" if int in (kind, *typing.get_args(kind)) else "X"}
    if kind is bool:
        form = {"action": argparse.BooleanOptionalAction}
    elif kind is str:
        form = {"metavar": "NAME"}
    elif typing.get_origin(kind) is tuple:
        form["nargs"] = "*"
    flag = "--" + name.replace("_", "-")
    group.add_argument(flag, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **form)


def describe(kind: type[configs.Options]) -> dict[str, str]:
    """Each field's docstring and default."""
    texts: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        texts |= _docstrings().get(base.__name__, {})
    return {
        field.name: texts.get(field.name, "") + _default(field.default)
        for field in dataclasses.fields(kind)
    }


@functools.cache
def _docstrings() -> dict[str, dict[str, str]]:
    """By class and field. Python drops the docstrings of fields, so they come from the source."""
    found = {}
    for node in ast.parse(inspect.getsource(configs)).body:
        if isinstance(node, ast.ClassDef):
            found[node.name] = {
                ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
                for field, text in itertools.pairwise(node.body)
                if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
            }
    return found


def _default(value: Any) -> str:
    if isinstance(value, bool):
        value = "on" if value else "off"
    elif isinstance(value, tuple):
        value = " ".join(map(str, value)) or "none"
    return "" if value is None else f" (default: {value})"


def convert(name: str, value: Any) -> Any:
    """The value that a flag's or a file's text stands for. The config then checks it."""
    kind = FIELDS[name].type
    if kind is str:
        return value
    if typing.get_origin(kind) is tuple:
        return _widths(value if isinstance(value, list) else [value])
    word = value.strip().lower() if isinstance(value, str) else None
    if kind is bool and word in ("true", "false"):
        return word == "true"
    if word == "none" and type(None) in typing.get_args(kind):  # TOML has no null
        return None
    return number(value)


def _widths(items: Iterable[Any]) -> list[Any]:
    widths = []
    for item in items:
        widths += re.findall(r"[^\s,()\[\]]+", item) if isinstance(item, str) else [item]
    return [] if widths == ["none"] else [number(width) for width in widths]


def check_name(name: str, algorithm: str, also: Iterable[str] = ()) -> None:
    """Refuses what is neither an option of this agent nor of a run."""
    known = [*names(configs.CONFIGS[algorithm]), *names(configs.RunOptions), *also]
    if name in known:
        return
    if owners := [other for other, kind in configs.CONFIGS.items() if name in names(kind)]:
        raise InvalidInputError(f"{name} is an option of {', '.join(owners)}, not of {algorithm}.")
    raise checks.unknown("option", name, known)


def read_config(path: files.PathLike, algorithm: str, also: Iterable[str] = ()) -> dict[str, Any]:
    """The options in a TOML file, which may give `steps`, `eval_env`, `env_kwargs` and `also`."""
    path = files.as_path(path)
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text, as TOML must be.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}.") from None
    found: dict[str, Any] = {}
    try:
        for key, value in table.items():
            name = fold(key)
            check_name(name, algorithm, (*_TRAIN_KEYS, *also))
            if name in found:
                raise InvalidInputError(f"{name} is given twice.")
            found[name] = _file_value(name, value)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    return found


def _file_value(name: str, value: Any) -> Any:
    if name == "env_kwargs":
        if not isinstance(value, dict):
            raise InvalidInputError(f"env_kwargs must be a table, got {value!r}.")
        return env_keywords(value)
    if name == "eval_env" and not isinstance(value, str):
        raise InvalidInputError(f"eval_env must be an environment id, got {value!r}.")
    return convert(name, value) if name in FIELDS else value
