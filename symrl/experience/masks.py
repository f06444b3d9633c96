"""Action masks: which choices an environment allows at a step."""

from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError
from symrl.utils.fields import Field

MASK, NEXT_MASK = "action_mask", "next_action_mask"


class Mask(Field):
    """A 1 for each allowed choice, one component after another; a binary one has two choices.

    The mask after a step may allow nothing, as at an episode's end, and then counts as all ones.
    """

    def __init__(self, action_space: spaces.Space, name: str = MASK) -> None:
        self.action = Field("action", action_space)
        if self.action.counts is None:
            raise InvalidInputError(
                "Action masks need Discrete, MultiDiscrete or MultiBinary actions, got "
                f"{action_space}."
            )
        super().__init__(name, spaces.MultiBinary(int(self.action.counts.sum())))
        self._firsts = np.cumsum(self.action.counts) - self.action.counts
        self._shapes = [(count,) for count in self.action.counts.tolist()]
        if self.action.size > 1 or isinstance(action_space, spaces.MultiBinary):
            self.hint = f" It has an entry for each choice of each component of {action_space}."

    def one(self, value: object) -> np.ndarray:
        """Also takes a mask for each component."""
        is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 1
        parts = [*cast(Iterable[ArrayLike], value)] if is_list else []
        if len(parts) == self.action.size and [*map(np.shape, parts)] == self._shapes:
            value = np.concatenate(parts)
        return super().one(value)

    def allows(self, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Whether each row's mask allows its action, `(B,)`."""
        places = actions.reshape(len(masks), -1) - self.action.start + self._firsts
        return np.take_along_axis(masks, places, axis=1).min(axis=1) > 0

    def best(self, scores: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """For each row, the allowed action with the highest scores, which must not be negative."""
        action, scores = self.action, (1 + scores) * masks
        spans = zip(self._firsts.tolist(), action.counts.tolist(), strict=True)
        best = [scores[:, first : first + count].argmax(1) for first, count in spans]
        return (np.stack(best, 1) + action.start).reshape(-1, *action.shape).astype(action.dtype)

    def completed(self, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With all allowed in any component that allowed nothing; and which rows had one."""
        spans = zip(self._firsts.tolist(), self.action.counts.tolist(), strict=True)
        parts = [masks[:, first : first + count] != 0 for first, count in spans]
        are_empty = [~part.any(1)[:, None] for part in parts]
        completed = np.concatenate([*map(np.bitwise_or, parts, are_empty)], axis=1)
        return completed, np.concatenate(are_empty, axis=1).sum(1) > 0

    def _converted(self, value: np.ndarray, copy: bool) -> np.ndarray:
        masks = super()._converted(value, copy)
        has_choice = np.maximum.reduceat(masks, self._firsts, axis=-1)
        if has_choice.all():
            return masks
        if self.name == NEXT_MASK:
            return masks | np.repeat(1 - has_choice, self.action.counts, axis=-1)
        part = f" in component {np.argwhere(has_choice == 0)[0, -1]}" * (self.action.size > 1)
        raise InvalidInputError(f"{self.name} allows no action{part}.")

    def _misfit(self, value: np.ndarray) -> InvalidInputError:
        return InvalidInputError(f"{self.name} must hold only 0 and 1, got {value!s:.80}.")


def mask_within(holder: object) -> object:
    """The mask that a Dict observation or an `info` carries, if any."""
    return holder.get(MASK) if isinstance(holder, Mapping) else None
