"""The environments on workers, as one set of `Members`."""

import itertools
from collections.abc import Callable, Sequence

from symrl.envs.members import one_each
from symrl.utils.types import State

Ask = Callable[[int, str, Sequence[object]], tuple[list[object], list[State]]]
"""Has a worker call a method of its own members. Gives the result, and their state after it."""


class RemoteMembers:
    """`spans` has each worker's environments, and `states` what it last said of them."""

    def __init__(self, spans: Sequence[range], ask: Ask, is_shared: bool) -> None:
        self._spans, self._ask, self._is_shared = spans, ask, is_shared
        self.states: list[list[State]] = [[] for _ in spans]

    def get_attr(self, name: str) -> list[object]:
        return self._of_all("get_attr", lambda span: [name])

    def call(self, name: str, args: Sequence[object], kwargs: State) -> list[object]:
        return self._of_all("call", lambda span: [name, args, kwargs])

    def set_attr(self, name: str, value: object) -> None:
        if self._is_shared:
            self._of_all("set_attr", lambda span: [name, value])
        else:
            values = one_each(name, value, self._spans[-1].stop)
            self._of_all("set_attr", lambda span: [name, values[span.start : span.stop]])

    def get_state(self) -> list[State]:
        return [*itertools.chain.from_iterable(self.states)]

    def set_state(self, states: list[State]) -> None:
        """They reach the workers when those start."""
        places = [[i] for i in range(len(self._spans))] if self._is_shared else self._spans
        self.states = [[states[i % len(states)] for i in own if states] for own in places]

    def note(self, worker: int, states: list[State]) -> None:
        """They come without objects, which could be large and which the learner has sent."""
        earlier = itertools.chain(self.states[worker], itertools.repeat({}))
        self.states[worker] = [old | new for new, old in zip(states, earlier, strict=False)]

    def _of_all(self, method: str, arguments: Callable[[range], Sequence[object]]) -> list[object]:
        results: list[object] = []
        for worker, span in enumerate(self._spans):
            own, self.states[worker] = self._ask(worker, method, arguments(span))
            results += own or []
        return results
