"""What a collector needs of a graph environment. Unlike that, it does not import TensorFlow."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from symrl.envs.wrapper_stack import layers
from symrl.utils.types import State, Stateful

Arrays = dict[str, np.ndarray]


class Result(NamedTuple):
    """With a row for each environment."""

    obs: list[np.ndarray]
    mask: np.ndarray | None
    outcome: Arrays
    """`reward` and `terminated`, after a step."""
    infos: Arrays


class Simulated(Stateful, Protocol):
    where: Callable[[int], str]
    has_masks: bool
    infos: dict[str, tuple[int, ...]]

    def reset(self, ended: np.ndarray) -> Result: ...

    def step(self, action: np.ndarray) -> Result: ...

    def arrays(self) -> Arrays: ...

    def reseed(self, seed: int) -> None: ...


class Simulable(Protocol):
    def simulator(self, count: int) -> Simulated: ...

    def get_settings(self) -> State: ...

    def to_gymnasium(self) -> gym.Env: ...


class GraphTask:
    """A graph environment with its time limit."""

    def __init__(self, env: Simulable, limit: int | None) -> None:
        self.env, self.limit = env, limit
        self.idle: dict[int, Simulated] = {}
        """By their number of copies, so that each evaluation need not compile again."""
        self._first = env.get_settings()

    def changes(self) -> State:
        """Each setting that has been assigned since it was made: its first and present value."""
        pairs = {name: [self._first[name], x] for name, x in self.env.get_settings().items()}
        return {name: pair for name, pair in pairs.items() if not np.array_equal(*pair)}

    def repeat(self, changes: State) -> None:
        """A setting that began with another value is one that the user has chosen anew."""
        for name, (first, value) in changes.items():
            if any(np.array_equal(self._first.get(name, []), x) for x in (first, value)):
                self._first[name] = first
                setattr(self.env, name, value)

    @classmethod
    def within(cls, env: gym.Env) -> "GraphTask | None":
        """None if it is no graph, or has wrappers that need Python."""
        *wrappers, _ = layers(env)
        is_bare = {*map(type, wrappers)} <= {TimeLimit, OrderEnforcing, PassiveEnvChecker}
        if not is_bare or (graph := graph_within(env)) is None:
            return None
        limits = (x._max_episode_steps for x in wrappers if isinstance(x, TimeLimit))  # noqa: SLF001
        return cls(graph, min(limits, default=None))


def graph_within(env: object) -> Simulable | None:
    """The graph environment beneath any wrappers."""
    return getattr(getattr(env, "unwrapped", None), "graph_env", None)
