"""`NativeDriver`: the whole loop as one routine, for an environment that is a graph."""

import time

import numpy as np

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Held
from symrl.compiler.runtime.routines import Routine
from symrl.experience.collectors.graph import GraphCollector
from symrl.training.driver import Driver

_SECONDS = 0.025  # Ctrl-C, other threads and the progress bar wait for a call's end


class NativeDriver:
    """It runs the very routines that the Python driver calls one by one."""

    _left = Held[int](np.int64)

    def __init__(self, collector: GraphCollector, driver: Driver) -> None:
        self.collector, self._left, self._rounds = collector, 0, 1
        self._round = Routine.of(
            collector.begin, driver.act, collector.move, driver.observe, driver.learn
        )
        self.routine = Routine(self._run)

    def run(self, most: int) -> None:
        """Takes at least one step of each environment, and at most so many."""
        self._left, start = min(most, self._rounds), time.perf_counter()
        self.routine()
        if (seconds := time.perf_counter() - start) > 2 * _SECONDS:
            self._rounds = max(1, int(min(most, self._rounds) * _SECONDS / seconds))
        elif seconds < _SECONDS and most >= self._rounds:
            self._rounds *= 2

    def _run(self) -> None:
        def step() -> None:
            self._round()
            self._left -= 1

        recording.repeat(lambda: (self._left > 0) & self.collector.has_room(), step)
