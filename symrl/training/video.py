"""Environments that film or show each of their steps."""

import contextlib
import ctypes.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import SupportsFloat

import gymnasium as gym
import numpy as np

from symrl.checkpoint import files
from symrl.envs.sources import EnvSource, make_by_id
from symrl.envs.wrappers import wrap
from symrl.errors import InvalidInputError, MissingExtraError, SymrlError, UsageError
from symrl.training import video_files
from symrl.utils.types import State


@contextlib.contextmanager
def filmed(source: EnvSource, path: files.PathLike) -> Iterator[gym.Env]:
    """An environment of which every reset and step adds a frame to the video."""
    path = video_files.checked(path)
    if _lacks_a_display():
        _render_off_screen()
    with contextlib.ExitStack() as stack:
        if source.id is None:
            env = source.instance or source.make()
        else:
            with _rendering(source.id):
                env = make_by_id(source.id, source.kwargs | {"render_mode": "rgb_array"})
        if source.instance is None:
            stack.callback(env.close)
        if not isinstance(env, gym.Env) or env.render_mode != "rgb_array":
            raise InvalidInputError(
                'A video needs an id, or a single Env that was made with render_mode="rgb_array".'
            )
        write = stack.enter_context(video_files.writing(path, env.metadata.get("render_fps") or 30))
        # Under the wrappers where possible, so that one that skips frames does not speed it up.
        yield wrap(_Camera(env, write), source.wrappers if source.id else [])


@contextlib.contextmanager
def shown(source: EnvSource) -> Iterator[gym.Env]:
    """The environment of an id, in a window."""
    if _lacks_a_display():
        raise UsageError("There is no display to open a window on. Record a video instead.")
    with _rendering(name := str(source.id)):
        env = make_by_id(name, source.kwargs | {"render_mode": "human"})
    with contextlib.closing(env):
        if "human" not in env.metadata.get("render_modes", ()):
            raise UsageError(f'{name} has no render_mode "human". Record a video instead.')
        with _rendering(name):
            env.reset(seed=0)
        yield wrap(env, source.wrappers)


class _Camera(gym.Wrapper):
    def __init__(self, env: gym.Env, write: Callable[[np.ndarray], None]) -> None:
        super().__init__(env)
        self._write = write

    def reset(
        self, *, seed: int | None = None, options: State | None = None
    ) -> tuple[object, State]:
        result = self.env.reset(seed=seed, options=options)
        self._shoot()
        return result

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, State]:
        result = self.env.step(action)
        self._shoot()
        return result

    def _shoot(self) -> None:
        with _rendering(type(self.unwrapped).__name__):
            frame = np.asarray(self.env.render())
            if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype.kind not in "iu":
                raise UsageError('with render_mode="rgb_array", it must return an RGB image.')
        self._write(np.ascontiguousarray(frame[..., :3], np.uint8))


def _lacks_a_display() -> bool:
    return sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def _render_off_screen() -> None:
    """The user's own choices stand."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    for library in filter(ctypes.util.find_library, ("EGL", "OSMesa")):
        os.environ.setdefault("MUJOCO_GL", library.lower())


@contextlib.contextmanager
def _rendering(name: str) -> Iterator[None]:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        with warnings.catch_warnings(action="ignore"):  # they only announce the error
            yield
    except gym.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"Rendering {name} needs another package: {error}") from error
    except Exception as error:  # each renderer has error types of its own
        cause = str(error) if isinstance(error, SymrlError) else f"{error!r:.300}."
        if any(word in cause.lower() for word in ("opengl", "glfw", "egl", "osmesa")):
            cause += " Without a display, MuJoCo needs the system's EGL or OSMesa library."
        raise UsageError(f"Cannot render {name}: {cause}") from error
