"""What a curriculum has changed in an environment, so that copies and checkpoints have it too."""

import contextlib
import copy
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from symrl.checkpoint import codec
from symrl.envs import attributes
from symrl.envs.attributes import is_lost, mark, read, summary
from symrl.utils.types import State


class Configurable(Protocol):
    def get_settings(self) -> State: ...

    def set_setting(self, name: str, value: object) -> None: ...


class SharedSettings:
    """Those of a graph environment that is one object for all its copies."""

    def __init__(self, env: Configurable) -> None:
        self.env, self._first = env, copy.deepcopy(env.get_settings())

    def present(self) -> State:
        """Without what it has added since it was made, which is its own cache."""
        return {name: x for name, x in self.env.get_settings().items() if name in self._first}

    def changes(self) -> State:
        """Each that has changed since it was made: its first and its present value."""
        pairs = {name: [self._first[name], x] for name, x in self.present().items()}
        pairs = {k: x for k, x in pairs.items() if mark(x[0]) != mark(x[1])}
        return copy.deepcopy({k: x for k, x in pairs.items() if summary(x[0]) != summary(x[1])})

    def repeat(self, changes: State) -> None:
        """A setting that began with another value is one that the user has chosen anew."""
        for name, (first, value) in copy.deepcopy(changes).items():
            if name in self._first and summary(self._first[name]) in map(summary, (first, value)):
                self._first[name] = first
                self.env.set_setting(name, value)


class Level:
    """The changed attributes of one environment, given as its `layers`, the outermost first.

    A path begins in the first layer that has its first name, or as `Class:path` in that layer.
    The layer `shared` keeps its own changes.
    """

    def __init__(self, layers: Callable[[], Sequence[object]], shared: object = None) -> None:
        self._layers, self._shared = layers, shared
        self._first: State = {}
        """The values before any change, whose classes are those of a fresh environment."""
        self._saved: State = {}
        self._objects: State = {}
        """The values whose saved form cannot bring them back, unless a checkpoint has lost them."""
        self._by_calls: State = {}
        """The marks of those that a method has changed, as it left them."""
        self._volatile: set[str] = set()
        """Those that steps have changed afterwards, so that they are no level."""

    def has(self, path: str) -> bool:
        """Only through open objects, so that a checkpoint reaches nothing else."""
        owner, inner = self._place(path)
        parents = itertools.accumulate(inner.split(".")[:-1], "{}.{}".format)
        return owner is not None and all(attributes.is_open(read(owner, x)) for x in parents)

    def read(self, path: str) -> object:
        return read(*self._place(path))

    def write(self, path: str, value: object) -> None:
        attributes.write(*self._place(path), value)

    def note(self, path: str, before: object, value: object) -> None:
        for inner in [x for x in self._saved if x.startswith(f"{path}.")]:
            self._forget(inner)
        self._first.setdefault(path, before)
        self._by_calls.pop(path, None)
        self._keep(path, value)

    def note_object(self, path: str, saved: State, is_at_hand: bool) -> None:
        self._saved[path] = saved
        if not is_at_hand:
            self._objects.pop(path, None)

    def note_by_call(self, path: str) -> None:
        if path in self._saved:
            self._by_calls[path] = mark(self.read(path))

    @contextlib.contextmanager
    def watching(self, arguments: Sequence[object]) -> Iterator[None]:
        """Notes what a method changes. A library's object counts only if it was an argument."""
        self.catch_up()
        before = {path: (x, mark(x)) for path, x in self._all().items()}
        yield
        replaced: tuple[str, ...] = ()
        for path, value in self._all().items():
            old, old_mark = before.get(path, (None, None))
            if mark(value) == old_mark or path.startswith(replaced):
                continue
            replaced += (f"{path}.",)
            if path not in before and path.isidentifier():  # a fresh one would not know where
                path = f"{type(self._place(path)[0]).__name__}:{path}"
            is_set = path in self._saved and path not in self._by_calls and not self._is_owed(path)
            if _can_be_level(value, arguments) and not is_set and path not in self._volatile:
                self.note(path, old, value)
                self.note_by_call(path)

    def catch_up(self) -> None:
        """The environment may have changed what was assigned."""
        for path in [*self._saved]:
            value = self.read(path)
            if path in self._by_calls and mark(value) != self._by_calls[path]:
                self._forget(path)
                self._volatile.add(path)
            elif not (self._is_owed(path) and value is self._first[path]):
                self._keep(path, value)

    def get_state(self) -> State:
        """All but `objects` is plain data."""
        kept = {"assigned": dict(self._saved), "objects": dict(self._objects)}
        return kept | {"by_calls": [*self._by_calls]}

    def _keep(self, path: str, value: object) -> None:
        saved, earlier = attributes.saved_form(value, self._first[path]), self._saved.get(path)
        if is_lost(saved):  # its number tells one level from the next
            number = earlier["number"] if is_lost(earlier) else 0
            saved["number"] = number + (value is not self._objects.get(path))
            self._objects[path] = value
        else:
            self._objects.pop(path, None)
        self._saved[path] = saved

    def _forget(self, path: str) -> None:
        for kept in (self._saved, self._objects, self._by_calls):
            kept.pop(path, None)

    def _is_owed(self, path: str) -> bool:
        return is_lost(self._saved[path]) and path not in self._objects

    def _place(self, path: str) -> tuple[object, str]:
        kind, _, inner = path.rpartition(":")
        name = inner.partition(".")[0]
        fitting = (
            x for x in self._layers() if (type(x).__name__ == kind if kind else hasattr(x, name))
        )
        return next(fitting, None), inner

    def _all(self) -> State:
        found: State = {}
        for layer in (x for x in self._layers() if x is not self._shared):
            outer = {*found}
            for path, value in attributes.attributes(layer).items():
                is_hidden = path.partition(".")[0] in outer
                found[f"{type(layer).__name__}:{path}" if is_hidden else path] = value
        return found


def without_objects(states: list[State]) -> list[State]:
    return [{key: x for key, x in state.items() if key != "objects"} for state in states]


def lost_objects(states: list[State]) -> list[str]:
    """Those that a curriculum had set and a checkpoint could not hold, each with its class."""
    return [
        f"{path.rpartition(':')[2]} (a {saved[attributes.OBJECT]})"
        for state in states
        for path, saved in state["assigned"].items()
        if is_lost(saved) and path not in state.get("objects", ())
    ]


def _can_be_level(value: object, arguments: Sequence[object]) -> bool:
    given = {id(x) for argument in arguments for x in attributes.within(argument)}
    return codec.is_data(value) or any(
        isinstance(x, enum.Enum)
        or callable(x)
        or attributes.is_open(x)
        or (id(x) in given and not codec.is_data(x))
        for x in attributes.within(value)
    )
