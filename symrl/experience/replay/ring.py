"""The ring of packed rows behind a replay buffer."""

import struct
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from symrl.basics import checks, nests
from symrl.basics.types import Observation
from symrl.errors import InvalidInputError
from symrl.experience.replay.frames import Frames, is_stack
from symrl.experience.replay.layout import Layout

# A row's link says how many rows later its episode goes on. Two values say that it does not:
OPEN = 0  # Truncated, cut, or its worker's newest step: the value of next_obs counts.
TERMINATED = -1

# NumPy takes longer to convert a Python int than to compare it with a batch.
_TERMINATED = np.array(TERMINATED, np.int32)
Stored = np.ndarray | list[np.ndarray]


class Ring:
    """The newest `capacity` steps, one row each. Step number n lies in slot `n % capacity`.

    A large observation is stored once: a row's next_obs is the obs of the row it links to.
    Where that is not so, it is kept in `finals`, by slot. Of stacked images, a row holds only the
    numbers of their `frames`; `pooled` names the places of those leaves, in place of the default.
    """

    def __init__(self, layout: Layout, capacity: int, pooled: Iterable[int] | None = None) -> None:
        self.layout, self.capacity, self.count = layout, capacity, 0
        self.finals: dict[int, bytes] = {}
        if pooled is None:
            pooled = [place for place, leaf in enumerate(layout.obs) if is_stack(leaf)]
        self.frames = {place: Frames(layout.obs[place]) for place in pooled}
        self.stored = [
            self.frames[i].column if i in self.frames else x for i, x in enumerate(layout.obs)
        ]
        """The leaves of an observation, as a row holds them."""
        obs_bytes = sum(leaf.nbytes for leaf in self.stored)
        has_image = any(leaf.dtype == np.uint8 and len(leaf.shape) > 1 for leaf in self.stored)
        self.shares = obs_bytes >= 1024 or has_image
        next_bytes = 0 if self.shares else obs_bytes
        action, reward = layout.action, layout.reward
        action_bytes = sum(column.nbytes for column in (action, *layout.extras))
        self._format = f"={obs_bytes}s{next_bytes}s{action_bytes}s{reward.dtype.char}i"
        self.row_bytes = struct.calcsize(self._format)
        newest = sum(x.leaf.nbytes // x.column.size for x in self.frames.values())
        check_capacity(capacity, self.row_bytes + newest)
        self._leaf_names = [str(i) for i in range(len(layout.obs))]
        self._obs_type = np.dtype([(str(i), c.dtype, c.shape) for i, c in enumerate(self.stored)])
        fields: list[tuple[object, ...]] = [("obs", self._obs_type)]
        fields += [] if self.shares else [("next_obs", self._obs_type)]
        fields += [(c.name, c.dtype, c.shape) for c in (action, *layout.extras, reward)]
        # The system hands out zeroed pages only as they are written.
        self.rows: Any = np.zeros(capacity, [*fields, ("link", "i4")])

    def __len__(self) -> int:
        return min(self.count, self.capacity)

    @property
    def nbytes(self) -> int:
        apart = sys.getsizeof(self.finals) if self.shares else 0
        apart += sum(frames.nbytes for frames in self.frames.values())
        return len(self) * self.row_bytes + apart + sum(map(sys.getsizeof, self.finals.values()))

    def append(
        self, values: tuple[bytes, bytes, bytes, float], link: int, previous: int | None
    ) -> None:
        """Stores what `Layout.one` gave, as the sequel of step number `previous`."""
        obs, next_obs, action, reward = values
        count, capacity, size = self.count, self.capacity, self.row_bytes
        if self.frames:
            obs, next_obs = self._packed(obs, count), self._packed(next_obs, count)
        slot = count % capacity
        # pack_into is several times quicker than NumPy's assignment to a row.
        struct.pack_into(self._format, self.rows, slot * size, obs, next_obs, action, reward, link)
        if self.shares:
            self.finals[slot] = next_obs
        self.count = count + 1
        if previous is not None and count - previous < capacity:
            slot = previous % capacity
            struct.pack_into("=i", self.rows, slot * size + size - 4, count - previous)
            if self.shares and self.finals[slot] == obs:
                del self.finals[slot]

    def _packed(self, obs: bytes, step: int) -> bytes:
        pieces, end = [], 0
        for place, leaf in enumerate(self.layout.obs):
            piece = obs[end : (end := end + leaf.nbytes)]
            if frames := self.frames.get(place):
                piece = frames.pack(piece, step)
                frames.forget(step + 1 - self.capacity)
            pieces.append(piece)
        return b"".join(pieces)

    def extend(self, columns: Mapping[str, Stored]) -> None:
        """Stores checked columns, oldest step first; obs and next_obs are lists of leaves."""
        total = len(columns["link"])
        if self.frames:
            packed = b"".join(
                self._packed(row_bytes(columns[name], row), self.count + row)
                for row in range(total)
                for name in ("obs", "next_obs")
            )
            both = np.frombuffer(packed, self._obs_type).reshape(-1, 2).T
            columns = {**columns, "obs": self._leaves(both[0]), "next_obs": self._leaves(both[1])}
        kept = np.arange(max(total - self.capacity, 0), total)
        slots = (self.count + kept) % self.capacity
        self.write(slots, columns, slice(total - len(kept), total))
        self.count += total
        if not self.shares:
            return
        obs, next_obs = columns["obs"], columns["next_obs"]
        links = np.take(columns["link"], kept)
        for row, slot, link in zip(kept.tolist(), slots.tolist(), links.tolist(), strict=True):
            self.finals[slot] = row_bytes(next_obs, row)
            if link > 0 and self.finals[slot] == row_bytes(obs, row + link):
                del self.finals[slot]

    def write(self, slots: np.ndarray, columns: Mapping[str, Stored], source: slice) -> None:
        """Copies the `source` rows of `columns` into `slots`."""
        for name, views in self.columns(self.rows).items():
            if isinstance(views, list):
                for view, leaf in zip(views, columns[name], strict=True):
                    view[slots] = leaf[source]
            else:
                views[slots] = columns[name][source]

    def columns(self, rows: np.ndarray) -> dict[str, Stored]:
        """Views of each stored column of `rows`; obs and next_obs are lists of leaves."""
        return {
            name: self._leaves(rows[name]) if name in ("obs", "next_obs") else rows[name]
            for name in rows.dtype.names or ()
        }

    def final_leaves(self) -> list[np.ndarray]:
        """The leaves of the observations in `finals`, in its order."""
        return self._leaves(np.frombuffer(b"".join(self.finals.values()), self._obs_type))

    def episodes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The newest `count` slots in the order of their episodes, and which of them end one."""
        slots = np.arange(self.count - count, self.count) % self.capacity
        links, episode = self.rows["link"][slots], [*range(count)]
        for row, link in enumerate(links.tolist()):
            if link > 0:
                episode[row + link] = episode[row]
        order = np.argsort(episode, kind="stable")
        return slots[order], links[order] <= 0

    def gather(self, slots: np.ndarray, gamma: float, n_step: int) -> dict[str, Observation]:
        """The n-step transitions that start in `slots`, in fresh arrays."""
        first = last = self.rows.take(slots)
        reward, link = _aligned(first["reward"]), first["link"]
        if n_step == 1:
            discount = (link != _TERMINATED) * reward.dtype.type(gamma)
        else:
            slots, reward, discount = self._follow(slots, reward, link, gamma, n_step)
            last = self.rows.take(slots)
            link = last["link"]
        batch = {
            "obs": self._nest(first["obs"]),
            "action": _aligned(first["action"]),
            "reward": reward,
            "next_obs": self._nest(self._next(slots, link) if self.shares else last["next_obs"]),
            "discount": discount,
        }
        for column in self.layout.extras:
            name = column.name
            batch[name] = _aligned((last if name.startswith("next_") else first)[name])
        return batch

    def _follow(
        self, slots: np.ndarray, reward: np.ndarray, link: np.ndarray, gamma: float, n_step: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The last slot of each return, its discounted sum, and the discount of what follows."""
        rewards, links = self.rows["reward"], self.rows["link"]
        total, discount = reward.astype(np.float64), np.full(slots.shape, gamma)
        for _ in range(n_step - 1):
            goes_on = link > 0
            if not goes_on.any():
                break
            slots = (slots + link * goes_on) % self.capacity
            total += discount * goes_on * rewards[slots]
            discount[goes_on] *= gamma
            link = links[slots]
        discount[link == TERMINATED] = 0
        return slots, total.astype(reward.dtype), discount.astype(reward.dtype)

    def _next(self, slots: np.ndarray, link: np.ndarray) -> np.ndarray:
        obs = self.rows.take(slots + link, mode="wrap")["obs"]
        for place, slot in enumerate(slots.ravel().tolist()):
            if slot in self.finals:
                obs.flat[place] = np.frombuffer(self.finals[slot], self._obs_type)[0]
        return obs

    def _leaves(self, obs: np.ndarray) -> list[np.ndarray]:
        return [obs[name] for name in self._leaf_names]

    def _nest(self, obs: np.ndarray) -> Observation:
        if self.layout.template is None and not self.frames:
            return _aligned(obs["0"])
        leaves = [
            self.frames[place].unpack(leaf) if place in self.frames else _aligned(leaf)
            for place, leaf in enumerate(self._leaves(obs))
        ]
        return nests.rebuild(self.layout.template, leaves)


def check_capacity(capacity: int, row_bytes: int) -> None:
    """Refuses a ring that could never be filled."""
    what = f"A replay with capacity {capacity:,} and at least {row_bytes:,} bytes a step"
    checks.fits_in_memory(what, float(capacity) * row_bytes, "Choose a smaller capacity.")
    if max(capacity, row_bytes) >= 2**31:
        raise InvalidInputError(f"{what} is too large: each must be below {2**31:,}.")


def row_bytes(leaves: Stored, row: int) -> bytes:
    """One observation of a batch, as stored."""
    return b"".join(leaf[row].tobytes() for leaf in leaves)


def _aligned(view: np.ndarray) -> np.ndarray:
    # Rows have no padding, and other libraries refuse arrays with odd strides.
    return view if view.flags.aligned else view.copy()
