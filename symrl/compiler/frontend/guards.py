"""Finds the Python values that a function reads, since tracing it turns them into constants.

They are found in its code: each chain of attributes that begins at its `self`, a closure's variable
or a global, and likewise in those functions of the user's that such a chain leads to.
"""

import dataclasses
import dis
import functools
import inspect
import operator
import site
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

_OWN = str(Path(__file__).parents[2])
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages())
_MAX_ITEMS, _MAX_DEPTH = 10_000, 3
_ABSENT = object()

Read = Callable[[], object]


class Guards:
    """The values as they are now, which should be just after the tracing."""

    def __init__(self, function: Callable[..., object]) -> None:
        reads = dict(_reads(function, set()))
        snapshots = ((name, read, _snapshot(read())) for (name, _), read in reads.items())
        self._watched = [each for each in snapshots if each[2] is not _ABSENT]

    def __len__(self) -> int:
        return len(self._watched)

    def changed(self) -> str | None:
        """The name of one that has changed since."""
        for name, read, before in self._watched:
            if (now := read()) is not before and _snapshot(now) != before:
                return name
        return None


def _snapshot(value: object, depth: int = 0) -> object:
    """Something that is equal for equal data. `_ABSENT` if the value is not data."""
    if isinstance(value, int | float | str | np.generic | None):
        return value if value == value else "NaN"
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        return (value.shape, value.tobytes()) if value.size <= _MAX_ITEMS else id(value)
    if dataclasses.is_dataclass(value) and type(value).__dataclass_params__.frozen:  # type: ignore[union-attr]
        return value
    if isinstance(value, types.SimpleNamespace) or _is_users(type(value)):
        value = _ABSENT if hasattr(value, "set_state") or callable(value) else _fields(value)
    if isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH and len(value) <= _MAX_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        snapshots = ((key, _snapshot(item, depth + 1)) for key, item in items)
        return [each for each in snapshots if each[1] is not _ABSENT]
    return _ABSENT


def _fields(value: object) -> object:
    """Only of a record. Any other object may change in ways that the function never looks at."""
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    return getattr(value, "__dict__", _ABSENT) if is_record else _ABSENT


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith(("symrl.", "tensorflow.", "keras.", "builtins"))


def _reads(callee: object, seen: set[object]) -> Iterator[tuple[tuple[str, int], Read]]:
    """Each read, under its name and the identity of where it begins."""
    if isinstance(callee, functools.partial):
        callee = callee.func
    owner, function = getattr(callee, "__self__", None), getattr(callee, "__func__", callee)
    if not isinstance(function, types.FunctionType) or (function, id(owner)) in seen:
        return
    seen.add((function, id(owner)))
    code = function.__code__
    is_own = code.co_filename.startswith(_OWN)
    if not is_own and code.co_filename.startswith(_LIBRARIES) and len(seen) > 1 and owner is None:
        return
    roots = _roots(function, owner, only_self=is_own)
    for root, *names in _chains(code):
        if root == "super" and owner is not None:  # whichever method it goes on to call
            for base in type(owner).__mro__:
                if isinstance(method := vars(base).get(code.co_name), types.FunctionType):
                    yield from _reads(types.MethodType(method, owner), seen)
        if root not in roots:
            continue
        value, followed = roots[root](), [root]
        for name in names:
            found = inspect.getattr_static(value, name, _ABSENT)
            if found is _ABSENT or _snapshot(value) is not _ABSENT or _is_library(value):
                break
            if getattr(type(found), "is_read_at_each_call", False):
                value = _ABSENT
                break
            if isinstance(found, property | functools.cached_property):
                if not _is_users(type(value)) or is_own:
                    break
            elif isinstance(found, types.FunctionType | staticmethod | classmethod):
                if value is owner or _is_users(type(value)):
                    yield from _reads(getattr(value, name), seen)
                value = _ABSENT
                break
            value, followed = _follow(lambda value=value: value, name), [*followed, name]  # type: ignore[misc]
        if not is_own:  # symrl's own functions read only what cannot change
            yield from _reads(value, seen)
            path = ".".join(followed[1:])
            read = functools.partial(_follow, roots[root], path) if path else roots[root]
            yield (".".join(followed), id(roots[root]())), read


def _follow(root: Read, path: str) -> object:
    try:
        return operator.attrgetter(path)(root())
    except Exception:  # it was deleted, or is a property that works only within a step
        return _ABSENT


def _is_library(value: object) -> bool:
    if not isinstance(value, types.ModuleType):
        return False
    return str(vars(value).get("__file__") or _OWN).startswith((_OWN, *_LIBRARIES))


def _roots(function: types.FunctionType, owner: object, only_self: bool) -> Mapping[str, Read]:
    code, roots = function.__code__, dict[str, Read]()
    if not only_self:
        names = function.__globals__
        roots = {name: functools.partial(names.get, name) for name in names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            roots[name] = functools.partial(_follow, lambda cell=cell: cell, "cell_contents")  # type: ignore[misc]
        for name in (*code.co_varnames, *code.co_cellvars):
            roots.pop(name, None)
    if owner is not None and code.co_argcount:
        roots[code.co_varnames[0]] = lambda: owner
    return roots


@functools.lru_cache(1024)
def _chains(code: types.CodeType) -> list[list[str]]:
    """Each name that it or a function inside it loads, with the attributes that follow."""
    chains: list[list[str]] = []
    is_open = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and is_open:
            chains[-1].append(step.argval)
        elif is_open := any(x in step.opname for x in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            chains += [[x] for x in np.atleast_1d(step.argval).tolist()]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            chains += [x for x in _chains(inner) if x[0] not in inner.co_varnames]
    return chains
