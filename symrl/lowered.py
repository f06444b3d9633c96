"""A graph as straight-line NumPy code, which runs and pickles without TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class LoweredProgram:
    """`source` defines `bind(*parameters)`, which returns `run(*inputs) -> tuple of arrays`.

    The source holds only generated names and numbers, never a user's text.
    """

    source: str
    constants: dict[str, np.ndarray]

    @functools.cached_property
    def bind(self) -> Callable[..., Callable[..., Sequence[np.ndarray]]]:
        namespace: dict[str, Any] = {**_FUNCTIONS, **self.constants}
        exec(compile(self.source, "<lowered graph>", "exec"), namespace)
        return namespace["bind"]

    def __reduce__(self) -> tuple[Any, ...]:
        return LoweredProgram, (self.source, self.constants)


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - np.maximum.reduce(x, -1, keepdims=True)
    return x - np.log(np.add.reduce(np.exp(x), -1, keepdims=True))


def _special(name: str, x: np.ndarray) -> np.ndarray:
    import scipy.special  # slow to import, and only GELU needs it

    return getattr(scipy.special, name)(x)


_FUNCTIONS = {"np": np, "log_softmax": _log_softmax, "special": _special}
