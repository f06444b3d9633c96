"""Delays Ctrl-C and SIGTERM until a step is saved, and other signals until it is finished."""

import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

from symrl.training.step_lock import StepLock

# What schedulers send before they end a job. Not SIGALRM, which must break into a step that hangs.
_NOTICES = ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU", "SIGQUIT")


class Interrupts:
    """Notes the first signal in `received`; a second one acts at once.

    Leaving the block delivers the signal to whoever would have handled it.
    """

    def __init__(self, step_lock: StepLock | None = None) -> None:
        self._step_lock, self._delayed = step_lock or StepLock(), set[int]()
        self.received: int | None = None
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
            for number in (getattr(signal, name) for name in _NOTICES if hasattr(signal, name)):
                if callable(signal.getsignal(number)):
                    self._previous[number] = signal.signal(number, self._delay)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received is not None and kind is None:
            self._deliver(self.received, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received is not None:
            self._deliver(number, frame)
        self.received = number

    def _delay(self, number: int, frame: FrameType | None) -> None:
        """So that a handler that saves and exits finds a whole agent."""
        if number in self._delayed:
            return self._deliver(number, frame)
        self._delayed.add(number)
        self._step_lock.after_the_step(functools.partial(self._deliver, number, frame))

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        self._delayed.discard(number)
        handler = self._previous[number]
        if not callable(handler):
            raise SystemExit(128 + number)  # as the default would end us, but with clean-up
        handler(number, frame)
