"""Cuts a rollout into sequences of one length, in which episodes and environments may change."""

import math

import numpy as np

from symrl.compiler.frontend.randomness import Streams


def chained(worker: np.ndarray | None, is_last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows by environment and then time; and whether each of those leads on to the next."""
    worker = np.zeros(len(is_last), int) if worker is None else worker
    lineup = np.argsort(worker, kind="stable")
    is_same = np.concatenate([worker[lineup[:-1]] == worker[lineup[1:]], [False]])
    return lineup, is_same & ~is_last[lineup]


def lined_up(worker: np.ndarray | None, is_last: np.ndarray) -> dict[str, np.ndarray]:
    """`lineup`, the rows by environment and then time; whether each `follows` the one before it."""
    lineup, goes_on = chained(worker, is_last)
    follows = np.concatenate([[False], goes_on[:-1]])[np.argsort(lineup, kind="stable")]
    return {"lineup": lineup.astype(np.int32), "follows": follows}


def shuffled(
    lineup: np.ndarray, shape: tuple[int, ...], epochs: int, streams: Streams
) -> np.ndarray:
    """Rows as `(epochs, minibatches, length, sequences)`; `shape` is the last two.

    Each epoch cuts at other places, so that no step is always the first of its sequence.
    """
    size, (length, width) = len(lineup), shape
    count = size // math.prod(shape)
    offsets = (streams.draw("uniform", (epochs, 1)) * size).astype(int)
    starts = offsets + length * streams.draw("permutation", (epochs, count * width))
    return lineup[(starts.reshape(epochs, count, 1, width) + np.arange(length)[:, None]) % size]
