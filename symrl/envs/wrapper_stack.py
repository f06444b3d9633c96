"""An environment as the layers of its wrappers."""

from collections.abc import Iterator

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

Env = gym.Env | VectorEnv


def layers(env: Env, member: int | None = None) -> Iterator[Env]:
    """The outermost first. Given a `member`, they go on inside a vector that is in this process."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from layers(env.env, member)
    elif member is not None and isinstance(env, SyncVectorEnv):
        yield from layers(env.envs[member])


def is_users(layer: object) -> bool:
    return not type(layer).__module__.startswith(("gymnasium.", "ale_py."))
