"""The ring of steps behind a replay buffer."""

import dataclasses
import sys
from collections.abc import Iterable

import numpy as np

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Buffer, Held
from symrl.errors import InvalidInputError
from symrl.experience.lanes import Lanes
from symrl.experience.replay.frames import Frames, is_stack
from symrl.experience.replay.layout import Layout
from symrl.experience.transitions import ABSENT, Transitions, numbered
from symrl.utils import checks, nests
from symrl.utils.fields import Column
from symrl.utils.types import Observation

# A row's link says how many rows later its episode goes on. Two values say that it does not:
OPEN = 0  # Truncated, cut, or its worker's newest step: the value of next_obs counts.
TERMINATED = -1
_MAX_UNROLLED = 32


class Ring:
    """The newest `capacity` steps, in columns. Step number n lies in slot `n % capacity`.

    A large observation is stored once: a row's next_obs is the obs of the row it links to.
    Where that is not so, it is kept in `finals`, by slot. Of stacked images, a row holds only the
    numbers of their `frames`; `pooled` names the places of those leaves, in place of the default.
    Both are Python's work, so only a ring without them can be traced.
    """

    count = Held[int](np.int64)

    def __init__(self, layout: Layout, capacity: int, pooled: Iterable[int] | None = None) -> None:
        def column(like: Column) -> Buffer:
            return Buffer.zeros((capacity, *like.shape), like.dtype)

        self.layout, self.capacity, self.count = layout, capacity, 0
        self.finals: dict[int, list[bytes]] = {}
        if pooled is None:
            pooled = [place for place, leaf in enumerate(layout.obs) if is_stack(leaf)]
        self.frames = {place: Frames(layout.obs[place]) for place in pooled}
        self.stored = [
            self.frames[i].column if i in self.frames else x for i, x in enumerate(layout.obs)
        ]
        """The leaves of an observation, as a row holds them."""
        has_image = any(leaf.dtype == np.uint8 and len(leaf.shape) > 1 for leaf in self.stored)
        self.shares = sum(leaf.nbytes for leaf in self.stored) >= 1024 or has_image
        next_obs, link = [] if self.shares else self.stored, Column("link", (), np.int32)
        others = (layout.action, layout.reward, *layout.extras, link)
        self.row_bytes = sum(x.nbytes for x in (*self.stored, *next_obs, *others))
        newest = sum(x.leaf.nbytes // x.column.size for x in self.frames.values())
        check_capacity(capacity, self.row_bytes + newest)
        self.obs, self.next_obs = [*map(column, self.stored)], [*map(column, next_obs)]
        self.action, self.reward, *extras, self.link = map(column, others)
        self.extras = {x.name: buffer for x, buffer in zip(layout.extras, extras, strict=True)}
        self.following = Lanes((), np.int64)
        """For each environment, 1 more than the number of its open episode's newest step, or 0."""

    def __len__(self) -> int:
        return min(self.count, self.capacity)

    @property
    def nbytes(self) -> int:
        apart = sys.getsizeof(self.finals) if self.shares else 0
        apart += sum(frames.nbytes for frames in self.frames.values())
        apart += sum(sys.getsizeof(x) for leaves in self.finals.values() for x in (leaves, *leaves))
        return len(self) * self.row_bytes + apart

    def packed(self, steps: Transitions) -> Transitions:
        """The steps as rows hold them, which is how `append` and `extend` take them."""
        self._require_plain()
        both, number = [[*steps.obs], [*steps.next_obs]], self.count if self.frames else 0
        for place, frames in self.frames.items():
            packed = np.zeros((2, len(steps), *frames.column.shape), np.int64)
            for step, row in enumerate(np.flatnonzero(steps.worker != ABSENT), number):
                packed[:, row] = [frames.pack(leaves[place][row], step) for leaves in both]
                frames.forget(step + 1 - self.capacity)
            both[0][place], both[1][place] = packed
        return dataclasses.replace(steps, obs=both[0], next_obs=both[1])

    def append(self, steps: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """Stores the next step of each of several environments.

        Returns their slots, and those of the steps that they go on from; -1 where there is none.
        """
        numbers, slots, before = self._write(steps, self.following.rows(steps.worker) - 1)
        self.following.put(steps.worker, np.where(steps.is_last, 0, numbers + 1))
        return slots, before

    def extend(self, steps: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """The same for consecutive steps."""
        is_first = np.append(True, steps.is_last[:-1])
        previous = np.where(is_first, ABSENT, self.count + np.arange(len(steps)) - 1)
        return self._write(steps, previous)[1:]

    def keep_finals(self, steps: Transitions, slots: np.ndarray, before: np.ndarray) -> None:
        """Follows `append` or `extend`, with what that returned."""
        for row in np.flatnonzero(slots >= 0).tolist() if self.shares else ():
            self.finals[slots.item(row)] = self.as_final(steps.next_obs, row)
            if self.finals.get(before.item(row)) == self.as_final(steps.obs, row):
                del self.finals[before.item(row)]

    def _write(
        self, steps: Transitions, previous: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`previous` has the number of the step that each row goes on from."""
        numbers, self.count = numbered(steps.worker, self.count)
        oldest = np.maximum(self.count - self.capacity, 0)
        slots = np.where(numbers >= oldest, numbers % self.capacity, ABSENT)
        before = np.where((previous >= oldest) & (slots >= 0), previous % self.capacity, ABSENT)
        pairs = [
            *zip(self.obs, steps.obs, strict=True),
            *zip(self.next_obs, steps.next_obs, strict=False),
        ]
        pairs += [(self.action, steps.action), (self.reward, steps.reward)]
        for column, values in (*pairs, *((x, steps.extras[k]) for k, x in self.extras.items())):
            column.put(slots, values.reshape(len(steps), *column.shape[1:]))
        self.link.put(slots, np.where(steps.terminated, TERMINATED, OPEN))
        self.link.put(before, numbers - previous)
        return numbers, slots, before

    def as_final(self, leaves: list[np.ndarray], row: int) -> list[bytes]:
        pairs = zip(leaves, self.stored, strict=True)
        return [np.asarray(leaf[row], column.dtype).tobytes() for leaf, column in pairs]

    def episodes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The newest `count` slots in the order of their episodes, and which of them end one."""
        slots = np.arange(self.count - count, self.count) % self.capacity
        links, episode = self.link.rows(slots), [*range(count)]
        for row, link in enumerate(links.tolist()):
            if link > 0:
                episode[row + link] = episode[row]
        order = np.argsort(episode, kind="stable")
        return slots[order], links[order] <= 0

    def gather(self, slots: np.ndarray, gamma: float, n_step: int) -> dict[str, Observation]:
        """The n-step transitions that start in `slots`, in fresh arrays."""
        self._require_plain()
        if n_step > _MAX_UNROLLED:
            recording.on_host(f"n_step is above {_MAX_UNROLLED}")
        last, link, discount = slots, self.link.rows(slots), np.full(slots.shape, gamma)
        reward = self.reward.rows(slots)
        for _ in range(n_step - 1):
            goes_on = link > 0
            if recording.current() is None and not goes_on.any():
                break
            last = last + link * goes_on
            last = np.where(last < self.capacity, last, last - self.capacity)
            reward = reward + discount * goes_on * self.reward.rows(last)
            discount, link = np.where(goes_on, discount * gamma, discount), self.link.rows(last)
        next_obs = self._next(last, link) if self.shares else [x.rows(last) for x in self.next_obs]
        batch = {
            "obs": self._nest([leaf.rows(slots) for leaf in self.obs]),
            "action": self.action.rows(slots),
            "reward": reward.astype(self.reward.dtype),
            "next_obs": self._nest(next_obs),
            "discount": np.where(link == TERMINATED, 0, discount).astype(self.reward.dtype),
        }
        extras = self.extras.items()
        return batch | {k: x.rows(last if k.startswith("next_") else slots) for k, x in extras}

    def _next(self, slots: np.ndarray, link: np.ndarray) -> list[np.ndarray]:
        leaves = [leaf.rows((slots + link) % self.capacity) for leaf in self.obs]
        for place, slot in enumerate(slots.ravel().tolist()):
            for leaf, final in zip(leaves, self.finals.get(slot, ()), strict=False):
                leaf.reshape(slots.size, -1)[place] = np.frombuffer(final, leaf.dtype)
        return leaves

    def _nest(self, leaves: list[np.ndarray]) -> Observation:
        for place, frames in self.frames.items():
            leaves[place] = frames.unpack(leaves[place])
        return nests.rebuild(self.layout.template, leaves)

    def _require_plain(self) -> None:
        if self.shares or self.frames:
            recording.on_host("the replay stores each large observation once, in Python")


def check_capacity(capacity: int, row_bytes: int) -> None:
    """Refuses a ring that could never be filled."""
    what = f"A replay with capacity {capacity:,} and at least {row_bytes:,} bytes a step"
    checks.fits_in_memory(what, float(capacity) * row_bytes, "Choose a smaller capacity.")
    if max(capacity, row_bytes) >= 2**31:
        raise InvalidInputError(f"{what} is too large: each must be below {2**31:,}.")
