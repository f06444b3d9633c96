"""Acting with a network that has conditions."""

from collections.abc import Sequence

import numpy as np

from symrl.compiler.backends import Function, Run, State
from symrl.compiler.frontend import conditions, recording


class CheckedFunction:
    """Takes away a function's last output, its status, and raises if a condition failed."""

    def __init__(self, function: Function, messages: Sequence[str]) -> None:
        self._function, self._messages, self.name = function, messages, function.name

    def bind(self, *values: np.ndarray) -> Run:
        return self._checked(self._function.bind(*values))

    def follow(self, cells: Sequence[State]) -> Run:
        return self._checked(self._function.follow(cells))

    def record(self, *values: np.ndarray) -> Sequence[np.ndarray]:
        return self._checked(self._function.record)(*values)

    def _checked(self, run: Run) -> Run:
        def checked(*inputs: np.ndarray) -> Sequence[np.ndarray]:
            *outputs, status = run(*inputs)
            recording.fail_on(status, self._failure)
            return outputs

        return checked

    def _failure(self, status: int) -> Exception:
        return conditions.failure("The network", self._messages, status, None)
