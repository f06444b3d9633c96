"""Finds the Python values that a function reads, since tracing it turns them into constants.

They are found in its code: each chain of attributes that begins at its `self`, a closure's variable
or a global, and likewise in those functions of the user's that such a chain leads to. A chain that
begins at a local variable is tried on each object that the code has taken into its hands.
"""

import collections
import dataclasses
import dis
import functools
import inspect
import itertools
import operator
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

_OWN = str(Path(__file__).parents[2])
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages())
_MAX_ITEMS, _MAX_DEPTH, _MAX_LINKS = 10_000, 3, 6
_ABSENT = object()
_CONTAINERS = dict | list | tuple | collections.deque

Read = Callable[[], object]


class Guards:
    """The values as they are now, which should be just after the tracing."""

    def __init__(self, function: Callable[..., object]) -> None:
        reads = _Search(function).reads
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
        is_small = value.shape.num_elements() <= _MAX_ITEMS
        return _snapshot(np.array(value)) if is_small else id(value)
    if isinstance(value, np.ndarray):
        is_fixed = value.size > _MAX_ITEMS and not value.flags.writeable
        return id(value) if is_fixed else (value.shape, value.tobytes())
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if dataclasses.is_dataclass(value) and type(value).__dataclass_params__.frozen:  # type: ignore[union-attr]
        return value
    value = _contents(value)
    if isinstance(value, _CONTAINERS) and depth < _MAX_DEPTH:
        if len(value) > _MAX_ITEMS:
            return [*map(id, _within(value))]
        items = value.items() if isinstance(value, dict) else enumerate(value)
        snapshots = ((key, _snapshot(item, depth + 1)) for key, item in items)
        return [each for each in snapshots if each[1] is not _ABSENT]
    return _ABSENT


def _contents(value: object) -> object:
    """A record's fields. Any other object may change in ways that the function never looks at."""
    is_record = dataclasses.is_dataclass(value) and _is_users(type(value))
    is_part = hasattr(value, "set_state") or callable(value)
    if (is_record or isinstance(value, types.SimpleNamespace)) and not is_part:
        return getattr(value, "__dict__", _ABSENT)
    return value


def is_installed(kind: type) -> bool:
    """Whether the class is Python's, symrl's or a library's."""
    is_script = kind.__module__ == "__main__"  # which has no file in a notebook
    return not is_script and _is_library(sys.modules.get(kind.__module__))


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith(("symrl.", "tensorflow.", "keras.", "builtins"))


class _Search:
    def __init__(self, function: object) -> None:
        self.reads: dict[tuple[str, int], Read] = {}
        """Each under its name and the identity of where it begins."""
        self._seen: set[object] = set()
        self._held: dict[int, tuple[str, Read]] = {}
        """The objects that a chain ends at, which a local variable may then name."""
        self._loose: dict[tuple[str, ...], None] = {}
        self._named: dict[str, None] = {}
        """The texts in code that calls `getattr`."""
        self._enter(function)
        tried: set[object] = set()
        while pending := [x for x in itertools.product(self._held, self._loose) if x not in tried]:
            tried.update(pending)
            for key, names in pending:
                label, read = self._held[key]
                if inspect.getattr_static(read(), names[0], _ABSENT) is not _ABSENT:
                    self._watch(label, read, names)
        for (label, read), name in itertools.product(self._held.values(), self._named):
            self.reads[f"{label}.{name}", id(read())] = functools.partial(_or_none, read, name)

    def _enter(self, callee: object) -> None:
        if isinstance(callee, functools.partial):
            callee = callee.func
        elif callable(callee) and _is_users(type(callee)):
            code = getattr(callee.__call__, "__code__", None)
            callee = code and not code.co_filename.startswith(_LIBRARIES) and callee.__call__
        owner, function = getattr(callee, "__self__", None), getattr(callee, "__func__", callee)
        if not isinstance(function, types.FunctionType) or (function, id(owner)) in self._seen:
            return
        self._seen.add((function, id(owner)))
        code = function.__code__
        is_own = code.co_filename.startswith(_OWN)
        is_library = code.co_filename.startswith(_LIBRARIES)
        if is_library and not is_own and len(self._seen) > 1 and owner is None:
            return
        roots = _roots(function, owner, only_self=is_own)
        for root, *names in _chains(code):
            if root == "super" and owner is not None:  # whichever method it goes on to call
                for base in type(owner).__mro__:
                    if isinstance(method := vars(base).get(code.co_name), types.FunctionType):
                        self._enter(types.MethodType(method, owner))
            if root in roots:
                self._watch(root, roots[root], names, owner, is_own)
            elif names and not is_own:
                self._loose[*names,] = None
        if not (is_own or is_library):
            self._named |= dict.fromkeys(_texts_for_getattr(code))

    def _watch(
        self,
        label: str,
        root: Read,
        names: Sequence[str],
        owner: object = None,
        is_own: bool = False,
    ) -> None:
        value, followed = root(), list[str]()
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
                    self._enter(getattr(value, name))
                value = _ABSENT
                break
            value, followed = _follow(lambda value=value: value, name), [*followed, name]  # type: ignore[misc]
        if is_own:  # symrl's own functions read only what cannot change
            return
        label = ".".join([label, *followed])
        read = functools.partial(_follow, root, ".".join(followed)) if followed else root
        self.reads[label, id(root())] = read
        self._hold(label, read, value)

    def _hold(self, label: str, read: Read, value: object, depth: int = 0) -> bool:
        """Returns whether it is, or holds, an object or a function."""
        self._enter(value)
        items = _within(value) if depth < _MAX_DEPTH else []
        holds = [
            self._hold(f"{label}[{place}]", functools.partial(_item, read, place), x, depth + 1)
            for place, x in enumerate(items if len(items) <= _MAX_ITEMS else [])
        ]
        if any(holds):
            self.reads[f"len({label})", id(value)] = lambda: len(_within(read()))
        is_object = _is_users(type(value)) and hasattr(value, "__dict__")
        if is_object and label.count(".") < _MAX_LINKS:  # a property may make ever new ones
            self._held.setdefault(id(value), (label, read))
        return is_object or any(holds) or inspect.isroutine(value)


def _within(value: object) -> list[object]:
    value = _contents(value)
    if isinstance(value, dict):
        return [*value.values()]
    return [*value] if isinstance(value, _CONTAINERS) else []


def _item(container: Read, place: int) -> object:
    return next(iter(_within(container())[place:]), _ABSENT)


def _or_none(owner: Read, name: str) -> object:
    return None if (value := _follow(owner, name)) is _ABSENT else value


def _texts_for_getattr(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _texts_for_getattr(constant)
        elif isinstance(constant, str) and constant.isidentifier() and "getattr" in code.co_names:
            yield constant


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
    """Each name that it or a function inside it loads, with the attributes that follow.

    The name is empty where a chain begins at a result, or at an inner function's own variable.
    """
    chains: list[list[str]] = []
    is_open = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains += [] if is_open else [[""]]
            chains[-1].append(step.argval)
            is_open = True
        elif is_open := any(x in step.opname for x in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            chains += [[x] for x in np.atleast_1d(step.argval).tolist()]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            chains += [["", *x[1:]] if x[0] in inner.co_varnames else x for x in _chains(inner)]
    return chains
