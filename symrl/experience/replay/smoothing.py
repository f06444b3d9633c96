"""Reward smoothing within an episode (DreamSmooth, Lee et al. 2023): wrappers and functions."""

import copy
from array import array
from collections import deque
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from symrl.errors import InvalidInputError, UsageError
from symrl.experience.replay import serialization, smoothing_kernels
from symrl.experience.replay.buffer import ReplayBuffer
from symrl.experience.replay.smoothing_kernels import Kernel
from symrl.experience.step_checks import (
    Step,
    Worker,
    boundaries,
    episode_ends,
    flag,
    length,
    require,
    worker_key,
)
from symrl.utils import checks
from symrl.utils.recipes import HasRecipe
from symrl.utils.types import State

Episode = MutableMapping[str, Any]

_IMMUTABLE = (float, int, str, np.number, np.bool_)


def gaussian_rewards(episode: Episode, sigma: float, *, preserve_return: bool = False) -> None:
    """Smooths `episode["reward"]`, shaped `(T, ...)`, as `GaussianSmoothing` does.

    The dict gets a new `reward`, and the old one as `reward_raw`. Nothing happens if it has
    that key already, or if `sigma` is 0.
    """
    sigma, preserve = _sigma(sigma), checks.flag("preserve_return", preserve_return)
    _smooth_episode(episode, sigma, smoothing_kernels.gaussian(sigma, preserve))


def exponential_rewards(episode: Episode, alpha: float, *, preserve_return: bool = False) -> None:
    """As `gaussian_rewards`, with the average of `ExponentialSmoothing`."""
    alpha, preserve = _alpha(alpha), checks.flag("preserve_return", preserve_return)
    _smooth_episode(episode, alpha, smoothing_kernels.exponential(alpha, preserve))


def uniform_rewards(
    episode: Episode, delta: int, kernel_type: str = "uniform", *, preserve_return: bool = False
) -> None:
    """As `gaussian_rewards`, with the window of `UniformSmoothing`."""
    delta, preserve = _delta(delta), checks.flag("preserve_return", preserve_return)
    kind = checks.choice("kernel_type", kernel_type, smoothing_kernels.UNIFORM_KINDS)
    _smooth_episode(episode, delta, smoothing_kernels.uniform(delta, kind, preserve))


class _Held:
    """What is left of one worker's episode: the steps that a later reward may yet change."""

    def __init__(self, earlier: np.ndarray) -> None:
        self.steps: deque[tuple[State, bool]] = deque()
        """Each with the `load` that it came with."""
        self.rewards = [array("d", column) for column in earlier.T]
        """For each number of a reward: what the kernel needs of earlier steps, then the steps'."""

    @property
    def has_ended(self) -> bool:
        """Smoothed steps are still held only if passing them on was interrupted."""
        return bool(self.steps) and "reward_raw" in self.steps[0][0]

    def append(self, step: State, load: bool) -> None:
        reward = step["reward"]
        numbers = [reward] if isinstance(reward, float) else np.ravel(reward).tolist()
        if len(numbers) != len(self.rewards):
            raise InvalidInputError(
                f"reward must hold {len(self.rewards)} number(s), as earlier in its episode; "
                f"got {reward!r:.80}."
            )
        for column, number in zip(self.rewards, numbers, strict=True):
            column.append(number)
        self.steps.append((step, load))

    def pop(self, kernel: Kernel) -> tuple[State, bool]:
        """The oldest step, smoothed."""
        smoothed = [kernel.next(column, len(self.steps)) for column in self.rewards]
        step, load = self.steps.popleft()
        return step | _rewards(smoothed, step["reward"]), load

    def end(self, kernel: Kernel) -> None:
        """Smooths all the steps."""
        if self.steps and not self.has_ended:
            smoothed = _smoothed(np.array(self.rewards).T, kernel, len(self.steps))
            for (step, _), reward in zip(self.steps, smoothed.tolist(), strict=True):
                step |= _rewards(reward, step["reward"])

    def get_state(self) -> State:
        earlier = np.array([column[: len(column) - len(self.steps)] for column in self.rewards]).T
        return {
            "steps": serialization.save_values([step for step, _ in self.steps])
            if self.steps
            else None,
            "load": np.array([load for _, load in self.steps], bool),
            "earlier": earlier if len(earlier) else None,
        }


class _Smoothing(HasRecipe):
    """Passes each step on, smoothed, as soon as nothing later in its episode can change it."""

    _KIND: str

    def __init__(self, replay: Any, preserve_return: bool) -> None:
        if isinstance(replay, type) or not callable(getattr(replay, "add", None)):
            raise InvalidInputError(
                "replay must be an object with add(step, worker, load), such as "
                f"ReplayBuffer(100_000); got {replay!r:.80}."
            )
        self.replay = replay
        self.preserve_return = checks.flag("preserve_return", preserve_return)
        self._held: dict[Worker, _Held] = {}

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
        if first or "reward_raw" in step or (worker in self._held and self._held[worker].has_ended):
            self._release(worker)
        if "reward_raw" in step:
            self.replay.add(dict(step), worker, load)
            return
        if (held := self._held.get(worker)) is None:
            held = self._held[worker] = _Held(np.zeros((0, np.size(step["reward"]))))
        kernel = self._kernel
        copied = step if kernel.lag else ["reward"]  # without a lag, the step leaves in this call
        held.append({**step, **{key: _copy(step[key]) for key in copied}}, load)
        if last:
            self._release(worker)
        while len(held.steps) > kernel.lag:
            ready, load = held.pop(kernel)
            self.replay.add(ready, worker, load)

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
        keys = [*self._held] if worker is None else [worker_key(worker)]
        for key in keys:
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
        if hasattr(self.replay, "clear"):
            self.replay.clear()

    def get_state(self) -> State:
        """Returns the unfinished episodes, and the replay's state if it has `get_state`."""
        return {
            "smoothing": self._KIND,
            "held": [{"worker": key, **held.get_state()} for key, held in self._held.items()],
            "replay": self.replay.get_state() if hasattr(self.replay, "get_state") else None,
        }

    def set_state(self, state: State) -> None:
        """Restores a copy of what `get_state` gave."""
        with serialization.reading(self):
            if state["smoothing"] != self._KIND:
                raise ValueError(f"it comes from {state['smoothing']} smoothing.")
            held = {worker_key(part["worker"]): self._load_held(part) for part in state["held"]}
            inner = state["replay"]
            if inner is not None and not hasattr(self.replay, "set_state"):
                raise ValueError(f"{type(self.replay).__name__} has no set_state for its steps.")
        if inner is not None:
            self.replay.set_state(inner)
        self._held = held

    @property
    def _kernel(self) -> Kernel:
        raise NotImplementedError

    def _buffer(self) -> ReplayBuffer | None:
        """The innermost replay, if it is one of symrl's and so can check a step in advance."""
        replay = self.replay
        while isinstance(replay, _Smoothing):
            replay = replay.replay
        return replay if isinstance(replay, ReplayBuffer) else None

    def _release(self, worker: Worker) -> None:
        if (held := self._held.get(worker)) is None:
            return
        held.end(self._kernel)
        # One step that a foreign replay refuses must not take the others with it.
        errors = []
        while held.steps:
            step, load = held.steps.popleft()
            if not held.steps:
                del self._held[worker]
            try:
                self.replay.add(step, worker, load)
            except Exception as error:
                errors.append(error)
        self._held.pop(worker, None)
        if errors:
            raise errors[0]

    def _load_held(self, saved: State) -> _Held:
        loads = [flag("load", load) for load in saved["load"]]
        steps = serialization.load_values(saved["steps"], len(loads)) if loads else []
        if (earlier := saved["earlier"]) is None:
            earlier = np.zeros((0, np.size(steps[0]["reward"])))
        held, buffer = _Held(checks.finite("earlier", earlier)), self._buffer()
        for step, load in zip(steps, loads, strict=True):
            _check_reward(step)
            if buffer is not None and buffer._ring is not None:  # noqa: SLF001
                buffer._ring_for(step)  # noqa: SLF001
            held.append(step, load)
        return held

    def _recipe(self) -> State:
        return {"replay": self.replay, "preserve_return": self.preserve_return}


class GaussianSmoothing(_Smoothing):
    """Blurs each episode's rewards on their way into a replay (DreamSmooth, Lee et al., 2023).

    Args:
        replay: Any object with `add(step, worker, load)`, which stays at hand as `replay`.
        sigma: The standard deviation of the Gaussian, in steps.
        preserve_return: Whether each reward is spread with weights that sum to one inside the
            episode. Otherwise indices are clamped at an episode's ends, which changes its total.
    """

    _KIND = "gaussian"

    def __init__(
        self, replay: object, sigma: float = 3.0, *, preserve_return: bool = False
    ) -> None:
        super().__init__(replay, preserve_return)
        self.sigma = _sigma(sigma)

    @property
    def _kernel(self) -> Kernel:
        return smoothing_kernels.gaussian(self.sigma, self.preserve_return)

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
        self.kernel_type = checks.choice(
            "kernel_type", kernel_type, smoothing_kernels.UNIFORM_KINDS
        )

    @property
    def _kernel(self) -> Kernel:
        return smoothing_kernels.uniform(self.delta, self.kernel_type, self.preserve_return)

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

    @property
    def _kernel(self) -> Kernel:
        return smoothing_kernels.exponential(self.alpha, self.preserve_return)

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


def _smoothed(rewards: np.ndarray, kernel: Kernel, waiting: int | None = None) -> np.ndarray:
    """A new float array: an episode's `(T, ...)` rewards, or the last few, smoothed along time."""
    result, waiting = rewards.astype(np.float64, order="C"), waiting or len(rewards)
    if len(rewards) > 1:
        for column in result.reshape(len(rewards), -1).T:
            column[-waiting:] = kernel.rest(column, waiting)
    return result[-waiting:].astype(rewards.dtype if rewards.dtype.kind == "f" else float)


def _rewards(smoothed: list[float], raw: object) -> dict[str, object]:
    """A step's two rewards. The flat `smoothed` takes the form of `raw`, in floating point."""
    if type(raw) in (float, int, bool):
        return {"reward": smoothed[0], "reward_raw": raw}
    like = np.asarray(raw)
    reward = np.array(smoothed, like.dtype if like.dtype.kind == "f" else float).reshape(like.shape)
    return {"reward": reward[()] if isinstance(raw, np.generic) else reward, "reward_raw": raw}


def _check_reward(step: Step) -> None:
    require(step, "reward")
    checks.finite("reward", step["reward"])


def _copy(value: object) -> object:
    if type(value) is np.ndarray:
        return value.copy()
    return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)
