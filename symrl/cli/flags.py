"""The fields of the configs as flags, and as the keys of a TOML file."""

import argparse
import tomllib
from collections.abc import Iterable

from symrl.checkpoint import files
from symrl.cli.parsing import CommandLineError, read_toml
from symrl.configs import RunOptions
from symrl.errors import InvalidInputError, StorageError
from symrl.experiments import env_kwargs, planning
from symrl.utils.options import Option
from symrl.utils.schedules import Schedule, spell
from symrl.utils.spelling import fold
from symrl.utils.types import State

_TRAIN_KEYS = ("steps", "eval_env", "env_kwargs", "wrappers")


def add_flag(
    group: argparse._ActionsContainer,
    option: Option,
    *,
    is_shown: bool = True,
    suited: State | None = None,
) -> None:
    """A flag that is absent from the parsed arguments unless it is given.

    `suited` has its other defaults, by the case in which each holds.
    """
    forms: dict[object, State] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"metavar": "N"},
        str: {"metavar": "NAME"},
        tuple: {"metavar": "KEY" if option.types[0] == tuple[str, ...] else "N", "nargs": "*"},
    }
    flag, default = "--" + option.name.replace("_", "-"), option.default
    others = "".join(f"; with {case}, {_spelled(x)}" for case, x in (suited or {}).items())
    help = f"{option.help}." * bool(option.help)
    help += f" (default: {_spelled(default)}{others})" * (default is not None)
    help += " Or a schedule, such as linear:START:END:STEPS." * (Schedule in option.types)
    help = help.replace("%", "%%") if is_shown else argparse.SUPPRESS
    try:
        form = forms.get(option.kind, {"metavar": "X"})
        group.add_argument(flag, default=argparse.SUPPRESS, help=help, **form)
    except argparse.ArgumentError:
        raise CommandLineError(
            f"The agent's option {flag} is the command's too: rename it."
        ) from None


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    return spell(value) if isinstance(value, Schedule) else str(value)


def parsed(name: str, value: object, algorithm: str, also: Iterable[str] = ()) -> object:
    """The value that a flag's or a file's text stands for. The config then checks it."""
    planning.check_name(name, algorithm, also)
    option = (RunOptions.options() | planning.config_of(algorithm).options()).get(name)
    return value if option is None else option.parsed(value)


def read_config(path: files.PathLike, algorithm: str, also: Iterable[str] = ()) -> State:
    """The options in a TOML file, which may give `steps`, the environment's keys and `also`."""
    path = files.as_path(path)
    try:
        table = read_toml(path.read_text("utf-8-sig"))
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text, as TOML must be.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}.") from None
    found: State = {}
    try:
        for key, value in table.items():
            name = fold(key)
            value = parsed(name, value, algorithm, (*_TRAIN_KEYS, *also))
            if name in found:
                raise InvalidInputError(f"{name} is given twice.")
            found[name] = _file_value(name, value)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    return found


def _file_value(name: str, value: object) -> object:
    if name == "env_kwargs":
        if not isinstance(value, dict):
            raise InvalidInputError(f"env_kwargs must be a table, got {value!r}.")
        return env_kwargs.named(value)
    if name == "eval_env" and not isinstance(value, str):
        raise InvalidInputError(f"eval_env must be an environment id, got {value!r}.")
    return value
