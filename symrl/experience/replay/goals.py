"""A goal environment's functions, whether they take one step or many."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from symrl.basics import checks
from symrl.basics.types import State
from symrl.errors import InvalidInputError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


def require_goals(space: spaces.Space) -> None:
    keys = space.spaces if isinstance(space, spaces.Dict) else {}
    if missing := [key for key in (ACHIEVED, DESIRED) if key not in keys]:
        raise InvalidInputError(
            f"hindsight needs a goal environment, whose observation is a Dict with {ACHIEVED} "
            f"and {DESIRED}. This one lacks {' and '.join(missing)}: {space!s:.200}."
        )
    achieved, desired = keys[ACHIEVED], keys[DESIRED]
    if achieved.shape is None or achieved.shape != desired.shape:
        raise InvalidInputError(
            f"{ACHIEVED} and {DESIRED} must be arrays of one shape, got {achieved} and {desired}."
        )


class GoalFunction:
    """`function(achieved, desired, info)` as one number for each row.

    It gets all rows at once for as long as that agrees with single ones. A function that is not
    vectorised may well return something plausible for a batch.
    """

    def __init__(self, name: str, function: Callable[..., object]) -> None:
        self._name, self._function = name, function
        self._takes_batches: bool | None = None

    def __call__(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[State]
    ) -> np.ndarray:
        rows = len(achieved)
        if self._takes_batches is not False and rows > 1:
            checked = [0, rows - 1] if self._takes_batches else [*range(rows)]
            singly = [self.one(achieved[row], desired[row], infos[row]) for row in checked]
            try:
                values = self._at_once(achieved, desired, infos)
                self._takes_batches = np.allclose(values[checked], singly, 1e-4, 1e-6)
            except Exception:  # it raises what it likes, and has just worked on single rows
                self._takes_batches = False
            if self._takes_batches:
                return values
        return np.array([*map(self.one, achieved, desired, infos)])

    def one(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, object]) -> float:
        try:
            value = self._function(achieved.copy(), desired.copy(), dict(info))
        except Exception as error:
            try:
                value = self._at_once(achieved[None], desired[None], [info])
            except Exception:
                raise InvalidInputError(
                    f"{self._name}({ACHIEVED}, {DESIRED}, info) raised {error!r:.200}, with the "
                    f"keys {[*info]} in info."
                ) from error
        if not isinstance(value, bool | np.bool_):
            array = checks.finite(f"The result of {self._name}", value)
            if array.size != 1:
                raise InvalidInputError(f"{self._name} must give one number, got {value!s:.80}.")
            return float(array.item())
        return float(value)

    def _at_once(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Mapping[str, object]]
    ) -> np.ndarray:
        """The infos go as an array of dicts, as goal environments are used to."""
        told = np.fromiter(infos, object, len(infos))
        values = checks.finite(self._name, self._function(achieved.copy(), desired.copy(), told))
        return values.reshape(len(achieved)).astype(float)
