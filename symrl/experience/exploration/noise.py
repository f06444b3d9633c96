"""Exploration noise, in units of half the action range."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.arrays import as_array
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.recording import Buffer, Held, traceable
from symrl.utils import checks
from symrl.utils.recipes import HasRecipe
from symrl.utils.seeds import check_seed
from symrl.utils.types import State


class Noise(HasRecipe):
    """Without a `seed` of its own, a noise takes one from its agent, or else uses 0."""

    sigma = Held[float](np.float64, resizes=True)

    def __init__(self, sigma: float, seed: int | None) -> None:
        self.sigma = checks.number("sigma", sigma, at_least=0)
        self.seed = None if seed is None else check_seed(seed)
        self._streams = Streams(self.seed or 0)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def reseed(self, seed: int) -> None:
        self._streams.set_state({"seed": seed, "count": 0})

    def sample(self, shape: int | Sequence[int]) -> np.ndarray:
        """The next values, for one action or, as `(environments, *action_shape)`, for several."""
        raise NotImplementedError

    @traceable
    def reset(self, worker: int | None = None) -> None:
        """Begins an episode in one environment, or in all."""

    def get_state(self) -> State:
        return {"generator": self._streams.get_state()}

    def set_state(self, state: State) -> None:
        self._streams.set_state(state["generator"])

    def _kick(self, shape: int | Sequence[int]) -> np.ndarray:
        for name in ("sigma", "theta", "mu") if recording.current() else ():
            if not isinstance(getattr(type(self), name, Noise.sigma), Held):
                recording.on_host(f"{type(self).__name__} has a {name} of its own")
        sizes = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
        return self.sigma * as_array(self._streams.draw("normal", sizes), np.float64)

    def _recipe(self) -> dict[str, object]:
        return {"sigma": self.sigma, "seed": self.seed}


class GaussianNoise(Noise):
    """Independent normal draws with standard deviation `sigma`."""

    def __init__(self, sigma: float = 0.1, *, seed: int | None = None) -> None:
        super().__init__(sigma, seed)

    @traceable
    def sample(self, shape: int | Sequence[int]) -> np.ndarray:
        return self._kick(shape)


class OrnsteinUhlenbeckNoise(Noise):
    """x += theta * (mu - x) + sigma * N(0, 1), which starts each episode at `mu`."""

    theta, mu = Held[float](np.float64, resizes=True), Held[float](np.float64, resizes=True)

    def __init__(
        self, sigma: float = 0.3, *, theta: float = 0.15, mu: float = 0.0, seed: int | None = None
    ) -> None:
        super().__init__(sigma, seed)
        self.theta = checks.number("theta", theta, at_least=0, at_most=1)
        self.mu = checks.number("mu", mu)
        self._x: Buffer | None = None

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
        old = self._x.array if self._x and self._x.shape[1:] == shape[1:] else np.zeros(0)
        if self._x is None or len(old) < shape[0]:
            with recording.into(None):
                self._x = Buffer(np.full(shape, self.mu, np.float64))
            self._x.array[: len(old)] = old.reshape(-1, *shape[1:])
        recording.fixed(self, "_x")
        return self._x

    @traceable
    def reset(self, worker: int | None = None) -> None:
        recording.fixed(self, "_x")
        if self._x is not None and worker is None:
            self._x.set(self.mu)
        elif self._x is not None:
            self._x.put(worker, self.mu)  # type: ignore[arg-type]

    def get_state(self) -> State:
        return super().get_state() | {"x": self._x and self._x.array.copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._x = None if state["x"] is None else Buffer(np.array(checks.finite("x", state["x"])))

    def _recipe(self) -> dict[str, object]:
        return super()._recipe() | {"theta": self.theta, "mu": self.mu}
