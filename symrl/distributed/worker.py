"""What runs inside a Ray actor: some environments, an explorer and a copy of the policy."""

import copy
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from symrl.compiler.backends import Function
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Buffer
from symrl.compiler.runtime.routines import Routine
from symrl.envs.levels import without_objects
from symrl.envs.sources import Environment, EnvSource
from symrl.envs.wrappers import Wrapper
from symrl.experience.collectors.base import Episode
from symrl.experience.collectors.single import open_collector
from symrl.experience.exploration.actor import Actor
from symrl.experience.exploration.explorers import Explorer
from symrl.experience.slots import StepSpec
from symrl.experience.transitions import Transitions, concatenated
from symrl.utils.reseeding import reseed_within
from symrl.utils.seeds import derive
from symrl.utils.spaces import EnvSpec
from symrl.utils.types import State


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
    program: Function
    step_spec: StepSpec
    statistics: list[list[State]]
    """Those with which the wrappers of each environment begin."""
    members: list[State]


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
    members: list[State]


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
            source, assignment.count, assignment.seed, assignment.dtype, assignment.step_spec
        )
        self._collector.members.set_state(assignment.members)
        for own, states in zip(self._collector.statistics, assignment.statistics, strict=True):
            own.set(states)
        self._policy, self._explorer = _Policy(assignment.program), assignment.explorer
        self._actor = Actor(
            self._collector.slots,
            self._explorer,
            lambda *_: self._policy,
            lambda: self._explorer.steps,
        )
        self._observe = Routine.of(self._collector.accept, self._actor.note)
        reseed_within(self._explorer, assignment.seed)  # or all workers would explore alike
        self._explorer.reseed(derive(assignment.seed, "explore"))
        self._explorer.reset()
        self._settings = self._explorer.get_settings()

    def collect(self, order: Order) -> Block:
        self._policy.load(order.values)
        # Only what the learner changed, so that a noise may anneal itself.
        wanted, had = order.exploration, self._settings
        self._explorer.set_settings({k: v for k, v in wanted.items() if np.any(v != had[k])})
        self._settings = wanted

        collector, parts, episodes = self._collector, [], []
        is_ended = True
        for _ in range(order.steps):
            if is_ended:
                collector.restart(collector.slots.position)
            self._actor.act()
            is_ended = collector.step()
            self._observe()
            parts.append(collector.slots.steps())
            episodes.append(collector.take_episodes() if is_ended else {})
        statistics = [own.get() for own in collector.statistics]
        members = without_objects(collector.members.get_state())
        return Block(concatenated(parts), episodes, statistics, members)

    def ask(self, method: str, arguments: Sequence[object]) -> tuple[object, list[State]]:
        members = self._collector.members
        return getattr(members, method)(*copy.deepcopy(arguments)), members.get_state()

    def close(self) -> None:
        self._collector.close()


class _Policy:
    """The learner's function, on the values that it sent last."""

    def __init__(self, function: Function) -> None:
        self._function, self.bind, self._state = function, function.bind, list[Buffer]()

    def load(self, values: list[np.ndarray]) -> None:
        self._state = self._state or [Buffer.zeros(x.shape, x.dtype) for x in values]
        for buffer, value in zip(self._state, values, strict=True):
            buffer.set(value)
        self._run: Callable[..., Sequence[np.ndarray]] | None = None

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if recording.current() is not None:
            return self._function.record(*map(Buffer.get, self._state), *inputs)
        self._run = self._run or self.bind(*self.values())
        return self._run(*inputs)

    def values(self) -> list[np.ndarray]:
        return [buffer.array for buffer in self._state]
