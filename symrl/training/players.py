"""`Player`: greedy acting through an episode."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from symrl.utils.types import Observation

Act = Callable[..., tuple[np.ndarray, np.ndarray | None]]


class Player:
    """Gives greedy actions, and carries what a recurrent policy remembers in `state`.

    It takes one observation, or batches with a row for each environment, and always uses the
    policy's latest weights.
    """

    def __init__(self, act: Act) -> None:
        self._act = act
        self.state: np.ndarray | None = None

    @classmethod
    def of(cls, predict: Callable[..., np.ndarray]) -> "Player":
        """One with nothing to remember."""
        return cls(lambda obs, state, **mask: (predict(obs, **mask), None))

    def __call__(self, obs: Observation, mask: ArrayLike | None = None) -> np.ndarray:
        """Returns the action for `env.step`. `obs` and `mask` are as for `agent.predict`."""
        action, self.state = self._act(obs, self.state, **({} if mask is None else {"mask": mask}))
        return action

    def reset(self, env: int | None = None) -> None:
        """Begins an episode; for batches, in the row `env` or in all."""
        if env is not None and self.state is not None and self.state.ndim == 2:
            self.state[env] = 0
        else:
            self.state = None


def player_of(agent: object) -> Player:
    """The agent's own, or else one round its `predict`."""
    own = getattr(agent, "player", None)
    if callable(own) and isinstance(player := own(), Player):
        return player
    return Player.of(agent.predict)  # type: ignore[attr-defined]
