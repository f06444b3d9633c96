"""`RemoteCollector`: the local collector's interface, over workers on Ray."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator
from numpy.typing import DTypeLike

from symrl.compiler.backends import Function
from symrl.compiler.runtime.routines import Routine
from symrl.distributed import cluster
from symrl.distributed.members import RemoteMembers
from symrl.distributed.worker import Assignment, Block, Order, Worker
from symrl.envs.sources import EnvSource, registration
from symrl.errors import InvalidInputError, SymrlError, WorkerError
from symrl.experience.collectors.base import Collector, Episode
from symrl.experience.exploration.explorers import Explorer
from symrl.experience.slots import StepSpec
from symrl.experience.transitions import ABSENT, Transitions
from symrl.utils.seeds import derive
from symrl.utils.types import State

_MAX_DEATHS_IN_A_ROW = 3
_SECONDS_TO_START, _SECONDS_TO_CLOSE = 120, 5
_Round = tuple[Transitions, dict[int, Episode]]


@dataclass(frozen=True)
class Learner:
    """The side that tells the workers how to act."""

    overlaps: bool
    """Whether workers may collect the next block while it learns from this one."""
    explorer: Explorer
    program: Callable[[int], Function]
    """The policy, for a number of rows."""
    order: Callable[[int], Order]
    """What to collect once the run has made a number of steps."""
    end_episode: Callable[[int], None]
    patience: float | None
    """The seconds that it waits for a block."""


@dataclass
class _Post:
    """The place of one worker, which outlives the actors that fill it."""

    number: int
    envs: range
    actor: Any = None
    calls: list[object] = field(default_factory=list)
    """Calls whose results are due. The last one brings a block."""
    deaths: int = 0
    was_asked: bool = False


class RemoteCollector(Collector):
    """Fetches a block from every worker, and hands it out one step of all environments at a time.

    Rounds are synchronous, so a run in which no worker dies depends on its seed alone. The
    observations stay with the workers, so a saved state says only which episodes were under way.
    """

    members: RemoteMembers

    def __init__(
        self,
        source: EnvSource,
        count: int,
        workers: int,
        seed: int,
        dtype: DTypeLike,
        step_spec: StepSpec,
        learner: Learner,
    ) -> None:
        super().__init__(source, [], count, seed, dtype, step_spec)
        self.accept = Routine(self.slots.tally)  # the workers have checked the steps
        self._ray, self._learner, self._dtype = cluster.connect(), learner, np.dtype(dtype)
        ends = [count * number // workers for number in range(workers + 1)]
        self._posts = [_Post(i, range(ends[i], ends[i + 1])) for i in range(workers)]
        self.members = RemoteMembers([x.envs for x in self._posts], self._ask, source.is_batched)
        self._rounds: collections.deque[_Round] = collections.deque()
        self._finished: dict[int, Episode] = {}
        self._latest: list[list[State]] = [[] for _ in range(count)]
        """The statistics of each environment's wrappers, as of its last block."""

    def step(self) -> bool:
        """One step of each environment whose worker lives. The workers choose for themselves."""
        self.slots.is_pending.set(True)
        while not self._rounds:
            self._fetch()
        steps, self._finished = self._rounds.popleft()
        self.slots.fill(steps)
        self._waiting.update(self._finished)
        return bool(self._waiting)

    def take_episodes(self) -> dict[int, Episode]:
        finished, self._finished = self._finished, {}
        return finished

    def _restart(self, ended: list[int]) -> None:
        for env in ended:
            self._count_episode(env)

    def abandon(self) -> None:
        super().abandon()
        self.close()

    def statistics_of(self, env: int) -> list[State]:
        return self._latest[env]

    def _set_statistics(self, env: int, states: list[State]) -> None:
        self._latest[env] = states

    def _ask(
        self, number: int, method: str, arguments: Sequence[object]
    ) -> tuple[list[object], list[State]]:
        """The worker answers after the block that it may be collecting."""
        self._reconnect()
        post, patience = self._posts[number], self._learner.patience
        post.was_asked = True
        try:
            if post.actor is None:
                self._hire(post, self.slots.position)
                self._ray.get(
                    post.calls.pop(), timeout=patience and max(patience, _SECONDS_TO_START)
                )
            return self._ray.get(post.actor.ask.remote(method, arguments), timeout=patience)
        except self._ray.exceptions.RayTaskError as error:
            raise _own_error(number, error.cause) from error
        except self._ray.exceptions.RayError as error:
            self._bury(post, f"did not answer ({type(error).__name__})", error)
            return self._ask(number, method, arguments)

    def _reconnect(self) -> None:
        if not self._ray.is_initialized():  # Ray would start itself again, with its own defaults
            for post in self._posts:
                self._vacate(post)
            cluster.connect()

    def _fetch(self) -> None:
        self._reconnect()
        self._order()
        blocks = [(post, self._receive(post)) for post in self._posts]
        delivered = [(post.envs, block) for post, block in blocks if block is not None]
        self._rounds.extend(_rounds(delivered, self.count) if delivered else ())
        if self._learner.overlaps:
            self._order()

    def _order(self) -> None:
        """Of each worker that has no order."""
        if not (idle := [post for post in self._posts if not post.calls]):
            return
        position = self.slots.position + sum(int(steps.count) for steps, _ in self._rounds)
        order = self._ray.put(self._learner.order(position))
        for post in idle:
            if post.actor is None:
                self._hire(post, position)
            post.calls.append(post.actor.collect.remote(order))
            post.was_asked = False

    def _hire(self, post: _Post, position: int) -> None:
        source, count = self._source, len(post.envs)
        assignment = Assignment(
            env=source.factory or str(source.id),
            wrappers=source.wrappers,
            statistics=[self._latest[env] for env in post.envs],
            env_kwargs=source.kwargs,
            registration=portable_registration(source.id),
            spec=source.spec,
            count=count,
            seed=derive(self._seed, "worker", post.number, position, post.deaths),
            dtype=self._dtype,
            explorer=self._learner.explorer,
            program=self._learner.program(count),
            step_spec=self.slots.step_spec,
            members=self.members.states[post.number],
        )
        try:
            pickled = self._ray.cloudpickle.dumps(assignment)
        except SymrlError:
            raise
        except Exception as error:
            raise InvalidInputError(
                f"Workers need an env, env_kwargs and exploration that can be pickled: {error}"
            ) from None
        # Without a claim on a CPU, workers that mostly wait can outnumber the cores.
        options = {"num_cpus": 0, "scheduling_strategy": self._placement(post.number)}
        post.actor = self._ray.remote(Worker).options(**options).remote()
        post.calls = [post.actor.start.remote(pickled)]

    def _placement(self, number: int) -> object:
        """Deals workers to nodes in proportion to their CPUs; Ray would pick nodes at random."""
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        cpus = {node["NodeID"]: math.ceil(node["Resources"].get("CPU", 0)) for node in nodes}
        seats = sorted((seat / n, node) for node, n in cpus.items() for seat in range(n))
        if not seats:
            return "DEFAULT"
        affinity = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        # Ray ignores a soft affinity for an actor that reserves nothing.
        return affinity(seats[number % len(seats)][1], soft=False)

    def _receive(self, post: _Post) -> Block | None:
        """The worker's block; None if it died or hangs, and then the next order replaces it."""
        calls, post.calls, patience = post.calls, [], self._learner.patience
        try:
            for start in calls[:-1]:
                self._ray.get(start, timeout=patience and max(patience, _SECONDS_TO_START))
            block: Block = self._ray.get(calls[-1], timeout=patience)
        except self._ray.exceptions.RayTaskError as error:
            is_ours = isinstance(error.cause, SymrlError)
            raise _own_error(post.number, error.cause) from None if is_ours else error
        except self._ray.exceptions.UnserializableException as error:
            raise WorkerError(f"Worker {post.number} failed: {error}") from None
        except self._ray.exceptions.GetTimeoutError as error:
            self._bury(post, f"gave no steps within worker_timeout={patience:g} seconds", error)
            return None
        except self._ray.exceptions.RayError as error:
            self._bury(post, f"died ({type(error).__name__})", error)
            return None
        post.deaths, self._latest[post.envs.start : post.envs.stop] = 0, block.statistics
        if not post.was_asked:  # since the block, so that its answer is the newer
            self.members.note(post.number, block.members)
        return block

    def _bury(self, post: _Post, fate: str, error: Exception) -> None:
        self._ray.kill(post.actor)  # one that hangs or is only out of reach must not come back
        post.deaths += 1
        if post.deaths > _MAX_DEATHS_IN_A_ROW:
            post.deaths = 0
            raise WorkerError(
                f"Worker {post.number} keeps dying before it delivers a step: it {fate}. "
                "Check that the environment runs with workers=0, and that every node has "
                f"symrl. Ray says: {error}"
            ) from error
        warnings.warn(
            f"Worker {post.number} {fate}, and is being replaced. Its episodes end as truncated.",
            stacklevel=2,
        )
        self._vacate(post)

    def _vacate(self, post: _Post) -> None:
        post.actor, post.calls = None, []
        for env in post.envs:
            self._waiting.add(env)
            self._learner.end_episode(env)

    def close(self) -> None:
        """Lets the workers close their environments, then ends them. `step` hires new ones."""
        actors = [post.actor for post in self._posts if post.actor is not None]
        for post in self._posts:
            post.actor, post.calls = None, []
        self._rounds.clear()
        if actors and self._ray.is_initialized():
            try:
                closing = [actor.close.remote() for actor in actors]
                self._ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
            finally:
                for actor in actors:
                    self._ray.kill(actor)


def _own_error(worker: int, cause: Exception) -> Exception:
    if isinstance(cause, SymrlError):
        return type(cause)(f"In worker {worker}: {cause}")
    return WorkerError(f"Worker {worker} failed: {cause!r}")


def _rounds(blocks: list[tuple[range, Block]], count: int) -> Iterator[_Round]:
    """The blocks of workers with the given environments, as one step of all `count` at a time."""
    turns, example = len(blocks[0][1].episodes), blocks[0][1].steps
    whole = example.map(lambda x: np.zeros((turns, count, *x.shape[1:]), x.dtype))
    infos, is_present = np.full((turns, count), {}), np.zeros(count, bool)
    for envs, block in blocks:
        for column, own in zip(whole.flat(), block.steps.flat(), strict=True):
            column[:, envs] = own.reshape(turns, len(envs), *own.shape[1:])
        if example.infos:
            infos[:, envs] = np.reshape(np.array(block.steps.infos), (turns, -1))
        is_present[envs] = True
    whole.worker[:] = np.where(is_present, np.arange(count), ABSENT)
    for turn, columns in enumerate(zip(*whole.flat(), strict=True)):
        steps = whole.like(columns)
        steps.infos = infos[turn].tolist() if example.infos else []
        yield steps, {envs[i]: x for envs, block in blocks for i, x in block.episodes[turn].items()}


def portable_registration(env_id: str | None) -> gym.envs.registration.EnvSpec | None:
    """Gymnasium's record of an id, in a form that another process can use."""
    if not env_id or (spec := registration(env_id)) is None:
        return None
    points = {name: str(getattr(spec, name)) for name in ("entry_point", "vector_entry_point")}
    # A worker has another __main__.
    loaded: State = {k: load_env_creator(x) for k, x in points.items() if x.startswith("__main__:")}
    return dataclasses.replace(spec, **loaded)
