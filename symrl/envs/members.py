"""The attributes and the own state of the environments that train."""

import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Protocol, cast

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from symrl.checkpoint import codec
from symrl.envs.attributes import attributes, is_lost, is_open, read, revived, summary
from symrl.envs.levels import Level, SharedSettings
from symrl.envs.simulated import graph_within
from symrl.envs.snapshots import Snapshots
from symrl.envs.wrapper_stack import Env, is_users, layers
from symrl.errors import InvalidInputError
from symrl.utils import checks
from symrl.utils.types import State


class Members(Protocol):
    """Each result has an entry for each environment."""

    def get_attr(self, name: str) -> list[object]: ...

    def call(self, name: str, args: Sequence[object], kwargs: State) -> list[object]: ...

    def set_attr(self, name: str, value: object) -> None: ...

    def get_state(self) -> list[State]: ...

    def set_state(self, states: list[State]) -> None: ...


class LocalMembers:
    """`count` environments in this process. With `is_shared`, `envs` has one object for all.

    `graph` is that of a graph environment beneath them all, which keeps its own changes.
    """

    def __init__(
        self,
        envs: Sequence[Env],
        count: int,
        *,
        is_shared: bool = False,
        graph: SharedSettings | None = None,
    ) -> None:
        self._envs, self._count, self.is_shared = envs, count, is_shared
        self._repeats, self._graph = count // max(len(envs), 1), graph and graph.env
        self._levels = [Level(functools.partial(_stack, env), self._graph) for env in envs]
        self.snapshots = [*map(Snapshots, envs)]
        self.restored: dict[int, State] = {}
        """The snapshots that `set_state` has applied."""
        self.have_begun = False
        """Whether they have been reset, before which they may have no state to give."""

    def get_attr(self, name: str) -> list[object]:
        return [getattr(holder(env, name), name) for env in self._envs] * self._repeats

    def call(self, name: str, args: Sequence[object], kwargs: State) -> list[object]:
        if holder(self._envs[0], name) is self._graph:
            return [_method(name, getattr(self._graph, name))(*args, **kwargs)] * self._count
        results = []
        for env, level in zip(self._envs, self._levels, strict=True):
            method, arguments = getattr(holder(env, name), name), [*args, *kwargs.values()]
            with contextlib.nullcontext() if name == "render" else level.watching(arguments):
                results.append(_method(name, method)(*args, **kwargs))
        return results * self._repeats

    def set_attr(self, name: str, value: object) -> None:
        if holder(self._example(), name) is self._graph:
            setattr(self._graph, name, value)
        else:
            self._assign(name, [value] if self.is_shared else one_each(name, value, self._count))

    def get_state(self) -> list[State]:
        for level in self._levels:
            level.catch_up()
        owns = (x.take() if self.have_begun else None for x in self.snapshots)
        return [x.get_state() | {"own": own} for x, own in zip(self._levels, owns, strict=True)]

    def set_state(self, states: list[State]) -> None:
        """Further environments take the same states again. An attribute they lack is skipped."""
        states = [*itertools.islice(itertools.cycle(states), len(self._envs))]
        for path in dict.fromkeys(path for state in states for path in state["assigned"]):
            if self._levels[0].has(path):
                self._restore(path, states)
        for index, state in enumerate(states):
            if self.snapshots[index].fits(state["own"]):
                self._envs[index].reset(seed=0)
                self.snapshots[index].restore(state["own"])
                self.have_begun = True
                self.restored |= {} if state["own"]["is_stale"] else {index: state["own"]}
            for path in state.get("by_calls", ()):
                self._levels[index].note_by_call(path)

    def _restore(self, path: str, states: list[State]) -> None:
        values, lost = [], []
        for level, state in zip(self._levels, states, strict=True):
            own = level.read(path)
            if path not in state["assigned"]:
                values.append(own)
            elif not is_lost(saved := state["assigned"][path]):
                values.append(self._resized(revived(saved, own), own))
            else:
                values.append((objects := state.get("objects", {})).get(path, own))
                lost.append((level, saved, path in objects))
        self._assign(path, values)
        for level, saved, is_at_hand in lost:
            level.note_object(path, saved, is_at_hand)

    def _example(self) -> object:
        return self._envs[0]

    def _resized(self, value: object, own: object) -> object:
        """An array with a row for each copy of a batched simulator, whose number may differ."""
        is_batch = (
            self.is_shared and isinstance(own, np.ndarray) and own.shape[:1] == (self._count,)
        )
        if is_batch and isinstance(value, np.ndarray) and value.ndim == read(own, "ndim"):
            return np.resize(value, (self._count, *value.shape[1:]))
        return value

    def _assign(self, path: str, values: Sequence[object]) -> None:
        befores = [level.read(path) for level in self._levels]
        self._write(path, values)
        for level, before, value in zip(self._levels, befores, values, strict=True):
            level.note(path, before, value)

    def _write(self, path: str, values: Sequence[object]) -> None:
        for level, value in zip(self._levels, values, strict=True):
            level.write(path, value)


class AsyncMembers(LocalMembers):
    """Those of an `AsyncVectorEnv`. An `example` is asked first, as an error would end them.

    Their levels follow local mirrors, as a save must not wait for processes that may have died.
    """

    def __init__(self, vector: AsyncVectorEnv, example: Callable[[], object]) -> None:
        super().__init__([vector] * vector.num_envs, vector.num_envs)
        self._vector, self._make_example = vector, example
        self._mirrors = [SimpleNamespace() for _ in self._envs]
        self._levels = [Level(functools.partial(self._behind, x)) for x in self._mirrors]

    def get_attr(self, name: str) -> list[object]:
        holder(self._example(), name)
        return [*self._vector.get_attr(name)]

    def call(self, name: str, args: Sequence[object], kwargs: State) -> list[object]:
        _method(name, getattr(holder(self._example(), name), name))
        self._refresh_mirrors()
        with contextlib.ExitStack() as stack:
            for level in self._levels:
                stack.enter_context(level.watching(()))
            results = [*self._vector.call(name, *args, **kwargs)]
            self._refresh_mirrors()
        return results

    def _example(self) -> object:
        return self._make_example()

    def _behind(self, mirror: SimpleNamespace) -> list[object]:
        return [mirror, *_stack(self._example())]

    def _refresh_mirrors(self) -> None:
        for name in self._sendable:
            for mirror, value in zip(self._mirrors, self._vector.get_attr(name), strict=True):
                if summary(read(mirror, name)) != summary(value):  # objects are known by identity
                    setattr(mirror, name, value)

    @functools.cached_property
    def _sendable(self) -> list[str]:
        """The attributes that can be asked for. One that pickle refuses would end its process."""
        own = filter(is_users, layers(example := cast(Env, self._example())))
        names = dict.fromkeys(name for layer in own for name in attributes(layer, 0))
        plain = (name for name in names if _is_plain(getattr(holder(example, name), name)))
        return [name for name in plain if all(self._vector.call("has_wrapper_attr", name))]

    def _write(self, path: str, values: Sequence[object]) -> None:
        if not path.isidentifier():
            raise InvalidInputError(f"The level's {path} cannot be set in an AsyncVectorEnv.")
        self._vector.set_attr(path, [*values])
        for mirror, value in zip(self._mirrors, values, strict=True):
            setattr(mirror, path, value)


def holder(env: object, name: str) -> object:
    """The outermost wrapper that has the attribute, or else the environment."""
    for layer in (stack := _stack(env)):
        if hasattr(layer, name):
            return layer
    known = (x for x in dir(stack[-1]) if x[0] != "_")
    raise checks.unknown("attribute of the environment", name, known)


def _stack(env: object) -> list[object]:
    return [*layers(env), *filter(None, [graph_within(env)])]  # type: ignore[arg-type]


def _is_plain(value: object) -> bool:
    """What begins as None or empty may come to hold a simulator's objects."""
    if value is None or callable(value) or (isinstance(value, list | tuple | dict) and not value):
        return False
    if is_open(value):
        return dataclasses.is_dataclass(value) and all(
            map(_is_plain, attributes(value, 0).values())
        )
    return isinstance(value, enum.Enum) or codec.is_data(value)


def one_each(name: str, value: object, count: int) -> list[object]:
    """As in Gymnasium, a list or a tuple has a value for each environment."""
    if not isinstance(value, list | tuple):
        return [copy.deepcopy(value) if codec.is_data(value) else value for _ in range(count)]
    if len(value) != count:
        raise InvalidInputError(
            f"A list or tuple for {name} needs a value for each of {count} environments, but has "
            f"{len(value)}. To give all the same one, pass [value] * {count}."
        )
    return [*value]


def _method(name: str, found: object) -> Callable[..., object]:
    if not callable(found):
        raise InvalidInputError(f"The environment's {name} is no method. Read it with get_attr.")
    return found
