"""Steps environments, and writes what they return into slots."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat, cast

import numpy as np
from numpy.typing import DTypeLike

from symrl.compiler.frontend.recording import Buffer
from symrl.envs import infos
from symrl.envs.members import Members
from symrl.envs.scores import score_of
from symrl.envs.sources import EnvSource, core
from symrl.envs.statistics import Statistics
from symrl.envs.wrapper_stack import Env
from symrl.errors import InvalidInputError
from symrl.experience.masks import MASK, NEXT_MASK, Mask, mask_within
from symrl.experience.slots import Slots, StepSpec
from symrl.experience.step_checks import checked_outcome, require
from symrl.experience.transitions import ABSENT
from symrl.utils.actions import is_mixed
from symrl.utils.fields import Column
from symrl.utils.types import Observation, State

_REWARDS, _FLAGS = {float, np.float64, np.float32, int}, {bool, np.bool_}


@dataclass(frozen=True)
class Episode:
    """A finished episode: the task's own return, its length, and the numbers in its last `info`."""

    total_reward: float
    length: int
    info: dict[str, float]


Outcome = tuple[Observation, SupportsFloat, bool, bool, State]


class Collector:
    """Steps all environments together. Subclasses say how to reset and step them.

    A round is `restart`, a choice of actions in `slots`, `step`, `accept` and `take_episodes`.
    The first and the last may be left out for as long as `step` returns False.
    """

    members: Members

    def __init__(
        self,
        source: EnvSource,
        envs: Sequence[Env],
        count: int,
        seed: int,
        dtype: DTypeLike,
        step_spec: StepSpec,
    ) -> None:
        self.envs, self.count = envs, count
        self.statistics: list[Statistics] = []
        """Of each environment's wrappers."""
        self._source, self._seed = source, seed
        members = [(env, i) for env in envs for i in range(count // len(envs))]
        self._scores = [score_of(env, member, source.example) for env, member in members]
        self.slots = slots = Slots(source.spec, dtype, count, step_spec)
        self.format, self.accept = slots.format, slots.accept
        self.is_mixed = is_mixed(source.spec.action_space)
        self._obs, self._lengths = [leaf.array for leaf in slots.latest], slots.lengths.array
        self._columns = slots.columns.map(lambda buffer: buffer.array)
        self._mask_fields = {x.name: x for x in step_spec.extras if isinstance(x, Mask)}
        self._is_plain = not (step_spec.extras or step_spec.infos)
        field = self.format.fields[0]
        is_array = not self.format.is_nested and field.counts is None
        self._usual = np.dtype(field.space.dtype.name), field.shape if is_array else None
        self._episodes = [0] * count
        """How many each environment has begun."""
        self._waiting = set(range(count))
        """Those that need a reset."""
        self._ended: dict[int, State] = {}
        self._paid = [0.0] * count
        """What has been taken from each one's score in the middle of its episode."""
        self._shown: dict[int, State] = {}
        """The extras that came with each one's latest observation, of those that a reset gives."""

    def restart(self, position: int) -> None:
        """Resets the environments that need it, after the run's first `position` steps."""
        self.slots.position, self.slots.is_pending.array[()] = position, True
        self.slots.is_cut, columns = False, self._columns
        columns.terminated[:] = columns.is_last[:] = False
        columns.worker[:] = range(self.count)
        if self._waiting:
            self._restart(sorted(self._waiting))

    def step(self) -> bool:
        """Whether any environment needs a reset. If one fails, the steps before it remain."""
        latest, rewards, (dtype, shape) = self._obs[0], self._columns.reward, self._usual
        self.slots.is_pending.array[()], done = True, -1
        try:
            for env, (obs, reward, terminated, truncated, info) in self._step():
                if not self._is_plain:
                    self._note_info(env, obs, terminated, truncated, info)
                if (
                    type(obs) is np.ndarray
                    and obs.dtype is dtype
                    and obs.shape == shape
                    and type(reward) in _REWARDS
                    and (terminated is truncated is False or _goes_on(terminated, truncated))
                ):
                    latest[env], rewards[env] = obs, reward
                else:
                    self._put(env, obs, reward, terminated, truncated, info)
                done = env
        except BaseException:
            self.slots.cut(done + 1)
            raise
        return bool(self._waiting)

    def take_episodes(self) -> dict[int, Episode]:
        """Those that the accepted step has ended, by environment."""
        ended, self._ended, found = self._ended, {}, {}
        for env in (env for env in ended if self._columns.worker[env] != ABSENT):
            numbers, score = infos.numbers(ended[env]), self._scores[env]
            total = None if score is None else score(numbers)
            total = self.slots.returns.array.item(env) if total is None else total + self._paid[env]
            found[env] = Episode(total, self._lengths.item(env), numbers)
        return found

    def _put(
        self,
        env: int,
        obs: object,
        reward: object,
        terminated: object,
        truncated: object,
        info: State,
    ) -> None:
        columns = self._columns
        try:
            self.format.put(self._obs, env, obs)
            outcome = checked_outcome(reward, terminated, truncated)
        except InvalidInputError as error:
            raise self.slots.refusal(env, error) from None
        columns.reward[env], columns.terminated[env], columns.is_last[env] = outcome
        if outcome[-1]:
            self._ended[env] = info
            self._waiting.add(env)

    def _note_info(
        self, env: int, obs: Observation, terminated: bool, truncated: bool, info: State
    ) -> None:
        slots, extras = self.slots, self._columns.extras
        if slots.step_spec.infos:
            slots.infos[env] = infos.storable(info)
        if slots.mask is not None:
            kept, where = extras.get(NEXT_MASK), f"at step {slots.position + env + 1:,}"
            mask: np.ndarray | int = 1
            if not (terminated or truncated):
                mask = self._read_mask(env, obs, info, where)
            elif kept is not None and not terminated:
                mask = self._read_mask(env, obs, info, where, NEXT_MASK)
            if kept is not None:
                kept[env] = mask
        for column in self._told_extras():
            name, shown = column.name, self._shown[env]
            value = self._extra(env, column, info)
            extras[name][env] = shown.get(name, value)
            shown |= {name: value} if name in shown else {}

    def _told_extras(self) -> list[Column]:
        others = {*self.slots.chosen, *self._mask_fields}
        return [column for column in self.slots.step_spec.extras if column.name not in others]

    def _extra(self, env: int, column: Column, info: State) -> np.ndarray:
        key = column.name if column.name in info else column.name.removeprefix("next_")
        try:
            require(info, key)
            return column.one(info[key])
        except InvalidInputError as error:
            raise InvalidInputError(
                f"The info of environment {env} after step {self.slots.position:,} does not "
                f"give the extra {column.name!r}: {error}"
            ) from None

    def _read_mask(
        self, env: int, obs: Observation, info: State, where: str, name: str = MASK
    ) -> np.ndarray:
        """From the observation, or else from `action_masks()`, or else from `info`."""
        assert self.slots.mask is not None
        found = mask_within(obs)
        found = self._asked_mask(env) if found is None else found
        found = mask_within(info) if found is None else found
        if found is None:
            raise InvalidInputError(
                f"Environment {env} gave no action mask {where}. It needs a method "
                f"action_masks(), or {MASK!r} in its info or in its Dict observation."
            )
        try:
            self.slots.mask.array[env] = mask = self._mask_fields[name].from_env(found)
        except InvalidInputError as error:
            raise InvalidInputError(f"Environment {env} gave a bad mask {where}: {error}") from None
        return mask

    def _asked_mask(self, env: int) -> object:
        """What the environment's `action_masks()` gives, if it has that method."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Gives up the episodes under way: every environment is reset before its next step."""
        self._waiting, self._ended, self._lengths[:] = set(range(self.count)), {}, 0

    @property
    def is_idle(self) -> bool:
        """Whether no episode is under way."""
        return len(self._waiting) == self.count

    def uses(self, env: object) -> bool:
        return any(core(env) is core(mine) for mine in self.envs)

    def close(self) -> None:
        """Closes the environments, unless they are the user's."""
        if self._source.instance is None:
            for env in self.envs:
                env.close()

    def get_state(self) -> list[State]:
        return [
            {
                "episodes": self._episodes[env],
                "actions": None,
                "obs": self._observation(env),
                "statistics": self.statistics_of(env),
                "is_abandoned": not self._lengths[env],
                "episode": None,
            }
            for env in range(self.count)
        ]

    def _episode_state(self, env: int) -> State:
        """All that goes on with an environment that can restore itself."""
        slots = self.slots
        if score := self._scores[env]:
            self._paid[env] += score({}) or 0
        buffers = slots.returns, slots.lengths, *([slots.mask] if slots.mask else [])
        return {
            "rows": [x.array[env, ...].copy() for x in buffers],
            "paid": self._paid[env],
            "shown": self._shown.get(env, {}),
        }

    def _go_on(self, env: int, saved: State) -> None:
        slots, self._episodes[env] = self.slots, saved["episodes"]
        for buffer, row in zip(
            (slots.returns, slots.lengths, slots.mask), saved["episode"]["rows"], strict=False
        ):
            cast(Buffer, buffer).array[env] = row
        for leaf, row in zip(self._obs, saved["obs"] or (), strict=False):
            leaf[env] = row
        self._shown[env], self._paid[env] = (
            dict(saved["episode"]["shown"]),
            saved["episode"]["paid"],
        )
        if score := self._scores[env]:
            score({})
        (self._waiting.add if saved["obs"] is None else self._waiting.discard)(env)

    def _observation(self, env: int) -> list[np.ndarray] | None:
        pairs = zip(self._obs, self.format.fields, strict=True)
        return None if env in self._waiting else [x[env, ...].astype(f.dtype) for x, f in pairs]

    def statistics_of(self, env: int) -> list[State]:
        return self.statistics[env].get()

    def resume(self, state: list[State], statistics: list[State]) -> list[int]:
        """Goes on from a saved state, or else begins with `statistics`.

        Returns the environments whose episode had to be given up.
        """
        lost, obstacles = [], []
        for env, saved in enumerate(state[: self.count]):
            self._episodes[env] = saved["episodes"]
            if saved["obs"] is not None or not saved["is_abandoned"]:
                obstacles.append(self._rebuild(env, saved))
            if saved["obs"] is not None and env in self._waiting:
                lost.append(env)
        for env in range(self.count):
            own = state[env % len(state)]["statistics"] if state else statistics
            self._set_statistics(env, own)
        if obstacle := next(filter(None, obstacles), None):
            outcome = "New episodes begin, and the run" if lost else "The run"
            warnings.warn(
                f"The resume is not exact: {obstacle}. {outcome} may differ from an unbroken one.",
                stacklevel=2,
            )
        return lost

    def _rebuild(self, env: int, saved: State) -> str | None:
        """Brings an environment to where it stood, as far as possible. Says what is in the way."""
        return (
            "an environment must be stepped in this process, and be made from an id or have a "
            "get_state that holds all of it"
        )

    def _set_statistics(self, env: int, states: list[State]) -> None:
        self.statistics[env].set(states)

    def _begin(self, env: int, obs: Observation, info: State) -> None:
        where = f"on reset after step {self.slots.position:,}"
        if self.slots.mask is not None:
            self._read_mask(env, obs, info, where)
        try:
            self.format.put(self._obs, env, obs)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"Environment {env} gave a bad value {where}: {error}"
            ) from None
        if not self._is_plain:
            given = (x for x in self._told_extras() if x.name in info and x.name[:5] != "next_")
            self._shown[env] = {column.name: self._extra(env, column, info) for column in given}
        if score := self._scores[env]:
            score({})  # drops what a reset or an abandoned episode has paid
        self._count_episode(env)

    def _count_episode(self, env: int) -> None:
        self._episodes[env] += 1
        self._waiting.discard(env)
        self._lengths[env] = self.slots.returns.array[env] = self._paid[env] = 0

    def _restart(self, ended: list[int]) -> None:
        raise NotImplementedError

    def _step(self) -> Iterable[tuple[int, Outcome]]:
        raise NotImplementedError


def _goes_on(terminated: object, truncated: object) -> bool:
    return (
        type(terminated) in _FLAGS and type(truncated) in _FLAGS and not (terminated or truncated)
    )
