"""Prioritised replay (Schaul et al. 2016), in its proportional form."""

import numpy as np
from numpy.typing import ArrayLike

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array
from symrl.compiler.frontend.recording import Buffer, Held, traceable
from symrl.compiler.runtime.routines import ArrayRoutine
from symrl.errors import InvalidInputError
from symrl.experience.replay import serialization
from symrl.experience.replay.buffer import PATIENCE, ReplayBuffer
from symrl.experience.replay.storage import Ring
from symrl.experience.step_checks import series
from symrl.utils import checks
from symrl.utils.types import State

# Priorities are float32 and never zero, which marks an empty slot.
_LOWEST, _HIGHEST = 1e-30, 1e30


class PrioritizedReplayBuffer(ReplayBuffer):
    """Prioritised experience replay (Schaul et al., 2016), in its proportional form.

    A new step gets the highest priority seen so far. `sample` adds `index`, for
    `update_priorities`, and the importance weight `weight`. Both are shaped like `reward`.

    Args:
        capacity, seed: As for `ReplayBuffer`.
        alpha, epsilon: A step is drawn in proportion to `(|td_error| + epsilon) ** alpha`.
        beta: Its weight is `probability ** -beta`, divided by the largest in its minibatch.
    """

    _BYTES_PER_DRAW = 400
    _highest, _beta = Held[float](np.float64), Held[float](np.float64)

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

    @traceable
    def update_priorities(self, index: ArrayLike, td_error: ArrayLike) -> None:
        """Sets the priorities of the steps that `sample` gave as `index`.

        The two arrays have one shape, such as `(blocks, batch_size)`. Where an index repeats,
        its last error counts.
        """
        if recording.current() is not None:  # an agent's update has checked them
            return self._reprioritize(as_array(index), as_array(td_error))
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
        self._update(index, td_error)

    def clear(self) -> None:
        super().clear()
        self._reset_priorities()

    def get_state(self) -> State:
        priorities = {"values": self._tree.leaves.array[: len(self)], "highest": self._highest}
        return super().get_state() | {"priorities": priorities}

    def set_state(self, state: State) -> None:
        """As for `ReplayBuffer`, whose state fits too: its steps all get the same priority."""
        with serialization.reading(self):
            saved = state.get("priorities") if state["steps"] is not None else None
            if saved is not None:
                values = series("priorities", saved["values"], len(state["steps"]["link"]))
                highest = checks.number("highest", saved["highest"], at_least=1, at_most=_HIGHEST)
                if not ((values >= np.float32(_LOWEST)) & (values <= np.float32(highest))).all():
                    raise ValueError("its priorities must lie above 0 and up to the highest.")
        super().set_state(state)
        self._reset_priorities()
        if saved is None:
            return self._entered(np.arange(len(self)))
        slots = serialization.moved_slots(int(state["steps"]["count"]), len(values), self._capacity)
        self._tree.set(slots, values)
        self._highest = highest

    def _reset_priorities(self) -> None:
        self._tree, self._highest = _SumTree(self._capacity), 1.0
        self._update = ArrayRoutine(self._reprioritize, PATIENCE)

    def _reprioritize(self, index: np.ndarray, td_error: np.ndarray) -> None:
        recording.fixed(self, "_tree")
        if td_error.shape not in (index.shape, (*index.shape, 1)):
            recording.on_host("td_error has the wrong shape")
        errors = abs(td_error.reshape(-1).astype(np.float64)) + self._epsilon
        priorities = np.minimum(np.maximum(np.float_power(errors, self._alpha), _LOWEST), _HIGHEST)
        self._highest = np.maximum(self._highest, priorities.max())
        self._tree.set(index.reshape(-1).astype(np.int64), priorities)

    def _entered(self, slots: np.ndarray) -> None:
        recording.fixed(self, "_tree")
        self._tree.set(slots, self._highest)

    def _draw(self, ring: Ring, rows: int, blocks: int | None) -> tuple[np.ndarray, State]:
        recording.fixed(self, "_tree")
        slots = self._tree.draw(self._streams.draw("fraction", (rows, self._tree.depth), blocks))
        priorities = self._tree.leaves.rows(slots).astype(np.float64)
        weight = np.float_power(priorities.min(-1, keepdims=True) / priorities, self._beta)
        return slots, {"index": slots, "weight": weight.astype(np.float32)}

    def _recipe(self) -> dict[str, object]:
        options = {"alpha": self._alpha, "beta": self._beta, "epsilon": self._epsilon}
        return {"capacity": self._capacity, "seed": self._seed, **options}


class _SumTree:
    """Priorities, and above them levels in which each number is the sum of 16 below it."""

    _WIDTH = 16  # Sixteen float32 priorities are one cache line.

    def __init__(self, size: int) -> None:
        self._levels: list[Buffer] = []
        while not self._levels or size > 1:
            size = -(-size // self._WIDTH)
            dtype = np.float64 if self._levels else np.float32
            self._levels.append(Buffer.zeros(size * self._WIDTH, dtype))
        self.leaves, self.depth = self._levels[0], len(self._levels)
        self.nbytes = sum(level.array.nbytes for level in self._levels)

    def set(self, nodes: np.ndarray, values: np.ndarray | float) -> None:
        """Sets leaves, except at -1. Sums are formed anew, so rounding never builds up."""
        self.leaves.put(nodes, values)
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            nodes = nodes // self._WIDTH
            if recording.current() is None and len(nodes) > len(level.array):
                nodes = np.unique(nodes)
            level.put(nodes, self._sums(below, nodes)[..., -1])

    def draw(self, fractions: np.ndarray) -> np.ndarray:
        """For fractions `(..., depth)`: leaves, each in proportion to its value.

        Every level gets its own fraction, below 1, of the very sum that is searched. So the first
        running sum above it exists and belongs to a child above zero, however the sums round.
        """
        nodes = np.zeros((1,) * (fractions.ndim - 1), np.int64)
        for i, level in enumerate(reversed(self._levels)):
            sums = self._sums(level, nodes)
            nodes = nodes * self._WIDTH + (sums <= fractions[..., i, None] * sums[..., -1:]).sum(-1)
        return nodes

    def _sums(self, level: Buffer, nodes: np.ndarray) -> np.ndarray:
        """The running sums of each node's children."""
        children = level.rows(nodes[..., None] * self._WIDTH + np.arange(self._WIDTH))
        return children.cumsum(-1, np.float64)
