"""What wrappers learn from the steps that pass through them.

Gymnasium's two normalising wrappers are made idle where symrl's own normalisers can do their work,
since those travel with the policy. What any other has learned is saved, and lent to evaluations.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator
from numbers import Real

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, VectorObservationWrapper, VectorRewardWrapper
from gymnasium.wrappers.utils import RunningMeanStd

from symrl.envs.sources import EnvSource
from symrl.envs.wrapper_stack import Env, is_users, layers
from symrl.errors import InvalidInputError
from symrl.utils.types import State

OBSERVATIONS, REWARDS = "NormalizeObservation", "NormalizeReward"
OPTIONS = {OBSERVATIONS: "normalize_observations", REWARDS: "normalize_rewards"}
_KINDS = {"obs_rms": OBSERVATIONS, "return_rms": REWARDS}
_CHANGING = {
    OBSERVATIONS: (gym.ObservationWrapper, VectorObservationWrapper),
    REWARDS: (gym.RewardWrapper, VectorRewardWrapper),
}
_ONLY_MOVING = {"FlattenObservation", "ReshapeObservation", "DelayObservation"}
_ONLY_MOVING |= {"TimeAwareObservation"}


class Idle(RunningMeanStd):
    """Moments that never move, and so let a normalising wrapper pass its values on as they are."""

    def update(self, x: np.ndarray) -> None:
        pass


class Statistics:
    """Those of the wrappers round one environment, or round one `member` of many."""

    def __init__(self, env: Env, member: int = 0) -> None:
        found = [*layers(env, member)]
        self._holders: list[tuple[object, str, str]] = [
            (layer, name, _kind(layer, name))
            for layer in found
            for name, value in vars(layer).items()
            if _is_moments(value)
        ]
        if isinstance(inner := found[-1], AsyncVectorEnv):
            names = [name for name in _KINDS if all(inner.call("has_wrapper_attr", name))]
            self._holders += [(_Member(inner, member), name, _KINDS[name]) for name in names]
        own = [x for x in found if isinstance(x, gym.ObservationWrapper) and is_users(x)]
        self._own = [(layer, _numbers(layer)) for layer in own]
        """The user's observation wrappers, with the numbers that they began with."""

    def get(self) -> list[State]:
        """For each wrapper, the outermost first: its name, `mean`, `var` and `count`.

        Then, for each observation wrapper of the user's, the `numbers` that it has changed.
        """
        found: list[State] = []
        for holder, name, kind in self._holders:
            moments = getattr(holder, name)
            state = {key: np.array(getattr(moments, key)) for key in ("mean", "var")}
            found.append({"wrapper": kind, **state, "count": float(moments.count)})
            found[-1]["is_idle"] = isinstance(moments, Idle)
            if "discounted_reward" in vars(holder) and not isinstance(moments, Idle):
                found[-1]["running"] = np.array(vars(holder)["discounted_reward"])
        for layer, first in self._own:
            now = _numbers(layer).items()
            changed = {k: x for k, x in now if k not in first or not np.array_equal(x, first[k])}
            found.append({"wrapper": type(layer).__qualname__, "numbers": changed})
        return found

    def set(self, states: list[State]) -> None:
        waiting = collections.defaultdict(list)
        for state in reversed(states):
            waiting[state["wrapper"], "numbers" in state].append(state)
        for holder, name, kind in self._holders:
            if saved := waiting[kind, False]:
                _set_moments(holder, name, saved.pop())
        for layer, first in self._own:
            if saved := waiting[type(layer).__qualname__, True]:
                _set_numbers(layer, first | saved.pop()["numbers"])

    @contextlib.contextmanager
    def frozen_at(self, states: list[State]) -> Iterator[None]:
        """For an evaluation. Afterwards the wrappers are as they were."""
        own = self.get()
        if is_applied(OBSERVATIONS, states) and OBSERVATIONS not in (x["wrapper"] for x in own):
            raise InvalidInputError(
                f"The agent learned from what its {OBSERVATIONS} wrapper gave it, so it would "
                "misread this environment, which has none. Wrap it as the training's was."
            )
        with contextlib.ExitStack() as undo:
            undo.callback(self.set, own)
            for holder, _, kind in self._holders:
                switch = "update_running_mean"
                if hasattr(holder, switch) and any(state["wrapper"] == kind for state in states):
                    undo.callback(setattr, holder, switch, getattr(holder, switch))
                    setattr(holder, switch, False)
            self.set(states)
            yield


def set_statistics(env: Env, states: list[State]) -> None:
    """Of an environment, or of all members of a vector."""
    for member in range(getattr(env, "num_envs", 1) if states else 0):
        Statistics(env, member).set(states)


def is_applied(kind: str, states: list[State]) -> bool:
    """Whether a wrapper, and not the agent, normalises the observations or the rewards."""
    return any(x["wrapper"] == kind and "mean" in x and not x["is_idle"] for x in states)


def idle_statistics(source: EnvSource) -> list[State]:
    """The state that switches off each wrapper whose work an agent's own normaliser can do."""
    env = source.at_hand
    states = [] if env is None else [x for x in Statistics(env).get() if "mean" in x]
    if env is None or not states:
        return []
    found = [*layers(env, 0)]
    if isinstance(found[-1], AsyncVectorEnv):
        found += layers(source.example())  # type: ignore[arg-type]
    kinds = [state["wrapper"] for state in states]
    return [
        {"wrapper": kind, "mean": 0 * x["mean"], "var": 0 * x["var"] + 1, "count": 0.0}
        | {"is_idle": True}
        for kind, x in zip(kinds, states, strict=True)
        if kinds.count(kind) == 1 and _is_replaceable(kind, found)
    ]


def _is_replaceable(kind: str, found: list[Env]) -> bool:
    """It must be Gymnasium's own, and no wrapper round it may rely on what it does."""
    (other,) = _CHANGING.keys() - {kind}
    for layer in found:
        if type(layer) in (getattr(wrappers, kind), getattr(wrappers.vector, kind)):
            return bool(vars(layer)["_update_running_mean"])  # else the user has fixed it
        if isinstance(layer, _CHANGING[kind]):
            if is_users(layer) or type(layer).__name__ not in _ONLY_MOVING:
                return False
        elif is_users(layer) and not isinstance(layer, (gym.ActionWrapper, *_CHANGING[other])):
            return False
    return False


def _set_moments(holder: object, name: str, state: State) -> None:
    moments = getattr(holder, name)
    if state["is_idle"] != isinstance(moments, Idle):
        moments = Idle() if state["is_idle"] else RunningMeanStd()
    moments.mean, moments.var = np.array(state["mean"]), np.array(state["var"])
    moments.count = state["count"]
    if isinstance(moments, Idle):  # the wrapper divides by the root of var + epsilon
        moments.var = np.full_like(moments.var, 1 - getattr(holder, "epsilon", 0))
    setattr(holder, name, moments)
    if "running" in state and "discounted_reward" in vars(holder):
        vars(holder)["discounted_reward"] = np.array(state["running"])


def _numbers(layer: Env) -> dict[str, np.ndarray]:
    found = {}
    for name, value in vars(layer).items():
        if isinstance(value, Real | np.ndarray | list | collections.deque):
            with contextlib.suppress(ValueError):  # a ragged list
                if (array := np.array(value)).dtype.kind in "biuf":
                    found[name] = array
    return found


def _set_numbers(layer: Env, numbers: dict[str, np.ndarray]) -> None:
    for name, array in numbers.items():
        if isinstance(value := vars(layer).get(name), list | collections.deque):
            value = copy.copy(value)
            value.clear()
            value.extend(np.array(array))
        else:
            value = np.array(array) if array.ndim or isinstance(value, np.ndarray) else array.item()
        vars(layer)[name] = value


def _is_moments(value: object) -> bool:
    """Gymnasium's `RunningMeanStd`, or one of its many copies."""
    names = getattr(value, "__dict__", {}).keys()
    return {"mean", "var", "count"} <= names and not isinstance(value, Env)


def _kind(layer: object, name: str) -> str:
    """Which of Gymnasium's wrappers a holder of moments is, or is like."""
    is_reward = isinstance(layer, gym.RewardWrapper) or name.startswith(("ret", "rew"))
    return REWARDS if is_reward else OBSERVATIONS


class _Member:
    """The wrappers' attributes of one environment in another process."""

    def __init__(self, envs: AsyncVectorEnv, index: int) -> None:
        vars(self).update(envs=envs, index=index)

    def __getattr__(self, name: str) -> object:
        return vars(self)["envs"].get_attr(name)[self.index]

    def __setattr__(self, name: str, value: object) -> None:
        values = [*vars(self)["envs"].get_attr(name)]
        values[vars(self)["index"]] = value
        vars(self)["envs"].set_attr(name, values)
