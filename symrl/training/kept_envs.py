"""`KeptEnvs`: the environments that train, and all that outlasts their closing."""

import gymnasium as gym

from symrl.checkpoint.declared import HasState
from symrl.envs.inspection import Tripwire
from symrl.envs.levels import SharedSettings, lost_objects, without_objects
from symrl.envs.members import LocalMembers
from symrl.envs.simulated import graph_within
from symrl.envs.sources import EnvSource
from symrl.envs.statistics import Statistics, set_statistics
from symrl.envs.wrapper_stack import Env
from symrl.errors import UsageError
from symrl.experience.collectors.base import Collector
from symrl.experience.collectors.graph import GraphCollector
from symrl.training.driver import Driver
from symrl.training.native_driver import NativeDriver
from symrl.training.step_lock import StepLock
from symrl.utils.types import State


class KeptEnvs(HasState):
    """Opens them when they are first needed, with their episodes, statistics and level."""

    _SAVED = ("statistics", "_environments", "_settings", "_members")

    def __init__(
        self, source: EnvSource, driver: Driver, count: int, seed: int, lock: StepLock
    ) -> None:
        self._source, self.driver, self._lock = source, driver, lock
        self._count, self._seed = count, seed
        self.collector: Collector | None = None
        self.native: NativeDriver | None = None
        self._paused: list[State] | None = None
        """Where the environments stood, until they are opened again."""
        self._saved_statistics: list[State] = []
        self._saved_members: list[State] = []
        self._tripwires: list[Tripwire] = []

    def open(self) -> Collector:
        if self.collector is None:
            collector = self.driver.open(self._source, self._count, self._seed)
            collector.members.set_state(self._saved_members)
            for env in collector.resume(self._paused or [], self._saved_statistics):
                self.driver.end_episode(env)
            self.collector, self._paused = collector, None
            self.announce_level()
            if isinstance(collector, GraphCollector) and self.driver.can_be_native:
                self.native = NativeDriver(collector, self.driver)
            if self._source.id is None and len(collector.envs) == 1:  # the user may hold it too
                self._tripwires = [Tripwire(collector.envs[0], self.abandon_episodes)]
        return self.collector

    def close(self) -> None:
        if self.collector is not None:
            self._paused, self._saved_statistics = self.collector.get_state(), self.statistics
            self._saved_members = self._member_states
            self.take_hold()
            self.collector.close()
            self.collector, self.native, self._tripwires = None, None, []
            self.announce_level()
        self._source.close()

    def let_go(self) -> None:
        """Until `take_hold`, anyone's step or reset ends the episode under way."""
        for tripwire in self._tripwires:
            tripwire.set()

    def take_hold(self) -> None:
        for tripwire in self._tripwires:
            tripwire.clear()

    def abandon_episodes(self) -> None:
        """Ends the episodes under way, so that no return spans the gap."""
        with self._lock:
            if self.collector is not None:
                self.collector.abandon()
            elif self._paused is not None:
                ended = {"obs": None, "is_abandoned": True, "episode": None}
                self._paused = [saved | ended for saved in self._paused]
            self.driver.end_episode(None)

    @property
    def statistics(self) -> list[State]:
        """Those of the normalising wrappers round the first environment."""
        with self._lock:
            if self.collector is not None:
                return self.collector.statistics_of(0)
            if self._source.instance is not None:  # the user may be stepping it
                return Statistics(self._source.instance).get() or self._saved_statistics
            return self._saved_statistics

    @statistics.setter
    def statistics(self, statistics: list[State]) -> None:
        self._saved_statistics = statistics
        if self._source.instance is not None:
            set_statistics(self._source.instance, statistics)

    @property
    def level(self) -> State:
        """What a curriculum has set on the first environment."""
        first: State = next(iter(self._member_states), {"assigned": {}})
        return first | {"own": None, "by_calls": []}

    def require_whole_level(self) -> None:
        if lost_objects(self._saved_members):  # only a checkpoint loses any
            _require_no_lost_objects(self.open().members.get_state())  # set_state may make them

    def set_level_of(self, env: Env) -> None:
        """Gives another copy of the task what a curriculum has changed in these."""
        _require_no_lost_objects(self._member_states)
        LocalMembers([env], 1).set_state([self.level])
        if (graph := graph_within(env)) is not None:
            SharedSettings(graph).repeat(self._source.settings)

    def announce_level(self) -> None:
        if self._source.on_new_level:
            first = next(iter(self.collector.envs), None) if self.collector else None
            self._source.follow(first if isinstance(first, gym.Env) else self.level)

    @property
    def _environments(self) -> list[State] | None:
        return self._paused if self.collector is None else self.collector.get_state()

    @_environments.setter
    def _environments(self, states: list[State] | None) -> None:
        self._paused = states

    @property
    def _member_states(self) -> list[State]:
        return self._saved_members if self.collector is None else self.collector.members.get_state()

    @property
    def _members(self) -> list[State]:
        return without_objects(self._member_states)

    @_members.setter
    def _members(self, states: list[State]) -> None:
        self._saved_members = states
        self.announce_level()

    @property
    def _settings(self) -> State:
        return self._source.settings

    @_settings.setter
    def _settings(self, changes: State) -> None:
        self._source.settings = changes


def _require_no_lost_objects(members: list[State]) -> None:
    if lost := lost_objects(members):
        raise UsageError(
            f"A curriculum had set the environment's {lost[0]}, which a checkpoint cannot hold. "
            "Set it again with agent.training_envs, or name another environment to evaluate in."
        )
