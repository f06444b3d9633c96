"""Action masks: which choices an environment allows at a step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError
from symrl.utils import nests
from symrl.utils.actions import action_field
from symrl.utils.fields import Field
from symrl.utils.spaces import ObservationFormat

MASK, NEXT_MASK = "action_mask", "next_action_mask"


class Mask(Field):
    """A 1 for each allowed choice, one component after another; a binary one has two choices.

    The mask after a step may allow nothing, as at an episode's end, and then counts as all ones.
    """

    def __init__(self, action_space: spaces.Space, name: str = MASK) -> None:
        self.action_space, whole = action_space, action_field(action_space)
        self.action: Field = getattr(whole, "choices", None) or whole
        """The discrete components, which are the last of an action."""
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
        format = ObservationFormat(action_space)
        pairs = zip(format.paths, format.fields, strict=True)
        self.parts = {x: Mask(f.space, name) for x, f in pairs if x and not f.is_float}
        """For mixed actions, the mask of each discrete part, by its path."""
        self._is_sorted = [*self.parts] == [x for x in _declared(action_space) if x in self.parts]

    def one(self, value: object) -> np.ndarray:
        """Also takes a mask for each component, or one nested as mixed actions are."""
        if self.parts and isinstance(value, Mapping | tuple):
            return np.concatenate(
                [own.one(x) for own, x in self.parted(value, lambda own: own.blank(()))]
            )
        is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 1
        parts = [*cast(Iterable[ArrayLike], value)] if is_list else []
        if len(parts) == self.action.size and [*map(np.shape, parts)] == self._shapes:
            value = np.concatenate(parts)
        return super().one(value)

    def from_env(self, value: object) -> np.ndarray:
        """As `one`, where the order of a flat mask is the environment's own."""
        if not (self._is_sorted or isinstance(value, Mapping | tuple)):
            raise InvalidInputError(
                f"The keys of {self.action_space} are not sorted, so the order of a flat "
                f"{self.name} is unclear. Give a dict with a mask for each discrete part."
            )
        return self.one(value)

    def batch(self, value: object, rows: int | None = None) -> np.ndarray:
        if self.parts and isinstance(value, Mapping | tuple):
            given = [x for x in nests.flatten(value) if x is not None]
            found = self.parted(value, lambda own: own.blank((len(given[0]),)))
            value = np.concatenate([own.batch(x) for own, x in found], axis=1)
        return super().batch(value, rows)

    def parted(self, nest: object, blank: Callable[["Mask"], object]) -> list[tuple["Mask", Any]]:
        """Each discrete part's field and mask. None allows all, as in Gymnasium."""
        try:
            found = [(own, nests.pick(nest, path)) for path, own in self.parts.items()]
        except (LookupError, TypeError):
            wanted = ", ".join(map(nests.label, self.parts))
            raise InvalidInputError(
                f"{self.name} needs a mask or None for each of {wanted}; got {nest!r:.80}."
            ) from None
        return [(own, blank(own) if mask is None else mask) for own, mask in found]

    def _blank(self) -> np.ndarray:
        return np.ones(self.shape)

    def allows(self, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Whether each row's mask allows its action, `(B,)`."""
        choices = actions.reshape(len(masks), -1)[:, -self.action.size :].astype(np.int64)
        places = choices - self.action.start + self._firsts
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


def _declared(space: spaces.Space, path: nests.Path = ()) -> Iterator[nests.Path]:
    """The paths of its leaves, in the order in which the user wrote them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _declared(child, (*path, key))
    else:
        yield path


def mask_within(holder: object) -> object:
    """The mask that a Dict observation or an `info` carries, if any."""
    return holder.get(MASK) if isinstance(holder, Mapping) else None
