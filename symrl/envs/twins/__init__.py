"""Gymnasium's tasks as graphs, under the ids "symrl/...". They are also examples to copy."""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import gymnasium as gym

from symrl.errors import InvalidInputError

if TYPE_CHECKING:
    from symrl.envs.graph.env import GraphEnv

# For each id: its module, its time limit, and the return at which Gymnasium counts it as solved.
_TWINS = {
    "CartPole-v1": ("cartpole", 500, 475),
    "Pendulum-v1": ("pendulum", 200, None),
    "Acrobot-v1": ("acrobot", 500, -100),
    "MountainCar-v0": ("mountain_car", 200, -110),
    "MountainCarContinuous-v0": ("mountain_car", 999, 90),
    "HalfCheetah-v5": ("locomotion", 1000, 4800),
    "Hopper-v5": ("locomotion", 1000, 3800),
    "Walker2d-v5": ("locomotion", 1000, None),
    "Ant-v5": ("locomotion", 1000, 6000),
}


def register() -> None:
    """It imports none of them, and so no TensorFlow."""
    for name, (_, limit, goal) in _TWINS.items():
        entry_point = f"{__name__}:make_{name.partition('-')[0]}"
        gym.register(f"symrl/{name}", entry_point, goal, max_episode_steps=limit)


def __getattr__(name: str) -> Callable[..., gym.Env]:
    """The entry points, such as `make_CartPole`."""
    for twin, (module, _, _) in _TWINS.items():
        if name == f"make_{(kind := twin.partition('-')[0])}":
            found = getattr(importlib.import_module(f"{__name__}.{module}"), kind)
            return functools.partial(_make, found)
    raise AttributeError(name)


def _make(kind: type["GraphEnv"], render_mode: str | None = None, **keywords: object) -> gym.Env:
    if render_mode is not None:
        raise InvalidInputError(f"symrl's {kind.__name__} draws no pictures. Film Gymnasium's own.")
    return kind(**keywords).to_gymnasium().unwrapped
