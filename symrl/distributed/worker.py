"""What runs inside a Ray actor: some environments, an explorer and a copy of the policy."""

import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import gymnasium as gym
import numpy as np

from symrl.basics.generators import reseed_within
from symrl.basics.randomness import derive
from symrl.basics.spaces import EnvSpec
from symrl.basics.types import State
from symrl.experience.environments.collecting import Episode
from symrl.experience.environments.local import open_collector
from symrl.experience.environments.sources import Environment, EnvSource
from symrl.experience.environments.wrappers import Wrapper
from symrl.experience.exploration.explorers import Explorer
from symrl.experience.transitions import Transitions, Wants


class Program(Protocol):
    """A policy without its parameters, in a form that pickles."""

    @property
    def bind(self) -> Callable[..., Callable[..., Sequence[np.ndarray]]]: ...


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs to start. `env` is an id or a function."""

    env: Environment
    env_kwargs: State
    wrappers: list[Wrapper]
    registration: gym.envs.registration.EnvSpec | None
    """Gymnasium's record of the id, which may have been registered in the learner alone."""
    spec: EnvSpec
    count: int
    seed: int
    dtype: np.dtype
    explorer: Explorer
    program: Program
    wants: Wants
    statistics: list[list[State]]
    """Those with which the wrappers of each environment begin."""


@dataclass(frozen=True)
class Order:
    """Asks for `steps` steps of each environment."""

    steps: int
    values: list[np.ndarray]
    """The policy's flat parameters, then its state."""
    exploration: State


@dataclass(frozen=True)
class Block:
    """Steps, all environments' first ones first, and the episodes that ended at each."""

    steps: Transitions
    episodes: list[dict[int, Episode]]
    statistics: list[list[State]]


class Worker:
    """Starts in a method, since Ray would report an error in `__init__` as a death."""

    def start(self, pickled: bytes) -> None:
        assignment: Assignment = pickle.loads(pickled)  # Ray's own copy has read-only arrays
        if assignment.registration is not None:
            gym.registry[assignment.registration.id] = assignment.registration
        source = EnvSource(
            assignment.env, assignment.env_kwargs, assignment.wrappers, spec=assignment.spec
        )
        self._collector = open_collector(
            source, assignment.count, assignment.seed, assignment.dtype
        )
        for own, states in zip(self._collector.statistics, assignment.statistics, strict=True):
            own.set(states)
        self._collector.provide(assignment.wants)
        self._steps = 0
        self._program, self._explorer = assignment.program, assignment.explorer
        reseed_within(self._explorer, assignment.seed)  # or all workers would explore alike
        self._explorer.reseed(derive(assignment.seed, "explore"))
        self._explorer.reset()
        self._settings = self._explorer.get_settings()

    def collect(self, order: Order) -> Block:
        actor = _Actor(self._program, order.values)
        # Only what the learner changed, so that a noise may anneal itself.
        wanted, had = order.exploration, self._settings
        self._explorer.set_settings({k: v for k, v in wanted.items() if np.any(v != had[k])})
        self._settings = wanted

        parts: list[Transitions] = []
        episodes: list[dict[int, Episode]] = []

        def take(steps: Transitions, ended: dict[int, Episode]) -> None:
            self._steps += len(steps)
            parts.append(steps)
            episodes.append(ended)
            self._explorer.note(steps.worker, steps.is_last)

        for _ in range(order.steps):
            self._collector.collect(functools.partial(self._explorer, actor), take, self._steps)
        statistics = [own.get() for own in self._collector.statistics]
        return Block(Transitions.concatenate(parts), episodes, statistics)

    def close(self) -> None:
        self._collector.close()


class _Actor:
    def __init__(self, program: Program, values: list[np.ndarray]) -> None:
        self.bind, self._values = program.bind, values
        self._run = self.bind(*values)

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self._run(*inputs)

    def values(self) -> list[np.ndarray]:
        return self._values
