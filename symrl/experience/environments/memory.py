"""What an environment carries from one episode into the next."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from symrl.basics.types import State

Env = gym.Env | VectorEnv
_KINDS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


class Statistics:
    """Those of Gymnasium's normalising wrappers round one environment, or one `member` of many."""

    def __init__(self, env: Env, member: int = 0) -> None:
        layers: list[object] = [*_layers(env)]
        if isinstance(inner := layers[-1], SyncVectorEnv):
            layers += _layers(inner.envs[member])
        self._holders = [
            (layer, kind)
            for layer in layers
            for kind in _KINDS
            if isinstance(vars(layer).get(kind), gym.wrappers.utils.RunningMeanStd)
        ]
        if isinstance(inner, AsyncVectorEnv):
            remote = _Member(inner, member)
            self._holders += [(remote, k) for k in _KINDS if all(inner.call("has_wrapper_attr", k))]

    def get(self) -> list[State]:
        """For each wrapper, the outermost first: its name, `mean`, `var` and `count`."""
        found = []
        for holder, kind in self._holders:
            moments = getattr(holder, kind)
            state = {key: np.array(getattr(moments, key)) for key in ("mean", "var")}
            found.append({"wrapper": _KINDS[kind], **state, "count": float(moments.count)})
            if "discounted_reward" in vars(holder):
                found[-1]["running"] = np.array(vars(holder)["discounted_reward"])
        return found

    def set(self, states: list[State]) -> None:
        for kind, name in _KINDS.items():
            holders = [holder for holder, own in self._holders if own == kind]
            for holder, state in zip(
                holders, (x for x in states if x["wrapper"] == name), strict=False
            ):
                moments = getattr(holder, kind)
                moments.mean, moments.var = np.array(state["mean"]), np.array(state["var"])
                moments.count = state["count"]
                setattr(holder, kind, moments)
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
            for holder, kind in self._holders:
                if any(state["wrapper"] == _KINDS[kind] for state in states):
                    switch = "update_running_mean"
                    undo.callback(setattr, holder, switch, getattr(holder, switch, True))
                    setattr(holder, switch, False)
            self.set(states)
            yield


def observes_through(states: list[State]) -> bool:
    """Whether any of these statistics change what the agent sees."""
    return any(state["wrapper"] == _KINDS["obs_rms"] for state in states)


def fingerprint(env: Env) -> dict[str, str]:
    """A digest of each number that the user's environment and wrappers hold, by name.

    symrl cannot restore these, but can tell when a rebuilt episode leaves one different.
    """
    found = {}
    for layer in _layers(env):
        if not type(layer).__module__.startswith(("gymnasium.", "ale_py.")):
            for name, value in _numbers(type(layer).__name__, layer, depth=2):
                found[name] = hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]
    return found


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
