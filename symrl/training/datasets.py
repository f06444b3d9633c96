"""Recorded data in any of its forms, as checked columns."""

import functools
import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable
from urllib.parse import unquote

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from symrl.checkpoint import files
from symrl.envs import infos
from symrl.errors import InvalidInputError, StorageError
from symrl.experience.masks import MASK, NEXT_MASK, Mask, mask_within
from symrl.utils import checks, nests
from symrl.utils.actions import action_field
from symrl.utils.fields import Column, Field
from symrl.utils.spaces import ActionBounds, EnvSpec, ObservationFormat, is_continuous
from symrl.utils.types import State

# What D4RL and Minari call them.
_ELSEWHERE = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_obs",
    "terminals": "terminated",
    "terminations": "terminated",
    "timeouts": "truncated",
    "truncations": "truncated",
    "infos": "info",
}


@runtime_checkable
class MinariDataset(Protocol):
    def iterate_episodes(self) -> Iterable[Any]: ...


Data = Mapping[str, object] | Iterable[Mapping[str, object]] | MinariDataset | files.PathLike
"""A dict of arrays, one for each episode, a Minari dataset or its id, or an .npz file."""


def name_of(data: object) -> str | None:
    """What finds the same data again from any directory, if it was given by name."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = files.as_path(data)
    is_file = path.is_file() or path.suffix.lower() == ".npz" or not isinstance(data, str)
    return str(path.absolute()) if is_file else str(data).strip()


def read(
    data: Data,
    spec: EnvSpec,
    dtype: DTypeLike,
    extras: Sequence[Column],
    *,
    outcomes: bool,
    with_infos: bool = False,
) -> State:
    """`obs`, `action` and the extras; with `outcomes`, all else that a replay's steps have.

    `with_infos` adds `info`, which holds a dict for each step.
    """
    format = ObservationFormat(spec.observation_space, dtype)
    columns: list[Column] = [action_field(spec.action_space, dtype), *extras]
    nested = ["obs", "next_obs"] if outcomes else ["obs"]
    if outcomes:
        columns += [Column("reward", (), dtype), *map(_flag, ("terminated", "truncated"))]
    parts = [*map(_renamed, _parts(data, spec))]
    if not parts:
        raise InvalidInputError("The data has no steps.")
    checked = []
    for number, part in enumerate(parts):
        try:
            checked.append(_checked(part, format, nested, columns))
            if with_infos:
                checked[-1]["info"] = _infos(part, len(checked[-1]["action"]))
        except InvalidInputError as error:
            where = f"Episode {number:,} of the data" if len(parts) > 1 else "The data"
            raise InvalidInputError(f"{where} does not fit the agent: {error}") from None
    return nests.concatenate(checked)


def digest(steps: State) -> str:
    found = hashlib.sha256()
    for _, leaf in nests.leaves({**steps, "info": {}}):
        found.update(np.ascontiguousarray(leaf).data)
    return found.hexdigest()


def label(path: nests.Path) -> str:
    """A column's name in a file. No space says how infos nest, so a key's own slash is escaped."""
    if path[0] == "info":
        path = tuple(str(key).replace("%", "%25").replace("/", "%2F") for key in path)
    return nests.label(path)


def _parts(data: object, spec: EnvSpec) -> Iterable[object]:
    if name := name_of(data):
        data = _from_file(name) if os.path.isabs(name) else _from_minari(name)
    if isinstance(data, MinariDataset):
        data = _minari_episodes(data, spec)
    parts = data if isinstance(data, Iterable) and not isinstance(data, Mapping) else [data]
    return (_minari_steps(part) if hasattr(part, "terminations") else part for part in parts)


def _from_file(path: str) -> State:
    try:
        with open(path, "rb") as file:
            return dict(np.lib.npyio.NpzFile(file))
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise StorageError(f"Cannot read {path} as an .npz file of arrays: {error}.") from None


def _from_minari(name: str) -> object:
    minari = checks.optional_module("minari", extra="minari")
    try:
        return minari.load_dataset(name)
    except FileNotFoundError:
        raise StorageError(
            f"{name!r} is neither a file nor a Minari dataset on this machine. To fetch one: "
            f"minari download {name}"
        ) from None
    except Exception as error:
        raise _unreadable(name, error) from error


def _minari_episodes(dataset: MinariDataset, spec: EnvSpec) -> list[object]:
    name = getattr(dataset, "id", type(dataset).__name__)
    for kind in ("observation_space", "action_space"):
        own = getattr(spec, kind)
        if not _is_same_space(recorded := getattr(dataset, kind, own), own):
            raise InvalidInputError(
                f"The Minari dataset {name} has the {kind} {recorded!s:.300}, but the agent "
                f"{own!s:.300}. Make the agent for dataset.recover_environment(); or, if the "
                "numbers do mean the same in both, pass list(dataset.iterate_episodes())."
            )
    try:
        return [*dataset.iterate_episodes()]
    except Exception as error:
        raise _unreadable(name, error) from error


def _unreadable(name: str, error: Exception) -> StorageError:
    """Minari passes on whatever JSON, HDF5 or Arrow raise."""
    return StorageError(
        f"Cannot read the Minari dataset {name}: {error!r:.300}. If it is damaged, record it "
        f"again, or fetch it with: minari download --force {name}"
    )


def _is_same_space(one: spaces.Space, other: spaces.Space) -> bool:
    """But for the dtypes, and for how each spells that it has no bound."""
    if isinstance(one, spaces.Dict) and isinstance(other, spaces.Dict):
        return {*one} == {*other} and all(_is_same_space(one[key], other[key]) for key in one)
    if isinstance(one, spaces.Tuple) and isinstance(other, spaces.Tuple):
        return len(one) == len(other) and all(map(_is_same_space, one, other))
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        first, second = (np.array([x.low, x.high], float).clip(-1e30, 1e30) for x in (one, other))
        return first.shape == second.shape and np.allclose(first, second)
    if isinstance(one, spaces.Discrete) and isinstance(other, spaces.Discrete):
        return (one.n, one.start) == (other.n, other.start)
    return one == other


def _minari_steps(episode: Any) -> State:
    """It has one observation, and perhaps one info, more than it has steps."""
    steps = {name: getattr(episode, name, None) for name in _ELSEWHERE}
    told, count = steps.pop("infos") or {}, len(episode.rewards)
    steps["info"] = nests.apply(lambda x: x[1:] if infos.rows_in(x) == count + 1 else x, told)
    timelines = {"obs": steps.pop("observations"), MASK: told.get(MASK)}
    for name, values in timelines.items():
        if values is not None:
            steps[name] = nests.apply(lambda leaf: leaf[:-1], values)
            steps[f"next_{name}"] = nests.apply(lambda leaf: leaf[1:], values)
    return {name: values for name, values in steps.items() if values is not None}


def _infos(part: State, count: int) -> np.ndarray:
    """A file has them in columns such as `info/cost`."""
    columns: State = {}
    for name in (name for name in part if name.startswith("info/")):
        *outer, key = map(unquote, name.split("/")[1:])
        functools.reduce(lambda x, key: x.setdefault(key, {}), outer, columns)[key] = part[name]
    return np.fromiter(infos.of_steps(part.get("info", columns), count), object, count)


def _renamed(part: object) -> State:
    if not isinstance(part, Mapping):
        raise InvalidInputError(
            "data must be a recording, a dict of arrays or a list of those, an .npz file, or a "
            f"Minari dataset or its id; got {part!r:.80}."
        )
    named: State = {}
    for key, values in part.items():
        first, slash, rest = str(key).partition("/")
        if (name := _ELSEWHERE.get(first, first) + slash + rest) in named:
            raise InvalidInputError(f"The data has {name} twice, once as {key}.")
        named[name] = values
    return named


def _checked(
    part: State, format: ObservationFormat, nested: list[str], columns: list[Column]
) -> State:
    steps: State = {}
    for name in nested:
        labels = [nests.label((name, *path)) for path in format.paths]
        if all(label in part for label in labels):  # as a file has them
            part[name] = format.join([part[label] for label in labels])
        leaves = zip(format.fields, format.split(_required(part, name)), labels, strict=True)
        steps[name] = format.join([_rows(*each) for each in leaves])
        if (mask := mask_within(steps[name])) is not None:
            part.setdefault(MASK if name == "obs" else NEXT_MASK, mask)
    for column in columns:
        if column.name in part or column.name != "truncated":
            steps[column.name] = _rows(column, _required(part, column.name), column.name)
    lengths = {nests.label(path): len(leaf) for path, leaf in nests.leaves(steps)}
    if len({*lengths.values()}) > 1 or 0 in lengths.values():
        raise InvalidInputError(f"each array needs a row for each step, but they have {lengths}.")
    _check_actions(steps, columns)
    if "next_obs" in steps:
        # Rows that do not follow each other, as in shuffled data, must not share a return.
        is_last = (steps["terminated"] | steps.pop("truncated", 0)) != 0
        for obs, next_obs in zip(*(format.split(steps[name]) for name in nested), strict=True):
            is_last[:-1] |= (obs[1:] != next_obs[:-1]).any(axis=tuple(range(1, obs.ndim)))
        is_last[-1] = True
        steps |= {"terminated": steps["terminated"] != 0, "is_last": is_last}
    return steps


def _check_actions(steps: State, columns: list[Column]) -> None:
    actions, space = steps["action"], getattr(columns[0], "space", None)
    wrong, complaint = np.zeros(len(actions), bool), ""
    if is_continuous(space):
        bounds, complaint = ActionBounds(space, actions.dtype), f"lies outside {space}"
        steps["action"] = bounds.clip(actions)
        beyond = abs(actions - steps["action"]) > 1e-3 * bounds.radius + 1e-6
        wrong = beyond.reshape(len(actions), -1).any(axis=1)
    for mask in (x for x in columns if isinstance(x, Mask) and x.name == MASK):
        wrong, complaint = ~mask.allows(steps[MASK], actions), f"is forbidden by its {MASK}"
    if wrong.any():
        row = wrong.argmax()
        raise InvalidInputError(f"action {complaint} in row {row:,}: {actions[row]!s:.80}.")


def _required(part: State, name: str) -> object:
    if name not in part:
        hint = " A done flag does not tell it from a time limit." * (name == "terminated")
        raise InvalidInputError(f"it has no {name}, only {', '.join(part)}.{hint}")
    return part[name]


def _rows(column: Column, values: Any, name: str) -> np.ndarray:
    """A checked batch. Of a bad one, halving finds the first bad row."""
    try:
        return column.batch(values)
    except InvalidInputError as error:
        problem = error
    good, bad = 0, len(values) if isinstance(values, list | tuple) or np.ndim(values) else 0
    while bad - good > 1:
        try:
            column.batch(values[good : (middle := (good + bad) // 2)])
            good = middle
        except InvalidInputError:
            bad = middle
    try:
        column.one(values[good] if bad else values)
    except InvalidInputError as error:
        problem = error
    raise InvalidInputError(f"{name}, row {good:,}: {problem}")


def _flag(name: str) -> Field:
    return Field(name, spaces.Discrete(2))
