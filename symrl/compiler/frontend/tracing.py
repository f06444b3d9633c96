"""How graph code reads and changes what lives between calls.

Numbers live in `Cell`s. While a function runs, a `Trace` holds the cells' current values; they are
stored back only when the whole call has succeeded. That is why a failed update changes nothing.
"""

import contextlib
import contextvars
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from symrl.compiler import devices
from symrl.compiler.banks import Banks
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.randomness import Streams
from symrl.errors import DivergenceError, UsageError
from symrl.graphs.concrete import concrete_function
from symrl.graphs.scope import Shape
from symrl.utils import checks, nests

_active: contextvars.ContextVar["Trace | None"] = contextvars.ContextVar("trace", default=None)
_making_banks = threading.Lock()
T = TypeVar("T")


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

    def __init__(self, name: str, value: np.ndarray, device: str = devices.CPU) -> None:
        self.name, self.device = name, device
        self.shape, self.dtype = value.shape, value.dtype
        self._forms: dict[str, Any] = {"version": 0}
        """A version, with its array and its tensor as far as they have been made."""
        self._mirror: tf.Variable | None = None
        self._banks: Banks | None = None
        self.store(value)

    def __reduce__(self) -> tuple[type, tuple[str, np.ndarray, str]]:
        return Cell, (self.name, self.array(), self.device)

    @property
    def version(self) -> int:
        return self._forms["version"] if self._banks is None else self._banks.version

    def get(self) -> np.ndarray | tf.Tensor:
        """The value: a tensor in a trace, otherwise a read-only array."""
        trace = current()
        return self.array() if trace is None else trace.read(self)

    def set(self, value: ArrayLike | tf.Tensor) -> None:
        """Changes the value: at once, or in a trace when its call has succeeded."""
        if (routine := recording.current()) is not None:
            routine.write(self.banks(), value)
        elif (trace := current()) is None:
            self.store(np.asarray(value))
        else:
            # A tensor shared with another cell would share its gradients too.
            trace.write(self, tf.identity(tf.convert_to_tensor(value, self.dtype)))

    def store(self, value: np.ndarray | tf.Tensor) -> None:
        """Takes a tensor, or a copy of an array."""
        is_array = isinstance(value, np.ndarray)
        form = {"array": _read_only(np.array(value, self.dtype))} if is_array else {"tensor": value}
        with self._banks.lock if self._banks else contextlib.nullcontext():
            version = self.version + 1
            if self._banks is not None:
                self._banks.back[...] = value if is_array else devices.view(value)
                self._banks.swap()
            self._forms = form | {"version": version}
        self._refresh_mirror()

    def array(self) -> np.ndarray:
        def make(forms: dict[str, tf.Tensor]) -> np.ndarray:
            banks = self._banks
            return _read_only(banks.front.copy()) if banks else devices.view(forms["tensor"])

        return self._form("array", make)

    def tensor(self) -> tf.Tensor:
        return self._form("tensor", lambda forms: tf.constant(self.array()))

    def _form(self, name: str, make: Callable[[dict[str, Any]], T]) -> T:
        if (forms := self._forms)["version"] == self.version and name in forms:
            return forms[name]
        with self._banks.lock if self._banks else contextlib.nullcontext():
            if (forms := self._forms)["version"] != self.version:
                forms = self._forms = {"version": self.version}
            return forms.setdefault(name, make(forms))

    def banks(self) -> Banks:
        with _making_banks:
            self._banks = self._banks or Banks(self.array(), self.version)
        return self._banks

    def mirror(self) -> tf.Variable:
        """A variable that follows this cell, for the user's own `tf.function`s."""
        if self._mirror is None:
            with tf.init_scope():
                self._mirror = tf.Variable(self.array(), trainable=False)
            Banks.are_followed, self.banks().follower = True, self._refresh_mirror
        return self._mirror

    def _refresh_mirror(self) -> None:
        if self._mirror is not None:
            self._mirror.assign(self.array())


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


@dataclass(eq=False)
class Clock:
    """Gives each update its learning rates from outside, so no change of them recompiles it."""

    row: Callable[[int], Sequence[float]]
    """The `width` rates of an update, given its number."""
    is_steady: Callable[[], bool]
    """Whether those are now the same for every number."""
    width: int
    dtype: np.dtype
    count: Cell
    """The updates so far, which each adds to."""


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
        """The clock's row for the update that it is about to count."""

    @abstractmethod
    def draw(self, kind: str, shape: Shape) -> tf.Tensor: ...

    def count(self) -> tf.Tensor:
        """How many times the function has run before, as int64."""
        raise NotImplementedError

    def every(self, period: int, function: Callable[[], T]) -> T:
        raise NotImplementedError


class EagerTrace(Trace):
    """Runs a function on real tensors. `commit` stores its changes."""

    def __init__(self, streams: Streams, float_dtype: DTypeLike | None = None) -> None:
        super().__init__(float_dtype)
        devices.refuse_if_forked()
        self._streams, self._count, self.draws = streams, streams.count, 0

    def next_step(self) -> None:
        self._count += 1
        self.draws = 0
        self.notes.clear()

    def _initial(self, cell: Cell) -> tf.Tensor:
        return tf.identity(cell.tensor())

    def tick(self, clock: Clock) -> tf.Tensor:
        return tf.constant(
            clock.row(int(tf.get_static_value(self.read(clock.count)) or 0)), clock.dtype
        )

    def draw(self, kind: str, shape: Shape) -> tf.Tensor:
        self.draws += 1
        return tf.constant(self._streams.at(self._count, 1, self.draws - 1, kind, shape)[0])

    def count(self) -> tf.Tensor:
        return tf.constant(self._count, tf.int64)

    def every(self, period: int, function: Callable[[], T]) -> T:
        if self._count % period == 0:
            return function()
        # Run it and forget it: that gives the zeros their shapes, and uses up the same draws
        # as the compiled step does.
        kept, draws = (dict(self.values), dict(self.written)), self.draws
        try:
            outputs = function()
        except tf.errors.InvalidArgumentError:  # no error, as it is not due; tracing runs nothing
            (self.values, self.written), self.draws = map(dict, kept), draws
            outputs = concrete_function(function, []).structured_outputs
        self.values, self.written = kept
        return nests.apply(_zeros_like, outputs)

    def commit(self, name: str, outputs: object) -> None:
        results = [(cell.name, self.values[cell]) for cell in self.written]
        results += [(nests.label(path), x) for path, x in nests.leaves(outputs, ("output",))]
        for what, value in results:
            if value is not None and not checks.all_finite(np.asarray(value)):
                raise divergence(name, what)
        for cell in self.written:
            cell.store(self.values[cell])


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
