"""What agents ask of a replay or a noise of your own."""

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import ArrayLike

from symrl.errors import InvalidInputError


class ReplayProtocol(Protocol):
    """What an agent needs of a replay of yours: `add`, `sample` and a length.

    Agents also use these methods of `ReplayBuffer` where it has them: `reserve` and `end_episode`;
    `update_priorities`, if batches have `index` and `weight`; and `get_state` with `set_state`,
    without which a checkpoint does not hold it.
    """

    def add(self, step: Mapping[str, Any], worker: int = 0, /) -> None:
        """Stores the next step of environment number `worker`.

        `step` has `obs`, `action`, `reward`, `next_obs`, `terminated`, `is_last` and the extras.
        """

    def sample(self, batch_size: int, *, blocks: int, gamma: float, n_step: int) -> dict[str, Any]:
        """Draws minibatches, with the arguments of `ReplayBuffer.sample`.

        Returns:
            `obs`, `action`, `reward`, `next_obs`, `discount` and the extras, each
            `(blocks, batch_size, ...)`.
        """

    def __len__(self) -> int: ...


class NoiseProtocol(Protocol):
    """What an agent needs of an exploration noise of yours.

    Agents also use its `sigma`, `reseed`, `get_state` and `set_state`, if it has them.
    """

    def sample(self, shape: tuple[int, ...], /) -> ArrayLike:
        """Returns the next values in half action ranges. `shape` is `(N, *action_shape)`."""

    def reset(self, worker: int | None = None, /) -> None:
        """Begins an episode in environment number `worker`, or in all."""


def require_methods(name: str, part: object, protocol: type) -> None:
    """Unlike `isinstance`, this sees the methods that a wrapper passes on."""
    methods = [key for key in vars(protocol) if not key.startswith("_") or key == "__len__"]
    if not all(hasattr(part, method) for method in methods):
        raise InvalidInputError(f"{name} needs {', '.join(methods)}; got {part!r:.80}.")
