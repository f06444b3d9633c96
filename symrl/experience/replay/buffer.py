"""The replay buffer, with n-step returns that are summed when a batch is drawn."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from symrl.basics import checks
from symrl.basics.randomness import Stock
from symrl.basics.recipes import HasRecipe
from symrl.basics.types import State
from symrl.errors import InvalidInputError, UsageError
from symrl.experience.replay import states
from symrl.experience.replay.hindsight import Hindsight
from symrl.experience.replay.layout import Layout
from symrl.experience.replay.ring import OPEN, TERMINATED, Ring, check_capacity
from symrl.experience.steps import (
    Step,
    Worker,
    boundaries,
    check_extra_names,
    episode_ends,
    flags,
    length,
    require,
    worker_key,
)

# A one-byte observation and its successor, a one-byte action, a reward and a link.
_SMALLEST_ROW = 11


class ReplayBuffer(HasRecipe):
    """Keeps the newest `capacity` steps and draws from them with replacement.

    With the steps lined up from 0 (the oldest) to 1 (the newest), the one at x is drawn in
    proportion to `x ** recency`. The default of 0 is uniform.

    A step is a dict of `obs`, `action`, `reward`, `next_obs`, `terminated`, and `is_last` or
    `truncated`; `is_first` is optional. Other keys are ignored, unless `reserve` names them as
    extras. Observations may be nested dicts and tuples. The first step sets the shapes and dtypes.
    """

    _BYTES_PER_DRAW = 48
    hindsight: Hindsight | None = None
    """Relabels goals in what is drawn. An agent's `hindsight` option sets it."""

    def __init__(self, capacity: int, seed: int | None = 0, *, recency: float = 0.0) -> None:
        self._capacity = checks.integer("capacity", capacity)
        check_capacity(self._capacity, _SMALLEST_ROW)
        self._seed = None if seed is None else checks.integer("seed", seed, at_least=0)
        self._recency = checks.number("recency", recency, at_least=0)
        self._stock = Stock(np.random.Generator(np.random.PCG64(self._seed)))
        self._ring: Ring | None = None
        # The number of the newest step of each worker whose episode goes on.
        self._newest: dict[Worker, int] = {}
        self.added = 0
        """The steps that `add` and `extend` have given this object, kept or not."""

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

    def __len__(self) -> int:
        return 0 if self._ring is None else len(self._ring)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {len(self):,} of {self._capacity:,} steps>"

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
        previous = self._newest.pop(worker, None)
        ring.append(values, TERMINATED if terminated else OPEN, None if first else previous)
        self.added += 1
        if not last:
            self._newest[worker] = ring.count - 1
        if self.hindsight is not None:
            self.hindsight.note(ring, told)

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
        layout = ring.layout
        require(steps, *(column.name for column in layout.extras))
        link = np.where(episode_ends(steps, count), OPEN, 1)
        link[flags("terminated", steps["terminated"], count)] = TERMINATED
        leaves = {key: layout.observations(key, steps[key], count) for key in ("obs", "next_obs")}
        told = [] if self.hindsight is None else self.hindsight.examine_columns(steps, count)
        columns = (layout.action, layout.reward, *layout.extras)
        arrays = {column.name: column.batch(steps[column.name], count) for column in columns}
        ring.extend({**leaves, **arrays, "link": link})
        self.added += count
        if self.hindsight is not None:
            self.hindsight.note(ring, told)
        self._ring = ring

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
        self._ring = ring

    def end_episode(self, worker: Worker | None = None) -> None:
        """Cuts the episode of `worker`, or of all, so that no return spans the gap."""
        if worker is None:
            self._newest.clear()
        else:
            self._newest.pop(worker_key(worker), None)

    def clear(self) -> None:
        """Drops every step and frees its memory. The shapes and the generator stay."""
        if self._ring is not None:
            self._ring = Ring(self._ring.layout, self._capacity)
        if self.hindsight is not None:
            self.hindsight.clear()
        self._newest.clear()

    def sample(
        self, batch_size: int, blocks: int | None = None, gamma: float = 0.99, n_step: int = 1
    ) -> dict[str, Any]:
        """Draws `obs`, `action`, `reward`, `next_obs` and `discount`.

        Each is shaped `(blocks, batch_size, ...)`, or `(batch_size, ...)` without `blocks`.
        `reward` is the discounted sum over k <= `n_step` steps, which stops at an episode's end
        and at its newest step. `discount` is gamma**k, or 0 after termination.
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
        ring = self._ring
        if ring is None or ring.count == 0:
            raise UsageError(
                "The replay is empty: add steps before sampling. A smoothing wrapper may hold "
                "them back until their episode ends."
            )
        # Up to three copies of each row are alive at once, beside the draw's own arrays.
        size = 3 * ring.row_bytes + sum(2 * frames.leaf.nbytes for frames in ring.frames.values())
        size = batch_size * (blocks or 1) * (size + self._BYTES_PER_DRAW)
        checks.fits_in_memory("This sample", size, "Choose a smaller batch_size or fewer blocks.")
        slots, remarks = self._draw(ring, (batch_size,) if blocks is None else (blocks, batch_size))
        if self.hindsight is not None:
            open_episodes = self._newest.values()
            return self.hindsight.relabel(ring, open_episodes, slots, gamma, n_step) | remarks
        return ring.gather(slots, gamma, n_step) | remarks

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

    def _draw(self, ring: Ring, shape: tuple[int, ...]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Slots, and what a batch has to say about them."""
        # Quicker than `integers`, and a block draws the same slots as single batches do.
        fractions = self._stock.take("fraction", shape)
        if not self._recency:
            return (fractions * float(len(ring))).astype(np.intp), {}
        ages = (1 - (1 - fractions) ** (1 / (1 + self._recency))) * float(len(ring))
        return (ring.count - 1 - ages.astype(np.intp)) % ring.capacity, {}

    def get_state(self) -> State:
        """The steps, open episodes and generator. Its arrays are views that `add` overwrites."""
        return {
            "steps": None if self._ring is None else states.save_ring(self._ring),
            "open_episodes": [[worker, number] for worker, number in self._newest.items()],
            "generator": self._stock.generator.bit_generator.state,
        } | ({} if self.hindsight is None else {"hindsight": self.hindsight.get_state()})

    def set_state(self, state: State) -> None:
        """Restores a copy of what `get_state` gave. A smaller capacity keeps the newest steps."""
        with states.reading(self):
            rng = np.random.Generator(np.random.PCG64(0))
            rng.bit_generator.state = state["generator"]
            layout = None if self._ring is None else self._ring.layout
            if state["steps"] is None:
                ring, newest = None if layout is None else Ring(layout, self._capacity), {}
            else:
                ring = states.load_ring(state["steps"], self._capacity, layout)
                newest = _open_episodes(state, ring)
            if self.hindsight is not None:
                saved = state["steps"] or {"count": 0, "link": ()}
                slots = states.moved_slots(int(saved["count"]), len(saved["link"]), self._capacity)
                self.hindsight.set_state(state.get("hindsight"), slots)
        self._stock, self._ring, self._newest = Stock(rng), ring, newest

    def _ring_for(self, step: Step) -> Ring:
        """Refuses what `add` would, and stores nothing. A first valid step sets the layout."""
        ring = self._ring if self._ring is not None else Ring(Layout.like(step), self._capacity)
        ring.layout.one(step)
        boundaries(step)
        self._ring = ring
        return ring

    def _recipe(self) -> dict[str, object]:
        return {"capacity": self._capacity, "seed": self._seed, "recency": self._recency}


def _open_episodes(state: State, ring: Ring) -> dict[Worker, int]:
    count = int(state["steps"]["count"])
    newest: dict[Worker, int] = {}
    for worker, saved in state["open_episodes"]:
        age = count - checks.integer("A step's number", saved, at_least=0, at_most=count - 1)
        if age <= len(ring):
            number = ring.count - age
            if ring.rows["link"][number % ring.capacity] != OPEN or number in newest.values():
                raise ValueError(f"the episode of worker {worker!r} is not open.")
            newest[worker_key(worker)] = number
    return newest
