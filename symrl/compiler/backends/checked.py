"""Acting with a network whose indices are data."""

from collections.abc import Sequence

import numpy as np

from symrl.compiler.backends import Function, Run, State
from symrl.errors import InvalidInputError


class CheckedFunction:
    """Takes away a function's last output, which says whether every index was inside its array."""

    def __init__(self, function: Function) -> None:
        self._function, self.name = function, function.name

    def bind(self, *values: np.ndarray) -> Run:
        return _checked(self._function.bind(*values))

    def follow(self, cells: Sequence[State]) -> Run:
        return _checked(self._function.follow(cells))


def _checked(run: Run) -> Run:
    def checked(*inputs: np.ndarray) -> Sequence[np.ndarray]:
        *outputs, is_valid = run(*inputs)
        if not is_valid:
            raise InvalidInputError("For this input, the network gathers from outside an array.")
        return outputs

    return checked
