"""Random numbers as a pure function of a key, a count and a place, the same on every back end.

The function is SplitMix64's mixer (Steele et al., 2014). There is nothing to save but the count,
and a block of steps gets the numbers that those steps would get one at a time.
"""

import hashlib
import math

import numpy as np

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Held
from symrl.compiler.ir.primitives import Shape
from symrl.utils import checks
from symrl.utils.seeds import check_seed
from symrl.utils.types import State

_GOLDEN = 0x9E3779B97F4A7C15
_STOCK = 16_384


def draws(key: np.ndarray, counts: np.ndarray, place: int, kind: str, shape: Shape) -> np.ndarray:
    """`(len(counts), *shape)`, for a uint64 `key` of shape `(1,)`.

    They are float32 "normal", "uniform" or "gumbel" draws; float64 "fraction"s; or else int32
    "permutation"s along the last axis.
    """
    first = _mixed(key + place * _GOLDEN % 2**64)
    starts = _mixed(first + counts.astype(np.uint64) * _GOLDEN)
    bits = _mixed(starts[:, None] + np.arange(math.prod(shape), dtype=np.uint64) * _GOLDEN)
    return _converted(bits, kind, (len(counts), *shape))


def draw_dtype(kind: str) -> np.dtype:
    return np.dtype({"permutation": np.int32, "fraction": np.float64}.get(kind, np.float32))


def _mixed(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _converted(bits: np.ndarray, kind: str, shape: Shape) -> np.ndarray:
    def unit(shift: int) -> np.ndarray:
        return ((bits >> shift) & (2**24 - 1)).astype(np.int32).astype(np.float32) * 2.0**-24

    if kind == "permutation":
        return np.argsort(bits.reshape(shape), kind="stable").astype(np.int32)
    if kind == "fraction":
        values = (bits >> 11).astype(np.int64) * 2.0**-53
    elif kind == "uniform":
        values = unit(40)
    elif kind == "gumbel":
        values = -np.log(-np.log(np.maximum(unit(40), 2.0**-25)))
    else:  # Box and Muller
        values = np.sqrt(-2 * np.log(1 - unit(40))) * np.cos(math.tau * unit(8))
    return values.reshape(shape)


class Streams:
    """The draws of one function: `count` is the number of its calls, and each place has its own."""

    key = Held[np.ndarray](np.uint64)
    count = Held[int](np.int64)

    def __init__(self, seed: int | None) -> None:
        self.set_state({"seed": check_seed(seed), "count": 0})

    def draw(self, kind: str, shape: Shape, calls: int | None = None) -> np.ndarray:
        """The next draws; with `calls`, those of so many calls, along a first axis."""
        count = self.count
        self.count = count + (calls or 1)
        values = self.at(count, calls or 1, 0, kind, shape)
        return values if calls else values[0]

    def at(self, count: int, calls: int, place: int, kind: str, shape: Shape) -> np.ndarray:
        """`(calls, *shape)`: what a place draws from `count` on. The caller must not change it."""
        if recording.current() is not None:
            return draws(self.key, count + np.arange(calls), place, kind, shape)
        # NumPy charges by the call, so it draws ahead for as long as the requests stay the same.
        request, first, stock = self._stocks.get(place, (None, 0, np.zeros(0)))
        if request != (kind, shape) or not first <= count <= first + len(stock) - calls:
            ahead = 2 * len(stock) * (request == (kind, shape))
            size = max(calls, min(ahead, _STOCK // max(math.prod(shape), 1)))
            first, stock = count, draws(self.key, count + np.arange(size), place, kind, shape)
            self._stocks[place] = (kind, shape), first, stock
        return stock[count - first : count - first + calls]

    def get_state(self) -> State:
        return {"seed": self._seed, "count": self.count}

    def set_state(self, state: State) -> None:
        count = checks.integer("count", state["count"], at_least=0, at_most=2**62)
        self._seed, self.count = check_seed(state["seed"]), count
        self.key = np.frombuffer(hashlib.sha256(str(self._seed).encode()).digest()[:8], "<u8")
        self._stocks: dict[int, tuple[tuple[str, Shape], int, np.ndarray]] = {}
