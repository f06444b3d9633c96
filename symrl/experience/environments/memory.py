"""What an environment carries from one episode into the next."""

import collections
import contextlib
import hashlib
import itertools
import warnings
from collections.abc import Iterable, Iterator
from numbers import Real

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from symrl.basics.types import State

Env = gym.Env | VectorEnv
_KINDS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


class Statistics:
    """Those of the normalising wrappers round one environment, or one `member` of many."""

    def __init__(self, env: Env, member: int = 0) -> None:
        layers: list[object] = [*_layers(env)]
        if isinstance(inner := layers[-1], SyncVectorEnv):
            layers += _layers(inner.envs[member])
        self._holders = [
            (layer, name, _kind(layer, name))
            for layer in layers
            for name, value in vars(layer).items()
            if _is_moments(value)
        ]
        if isinstance(inner, AsyncVectorEnv):
            found = [name for name in _KINDS if all(inner.call("has_wrapper_attr", name))]
            self._holders += [(_Member(inner, member), name, _KINDS[name]) for name in found]

    def get(self) -> list[State]:
        """For each wrapper, the outermost first: its name, `mean`, `var` and `count`."""
        found = []
        for holder, name, kind in self._holders:
            moments = getattr(holder, name)
            state = {key: np.array(getattr(moments, key)) for key in ("mean", "var")}
            found.append({"wrapper": kind, **state, "count": float(moments.count)})
            if "discounted_reward" in vars(holder):
                found[-1]["running"] = np.array(vars(holder)["discounted_reward"])
        return found

    def set(self, states: list[State]) -> None:
        for kind in _KINDS.values():
            holders = [holder for holder in self._holders if holder[2] == kind]
            saved = [state for state in states if state["wrapper"] == kind]
            for (holder, name, _), state in zip(holders, saved, strict=False):
                moments = getattr(holder, name)
                moments.mean, moments.var = np.array(state["mean"]), np.array(state["var"])
                moments.count = state["count"]
                setattr(holder, name, moments)
                if "running" in state and "discounted_reward" in vars(holder):
                    vars(holder)["discounted_reward"] = np.array(state["running"])

    @contextlib.contextmanager
    def frozen_at(self, states: list[State]) -> Iterator[None]:
        """For an evaluation. Afterwards the wrappers are as they were."""
        own = self.get()
        if observes_through(states) and not observes_through(own):
            warnings.warn(
                "The agent learned under NormalizeObservation, which this environment lacks.",
                stacklevel=2,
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


def _is_moments(value: object) -> bool:
    """Gymnasium's `RunningMeanStd`, or one of its many copies."""
    return {"mean", "var", "count"} <= getattr(value, "__dict__", {}).keys() and not isinstance(
        value, Env
    )


def _kind(layer: object, name: str) -> str:
    """Which of Gymnasium's wrappers a holder of moments is, or is like."""
    is_reward = isinstance(layer, gym.RewardWrapper) or name.startswith(("ret", "rew"))
    return _KINDS["return_rms" if is_reward else "obs_rms"]


def warn_of_lasting_memory(env: Env) -> None:
    """Of a user's observation wrapper that two like resets leave different. It resets `env`."""
    own = [x for x in _layers(env) if isinstance(x, gym.ObservationWrapper) and _is_users(x)]
    prints = []
    for _ in range(2 if own else 0):
        env.reset(seed=0)
        prints.append(_digests(x for x in own if not any(map(_is_moments, vars(x).values()))))
    first, second = prints or ({}, {})
    if changed := [name for name in first if first[name] != second.get(name)]:
        warnings.warn(
            f"{changed[0]} lasts from one episode to the next, and the evaluation's wrapper began "
            "without the training's. If observations depend on it, the score is wrong: use "
            "normalize_observations=True, or pass an env= whose wrapper you have prepared.",
            stacklevel=4,
        )


def observes_through(states: list[State]) -> bool:
    """Whether any of these statistics change what the agent sees."""
    return any(state["wrapper"] == _KINDS["obs_rms"] for state in states)


def fingerprint(env: Env) -> dict[str, str]:
    """A digest of each number that the user's environment and wrappers hold, by name.

    symrl cannot restore these, but can tell when a rebuilt episode leaves one different.
    """
    return _digests(filter(_is_users, _layers(env)))


def _is_users(layer: Env) -> bool:
    return not type(layer).__module__.startswith(("gymnasium.", "ale_py."))


def _digests(layers: Iterable[Env]) -> dict[str, str]:
    return {
        name: hashlib.sha256(np.asarray(value, float).tobytes()).hexdigest()[:16]
        for layer in layers
        for name, value in _numbers(type(layer).__name__, layer, depth=2)
    }


def keeps_its_world(env: Env) -> bool:
    """A Box2D world orders its contacts by all that it ever held. LunarLander makes a new one."""
    *_, inner = _layers(env)
    is_box2d = type(getattr(inner, "world", None)).__module__.startswith("Box2D")
    return is_box2d and type(inner).__name__ != "LunarLander"


def _numbers(path: str, owner: object, depth: int) -> Iterator[tuple[str, object]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        if is_array or isinstance(value, int | float):
            yield f"{path}.{name}", value
        elif isinstance(value, list | dict | set | collections.deque):
            items = itertools.islice(value.values() if isinstance(value, dict) else value, 1000)
            yield f"{path}.{name}", [len(value), *(x for x in items if isinstance(x, Real))]
        elif depth > 1 and not (isinstance(value, Env | gym.Space) or callable(value)):
            yield from _numbers(f"{path}.{name}", value, depth - 1)


def _layers(env: Env) -> Iterator[Env]:
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from _layers(env.env)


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
