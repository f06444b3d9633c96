"""How graph code reads and changes what lives between calls.

Numbers live in `Cell`s. While a function runs, a `Trace` holds the cells' current values; they are
stored back only when the whole call has succeeded. That is why a failed update changes nothing.
"""

import contextlib
import contextvars
import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from symrl.basics import checks, nests
from symrl.basics.randomness import Streams
from symrl.compiler import devices
from symrl.compiler.banks import Banks
from symrl.errors import DivergenceError, UsageError
from symrl.graphs.concrete import concrete_function
from symrl.graphs.scope import Shape

_active: contextvars.ContextVar["Trace | None"] = contextvars.ContextVar("trace", default=None)
_eager = contextvars.ContextVar(
    "eager", default=os.environ.get("SYMRL_EAGER", "0") not in ("", "0")
)

_making_banks = threading.Lock()
_versions = itertools.count(1)
T = TypeVar("T")

is_eager = _eager.get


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


def current() -> "Trace | None":
    """The trace that the calling code runs in, or None for ordinary Python."""
    trace = _active.get()
    if trace is None and not tf.executing_eagerly():
        return BareTrace()
    return trace


class Cell:
    """One array that outlives calls. `version` changes whenever its value does.

    Once compiled code has asked for its banks, the front one always holds the value. Arrays and
    tensors that it hands out are copies of that, which never change.
    """

    are_mirrored = False
    """Whether any cell has ever had a mirror. Until then, steps need not look for them."""

    def __init__(self, name: str, value: np.ndarray, device: str = devices.CPU) -> None:
        self.name, self.device = name, device
        self.shape, self.dtype = value.shape, value.dtype
        self._forms: dict[str, Any] = {}
        """The present value's version, array and tensor, as far as they have been made.

        Once there are banks it stays this very dict, whose `clear` steps hold on to."""
        self._mirror: tf.Variable | None = None
        self._banks: Banks | None = None
        self.store(value)

    def __reduce__(self) -> tuple[type, tuple[str, np.ndarray, str]]:
        return Cell, (self.name, self.array(), self.device)

    @property
    def version(self) -> int:
        return self._forms.setdefault("version", next(_versions))

    def get(self) -> np.ndarray | tf.Tensor:
        """The value: a tensor in a trace, otherwise a read-only array."""
        trace = current()
        return self.array() if trace is None else trace.read(self)

    def set(self, value: ArrayLike | tf.Tensor) -> None:
        """Changes the value: at once, or in a trace when its call has succeeded."""
        trace = current()
        if trace is None:
            self.store(np.asarray(value))
        else:
            # A tensor shared with another cell would share its gradients too.
            trace.write(self, tf.identity(tf.convert_to_tensor(value, self.dtype)))

    def store(self, value: np.ndarray | tf.Tensor) -> None:
        """Takes a tensor, or a copy of an array."""
        is_array = isinstance(value, np.ndarray)
        form = {"array": _read_only(np.array(value, self.dtype))} if is_array else {"tensor": value}
        if self._banks is None:
            self._forms = form
        else:
            with self._banks.lock:
                self._banks.back[...] = value if is_array else devices.view(value)
                for action in self.renewal():
                    action()
                self._forms |= form
        self.refresh_mirror()

    def renewal(self) -> tuple[Callable[[], None], ...]:
        """What to call, under the banks' lock, to make the back bank the value.

        They are built-in methods, so a step commits all its cells without running any Python.
        """
        return self.banks().swap, self._forms.clear

    def refresh_mirror(self) -> None:
        if self._mirror is not None:
            self._mirror.assign(self.array())

    def array(self) -> np.ndarray:
        def make(forms: dict[str, tf.Tensor]) -> np.ndarray:
            banks = self._banks
            return _read_only(banks.front.copy()) if banks else devices.view(forms["tensor"])

        return self._form("array", make)

    def tensor(self) -> tf.Tensor:
        return self._form("tensor", lambda forms: tf.constant(self.array()))

    def _form(self, name: str, make: Callable[[dict[str, Any]], T]) -> T:
        forms = self._forms
        if (form := forms.get(name)) is None:
            with self._banks.lock if self._banks else contextlib.nullcontext():
                form = forms[name] = make(forms)
        return form

    def banks(self) -> Banks:
        with _making_banks:
            self._banks = self._banks or Banks(self.array())
        return self._banks

    def mirror(self) -> tf.Variable:
        """A variable that follows this cell, for the user's own `tf.function`s."""
        if self._mirror is None:
            Cell.are_mirrored = True
            with tf.init_scope():
                self._mirror = tf.Variable(self.array(), trainable=False)
        return self._mirror


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


class Clock:
    """Counts updates, and computes in Python the numbers that each one needs.

    Learning rates reach a compiled step this way, so no change of them ever recompiles it.
    """

    def __init__(self, row: Callable[[int], Sequence[float]], dtype: np.dtype) -> None:
        self.row, self.dtype = row, dtype
        self.count = 0


class NeedsFloat64(BaseException):
    """Restarts a trace that guessed float32 for its arguments and then met float64 parameters."""


class Trace(ABC):
    """The state of one run of a function: cells read and written, and the draws made."""

    def __init__(self, float_dtype: DTypeLike | None = None) -> None:
        self.float_dtype = float_dtype
        self.values: dict[Cell, tf.Tensor] = {}
        self.written: dict[Cell, None] = {}
        self.penalties: dict[object, list[tf.Tensor]] = {}
        """The parameters whose networks run in training mode, with the own loss of each pass."""
        self.notes: dict[Hashable, Any] = {}
        """What executors remember between forward and backward."""

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def read(self, cell: Cell) -> tf.Tensor:
        if cell not in self.values:
            if not self.values and cell.dtype == np.float64 and self.float_dtype == np.float32:
                raise NeedsFloat64
            self.values[cell] = self._initial(cell)
        return self.values[cell]

    def write(self, cell: Cell, value: tf.Tensor) -> None:
        self.read(cell)
        if value.shape != cell.shape:
            value = tf.reshape(value, cell.shape)
        self.values[cell] = value
        self.written[cell] = None

    @abstractmethod
    def _initial(self, cell: Cell) -> tf.Tensor: ...

    @abstractmethod
    def tick(self, clock: Clock) -> tf.Tensor:
        """Advances the clock, and gives its row for this update."""

    @abstractmethod
    def draw(self, kind: str, shape: Shape) -> tf.Tensor: ...

    def count(self) -> tf.Tensor:
        """How many times the function has run before, as int64."""
        raise NotImplementedError

    def every(self, period: int, function: Callable[[], T]) -> T:
        raise NotImplementedError


class EagerTrace(Trace):
    """Runs a function on real tensors. `commit` stores its changes."""

    def __init__(
        self, streams: Streams, count: int = 0, float_dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(float_dtype)
        devices.refuse_if_forked()
        self._streams, self._count, self._draws = streams, count, 0
        self._ticks: dict[Clock, int] = {}

    def next_step(self) -> None:
        self._count += 1
        self._draws = 0
        self.notes.clear()

    def _initial(self, cell: Cell) -> tf.Tensor:
        return tf.identity(cell.tensor())

    def tick(self, clock: Clock) -> tf.Tensor:
        count = self._ticks.get(clock, clock.count)
        self._ticks[clock] = count + 1
        return tf.constant(clock.row(count), clock.dtype)

    def draw(self, kind: str, shape: Shape) -> tf.Tensor:
        self._draws += 1
        return tf.constant(self._streams.draw(self._draws - 1, kind, shape))

    def count(self) -> tf.Tensor:
        return tf.constant(self._count, tf.int64)

    def every(self, period: int, function: Callable[[], T]) -> T:
        if self._count % period == 0:
            return function()
        # Run it and forget it: that gives the zeros their shapes, and uses up the same draws
        # as the compiled step does.
        kept = dict(self.values), dict(self.written), dict(self._ticks)
        draws, streams = self._draws, self._streams.get_state()
        try:
            outputs = function()
        except tf.errors.InvalidArgumentError:  # no error, as it is not due; tracing runs nothing
            self._draws = draws
            self._streams.set_state(streams)
            outputs = concrete_function(function, []).structured_outputs
        self.values, self.written, self._ticks = kept
        return nests.apply(_zeros_like, outputs)

    def commit(self, name: str, outputs: object) -> None:
        results = [(cell.name, self.values[cell]) for cell in self.written]
        results += [(nests.label(path), x) for path, x in nests.leaves(outputs, ("output",))]
        for what, value in results:
            if value is not None and not checks.all_finite(np.asarray(value)):
                raise divergence(name, what)
        for cell in self.written:
            cell.store(self.values[cell])
        for clock, count in self._ticks.items():
            clock.count = count


def _zeros_like(x: "ArrayLike | tf.Tensor | None") -> tf.Tensor | None:
    if x is None:
        return None
    return tf.zeros(x.shape, x.dtype) if isinstance(x, tf.Tensor) else tf.zeros_like(x)


class BareTrace(Trace):
    """Inside a plain `tf.function`, whose calls symrl does not see: reading only."""

    def _initial(self, cell: Cell) -> tf.Tensor:
        return cell.mirror().read_value()

    def write(self, cell: Cell, value: tf.Tensor) -> None:
        raise _needs_compile("change parameters")

    def tick(self, clock: Clock) -> tf.Tensor:
        raise _needs_compile("change parameters")

    def draw(self, kind: str, shape: Shape) -> tf.Tensor:
        raise _needs_compile("draw fresh random numbers")


def _needs_compile(what: str) -> UsageError:
    return UsageError(f"A plain tf.function cannot {what}. Decorate it with symrl.compile instead.")


def divergence(function: str, what: str) -> DivergenceError:
    return DivergenceError(
        f"{function} diverged: {what} became NaN or infinite. The update was discarded, and the "
        "last finite weights remain. Lower the learning rate, clip gradients, or scale the rewards."
    )
