"""Classes by name, so that a checkpoint or a run can say which one it needs."""

import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from symrl.errors import InvalidInputError

T = TypeVar("T")


def names_a_module(name: object) -> bool:
    """Whether using this name would import code, as "module:Class" and "module:Id" do."""
    return isinstance(name, str) and ":" in name


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("symrl.")


def name_of(kind: type) -> str:
    """ "module:Class", where a script counts as the module of its name; or one of symrl's names."""
    module, main = kind.__module__, sys.modules["__main__"]
    if module == "__main__":
        module = (
            main.__spec__.name if main.__spec__ else Path(vars(main).get("__file__", module)).stem
        )
    return kind.__name__ if is_built_in(kind) else f"{module}:{kind.__qualname__}"


def find(name: str, base: type[T], may_import: bool = False) -> type[T] | None:
    """The newest subclass with this `name_of`, or else the newest that is called so."""
    known = [*_subclasses(base)][::-1]
    found = [k for k in known if name_of(k) == name] or [k for k in known if k.__name__ == name]
    if found or not (may_import and ":" in name):
        return next(iter(found), None)
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInputError(f"Cannot import {name}: {error}.") from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InvalidInputError(f"{name} is no subclass of symrl.{base.__name__}.")
    return kind


def _subclasses(base: type[T]) -> Iterator[type[T]]:
    yield base
    for kind in base.__subclasses__():
        yield from _subclasses(kind)
