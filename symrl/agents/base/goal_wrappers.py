"""What wrappers do to goals and rewards, found by running a copy of each round a puppet."""

import collections
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import gymnasium as gym
import numpy as np
from gymnasium import vector

from symrl.envs.sources import EnvSource
from symrl.envs.wrapper_stack import Env
from symrl.errors import InvalidInputError
from symrl.experience.replay.goals import ACHIEVED, DESIRED, Wrapping, has_goals
from symrl.utils import nests
from symrl.utils.types import State

_CHANGERS = (
    *(gym.ObservationWrapper, gym.RewardWrapper),
    *(vector.VectorObservationWrapper, vector.VectorRewardWrapper),
)
_SAMPLES = 16
_REWARDS = (-1e3, -1.0, -0.25, 0.0, 0.25, 1.0, 1e3)


def layers_of(source: EnvSource) -> list[Env]:
    """The wrappers, the outermost first, and the environment; through a vector, to a member."""
    member, outer = source.example_at_level(), source.at_hand
    layers: list[Env] = []
    is_vector = isinstance(outer, vector.VectorEnv) and outer is not member
    for env in [outer, member] if is_vector else [member]:
        while isinstance(env, gym.Wrapper | vector.VectorWrapper):
            layers.append(env)
            env = env.env
        layers += [] if env is None else [cast(Env, env)]
    return layers


def wrapping_of(layers: Sequence[Env], depth: int, function: str, *, rewards: bool) -> Wrapping:
    """That of the layers round `layers[depth]`, which has the `function`."""
    to_inner, to_outer = [], []
    for place in reversed(range(depth)):
        layer = layers[place]
        is_users = not type(layer).__module__.startswith("gymnasium.")
        if not (is_users or isinstance(layer, _CHANGERS)):
            continue
        try:
            double = _Double(layer, layers[place + 1 :])
            shown = double.samples()
            seen = [double.observe(obs) for obs in shown]
            changes_rewards = rewards and any(double.pay(x) != x for x in _REWARDS)
        except Exception:  # it needs the real environment, whose steps will have to tell
            continue
        to_outer += [double.pay] * changes_rewards
        if not (isinstance(seen[0], Mapping) and {ACHIEVED, DESIRED} <= seen[0].keys()):
            continue
        if _leaks_goal(*seen[:3]):
            raise InvalidInputError(
                f"The wrapper {type(layer).__name__} shows the goal in other keys than {DESIRED}, "
                "where hindsight cannot change it. Leave that wrapper out."
            )
        inner, outer = ([x[key] for x in y for key in (ACHIEVED, DESIRED)] for y in (shown, seen))
        if np.shape(inner) == np.shape(outer) and np.allclose(inner, outer, 1e-6, 0):
            continue
        if (undo := _inverse(np.array(inner), np.array(outer, float))) is None:
            raise InvalidInputError(
                f"The wrapper {type(layer).__name__} changes goals by more than one scale and "
                f"shift, which the environment's {function} does not know. Pass {function}= a "
                "function of the goals as the agent sees them."
            )
        to_inner.append(undo)
    return Wrapping(to_inner, to_outer)


def _leaks_goal(first: State, again: State, with_other_goal: State) -> bool:
    """What differs between two like observations is noise or time, and not the goal."""
    return any(
        np.array_equal(leaf, nests.pick(again, path))
        and not np.array_equal(leaf, nests.pick(with_other_goal, path))
        for path, leaf in nests.leaves(first)
        if path[0] != DESIRED
    )


def _inverse(inner: np.ndarray, outer: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
    """Of the line that takes each number of the `inner` goals to that of the `outer` ones."""
    if inner.size != outer.size:
        return None
    x, y = (np.reshape(goals, (len(goals), -1)).astype(float) for goals in (inner, outer))
    # The first goal is near 0, so that rounding in far ones does not blur the shift.
    spread = ((x - x[0]) ** 2).sum(0)
    scale = np.divide(
        ((x - x[0]) * (y - y[0])).sum(0), spread, np.ones(len(spread)), where=spread > 0
    )
    shift = y[0] - scale * x[0]
    if not scale.all() or (abs(scale * x + shift - y) > 1e-5 * abs(y).max(0)).any():
        return None

    def undo(goals: np.ndarray) -> np.ndarray:
        rows = goals.shape[: goals.ndim - outer.ndim + 1]
        found = (goals.reshape(*rows, -1) - shift) / scale
        # Places on a grid must come back exactly, since they lie on the thresholds.
        whole = found.round()
        is_near = abs(found - whole) <= 1e-6 * (1 + abs(whole))
        found = np.where(is_near, whole, found) if inner.dtype.kind == "f" else whole
        return found.reshape(*rows, *inner.shape[1:]).astype(inner.dtype)

    return undo


class _Puppet(gym.Env[State, object]):
    """Shows and pays what it is told to. Of the real environments it has only the plain data."""

    def __init__(self, layers: Sequence[Env]) -> None:
        for layer in reversed(layers):
            for name, value in vars(layer).items():
                if isinstance(value, int | float | str | np.number | np.ndarray):
                    vars(self)[name] = copy.copy(value)
        prefix = "single_" * isinstance(layers[0], vector.VectorEnv)
        self.observation_space = copy.deepcopy(getattr(layers[0], f"{prefix}observation_space"))
        self.action_space = getattr(layers[0], f"{prefix}action_space")
        self.render_mode = None
        self.observation_space.seed(0)
        self.shown, self.paid = self.observation_space.sample(), 0.0

    def reset(
        self, *, seed: int | None = None, options: State | None = None
    ) -> tuple[State, State]:
        return nests.apply(copy.copy, self.shown), collections.defaultdict(float)

    def step(self, action: object) -> tuple[State, float, bool, bool, State]:
        obs, info = self.reset()
        return obs, self.paid, False, False, info


class _Double:
    """A copy of a wrapper round a puppet, so that no real environment is touched."""

    def __init__(self, wrapper: Env, beneath: Sequence[Env]) -> None:
        self._puppet = puppet = _Puppet(beneath)
        below: Env = puppet
        if isinstance(wrapper, vector.VectorEnv):
            below = vector.SyncVectorEnv([lambda: puppet] * wrapper.num_envs)
        self._env = copy.deepcopy(wrapper, {id(layer): below for layer in beneath})
        actions = copy.deepcopy(wrapper.action_space)
        actions.seed(0)
        self._action = actions.sample()
        self._env.reset()

    def samples(self) -> list[State]:
        """Twice one with goals near 0, then with another goal, then random ones."""
        space = self._puppet.observation_space
        drawn = [space.sample() for _ in range(_SAMPLES)]
        if not has_goals(space):
            raise LookupError("The goals come from this wrapper or from one further out.")
        for key in (ACHIEVED, DESIRED):
            if isinstance(goals := cast(gym.spaces.Dict, space)[key], gym.spaces.Box):
                drawn[0][key] = np.zeros_like(goals.low).clip(goals.low, goals.high)
        return [drawn[0], drawn[0], drawn[0] | {DESIRED: drawn[1][DESIRED]}, *drawn[1:]]

    def observe(self, obs: State) -> State:
        self._puppet.shown = obs
        seen = copy.deepcopy(self._env.step(self._action)[0])
        is_vector = isinstance(self._env, vector.VectorEnv)
        return nests.apply(lambda leaf: leaf[0], seen) if is_vector else seen

    def pay(self, reward: float) -> float:
        self._puppet.paid = reward
        return np.asarray(self._env.step(self._action)[1], float).item(0)
