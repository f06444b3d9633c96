"""Policy gradients with parameter-based exploration (Sehnke et al., 2010)."""

import math

import numpy as np

from symrl import search
from symrl.agents.base.agent import Agent
from symrl.agents.base.batches import Batch, take
from symrl.agents.base.builder import Builder
from symrl.agents.base.cloning import cloning_loss
from symrl.compiler.frontend.tracing import divergence
from symrl.configs import PGPEConfig
from symrl.errors import InvalidInputError, UsageError
from symrl.executors import Executor
from symrl.executors.compiled import compile
from symrl.experience.exploration.explorers import ParameterExplorer
from symrl.experience.transitions import Transitions
from symrl.graphs import Graph
from symrl.graphs.initializers import constant
from symrl.training.evaluation import MAX_EPISODE_STEPS
from symrl.updaters import Adam, Updater
from symrl.utils import checks
from symrl.utils.seeds import derive
from symrl.utils.types import Metrics, Stateful

_MAX_LOG_STD = 40  # beyond this, the products of drawn weights overflow float32
_TOLERANCE = 0.02  # of the cloning loss, for the draws round a cloned policy
_ENDLESS = 'PGPE learns only when episodes end. If they never do, pass wrappers=["TimeLimit(1000)"]'


class PGPE(Agent):
    """Policy gradients with parameter-based exploration (Sehnke et al., 2010).

    It plays each episode greedily with parameters drawn from the distribution `search`, and moves
    that distribution. The policy's own parameters are the mean of the search.
    """

    config_type = PGPEConfig
    config: PGPEConfig

    def build(self, builder: Builder) -> None:
        config, space = self.config, self.spec.action_space
        super().build(builder)
        graph = self.policy.graph
        if (graph.has_penalties or graph.adjusted) and not builder.is_loading:
            raise InvalidInputError(
                "PGPE never runs the policy in training mode, so regularisers and batch norm's "
                "statistics would have no effect. Give it a network without them."
            )
        mean, std = self.policy.get_parameters_flat(), config.initial_std
        self.search = {
            "fixed": lambda: search.FixedSearch(mean, std**2),
            "diagonal": lambda: search.DiagonalSearch(mean, std),
            "cholesky": lambda: search.CholeskySearch(mean, std**2),
        }[config.covariance]()
        scores = 32 * config.episodes_per_update * self.search.parameters_size
        checks.fits_in_memory("The scores of one update", scores, "Lower episodes_per_update.")
        self._explorer = ParameterExplorer(space, builder.keep("search", self.search))
        builder.explore(self._explorer)
        self._running: list[tuple[int, float, int]] = []
        """Each environment, with its discounted return and length so far."""
        self._finished: list[tuple[np.ndarray, float]] = []
        self._waited = 0
        builder.remember("_running", "_finished", "_waited", "_scale")

        # The policy's updater moves the mean, and one of our own the spread.
        spread = np.append(self.search.get_parameters()[mean.size :], 0)  # never empty
        graph = Graph(
            lambda p, x: x * p.get("spread", spread.shape, constant(spread)),
            {"x": (1,)},
            dtype=float,
        )
        self._spread = builder.keep("spread", Executor(graph))
        self._spread_updater = builder.keep("spread_updater", Updater(Adam()))
        self._spread_updater.bind(self._spread.params)
        builder.follow_rate(self._spread_updater, "policy_lr")
        self._move_mean = builder.compile("mean", lambda ctx, slope: self.policy.descend(slope))

    @property
    def _scale(self) -> float:
        """The factor on the search's deviations and on the steps of its mean."""
        return self._explorer.scale

    @_scale.setter
    def _scale(self, scale: float) -> None:
        self._explorer.scale = scale

    def _start_from_policy(self, demonstrations: Batch) -> None:
        """Narrows the search until its draws act much as the clone does."""
        super()._start_from_policy(demonstrations)
        self._running, self._finished = [], []
        generator = np.random.default_rng(derive(self.config.seed, "narrowing"))
        shown = take(demonstrations, generator.integers(len(demonstrations["action"]), size=256))
        trial = self.policy.clone()
        self.search.mean = mean = trial.get_parameters_flat().astype(float)
        offsets = [self.search.sample(generator) - mean for _ in range(16)]
        measure = compile(
            lambda ctx, batch: cloning_loss(trial, batch),
            backend=self.config.backend,
            threads=self.config.threads,
        )

        def loss_at(offset: np.ndarray) -> float:
            trial.set_parameters_flat(mean + offset)
            return float(measure(shown))

        allowed, self._scale = loss_at(0 * mean) + _TOLERANCE, 1.0
        while np.mean([loss_at(self._scale * x) for x in offsets]) > allowed:
            self._scale /= 2

    def take_steps(self, steps: Transitions) -> None:
        running = {env: (total, length) for env, total, length in self._running}
        for env, step in steps.each(self.policy.observation_format):
            total, length = running.pop(env, (0.0, 0))
            self._waited += 1
            total += self.config.gamma**length * step["reward"]
            if step["is_last"]:
                self._finished.append((step["action"], total))
                self._waited = 0
            else:
                running[env] = total, length + 1
        if self.policy.normalizer is not None:
            self.policy.normalizer.observe_rows(np.ones(len(steps), bool), *steps.obs)
        self._running = [(env, *sums) for env, sums in running.items()]
        if self._waited >= MAX_EPISODE_STEPS * max(len(running), 1):
            waited, self._waited = self._waited, 0
            raise UsageError(f"No episode has ended in {waited:,} steps. {_ENDLESS}.")

    def waits_for(self) -> str:
        return f"it needs episodes_per_update={self.config.episodes_per_update}. {_ENDLESS}"

    def cut_episodes(self, env: int | None) -> None:
        """An unfinished episode has no return, so it is dropped."""
        self._running = [row for row in self._running if env not in (None, row[0])]

    def is_due(self) -> bool:
        return len(self._finished) >= self.config.episodes_per_update

    def learn_due(self, limit: int | None) -> Metrics:
        scores, returns = map(np.array, zip(*self._finished, strict=True))
        self._finished = []

        # The baseline of each component is the one that minimises its variance.
        squares = scores**2
        baseline = returns @ squares / np.maximum(squares.sum(axis=0), 1e-300)
        gradient = (scores * (returns[:, None] - baseline)).mean(axis=0) / self.reward_scale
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
        mean = policy.get_parameters_flat()
        self._move_mean(-gradient[:size])
        if self._scale != 1:
            policy.set_parameters_flat(mean + self._scale * (policy.get_parameters_flat() - mean))
        self.search.set_parameters(
            np.append(policy.get_parameters_flat(), self._spread.params["spread"][:-1])
        )

    def worker_steps(self) -> int:
        """Short episodes get short blocks, or one distribution's draws would feed many updates."""
        config = self.config
        missing = config.episodes_per_update - len(self._finished)
        expected = missing * (self.steps + 1) / (self._trainer.episodes + 1) / config.n_envs
        return min(max(math.ceil(expected), 1), super().worker_steps())

    def prepare_learning(self) -> None:
        parts: list[Stateful] = [self.policy, self._spread, self._spread_updater, self.search]
        states = [part.get_state() for part in parts]
        self._ascend(np.zeros(self.search.parameters_size))
        for part, state in zip(parts, states, strict=True):
            part.set_state(state)
