"""`Trainer`: the loop between an agent and its environments."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import cast

import gymnasium as gym
import numpy as np

from symrl.checkpoint import files
from symrl.envs.inspection import Tripwire
from symrl.envs.levels import SharedSettings, lost_objects, without_objects
from symrl.envs.members import LocalMembers
from symrl.envs.scores import score_of
from symrl.envs.simulated import graph_within
from symrl.envs.sources import Environment, EnvSource, require_spec
from symrl.envs.statistics import Statistics, set_statistics
from symrl.envs.wrapper_stack import Env
from symrl.errors import DivergenceError, InvalidInputError, UsageError
from symrl.experience.collectors.base import Collector, Episode
from symrl.experience.collectors.graph import GraphCollector
from symrl.experience.transitions import Transitions
from symrl.training import evaluation
from symrl.training.counts import Counts
from symrl.training.driver import AgentProtocol, Driver
from symrl.training.interrupts import Interrupts
from symrl.training.native_driver import NativeDriver
from symrl.training.progress import Progress
from symrl.training.recordings import Recording
from symrl.training.reporting import Callbacks, Reporter, Request
from symrl.training.step_callbacks import StepCallback
from symrl.training.step_lock import StepLock
from symrl.training.training_envs import TrainingEnvs
from symrl.training.video import filmed
from symrl.utils import checks, recipes
from symrl.utils.seeds import check_seed
from symrl.utils.types import MAX_ENVS, State


class Trainer(Counts):
    """Trains any object that fits `AgentProtocol`. `steps` counts its environment steps.

    Args:
        agent: Has `sample`, `observe`, `learn` and `predict`.
        env: An id, an Env, a VectorEnv, or a function that makes an Env.
        n_envs: How many environments to make from an id or a function.
        seed: Decides the environments' episodes; None picks one.
    """

    _SAVED = (
        "_identity",
        "_overshoot",
        "offline",
        "_recent_returns",
        "statistics",
        "_environments",
        "_settings",
        "_members",
    )

    def __init__(
        self,
        agent: AgentProtocol,
        env: Environment | EnvSource,
        *,
        n_envs: int = 1,
        seed: int | None = 0,
    ) -> None:
        if not isinstance(agent, AgentProtocol):
            raise InvalidInputError(
                f"An agent needs sample, observe, learn and predict; got {agent!r:.80}."
            )
        super().__init__()
        self.agent, self.driver, self._seed = agent, Driver(agent, self), check_seed(seed)
        self.source = env if isinstance(env, EnvSource) else EnvSource(env)
        self._n_envs = checks.integer("n_envs", n_envs, at_most=MAX_ENVS)
        if self._n_envs != 1 and self.source.fixed_count not in (None, self._n_envs):
            raise InvalidInputError(f"n_envs is {n_envs}, but env holds {self.source.fixed_count}.")
        self.offline = Counts()
        """Of learning from recorded data, whose steps are updates."""
        self._collector: Collector | None = None
        self.native: NativeDriver | None = None
        self._paused: list[State] | None = None
        """Where the environments stood, until they are opened again."""
        self._saved_statistics: list[State] = []
        self._saved_members: list[State] = []
        self._overshoot = 0
        """Steps of the last vector step that lay beyond the target, and count towards the next."""
        self._identity = secrets.token_hex(8)
        self._recent_returns: list[float] = []
        self.step_lock, self._running = StepLock(), threading.Lock()
        self._tripwires: list[Tripwire] = []
        self._reporter: Reporter | None = None

    @property
    def training_envs(self) -> TrainingEnvs:
        def on_change() -> None:
            if self._reporter is not None:
                self._reporter.note_curriculum()
            self._tell_source()

        return TrainingEnvs(lambda: self.open().members, self.step_lock, on_change)

    @property
    def statistics(self) -> list[State]:
        """Those of the normalising wrappers round the first environment."""
        with self.step_lock:
            if self._collector is not None:
                return self._collector.statistics_of(0)
            if self.source.instance is not None:  # the user may be stepping it
                return Statistics(self.source.instance).get() or self._saved_statistics
            return self._saved_statistics

    @statistics.setter
    def statistics(self, statistics: list[State]) -> None:
        self._saved_statistics = statistics
        if self.source.instance is not None:
            set_statistics(self.source.instance, statistics)

    def train(
        self,
        steps: int,
        *,
        run_dir: files.PathLike | None = None,
        eval_env: Environment | None = None,
        callbacks: Callbacks = (),
        on_step: StepCallback | None = None,
        on_episode: StepCallback | None = None,
        **options: object,
    ) -> None:
        """Runs `steps` more environment steps. The other arguments are those of `Agent.train`."""
        request = Request(run_dir, eval_env, callbacks, options, on_step, on_episode)
        steps = checks.integer("steps", steps, at_least=0)
        with self.alone():
            target, collector = self.steps - self._overshoot + steps, self.open()
            self._require_whole_level()
            with self.reporting(self, target, request) as (reporter, goes_on):
                self._overshoot = max(0, self.steps - target)
                self._loop(collector, target, reporter, goes_on)

    def evaluate(
        self, episodes: int = 10, *, seed: int | None = 0, env: Environment | None = None
    ) -> evaluation.Evaluation:
        """Plays greedy episodes, and returns their `Evaluation`, as `Agent.evaluate` does."""
        return self._play(episodes, seed, env)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Goes round all of a run."""
        if not self._running.acquire(blocking=False):
            raise UsageError(
                "This agent is training already, in another thread or round this callback. Wait "
                "until that call has returned, or train a copy.deepcopy of the agent."
            )
        try:
            yield
        finally:
            self._running.release()

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Lets callbacks and other threads at the agent and its environments."""
        self._let_go()
        with self.step_lock.resting():
            yield
        for tripwire in self._tripwires:
            tripwire.clear()

    @contextlib.contextmanager
    def reporting(
        self, counts: Counts, target: int, request: Request, **record: object
    ) -> Iterator[tuple[Reporter, Callable[[], bool]]]:
        """Goes round a loop. Gives its reporter, and a function that says whether to go on."""
        settings, source = request.settings, None
        if settings.eval_every:
            is_only = self.source.instance is not None and request.eval_env is None
            in_place = is_only or (settings.eval_in_place and self.source.graph is None)
            source = self._evaluation_source(self._only_env() if in_place else request.eval_env)
        collector = self._collector
        is_shared = source and collector and collector.uses(source.instance)
        if is_shared and collector and collector.count > 1:
            raise InvalidInputError(
                "An evaluation would cut the episodes of all these environments. Pass another one "
                "as eval_env=."
            )

        def evaluate() -> evaluation.Evaluation:
            return self._play(settings.eval_episodes, self._seed, source)

        def can_evaluate() -> bool:
            return not (is_shared and collector and counts is self) or collector.is_idle

        def goes_on() -> bool:
            return counts.steps < target and interrupts.received is None and not reporter.wants_stop

        def task() -> State:
            if not (is_shared or source is None or source is self.source):
                return source.description
            assigned = recipes.describe_if_plain(self._level()["assigned"] or None)
            return self.source.description | ({"assigned": assigned} if assigned else {})

        def has_reward_wrappers() -> bool:
            example = (source or self.source).example
            return score_of(cast(Env, example()), 0, example) is not None

        reporter = Reporter(
            self.driver, counts, request, evaluate, can_evaluate, task, has_reward_wrappers, target
        )
        with Interrupts(self.step_lock) as interrupts:
            self._interrupts, self._reporter = interrupts, reporter
            try:
                # A directory's steps are of one kind.
                reporter.begin(self._identity + "-offline" * (counts is self.offline), **record)
                with self.step_lock:
                    yield reporter, goes_on
                is_cut = interrupts.received is not None and counts.steps < target
                reporter.finish(interrupted=is_cut)
            except (DivergenceError, KeyboardInterrupt, SystemExit):
                raise  # diverged weights or half a step must not displace a good checkpoint
            except Exception:
                reporter.rescue()
                raise
            finally:
                self._reporter = None
                reporter.close()
                if source is not None and source is not self.source:
                    source.close()

    def _play(
        self,
        episodes: int,
        seed: int | None,
        env: Environment | EnvSource | None,
        kept: list[Transitions] | None = None,
        is_copy: bool = False,
    ) -> evaluation.Evaluation:
        """`kept` receives the steps of each episode. A copy follows the training's curriculum."""
        episodes, seed = checks.integer("episodes", episodes), check_seed(seed)
        source = self._evaluation_source(env)
        collector = evaluation.open_evaluation(
            source, seed, self.driver.mask, is_kept=kept is not None
        )
        is_shared = self._collector is not None and any(map(self._collector.uses, collector.envs))
        try:
            if is_copy or source is self.source:
                self._require_whole_level()
                collector.members.set_state([self._level()])
            return evaluation.play(self.agent, collector, episodes, self.statistics, kept)
        finally:
            if is_shared:
                self._on_foreign_use()
            else:
                collector.close()

    def record(
        self,
        episodes: int,
        seed: int | None,
        env: Environment | None,
        video: files.PathLike | None,
    ) -> Recording:
        played: list[Transitions] = []
        is_copy = env is None
        with contextlib.ExitStack() as stack:
            if video is not None:
                source = self._evaluation_source(env)
                if source is not self.source:
                    stack.callback(source.close)
                env = stack.enter_context(filmed(source, video))
            result = self._play(episodes, seed, env, played, is_copy)
        return Recording.of(played, self.source.spec, result, video)

    def abandon_episodes(self) -> None:
        """Ends the episodes under way, so that no return spans the gap."""
        if self._collector is not None:
            self._collector.abandon()
        elif self._paused is not None:
            self._paused = [
                saved | {"obs": None, "is_abandoned": True, "episode": None}
                for saved in self._paused
            ]
        self.driver.end_episode(None)

    def set_level_of(self, env: Env) -> None:
        """Gives another copy of the task what a curriculum has changed in the training's."""
        _require_no_lost_objects(self._member_states)
        LocalMembers([env], 1).set_state([self._level()])
        if (graph := graph_within(env)) is not None:
            SharedSettings(graph).repeat(self.source.settings)

    def leave_run(self) -> None:
        """From now on, the directory that it came from refuses it."""
        self._identity = secrets.token_hex(8)

    def close(self) -> None:
        """Closes the environments that symrl made. Training on would open new ones."""
        if self._collector is not None:
            self._paused, self._saved_statistics = self._collector.get_state(), self.statistics
            self._saved_members = self._member_states
            for tripwire in self._tripwires:
                tripwire.clear()
            self._collector.close()
            self._collector, self.native, self._tripwires = None, None, []
            self._tell_source()
        self.source.close()

    def set_state(self, state: State) -> None:
        """Restores what `get_state` gave. The environments follow when they are next opened."""
        self.close()
        super().set_state(state)

    @property
    def _environments(self) -> list[State] | None:
        return self._paused if self._collector is None else self._collector.get_state()

    @_environments.setter
    def _environments(self, states: list[State] | None) -> None:
        self._paused = states

    @property
    def _member_states(self) -> list[State]:
        return (
            self._saved_members if self._collector is None else self._collector.members.get_state()
        )

    @property
    def _members(self) -> list[State]:
        return without_objects(self._member_states)

    @_members.setter
    def _members(self, states: list[State]) -> None:
        self._saved_members = states
        self._tell_source()

    @property
    def _settings(self) -> State:
        return self.source.settings

    @_settings.setter
    def _settings(self, changes: State) -> None:
        self.source.settings = changes

    def _level(self) -> State:
        """What a curriculum has set on the first environment."""
        first: State = next(iter(self._member_states), {"assigned": {}})
        return first | {"own": None, "by_calls": []}

    def _require_whole_level(self) -> None:
        if lost_objects(self._saved_members):  # only a checkpoint loses any
            _require_no_lost_objects(self.open().members.get_state())  # set_state may make them

    def _tell_source(self) -> None:
        if self.source.on_new_level:
            first = next(iter(self._collector.envs), None) if self._collector else None
            self.source.follow(first if isinstance(first, gym.Env) else self._level())

    def _let_go(self) -> None:
        for tripwire in self._tripwires:
            tripwire.set()

    def _on_foreign_use(self) -> None:
        with self.step_lock:
            self.abandon_episodes()

    def _loop(
        self, collector: Collector, target: int, reporter: Reporter, goes_on: Callable[[], bool]
    ) -> None:
        name, driver, native = type(self.agent).__name__, self.driver, self.native
        title = f"{name} on {self.source.id}" if self.source.id else name
        progress = Progress(title, self.steps, target, reporter.options.progress)
        if not self.steps and target:
            progress.say(driver.describe())
        for tripwire in self._tripwires:
            tripwire.clear()
        try:
            driver.catch_up()
            while goes_on():
                end = self.steps + 1 if reporter.step_callbacks else min(target, reporter.due)
                try:
                    if native is None or reporter.step_callbacks or native.routine.reason:
                        self._collect(collector, reporter, end, progress.due)
                        driver.learn()
                    else:
                        self._run_natively(native, reporter, end)
                finally:
                    reporter.metrics = driver.take_metrics() or reporter.metrics
                    self._overshoot = max(0, self.steps - target)
                if (
                    self.steps >= reporter.due
                    or reporter.is_postponed
                    or self.step_lock.is_awaited()
                    or reporter.step_callbacks
                ):
                    with self.resting():
                        reporter.report()
                    driver.catch_up()
                if time.monotonic() >= progress.due:
                    progress.show(self.steps, self._scores(reporter))
        finally:
            self._let_go()
            progress.close(self.steps, self._scores(reporter))

    def _collect(self, collector: Collector, reporter: Reporter, end: int, deadline: float) -> None:
        """Steps until `end`, or until anything needs Python, and learns from all but the last."""
        driver, slots, interrupts = self.driver, collector.slots, self._interrupts
        step, advance, is_awaited = collector.step, driver.advance, self.step_lock.is_awaited
        rounds = -((self.steps - end) // collector.count)
        try:
            collector.restart(self.steps)
            driver.act()
            while not step() and (rounds := rounds - 1):
                if interrupts.received or is_awaited() or time.monotonic() >= deadline:
                    break
                advance()
            self._observe(collector, reporter)
        except BaseException:
            try:
                if slots.is_cut:
                    self._observe(collector, reporter)
            finally:
                if slots.is_cut or slots.is_pending.get():
                    self.abandon_episodes()
            raise

    def _run_natively(self, native: NativeDriver, reporter: Reporter, end: int) -> None:
        collector = native.collector
        try:
            collector.slots.position = self.steps
            native.run(-((self.steps - end) // collector.count))
        finally:
            self._note([episode for _, episode in collector.take_log()], reporter)
            if collector.slots.is_pending.get():
                self.abandon_episodes()

    def _note(self, episodes: list[Episode], reporter: Reporter) -> None:
        self.episodes += len(episodes)
        self._recent_returns = [*self._recent_returns, *(x.total_reward for x in episodes)][-20:]
        for episode in episodes:
            reporter.note_episode(episode)

    def _observe(self, collector: Collector, reporter: Reporter) -> None:
        self.driver.observe()
        episodes = collector.take_episodes()
        self._note([*episodes.values()], reporter)
        if reporter.step_callbacks is not None:
            steps = collector.slots.steps().present()
            reporter.step_callbacks.note(steps, episodes, self.driver.taken, collector.format)

    def _scores(self, reporter: Reporter) -> dict[str, float]:
        scores = {"return": float(np.mean(self._recent_returns))} if self._recent_returns else {}
        return scores | reporter.scores

    def open(self) -> Collector:
        if self._collector is None:
            collector = self.driver.open(self.source, self._n_envs, self._seed)
            collector.members.set_state(self._saved_members)
            for env in collector.resume(self._paused or [], self._saved_statistics):
                self.driver.end_episode(env)
            self._collector, self._paused = collector, None
            self._tell_source()
            if isinstance(collector, GraphCollector) and self.driver.can_be_native:
                self.native = NativeDriver(collector, self.driver)
            if self.source.id is None and len(collector.envs) == 1:  # the user may hold it too
                self._tripwires = [Tripwire(collector.envs[0], self._on_foreign_use)]
        return self._collector

    def _only_env(self) -> Environment:
        if len(envs := self.open().envs) != 1:
            raise InvalidInputError("eval_in_place needs one environment, and no workers.")
        return envs[0]

    def _evaluation_source(self, env: Environment | EnvSource | None) -> EnvSource:
        if env is None and self.source.instance is not None:
            raise UsageError(
                "symrl was handed an environment and cannot make a second one to evaluate in. "
                "Pass one as env=. It may be the same, whose episode under way then ends."
            )
        if env is None or isinstance(env, EnvSource):
            return env or self.source
        source = self.source.like(env)
        require_spec(source.spec, self.source.spec, "The evaluation environment")
        return source


def _require_no_lost_objects(members: list[State]) -> None:
    if lost := lost_objects(members):
        raise UsageError(
            f"A curriculum had set the environment's {lost[0]}, which a checkpoint cannot hold. "
            "Set it again with agent.training_envs, or name another environment to evaluate in."
        )
