"""Finds what `hindsight` needs of an agent's environment and replay."""

import functools
from collections.abc import Callable

from symrl.agents.builder import Builder
from symrl.agents.inventory import GOAL_FUNCTIONS
from symrl.errors import InvalidInputError
from symrl.experience import ReplayBuffer
from symrl.experience.environments.sources import EnvSource, method_of
from symrl.experience.replay.goals import require_goals
from symrl.experience.replay.hindsight import Functions, Hindsight


def add_hindsight(builder: Builder, replay: object, source: EnvSource, ratio: int) -> Hindsight:
    require_goals(source.spec.observation_space)
    if not isinstance(replay, ReplayBuffer):
        raise InvalidInputError(
            f"hindsight needs a ReplayBuffer or a PrioritizedReplayBuffer, got {replay!r:.80}. "
            "Smoothing would apply to the real rewards alone."
        )
    find = functools.partial(_functions, source, *map(builder.function, GOAL_FUNCTIONS))
    if not builder.is_loading:  # a loaded agent needs no environment until it learns
        find()
    replay.hindsight = Hindsight(ratio, find, builder.seed("hindsight"))
    return replay.hindsight


def _functions(
    source: EnvSource, reward: Callable[..., object] | None, ends: Callable[..., object] | None
) -> Functions:
    env = None if reward and ends else source.example()
    if (reward := reward or method_of(env, "compute_reward")) is None:
        lack = "There is no environment to ask" if env is None else "The environment lacks it"
        raise InvalidInputError(
            f"hindsight needs compute_reward(achieved_goal, desired_goal, info). {lack}: pass "
            "compute_reward=, and compute_terminated= if reaching a goal ends an episode."
        )
    return reward, ends or method_of(env, "compute_terminated")
