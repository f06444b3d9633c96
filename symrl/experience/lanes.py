"""`Lanes`: state that is kept for each environment, however many there turn out to be."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from symrl.compiler.frontend.recording import Buffer, Held
from symrl.utils.types import MAX_ENVS

_SPARE = 2


class Lanes:
    """A row of zeros for each possible environment, and two spare ones at the end.

    Compiled code needs them all at a fixed address. Nothing goes through more than those in use.
    """

    _used = Held[int](np.int64)

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._buffer, self._used = Buffer.zeros((MAX_ENVS + _SPARE, *shape), dtype), 0

    def __getitem__(self, env: int) -> np.ndarray:
        return self._buffer.array[env]

    def __setitem__(self, env: int, row: ArrayLike) -> None:
        self._buffer.array[env] = row
        if self._used <= env < MAX_ENVS:
            self._used = env + 1

    def __reduce__(self) -> tuple[object, ...]:
        return Lanes, (self._buffer.shape[1:], self._buffer.dtype), None, None, iter(self.items())

    def items(self) -> list[tuple[int, np.ndarray]]:
        """Those that hold more than zeros. The spare ones are numbered -2 and -1."""
        envs = np.append(np.arange(self._used), np.arange(-_SPARE, 0))
        is_set = self._buffer.array[envs].reshape(len(envs), -1).any(1)
        return [(env, self[env]) for env in envs[is_set].tolist()]

    def rows(self, envs: np.ndarray) -> np.ndarray:
        return self._buffer.rows(envs)

    def put(self, envs: np.ndarray, rows: np.ndarray) -> None:
        """As `Buffer.put`, and so it can be traced."""
        self._used = np.maximum(self._used, np.where(envs < MAX_ENVS, envs + 1, 0).max())
        self._buffer.put(envs, rows)
