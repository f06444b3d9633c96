"""Records episodes. Frames go straight to ffmpeg, so a long video takes no memory."""

import contextlib
import ctypes.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from symrl.basics import checks
from symrl.errors import InvalidInputError, MissingExtraError, StorageError, SymrlError, UsageError
from symrl.experience.environments.sources import make_by_id
from symrl.storage import files

# A palette for each frame, since one for the whole GIF would make ffmpeg hold every frame.
_PALETTE = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
_MAX_GIF_FPS = 50  # browsers slow a faster one down


@contextlib.contextmanager
def recording(name: str, kwargs: Mapping[str, object], path: files.PathLike) -> Iterator[gym.Env]:
    """The environment `name`, of which every reset and step adds a frame to the video."""
    path = files.as_path(path)
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise InvalidInputError(f"The name of a video must end in .mp4 or .gif, got {path}.")
    _prefer_headless()
    with _rendering(name):
        env = make_by_id(name, {**kwargs, "render_mode": "rgb_array"})
    with contextlib.closing(env):
        env.reset(seed=0)
        with _rendering(name):
            height, width, _ = _frame(env).shape
        with _encoder(path, (width, height), env.metadata.get("render_fps") or 30) as write:
            yield _Recorder(env, write)


class _Recorder(gym.Wrapper):
    def __init__(self, env: gym.Env, write: Callable[[np.ndarray], None]) -> None:
        super().__init__(env)
        self._write = write

    def reset(self, **kwargs: Any) -> tuple[object, dict[str, object]]:
        result = self.env.reset(**kwargs)
        self._write(_frame(self.env))
        return result

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        result = self.env.step(action)
        self._write(_frame(self.env))
        return result


def _frame(env: gym.Env) -> np.ndarray:
    frame = np.asarray(env.render())
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype.kind not in "iu":
        raise UsageError('with render_mode="rgb_array", its render must return an RGB image.')
    return np.ascontiguousarray(frame[..., :3], np.uint8)


def _prefer_headless() -> None:
    """Nothing is shown, so no renderer should need a screen. The user's own choices stand."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        for library in ("EGL", "OSMesa"):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", library.lower())


@contextlib.contextmanager
def _rendering(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # they only announce the error
            yield
    except gym.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"Rendering {name} needs another package: {error}") from error
    except Exception as error:  # each renderer has error types of its own
        cause = str(error) if isinstance(error, SymrlError) else f"{error!r:.300}."
        if any(word in cause.lower() for word in ("opengl", "glfw", "egl", "osmesa")):
            cause += " Without a display, MuJoCo needs the system's EGL or OSMesa library."
        raise UsageError(f"Cannot record {name}: {cause}") from error


@contextlib.contextmanager
def _encoder(
    path: Path, size: tuple[int, int], fps: float
) -> Iterator[Callable[[np.ndarray], None]]:
    """Writes under another name first, so that a failure leaves an earlier video whole."""
    ffmpeg = checks.optional_module("imageio_ffmpeg", extra="video")
    format = path.suffix.lower()[1:]
    codec, pixels, filters = {
        "gif": ("gif", "pal8", f"fps={min(fps, _MAX_GIF_FPS)},{_PALETTE}"),
        "mp4": ("libx264", "yuv420p", "pad=ceil(iw/2)*2:ceil(ih/2)*2"),  # it needs even sides
    }[format]
    partial = path.absolute().with_name(path.name + files.PARTIAL)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(b"")
    frames = ffmpeg.write_frames(
        str(partial),
        size,
        fps=fps,
        codec=codec,
        pix_fmt_out=pixels,
        quality=6,
        macro_block_size=1,
        ffmpeg_log_level="error",
        output_params=["-vf", filters, "-f", format],
    )

    def write(frame: np.ndarray) -> None:
        if frame.shape[1::-1] != size:
            raise UsageError(f"The frames changed size, from {size} to {frame.shape[1::-1]}.")
        try:
            frames.send(frame)
        except OSError as error:
            raise StorageError(f"Cannot write {path}: ffmpeg stopped. Is the disk full?") from error

    try:
        with contextlib.closing(frames):
            frames.send(None)
            yield write
        with files.writing(path):
            if not partial.stat().st_size:
                raise StorageError(f"Cannot write {path}: ffmpeg wrote nothing.")
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
