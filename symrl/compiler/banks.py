"""Memory that compiled code can address."""

import array
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

_LINE, _PAGE = 64, 4096
_allocations = itertools.count()

assign: Callable[..., None] = operator.setitem
"""For `map`, which fills several arrays in less time than a loop of Python."""
SWAPS = array.array("q", [0])
"""How often compiled code has swapped any banks, by which a reader notices it without a lock."""
SWAPS_ADDRESS = SWAPS.buffer_info()[0]


def allocate(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Zeros that begin on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    # Large arrays would all begin at one place in a page, and so compete for the same cache sets.
    period = _PAGE if size >= 4 * _PAGE else _LINE
    memory = np.zeros(size + period, np.uint8)
    skip = (7 * _LINE * next(_allocations) - memory.ctypes.data) % period
    return memory[skip : skip + size].view(dtype).reshape(shape)


class SharedLock:
    """A lock that can be joined to others, so that one acquisition covers all of a step's state."""

    _joining = threading.Lock()

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.successor: SharedLock | None = None

    @classmethod
    def joining(cls, locks: Iterable["SharedLock"]) -> "SharedLock":
        """A lock that these all stand for from now on."""
        if len(distinct := {lock.current() for lock in locks}) == 1:  # which the caller may hold
            return distinct.pop()
        joined = cls()
        with cls._joining, joined:
            for lock in distinct:
                if (current := lock.current()) is not joined:
                    with current.lock:
                        current.successor = joined
        return joined

    def current(self) -> "SharedLock":
        lock = self
        while lock.successor is not None:
            lock = lock.successor
        if lock is not self:
            self.successor = lock  # keeps the chain short
        return lock

    def __enter__(self) -> None:
        current = self
        current.lock.acquire()
        while current.successor is not None:
            current.lock.release()
            current = self.current()
            current.lock.acquire()

    def __exit__(self, *exception: object) -> None:
        (self if self.successor is None else self.current()).lock.release()


class Banks:
    """A value, and room for the next one. Writing one while reading the other needs no copy.

    At `header`, compiled code finds the addresses of the two and the version of the value.
    """

    are_followed = False
    """Whether any has ever had a `follower`. Until then, calls need not look for them."""

    def __init__(self, value: np.ndarray, version: int) -> None:
        self.shape, self.dtype = value.shape, value.dtype
        front, back = (allocate(value.shape, value.dtype) for _ in range(2))
        front[...] = value
        self._arrays = {bank.ctypes.data: bank for bank in (front, back)}
        self._words = array.array("q", [front.ctypes.data, back.ctypes.data, version])
        self.header = self._words.buffer_info()[0]
        self.lock = SharedLock()
        self.follower: Callable[[], object] = tuple
        """Called after compiled code may have swapped them."""

    @property
    def front(self) -> np.ndarray:
        return self._arrays[self._words[0]]

    @property
    def back(self) -> np.ndarray:
        return self._arrays[self._words[1]]

    @property
    def version(self) -> int:
        return self._words[2]

    def swap(self) -> None:
        front, back, version = self._words
        self._words[:] = array.array("q", [back, front, version + 1])
