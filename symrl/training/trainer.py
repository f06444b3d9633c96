"""`Trainer`: the loop between an agent and its environments."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from symrl.checkpoint import files
from symrl.envs.scores import score_of
from symrl.envs.sources import Environment, EnvSource, require_spec
from symrl.envs.wrapper_stack import Env
from symrl.errors import DivergenceError, InvalidInputError, UsageError
from symrl.experience.collectors.base import Collector, Episode
from symrl.experience.transitions import Transitions
from symrl.training import evaluation
from symrl.training.counts import Counts
from symrl.training.driver import AgentProtocol, Driver
from symrl.training.interrupts import Interrupts
from symrl.training.kept_envs import KeptEnvs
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

    _SAVED = ("_identity", "_overshoot", "offline", "_recent_returns")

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
        self.agent, self._seed = agent, check_seed(seed)
        self.source = env if isinstance(env, EnvSource) else EnvSource(env)
        n_envs = checks.integer("n_envs", n_envs, at_most=MAX_ENVS)
        if n_envs != 1 and self.source.fixed_count not in (None, n_envs):
            raise InvalidInputError(f"n_envs is {n_envs}, but env holds {self.source.fixed_count}.")
        self.offline = Counts()
        """Of learning from recorded data, whose steps are updates."""
        self._overshoot = 0
        """Steps of the last vector step that lay beyond the target, and count towards the next."""
        self._identity = secrets.token_hex(8)
        self._recent_returns: list[float] = []
        self.step_lock, self._running = StepLock(), threading.Lock()
        self.envs = KeptEnvs(self.source, Driver(agent, self), n_envs, self._seed, self.step_lock)
        self._reporter: Reporter | None = None

    @property
    def driver(self) -> Driver:
        return self.envs.driver

    @property
    def training_envs(self) -> TrainingEnvs:
        def on_change() -> None:
            if self._reporter is not None:
                self._reporter.note_curriculum()
            self.envs.announce_level()

        return TrainingEnvs(lambda: self.envs.open().members, self.step_lock, on_change)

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
            target, collector = self.steps - self._overshoot + steps, self.envs.open()
            self.envs.require_whole_level()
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
        self.envs.let_go()
        with self.step_lock.resting():
            yield
        self.envs.take_hold()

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
        collector = self.envs.collector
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
            assigned = recipes.describe_if_plain(self.envs.level["assigned"] or None)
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
        training = self.envs.collector
        is_shared = training is not None and any(map(training.uses, collector.envs))
        try:
            if is_copy or source is self.source:
                self.envs.require_whole_level()
                collector.members.set_state([self.envs.level])
            return evaluation.play(self.agent, collector, episodes, self.envs.statistics, kept)
        finally:
            if is_shared:
                self.envs.abandon_episodes()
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

    def leave_run(self) -> None:
        """From now on, the directory that it came from refuses it."""
        self._identity = secrets.token_hex(8)

    def close(self) -> None:
        """Closes the environments that symrl made. Training on would open new ones."""
        self.envs.close()

    def get_state(self) -> State:
        """The counts, and where the environments stand."""
        return super().get_state() | self.envs.get_state()

    def set_state(self, state: State) -> None:
        """Restores what `get_state` gave. The environments follow when they are next opened."""
        self.close()
        super().set_state(state)
        self.envs.set_state(state)

    def _loop(
        self, collector: Collector, target: int, reporter: Reporter, goes_on: Callable[[], bool]
    ) -> None:
        name, driver, native = type(self.agent).__name__, self.driver, self.envs.native
        title = f"{name} on {self.source.id}" if self.source.id else name
        progress = Progress(title, self.steps, target, reporter.options.progress)
        if not self.steps and target:
            progress.say(driver.describe())
        self.envs.take_hold()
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
            self.envs.let_go()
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
                    self.envs.abandon_episodes()
            raise

    def _run_natively(self, native: NativeDriver, reporter: Reporter, end: int) -> None:
        collector = native.collector
        try:
            collector.slots.position = self.steps
            native.run(-((self.steps - end) // collector.count))
        finally:
            self._note([episode for _, episode in collector.take_log()], reporter)
            if collector.slots.is_pending.get():
                self.envs.abandon_episodes()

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

    def _only_env(self) -> Environment:
        if len(envs := self.envs.open().envs) != 1:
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
