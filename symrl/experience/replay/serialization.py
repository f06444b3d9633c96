"""The stored form of replays: dicts, lists, JSON scalars and numeric arrays."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from symrl.errors import CheckpointError
from symrl.experience.replay.layout import Layout
from symrl.experience.replay.storage import TERMINATED, Ring
from symrl.experience.step_checks import length, series
from symrl.utils import checks, nests
from symrl.utils.fields import Column
from symrl.utils.types import State


@contextlib.contextmanager
def reading(owner: object) -> Iterator[None]:
    """Reports any fault in a state as a `CheckpointError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}." if isinstance(error, KeyError) else error
        raise CheckpointError(f"The state does not fit {type(owner).__name__}: {cause}") from error


def save_ring(ring: Ring) -> State:
    """The filled rows as views, one array for each column, in the order of their slots."""
    size = len(ring)
    state: State = {key: getattr(ring, key).array[:size] for key in ("action", "reward", "link")}
    state["obs"] = [leaf.array[:size] for leaf in ring.obs]
    state["extras"] = {name: column.array[:size] for name, column in ring.extras.items()}
    state |= {"count": ring.count, "structure": save_values([ring.layout.template])}
    if ring.shares:
        state["final_slots"] = np.array(list(ring.finals), np.int64)
        state["final_obs"] = [
            np.frombuffer(b"".join(x[i] for x in ring.finals.values()), leaf.dtype).reshape(
                -1, *leaf.shape
            )
            for i, leaf in enumerate(ring.stored)
        ]
    else:
        state["next_obs"] = [leaf.array[:size] for leaf in ring.next_obs]
    state["frames"] = [[place, x.get_state(ring.count)] for place, x in ring.frames.items()]
    return state


def load_ring(state: State, capacity: int, expected: Layout | None) -> Ring:
    """The inverse of `save_ring`. Steps keep their numbers unless `renumbering` says otherwise."""
    layout = _load_layout(state)
    if expected is not None and expected.summary() != layout.summary():
        raise ValueError(f"it holds {layout.summary()}, but the replay {expected.summary()}.")
    size = length("link", state["link"])
    count = checks.integer("count", state["count"], at_least=size, at_most=2**62 if size else 0)
    link = _whole("link", state["link"], size)
    steps_after = (count - 1 - np.arange(size)) % max(size, 1)
    if ((link < TERMINATED) | (link > steps_after)).any():
        raise ValueError("a step links to one that is not stored.")
    pools = dict(state["frames"])
    ring = Ring(layout, capacity, pools)
    columns = dict(zip(ring.obs, _leaves(ring, state["obs"], size), strict=True))
    columns[ring.action] = layout.action.batch(state["action"], size)
    columns[ring.reward], columns[ring.link] = layout.reward.batch(state["reward"], size), link
    columns |= {ring.extras[x.name]: x.batch(state["extras"][x.name], size) for x in layout.extras}
    finals = _load_finals(state, ring, link) if ring.shares else {}
    if not ring.shares:
        columns |= zip(ring.next_obs, _leaves(ring, state["next_obs"], size), strict=True)

    ring.count = count - renumbering(count, size, capacity)
    for place, frames in ring.frames.items():
        used = [state[key][place] for key in ("obs", "next_obs", "final_obs") if key in state]
        frames.set_state(pools[place], ring.count, used)
    slots = moved_slots(count, size, capacity)
    # The kept rows lie in at most two runs. Slices of those need no copy of a memory map.
    edges = np.flatnonzero(np.diff(slots >= 0, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2):
        for column, values in columns.items():
            column.put(slots[start:stop], values[start:stop])
    ring.finals = {int(slots[slot]): obs for slot, obs in finals.items() if slots[slot] >= 0}
    return ring


def renumbering(count: int, size: int, capacity: int) -> int:
    """By how much step numbers fall on loading, since a ring with room starts at step 0."""
    return count - size if size < capacity else 0


def moved_slots(count: int, size: int, capacity: int) -> np.ndarray:
    """The new slot of each of `size` saved rows, or -1 for one too old to be kept."""
    steps_after = (count - 1 - np.arange(size)) % max(size, 1)
    newest = count - 1 - renumbering(count, size, capacity)
    return np.where(steps_after < capacity, (newest - steps_after) % capacity, -1)


def _load_layout(state: State) -> Layout:
    def column(name: str, value: object) -> Column:
        array = checks.array(name, value)
        return Column(name, array.shape[1:], array.dtype)

    [template] = load_values(state["structure"], 1)
    names = [nests.label(("obs", *path)) for path, _ in nests.leaves(template)]
    obs = [column(name, leaf) for name, leaf in zip(names, state["obs"], strict=True)]
    for place, pool in state["frames"]:
        frame = column(names[place], pool["frames"])
        obs[place] = Column(frame.name, obs[place].shape + frame.shape, frame.dtype)
    extras = [column(name, value) for name, value in state["extras"].items()]
    template = nests.apply(lambda _: None, template)
    return Layout(template, obs, column("action", state["action"]), extras)


def _load_finals(state: State, ring: Ring, link: np.ndarray) -> dict[int, list[bytes]]:
    count = length("final_slots", state["final_slots"])
    slots = _whole("final_slots", state["final_slots"], count)
    leaves = _leaves(ring, state["final_obs"], count)
    stray = (slots < 0) | (slots >= len(link))
    if stray.any() or not np.isin(np.flatnonzero(link <= 0), slots).all():
        raise ValueError("its final observations do not match its episodes.")
    return {slot: ring.as_final(leaves, row) for row, slot in enumerate(slots.tolist())}


def _leaves(ring: Ring, leaves: Sequence[object], count: int) -> list[np.ndarray]:
    return [column.batch(leaf, count) for column, leaf in zip(ring.stored, leaves, strict=True)]


def _whole(name: str, value: object, count: int) -> np.ndarray:
    return series(name, value, count).astype(np.int64, casting="safe")


def save_values(values: list[Any]) -> State:
    """Any nests, such as held steps. Like ones are stacked, so that they make few arrays."""
    first = values[0]
    groups: dict[object, list[int]] = {}
    for place, value in enumerate(values):
        groups.setdefault(_form(value), []).append(place)
    if len(groups) > 1:
        return {
            "groups": [[np.array(x), save_values([values[i] for i in x])] for x in groups.values()]
        }
    if isinstance(first, Mapping) and all(isinstance(key, str | int) for key in first):
        return {"dict": [[key, save_values([value[key] for value in values])] for key in first]}
    if isinstance(first, tuple | list):
        parts = [save_values(list(part)) for part in zip(*values, strict=True)]
        return {"tuple" if isinstance(first, tuple) else "list": parts}
    if first is None or isinstance(first, str | int):
        return {"plain": values}
    array = np.array(values) if isinstance(first, float) or hasattr(first, "__array__") else None
    if array is None or array.dtype.kind not in "biuf":
        raise CheckpointError(
            f"A checkpoint cannot hold {first!r:.80}. Keep only numbers, arrays and text in steps."
        )
    if type(first) is float:
        return {"floats": array}
    return {"scalars" if isinstance(first, np.generic) else "arrays": array}


def _form(value: object) -> object:
    if isinstance(value, Mapping):
        return frozenset(value)
    if isinstance(value, tuple | list):
        return type(value), len(value)
    return type(value), getattr(value, "shape", None), getattr(value, "dtype", None)


def load_values(state: State, count: int) -> list[Any]:
    """The `count` values that `save_values` was given, as copies."""
    [(kind, content)] = state.items()
    if kind == "dict":
        named = {key: load_values(part, count) for key, part in content}
        return [{key: part[i] for key, part in named.items()} for i in range(count)]
    if kind in ("tuple", "list"):
        parts = [load_values(part, count) for part in content]
        return [(tuple if kind == "tuple" else list)(p[i] for p in parts) for i in range(count)]
    if kind == "groups":
        placed: dict[int, object] = {}
        for places, part in content:
            placed |= dict(zip(places.tolist(), load_values(part, len(places)), strict=True))
        return [placed[place] for place in range(count)]
    if len(content) != count:
        raise ValueError(f"it has {len(content)} values in the place of {count}.")
    if kind == "mixed":
        return [load_values(part, 1)[0] for part in content]
    if kind == "plain":
        return list(content)
    array = checks.array(kind, content)
    if kind == "arrays":
        return [np.array(row) for row in array]
    if kind not in ("floats", "scalars"):
        raise ValueError(f"it holds values of the unknown kind {kind!r}.")
    return array.reshape(count).tolist() if kind == "floats" else list(array.reshape(count))
