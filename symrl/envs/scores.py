"""The task's own return, which is read beneath the wrappers that change rewards for learning."""

import contextlib
import math
from collections.abc import Callable, Sequence

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorRewardWrapper

from symrl.envs.wrapper_stack import Env, layers
from symrl.errors import InvalidInputError

_MARK, _TAP = "_symrl_is_task", "_symrl_tap"
_CHANGING = (gym.RewardWrapper, VectorRewardWrapper)
REWARD_WRAPPERS = (*_CHANGING, wrappers.NormalizeReward, wrappers.vector.NormalizeReward)

Score = Callable[[dict[str, float]], float | None]
"""What one environment's task has paid since the last call, given the numbers in its `info`."""


def mark_as_task(env: Env) -> None:
    """No wrapper that is put round it from now on will count for the score."""
    vars(env)[_MARK] = True


def score_of(env: Env, member: int, example: Callable[[], object]) -> Score | None:
    """None if the rewards that leave `env` are the task's own. `example` gives a like member."""
    found = [*layers(env, member)]
    inner = found[-1]
    if isinstance(inner, AsyncVectorEnv) and any(inner.call("has_wrapper_attr", "reward")):
        copy = [*layers(example())]  # type: ignore[arg-type]
        if (task := _task(copy)) is not None and any(isinstance(x, _CHANGING) for x in copy):
            return _recorded_score(task)
    if (task := _task(found)) is None:
        return None
    if _TAP not in vars(task):
        vars(task)["step"] = vars(task)[_TAP] = _Tap(task.step)
    tap: _Tap = vars(task)[_TAP]
    return lambda info: tap.take(member if isinstance(task, VectorEnv) else None)


def _task(found: Sequence[Env]) -> Env | None:
    task = None
    for layer in found:
        if vars(layer).get(_MARK) and layer is not found[0]:
            task = layer
        if _reverses(layer):
            break
        if isinstance(layer, REWARD_WRAPPERS):
            task = layer.env
    return task


def _reverses(layer: Env) -> bool:
    """One that turns a cost into a reward belongs to the task."""
    if isinstance(layer, wrappers.TransformReward | wrappers.vector.TransformReward):
        with contextlib.suppress(Exception):  # the function may not take these values
            low, high = (vars(layer)["func"](np.float64(reward)) for reward in (1, 2))
            return bool(high < low)
    return False


def _recorded_score(task: Env) -> Score:
    """No tap can be put into another process."""
    for layer in layers(task):
        if isinstance(layer, wrappers.RecordEpisodeStatistics):
            key = f"{vars(layer)['_stats_key']}/r"
            return lambda info: info.get(key)
    raise InvalidInputError(
        "The members of this AsyncVectorEnv have a wrapper that changes rewards, so their scores "
        "would not be the task's own. Put RecordEpisodeStatistics beneath that wrapper."
    )


class _Tap:
    """Takes the place of a layer's `step`, and adds up its rewards."""

    def __init__(self, step: Callable[..., Sequence[object]]) -> None:
        self._step, self._total = step, np.zeros(())

    def __call__(self, action: object) -> Sequence[object]:
        outcome = self._step(action)
        try:
            self._total = self._total + np.asarray(outcome[1])
        except (TypeError, ValueError):
            self._total = np.array(math.nan)
        return outcome

    def take(self, member: int | None) -> float | None:
        """None if these rewards are not numbers, and only a wrapper makes them so."""
        totals = np.array(self._total, float)
        if member is None or not totals.ndim:
            total, self._total = totals, np.zeros(())
        else:
            total, totals[member], self._total = totals[member].copy(), 0, totals
        return total.item() if total.size == 1 and np.isfinite(total) else None
