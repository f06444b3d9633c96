"""The loop between an agent and its environments."""

import collections
import contextlib
import dataclasses
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from symrl.basics import checks
from symrl.basics.randomness import check_seed
from symrl.basics.types import State
from symrl.errors import DivergenceError, InvalidInputError, UsageError
from symrl.experience.environments.collecting import Collector, Episode
from symrl.experience.environments.memory import Tripwire
from symrl.experience.environments.sources import Environment, EnvSource, require_spec
from symrl.experience.environments.statistics import Statistics, set_statistics
from symrl.experience.transitions import Transitions
from symrl.storage import files
from symrl.training import evaluation
from symrl.training.filming import filmed
from symrl.training.interrupts import Interrupts
from symrl.training.progress import Progress
from symrl.training.protocol import Counts, Trainee
from symrl.training.recordings import Recording
from symrl.training.reporting import Reporter, Request
from symrl.training.turns import Turns


class Loop(Counts):
    """Owns the environments, and the one count of the steps."""

    def __init__(
        self, source: EnvSource, seed: int | None, statistics: Sequence[State] = ()
    ) -> None:
        """`statistics` are those that the wrappers begin with."""
        super().__init__()
        self.source, self._seed = source, check_seed(seed)
        self.offline = Counts()
        """Of learning from recorded data, whose steps are updates."""
        self._collector: Collector | None = None
        self._paused: list[State] | None = None
        """Where the environments stood, until they are opened again."""
        self._start_wrappers_from([*statistics])
        self._overshoot = 0
        """Steps of the last vector step that lay beyond the target, and count towards the next."""
        self._identity = secrets.token_hex(8)
        self._recent: collections.deque[float] = collections.deque(maxlen=20)
        self.turns, self._running = Turns(), threading.Lock()
        self._tripwires: list[Tripwire] = []
        self._end_episode: Callable[[int | None], None] = lambda env: None

    @property
    def statistics(self) -> list[State]:
        """Those of the normalising wrappers round the first environment."""
        with self.turns:
            if self._collector is not None:
                return self._collector.statistics_of(0)
            if self.source.instance is not None:  # the user may be stepping it
                return Statistics(self.source.instance).get() or self._saved_statistics
            return self._saved_statistics

    @property
    def credited_steps(self) -> int:
        """Where the next run counts from."""
        return self.steps - self._overshoot

    def run(self, trainee: Trainee, steps: int, request: Request) -> None:
        """What `train` does."""
        steps = checks.integer("steps", steps, at_least=0)
        with self.alone():
            target, collector = self.credited_steps + steps, self._open(trainee)
            with self.reporting(trainee, self, target, request) as (reporter, goes_on):
                self._overshoot = max(0, self.steps - target)
                self._loop(trainee, collector, target, reporter, goes_on)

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
        with self.turns.resting():
            yield
        for tripwire in self._tripwires:
            tripwire.clear()

    @contextlib.contextmanager
    def reporting(
        self, trainee: Trainee, counts: Counts, target: int, request: Request, **record: object
    ) -> Iterator[tuple[Reporter, Callable[[], bool]]]:
        """Goes round a loop. Gives its reporter, and a function that says whether to go on."""
        settings, collector = request.settings, self._collector
        source = self._evaluation_source(request.eval_env) if settings.eval_every else None
        if source and source.instance is not None and collector and collector.uses(source.instance):
            raise InvalidInputError(
                "eval_env must be another environment than the one that trains."
            )

        def evaluate() -> evaluation.Evaluation:
            return self.assess(trainee, settings.eval_episodes, self._seed, source)

        def goes_on() -> bool:
            return counts.steps < target and interrupts.received is None and not reporter.wants_stop

        task = None if source is None else source.description
        reporter = Reporter(trainee, counts, request, evaluate, task, target)
        with Interrupts(self.turns) as interrupts:
            try:
                # A directory's steps are of one kind.
                reporter.begin(self._identity + "-offline" * (counts is self.offline), **record)
                with self.turns:
                    yield reporter, goes_on
                is_cut = interrupts.received is not None and counts.steps < target
                reporter.finish(interrupted=is_cut)
            except (DivergenceError, KeyboardInterrupt, SystemExit):
                raise  # diverged weights or half a step must not displace a good checkpoint
            except Exception:
                reporter.rescue()
                raise
            finally:
                reporter.close()
                if source is not None and source is not self.source:
                    source.close()

    def assess(
        self,
        trainee: Trainee,
        episodes: int,
        seed: int | None,
        env: Environment | EnvSource | None,
        kept: list[Transitions] | None = None,
    ) -> evaluation.Evaluation:
        """What `evaluate` does. `kept` receives the steps of each episode."""
        episodes, seed = checks.integer("episodes", episodes), check_seed(seed)
        source = self._evaluation_source(env)
        collector = evaluation.open_evaluation(source, seed)
        is_shared = self._collector is not None and self._collector.uses(collector.envs[0])
        try:
            collector.provide(evaluation.wants(trainee.mask, is_kept=kept is not None))
            return evaluation.play(trainee.agent, collector, episodes, self.statistics, kept)
        finally:
            if not is_shared:
                collector.close()

    def record(
        self,
        trainee: Trainee,
        episodes: int,
        seed: int | None,
        env: Environment | None,
        video: files.PathLike | None,
    ) -> Recording:
        played: list[Transitions] = []
        with contextlib.ExitStack() as stack:
            if video is not None:
                source = self._evaluation_source(env)
                if source is not self.source:
                    stack.callback(source.close)
                env = stack.enter_context(filmed(source, video))
            result = self.assess(trainee, episodes, seed, env, played)
        return Recording.of(played, self.source.spec, result, video)

    def abandon_episodes(self, end_episode: Callable[[int | None], None]) -> None:
        """Ends the episodes under way, so that no return spans the gap."""
        if self._collector is not None:
            self._collector.abandon()
        elif self._paused is not None:
            self._paused = [saved | {"obs": None, "is_abandoned": True} for saved in self._paused]
        end_episode(None)

    def leave_run(self) -> None:
        """From now on, the directory that it came from refuses it."""
        self._identity = secrets.token_hex(8)

    def close(self) -> None:
        """Closes the environments that symrl made. Training on would open new ones."""
        if self._collector is not None:
            self._paused, self._saved_statistics = self._collector.get_state(), self.statistics
            for tripwire in self._tripwires:
                tripwire.clear()
            self._collector.close()
            self._collector, self._tripwires = None, []
        self.source.close()

    def get_state(self) -> State:
        return {
            "identity": self._identity,
            "steps": self.steps,
            "episodes": self.episodes,
            "seconds": self.seconds,
            "overshoot": self._overshoot,
            "offline": dataclasses.asdict(self.offline),
            "recent_returns": list(self._recent),
            "statistics": self.statistics,
            "environments": self._paused
            if self._collector is None
            else self._collector.get_state(),
        }

    def set_state(self, state: State) -> None:
        counts = [
            checks.integer(key, state[key], at_least=0)
            for key in ("steps", "episodes", "overshoot")
        ]
        self.close()
        self.steps, self.episodes, self._overshoot = counts
        self.offline = Counts(**state.get("offline", {}))
        self._identity, self.seconds = str(state["identity"]), float(state["seconds"])
        self._recent = collections.deque(map(float, state["recent_returns"]), self._recent.maxlen)
        self._paused = state["environments"]
        self._start_wrappers_from(state.get("statistics", []))

    def _start_wrappers_from(self, statistics: list[State]) -> None:
        self._saved_statistics = statistics
        if self.source.instance is not None:
            set_statistics(self.source.instance, statistics)

    def _let_go(self) -> None:
        for tripwire in self._tripwires:
            tripwire.set()

    def _on_foreign_use(self) -> None:
        with self.turns:
            self.abandon_episodes(self._end_episode)

    def _loop(
        self,
        trainee: Trainee,
        collector: Collector,
        target: int,
        reporter: Reporter,
        goes_on: Callable[[], bool],
    ) -> None:
        name = type(trainee.agent).__name__
        title = f"{name} on {self.source.id}" if self.source.id else name
        progress = Progress(title, self.steps, target, reporter.options.progress)
        if not self.steps and target:
            progress.say(trainee.networks())
        choose, record, learn = trainee.choose, trainee.record, trainee.learn
        is_awaited, watchers = self.turns.is_awaited, reporter.watchers

        def take(steps: Transitions, episodes: dict[int, Episode]) -> None:
            for episode in episodes.values():
                self.episodes += 1
                self._recent.append(episode.total_reward)
                reporter.note_episode(episode)
            record(steps)
            if watchers is not None:
                watchers.note(steps, episodes, trainee.taken, collector.format)

        for tripwire in self._tripwires:
            tripwire.clear()
        try:
            while goes_on():
                try:
                    collector.collect(choose, take, self.steps)
                except BaseException:
                    self.abandon_episodes(trainee.end_episode)
                    raise
                if metrics := learn():
                    reporter.metrics = metrics
                self._overshoot = max(0, self.steps - target)
                if self.steps >= reporter.due or is_awaited() or watchers is not None:
                    with self.resting():
                        reporter.report()
                if time.monotonic() >= progress.due:
                    progress.show(self.steps, self._scores(reporter))
        finally:
            self._let_go()
            progress.close(self.steps, self._scores(reporter))

    def _scores(self, reporter: Reporter) -> dict[str, float]:
        scores = {"return": float(np.mean(self._recent))} if self._recent else {}
        return scores | reporter.scores

    def _open(self, trainee: Trainee) -> Collector:
        if self._collector is None:
            collector = trainee.open()
            for env in collector.resume(self._paused or [], self._saved_statistics):
                trainee.end_episode(env)
            self._collector, self._paused = collector, None
            if self.source.id is None and len(collector.envs) == 1:  # the user may hold it too
                self._tripwires = [Tripwire(collector.envs[0], self._on_foreign_use)]
                self._end_episode = trainee.end_episode
        return self._collector

    def _evaluation_source(self, env: Environment | EnvSource | None) -> EnvSource:
        if env is None and self.source.instance is not None:
            raise UsageError(
                "symrl was handed an environment and cannot make a second one to evaluate in. "
                "Pass one, as env= to evaluate or eval_env= to train."
            )
        if env is None or isinstance(env, EnvSource):
            return env or self.source
        source = self.source.like(env)
        require_spec(source.spec, self.source.spec, "The evaluation environment")
        return source
