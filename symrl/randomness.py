"""Random generators that symrl owns. It never reads or changes a global one."""

import hashlib
import math
from typing import Any

import numpy as np

from symrl import checks


def check_seed(seed: Any) -> int:
    """A seed as a whole number; None picks a fresh one."""
    if seed is None:
        return int(np.random.SeedSequence().generate_state(1)[0])
    return checks.integer("seed", seed, at_least=0)


def derive(seed: int, *purpose: int | str) -> int:
    """A seed of its own for each purpose, such as ("episode", environment, number)."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 1  # some simulators take only 31 bits


def generator_from(state: dict[str, Any]) -> np.random.Generator:
    """The generator whose `bit_generator.state` was `state`."""
    generator = np.random.default_rng(0)
    generator.bit_generator.state = state
    return generator


def draw(generator: np.random.Generator, kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """float32 "normal", "uniform" or "gumbel" draws; int32 "permutation"s along the last axis."""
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

    _SIZE = 2048

    def __init__(self, generator: np.random.Generator, kind: str) -> None:
        self._generator, self._kind = generator, kind
        self._start = generator.bit_generator.state
        self._draws, self._used = np.zeros(0), 0

    def take(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._used == len(self._draws) or self._draws.shape[1:] != shape:
            self.give_back()
            self._start = self._generator.bit_generator.state
            count = max(1, self._SIZE // math.prod(shape))
            self._draws = draw(self._generator, self._kind, (count, *shape))
        self._used += 1
        return self._draws[self._used - 1]

    def give_back(self) -> None:
        """Sets the generator to where the draws that were taken end."""
        if self._used < len(self._draws):
            self._generator.bit_generator.state = self._start
            draw(self._generator, self._kind, (self._used, *self._draws.shape[1:]))
        self._draws, self._used = np.zeros(0), 0


class Streams:
    """One generator for each place in a function that draws.

    So a block of steps gets the same numbers as those steps run one at a time.
    """

    def __init__(self, seed: Any) -> None:
        self._seed = check_seed(seed)
        self._generators: list[np.random.Generator] = []

    def draw(self, place: int, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        while len(self._generators) <= place:
            seed = derive(self._seed, "stream", len(self._generators))
            self._generators.append(np.random.default_rng(seed))
        return draw(self._generators[place], kind, shape)

    def get_state(self) -> dict[str, Any]:
        return {"seed": self._seed, "generators": [g.bit_generator.state for g in self._generators]}

    def set_state(self, state: dict[str, Any]) -> None:
        generators = [generator_from(one) for one in state["generators"]]
        self._seed, self._generators = check_seed(state["seed"]), generators
