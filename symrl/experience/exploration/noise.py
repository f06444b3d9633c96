"""Exploration noise, in units of half the action range."""

import copy
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from symrl.checkpoint.declared import HasState
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.recording import Buffer, Held, traceable
from symrl.utils import checks
from symrl.utils.recipes import HasRecipe
from symrl.utils.seeds import check_seed


class Noise(HasRecipe, HasState):
    """Without a `seed` of its own, a noise takes one from its agent, or else uses 0."""

    _SAVED: ClassVar[tuple[str, ...]] = ("_generator",)
    sigma = Held[float](np.float64, resizes=True)

    def __init__(self, sigma: float, seed: int | None) -> None:
        self.sigma = checks.number("sigma", sigma, at_least=0)
        self.seed = None if seed is None else check_seed(seed)
        self._generator = Streams(self.seed or 0)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def reseed(self, seed: int) -> None:
        """Starts its draws again from `seed`."""
        self._generator.set_state({"seed": seed, "count": 0})

    def sample(self, shape: int | Sequence[int]) -> np.ndarray:
        """The next values, for one action or, as `(environments, *action_shape)`, for several."""
        raise NotImplementedError

    @traceable
    def reset(self, worker: int | None = None) -> None:
        """Begins an episode in one environment, or in all."""

    def _kick(self, shape: int | Sequence[int]) -> np.ndarray:
        for name in ("sigma", "theta", "mu") if recording.current() else ():
            if not isinstance(getattr(type(self), name, Noise.sigma), Held):
                recording.on_host(f"{type(self).__name__} has a {name} of its own")
        sizes = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
        return self.sigma * as_array(self._generator.draw("normal", sizes), np.float64)

    def _recipe(self) -> dict[str, object]:
        return {"sigma": self.sigma, "seed": self.seed}


class GaussianNoise(Noise):
    """Independent normal draws, as in TD3 (Fujimoto et al., 2018).

    Args:
        sigma: The standard deviation, in half action ranges.
        seed: By default it takes one from its agent.
    """

    def __init__(self, sigma: float = 0.1, *, seed: int | None = None) -> None:
        super().__init__(sigma, seed)

    @traceable
    def sample(self, shape: int | Sequence[int]) -> np.ndarray:
        return self._kick(shape)


class OrnsteinUhlenbeckNoise(Noise):
    """Noise that drifts (Uhlenbeck and Ornstein, 1930), as in DDPG's paper.

    Each step is x += theta * (mu - x) + sigma * N(0, 1), in half action ranges. Each environment
    has its own x, which starts an episode at `mu`.

    Args:
        sigma: The standard deviation of each kick.
        theta: How far x returns towards `mu` at each step, from 0 to 1.
        mu: The mean.
        seed: By default it takes one from its agent.
    """

    _SAVED = ("_x",)
    theta, mu = Held[float](np.float64, resizes=True), Held[float](np.float64, resizes=True)

    def __init__(
        self, sigma: float = 0.3, *, theta: float = 0.15, mu: float = 0.0, seed: int | None = None
    ) -> None:
        super().__init__(sigma, seed)
        self.theta = checks.number("theta", theta, at_least=0, at_most=1)
        self.mu = checks.number("mu", mu)
        self._state: Buffer | None = None

    @traceable
    def sample(self, shape: int | Sequence[int]) -> np.ndarray:
        kick = self._kick(shape)
        rows = np.arange(len(kicks := kick if kick.ndim else kick.reshape(1)))
        state = self._state_for(kicks.shape)
        x = state.rows(rows)
        state.put(rows, x := x + self.theta * (self.mu - x) + kicks)
        return x.reshape(kick.shape)

    def _state_for(self, shape: tuple[int, ...]) -> Buffer:
        """With at least so many rows. Those that it has keep their values."""
        old = (
            self._state.array if self._state and self._state.shape[1:] == shape[1:] else np.zeros(0)
        )
        if self._state is None or len(old) < shape[0]:
            with recording.into(None):
                self._state = Buffer(np.full(shape, self.mu, np.float64))
            self._state.array[: len(old)] = old.reshape(-1, *shape[1:])
        recording.fixed(self, "_state")
        return self._state

    @traceable
    def reset(self, worker: int | None = None) -> None:
        recording.fixed(self, "_state")
        if self._state is not None and worker is None:
            self._state.set(self.mu)
        elif self._state is not None:
            self._state.put(worker, self.mu)  # type: ignore[arg-type]

    @property
    def _x(self) -> np.ndarray | None:
        return None if self._state is None else self._state.array.copy()

    @_x.setter
    def _x(self, x: np.ndarray | None) -> None:
        self._state = None if x is None else Buffer(np.array(checks.finite("x", x), np.float64))

    def _recipe(self) -> dict[str, object]:
        return super()._recipe() | {"theta": self.theta, "mu": self.mu}
