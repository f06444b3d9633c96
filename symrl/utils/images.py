"""Which leaves of an observation are images, and how their axes are ordered."""

import gymnasium as gym
import numpy as np

from symrl.errors import InvalidInputError
from symrl.utils import checks
from symrl.utils.fields import Field
from symrl.utils.spaces import ObservationFormat
from symrl.utils.types import ENCODERS

_LEAST_SIDE = 10  # below it, a stack of vectors is as likely as a picture


def sides(shape: tuple[int, ...]) -> tuple[int, int]:
    """The axes of height and width. A first of four is a stack; channels are the shorter end."""
    if len(shape) == 2:
        return 0, 1
    first = len(shape) - 3
    return (first + 1, first + 2) if shape[first] < shape[-1] else (first, first + 1)


def image_leaves(space: gym.Space, encoder: str) -> tuple[int, ...]:
    """The places of the leaves that `encoder` sends through convolutions."""
    encoder, fields = checks.choice("encoder", encoder, ENCODERS), ObservationFormat(space).fields
    grids = [i for i, x in enumerate(fields) if 2 <= len(x.shape) <= 4 and not x.one_hot]
    if encoder == "cnn" and not grids:
        raise InvalidInputError(f'encoder="cnn" needs an array of 2 to 4 axes, got {space}.')
    if encoder == "auto":
        return tuple(i for i in grids if _looks_like_pixels(fields[i]))
    return tuple(grids) if encoder == "cnn" else ()


def brightest(field: Field) -> float:
    """What pixels are divided by."""
    high = float(np.max(getattr(field.space, "high", 1)))
    return high if 1 < high < 2**16 else 1.0


def _looks_like_pixels(field: Field) -> bool:
    if min(field.shape[axis] for axis in sides(field.shape)) < _LEAST_SIDE:
        return False
    if field.counts is not None or field.dtype in (np.uint8, np.bool_):
        return True
    return bool((field.space.low == 0).all()) and field.space.high.max() in (1, 255)
