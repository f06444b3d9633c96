"""What the training loop asks of an agent."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class AgentProtocol(Protocol):
    """Any object with these methods can be trained by a `Trainer`.

    If it also has `end_episode(worker=None)`, that is called when episodes are interrupted. If it
    has `save(path)`, runs keep checkpoints and the best policy.
    """

    def sample(self, obs: Any) -> Any:
        """Exploring actions for a batch that has one row for each environment."""

    def observe(
        self,
        obs: Any,
        action: Any,
        reward: float,
        next_obs: Any,
        terminated: bool,
        truncated: bool,
        *,
        worker: int = 0,
    ) -> None:
        """Takes one transition of environment number `worker`."""

    def learn(self) -> Mapping[str, float] | None:
        """Makes the updates that are due, if any, and returns their metrics."""

    def predict(self, obs: Any) -> Any:
        """The greedy action for one observation."""
