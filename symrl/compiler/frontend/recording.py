"""State and control flow for NumPy code that is also compiled.

Outside a recording, everything here acts at once on real arrays. Inside one it gives tracers, and
notes what is to be done. See `routines`.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from symrl.compiler.banks import Banks
from symrl.compiler.frontend.commands import Command
from symrl.compiler.frontend.numpy_ops import as_array, is_traced, node_of, traced
from symrl.compiler.ir import nodes as ir
from symrl.compiler.ir import ops
from symrl.compiler.ir.nodes import Node, UnsupportedError

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., object])
Explain = Callable[[int], Exception]

_active: contextvars.ContextVar["Recording | None"] = contextvars.ContextVar("on", default=None)
_eager = contextvars.ContextVar(
    "eager", default=os.environ.get("SYMRL_EAGER", "0") not in ("", "0")
)
_traceable: set[object] = set()
current, is_eager = _active.get, _eager.get


@contextlib.contextmanager
def eager(enabled: bool = True) -> Iterator[None]:
    """Runs every graph and compiled step as plain Python, so that print and breakpoints work.

    The environment variable `SYMRL_EAGER=1` does the same for a whole program.
    """
    token = _eager.set(enabled)
    try:
        yield
    finally:
        _eager.reset(token)


@contextlib.contextmanager
def into(recording: "Recording | None") -> Iterator[None]:
    """With None, what is done inside happens once and now, and is not recorded."""
    token = _active.set(recording)
    try:
        yield
    finally:
        _active.reset(token)


class Buffer:
    """An array that outlives calls, and is changed in place."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.require(array, requirements=["C", "W"])  # native code relies on both
        self.shape, self.dtype = array.shape, array.dtype

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return Buffer, (self.array,)

    @classmethod
    def zeros(cls, shape: int | tuple[int, ...], dtype: DTypeLike) -> "Buffer":
        """The system hands out the memory only as it is written."""
        return cls(np.zeros(shape, dtype))

    def get(self) -> np.ndarray:
        """A copy; without axes, a Python number."""
        if (recording := current()) is not None:
            return recording.read(self)
        return self.array.copy() if self.shape else self.array.item()

    def set(self, value: ArrayLike) -> None:
        if (recording := current()) is not None:
            return recording.write(self, value)
        self.array[...] = value

    def rows(self, index: np.ndarray) -> np.ndarray:
        """An index outside it gives some row or other."""
        if (recording := current()) is not None:
            return recording.read(self)[index]
        return self.array.take(index, axis=0, mode="clip")

    def put(self, index: ArrayLike, rows: ArrayLike) -> None:
        """An index outside it, such as -1, stores nothing. Of equal ones, the last counts."""
        index = as_array(index, ops.INDEX)
        shape = index.shape + self.shape[1:]
        if (recording := current()) is not None:
            values = ir.broadcast(node_of(rows, self.dtype), shape)
            return recording.phase.puts.append((self, node_of(index), values))
        if (inside := (index >= 0) & (index < len(self.array))).all():
            self.array[index] = rows
        else:
            self.array[index[inside]] = np.broadcast_to(rows, shape)[inside]


class Held(Generic[T]):
    """An attribute that lives in a `Buffer`, so that compiled code reads and changes it too.

    One that `resizes` takes values of any shape, and is watched for that.
    """

    def __init__(self, dtype: DTypeLike, resizes: bool = False) -> None:
        self._dtype, self._resizes = dtype, resizes

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: object, kind: type | None = None) -> T:
        if self._resizes and owner is not None:
            fixed(owner, self._name)
        try:
            return cast(T, self) if owner is None else owner.__dict__[self._name].get()
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, owner: object, value: T | ArrayLike) -> None:
        buffer = owner.__dict__.get(self._name)
        if buffer is None or (self._resizes and as_array(cast(float, value)).shape != buffer.shape):
            if self._resizes:
                on_host(f"{self._name} changes its shape")
            owner.__dict__[self._name] = Buffer(np.array(value, self._dtype))
        else:
            buffer.set(value)


@dataclass(eq=False)
class Phase:
    """One pure program. Only if its checks pass are its values stored, and then its rows."""

    reads: dict[Buffer | Banks, Node] = field(default_factory=dict)
    values: dict[Buffer | Banks, Node] = field(default_factory=dict)
    puts: list[tuple[Buffer, Node, Node]] = field(default_factory=list)
    checks: list[tuple[Node, Explain]] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    """Runs if the flag is true, or for as long as it is."""

    flag: Buffer
    repeats: bool
    body: list["Phase | Branch | Command"] = field(default_factory=list)


class Recording:
    def __init__(self) -> None:
        self.body: list[Phase | Branch | Command] = []
        self.phases: list[Phase] = []
        self.attributes: dict[tuple[int, str], tuple[dict[str, object], str, object]] = {}
        """Those that it takes as constants: where each is found, its name and its value."""
        self.doubts: dict[Callable[[], object], None] = {}
        """Functions that are true once it is out of date for another reason."""
        self.cut()

    def cut(self, *between: Branch | Command) -> None:
        """Begins a phase, which sees what has been stored so far."""
        self.phase = Phase()
        self.phases.append(self.phase)
        self.body += [*between, self.phase]

    def read(self, place: Buffer | Banks) -> np.ndarray:
        self._settle(place)
        reads = self.phase.reads
        if (node := self.phase.values.get(place, reads.get(place))) is None:
            node = reads[place] = ir.placeholder(place.shape, place.dtype)
        return traced(node)

    def write(self, place: Buffer | Banks, value: ArrayLike) -> None:
        self._settle(place)
        self.phase.values[place] = ir.broadcast(node_of(value, place.dtype), place.shape)

    @contextlib.contextmanager
    def branch(self, condition: ArrayLike, repeats: bool) -> Iterator[Buffer]:
        outer, branch = self.body, Branch(Buffer.zeros((), bool), repeats)
        self.write(branch.flag, condition)
        self.body = branch.body
        self.cut()
        yield branch.flag
        self.body = outer
        self.cut(branch)

    def _settle(self, place: Buffer | Banks) -> None:
        if any(place is table for table, _, _ in self.phase.puts):
            self.cut()


def when(condition: ArrayLike, body: Callable[[], object]) -> None:
    """`if condition: body()`"""
    if is_traced(condition):
        with cast(Recording, current()).branch(condition, repeats=False):
            body()
    elif condition:
        body()


def repeat(condition: Callable[[], ArrayLike], body: Callable[[], object]) -> None:
    """`while condition(): body()`"""
    if (recording := current()) is not None:
        with recording.branch(condition(), repeats=True) as flag:
            body()
            flag.set(condition())
        return
    while condition():
        body()


def fail_on(status: ArrayLike, explain: Explain) -> None:
    """Raises `explain(status)` unless that is 0 or false. It must come before any change."""
    if (recording := current()) is not None:
        recording.phase.checks.append((node_of(status, np.int32), explain))
    elif status:
        raise explain(int(cast(int, status)))


def barrier() -> None:
    """What has been set so far is stored, even if a later check fails."""
    if (recording := current()) is not None:
        recording.cut()


def on_host(reason: str) -> None:
    """Says that what follows needs Python, so that nothing round it can be compiled."""
    if current() is not None:
        raise UnsupportedError(reason)


def fixed(owner: object, *names: str) -> None:
    """Has the recording made again once another object is assigned to any of these attributes."""
    if (recording := current()) is not None:
        for name in names:
            seen = vars(owner), name, vars(owner).get(name)
            recording.attributes.setdefault((id(owner), name), seen)


def traceable(method: Method) -> Method:
    """Marks a method that may be recorded. One that overrides it is not, unless marked too."""
    _traceable.add(method)
    return method


def is_traceable(owner: object, name: str) -> bool:
    return getattr(getattr(owner, name, None), "__func__", None) in _traceable


def require_traceable(owner: object, *names: str) -> None:
    if (recording := current()) is None:
        return
    for name in names:
        if not is_traceable(owner, name):
            on_host(f"{type(owner).__name__}.{name} runs in Python")
        fixed(owner, name)
        if (method := getattr(owner, name)).__self__ is not owner:  # a wrapper passes it on
            recording.doubts[functools.partial(_has_moved, owner, name, method)] = None


def _has_moved(owner: object, name: str, method: object) -> bool:
    return getattr(owner, name) != method
