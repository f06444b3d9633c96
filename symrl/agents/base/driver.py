"""`AgentDriver`: an agent's side of each step, as routines that join into one native call."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from numpy.typing import ArrayLike

from symrl.agents.base.resume_hint import ResumeHint
from symrl.agents.base.state_registry import Registry
from symrl.checkpoint import classes
from symrl.compiler.frontend import recording
from symrl.compiler.runtime.routines import Routine
from symrl.configs import AgentConfig
from symrl.distributed.collector import Learner, RemoteCollector
from symrl.distributed.worker import Order
from symrl.envs.sources import EnvSource
from symrl.experience.collectors.base import Collector
from symrl.experience.collectors.graph import GraphCollector
from symrl.experience.collectors.single import open_collector
from symrl.experience.exploration.actor import Actor
from symrl.experience.slots import Slots
from symrl.experience.transitions import Transitions
from symrl.policies import Policy
from symrl.training.counts import Counts
from symrl.training.driver import AgentProtocol, Driver
from symrl.training.offline import ROUND
from symrl.utils.spaces import EnvSpec
from symrl.utils.types import Metrics


class Driven(AgentProtocol, Protocol):
    """An `Agent`, as far as its driver needs one."""

    spec: EnvSpec
    config: AgentConfig
    policy: Policy

    def take_steps(self, steps: Transitions) -> None: ...

    def is_due(self) -> bool: ...

    def learn_due(self, limit: int | None) -> Metrics: ...

    def prepare_learning(self) -> None: ...

    def worker_steps(self) -> int: ...

    def save(self, path: Path, *, replay: bool) -> None: ...


class Stepper:
    """Acting and observing, for the environments that share one set of slots."""

    def __init__(self, agent: Driven, registry: Registry, counts: Counts, slots: Slots) -> None:
        self._agent, self._registry, self._counts, self.slots = agent, registry, counts, slots
        self.actor = Actor(slots, registry.explorer, agent.policy.actor, lambda: counts.steps)
        self._take, self._count = Routine(self._take_steps), Routine(self._count_steps)
        self.routines = self.actor.act, self._take, self.actor.note, self._count

    def observe(self) -> None:
        self._take()
        self.actor.note()
        self._count()

    def _take_steps(self) -> None:
        agent, steps = self._agent, self.slots.steps()
        recording.require_traceable(agent, "take_steps")
        if recording.is_traceable(agent, "take_steps") or len(steps := steps.present()):
            agent.take_steps(steps)

    def _count_steps(self) -> None:
        steps = self.slots.steps()
        if (rewards := self._registry.rewards) is not None:
            rewards.observe(steps)
        self._counts.steps += steps.count
        self.slots.is_pending.set(False)


class AgentDriver(Driver):
    agent: Driven

    def __init__(
        self,
        agent: Driven,
        registry: Registry,
        source: EnvSource,
        counts: Counts,
        offline: Counts,
    ) -> None:
        super().__init__(agent, counts)
        self._registry, self._source, self._offline = registry, source, offline
        self.mask, self.has_learned = agent.policy.mask_field, False
        self.can_be_native = agent.config.loop != "python"
        self.follow_schedules = Routine(self._follow_schedules)

    def open(self, source: EnvSource, n_envs: int, seed: int) -> Collector:
        agent, registry = self.agent, self._registry
        explorer, config, dtype = registry.explorer, agent.config, agent.policy.dtype

        def order(position: int) -> Order:
            explorer.steps = position
            values = [cell.array() for cell in agent.policy.params.cells]
            return Order(agent.worker_steps(), values, explorer.get_settings())

        collector: Collector
        if config.workers and source.can_make:
            learner = Learner(
                registry.takes_any_action,  # so it can learn from an older policy too
                explorer,
                lambda rows: (
                    agent.policy.actor(
                        1 if explorer.acts_singly else rows, explorer.samples
                    ).backend
                ),
                order,
                self.end_episode,
                config.worker_timeout,
            )
            collector = RemoteCollector(
                source, n_envs, config.workers, seed, dtype, registry.step_spec, learner
            )
        else:
            collector = open_collector(source, n_envs, seed, dtype, registry.step_spec)
        if isinstance(collector, GraphCollector):  # so that its warm-up is native too
            agent.prepare_learning()
            registry.audit(agent)
            self.has_learned = True
        stepper = Stepper(agent, registry, self.counts, collector.slots)
        observe = Routine.of(collector.accept, stepper.observe)
        act = Routine.of() if isinstance(collector, RemoteCollector) else stepper.actor.act
        learn = Routine(self._learn)
        advance = Routine.of(observe, learn, act)
        vars(self).update(act=act, observe=observe, learn=learn, advance=advance)
        return collector

    def catch_up(self) -> None:
        vars(self.agent)["config"] = self._registry.scheduled_rates.overruled(self.agent.config)
        for catch_up in self._registry.catch_ups:
            catch_up()

    def take_metrics(self) -> Mapping[str, float]:
        return self._registry.metrics.take() or super().take_metrics()

    def taken(self, stored: ArrayLike) -> ArrayLike | None:
        return self._registry.explorer.taken(stored)

    def save(self, path: Path, replay: bool) -> None:
        self.agent.save(path, replay=replay)

    def advise(self, run_dir: str, remaining: int, eval_env: object) -> str:
        home, unsaved = classes.name_of(type(self.agent)), self._registry.unsaved(self.agent)
        return ResumeHint(self._source, home, unsaved)(run_dir, remaining, eval_env)

    def describe(self) -> str:
        return self._registry.describe_networks()

    def _learn(self) -> None:
        def update() -> None:
            self.follow_schedules()
            self.agent.learn_due(None)

        if recording.current() is None:
            return super().learn()
        recording.require_traceable(self.agent, "learn", "is_due", "learn_due")
        recording.fixed(self, "has_learned")
        if not self.has_learned:  # a run that ends in its warm-up compiles no update
            recording.on_host("it has made no update yet")
        recording.when(self.agent.is_due(), update)

    def _follow_schedules(self) -> None:
        steps = self.counts.steps + self._offline.steps // ROUND * ROUND
        for follow in (self._registry.scheduled_rates.follow, *self._registry.followers):
            follow(steps)
