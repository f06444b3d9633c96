"""The ways in which agents turn a policy into exploring actions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from symrl.randomness import Stock, derive, generator_from
from symrl.search import SearchDistribution

Choice = tuple[np.ndarray, Any]
"""The actions for the environments, and what the learner stores for each of them."""


class Actor(Protocol):
    """A policy on the host, for a fixed number of rows."""

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]: ...

    def values(self) -> list[np.ndarray]:
        """The flat parameters, then the state."""

    def bind(self, *values: np.ndarray) -> Callable[..., Sequence[np.ndarray]]: ...


class Explorer:
    """Row `i` of each batch of observations belongs to environment `i`."""

    samples = False
    """Whether its actor takes noise after the observations."""

    def __init__(self, space: Any, seed: int) -> None:
        self._space = space
        self._stock = Stock(np.random.default_rng(seed))
        self.acts_randomly = False

    def __call__(self, actor: Actor, leaves: list[np.ndarray]) -> Choice:
        if self.acts_randomly:
            actions = stored = self._draw_action(len(leaves[0]))
        else:
            actions, stored = self._choose(actor, leaves)
        return actions.astype(self._space.dtype, copy=False), stored

    def _choose(self, actor: Actor, leaves: list[np.ndarray]) -> Choice:
        raise NotImplementedError

    def _draw_action(self, rows: int) -> np.ndarray:
        space = self._space
        return self._stock.generator.uniform(space.low, space.high, (rows, *space.shape))

    def reset(self, env: int | None = None) -> None:
        """Begins an episode in one environment, or in all."""

    def reseed(self, seed: int) -> None:
        self._stock = Stock(np.random.default_rng(seed))

    def get_settings(self) -> dict[str, Any]:
        """What learning or the user may change, and a remote copy has to follow."""
        return {"acts_randomly": self.acts_randomly}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        """Takes any of them."""
        self.acts_randomly = settings.get("acts_randomly", self.acts_randomly)

    def get_state(self) -> dict[str, Any]:
        return {"generator": self._stock.generator.bit_generator.state}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._stock = Stock(generator_from(state["generator"]))


class NoisyExplorer(Explorer):
    """Gives a deterministic policy noise, which that adds to its actions before it clips them."""

    samples = True

    def __init__(self, space: Any, seed: int, noise: Any, dtype: np.dtype) -> None:
        super().__init__(space, seed)
        self._shape, self._dtype = space.shape, dtype
        self.noise = noise
        if getattr(noise, "seed", None) is None:
            self.reseed(seed)

    def _choose(self, actor: Actor, leaves: list[np.ndarray]) -> Choice:
        shape = (len(leaves[0]), *self._shape)
        noise = np.asarray(self.noise.sample(shape), self._dtype)
        (actions,) = actor(
            *leaves, noise if noise.shape == shape else np.broadcast_to(noise, shape)
        )
        return actions, actions

    def reset(self, env: int | None = None) -> None:
        self.noise.reset(env)

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        if hasattr(self.noise, "reseed"):
            self.noise.reseed(derive(seed, "noise"))

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"sigma": getattr(self.noise, "sigma", None)}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        super().set_settings(settings)
        if "sigma" in settings:
            self.noise.sigma = settings["sigma"]

    def get_state(self) -> dict[str, Any]:
        noise = self.noise.get_state() if hasattr(self.noise, "get_state") else None
        return super().get_state() | {"noise": noise}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if state["noise"] is not None and hasattr(self.noise, "set_state"):
            self.noise.set_state(state["noise"])


class SamplingExplorer(Explorer):
    """Samples a stochastic policy. The environment gets the clipped action, the learner the raw."""

    samples = True

    def __init__(self, space: Any, seed: int, kind: str, size: int) -> None:
        super().__init__(space, seed)
        self._kind, self._size = kind, size

    def _choose(self, actor: Actor, leaves: list[np.ndarray]) -> Choice:
        actions, raw = actor(*leaves, self._stock.take(self._kind, (len(leaves[0]), self._size)))
        return actions, raw


class ParameterExplorer(Explorer):
    """Acts greedily with parameters that are drawn anew for each episode, around the policy's.

    The learner gets the score of the draw, so an episode that outlasts an update still counts
    for the distribution that it came from.
    """

    def __init__(self, space: Any, seed: int, search: SearchDistribution) -> None:
        super().__init__(space, seed)
        self.search = search
        self._draws: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def _choose(self, actor: Actor, leaves: list[np.ndarray]) -> Choice:
        flat, *state = actor.values()
        actions, scores = [], []
        for env in range(len(leaves[0])):
            if env not in self._draws:
                self.search.mean = flat.astype(np.float64)
                theta = self.search.sample(self._stock.generator)
                self._draws[env] = theta.astype(flat.dtype), self.search.diff_log(theta)
            theta, score = self._draws[env]
            actions.append(actor.bind(theta, *state)(*[x[env : env + 1] for x in leaves])[0][0])
            scores.append(score)
        return np.array(actions), scores

    def reset(self, env: int | None = None) -> None:
        self._draws = {i: draw for i, draw in self._draws.items() if env not in (None, i)}

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"search": self.search.get_parameters()}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        super().set_settings(settings)
        if "search" in settings:
            self.search.set_parameters(settings["search"])

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"draws": [[i, *draw] for i, draw in self._draws.items()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._draws = {i: (np.array(theta), np.array(score)) for i, theta, score in state["draws"]}
