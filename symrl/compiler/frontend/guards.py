"""Finds the Python values that a function reads, since tracing it turns them into constants.

They are found in its code: each chain of attributes that begins at its `self`, a closure's variable
or a global, and likewise in those functions of the user's that such a chain leads to. A chain that
begins at a local variable is tried on each object that the code has taken into its hands.
"""

import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from symrl.compiler.frontend.snapshots import ABSENT, MAX_DEPTH, MAX_ITEMS, items_of, snapshot
from symrl.utils.origins import LIBRARIES, OWN, is_library_module, is_users

_MAX_LINKS = 6
Read = Callable[[], object]


class Guards:
    """The values as they are now, which should be just after the tracing."""

    def __init__(self, function: Callable[..., object]) -> None:
        reads = _Search(function).reads
        snapshots = ((name, read, snapshot(read())) for (name, _), read in reads.items())
        self._watched = [each for each in snapshots if each[2] is not ABSENT]

    def __len__(self) -> int:
        return len(self._watched)

    def changed(self) -> str | None:
        """The name of one that has changed since."""
        for name, read, before in self._watched:
            if (now := read()) is not before and snapshot(now) != before:
                return name
        return None


class _Search:
    def __init__(self, function: object) -> None:
        self.reads: dict[tuple[str, int], Read] = {}
        """Each under its name and the identity of where it begins."""
        self._seen: set[object] = set()
        self._held: dict[int, tuple[str, Read]] = {}
        """The objects that a chain ends at, which a local variable may then name."""
        self._loose: dict[tuple[tuple[str, ...], frozenset[int]], None] = {}
        """The chains from local variables, with the objects that their function calls by name."""
        self._named: dict[str, None] = {}
        """The texts in code that calls `getattr`."""
        owner = getattr(function, "__self__", None)
        self._package = _package(function if owner is None else type(owner))
        """The user's, which may be installed like any library."""
        self._enter(function)
        tried: set[object] = set()
        while pending := [x for x in itertools.product(self._held, self._loose) if x not in tried]:
            tried.update(pending)
            for key, (names, known) in pending:
                label, read = self._held[key]
                has_it = inspect.getattr_static(read(), names[0], ABSENT) is not ABSENT
                if has_it and key not in known:
                    self._watch(label, read, names)
        for (label, read), name in itertools.product(self._held.values(), self._named):
            self.reads[f"{label}.{name}", id(read())] = functools.partial(_or_none, read, name)

    def _enter(self, callee: object) -> None:
        if isinstance(callee, functools.partial):
            callee = callee.func
        elif callable(callee) and is_users(type(callee)):
            code = getattr(callee.__call__, "__code__", None)
            callee = code and not code.co_filename.startswith(LIBRARIES) and callee.__call__
        owner, function = getattr(callee, "__self__", None), getattr(callee, "__func__", callee)
        if not isinstance(function, types.FunctionType) or (function, id(owner)) in self._seen:
            return
        self._seen.add((function, id(owner)))
        code = function.__code__
        is_own = code.co_filename.startswith(OWN)
        is_library = code.co_filename.startswith(LIBRARIES)
        is_aside = owner is None or _package(function) in sys.stdlib_module_names
        if is_library and not is_own and len(self._seen) > 1 and is_aside:
            return
        is_by_user = not is_own and (not is_library or _package(function) == self._package)
        roots = _roots(function, owner, only_self=is_own)
        known = frozenset(id(roots[root]()) for root, *_ in _chains(code) if root in roots)
        for root, *names in _chains(code):
            if root == "super" and owner is not None:  # whichever method it goes on to call
                for base in type(owner).__mro__:
                    if isinstance(method := vars(base).get(code.co_name), types.FunctionType):
                        self._enter(types.MethodType(method, owner))
            if root in roots:
                self._watch(root, roots[root], names, owner, is_own)
            elif names and is_by_user:
                self._loose[(*names,), known] = None
        if is_by_user:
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
            found = inspect.getattr_static(value, name, ABSENT)
            if found is ABSENT or snapshot(value) is not ABSENT or is_library_module(value):
                break
            if getattr(type(found), "is_read_at_each_call", False):
                value = ABSENT
                break
            if isinstance(found, property | functools.cached_property):
                if not is_users(type(value)) or is_own:
                    break
            elif isinstance(found, types.FunctionType | staticmethod | classmethod):
                if value is owner or is_users(type(value)):
                    self._enter(getattr(value, name))
                value = ABSENT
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
        items = (depth < MAX_DEPTH and items_of(value)) or {}
        holds = [
            self._hold(f"{label}[{key!r}]", functools.partial(_item, read, key), x, depth + 1)
            for key, x in (items.items() if len(items) <= MAX_ITEMS else ())
        ]
        if any(holds):
            self.reads[f"len({label})", id(value)] = lambda: len(items_of(read()) or ())
        is_object = is_users(type(value)) and hasattr(value, "__dict__")
        if is_object and label.count(".") < _MAX_LINKS:  # a property may make ever new ones
            self._held.setdefault(id(value), (label, read))
        return is_object or any(holds) or inspect.isroutine(value)


def _package(code: object) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _item(container: Read, key: object) -> object:
    if isinstance(items := container(), list | tuple) and isinstance(key, int):  # at once
        return items[key] if key < len(items) else ABSENT
    return (items_of(items) or {}).get(key, ABSENT)


def _or_none(owner: Read, name: str) -> object:
    return None if (value := _follow(owner, name)) is ABSENT else value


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
        return ABSENT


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
