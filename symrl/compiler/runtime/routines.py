"""Compiles NumPy code that works on `Buffer`s into one call of native code.

A routine is first recorded. If any of it needs Python, it runs as the plain function that it is,
and the routines that it calls are still compiled, each by itself.
"""

import itertools
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar, cast

import numpy as np

from symrl.compiler import banks
from symrl.compiler.backends.native.phases import linked
from symrl.compiler.backends.native.sequences import Sequence
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Buffer, Recording, current, is_eager
from symrl.compiler.ir.nodes import UnsupportedError
from symrl.utils import nests

T = TypeVar("T")
_MAX_KINDS = 16
_shape_and_dtype = operator.attrgetter("shape", "dtype")


class Routine:
    """A function without arguments or results. Its first `patience` calls are left to NumPy.

    That spares a short life the compiling, and suits only code that NumPy rounds in the same way.
    """

    def __init__(self, function: Callable[[], object], patience: int = 0) -> None:
        self._function, self._patience = function, patience
        self._run: Callable[[], object] | None = None
        self._sequence: Sequence | None = None
        self._reason: str | None = None
        self._homes: list[dict[str, object]] = []
        self._names: list[str] = []
        self._values: list[object] = []

    def __getstate__(self) -> tuple[Callable[[], object], int]:
        return self._function, self._patience

    def __setstate__(self, state: tuple[Callable[[], object], int]) -> None:
        Routine.__init__(self, *state)

    @classmethod
    def of(cls, *routines: Callable[[], object]) -> "Routine":
        """One that runs these in turn."""
        return cls(lambda: [routine() for routine in routines])

    def __call__(self) -> None:
        if (outer := current()) is not None:
            self._join(outer)
        elif self._patience or is_eager():
            self._patience = max(self._patience - 1, 0)
            self._function()
        else:
            self._current()()

    @property
    def reason(self) -> str | None:
        """Why it runs in Python, if it does. Asking compiles it."""
        if is_eager():
            return "symrl.eager is on"
        self._current()
        return self._reason

    def prepare(self) -> None:
        self._current()

    def _current(self) -> Callable[[], object]:
        while (
            self._run is None
            or any(map(operator.is_not, map(dict.get, self._homes, self._names), self._values))
            or (self._doubts and any(map(operator.call, self._doubts)))
        ):
            self._compile()
        return self._run

    def _compile(self) -> None:
        made = Recording()
        try:
            with recording.into(made):
                self._function()
            self._sequence, self._reason = Sequence(linked(made)), None
        except UnsupportedError as error:
            self._sequence, self._reason = None, str(error)
        self._attributes, self._doubts = made.attributes, made.doubts
        self._homes = [home for home, _, _ in made.attributes.values()]
        self._names = [name for _, name, _ in made.attributes.values()]
        self._values = [value for _, _, value in made.attributes.values()]
        self._run = self._function if self._sequence is None else self._sequence.run

    def _join(self, outer: Recording) -> None:
        with recording.into(None):
            self._current()
        outer.attributes |= self._attributes
        outer.doubts |= self._doubts
        if self._sequence is None:
            raise UnsupportedError(self._reason)
        outer.cut(*self._sequence.commands)


class ArrayRoutine(Generic[T]):
    """`function(*arrays, **constants)`, which returns a nest of arrays or None, as a routine.

    It is compiled for each kind of arguments, and becomes part of any recording that calls it.
    """

    def __init__(self, function: Callable[..., T], patience: int = 0) -> None:
        self._function, self._patience = function, patience
        self._kinds: dict[Hashable, _Kind] = {}
        self._lock = threading.RLock()

    def __getstate__(self) -> tuple[Callable[..., T], int]:
        return self._function, self._patience

    def __setstate__(self, state: tuple[Callable[..., T], int]) -> None:
        ArrayRoutine.__init__(self, *state)

    def __call__(self, *arrays: np.ndarray, **constants: Hashable) -> T:
        if current() is not None:
            return self._function(*arrays, **constants)
        key = *map(_shape_and_dtype, arrays), *constants.values()
        with self._lock:
            if (kind := self._kinds.get(key)) is None:
                if len(self._kinds) == _MAX_KINDS:
                    del self._kinds[next(iter(self._kinds))]
                kind = self._kinds[key] = _Kind(self._function, arrays, constants)
            kind.calls += 1
            if kind.calls <= self._patience or is_eager() or kind.is_on_host():
                return self._function(*arrays, **constants)
            return cast(T, kind.run(arrays))


class _Kind:
    def __init__(
        self,
        function: Callable[..., object],
        arrays: tuple[np.ndarray, ...],
        constants: dict[str, Hashable],
    ) -> None:
        self._function, self._constants, self.calls = function, constants, 0
        self._slots = [np.zeros(x.shape, x.dtype) for x in arrays]
        self.routine, self._is_native = Routine(self._record), False

    def _record(self) -> None:
        def keep(value: np.ndarray) -> np.ndarray:
            (buffer := Buffer.zeros(value.shape, value.dtype)).set(value)
            return buffer.array

        result = self._function(*(Buffer(x).get() for x in self._slots), **self._constants)
        self._result = result if result is None else nests.apply(keep, result)

    def is_on_host(self) -> bool:
        return not self._is_native and self.routine.reason is not None

    def run(self, arrays: tuple[np.ndarray, ...]) -> object:
        list(map(banks.assign, self._slots, itertools.repeat(...), arrays))
        self.routine()
        self._is_native = True
        return self._result if self._result is None else nests.apply(np.ndarray.copy, self._result)
