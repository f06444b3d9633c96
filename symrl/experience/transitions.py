"""Checked transitions as columns: the form in which steps travel from environments to agents."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from symrl.basics import checks
from symrl.basics.fields import Column
from symrl.basics.spaces import ObservationFormat
from symrl.basics.types import State
from symrl.errors import InvalidInputError
from symrl.experience.steps import Step, flag

_OBSERVATIONS = ("obs", "next_obs")
_SCALARS = ("reward", "terminated", "is_last", "worker")
_REALS = (float, int, np.floating)
LARGEST_REWARD = 3e38


@dataclass(slots=True)
class Transitions:
    """Row `i` of each column is a step of environment `worker[i]`. Observations are leaves."""

    obs: list[np.ndarray]
    action: Any
    next_obs: list[np.ndarray]
    reward: list[float]
    terminated: list[bool]
    is_last: list[bool]
    worker: list[int]
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    infos: list[State] = field(default_factory=list)
    """Each step's `info`, where the agent asks for it."""

    def __len__(self) -> int:
        return len(self.worker)

    def rows(self, rows: Sequence[int]) -> "Transitions":
        index = np.asarray(rows, np.intp)
        return Transitions(
            [leaf[index] for leaf in self.obs],
            np.asarray(self.action)[index],
            [leaf[index] for leaf in self.next_obs],
            **{key: [getattr(self, key)[row] for row in rows] for key in _SCALARS},
            extras={name: values[index] for name, values in self.extras.items()},
            infos=[self.infos[row] for row in rows] if self.infos else [],
        )

    def each(self, format: ObservationFormat) -> Iterator[tuple[int, Step]]:
        """The environment of each row, and its step as replays take it."""
        obs, next_obs = format.rows(self.obs), format.rows(self.next_obs)
        for row, worker in enumerate(self.worker):
            step = {
                "obs": obs[row],
                "action": self.action[row],
                "reward": self.reward[row],
                "next_obs": next_obs[row],
                "terminated": self.terminated[row],
                "is_last": self.is_last[row],
            }
            for name, values in self.extras.items():
                step[name] = values[row]
            if self.infos:
                step["info"] = self.infos[row]
            yield worker, step

    def get_state(self) -> State:
        """The columns as arrays."""
        leaves = {key: getattr(self, key) for key in (*_OBSERVATIONS, "extras")}
        return leaves | {key: np.array(getattr(self, key)) for key in ("action", *_SCALARS)}

    @classmethod
    def from_state(cls, format: ObservationFormat, state: State) -> Self:
        """The inverse of `get_state`. It checks and copies the observations."""
        columns = {k: format.split(format.batch(format.join(state[k]))) for k in _OBSERVATIONS}
        columns |= {key: state[key].tolist() for key in _SCALARS}
        extras = {name: np.array(values) for name, values in state.get("extras", {}).items()}
        steps = cls(action=np.array(state["action"]), **columns, extras=extras)
        every = steps.obs + steps.next_obs + [*extras.values()] + [state[key] for key in _SCALARS]
        if {*map(len, every)} != {len(steps.action)}:
            raise ValueError("the columns of the steps differ in length.")
        return steps

    @classmethod
    def concatenate(cls, parts: Sequence["Transitions"]) -> Self:
        obs = [np.concatenate(x) for x in zip(*[part.obs for part in parts], strict=True)]
        next_obs = [np.concatenate(x) for x in zip(*[part.next_obs for part in parts], strict=True)]
        action = np.concatenate([part.action for part in parts])
        scalars = {key: [x for part in parts for x in getattr(part, key)] for key in _SCALARS}
        extras = {k: np.concatenate([part.extras[k] for part in parts]) for k in parts[0].extras}
        infos = [info for part in parts for info in part.infos]
        return cls(obs, action, next_obs, **scalars, extras=extras, infos=infos)


@dataclass(frozen=True)
class Wants:
    """What an agent needs of each step, beside what all get."""

    extras: Sequence[Column] = ()
    """Each comes from the choice if that has it, and else from the step's `info`."""
    infos: bool = False


def chosen_extras(
    columns: Sequence[Column], chosen: Mapping[str, object], rows: int
) -> dict[str, np.ndarray]:
    """A checked copy of each extra that is among `chosen`, and zeros for the others."""
    extras = {column.name: np.zeros((rows, *column.shape), column.dtype) for column in columns}
    for name in chosen.keys() - extras.keys():
        raise InvalidInputError(f"{name!r} is no extra of this agent: builder.extra declares one.")
    for column in (column for column in columns if column.name in chosen):
        extras[column.name][...] = column.batch(chosen[column.name], rows)
    return extras


def checked_outcome(
    reward: object, terminated: object, truncated: object
) -> tuple[float, bool, bool]:
    """`reward`, `terminated` and `is_last`, from what an environment returned."""
    terminated, truncated = flag("terminated", terminated), flag("truncated", truncated)
    return checked_reward(reward), terminated, terminated or truncated


def checked_reward(value: object) -> float:
    if not isinstance(value, _REALS):
        value = checks.array("reward", value)
        if value.size != 1:
            raise InvalidInputError(f"reward must be one number, got shape {value.shape}.")
        value = value.item()
    if not abs(value := float(value)) < LARGEST_REWARD:
        raise InvalidInputError(
            f"reward must be finite in float32, not NaN or infinity; got {value}."
        )
    return value
