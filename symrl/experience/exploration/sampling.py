"""Exploring by a stochastic policy's own samples."""

from collections.abc import Mapping

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array
from symrl.compiler.frontend.recording import Buffer, Held, traceable
from symrl.experience.exploration.explorers import Explorer, PolicyFunction
from symrl.utils.fields import Column
from symrl.utils.types import State


class SamplingExplorer(Explorer):
    """The environment gets the clipped action, the learner the raw. Draws last `period` steps."""

    samples = True
    _age = Held[int](np.int64)

    def __init__(self, space: gym.Space, kind: str, size: int, period: int = 1) -> None:
        super().__init__(space)
        self._kind, self._size, self._period = kind, size, period
        self._held, self._age = Buffer.zeros((0, size), np.float32), period

    @traceable
    def choose(
        self, actor: PolicyFunction, leaves: list[np.ndarray]
    ) -> tuple[np.ndarray, ArrayLike]:
        actions, raw = actor(*leaves, self._draws(len(leaves[0])))
        return actions, raw

    def _draws(self, rows: int) -> np.ndarray:
        fresh = self._streams.draw(self._kind, (rows, self._size))
        if self._period == 1:
            return fresh
        if self._held.shape[0] < rows:
            with recording.into(None):
                self._held, self._age = Buffer.zeros(fresh.shape, np.float32), self._period
        recording.fixed(self, "_held")
        is_over = self._age >= self._period
        self._held.put(np.arange(rows), draws := np.where(is_over, fresh, self._held.get()[:rows]))
        self._age = np.where(is_over, 0, self._age) + 1
        return draws

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self._age = self._period

    def get_state(self) -> State:
        held = {"held": self._held.get(), "age": self._age} if self._period > 1 else {}
        return super().get_state() | held

    def set_state(self, state: State) -> None:
        super().set_state(state)
        if "held" in state and self._period > 1:
            self._held, self._age = Buffer(np.array(state["held"])), int(state["age"])


class RememberingExplorer(SamplingExplorer):
    """Carries a recurrent policy's state, and keeps the one before each step as an extra.

    A state moves on only when its step is noted, since some chosen actions are never taken.
    """

    def __init__(self, space: gym.Space, kind: str, size: int, period: int, state: Column) -> None:
        super().__init__(space, kind, size, period)
        self._name = state.name
        blank = np.zeros((1, state.size), state.dtype)
        self._keep(blank, blank)

    @traceable
    def choose(
        self, actor: PolicyFunction, leaves: list[np.ndarray]
    ) -> tuple[np.ndarray, ArrayLike]:
        if (rows := len(leaves[0])) > self._states.shape[0]:
            self._keep(self._states.array, self._next.array, rows)
        actions, raw, after = actor(*leaves, self._before(rows), self._draws(rows))
        self._next.put(np.arange(rows), after)
        return actions, raw

    @traceable
    def extras(self, leaves: list[np.ndarray]) -> Mapping[str, ArrayLike]:
        return {self._name: self._before(len(leaves[0]))}

    @traceable
    def note(self, envs: ArrayLike, are_last: ArrayLike) -> None:
        recording.fixed(self, "_states")
        after = self._next.rows(as_array(envs, np.int64))
        self._states.put(envs, np.where(as_array(are_last)[:, None], 0, after))

    @traceable
    def reset(self, env: int | None = None) -> None:
        self._states.array[slice(None) if env is None else slice(env, env + 1)] = 0

    def get_state(self) -> State:
        return super().get_state() | {"states": self._states.get(), "next": self._next.get()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._keep(state["states"], state["next"], max(len(state["states"]), 1))

    def _before(self, rows: int) -> np.ndarray:
        recording.fixed(self, "_states")
        return self._states.get()[:rows]

    def _keep(self, states: np.ndarray, after: np.ndarray, rows: int = 1) -> None:
        padded = (np.pad(x, [(0, rows - len(x)), (0, 0)]) for x in (states, after))
        self._states, self._next = map(Buffer, padded)
