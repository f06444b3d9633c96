"""Back ends: what runs a traced function.

Making one raises `UnsupportedError`, which names the obstacle, if it cannot run the function.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import numpy as np

from symrl.compiler.banks import Banks
from symrl.compiler.ir import UnsupportedError
from symrl.errors import InvalidInputError

Run = Callable[..., Sequence[np.ndarray]]
"""From a function's other inputs to its outputs, in arrays that the caller may keep."""


class State(Protocol):
    """A value that outlives calls. `version` changes whenever it does."""

    @property
    def version(self) -> int: ...

    def array(self) -> np.ndarray: ...

    def banks(self) -> Banks: ...


class Function(Protocol):
    """A back end for acting: a function without effects, whose first inputs are state."""

    @property
    def name(self) -> str: ...

    def bind(self, *values: np.ndarray) -> Run:
        """The function for these values of its state."""

    def follow(self, cells: Sequence[State]) -> Run:
        """The function for whatever values the cells have at each call."""


class Steps(Protocol):
    """A back end for a `Block` of learning steps."""

    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> Sequence[np.ndarray]:
        """Where to write the block's inputs."""

    @property
    def lock(self) -> AbstractContextManager[object]:
        """To hold from writing the inputs until the call is committed or discarded."""

    @property
    def messages(self) -> Sequence[str]:
        """For the conditions that can fail."""

    @property
    def statuses(self) -> np.ndarray:
        """For each step of the last run, 0 or the number of the first condition that failed."""

    def run(self, steps: int) -> list[np.ndarray] | None:
        """The outputs, a row for each step; None if a condition fails or a value is not finite."""

    def commit(self) -> None:
        """Gives the written cells the values of the last run."""

    def discard(self) -> list[np.ndarray]:
        """Forgets a run that failed. Returns its outputs, and then its written cells."""


Built = TypeVar("Built")


def choose(
    what: str, wanted: str, native: Callable[[], Built], fallback: Callable[[], Built]
) -> tuple[Built, str | None]:
    """The back end that the option `backend` asks for, and why it is not the native one."""
    if wanted == "xla":
        return fallback(), 'backend is "xla"; "auto" takes the native one where it can'
    try:
        return native(), None
    except UnsupportedError as error:
        reason = str(error)
    if wanted == "native":
        raise InvalidInputError(
            f'{what} cannot run with backend="native": {reason}. "auto" falls back where it must.'
        )
    return fallback(), reason


def rebinding(function: Function, cells: Sequence[State]) -> Run:
    """`Function.follow`, for a back end that cannot read banks."""
    bound: tuple[list[int], Run] | None = None

    def run(*inputs: np.ndarray) -> Sequence[np.ndarray]:
        nonlocal bound
        versions = [cell.version for cell in cells]
        if bound is None or versions != bound[0]:
            bound = versions, function.bind(*(cell.array() for cell in cells))
        return bound[1](*inputs)

    return run
