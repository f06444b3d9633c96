"""What the trainer asks of an agent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from symrl.envs.sources import EnvSource
from symrl.errors import InvalidInputError
from symrl.experience.collectors.base import Collector
from symrl.experience.collectors.single import open_collector
from symrl.experience.masks import Mask
from symrl.experience.slots import StepSpec
from symrl.training.counts import Counts
from symrl.utils import checks
from symrl.utils.types import Observation


@runtime_checkable
class AgentProtocol(Protocol):
    """Any object with these methods can be trained by a `Trainer`.

    If it also has `end_episode(worker=None)`, that is called when episodes are interrupted. If it
    has `save(path)`, runs keep checkpoints and the best policy.
    """

    def sample(self, obs: Observation) -> ArrayLike:
        """Returns exploring actions, `(N, *action_shape)`, for a row of `obs` per environment."""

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
        """Takes one transition of environment number `worker`, without a batch axis."""

    def learn(self) -> Mapping[str, float] | None:
        """Makes the updates that are due, if any, and returns their metrics."""

    def predict(self, obs: Observation) -> ArrayLike:
        """Returns the greedy action for the one observation `obs`."""


class Driver:
    """Does an agent's side of each step. This one knows the agent only by `AgentProtocol`."""

    can_be_native = False
    mask: Mask | None = None
    """The form of the action masks that `predict` needs."""

    def __init__(self, agent: AgentProtocol, counts: Counts) -> None:
        self.agent, self.counts = agent, counts
        self.can_save = hasattr(agent, "save")
        self._metrics: Mapping[str, float] = {}

    def open(self, source: EnvSource, n_envs: int, seed: int) -> Collector:
        """The environments, whose slots it works on from now on."""
        self._collector = open_collector(source, n_envs, seed, np.float32, StepSpec())
        return self._collector

    def catch_up(self) -> None:
        """Takes note of what others may have done to the agent."""

    def act(self) -> None:
        (slots := self._collector.slots).look()
        chosen = self.agent.sample(slots.format.join(slots.seen()))
        self._actions = checks.finite("The agent's actions", slots.action_field.flat(chosen))
        if (shape := self._actions.shape) != slots.action.shape:
            raise InvalidInputError(f"sample must return shape {slots.action.shape}, got {shape}.")
        slots.choose(self._actions, self._actions)

    def observe(self) -> None:
        (slots := self._collector.slots).accept()
        for env, step in slots.steps().present().each(slots.format):
            outcome = (step[key] for key in ("reward", "next_obs", "terminated"))
            truncated = step["is_last"] and not step["terminated"]
            action = self._actions[env]
            action = slots.action_field.nested(action) if self._collector.is_mixed else action
            self.agent.observe(step["obs"], action, *outcome, truncated, worker=env)  # type: ignore[misc]
            self.counts.steps += 1
        slots.is_pending.set(False)

    def learn(self) -> None:
        self._metrics = self.agent.learn() or self._metrics

    def advance(self) -> None:
        """All that lies between two steps of the environments, while no episode ends."""
        self.observe()
        self.learn()
        self.act()

    def take_metrics(self) -> Mapping[str, float]:
        """Those of the latest update, if there has been one since the last call."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    def end_episode(self, env: int | None) -> None:
        if end_episode := getattr(self.agent, "end_episode", None):
            end_episode(*[] if env is None else [env])

    def taken(self, stored: ArrayLike) -> ArrayLike | None:
        """The action that the environment got, given the one that was stored."""
        return self._collector.slots.action_field.nested(np.asarray(stored))

    def save(self, path: Path, replay: bool) -> None:
        self.agent.save(path)  # type: ignore[attr-defined]

    def advise(self, run_dir: str, remaining: int, eval_env: object) -> str:
        """How to resume."""
        return f"Restore the agent from the newest checkpoint in {run_dir} to go on."

    def describe(self) -> str:
        """A line that says what was built."""
        return ""
