"""Who may look at an agent or change it, and when."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class StepLock:
    """Held while the agent changes. Other threads wait for the step's end.

    A signal handler or an environment cannot wait, as it runs inside the step, so what it asks for
    is put off until then.
    """

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.RLock(), threading.Lock()
        """The second is held by a thread that waits, as a lock alone hardly ever changes hands."""
        self._depth = 0
        self._postponed: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            with self._turnstile:
                self._lock.acquire()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        try:
            while self._depth == 1 and self._postponed:
                self._depth = 0
                try:
                    self._postponed.pop(0)()
                finally:
                    self._depth = 1
        finally:
            self._depth -= 1
            self._lock.release()

    def is_awaited(self) -> bool:
        return bool(self._postponed) or self._turnstile.locked()

    def between_steps(self, action: Callable[[], object]) -> None:
        """Runs `action` while nothing changes: now, or else as soon as this thread's step ends."""
        with self:
            if self._depth == 1:
                action()
            else:
                self._postponed.append(lambda: self.between_steps(action))

    def after_the_step(self, action: Callable[[], object]) -> None:
        """As `between_steps`, but `action` may take turns of its own."""
        with self:
            self._postponed.append(action)

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Within a turn, lets other threads in, for which a callback may even wait."""
        try:
            self.__exit__()
            yield
        finally:
            with self._turnstile:
                self._lock.acquire()
            self._depth += 1
