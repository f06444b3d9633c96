"""Random generators that symrl owns. It never reads or changes a global one."""

import hashlib
import math

import numpy as np

from symrl.basics import checks
from symrl.basics.types import State


def check_seed(seed: object) -> int:
    """A seed as a whole number; None picks a fresh one."""
    if seed is None:
        return int(np.random.SeedSequence().generate_state(1)[0])
    return checks.integer("seed", seed, at_least=0)


def derive(seed: int, *purpose: int | str) -> int:
    """A seed of its own for each purpose, such as ("episode", environment, number)."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 1  # some simulators take only 31 bits


def generator_from(state: State) -> np.random.Generator:
    """The generator whose `bit_generator.state` was `state`."""
    generator = np.random.default_rng(0)
    generator.bit_generator.state = state
    return generator


def draw(generator: np.random.Generator, kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """float32 "normal", "uniform" or "gumbel" draws; float64 "fraction"s; or else int32
    "permutation"s along the last axis."""
    if kind == "fraction":
        return generator.random(shape)
    if kind == "normal":
        return generator.standard_normal(shape, np.float32)
    if kind == "uniform":
        return generator.random(shape, np.float32)
    if kind == "gumbel":
        return -np.log(-np.log(np.maximum(generator.random(shape, np.float32), 1e-30)))
    ordered = np.broadcast_to(np.arange(shape[-1], dtype=np.int32), shape)
    return generator.permuted(ordered, axis=-1)


class Stock:
    """Draws ahead in bulk, and hands out the numbers that drawing on demand would give."""

    _SIZE = 16_384

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator, self._start = generator, generator.bit_generator.state
        self._kind: str = ""
        self._shape: tuple[int, ...] = ()
        self._draws, self._count, self._used = np.zeros(0), 0, 0

    def take(self, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        used = self._used
        if used == self._count or shape != self._shape or kind != self._kind:
            # The stock grows only while the requests stay the same, so little is drawn in vain.
            wanted = 2 * self._count if (kind, shape) == (self._kind, self._shape) else 1
            count = max(1, min(wanted, self._SIZE // max(math.prod(shape), 1)))
            self._start = self.generator.bit_generator.state
            self._draws = draw(self._generator, kind, (count, *shape))
            self._kind, self._shape, self._count, used = kind, shape, count, 0
        self._used = used + 1
        return self._draws[used]

    def put_back(self) -> None:
        """Undoes the last `take`."""
        self._used -= 1

    @property
    def generator(self) -> np.random.Generator:
        """The generator, set to where the draws that were taken end."""
        if self._used < self._count:
            self._generator.bit_generator.state = self._start
            draw(self._generator, self._kind, (self._used, *self._shape))
        self._count = self._used = 0
        return self._generator


class Streams:
    """One generator for each place in a function that draws.

    So a block of steps gets the same numbers as those steps run one at a time.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = check_seed(seed)
        self._stocks: list[Stock] = []

    def draw(self, place: int, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        while len(self._stocks) <= place:
            seed = derive(self._seed, "stream", len(self._stocks))
            self._stocks.append(Stock(np.random.default_rng(seed)))
        return self._stocks[place].take(kind, shape)

    def put_back(self, places: int) -> None:
        """Undoes the last draw of the first places."""
        for stock in self._stocks[:places]:
            stock.put_back()

    def get_state(self) -> State:
        states = [stock.generator.bit_generator.state for stock in self._stocks]
        return {"seed": self._seed, "generators": states}

    def set_state(self, state: State) -> None:
        stocks = [Stock(generator_from(one)) for one in state["generators"]]
        self._seed, self._stocks = check_seed(state["seed"]), stocks
