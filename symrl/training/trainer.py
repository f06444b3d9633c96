"""`Trainer`: the training loop for any object with four methods."""

from typing import Any

import numpy as np

from symrl.basics import checks
from symrl.basics.spaces import ObservationFormat
from symrl.errors import InvalidInputError
from symrl.experience.environments.local import open_collector
from symrl.experience.environments.sources import Environment, EnvSource
from symrl.experience.exploration.explorers import Choice
from symrl.experience.transitions import Transitions
from symrl.storage.files import PathLike
from symrl.training.evaluation import Evaluation
from symrl.training.loop import Loop
from symrl.training.protocol import AgentProtocol, Trainee
from symrl.training.reporting import Callbacks, Request
from symrl.training.watchers import Watcher


class Trainer(Loop):
    """Trains any object that fits `AgentProtocol`. `steps` counts its environment steps.

    `env` is an id, an Env, a VectorEnv, or a function that makes an Env.
    """

    def __init__(
        self, agent: AgentProtocol, env: Environment, *, n_envs: int = 1, seed: int | None = 0
    ) -> None:
        if not isinstance(agent, AgentProtocol):
            raise InvalidInputError(
                f"An agent needs sample, observe, learn and predict; got {agent!r:.80}."
            )
        super().__init__(EnvSource(env), seed)
        self.agent: Any = agent
        self._n_envs = checks.integer("n_envs", n_envs, at_most=4096)
        if self._n_envs != 1 and self.source.fixed_count not in (None, self._n_envs):
            raise InvalidInputError(f"n_envs is {n_envs}, but env holds {self.source.fixed_count}.")
        self._format = ObservationFormat(self.source.spec.observation_space)

    def train(
        self,
        steps: int,
        *,
        run_dir: PathLike | None = None,
        eval_env: Environment | None = None,
        callbacks: Callbacks = (),
        on_step: Watcher | None = None,
        on_episode: Watcher | None = None,
        **options: object,
    ) -> None:
        """Runs `steps` more environment steps. `options` are the fields of `RunOptions`."""
        request = Request(run_dir, eval_env, callbacks, options, on_step, on_episode)
        self.run(self._trainee(), steps, request)

    def evaluate(
        self, episodes: int = 10, *, seed: int | None = 0, env: Environment | None = None
    ) -> Evaluation:
        """Plays greedy episodes in `env`, or in a new copy of the training environment."""
        return self.assess(self._trainee(), episodes, seed, env)

    def _trainee(self) -> Trainee:
        agent = self.agent
        end_episode = getattr(agent, "end_episode", lambda *env: None)
        return Trainee(
            agent,
            lambda: open_collector(self.source, self._n_envs, self._seed, np.float32),
            self._choose,
            self._record,
            agent.learn,
            lambda env: end_episode() if env is None else end_episode(env),
            (lambda path, replay: agent.save(path)) if hasattr(agent, "save") else None,
            lambda run, *_: f"Restore the agent from the newest checkpoint in {run} to go on.",
        )

    def _choose(self, leaves: list[np.ndarray]) -> Choice:
        batch = self._format.join([leaf.copy() for leaf in leaves])
        actions = checks.finite("The agent's actions", self.agent.sample(batch))
        shape = (len(leaves[0]), *(self.source.spec.action_space.shape or ()))
        if actions.shape != shape:
            raise InvalidInputError(f"sample must return shape {shape}, got {actions.shape}.")
        return actions, actions, {}

    def _record(self, steps: Transitions) -> None:
        for env, step in steps.each(self._format):
            truncated = step["is_last"] and not step["terminated"]
            values = (step[key] for key in ("obs", "action", "reward", "next_obs", "terminated"))
            self.agent.observe(*values, truncated, worker=env)
            self.steps += 1
