"""Whether the rewards that leave an environment's wrappers add up to the task's own return."""

import contextlib

import gymnasium as gym

from symrl.envs.scores import REWARD_WRAPPERS, score_of
from symrl.envs.sources import EnvSource
from symrl.envs.wrapper_stack import layers
from symrl.experiments.records import Launch


def changing_wrapper(launch: Launch, eval_env: str | None) -> str | None:
    """The name of a wrapper that may change the returns of evaluations. None if none can."""
    kwargs = launch.env_kwargs if eval_env in (None, launch.env) else None
    source = EnvSource(eval_env or launch.env, kwargs, launch.text_wrappers())
    with contextlib.closing(source.make()) as env, contextlib.closing(source):
        if score_of(env, 0, source.example) is None:
            return None
        *wrappers, _ = layers(env, 0)
        return next((type(x).__name__ for x in wrappers if _may_change(x)), None)


def _may_change(wrapper: gym.Env | gym.vector.VectorEnv) -> bool:
    """A `step` of the user's own may do anything."""
    is_known = type(wrapper).step.__module__.startswith(("gymnasium.", "symrl."))
    return isinstance(wrapper, REWARD_WRAPPERS) or not is_known
