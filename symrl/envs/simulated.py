"""What a collector needs of a graph environment. Unlike that, it does not import TensorFlow."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from symrl.envs.levels import Configurable
from symrl.envs.wrapper_stack import layers
from symrl.utils.types import Stateful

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

    def is_outdated(self) -> bool: ...


class Simulable(Configurable, Protocol):
    def simulator(self, count: int) -> Simulated: ...

    def to_gymnasium(self) -> gym.Env: ...


class GraphTask:
    """A graph environment with its time limit."""

    def __init__(self, env: Simulable, limit: int | None) -> None:
        self.env, self.limit = env, limit
        self.idle: dict[int, Simulated] = {}
        """By their number of copies, so that each evaluation need not compile again."""

    def simulator(self, count: int) -> Simulated:
        idle = self.idle.pop(count, None)
        return self.env.simulator(count) if idle is None or idle.is_outdated() else idle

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
