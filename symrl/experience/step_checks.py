"""What a step must hold, and the checks that turn one into values a replay can store."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symrl.errors import InvalidInputError
from symrl.utils import checks

Step = Mapping[str, Any]
Worker = int | str
LARGEST_REWARD = 3e38
_REALS = (float, int, np.floating)
# Keys that steps, batches or `learn` use for their own ends.
_TAKEN = (
    *("obs", "action", "reward", "next_obs", "terminated", "truncated", "is_first", "is_last"),
    *("discount", "weight", "index", "link", "worker", "reward_raw", "max_updates", "extras"),
    *("pdist", "advantage", "return", "info"),
)


def require(step: object, *keys: str) -> None:
    """Refuses anything but a dict with these keys."""
    if not isinstance(step, Mapping):
        raise InvalidInputError(f"Expected a dict with {', '.join(keys)}; got {step!r:.80}.")
    for key in keys:
        if key not in step:
            raise InvalidInputError(f"The key {key!r} is missing; got the keys {list(step)}.")


def check_extra_names(names: Sequence[str]) -> Sequence[str]:
    for place, name in enumerate(names):
        if not isinstance(name, str) or name in ("", *_TAKEN, *names[:place]):
            raise InvalidInputError(f"An extra needs a name of its own, not {name!r}.")
    return names


def worker_key(worker: object) -> Worker:
    """The worker as a plain int or str, which a checkpoint can hold."""
    if isinstance(worker, int | np.integer):
        return int(worker)
    if isinstance(worker, str):
        return str(worker)
    raise InvalidInputError(f"worker must be a whole number or a name, got {worker!r:.80}.")


def flag(name: str, value: object) -> bool:
    """One flag: a bool, 0 or 1, or an array that holds one of them."""
    if value is False or value is np.False_:
        return False
    if value is True or value is np.True_:
        return True
    array = np.asarray(value, object)
    if array.size != 1 or array.item() not in (0, 1):
        raise InvalidInputError(f"{name} must be True or False, got {value!r:.80}.")
    return bool(array.item())


def checked_outcome(
    reward: object, terminated: object, truncated: object
) -> tuple[float, bool, bool]:
    """`reward`, `terminated` and `is_last`, from what an environment returned."""
    terminated, truncated = flag("terminated", terminated), flag("truncated", truncated)
    return checked_reward(reward), terminated, terminated or truncated


def checked_reward(value: object) -> float:
    if not isinstance(value, _REALS):
        value = checks.array("reward", value)
        if value.size != 1:
            raise InvalidInputError(f"reward must be one number, got shape {value.shape}.")
        value = value.item()
    if not abs(value := float(value)) < LARGEST_REWARD:
        raise InvalidInputError(
            f"reward must be finite in float32, not NaN or infinity; got {value}."
        )
    return value


def flags(name: str, value: object, count: int) -> np.ndarray:
    """`count` flags as a bool array."""
    array = series(name, value, count)
    if array.dtype != bool and not ((array == 0) | (array == 1)).all():
        raise InvalidInputError(f"{name} must hold only True and False, or 0 and 1.")
    return array.astype(bool)


def series(name: str, value: object, count: int) -> np.ndarray:
    """One number for each of `count` steps, shaped `(count,)`."""
    array = checks.array(name, value)
    if array.shape not in ((count,), (count, 1)):
        raise InvalidInputError(f"{name} must have shape ({count},), got {array.shape}.")
    return array.reshape(count)


def length(name: str, value: object) -> int:
    """The number of steps in an array that has one row for each."""
    array = checks.array(name, value)
    if array.ndim == 0:
        raise InvalidInputError(f"{name} must have one row for each step, got {value!r:.80}.")
    return len(array)


def boundaries(step: Step) -> tuple[bool, bool, bool]:
    """Whether the step is its episode's first, whether it terminated, and whether it is last."""
    first, terminated = step.get("is_first", False), step.get("terminated", False)
    last, truncated = step.get("is_last", False), step.get("truncated", False)
    if "is_last" not in step and "truncated" not in step:
        require(step, "is_last")
    if first is terminated is last is truncated is False:
        return False, False, False
    terminated = flag("terminated", terminated)
    last = terminated | flag("is_last", last) | flag("truncated", truncated)
    return flag("is_first", first), terminated, last


def episode_ends(steps: Step, count: int) -> np.ndarray:
    """Which of `count` consecutive steps end an episode. The final one always does."""
    if "truncated" not in steps:
        require(steps, "is_last")
    ends = np.zeros(count, bool)
    for name in ("terminated", "is_last", "truncated"):
        if name in steps:
            ends |= flags(name, steps[name], count)
    if "is_first" in steps:
        ends[:-1] |= flags("is_first", steps["is_first"], count)[1:]
    ends[-1:] = True
    return ends
