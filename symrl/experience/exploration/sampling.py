"""Exploring by a stochastic policy's own samples."""

from collections.abc import Mapping, Sequence

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from symrl.basics.fields import Column
from symrl.basics.types import State
from symrl.experience.exploration.explorers import Actor, Explorer


class SamplingExplorer(Explorer):
    """The environment gets the clipped action, the learner the raw. Draws last `period` steps."""

    samples = True

    def __init__(self, space: gym.Space, kind: str, size: int, period: int = 1) -> None:
        super().__init__(space)
        self._kind, self._size, self._period = kind, size, period
        self._held, self._age = np.zeros((0, size), np.float32), 0

    def choose(self, actor: Actor, leaves: list[np.ndarray]) -> tuple[np.ndarray, ArrayLike]:
        actions, raw = actor(*leaves, self._draws(len(leaves[0])))
        return actions, raw

    def _draws(self, rows: int) -> np.ndarray:
        if self._period == 1:
            return self._stock.take(self._kind, (rows, self._size))
        if self._age >= self._period or len(self._held) != rows:
            self._held, self._age = self._stock.take(self._kind, (rows, self._size)).copy(), 0
        self._age += 1
        return self._held

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self._held = self._held[:0]

    def get_state(self) -> State:
        held = {"held": self._held, "age": self._age} if self._period > 1 else {}
        return super().get_state() | held

    def set_state(self, state: State) -> None:
        super().set_state(state)
        if "held" in state and self._period > 1:
            self._held, self._age = np.array(state["held"]), int(state["age"])


class RememberingExplorer(SamplingExplorer):
    """Carries a recurrent policy's state, and keeps the one before each step as an extra.

    A state moves on only when its step is noted, since some chosen actions are never taken.
    """

    def __init__(self, space: gym.Space, kind: str, size: int, period: int, state: Column) -> None:
        super().__init__(space, kind, size, period)
        self._name = state.name
        self._states = self._next = np.zeros((0, state.size), state.dtype)

    def choose(self, actor: Actor, leaves: list[np.ndarray]) -> tuple[np.ndarray, ArrayLike]:
        rows = len(leaves[0])
        if rows > len(self._states):
            self._states = np.pad(self._states, [(0, rows - len(self._states)), (0, 0)])
        actions, raw, self._next = actor(*leaves, self._states[:rows], self._draws(rows))
        return actions, raw

    def extras(self, leaves: list[np.ndarray]) -> Mapping[str, ArrayLike]:
        return {self._name: self._states[: len(leaves[0])]}

    def note(self, envs: Sequence[int], are_last: Sequence[bool]) -> None:
        if len(envs) == len(self._states) == len(self._next):
            self._states = self._next.copy()
        else:  # a learner with workers has chosen for none of them
            chosen = [env for env in envs if env < len(self._next)]
            self._states[chosen] = self._next[chosen]
        super().note(envs, are_last)

    def reset(self, env: int | None = None) -> None:
        self._states[slice(None) if env is None else slice(env, env + 1)] = 0

    def get_state(self) -> State:
        return super().get_state() | {"states": self._states.copy(), "next": self._next.copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._states, self._next = np.array(state["states"]), np.array(state["next"])
