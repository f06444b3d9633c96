"""What the training loop asks of an agent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from symrl.basics.types import Observation
from symrl.experience.environments.collecting import Choose, Collector
from symrl.experience.masks import Mask
from symrl.experience.transitions import Transitions


@runtime_checkable
class AgentProtocol(Protocol):
    """Any object with these methods can be trained by a `Trainer`.

    If it also has `end_episode(worker=None)`, that is called when episodes are interrupted. If it
    has `save(path)`, runs keep checkpoints and the best policy.
    """

    def sample(self, obs: Observation) -> ArrayLike:
        """Exploring actions for a batch that has one row for each environment."""

    def observe(
        self,
        obs: Observation,
        action: ArrayLike,
        reward: float,
        next_obs: Observation,
        terminated: bool,
        truncated: bool,
        *,
        worker: int = 0,
    ) -> None:
        """Takes one transition of environment number `worker`."""

    def learn(self) -> Mapping[str, float] | None:
        """Makes the updates that are due, if any, and returns their metrics."""

    def predict(self, obs: Observation) -> ArrayLike:
        """The greedy action for one observation."""


@dataclass(frozen=True)
class Trainee:
    """All that the loop does with an agent. It is lent for one call, so the loop holds none."""

    agent: object
    """What callbacks receive, and evaluations play."""
    open: Callable[[], Collector]
    choose: Choose
    record: Callable[[Transitions], None]
    """Takes steps, and adds them to the loop's count."""
    learn: Callable[[], Mapping[str, float] | None]
    end_episode: Callable[[int | None], None]
    save: Callable[[Path, bool], None] | None
    """Writes a checkpoint, with or without the replay."""
    advise: Callable[[str, int, object], str]
    """How to resume, given the run directory, the remaining steps and `eval_env`."""
    mask: Mask | None = None
    """The form of the action masks that `predict` needs."""
    taken: Callable[[ArrayLike], ArrayLike | None] = np.array
    """The action that the environment got, given the one that was stored."""
    networks: Callable[[], str] = str
    """A line that says what was built."""


@dataclass(eq=False)
class Counts:
    """How far a run has come."""

    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
