"""The ways in which agents turn a policy into exploring actions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array, is_traced
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.recording import Held, traceable
from symrl.errors import UsageError
from symrl.experience.masks import Mask
from symrl.experience.transitions import ABSENT
from symrl.search import SearchDistribution
from symrl.utils.actions import action_field
from symrl.utils.schedules import CosineSchedule, LinearSchedule, Schedule, Scheduled
from symrl.utils.seeds import derive, generator_from
from symrl.utils.types import State

_Run = Callable[..., Sequence[np.ndarray]]


class PolicyFunction(Protocol):
    """A policy on the host, for a fixed number of rows."""

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]: ...

    def values(self) -> list[np.ndarray]:
        """The flat parameters, then the state."""

    def bind(self, *values: np.ndarray) -> _Run: ...


class Explorer:
    """Chooses the actions of training. Row `i` of each batch belongs to environment `i`.

    Subclasses write `choose`. Each worker gets a pickled copy, so it should not hold the agent.
    It draws from `generator`, which is seeded and saved, and finds the run's steps in `steps`.

    Args:
        space: The action space.
        seed: Seeds `generator`; an agent replaces it with one of its own.
    """

    samples = False
    """Whether its actor takes noise after the observations."""
    acts_singly = False
    """Whether its actor takes one row, however many environments there are."""
    mask: Mask | None = None
    """The form of the action masks, if there are any."""
    is_primed = Held[bool](bool)
    """Whether the policy has learned from recorded data, and so acts during warm-up too."""
    steps = Held[int](np.int64)
    """The run's environment steps so far; on a worker, those at the start of its block."""

    def __init__(self, space: gym.Space, seed: int = 0) -> None:
        self._action = action_field(space)
        self.generator, self._streams = np.random.default_rng(seed), Streams(seed)
        """The first is for yours to draw from: seeded, different on each worker, and saved."""
        self.steps, self.is_primed, self.random_steps = 0, False, 0
        """Until the last of these the actions are uniform, and `choose` is not asked."""

    def choose(
        self, actor: PolicyFunction, leaves: list[np.ndarray]
    ) -> tuple[np.ndarray, ArrayLike]:
        """Chooses an action for each of N environments.

        Args:
            actor: The policy. `actor(*leaves)[0]` are its greedy actions.
            leaves: The leaves of the observations, each `(N, ...)`, and then any action masks.

        Returns:
            The actions, `(N, *action_shape)`, and what to store as each.
        """
        raise UsageError("This policy has no way to explore; an agent gives one in its build.")

    @traceable
    def extras(self, leaves: list[np.ndarray]) -> Mapping[str, ArrayLike]:
        """Named values to keep with the steps just chosen, each with a row for each environment."""
        return {}

    @traceable
    def uniform(self, rows: int) -> np.ndarray:
        """Actions from all over the space."""
        field, shape = self._action, (rows, *self._action.shape)
        fractions = self._streams.draw("fraction", shape)
        if field.counts is None:
            low, high = (x.astype(np.float64) for x in (field.space.low, field.space.high))
            return low + (high - low) * fractions
        choices = (fractions.reshape(rows, -1) * field.counts).astype(np.int64)
        return (field.start + choices).reshape(shape).astype(field.dtype)

    @traceable
    def allowed(self, leaves: list[np.ndarray]) -> np.ndarray:
        """Uniform actions among those that any masks allow."""
        if self.mask is None:
            return self.uniform(len(leaves[0]))
        return self.mask.best(self._streams.draw("fraction", leaves[-1].shape), leaves[-1])

    def taken(self, stored: ArrayLike) -> np.ndarray | None:
        """The action that the environment got, given what was stored; None if that cannot tell."""
        field = self._action
        action, space = np.array(stored, field.space.dtype), field.space
        return field.nested(action.clip(space.low, space.high) if field.counts is None else action)

    @traceable
    def note(self, envs: ArrayLike, are_last: ArrayLike) -> None:
        """Hears that these environments have taken the actions chosen last."""
        if is_traced(envs):  # a traceable `reset` takes all rows at once, absent ones too
            return self.reset(cast(int, np.where(are_last, envs, ABSENT)))
        for row in np.asarray(are_last).nonzero()[0]:
            if (env := np.asarray(envs).item(row)) != ABSENT:
                self.reset(env)

    @traceable
    def reset(self, env: int | None = None) -> None:
        """Begins an episode in one environment, or in all."""

    def reseed(self, seed: int) -> None:
        """Starts its draws again from `seed`, as each worker does."""
        self.generator = np.random.default_rng(seed)
        self._streams.set_state({"seed": seed, "count": 0})

    def get_settings(self) -> State:
        """What learning or the user may change, and a remote copy has to follow."""
        return {"steps": self.steps, "is_primed": self.is_primed}

    def set_settings(self, settings: State) -> None:
        """Takes any of those that `get_settings` gives."""
        self.steps = settings.get("steps", self.steps)
        self.is_primed = settings.get("is_primed", self.is_primed)

    def get_state(self) -> State:
        """What a checkpoint keeps of it. Plain attributes of yours are saved without this."""
        generators = {**self.generator.bit_generator.state, **self._streams.get_state()}
        return {"generator": generators, "is_primed": self.is_primed}

    def set_state(self, state: State) -> None:
        """Restores what `get_state` gave."""
        self.generator = generator_from(state["generator"])
        self._streams.set_state(state["generator"])
        self.is_primed = bool(state["is_primed"])


class NoisyExplorer(Explorer):
    """Gives a deterministic policy noise, which that adds to its actions before it clips them."""

    samples = True

    def __init__(
        self, space: gym.Space, seed: int, noise: Any, dtype: np.dtype, schedule: Schedule | None
    ) -> None:
        super().__init__(space, seed)
        self.noise, self._float, self._schedule = noise, dtype, schedule
        if getattr(noise, "seed", None) is None:
            self.reseed(seed)

    @traceable
    def choose(
        self, actor: PolicyFunction, leaves: list[np.ndarray]
    ) -> tuple[np.ndarray, ArrayLike]:
        self._require_traceable_noise("sample")
        if self._schedule is not None:
            self.noise.sigma = self._schedule(self.steps)
        shape = (len(leaves[0]), *self._action.shape)
        noise = as_array(self.noise.sample(shape), self._float)
        (actions,) = actor(
            *leaves, noise if noise.shape == shape else np.broadcast_to(noise, shape)
        )
        return actions, actions

    @traceable
    def reset(self, env: int | None = None) -> None:
        self._require_traceable_noise("reset")
        self.noise.reset(env)

    def _require_traceable_noise(self, method: str) -> None:
        recording.fixed(self, "noise")
        recording.require_traceable(self.noise, method)

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        if hasattr(self.noise, "reseed"):
            self.noise.reseed(derive(seed, "noise"))

    def get_settings(self) -> State:
        return super().get_settings() | {"sigma": getattr(self.noise, "sigma", None)}

    def set_settings(self, settings: State) -> None:
        super().set_settings(settings)
        if "sigma" in settings:
            self.noise.sigma = settings["sigma"]

    def get_state(self) -> State:
        noise = self.noise.get_state() if hasattr(self.noise, "get_state") else None
        return super().get_state() | {"noise": noise}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        if state["noise"] is not None and hasattr(self.noise, "set_state"):
            self.noise.set_state(state["noise"])


class EpsilonExplorer(Explorer):
    """Acts greedily in `space`, but uniformly with probability `epsilon`, a number or a schedule.

    A schedule from 1 is a warm-up, so a policy that has learned from recorded data gets its end.
    """

    def __init__(self, space: gym.Space, epsilon: Scheduled) -> None:
        super().__init__(space)
        self._epsilon = epsilon

    @traceable
    def choose(
        self, actor: PolicyFunction, leaves: list[np.ndarray]
    ) -> tuple[np.ndarray, ArrayLike]:
        schedule = self._epsilon
        if callable(schedule) and type(schedule) not in (LinearSchedule, CosineSchedule):
            recording.on_host("epsilon is a function")
        epsilon: ArrayLike = schedule(self.steps) if callable(schedule) else schedule
        if isinstance(schedule, Schedule) and schedule.start == 1:
            epsilon = np.where(self.is_primed, schedule.end, epsilon)
        greedy = actor(*leaves)[0]
        draws = self._streams.draw("fraction", (len(greedy), *[1] * (greedy.ndim - 1)))
        actions = np.where(draws < epsilon, self.allowed(leaves), greedy)
        return actions, actions


class ParameterExplorer(Explorer):
    """Acts greedily with parameters that are drawn anew for each episode, around the policy's.

    The learner gets the score of the draw, so an episode that outlasts an update still counts
    for the distribution that it came from.
    """

    acts_singly = True

    def __init__(self, space: gym.Space, search: SearchDistribution) -> None:
        super().__init__(space)
        self.search, self.scale = search, 1.0
        """A factor on each draw's distance from the mean, which its score leaves out."""
        self._draws: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._bound: tuple[object, dict[int, tuple[np.ndarray, _Run]]] = None, {}

    def choose(
        self, actor: PolicyFunction, leaves: list[np.ndarray]
    ) -> tuple[np.ndarray, ArrayLike]:
        flat, *state = actor.values()
        actions, scores = [], []
        if state or actor is not self._bound[0]:  # a normaliser's statistics keep changing
            self._bound = actor, {}
        bound = self._bound[1]
        for env in range(len(leaves[0])):
            if env not in self._draws:
                self.search.mean = flat.astype(np.float64)
                theta = self.search.sample(self.generator)
                played = theta + (1 - self.scale) * (self.search.mean - theta)
                self._draws[env] = played.astype(flat.dtype), self.search.diff_log(theta)
            theta, score = self._draws[env]
            if bound.get(env, (None,))[0] is not theta:
                bound[env] = theta, actor.bind(theta, *state)
            actions.append(bound[env][1](*[x[env : env + 1] for x in leaves])[0][0])
            scores.append(score)
        return np.array(actions), scores

    def __getstate__(self) -> State:
        return vars(self) | {"_bound": (None, {})}

    def taken(self, stored: ArrayLike) -> None:
        return None

    def reset(self, env: int | None = None) -> None:
        self._draws = {i: draw for i, draw in self._draws.items() if env not in (None, i)}

    def get_settings(self) -> State:
        return super().get_settings() | {
            "search": self.search.get_parameters(),
            "scale": self.scale,
        }

    def set_settings(self, settings: State) -> None:
        super().set_settings(settings)
        if "search" in settings:
            self.search.set_parameters(settings["search"])
        self.scale = settings.get("scale", self.scale)

    def get_state(self) -> State:
        return super().get_state() | {"draws": [[i, *draw] for i, draw in self._draws.items()]}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._draws = {i: (np.array(theta), np.array(score)) for i, theta, score in state["draws"]}
