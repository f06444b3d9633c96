"""Reward smoothing within an episode (DreamSmooth, Lee et al. 2023): wrappers and functions."""

import copy
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from symrl.basics import checks
from symrl.basics.recipes import HasRecipe
from symrl.basics.types import State
from symrl.errors import InvalidInputError, UsageError
from symrl.experience.replay import kernels, states
from symrl.experience.replay.buffer import ReplayBuffer
from symrl.experience.steps import (
    Step,
    Worker,
    boundaries,
    episode_ends,
    flag,
    length,
    require,
    worker_key,
)

Episode = MutableMapping[str, Any]
Kernel = Callable[[np.ndarray], np.ndarray]
# Steps that wait for their episode's end, each with the `load` that it came with.
Held = deque[tuple[dict[str, Any], bool]]

_IMMUTABLE = (float, int, str, np.number, np.bool_)
_LONG_EPISODE = 1000


def gaussian_rewards(episode: Episode, sigma: float, *, preserve_return: bool = False) -> None:
    """Smooths `episode["reward"]`, shaped `(T, ...)`, as `GaussianSmoothing` does.

    The dict gets a new `reward`, and the old one as `reward_raw`. Nothing happens if it has
    that key already, or if `sigma` is 0.
    """
    sigma, preserve = _sigma(sigma), checks.flag("preserve_return", preserve_return)
    _smooth_episode(episode, sigma, lambda r: kernels.gaussian(r, sigma, preserve))


def exponential_rewards(episode: Episode, alpha: float, *, preserve_return: bool = False) -> None:
    """As `gaussian_rewards`, with the average of `ExponentialSmoothing`."""
    alpha, preserve = _alpha(alpha), checks.flag("preserve_return", preserve_return)
    _smooth_episode(episode, alpha, lambda r: kernels.exponential(r, alpha, preserve))


def uniform_rewards(
    episode: Episode, delta: int, kernel_type: str = "uniform", *, preserve_return: bool = False
) -> None:
    """As `gaussian_rewards`, with the window of `UniformSmoothing`."""
    delta, preserve = _delta(delta), checks.flag("preserve_return", preserve_return)
    kind = checks.choice("kernel_type", kernel_type, kernels.UNIFORM_KINDS)
    _smooth_episode(episode, delta, lambda r: kernels.uniform(r, delta, kind, preserve))


class _Smoothing(HasRecipe):
    """Holds each worker's episode, and passes it on smoothed once it ends.

    Of a long episode, the steps that no later reward can change are passed on before.
    """

    _KIND: str

    def __init__(self, replay: Any, preserve_return: bool) -> None:
        if isinstance(replay, type) or not callable(getattr(replay, "add", None)):
            raise InvalidInputError(
                "replay must be an object with add(step, worker, load), such as "
                f"ReplayBuffer(100_000); got {replay!r:.80}."
            )
        self.replay = replay
        self.preserve_return = checks.flag("preserve_return", preserve_return)
        self._held: dict[Worker, Held] = {}
        # The raw rewards just before the held steps, where those are not the episode's first.
        self._earlier: dict[Worker, np.ndarray] = {}
        # The latest smoothed reward of each worker whose steps are passed on at once.
        self._averages: dict[Worker, np.ndarray] = {}

    def __getattr__(self, name: str) -> Any:
        # copy and pickle look for special names, also on an object that has no replay yet.
        if name == "replay" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.replay, name)

    def __len__(self) -> int:
        return len(self.replay)

    def __bool__(self) -> bool:
        return bool(self.replay)

    def add(self, step: Step, worker: Worker = 0, load: bool = False) -> None:
        """Takes the next step of `worker`: a dict with at least `reward` and `is_last`.

        The replay gets it with a smoothed `reward` and the original as `reward_raw`. A step
        that has `reward_raw` already is passed on as it is.
        """
        worker, load = worker_key(worker), flag("load", load)
        if (buffer := self._buffer()) is not None:
            buffer._ring_for(step)  # noqa: SLF001
        else:
            _check_reward(step)
        first, _, last = boundaries(step)
        held = self._held.get(worker)
        # Smoothed steps are still held only if passing them on was interrupted.
        if first or "reward_raw" in step or (held and "reward_raw" in held[0][0]):
            self._release(worker)
        if "reward_raw" in step:
            self.replay.add(dict(step), worker, load)
            return
        self._take(step, worker, load)
        if last:
            self._release(worker)
        elif held and len(held) > _LONG_EPISODE + 2 * self._reach:
            self._release(worker, keep=self._reach)

    def extend(self, steps: Step) -> None:
        """Smooths each episode in `steps`, then hands all to the replay's own `extend`."""
        if not hasattr(self.replay, "extend"):
            raise UsageError(f"{type(self.replay).__name__} has no extend: add each step instead.")
        require(steps, "reward")
        if "reward_raw" not in steps:
            ends = episode_ends(steps, length("reward", steps["reward"]))
            rewards = checks.finite("reward", steps["reward"])
            episodes = np.split(rewards, np.flatnonzero(ends[:-1]) + 1)
            smoothed = np.concatenate([_smoothed(part, self._kernel) for part in episodes])
            steps = {**steps, "reward": smoothed, "reward_raw": steps["reward"]}
        self.replay.extend(steps)

    def flush(self, worker: Worker | None = None) -> None:
        """Ends the episode of `worker`, or of all, and passes its held steps on."""
        for key in [*self._held, *self._averages] if worker is None else [worker_key(worker)]:
            self._release(key)
        # The rewards are smoothed up to here, so an n-step return must stop here too.
        if (buffer := self._buffer()) is not None:
            buffer.end_episode(worker)

    def end_episode(self, worker: Worker | None = None) -> None:
        """As `flush`, and calls the replay's `end_episode` if it has one."""
        self.flush(worker)
        if hasattr(self.replay, "end_episode"):
            self.replay.end_episode(worker)

    def clear(self) -> None:
        """Drops the held steps, and calls the replay's `clear` if it has one."""
        self._held.clear()
        self._earlier.clear()
        self._averages.clear()
        if hasattr(self.replay, "clear"):
            self.replay.clear()

    def get_state(self) -> State:
        """The unfinished episodes, and the replay's state if it has `get_state`."""
        return {
            "smoothing": self._KIND,
            "held": [
                {
                    "worker": worker,
                    "steps": states.save_values([step for step, _ in held]),
                    "load": np.array([load for _, load in held]),
                    "earlier": self._earlier.get(worker),
                }
                for worker, held in self._held.items()
                if held
            ],
            "averages": [[worker, average] for worker, average in self._averages.items()],
            "replay": self.replay.get_state() if hasattr(self.replay, "get_state") else None,
        }

    def set_state(self, state: State) -> None:
        """Restores a copy of what `get_state` gave."""
        with states.reading(self):
            if state["smoothing"] != self._KIND:
                raise ValueError(f"it comes from {state['smoothing']} smoothing.")
            held = {worker_key(part["worker"]): self._load_held(part) for part in state["held"]}
            averages = {
                worker_key(worker): checks.finite("average", average).astype(np.float64)
                for worker, average in state["averages"]
            }
            earlier = {
                worker_key(part["worker"]): np.array(checks.finite("earlier", part["earlier"]))
                for part in state["held"]
                if part.get("earlier") is not None
            }
            inner = state["replay"]
            if inner is not None and not hasattr(self.replay, "set_state"):
                raise ValueError(f"{type(self.replay).__name__} has no set_state for its steps.")
        if inner is not None:
            self.replay.set_state(inner)
        self._held, self._averages, self._earlier = held, averages, earlier

    def _kernel(self, rewards: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def _reach(self) -> int:
        """Beyond this many steps, neither a reward nor an episode's end changes a smoothed one."""
        raise NotImplementedError

    def _buffer(self) -> ReplayBuffer | None:
        """The innermost replay, if it is one of symrl's and so can check a step in advance."""
        replay = self.replay
        while isinstance(replay, _Smoothing):
            replay = replay.replay
        return replay if isinstance(replay, ReplayBuffer) else None

    def _take(self, step: Step, worker: Worker, load: bool) -> None:
        if held := self._held.get(worker):
            _check_like(step["reward"], held[0][0]["reward"])
        kept = {key: _copy(value) for key, value in step.items()}
        self._held.setdefault(worker, deque()).append((kept, load))

    def _release(self, worker: Worker, keep: int = 0) -> None:
        self._averages.pop(worker, None)
        held, earlier = self._held.get(worker), self._earlier.pop(worker, None)
        if held and "reward_raw" not in held[0][0]:
            rewards = np.array([np.ravel(step["reward"]) for step, _ in held], np.float64)
            rewards = rewards if earlier is None else np.concatenate([earlier, rewards])
            ready = _smoothed(rewards, self._kernel)[-len(held) : len(rewards) - keep]
            if keep:
                self._earlier[worker] = rewards[-2 * keep : -keep]
            for (step, _), reward in zip(held, ready, strict=False):
                step |= _rewards(reward, step["reward"])
        # One step that a foreign replay refuses must not take the others with it.
        errors = []
        while held and len(held) > keep:
            step, load = held.popleft()
            try:
                self.replay.add(step, worker, load)
            except Exception as error:
                errors.append(error)
        if not held:
            self._held.pop(worker, None)
        if errors:
            raise errors[0]

    def _load_held(self, saved: State) -> Held:
        loads = [flag("load", load) for load in saved["load"]]
        steps = states.load_values(saved["steps"], len(loads))
        buffer = self._buffer()
        for step in steps:
            _check_reward(step)
            _check_like(step["reward"], steps[0]["reward"])
            if buffer is not None and buffer._ring is not None:  # noqa: SLF001
                buffer._ring_for(step)  # noqa: SLF001
        return deque(zip(steps, loads, strict=True))

    def _recipe(self) -> State:
        return {"replay": self.replay, "preserve_return": self.preserve_return}


class GaussianSmoothing(_Smoothing):
    """Blurs each episode's rewards with a Gaussian of `sigma` steps on their way into `replay`.

    Indices are clamped at an episode's ends, which changes its total. With `preserve_return`,
    each reward is spread with weights that sum to one inside the episode.
    """

    _KIND = "gaussian"

    def __init__(
        self, replay: object, sigma: float = 3.0, *, preserve_return: bool = False
    ) -> None:
        super().__init__(replay, preserve_return)
        self.sigma = _sigma(sigma)

    def _kernel(self, rewards: np.ndarray) -> np.ndarray:
        return kernels.gaussian(rewards, self.sigma, self.preserve_return)

    @property
    def _reach(self) -> int:
        return int(8 * self.sigma) + 2

    def _recipe(self) -> State:
        return super()._recipe() | {"sigma": self.sigma}


class UniformSmoothing(_Smoothing):
    """As `GaussianSmoothing`, with the mean over `delta` steps.

    `kernel_type` says where a reward spreads: around its step ("uniform"), to the steps before
    it ("uniform_before"), or to those after it ("uniform_after").
    """

    _KIND = "uniform"

    def __init__(
        self,
        replay: object,
        delta: int = 9,
        kernel_type: str = "uniform",
        *,
        preserve_return: bool = False,
    ) -> None:
        super().__init__(replay, preserve_return)
        self.delta = _delta(delta)
        self.kernel_type = checks.choice("kernel_type", kernel_type, kernels.UNIFORM_KINDS)

    def _kernel(self, rewards: np.ndarray) -> np.ndarray:
        return kernels.uniform(rewards, self.delta, self.kernel_type, self.preserve_return)

    @property
    def _reach(self) -> int:
        return 2 * self.delta + 1

    def _recipe(self) -> State:
        return super()._recipe() | {"delta": self.delta, "kernel_type": self.kernel_type}


class ExponentialSmoothing(_Smoothing):
    """As `GaussianSmoothing`, with s[t] = alpha * s[t-1] + (1 - alpha) * r[t] and s[0] = r[0].

    Steps are passed on at once, except with `preserve_return`, whose weights depend on the
    episode's length.
    """

    _KIND = "exponential"

    def __init__(
        self, replay: object, alpha: float = 0.33, *, preserve_return: bool = False
    ) -> None:
        super().__init__(replay, preserve_return)
        self.alpha = _alpha(alpha)

    def _kernel(self, rewards: np.ndarray) -> np.ndarray:
        return kernels.exponential(rewards, self.alpha, self.preserve_return)

    @property
    def _reach(self) -> int:
        return int(40 / (1 - self.alpha))  # alpha to this power is below float64's rounding

    def _take(self, step: Step, worker: Worker, load: bool) -> None:
        if self.preserve_return or worker in self._held:
            return super()._take(step, worker, load)
        average = np.array(step["reward"], np.float64).ravel()
        if worker in self._averages:
            _check_like(step["reward"], self._averages[worker])
            average = self.alpha * self._averages[worker] + (1 - self.alpha) * average
        self.replay.add({**step, **_rewards(average, _copy(step["reward"]))}, worker, load)
        self._averages[worker] = average

    def _recipe(self) -> State:
        return super()._recipe() | {"alpha": self.alpha}


def _sigma(value: object) -> float:
    return checks.number("sigma", value, at_least=0, at_most=100_000)


def _alpha(value: object) -> float:
    return checks.number("alpha", value, at_least=0, below=1)


def _delta(value: object) -> int:
    return checks.integer("delta", value, at_least=0, at_most=1_000_000)


def _smooth_episode(episode: Episode, amount: float, kernel: Kernel) -> None:
    require(episode, "reward")
    if amount == 0 or "reward_raw" in episode:
        return
    length("reward", episode["reward"])
    rewards = checks.finite("reward", episode["reward"])
    episode.update(reward=_smoothed(rewards, kernel), reward_raw=rewards.copy())


def _smoothed(rewards: np.ndarray, kernel: Kernel) -> np.ndarray:
    """A new float array: one episode's `(T, ...)` rewards, smoothed along time."""
    result = rewards.astype(np.float64, order="C")
    if len(rewards) > 1:
        for column in result.reshape(len(rewards), -1).T:
            column[:] = kernel(column)
    return result.astype(rewards.dtype) if rewards.dtype.kind == "f" else result


def _rewards(smoothed: np.ndarray, raw: object) -> dict[str, object]:
    """A step's two rewards. The flat `smoothed` takes the form of `raw`, in floating point."""
    if type(raw) in (float, int, bool):
        return {"reward": smoothed.item(), "reward_raw": raw}
    like = np.asarray(raw)
    reward = smoothed.astype(like.dtype if like.dtype.kind == "f" else float).reshape(like.shape)
    return {"reward": reward[()] if isinstance(raw, np.generic) else reward, "reward_raw": raw}


def _check_reward(step: Step) -> None:
    require(step, "reward")
    checks.finite("reward", step["reward"])


def _check_like(reward: ArrayLike, earlier: ArrayLike) -> None:
    if isinstance(reward, _IMMUTABLE) and isinstance(earlier, _IMMUTABLE):
        return
    if np.size(reward) != np.size(earlier):
        raise InvalidInputError(
            f"reward must hold {np.size(earlier)} number(s), as earlier in its episode; "
            f"got {reward!r:.80}."
        )


def _copy(value: object) -> object:
    if type(value) is np.ndarray:
        return value.copy()
    return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)
