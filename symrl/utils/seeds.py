"""Random generators that symrl owns. It never reads or changes a global one."""

import hashlib

import numpy as np

from symrl.utils import checks
from symrl.utils.types import State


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
