"""Policy gradients with parameter-based exploration (Sehnke et al., 2010)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from symrl import checks, search
from symrl.agents.agent import Agent
from symrl.agents.assembly import Assembly
from symrl.compiler.tracing import divergence
from symrl.configs import PGPEConfig
from symrl.executors import Context, Executor
from symrl.experience.explorers import Actor, ParameterExplorer
from symrl.graphs import Graph
from symrl.graphs.initializers import constant
from symrl.policies import CategoricalMLPPolicy, DeterministicMLPPolicy, GaussianMLPPolicy, Policy
from symrl.spaces import ActionBounds, is_continuous
from symrl.updaters import Adam, Updater

_MAX_LOG_STD = 40  # beyond this, the products of drawn weights overflow float32


class PGPE(Agent):
    """Plays each episode greedily with parameters drawn from `search`, and moves that distribution.

    The policy's own parameters are the mean of the search. Keywords are the fields of
    `symrl.configs.PGPEConfig`, and the part `policy`.
    """

    config_type = PGPEConfig
    _part_names = ("policy",)

    def _build(self, assembly: Assembly) -> None:
        config, space = self.config, self.spec.action_space
        default: Any = CategoricalMLPPolicy
        if is_continuous(space):
            is_bounded = ActionBounds(space, float).is_bounded  # type: ignore[arg-type]
            default = DeterministicMLPPolicy if is_bounded else GaussianMLPPolicy
        self.policy = assembly.part("policy", Policy, default)
        mean, std = self.policy.get_parameters_flat(), config.initial_std
        self.search = {
            "fixed": lambda: search.FixedSearch(mean, std**2),
            "diagonal": lambda: search.DiagonalSearch(mean, std),
            "cholesky": lambda: search.CholeskySearch(mean, std**2),
        }[config.covariance]()
        scores = 32 * config.episodes_per_update * self.search.parameters_size
        checks.fits_in_memory("The scores of one update", scores, "Lower episodes_per_update.")
        self._explorer = ParameterExplorer(space, assembly.seed("explore"), self.search)
        self._running: dict[int, tuple[float, int]] = {}
        """Each environment's discounted return and length so far."""
        self._finished: list[tuple[np.ndarray, float]] = []

        # The policy's updater moves the mean, and one of our own the spread.
        spread = np.append(self.search.get_parameters()[mean.size :], 0)  # never empty
        graph = Graph(
            lambda p, x: x * p.get("spread", spread.shape, constant(spread)),
            {"x": (1,)},
            dtype=float,
        )
        self._spread, self._spread_updater = Executor(graph), Updater(Adam(config.policy_lr))
        self._spread_updater._bind(self._spread.params)
        self._move_mean = self._compile(self._descend)

    def _learn_due(self, limit: int | None) -> dict[str, float]:
        if len(self._finished) < self.config.episodes_per_update:
            return {}
        scores, returns = map(np.array, zip(*self._finished, strict=True))
        self._finished = []

        # The baseline of each component is the one that minimises its variance.
        squares = scores**2
        baseline = returns @ squares / np.maximum(squares.sum(axis=0), 1e-300)
        gradient = (scores * (returns[:, None] - baseline)).mean(axis=0)
        self._ascend(gradient)
        self.updates += 1
        return {"search_return": float(returns.mean()), "search_entropy": self.search.entropy()}

    def _ascend(self, gradient: np.ndarray) -> None:
        policy, size = self.policy, self.policy.params.size
        before = self._spread.get_state(), self._spread_updater.get_state()
        self._spread_updater.apply({"spread": np.append(-gradient[size:], 0)}, self._spread.params)
        if abs(self._spread.params["spread"]).max() > _MAX_LOG_STD:
            self._spread.set_state(before[0])
            self._spread_updater.set_state(before[1])
            raise divergence("PGPE", "the spread of the search")
        self._move_mean(-gradient[:size])
        self.search.set_parameters(
            np.append(policy.get_parameters_flat(), self._spread.params["spread"][:-1])
        )

    def _descend(self, ctx: Context, gradient: tf.Tensor) -> None:
        policy = self.policy
        policy.updater.apply(policy.executor._gather(policy.params.named(gradient)), policy.params)

    def _block_steps(self) -> int:
        """Short episodes get short blocks, or one distribution's draws would feed many updates."""
        trainer, config = self._trainer, self.config
        missing = config.episodes_per_update - len(self._finished)
        expected = missing * (trainer.steps + 1) / (trainer.episodes + 1) / config.n_envs
        return min(max(math.ceil(expected), 1), super()._block_steps())

    def _actor(self, rows: int) -> Actor:
        return super()._actor(1)  # each environment has parameters of its own

    def _store(self, step: dict[str, Any], env: int) -> None:
        total, length = self._running.pop(env, (0.0, 0))
        total += self.config.gamma**length * step["reward"]
        if step["is_last"]:
            self._finished.append((step["action"], total))
        else:
            self._running[env] = total, length + 1
        if self.policy.normalizer is not None:
            self.policy.normalizer._take(step["obs"])

    def _cut(self, env: int | None) -> None:
        """An unfinished episode has no return, so it is dropped."""
        self._running = {i: sums for i, sums in self._running.items() if env not in (None, i)}

    def _prepare_learning(self) -> None:
        parts: list[Any] = [self.policy, self._spread, self._spread_updater, self.search]
        states = [part.get_state() for part in parts]
        self._ascend(np.zeros(self.search.parameters_size))
        for part, state in zip(parts, states, strict=True):
            part.set_state(state)

    def _stateful(self) -> dict[str, Any]:
        own = {
            "search": self.search,
            "spread": self._spread,
            "spread_updater": self._spread_updater,
        }
        return super()._stateful() | own

    def _get_progress(self) -> dict[str, Any]:
        running = [[env, *sums] for env, sums in self._running.items()]
        return {"running": running, "finished": self._finished}

    def _set_progress(self, state: Mapping[str, Any]) -> None:
        self._running = {env: (total, length) for env, total, length in state["running"]}
        self._finished = [(np.array(score), total) for score, total in state["finished"]]
