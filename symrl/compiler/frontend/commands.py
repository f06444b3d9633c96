"""What a native sequence is made of: calls of programs, moves of memory, and jumps."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from symrl.compiler.banks import Banks

_ZERO = np.zeros(1, np.int64)


class Op(enum.IntEnum):
    END = 0
    CALL = 1
    PUT = 2
    SWAP = 3
    JUMP = 4


class Crew(Protocol):
    """Threads that help a program, if `gate` holds the address of their board and not 0."""

    gate: np.ndarray

    def run(self, program: Callable[[], int]) -> int: ...


@dataclass(frozen=True)
class Command:
    op: Op
    operands: Sequence[int | np.ndarray]
    """An array stands for its address."""
    owners: object = None
    """Whatever else must stay alive."""
    banks: Sequence[Banks] = ()
    explain: Callable[[], Exception] | None = None
    """The error, once the call has failed."""
    crew: Crew | None = None


def call(
    function: int,
    table: np.ndarray,
    steps: int,
    owners: object,
    banks: Sequence[Banks],
    explain: Callable[[], Exception],
    crew: Crew | None = None,
) -> Command:
    """Runs a module. If that fails, the sequence ends there."""
    gate = _ZERO if crew is None else crew.gate
    return Command(Op.CALL, (function, table, steps, gate), owners, banks, explain, crew)


def put(table: np.ndarray, index: np.ndarray, rows: np.ndarray) -> Command:
    """`table[index] = rows`, in order, except where the index is outside the table."""
    row_bytes = rows.nbytes // max(index.size, 1)
    return Command(Op.PUT, (table, index, rows, index.size, row_bytes, len(table)))


def copy(target: np.ndarray, source: np.ndarray) -> Command:
    return put(target[None], _ZERO, source)


def swap(banks: Banks) -> Command:
    return Command(Op.SWAP, (banks.header,), banks=[banks])


def jump(by: int, unless: np.ndarray = _ZERO) -> Command:
    """Skips `by` commands, or goes back, unless a flag is true."""
    return Command(Op.JUMP, (by, unless))
