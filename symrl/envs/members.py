"""The attributes and the own state of the environments that train."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from gymnasium.vector import AsyncVectorEnv

from symrl.checkpoint import codec
from symrl.envs.simulated import graph_within
from symrl.envs.snapshots import Snapshots
from symrl.envs.wrapper_stack import Env, layers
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
    """`count` environments in this process. With `is_shared`, `envs` has one object for all."""

    def __init__(self, envs: Sequence[Env], count: int, *, is_shared: bool = False) -> None:
        self._envs, self._repeats, self.is_shared = envs, count // max(len(envs), 1), is_shared
        self._assigned: list[State] = [{} for _ in envs]
        self.snapshots = [*map(Snapshots, envs)]
        self.restored: dict[int, State] = {}
        """The snapshots that `set_state` has applied."""
        self.have_begun = False
        """Whether they have been reset, before which they may have no state to give."""

    def get_attr(self, name: str) -> list[object]:
        return [getattr(holder(env, name), name) for env in self._envs] * self._repeats

    def call(self, name: str, args: Sequence[object], kwargs: State) -> list[object]:
        found = (getattr(holder(env, name), name) for env in self._envs)
        return [_method(name, x)(*args, **kwargs) for x in found] * self._repeats

    def set_attr(self, name: str, value: object) -> None:
        values = [value] if self.is_shared else one_each(name, value, len(self._envs))
        self._assign(name, values)
        for assigned, own in zip(self._assigned, values, strict=True):
            assigned.pop(name, None)
            assigned |= {name: copy.deepcopy(own)} if codec.is_data(own) else {}

    def get_state(self) -> list[State]:
        self._catch_up()
        pairs = zip(self._assigned, self.snapshots, strict=True)
        return [
            {"assigned": dict(x), "own": y.take() if self.have_begun else None} for x, y in pairs
        ]

    def set_state(self, states: list[State]) -> None:
        """Further environments take the same states again. An attribute they lack is skipped."""
        states = [*itertools.islice(itertools.cycle(states), len(self._envs))]
        for name in states[0]["assigned"] if states else ():
            if self._has(name) and all(name in state["assigned"] for state in states):
                values = copy.deepcopy([state["assigned"][name] for state in states])
                self.set_attr(name, values[0] if self.is_shared else values)
        for index, state in enumerate(states):
            if self.snapshots[index].fits(state["own"]):
                self._envs[index].reset(seed=0)
                self.snapshots[index].restore(state["own"])
                self.have_begun = True
                self.restored |= {} if state["own"]["is_stale"] else {index: state["own"]}

    def _has(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in _stack(self._example()))

    def _example(self) -> object:
        return self._envs[0]

    def _catch_up(self) -> None:
        """The environments may have changed what was assigned."""
        for env, assigned in zip(self._envs, self._assigned, strict=True):
            now = {name: getattr(holder(env, name), name) for name in assigned}
            assigned |= {name: copy.deepcopy(x) for name, x in now.items() if codec.is_data(x)}

    def _assign(self, name: str, values: Sequence[object]) -> None:
        for env, value in zip(self._envs, values, strict=True):
            setattr(holder(env, name), name, value)


class AsyncMembers(LocalMembers):
    """Those of an `AsyncVectorEnv`. An `example` is asked first, as an error would end them."""

    def __init__(self, vector: AsyncVectorEnv, example: Callable[[], object]) -> None:
        super().__init__([vector] * vector.num_envs, vector.num_envs)
        self._vector, self._make_example = vector, example

    def _example(self) -> object:
        return self._make_example()

    def _catch_up(self) -> None:
        """A save must not wait for processes that may have died."""

    def get_attr(self, name: str) -> list[object]:
        holder(self._example(), name)
        return [*self._vector.get_attr(name)]

    def call(self, name: str, args: Sequence[object], kwargs: State) -> list[object]:
        _method(name, getattr(holder(self._example(), name), name))
        return [*self._vector.call(name, *args, **kwargs)]

    def _assign(self, name: str, values: Sequence[object]) -> None:
        holder(self._example(), name)
        self._vector.set_attr(name, [*values])


def holder(env: object, name: str) -> object:
    """The outermost wrapper that has the attribute, or else the environment."""
    for layer in (stack := _stack(env)):
        if hasattr(layer, name):
            return layer
    known = (x for x in dir(stack[-1]) if x[0] != "_")
    raise checks.unknown("attribute of the environment", name, known)


def _stack(env: object) -> list[object]:
    return [*layers(env), *filter(None, [graph_within(env)])]  # type: ignore[arg-type]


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
