"""Steps environments, and turns what they return into checked transitions."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from symrl import checks
from symrl.errors import InvalidInputError
from symrl.experience.environments import EnvSource, core
from symrl.experience.explorers import Choice
from symrl.experience.steps import flag
from symrl.randomness import derive
from symrl.spaces import ObservationFormat, old_gym_error

# An episode is rebuilt from its actions. Beyond this many, they are no longer kept.
MAX_REPLAYED_ACTIONS = 100_000
_REALS = (float, int, np.floating)
_LARGEST = 3e38


@dataclass(frozen=True)
class Episode:
    """A finished episode: its raw return, its length, and the numbers in its last `info`."""

    total_reward: float
    length: int
    info: dict[str, float]


Transition = tuple[int, dict[str, Any], Episode | None]
"""The environment's index, the step, and the episode that it finished."""
Outcome = tuple[Any, Any, Any, Any, Any]


@dataclass(slots=True)
class _Progress:
    """Where one environment stands. `obs` is None when it needs a reset."""

    episodes: int = 0
    obs: Any = None
    total_reward: float = 0.0
    length: int = 0
    actions: list[Any] | None = None


class Collector:
    """Steps all environments together. Subclasses say how to reset and step them."""

    def __init__(self, source: EnvSource, envs: Any, count: int, seed: int, dtype: Any) -> None:
        self.envs, self.count = envs, count
        self._source, self._seed = source, seed
        self._format = ObservationFormat(source.spec.observation_space, dtype, "observation")
        self._checked: Any = (
            self._format.one if self._format.is_nested else self._format.fields[0].one
        )
        self._progress = [_Progress() for _ in range(count)]
        self.steps = 0

    def collect(self, choose: Callable[[list[Any]], Choice]) -> Iterable[Transition]:
        """One step of each environment. `choose` turns a list of observations into actions."""
        self._reset_where_needed()
        actions, stored = choose([progress.obs for progress in self._progress])
        for env, (next_obs, reward, terminated, truncated, info) in self._step(actions):
            progress = self._progress[env]
            try:
                next_obs = self._checked(next_obs)
                step = make_step(progress.obs, stored[env], reward, next_obs, terminated, truncated)
            except InvalidInputError as error:
                where = f"at step {self.steps + 1:,} (step {progress.length + 1:,} of its episode)"
                raise InvalidInputError(
                    f"Environment {env} gave a bad value {where}: {error}"
                ) from None
            self.steps += 1
            progress.obs = next_obs
            progress.total_reward += step["reward"]
            progress.length += 1
            episode = None
            if step["is_last"]:
                episode = Episode(progress.total_reward, progress.length, _numbers(info))
                self._progress[env] = _Progress(progress.episodes)
            yield env, step, episode

    def abandon(self) -> None:
        """Gives up the episodes under way: every environment is reset before its next step."""
        self._progress = [_Progress(progress.episodes) for progress in self._progress]

    def uses(self, env: Any) -> bool:
        return any(core(env) is core(mine) for mine in self._all())

    def close(self) -> None:
        """Closes the environments, unless they are the user's."""
        if self._source.instance is None:
            for env in self._all():
                env.close()

    def get_state(self) -> list[dict[str, Any]]:
        return [
            {
                "episodes": p.episodes,
                "actions": np.array(p.actions) if p.actions and p.obs is not None else None,
                "obs": None if p.obs is None else self._format.split(p.obs),
            }
            for p in self._progress
        ]

    def resume(self, state: list[Mapping[str, Any]]) -> list[int]:
        """Goes on from a saved state. Returns the environments whose episode had to be given up."""
        lost = []
        for env, saved in enumerate(state[: len(self._progress)]):
            self._progress[env] = _Progress(saved["episodes"])
            if saved["obs"] is not None and not self._rebuild(env, saved):
                self._progress[env] = _Progress(saved["episodes"])
                lost.append(env)
        return lost

    def _rebuild(self, env: int, saved: Mapping[str, Any]) -> bool:
        return False

    def _begin(self, env: int, obs: Any) -> None:
        progress = self._progress[env]
        try:
            progress.obs = self._format.one(obs)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"Environment {env} gave a bad value on reset after step {self.steps:,}: {error}"
            ) from None
        progress.episodes += 1

    def _all(self) -> list[Any]:
        raise NotImplementedError

    def _reset_where_needed(self) -> None:
        raise NotImplementedError

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        raise NotImplementedError


class ListCollector(Collector):
    """Single environments, one after another.

    One that symrl made from an id is seeded at every episode, so that the seed and the actions
    rebuild it. Any other may be a robot: it is seeded once, and never has actions replayed.
    """

    def __init__(
        self, source: EnvSource, envs: list[Any], seed: int, dtype: Any, reseed: bool
    ) -> None:
        super().__init__(source, envs, len(envs), seed, dtype)
        self._reseed = reseed or source.id is not None
        self._seeded: set[int] = set()
        self._is_discrete = isinstance(source.spec.action_space, gym.spaces.Discrete)

    def _all(self) -> list[Any]:
        return self.envs

    def _reset_where_needed(self) -> None:
        for env, progress in enumerate(self._progress):
            if progress.obs is None:
                self._reset(env)

    def _reset(self, env: int) -> None:
        progress, seed = self._progress[env], None
        if self._reseed or env not in self._seeded:
            seed = derive(self._seed, "episode", env, progress.episodes)
        result = self.envs[env].reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise old_gym_error("its reset does not return (obs, info)")
        self._seeded.add(env)
        self._begin(env, result[0])
        progress.actions = None if self._source.id is None else []

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        for env, given in enumerate(self._unpack(actions)):
            progress = self._progress[env]
            if progress.actions is not None:
                progress.actions.append(given if self._is_discrete else actions[env])
                if progress.length == MAX_REPLAYED_ACTIONS:
                    progress.actions = None
            try:
                outcome = self.envs[env].step(given)
            except ValueError as error:  # a wrapper met the four values first
                if "(expected 5, got 4)" in str(error):
                    raise old_gym_error("its step returns four values") from error
                raise
            if len(outcome) != 5:
                raise old_gym_error(f"its step returns {len(outcome)} values")
            yield env, outcome

    def _unpack(self, actions: np.ndarray) -> Any:
        """A copy, since an environment may write into its action."""
        return list(actions) if self._is_discrete else actions.copy()

    def _rebuild(self, env: int, saved: Mapping[str, Any]) -> bool:
        if self._source.id is None or saved["actions"] is None:
            return False
        progress = self._progress[env]
        progress.episodes -= 1
        self._reset(env)
        ended = False
        for action in self._unpack(saved["actions"]):
            obs, reward, terminated, truncated, _ = self.envs[env].step(action)
            progress.obs = self._format.one(obs)
            progress.total_reward += _real("reward", reward)
            if ended := terminated or truncated:
                break
        progress.actions, progress.length = (
            list(self._unpack(saved["actions"])),
            len(saved["actions"]),
        )
        reached = zip(self._format.split(progress.obs), saved["obs"], strict=True)
        if not ended and all(np.array_equal(got, wanted) for got, wanted in reached):
            return True
        warnings.warn(
            f"{self._source.id} did not reach the saved observation from the same seed and "
            "actions, so a new episode begins and the run will differ from an unbroken one.",
            stacklevel=2,
        )
        return False


class VectorCollector(Collector):
    """A Gymnasium vector environment, in any autoreset mode."""

    def __init__(self, source: EnvSource, envs: Any, seed: int, dtype: Any) -> None:
        super().__init__(source, envs, envs.num_envs, seed, dtype)
        # The attribute comes first because some versions share `metadata` between instances.
        mode = getattr(core(envs), "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._latest: list[Any] | None = None
        self._resetting: set[int] = set()

    def abandon(self) -> None:
        super().abandon()
        self._latest = None

    def _all(self) -> list[Any]:
        return [self.envs]

    def _rows(self, batch: Any) -> list[Any]:
        return list(gym.vector.utils.iterate(self.envs.observation_space, batch))

    def _reset_where_needed(self) -> None:
        ended = [progress.obs is None for progress in self._progress]
        if self._latest is None:
            seed = derive(self._seed, "episode", sum(p.episodes for p in self._progress))
            self._latest, self._resetting = self._rows(self.envs.reset(seed=seed)[0]), set()
        elif any(ended) and self._mode is AutoresetMode.DISABLED:
            self._latest = self._rows(self.envs.reset(options={"reset_mask": np.array(ended)})[0])
        for env in np.flatnonzero(ended).tolist():
            if env in self._resetting:  # its next step only resets it, whatever the action
                self._progress[env].obs = self._format.one(self._latest[env])
            else:
                self._begin(env, self._latest[env])

    def _step(self, actions: np.ndarray) -> Iterable[tuple[int, Outcome]]:
        batch, rewards, terminated, truncated, infos = self.envs.step(actions.copy())
        self._latest = self._rows(batch)
        for env, obs in enumerate(self._latest):
            if env in self._resetting:
                self._resetting.remove(env)
                self._progress[env].obs = None
                continue
            info: Mapping[str, Any] = {}
            if terminated[env] or truncated[env]:
                info = infos
                if self._mode is AutoresetMode.SAME_STEP:
                    obs, info = infos["final_obs"][env], infos.get("final_info", {})
                elif self._mode is AutoresetMode.NEXT_STEP:
                    self._resetting.add(env)
                info = _info_of(env, info)
            yield env, (obs, rewards[env], terminated[env], truncated[env], info)


def open_collector(
    source: EnvSource, count: int, seed: int, dtype: Any, *, reseed: bool = False
) -> Collector:
    """A collector over `count` environments; `reseed` seeds every episode of any single one."""
    envs = source.open(count)
    if isinstance(envs, list):
        return ListCollector(source, envs, seed, dtype, reseed)
    return VectorCollector(source, envs, seed, dtype)


def make_step(
    obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any
) -> dict[str, Any]:
    """A step as replays take it. Checks the reward and the flags."""
    if not (terminated is truncated is False):
        terminated, truncated = flag("terminated", terminated), flag("truncated", truncated)
    if type(reward) is not float or not -_LARGEST < reward < _LARGEST:
        reward = _real("reward", reward)
    return {
        "obs": obs,
        "action": action,
        "reward": reward,
        "next_obs": next_obs,
        "terminated": terminated,
        "is_last": terminated or truncated,
    }


def _real(name: str, value: Any) -> float:
    if not isinstance(value, _REALS):
        value = checks.array(name, value)
        if value.size != 1:
            raise InvalidInputError(f"{name} must be one number, got shape {value.shape}.")
        value = value.item()
    if not abs(value := float(value)) < _LARGEST:
        raise InvalidInputError(
            f"{name} must be finite in float32, not NaN or infinity; got {value}."
        )
    return value


def _info_of(env: int, infos: Mapping[str, Any]) -> dict[str, Any]:
    """One environment's part of a vector environment's `info`."""
    return {
        key: values[env]
        for key, values in infos.items()
        if isinstance(values, np.ndarray) and f"_{key}" in infos and infos[f"_{key}"][env]
    }


def _numbers(info: Any) -> dict[str, float]:
    items = info.items() if isinstance(info, Mapping) else ()
    scalars = int | float | np.bool_ | np.integer | np.floating
    return {str(k): float(v) for k, v in items if isinstance(v, scalars) and math.isfinite(v)}
