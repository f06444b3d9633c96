"""The one check that every array of a step passes: its shape, its dtype and its values."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from symrl.errors import InvalidInputError
from symrl.utils import checks

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_MAX_CHOICES = 2**22


class Column:
    """Checks and converts finite values of one shape and dtype."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.name, self.shape, self.size = name, shape, math.prod(shape)
        if self.size == 0:
            raise InvalidInputError(f"{name} is empty: its shape is {shape}.")
        self.dtype = np.dtype(np.dtype(dtype).name)  # in this machine's byte order
        self.is_float, self.nbytes = self.dtype.kind == "f", self.size * self.dtype.itemsize
        self.hint = ""  # ends the message about a wrong shape
        is_short = len(shape) == 1 and self.size <= 32
        self.short_shape = shape if is_short else None  # such a vector has a quicker test

    def one(self, value: object) -> np.ndarray:
        """A checked copy of one value."""
        if type(value) is not np.ndarray or value.dtype is not self.dtype:
            value = checks.array(self.name, value)
        elif value.shape == self.short_shape and math.isfinite(sum(value.tolist())):
            return value.copy()  # the usual observation, by the quickest test
        if value.shape != self.shape:
            if value.size != 1 or self.size != 1:
                raise InvalidInputError(
                    f"{self.name} must have shape {self.shape}, got {value.shape}.{self.hint}"
                )
            value = value.reshape(self.shape)
        return self._converted(value, copy=True)

    def batch(self, value: object, rows: int | None = None) -> np.ndarray:
        """A checked batch, `(B, *shape)`. It is a copy, unless the number of `rows` is given."""
        array = checks.array(self.name, value)
        return self._converted(array.reshape(self.batch_shape(array.shape, rows)), rows is None)

    def blank(self, rows: tuple[int, ...]) -> np.ndarray:
        """Valid values, as near to zero as may be, with the leading shape `rows`."""
        return np.broadcast_to(self._blank().astype(self.dtype), (*rows, *self.shape))

    def _blank(self) -> np.ndarray:
        return np.zeros(self.shape)

    def batch_shape(self, shape: tuple[int, ...], rows: int | None = None) -> tuple[int, ...]:
        """The shape to give a batch that came as `shape`: `(B,)` and `(B, 1)` are the same."""
        fits = shape[1:] == self.shape or (self.size == 1 and shape[1:] in ((), (1,)))
        if not shape or not fits or rows not in (None, shape[0]):
            wanted = ", ".join(map(str, ["batch" if rows is None else rows, *self.shape]))
            raise InvalidInputError(
                f"{self.name} must have shape ({wanted}), got {shape}.{self.hint}"
            )
        return (-1, *self.shape)

    def _converted(self, value: np.ndarray, copy: bool) -> np.ndarray:
        if self.is_float or value.dtype == self.dtype:
            result = value.astype(self.dtype, copy=copy)
            if checks.all_finite(result):
                return result
        if not checks.all_finite(value):
            raise InvalidInputError(f"{self.name} must be finite, but holds NaN or infinity.")
        with np.errstate(over="ignore", invalid="ignore"):
            result = value.astype(self.dtype)
        if not (result == value).all():
            raise self._misfit(value)
        return result

    def _misfit(self, value: np.ndarray) -> InvalidInputError:
        return InvalidInputError(
            f"{self.name} is stored as {self.dtype}, which cannot hold {value!s:.80}. "
            "Give its first example a wider dtype."
        )


class Field(Column):
    """The column of one Box, Discrete, MultiDiscrete or MultiBinary space.

    A float Box is converted to `float_dtype`; other spaces keep their own dtype. `counts` and
    `start` give the choices of each discrete component, flat; for a Box they are None.
    """

    def __init__(self, name: str, space: object, float_dtype: DTypeLike = np.float32) -> None:
        if not isinstance(space, _ARRAY_SPACES):
            raise InvalidInputError(
                f"The space of {name} is {space!r:.80}, but must be a Gymnasium Box, Discrete, "
                "MultiDiscrete or MultiBinary (or a Dict or Tuple of those)."
            )
        dtype = np.dtype(space.dtype)
        shape = tuple(map(int, space.shape or ()))
        super().__init__(name, shape, float_dtype if dtype.kind == "f" else dtype)
        self.space: Any = space
        self.counts: Any = None
        self.start: Any = None
        if isinstance(space, spaces.MultiBinary):
            self.counts, self.start = np.full(self.size, 2), np.zeros(self.size, np.int64)
        elif not isinstance(space, spaces.Box):
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.counts = np.array(counts, np.int64).ravel()
            self.start = np.array(space.start, np.int64).ravel()
        self.short_shape = self.short_shape if self.counts is None else None
        self.one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.flat_dim = sum(self.counts.tolist()) if self.one_hot else self.size
        if self.one_hot:
            checks.integer(f"The number of choices in {name}", self.flat_dim, at_most=_MAX_CHOICES)

    def flat(self, value: object) -> object:
        """What an environment takes, in the form in which symrl holds it."""
        return value

    def nested(self, value: np.ndarray) -> Any:
        """The inverse of `flat`, in the space's own dtype."""
        return value.astype(self.space.dtype, copy=False)

    def _blank(self) -> np.ndarray:
        return np.zeros(self.shape) if self.start is None else self.start.reshape(self.shape)

    def _converted(self, value: np.ndarray, copy: bool) -> np.ndarray:
        result = super()._converted(value, copy)
        if self.counts is not None:
            index = result.reshape(-1, self.size) - self.start
            if not ((index >= 0) & (index < self.counts)).all():
                raise self._misfit(value)
        return result

    def _misfit(self, value: np.ndarray) -> InvalidInputError:
        if self.is_float:
            return InvalidInputError(f"{self.name} must be finite in {self.dtype}: {value!s:.80}.")
        return InvalidInputError(f"{self.name} must lie in {self.space}, got {value!s:.80}.")
