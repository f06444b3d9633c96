"""Writes videos. Each frame is encoded as it comes, so a long one takes no memory."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import numpy as np

from symrl.checkpoint import files
from symrl.errors import InvalidInputError, StorageError, UsageError
from symrl.utils import checks

Encoder = Generator[None, np.ndarray, None]


def checked(path: files.PathLike) -> Path:
    path = files.as_path(path)
    if path.suffix.lower() not in _ENCODERS:
        raise InvalidInputError(f"The name of a video must end in .mp4 or .gif, got {path}.")
    checks.optional_module(_ENCODERS[path.suffix.lower()][1], extra="video")
    return path


@contextlib.contextmanager
def writing(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Takes RGB frames of bytes. A failure leaves an earlier video whole."""
    partial = path.absolute().with_name(path.name + files.PARTIAL)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(b"")
    encoder, sizes = _ENCODERS[path.suffix.lower()][0](partial, fps), set()

    def write(frame: np.ndarray) -> None:
        sizes.add(frame.shape[:2])
        if len(sizes) > 1:
            raise UsageError(f"The frames differ in size: {' and '.join(map(str, sizes))}.")
        with files.writing(path):
            encoder.send(frame)

    try:
        with contextlib.closing(encoder):
            next(encoder)
            yield write
        with files.writing(path):
            if not partial.stat().st_size:
                raise StorageError(f"Cannot write {path}: the encoder wrote nothing.")
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _gif(path: Path, fps: float) -> Encoder:
    """Pillow's own `save` would hold all frames."""
    from PIL import GifImagePlugin, Image, ImageChops

    image = Image.fromarray((yield))
    count, shown, last = 0, 0, None
    with path.open("wb") as file:
        file.writelines(GifImagePlugin.getheader(image.quantize(), info={"loop": 0})[0])
        with contextlib.suppress(GeneratorExit):
            while True:
                count += 1
                # In hundredths of a second. Browsers stretch a delay of 1, so frames are skipped.
                delay = max(round(100 * count / fps), 2) - shown
                if delay >= 2:
                    whole = (0, 0, *image.size)
                    box = (last and ImageChops.difference(image, last).getbbox()) or whole
                    patch = image.crop(box).quantize()
                    options = {"duration": 10 * delay, "include_color_table": True}
                    file.writelines(GifImagePlugin.getdata(patch, box[:2], **options))
                    shown, last = shown + delay, image
                image = Image.fromarray((yield))
        file.write(b";")


def _mp4(path: Path, fps: float) -> Encoder:
    import imageio_ffmpeg

    frame = yield
    even_sides = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]  # which the codec needs
    frames = imageio_ffmpeg.write_frames(
        str(path),
        frame.shape[1::-1],
        fps=fps,
        codec="libx264",
        quality=6,
        macro_block_size=1,
        ffmpeg_log_level="error",
        output_params=[*even_sides, "-f", "mp4"],
    )
    with contextlib.closing(frames):
        frames.send(None)
        while True:
            try:
                frames.send(frame)
            except OSError as error:
                raise OSError("ffmpeg stopped. Is the disk full?") from error
            frame = yield


_ENCODERS = {".gif": (_gif, "PIL"), ".mp4": (_mp4, "imageio_ffmpeg")}
