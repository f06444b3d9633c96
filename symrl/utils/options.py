"""Options that describe themselves, once, for checks, flags, loading and the manual."""

import contextlib
import dataclasses
import functools
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Self, TypeVar

from symrl.errors import InvalidInputError
from symrl.utils import checks, schedules
from symrl.utils.spelling import number
from symrl.utils.types import State

T = TypeVar("T")


def option(
    default: T,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: Sequence[str] = (),
    check: Callable[[str, object], object] | None = None,
    fixed: bool = False,
    formerly: object = ...,
) -> T:
    """Describes a field of a config once, for its check, its flag and its help.

    The field's annotation is bool, int, float, str, `Scheduled` or a tuple of ints or floats, each
    also with `| None`.

    Args:
        default: Its value where none is given.
        help: What it means, for `--help`.
        at_least, above, at_most, below: The limits of a number, or of each number in a tuple.
        choices: The values that a text may have.
        check: A function `(name, value)` that replaces those checks and returns the value to keep.
        fixed: Whether `load` refuses to change it.
        formerly: Its value in checkpoints from before it existed; by default `default`.

    Returns:
        A dataclass field.
    """
    limits = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    described = Option(help.rstrip("."), limits, choices, check, fixed, formerly)
    return dataclasses.field(default=default, metadata={Option: described})


@dataclass(frozen=True)
class Option:
    """What `option` was told, and then what the field adds."""

    help: str = ""
    limits: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    choices: Sequence[str] = ()
    check: Callable[[str, object], object] | None = None
    fixed: bool = False
    formerly: object = ...
    name: str = ""
    default: object = None
    types: tuple[object, ...] = ()
    """The members of the annotation's union."""

    @property
    def kind(self) -> object:
        return typing.get_origin(self.types[0]) or self.types[0]

    def checked(self, value: object) -> Any:
        """The value in its plain form."""
        name = self.name
        if self.check is not None:
            return self.check(name, value)
        if value is None and types.NoneType in self.types:
            return None
        if schedules.Schedule in self.types and (isinstance(value, str) or callable(value)):
            schedule = schedules.as_option(name, value)
            self._number(float, max(schedule.start, schedule.end))
            return schedule
        if self.kind is tuple:
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(self._number(typing.get_args(self.types[0])[0], item) for item in items)
        if self.kind is str:
            return checks.choice(name, value, self.choices) if self.choices else str(value)
        return checks.flag(name, value) if self.kind is bool else self._number(self.kind, value)

    def parsed(self, value: object) -> object:
        """The value that the text of a flag or a file stands for, not yet checked."""
        word = value.strip().lower() if isinstance(value, str) else None
        if word == "none" and types.NoneType in self.types:  # TOML has no null
            return None
        if self.types[0] == tuple[str, ...]:
            texts = value if isinstance(value, list | tuple) else [value]
            names = [name.strip() for text in texts for name in str(text).split(",")]
            return [] if names == ["none"] else [*filter(None, names)]
        if self.kind is tuple:
            words = re.findall(r"[^\s,()\[\]']+", str(value))
            return [] if words == ["none"] else [*map(number, words)]
        if self.kind is bool and word in ("true", "false"):
            return word == "true"
        return value if self.kind is str else number(value)

    def _number(self, kind: object, value: Any) -> float:
        if kind not in (int, float):
            raise InvalidInputError(f"The option {self.name} is a {kind}, which needs a check=.")
        if kind is int:
            checks.integer(self.name, value, at_least=None, at_most=2**62)
        real = checks.number(self.name, value, **self.limits)
        return int(value) if kind is int else real


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks its fields, and brings them to their plain form."""

    def __post_init__(self) -> None:
        for name, described in self.options().items():
            object.__setattr__(self, name, described.checked(getattr(self, name)))

    @classmethod
    def options(cls) -> dict[str, Option]:
        """Each field by name. One that only changes a default keeps the rest of its description."""
        return _describe(cls)  # type: ignore[arg-type]

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> Self:
        """As the constructor, but a misspelt name gets the nearest one as a hint."""
        for name in keywords:
            if name not in cls.options():
                raise checks.unknown("option", name, cls.options())
        return cls(**keywords)

    @classmethod
    def completed(cls, record: State) -> State:
        """A stored record, with the options that have been added since."""
        return {k: x.formerly for k, x in cls.options().items() if x.formerly is not ...} | record

    @contextlib.contextmanager
    def reads(self) -> Iterator[set[str]]:
        """Collects the names of the options that are read meanwhile."""
        kind, read = type(self), set[str]()
        vars(self)["_read"] = read
        object.__setattr__(self, "__class__", _noting_reads(kind))  # type: ignore[arg-type]
        try:
            yield read
        finally:
            object.__setattr__(self, "__class__", kind)
            del vars(self)["_read"]

    def record(self) -> State:
        """The values as JSON data, which `from_keywords` takes."""
        values = {name: getattr(self, name) for name in self.options()}
        return {
            name: schedules.spell(value) if isinstance(value, schedules.Schedule) else value
            for name, value in values.items()
        }


@functools.cache
def _noting_reads(kind: type) -> type:
    def note(options: object, name: str) -> object:
        object.__getattribute__(options, "__dict__").get("_read", set()).add(name)
        return object.__getattribute__(options, name)

    return type(kind.__name__, (kind,), {"__getattribute__": note, "__module__": kind.__module__})


@functools.cache
def _describe(config: type) -> dict[str, Option]:
    found: dict[str, Option] = {}
    hints = typing.get_type_hints(config)
    for base in reversed(config.__mro__):
        own = vars(base)
        if "__dataclass_fields__" not in own:
            if own.get("__annotations__"):
                raise InvalidInputError(
                    f"{base.__name__} needs @dataclasses.dataclass(frozen=True, kw_only=True)."
                )
            continue
        for field in dataclasses.fields(base):
            hint = hints[field.name]
            is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
            found[field.name] = dataclasses.replace(
                field.metadata.get(Option) or found.get(field.name, Option()),
                name=field.name,
                default=None if field.default is MISSING else field.default,
                types=typing.get_args(hint) if is_union else (hint,),
            )
    return found
