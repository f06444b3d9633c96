"""Exploration noise, in units of half the action range."""

from collections.abc import Sequence

import numpy as np

from symrl.basics import checks
from symrl.basics.randomness import check_seed, generator_from
from symrl.basics.recipes import HasRecipe
from symrl.basics.types import State


class Noise(HasRecipe):
    """Without a `seed` of its own, a noise takes one from its agent, or else uses 0."""

    def __init__(self, sigma: float, seed: int | None) -> None:
        self.sigma = checks.number("sigma", sigma, at_least=0)
        self.seed = None if seed is None else check_seed(seed)
        self.reseed(self.seed or 0)

    def reseed(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def sample(self, shape: int | Sequence[int]) -> np.ndarray:
        """The next values, for one action or, as `(environments, *action_shape)`, for several."""
        raise NotImplementedError

    def reset(self, worker: int | None = None) -> None:
        """Begins an episode in one environment, or in all."""

    def get_state(self) -> State:
        return {"generator": self._generator.bit_generator.state}

    def set_state(self, state: State) -> None:
        self._generator = generator_from(state["generator"])

    def _recipe(self) -> dict[str, object]:
        return {"sigma": self.sigma, "seed": self.seed}


class GaussianNoise(Noise):
    """Independent normal draws with standard deviation `sigma`."""

    def __init__(self, sigma: float = 0.1, *, seed: int | None = None) -> None:
        super().__init__(sigma, seed)

    def sample(self, shape: int | Sequence[int]) -> np.ndarray:
        return self._generator.normal(0.0, self.sigma, shape)


class OrnsteinUhlenbeckNoise(Noise):
    """x += theta * (mu - x) + sigma * N(0, 1), which starts each episode at `mu`."""

    def __init__(
        self, sigma: float = 0.3, *, theta: float = 0.15, mu: float = 0.0, seed: int | None = None
    ) -> None:
        super().__init__(sigma, seed)
        self.theta = checks.number("theta", theta, at_least=0, at_most=1)
        self.mu = checks.number("mu", mu)
        self._x: np.ndarray | None = None

    def sample(self, shape: int | Sequence[int]) -> np.ndarray:
        kick = self._generator.normal(0.0, self.sigma, shape)
        x = self.mu if self._x is None or self._x.shape != kick.shape else self._x
        self._x = np.asarray(x + self.theta * (self.mu - x) + kick)
        return self._x.copy()

    def reset(self, worker: int | None = None) -> None:
        if worker is None:
            self._x = None
        elif self._x is not None:
            self._x[worker : worker + 1] = self.mu

    def get_state(self) -> State:
        return super().get_state() | {"x": None if self._x is None else self._x.copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._x = None if state.get("x") is None else np.array(checks.finite("x", state["x"]))

    def _recipe(self) -> dict[str, object]:
        return super()._recipe() | {"theta": self.theta, "mu": self.mu}
