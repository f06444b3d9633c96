"""Cuts a rollout into sequences of one length, in which episodes and environments may change."""

import math

import numpy as np

from symrl.basics.randomness import Streams


def lined_up(worker: np.ndarray | None, is_last: np.ndarray) -> dict[str, np.ndarray]:
    """`lineup`, the rows by environment and then time; whether each `follows` the one before it."""
    worker = np.zeros(len(is_last), int) if worker is None else worker
    lineup, follows = np.argsort(worker, kind="stable").astype(np.int32), np.zeros_like(is_last)
    before, after = lineup[:-1], lineup[1:]
    follows[after] = (worker[before] == worker[after]) & ~is_last[before]
    return {"lineup": lineup, "follows": follows}


def shuffled(
    lineup: np.ndarray, shape: tuple[int, ...], epochs: int, streams: Streams
) -> np.ndarray:
    """Rows as `(epochs, minibatches, length, sequences)`; `shape` is the last two.

    Each epoch cuts at other places, so that no step is always the first of its sequence.
    """
    size, (length, width) = len(lineup), shape
    count = size // math.prod(shape)
    offsets = (streams.draw(0, "uniform", (epochs, 1)) * size).astype(int)
    starts = offsets + length * streams.draw(0, "permutation", (epochs, count * width))
    return lineup[(starts.reshape(epochs, count, 1, width) + np.arange(length)[:, None]) % size]
