"""Back ends: what runs a traced function.

Making one raises `UnsupportedError`, which names the obstacle, if it cannot run the function.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import numpy as np

from symrl.compiler.banks import Banks
from symrl.compiler.ir.nodes import UnsupportedError
from symrl.errors import InvalidInputError

Run = Callable[..., Sequence[np.ndarray]]
"""From a function's other inputs to its outputs, in arrays that the caller may keep."""
Explain = Callable[[Sequence[str], np.ndarray, Sequence[np.ndarray]], Exception]
"""The error for a block that failed, given the messages of its conditions; for each step, 0 or the
number of the first that failed; and its outputs, and then its written cells."""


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

    def record(self, *values: np.ndarray) -> Sequence[np.ndarray]:
        """Makes it part of a routine, given tracers of its state and of its other inputs."""


class Steps(Protocol):
    """A back end for a `Block` of learning steps."""

    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> Sequence[np.ndarray]:
        """Where to write the block's inputs."""

    @property
    def lock(self) -> AbstractContextManager[object]:
        """To hold from writing the inputs until the call has returned."""

    @property
    def outputs(self) -> Sequence[np.ndarray]:
        """Those of the last run, with a row for each step."""

    def run(self, steps: int) -> None:
        """Renews the written cells.

        If a condition fails or a value is not finite, it changes nothing and raises.
        """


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
