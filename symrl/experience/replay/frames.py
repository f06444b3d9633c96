"""Keeps each frame of stacked images once, however many observations show it."""

import collections
from collections.abc import Sequence

import numpy as np

from symrl.utils.fields import Column
from symrl.utils.types import State

_LEAST_FRAME_BYTES, _MOST_FRAMES = 1024, 32


def is_stack(leaf: Column) -> bool:
    """Whether its first axis may be time. If it is colour, a few bytes a step are lost."""
    is_deep = len(leaf.shape) >= 3 and 1 < leaf.shape[0] <= _MOST_FRAMES
    return is_deep and leaf.nbytes >= _LEAST_FRAME_BYTES * leaf.shape[0]


class Frames:
    """Stands a number in for each frame of one leaf. `column` describes those numbers."""

    def __init__(self, leaf: Column) -> None:
        self.leaf, self.column = leaf, Column(leaf.name, leaf.shape[:1], np.int64)
        self._size = leaf.nbytes // leaf.shape[0]
        self._uses: collections.OrderedDict[bytes, tuple[int, int]] = collections.OrderedDict()
        """Each frame's number, and the last step that shows it; the longest unseen come first."""
        self._frames: dict[int, bytes] = {}
        self._next = 0

    @property
    def nbytes(self) -> int:
        return len(self._frames) * (self._size + 300)  # with Python's bookkeeping

    def pack(self, leaf: np.ndarray, step: int) -> list[int]:
        """The numbers of the frames, which are kept for as long as `step` is."""
        stack, numbers = np.asarray(leaf, self.leaf.dtype).tobytes(), []
        for start in range(0, len(stack), self._size):
            frame = stack[start : start + self._size]
            number, _ = self._uses.get(frame, (self._next, None))
            self._next += number == self._next
            self._uses[frame] = number, step
            self._uses.move_to_end(frame)
            self._frames.setdefault(number, frame)
            numbers.append(number)
        return numbers

    def unpack(self, numbers: np.ndarray) -> np.ndarray:
        """`(..., frames)` to `(..., *leaf.shape)`."""
        joined = bytearray().join(map(self._frames.__getitem__, numbers.ravel().tolist()))
        return np.frombuffer(joined, self.leaf.dtype).reshape(*numbers.shape[:-1], *self.leaf.shape)

    def forget(self, before: int) -> None:
        """Drops the frames that only earlier steps show."""
        while self._uses and next(iter(self._uses.values()))[1] < before:
            del self._frames[self._uses.popitem(last=False)[1][0]]

    def get_state(self, count: int) -> State:
        """`count` is the number of the next step."""
        numbers, steps = np.array([*self._uses.values()], np.int64).reshape(-1, 2).T
        frames = np.frombuffer(b"".join(self._uses), self.leaf.dtype)
        frames = frames.reshape(-1, *self.leaf.shape[1:])
        return {"frames": frames, "numbers": numbers, "ages": count - steps}

    def set_state(self, state: State, count: int, used: Sequence[np.ndarray]) -> None:
        """`used` are the numbers that the steps hold."""
        numbers, steps = state["numbers"].tolist(), (count - state["ages"]).tolist()
        if not all(np.isin(some, numbers).all() for some in used):
            raise ValueError("a step shows a frame that is not stored.")
        for frame, number, step in zip(state["frames"], numbers, steps, strict=True):
            self._frames[number] = frame = frame.tobytes()
            self._uses[frame] = number, step
        self._next = max(numbers, default=-1) + 1
