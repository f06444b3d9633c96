"""The replay buffer, with n-step returns that are summed when a batch is drawn."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from symrl.compiler import banks
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.recording import Buffer, Held, traceable
from symrl.compiler.runtime.routines import ArrayRoutine, Routine
from symrl.errors import InvalidInputError, UsageError
from symrl.experience.replay import serialization
from symrl.experience.replay.hindsight import Hindsight
from symrl.experience.replay.layout import Layout
from symrl.experience.replay.storage import OPEN, Ring, check_capacity
from symrl.experience.step_checks import (
    Step,
    Worker,
    boundaries,
    check_extra_names,
    length,
    require,
    worker_key,
)
from symrl.experience.transitions import Transitions
from symrl.utils import checks
from symrl.utils.recipes import HasRecipe
from symrl.utils.spaces import ObservationFormat
from symrl.utils.types import MAX_ENVS, State

PATIENCE = 50
"""The calls that NumPy serves before compiling pays."""
_adding = threading.Lock()
# A one-byte observation and its successor, a one-byte action, a reward and a link.
_SMALLEST_ROW = 11


class ReplayBuffer(HasRecipe):
    """Keeps the newest steps, and draws from them with replacement (Lin, 1992).

    A step is a dict of `obs`, `action`, `reward`, `next_obs`, `terminated`, and `is_last` or
    `truncated`; `is_first` is optional. Other keys are ignored, unless `reserve` names them as
    extras. Observations may be nested dicts and tuples. The first step sets the shapes and dtypes.

    Args:
        capacity: The most steps that are kept.
        seed: The seed of the draws.
        recency: With the steps lined up from 0 (the oldest) to 1 (the newest), the one at x is
            drawn in proportion to `x ** recency`. The default of 0 is uniform.
    """

    _BYTES_PER_DRAW = 48
    added = Held[int](np.int64)
    """The steps that this object has been given, kept or not."""
    hindsight: Hindsight | None = None
    """Relabels goals in what is drawn. An agent's `hindsight` option sets it."""

    def __init__(self, capacity: int, seed: int | None = 0, *, recency: float = 0.0) -> None:
        self._capacity = checks.integer("capacity", capacity)
        check_capacity(self._capacity, _SMALLEST_ROW)
        self._seed = None if seed is None else checks.integer("seed", seed, at_least=0)
        self._recency = checks.number("recency", recency, at_least=0)
        self._streams = Streams(self._seed)
        self._ring: Ring | None = None
        self._named: dict[Worker, int] = {}
        """What the ring's `following` would hold for the workers that are no row of it."""
        self.added = 0

    @property
    def capacity(self) -> int:
        """The most steps that are kept."""
        return self._capacity

    @property
    def recency(self) -> float:
        """How strongly draws favour new steps."""
        return self._recency

    @property
    def nbytes(self) -> int:
        """The bytes that the steps stored so far take, bookkeeping included."""
        return 0 if self._ring is None else self._ring.nbytes

    @property
    def size(self) -> int:
        """Its length, in a form that can be traced."""
        recording.fixed(self, "_ring")
        return 0 if self._ring is None else np.minimum(self._ring.count, self._capacity)

    @traceable
    def __len__(self) -> int:
        return 0 if self._ring is None else min(self._ring.count, self._capacity)

    def __setstate__(self, state: State) -> None:
        """A copy gets slots of its own, since those that came with it may be read-only."""
        vars(self).update(state | {"_ring": None})
        if state["_ring"] is not None:
            self._adopt(state["_ring"])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {len(self):,} of {self._capacity:,} steps>"

    @traceable
    def add(self, step: Step, worker: Worker = 0, load: bool = False) -> None:
        """Stores a copy of `step` as the next one of `worker`.

        `load` has no effect; Dreamer-style replays take it, and so wrappers pass it on.
        """
        ring = self._ring if self._ring is not None else self._ring_for(step)
        values = ring.layout.one(step)
        first, terminated, last = boundaries(step)
        if type(worker) is not int:
            worker = worker_key(worker)
        told = [] if self.hindsight is None else self.hindsight.examine(step)
        lane = worker if isinstance(worker, int) and 0 <= worker < MAX_ENVS else MAX_ENVS
        with _adding:
            if first or lane == MAX_ENVS:
                earlier = self._named.pop(worker, 0)
                ring.following[lane] = 0 if first else earlier
            row = (*values, terminated, last, lane)
            list(map(banks.assign, self._slots, itertools.repeat(0), row))  # faster than a loop
            self._add_row()
            if lane == MAX_ENVS and not last:
                self._named[worker] = ring.count
        if self.hindsight is not None:
            self.hindsight.note(ring, told)

    def append(self, steps: Transitions, format: ObservationFormat) -> bool:
        """Takes the checked steps of an agent's environments at once, unless they need `add`."""
        recording.fixed(self, "_ring", "hindsight")
        ring = None if self.hindsight else self._ring
        fitted = None if ring is None else ring.layout.fitted(steps, format)
        if ring is None or fitted is None:
            return False
        self._append(ring, fitted)
        return True

    def extend(self, steps: Step) -> None:
        """Stores consecutive steps, given as a step whose arrays have a first axis of time.

        They belong to no worker, and the final one ends its episode. If any is refused, none
        is stored.
        """
        require(steps, "obs", "action", "reward", "next_obs", "terminated")
        count = length("reward", steps["reward"])
        if count == 0 and length("action", steps["action"]) == 0:
            return
        if (ring := self._ring) is None:
            ring = Ring(Layout.like(steps, batched=True), self._capacity)
        checked = ring.layout.many(steps, count)
        told = [] if self.hindsight is None else self.hindsight.examine_columns(steps, count)
        self._adopt(ring)
        slots, before = ring.extend(checked := ring.packed(checked))
        ring.keep_finals(checked, slots, before)
        self._entered(slots)
        self.added += count
        if self.hindsight is not None:
            self.hindsight.note(ring, told)

    def reserve(self, example_step: Step, *, extras: Sequence[str] = ()) -> None:
        """Sets the shapes and dtypes from an example's `obs` and `action`, and stores nothing.

        `extras` names further keys that every step has and every batch gets: from the first step
        of an n-step return, or from its last if the name begins with `next_`. Refuses a capacity
        that could never be filled, and an example that contradicts what is already set.
        """
        require(example_step, "obs", "action")
        rest = {"next_obs": example_step["obs"], "reward": 0.0, "terminated": False}
        step = {**rest, "is_last": False, **example_step}
        if (ring := self._ring) is None:
            ring = Ring(Layout.like(step, extras=check_extra_names(extras)), self._capacity)
        if missing := set(extras).difference(column.name for column in ring.layout.extras):
            raise InvalidInputError(f"The replay was begun without the extras {sorted(missing)}.")
        ring.layout.one(step)
        boundaries(step)
        self._adopt(ring)

    def end_episode(self, worker: Worker | None = None) -> None:
        """Cuts the episode of `worker`, or of all, so that no return spans the gap."""
        workers = [*self._open_episodes()] if worker is None else [worker_key(worker)]
        self._reopen(dict.fromkeys(workers, -1))

    def clear(self) -> None:
        """Drops every step and frees its memory. The shapes and the generator stay."""
        if self._ring is not None:
            self._adopt(Ring(self._ring.layout, self._capacity))
        if self.hindsight is not None:
            self.hindsight.clear()
        self._named.clear()

    @traceable
    def sample(
        self, batch_size: int, blocks: int | None = None, gamma: float = 0.99, n_step: int = 1
    ) -> dict[str, Any]:
        """Draws steps, each with its n-step return.

        Args:
            batch_size: The steps in a minibatch.
            blocks: The number of minibatches, or None for one without that axis.
            gamma: The discount.
            n_step: The most rewards to sum. A sum also stops at an episode's end and at its newest
                step.

        Returns:
            A dict of `obs`, `action`, `reward`, `next_obs`, `discount` and the extras, each
            `(blocks, batch_size, ...)`. `reward` is the discounted sum over k steps, and `discount`
            is gamma**k, or 0 after termination.
        """
        # Plain values skip the full checks, which would cost as much as the draw.
        if type(batch_size) is not int or batch_size < 1:
            batch_size = checks.integer("batch_size", batch_size)
        if blocks is not None and (type(blocks) is not int or blocks < 1):
            blocks = checks.integer("blocks", blocks)
        if type(gamma) is not float or not 0 <= gamma <= 1:
            gamma = checks.number("gamma", gamma, at_least=0, at_most=1)
        if type(n_step) is not int or n_step < 1:
            n_step = checks.integer("n_step", n_step)
        recording.fixed(self, "_ring")
        ring = self._ring
        if ring is None or not (recording.current() or ring.count):
            recording.on_host("the replay is empty")
            raise UsageError(
                "The replay is empty: add steps before sampling. A smoothing wrapper may hold "
                "them back until their episode ends."
            )
        return self._sample(rows=batch_size, blocks=blocks, gamma=gamma, n_step=n_step)

    def newest(self, count: int, rows: int) -> Iterator[dict[str, Any]]:
        """The newest `count` steps, one episode after another, in batches of at most `rows`."""
        if (ring := self._ring) is None:
            return
        slots, is_last = ring.episodes(min(count, len(ring)))
        for first in range(0, len(slots), rows):
            steps = ring.gather(slots[first : first + rows], 1.0, 1)
            terminated = steps.pop("discount") == 0
            yield steps | {"terminated": terminated, "is_last": is_last[first : first + rows]}

    @contextlib.contextmanager
    def timeless(self) -> Iterator[None]:
        """Within it, draws ignore `recency`."""
        recency, self._recency = self._recency, 0.0
        try:
            yield
        finally:
            self._recency = recency

    def _batch(self, rows: int, blocks: int | None, gamma: float, n_step: int) -> State:
        recording.fixed(self, "_recency", "hindsight")
        if self.hindsight is not None:
            recording.on_host("hindsight calls compute_reward")
        ring = self._ring
        assert ring is not None
        # Up to three copies of each row are alive at once, beside the draw's own arrays.
        size = 3 * ring.row_bytes + sum(2 * frames.leaf.nbytes for frames in ring.frames.values())
        size = rows * (blocks or 1) * (size + self._BYTES_PER_DRAW)
        checks.fits_in_memory("This sample", size, "Choose a smaller batch_size or fewer blocks.")
        slots, remarks = self._draw(ring, rows, blocks)
        if self.hindsight is None:
            return ring.gather(slots, gamma, n_step) | remarks
        newest = self._open_episodes().values()
        return self.hindsight.relabel(ring, newest, slots, gamma, n_step) | remarks

    def _draw(self, ring: Ring, rows: int, blocks: int | None) -> tuple[np.ndarray, State]:
        """Slots, and what a batch has to say about them."""
        fractions = self._streams.draw("fraction", (rows,), blocks)
        if not self._recency:
            return (fractions * self.size).astype(np.int64), {}
        # Unlike `power`, this one rounds alike in NumPy and in native code.
        ages = (1 - np.float_power(1 - fractions, 1 / (1 + self._recency))) * self.size
        return (ring.count - 1 - ages.astype(np.int64)) % ring.capacity, {}

    def _entered(self, slots: np.ndarray) -> None:
        """Hears where new steps lie."""

    def _adopt(self, ring: Ring) -> None:
        if ring is not self._ring:
            self._ring, row = ring, ring.layout.blank()
            self._slots = [*row.obs, *row.next_obs, row.action, row.reward, *row.extras.values()]
            self._slots += [row.terminated, row.is_last, row.worker]
            self._add_row = Routine(functools.partial(self._append_row, ring, row), PATIENCE)
            self._store = ArrayRoutine(functools.partial(self._store_columns, ring, row), PATIENCE)
            self._sample = ArrayRoutine(self._batch, PATIENCE)

    def _append_row(self, ring: Ring, row: Transitions) -> None:
        self._append(ring, row.map(lambda column: Buffer(column).get()))

    def _append(self, ring: Ring, steps: Transitions) -> None:
        steps = ring.packed(steps)
        ring.keep_finals(steps, *self._store(*steps.flat()))

    def _store_columns(
        self, ring: Ring, like: Transitions, *columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        slots, before = ring.append(steps := like.like(columns))
        self._entered(slots)
        self.added += steps.count
        return slots, before

    def _open_episodes(self) -> dict[Worker, int]:
        """The number of the newest step of each worker whose episode goes on."""
        following = [] if self._ring is None else self._ring.following.items()
        lanes = {lane: int(number) for lane, number in following if lane >= 0}
        return {worker: number - 1 for worker, number in (lanes | self._named).items()}

    def _reopen(self, newest: dict[Worker, int]) -> None:
        """-1 ends an episode."""
        for worker, number in newest.items():
            self._named.pop(worker, None)
            if self._ring is not None and isinstance(worker, int) and 0 <= worker < MAX_ENVS:
                self._ring.following[worker] = number + 1
            elif number >= 0:
                self._named[worker] = number + 1

    def get_state(self) -> State:
        """Returns the steps, open episodes and generator, as views that `add` overwrites."""
        return {
            "steps": None if self._ring is None else serialization.save_ring(self._ring),
            "open_episodes": [[worker, number] for worker, number in self._open_episodes().items()],
            "generator": self._streams.get_state(),
            "hindsight": self.hindsight and self.hindsight.get_state(),
        }

    def set_state(self, state: State) -> None:
        """Restores a copy of what `get_state` gave. A smaller capacity keeps the newest steps."""
        with serialization.reading(self):
            Streams(0).set_state(state["generator"])
            layout = None if self._ring is None else self._ring.layout
            if state["steps"] is None:
                ring, newest = None if layout is None else Ring(layout, self._capacity), {}
            else:
                ring = serialization.load_ring(state["steps"], self._capacity, layout)
                newest = _saved_episodes(state, ring)
            if self.hindsight is not None:
                saved = state["steps"] or {"count": 0, "link": ()}
                slots = serialization.moved_slots(
                    int(saved["count"]), len(saved["link"]), self._capacity
                )
                self.hindsight.set_state(state["hindsight"], slots)
        self._streams.set_state(state["generator"])
        self._named.clear()
        if ring is not None:
            self._adopt(ring)
            self._reopen(newest)

    def _ring_for(self, step: Step) -> Ring:
        """Refuses what `add` would, and stores nothing. A first valid step sets the layout."""
        ring = self._ring if self._ring is not None else Ring(Layout.like(step), self._capacity)
        ring.layout.one(step)
        boundaries(step)
        self._adopt(ring)
        return ring

    def _recipe(self) -> dict[str, object]:
        return {"capacity": self._capacity, "seed": self._seed, "recency": self._recency}


def _saved_episodes(state: State, ring: Ring) -> dict[Worker, int]:
    count = int(state["steps"]["count"])
    newest: dict[Worker, int] = {}
    for worker, saved in state["open_episodes"]:
        age = count - checks.integer("A step's number", saved, at_least=0, at_most=count - 1)
        if age <= len(ring):
            number = ring.count - age
            if ring.link.array[number % ring.capacity] != OPEN or number in newest.values():
                raise ValueError(f"the episode of worker {worker!r} is not open.")
            newest[worker_key(worker)] = number
    return newest
