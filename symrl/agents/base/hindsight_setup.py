"""Finds what `hindsight` needs of an agent's environment and replay."""

import functools
from collections.abc import Callable
from typing import cast

from symrl.agents.base.builder import Builder
from symrl.agents.base.goal_wrappers import layers_of, wrapping_of
from symrl.agents.base.state_registry import GOAL_FUNCTIONS
from symrl.envs.sources import EnvSource
from symrl.envs.wrapper_stack import Env
from symrl.errors import InvalidInputError
from symrl.experience import ReplayBuffer
from symrl.experience.replay.goals import Functions, GoalFunction, Task, require_goals
from symrl.experience.replay.hindsight import Hindsight

_ROWS_AT_ONCE = 1024


def add_hindsight(builder: Builder, replay: object, source: EnvSource, ratio: int) -> Hindsight:
    require_goals(source.spec.observation_space)
    if not isinstance(replay, ReplayBuffer):
        raise InvalidInputError(
            f"hindsight needs a ReplayBuffer or a PrioritizedReplayBuffer, got {replay!r:.80}. "
            "Smoothing would apply to the real rewards alone."
        )
    task = Task(functools.partial(_functions, source, *map(builder.function, GOAL_FUNCTIONS)))
    if not builder.is_loading:  # a loaded agent needs no environment until it learns
        task.reward  # noqa: B018
    replay.hindsight = Hindsight(ratio, task, builder.seed("hindsight"))
    source.on_new_level.append(replay.hindsight.forget_functions)
    if not builder.is_loading:
        examine_stored(replay)
    return replay.hindsight


def examine_stored(replay: ReplayBuffer) -> None:
    """Steps that came before hindsight have no infos, and must be fit to relabel without."""
    try:
        for steps in replay.newest(len(replay), _ROWS_AT_ONCE):
            cast(Hindsight, replay.hindsight).examine_columns(steps, len(steps["reward"]))
    except InvalidInputError as error:
        replay.hindsight = None
        raise InvalidInputError(
            f"The replay's steps were stored without hindsight, and so without infos. {error} To "
            'go on without those steps, pass an empty replay or load with reset="replay".'
        ) from error


def _functions(
    source: EnvSource, reward: Callable[..., object] | None, ends: Callable[..., object] | None
) -> Functions:
    layers = [] if reward and ends else layers_of(source)
    if (paying := _function("compute_reward", reward, layers)) is None:
        lack = "The environment lacks it" if layers else "There is no environment to ask"
        raise InvalidInputError(
            f"hindsight needs compute_reward(achieved_goal, desired_goal, info). {lack}: pass "
            "compute_reward=."
        )
    return paying, _function("compute_terminated", ends, layers)


def _function(
    name: str, given: Callable[..., object] | None, layers: list[Env]
) -> GoalFunction | None:
    """The user's speaks of what the agent sees. An environment's knows nothing of its wrappers."""
    if given is not None:
        return GoalFunction(name, given)
    for depth, layer in enumerate(layers):
        if callable(method := getattr(layer, name, None)):
            wrapping = wrapping_of(layers, depth, name, rewards=name == "compute_reward")
            return GoalFunction(name, method, wrapping)
    return None
