"""What agents ask of a replay or a noise of your own."""

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError


class ReplayProtocol(Protocol):
    """A replay. Agents also use these methods of `ReplayBuffer` where it has them.

    `reserve` and `end_episode`; `update_priorities`, if batches have `index` and `weight`; and
    `get_state` with `set_state`, without which a checkpoint does not hold it.
    """

    def add(self, step: Mapping[str, Any], worker: int = 0, /) -> None:
        """Takes `obs`, `action`, `reward`, `next_obs`, `terminated`, `is_last` and the extras."""

    def sample(self, batch_size: int, *, blocks: int, gamma: float, n_step: int) -> dict[str, Any]:
        """`obs`, `action`, `reward`, `next_obs`, `discount` and the extras: `(blocks, B, ...)`."""

    def __len__(self) -> int: ...


class NoiseProtocol(Protocol):
    """Exploration noise. Agents also use `sigma`, `reseed`, `get_state` and `set_state`, if any."""

    def sample(self, shape: tuple[int, ...], /) -> ArrayLike:
        """The next values, `(environments, *action_shape)`, in half action ranges."""

    def reset(self, worker: int | None = None, /) -> None:
        """Begins an episode in one environment, or in all."""


def require_methods(name: str, part: object, protocol: type) -> None:
    """Unlike `isinstance`, this sees the methods that a wrapper passes on."""
    methods = [key for key in vars(protocol) if not key.startswith("_") or key == "__len__"]
    if not all(hasattr(part, method) for method in methods):
        raise InvalidInputError(f"{name} needs {', '.join(methods)}; got {part!r:.80}.")
