"""Names for the kinds of value that cross every package."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

from numpy.typing import ArrayLike

Observation: TypeAlias = "ArrayLike | Mapping[str, Observation] | tuple[Observation, ...]"
"""One observation or a batch: an array, or dicts and tuples of arrays as the space has them."""
State = dict[str, Any]
"""What a checkpoint can hold: dicts, lists, JSON scalars and numeric arrays."""
Metrics = dict[str, float]


@runtime_checkable
class Stateful(Protocol):
    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


ENCODERS = ("auto", "flat", "cnn")
MAX_ENVS = 2**20
