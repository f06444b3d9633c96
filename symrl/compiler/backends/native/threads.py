"""The Python side of helper threads: starting and ending them, and resting them on a busy CPU."""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable

import joblib
import numpy as np
from llvmlite.binding import ExecutionEngine

from symrl.compiler import banks
from symrl.compiler.backends.native.sharing import Slot

# Kernels of this size stop gaining from more.
_DEFAULT_THREADS = 4
_WINDOW_SECONDS, _PAUSE_SECONDS = 0.05, 0.002
_SHORTEST_REST, _LONGEST_REST = 0.1, 3.0


def thread_count(wanted: int | None) -> int:
    """At most the cores that the process's affinity and its cgroup's quota allow."""
    return min(wanted or _DEFAULT_THREADS, joblib.cpu_count())


def _python(name: str, result: type | None, *arguments: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _python("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python("PyThread_free_lock", None, ctypes.c_void_p)


class Helpers:
    """Threads that serve one program, and end when this is dropped."""

    def __init__(self, engine: ExecutionEngine, count: int) -> None:
        self._board = board = banks.allocate([Slot.SEATS + 2 * count], np.int64)
        self._address, self.gate = board.ctypes.data, np.zeros(1, np.int64)
        locks = [_new_lock() for _ in range(count + 1)]
        for lock in locks:
            _acquire(lock, 0)
        board[Slot.HELPERS] = count
        board[Slot.NEVER_FREE], board[Slot.SEATS + 1 :: 2] = locks[0], locks[1:]
        for slot, name in ((Slot.WAIT, "acquire_lock_timed"), (Slot.RELEASE, "release_lock")):
            function = getattr(ctypes.pythonapi, f"PyThread_{name}")
            board[slot] = ctypes.cast(function, ctypes.c_void_p).value
        threads = [
            threading.Thread(target=_serve, args=(engine, board, i), name="symrl", daemon=True)
            for i in range(count)
        ]
        for thread in threads:
            thread.start()
        weakref.finalize(self, _dismiss, engine, board, threads, locks, os.getpid())
        self._rest, self._rests_until = 0.0, 0.0
        self._since, self._cpu_since, self._ended = 0.0, 0.0, 0.0

    def run(self, program: Callable[[], int]) -> int:
        """Calls `program` with the board in `gate`, or with 0 while other work needs the cores."""
        start = time.perf_counter()
        if start < self._rests_until:
            self.gate[0] = 0
            return program()
        if start - self._ended > _PAUSE_SECONDS:  # the thread may have slept of its own accord
            self._since, self._cpu_since = start, time.thread_time()
        self.gate[0] = self._address
        result = program()
        self._ended = time.perf_counter()
        if self._ended - self._since >= _WINDOW_SECONDS:
            self._review()
        return result

    def _review(self) -> None:
        """On a crowded machine this thread loses its core, or waits, or gets little help."""
        board, cpu = self._board, time.thread_time()
        is_starved = cpu - self._cpu_since < 0.85 * (self._ended - self._since)
        is_crowded = is_starved or board[Slot.HELPED] < board[Slot.OFFERED] / 8
        self._rest = min(max(2 * self._rest, _SHORTEST_REST), _LONGEST_REST) if is_crowded else 0
        self._rests_until = self._ended + self._rest
        self._since, self._cpu_since = self._ended, cpu
        board[Slot.HELPED] = board[Slot.OFFERED] = 0


def _serve(engine: ExecutionEngine, board: np.ndarray, helper: int) -> None:
    """Its arguments keep the code and the board alive."""
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    kind(engine.get_function_address("serve"))(board.ctypes.data, helper)


def _dismiss(
    engine: ExecutionEngine,
    board: np.ndarray,
    threads: list[threading.Thread],
    locks: list[int],
    owner: int,
) -> None:
    if os.getpid() != owner:  # a forked child has no helpers
        return
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("dismiss"))(
        board.ctypes.data
    )
    # The collector may run this on any thread, and while it holds a lock that a helper needs.
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(timeout=1)
    if not any(thread.is_alive() for thread in threads):
        for lock in locks:
            _free_lock(lock)
