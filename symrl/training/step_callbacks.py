"""The user's functions for each step and each episode."""

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from symrl.envs import infos
from symrl.errors import InvalidInputError
from symrl.experience.collectors.base import Episode
from symrl.experience.transitions import Transitions
from symrl.utils.spaces import ObservationFormat
from symrl.utils.types import State

StepCallback = Callable[[Any, State], object]
"""Called with the agent and a step or an episode. True stops the training; a dict adds metrics."""


class StepCallbacks:
    """Holds events back until the agent has learned from them, when a function may save it."""

    def __init__(self, on_step: StepCallback | None, on_episode: StepCallback | None) -> None:
        if not all(x is None or callable(x) for x in (on_step, on_episode)):
            raise InvalidInputError("on_step and on_episode must be functions of two arguments.")
        self._on_step, self._on_episode = on_step, on_episode
        self._waiting: collections.deque[tuple[StepCallback, State]] = collections.deque()
        self._metrics: dict[str, list[float]] = collections.defaultdict(list)

    def note(
        self,
        steps: Transitions,
        episodes: Mapping[int, Episode],
        taken: Callable[[ArrayLike], ArrayLike | None],
        format: ObservationFormat,
    ) -> None:
        for env, step in steps.each(format) if self._on_step else ():
            told = {key: step[key] for key in ("obs", "reward", "next_obs", "terminated")}
            told |= {"truncated": step["is_last"] and not step["terminated"], "env": env}
            told["action"] = taken(step["action"])
            assert self._on_step is not None
            self._waiting.append((self._on_step, copy.deepcopy(told)))
        for env, one in episodes.items():
            if self._on_episode is not None:
                told = {"return": one.total_reward, "length": one.length, "info": dict(one.info)}
                self._waiting.append((self._on_episode, told | {"env": env}))

    def tell(self, agent: object) -> bool:
        """Whether any of them asks to stop."""
        stops = False
        while self._waiting:
            callback, event = self._waiting.popleft()
            stops |= says_stop(answer := callback(agent, event))
            for name, value in metrics_in(answer).items():
                self._metrics[name].append(value)
        return stops

    def take_metrics(self) -> dict[str, float]:
        """The means of what they have returned since the last call."""
        means = {name: float(np.mean(values)) for name, values in self._metrics.items()}
        self._metrics.clear()
        return means


def says_stop(answer: object) -> bool:
    return isinstance(answer := _untensored(answer), bool | np.bool_) and bool(answer)


def metrics_in(answer: object) -> dict[str, float]:
    return infos.numbers(_untensored(answer))


def _untensored(value: object, depth: int = 5) -> object:
    """With NumPy's scalars for any library's. The depth ends a dict that holds itself."""
    if isinstance(value, Mapping) and depth:
        return {key: _untensored(x, depth - 1) for key, x in value.items()}
    return np.asarray(value)[()] if hasattr(value, "__array__") else value
