"""Prioritised replay (Schaul et al. 2016), in its proportional form."""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from symrl.basics import checks
from symrl.basics.types import State
from symrl.errors import InvalidInputError
from symrl.experience.replay import states
from symrl.experience.replay.buffer import ReplayBuffer
from symrl.experience.replay.ring import Ring
from symrl.experience.steps import series

# Priorities are float32 and never zero, which marks an empty slot.
_LOWEST, _HIGHEST = 1e-30, 1e30


class PrioritizedReplayBuffer(ReplayBuffer):
    """Draws each step in proportion to its priority, `(|td_error| + epsilon) ** alpha`.

    A new step gets the highest priority seen so far. `sample` adds `index`, for
    `update_priorities`, and `weight`: the importance weight `probability ** -beta`, divided by
    the largest in its minibatch. Both are shaped like `reward`.
    """

    _BYTES_PER_DRAW = 400
    _highest: float

    def __init__(
        self,
        capacity: int,
        seed: int | None = 0,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        epsilon: float = 1e-6,
    ) -> None:
        super().__init__(capacity, seed)
        self._alpha = checks.number("alpha", alpha, at_least=0, at_most=1)
        self._epsilon = checks.number("epsilon", epsilon, at_least=0, at_most=_HIGHEST)
        self.beta = beta
        self._reset_priorities()

    @property
    def priority(self) -> float:
        """Its `alpha`, under the name that agents' options use."""
        return self._alpha

    @property
    def beta(self) -> float:
        """How fully the weights undo the bias, from 0 to 1. It may be set at any time."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = checks.number("beta", value, at_least=0, at_most=1)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._tree.nbytes * len(self) // self._capacity

    def update_priorities(self, index: ArrayLike, td_error: ArrayLike) -> None:
        """Sets the priorities of the steps that `sample` gave as `index`.

        The two arrays have one shape, such as `(blocks, batch_size)`. Where an index repeats,
        its last error counts.
        """
        index, td_error = checks.array("index", index), checks.finite("td_error", td_error)
        if td_error.shape not in (index.shape, (*index.shape, 1)):
            raise InvalidInputError(
                f"td_error must have the shape of index, {index.shape}, got {td_error.shape}."
            )
        if index.size == 0:
            return
        if index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= len(self):
            raise InvalidInputError(
                f"index must hold whole numbers below {len(self):,}, as sample gives them; "
                f"got {index!s:.80}."
            )
        priorities = (np.abs(td_error.ravel(), dtype=np.float64) + self._epsilon) ** self._alpha
        priorities = np.minimum(np.maximum(priorities, _LOWEST), _HIGHEST)
        self._catch_up()
        self._tree.set(index.ravel().astype(np.intp, copy=False), priorities)
        self._highest = max(self._highest, float(priorities.max()))

    def clear(self) -> None:
        super().clear()
        self._reset_priorities()

    def get_state(self) -> State:
        self._catch_up()
        priorities = {"values": self._tree.leaves[: len(self)], "highest": self._highest}
        return super().get_state() | {"priorities": priorities}

    def set_state(self, state: State) -> None:
        """As for `ReplayBuffer`, whose state fits too: its steps all get the same priority."""
        with states.reading(self):
            saved = state.get("priorities") if state["steps"] is not None else None
            if saved is not None:
                values = series("priorities", saved["values"], len(state["steps"]["link"]))
                highest = checks.number("highest", saved["highest"], at_least=1, at_most=_HIGHEST)
                if not ((values >= np.float32(_LOWEST)) & (values <= np.float32(highest))).all():
                    raise ValueError("its priorities must lie above 0 and up to the highest.")
        super().set_state(state)
        self._reset_priorities()
        if saved is not None and self._ring is not None:
            slots = states.moved_slots(int(state["steps"]["count"]), len(values), self._capacity)
            self._tree.set(slots[slots >= 0], values[slots >= 0])
            self._highest, self._counted = highest, self._ring.count

    def _reset_priorities(self) -> None:
        self._tree = _SumTree(self._capacity)
        self._highest, self._counted = 1.0, 0

    def _catch_up(self) -> None:
        """Enters all new steps in the tree at once, so that `add` costs nothing extra."""
        if self._ring is not None and self._counted < self._ring.count:
            count = self._ring.count
            new = np.arange(max(self._counted, count - self._capacity), count)
            self._tree.set(new % self._capacity, self._highest)
            self._counted = count

    def _draw(self, ring: Ring, shape: tuple[int, ...]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        self._catch_up()
        slots = self._tree.draw(self._stock.generator, shape)
        priorities = self._tree.leaves.take(slots).astype(np.float64)
        weight = (priorities.min(axis=-1, keepdims=True) / priorities) ** self._beta
        return slots, {"index": slots, "weight": weight.astype(np.float32)}

    def _recipe(self) -> dict[str, object]:
        options = {"alpha": self._alpha, "beta": self._beta, "epsilon": self._epsilon}
        return {"capacity": self._capacity, "seed": self._seed, **options}


class _SumTree:
    """Sums of priorities. It is wide and shallow, because NumPy charges by the call."""

    _WIDTH = 16  # Sixteen float32 priorities are one cache line.
    _TOP = 4096

    def __init__(self, size: int) -> None:
        # Row i of a level holds the children of node i of the next one.
        self._levels: list[np.ndarray] = []
        while not self._levels or size > self._TOP:
            size = -(-size // self._WIDTH)
            dtype = np.float64 if self._levels else np.float32
            self._levels.append(np.zeros((size, self._WIDTH), dtype))
        self._top = np.zeros(size)

    @property
    def leaves(self) -> np.ndarray:
        return self._levels[0].reshape(-1)

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in (*self._levels, self._top))

    def set(self, nodes: np.ndarray, values: np.ndarray | float) -> None:
        """Sets leaves. Sums are formed anew, not adjusted, so rounding never builds up."""
        for level in self._levels:
            level.put(nodes, values)
            nodes = nodes // self._WIDTH
            if len(nodes) > self._TOP:
                nodes = np.unique(nodes)
            values = level.take(nodes, axis=0).astype(np.float64, copy=False).sum(axis=1)
        self._top[nodes] = values

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Leaves, each in proportion to its value.

        Every level gets its own fraction, below 1, of the very sum that is searched. So the first
        running sum above it exists and belongs to a child above zero, however the sums round.
        """
        depth = len(self._levels) + 1
        fractions = rng.random((*shape, depth)).reshape(-1, depth)
        sums = self._top.cumsum()
        nodes = sums.searchsorted(fractions[:, 0] * sums[-1], side="right")
        for i, level in enumerate(reversed(self._levels), 1):
            # For a block, adding a few long rows is quicker than a cumsum of many short ones.
            sums = level.take(nodes, axis=0).T.astype(np.float64, order="C")
            for before, row in itertools.pairwise(sums):
                row += before
            children = (sums <= fractions[:, i] * sums[-1]).sum(axis=0, dtype=np.uint8)
            nodes = nodes * self._WIDTH + children
        return nodes.reshape(shape)
