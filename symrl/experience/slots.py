"""`Slots`: where Python and compiled code hand each other one step of all environments."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array, is_traced
from symrl.compiler.frontend.recording import Buffer, Held
from symrl.compiler.runtime.routines import Routine
from symrl.errors import InvalidInputError
from symrl.experience.masks import MASK
from symrl.experience.step_checks import LARGEST_REWARD, checked_reward
from symrl.experience.transitions import ABSENT, Columns, Transitions
from symrl.utils import checks
from symrl.utils.actions import action_field
from symrl.utils.fields import Column
from symrl.utils.spaces import EnvSpec, ObservationFormat
from symrl.utils.types import State


@dataclass(frozen=True)
class StepSpec:
    """What an agent needs of each step, beside what all get."""

    extras: Sequence[Column] = ()
    """Each comes from the choice if that has it, and else from the step's `info`."""
    infos: bool = False

    def checked(self, extras: Mapping[str, object], rows: int) -> dict[str, np.ndarray]:
        """In their own order."""
        if unknown := sorted(extras.keys() - {column.name for column in self.extras}):
            raise InvalidInputError(
                f"{unknown[0]!r} is no extra of this agent: builder.extra declares one."
            )
        return {x.name: x.batch(extras[x.name], rows) for x in self.extras if x.name in extras}


class Slots:
    """Acting reads `latest` and `mask`, and writes `action` and the first half of `columns`.

    The environments then write the rest, of which `next_obs` is `latest` again.
    """

    position = Held[int](np.int64)
    """The steps of the run that have been accepted."""

    def __init__(self, spec: EnvSpec, dtype: DTypeLike, rows: int, step_spec: StepSpec) -> None:
        def column(shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
            return Buffer.zeros((rows, *shape), dtype)

        self.format = ObservationFormat(spec.observation_space, dtype, "observation")
        self.rows, self.step_spec, self.position = rows, step_spec, 0
        self.action_field, fields = action_field(spec.action_space, dtype), self.format.fields
        # As wide as the environment's own, so that a value too large for the policy can be named.
        self.latest = [column(x.shape, np.promote_types(x.dtype, x.space.dtype)) for x in fields]
        self._wide = [i for i, x in enumerate(fields) if x.dtype != self.latest[i].dtype]
        self.action = column(self.action_field.shape, self.action_field.space.dtype)
        self.columns = Columns(
            [column(field.shape, field.dtype) for field in fields],
            self.latest,
            column(self.action_field.shape, self.action_field.dtype),
            column((), np.float64),
            column((), bool),
            column((), bool),
            Buffer(np.arange(rows)),
            {extra.name: column(extra.shape, extra.dtype) for extra in step_spec.extras},
        )
        self.mask = next(
            (column(x.shape, x.dtype) for x in step_spec.extras if x.name == MASK), None
        )
        self.chosen: set[str] = set()
        """The extras that acting has given."""
        self.infos: list[State] = [{}] * rows if step_spec.infos else []
        self.returns, self.lengths = column((), np.float64), column((), np.int64)
        self.is_pending = Buffer.zeros((), bool)
        """Whether environments may have moved in a way that the agent has not taken in."""
        self.is_cut = False
        self.accept = Routine(self._accept, patience=100)

    def look(self) -> None:
        """Begins a step: what the environments show now becomes its `obs`."""
        for seen, latest in zip(self.columns.obs, self.latest, strict=True):
            seen.set(latest.get())
        if self.mask is not None:
            self.columns.extras[MASK].set(self.mask.get())

    def seen(self) -> list[np.ndarray]:
        """What a policy takes: the leaves of `obs`, and then any masks."""
        masks = [] if self.mask is None else [self.columns.extras[MASK]]
        return [buffer.get() for buffer in (*self.columns.obs, *masks)]

    def choose(self, actions: ArrayLike, stored: ArrayLike) -> None:
        """The actions for the environments, and what a learner gets for each."""
        actions = as_array(actions)
        if (actions.shape, actions.dtype) != (self.action.shape, self.action.dtype):
            actions = (
                actions
                if is_traced(actions)
                else checks.array("action", actions, self.action.dtype)
            )
            actions = actions.reshape(self.action_field.batch_shape(actions.shape, self.rows))
        self.action.set(actions)
        self._store(as_array(stored))

    def choose_extras(self, extras: Mapping[str, ArrayLike]) -> None:
        self.chosen = {*extras}
        if extras and recording.current() is None:
            extras = self.step_spec.checked(extras, self.rows)
        for name, values in extras.items():
            self.columns.extras[name].set(values)

    def fill(self, steps: Transitions) -> None:
        """With whole steps that have been checked already."""
        self._store(steps.action)
        for buffer, column in zip(self.columns.flat(), steps.flat(), strict=True):
            buffer.array[...] = column
        self.infos = steps.infos

    def steps(self) -> Transitions:
        """A copy, in which rows may be absent."""
        if recording.current() is None:
            steps = self.columns.like([buffer.array.copy() for buffer in self.columns.flat()])
        else:
            recording.fixed(self, "columns")
            steps = self.columns.map(Buffer.get)
        for place in self._wide:
            steps.next_obs[place] = steps.next_obs[place].astype(steps.obs[place].dtype)
        steps.infos = [*self.infos]
        return steps

    def cut(self, row: int) -> None:
        """Drops the steps from this row on, since it has failed."""
        self.columns.worker.array[row:], self.is_cut = ABSENT, True

    def where(self, row: int) -> str:
        step = self.position + (self.columns.worker.array[:row] != ABSENT).sum() + 1
        return f"at step {step:,} (step {self.lengths.array[row] + 1:,} of its episode)"

    def refusal(self, row: int, error: InvalidInputError) -> InvalidInputError:
        return InvalidInputError(f"Environment {row} gave a bad value {self.where(row)}: {error}")

    def check_actions(self) -> None:
        """For environments that would not take NaN. Otherwise `accept` finds it."""
        is_bad = ~np.isfinite(self.action.get().reshape(self.rows, -1)).all(1)
        recording.fail_on(
            is_bad.any() * (is_bad.argmax(0) + 1), lambda row: self._bad_action(row - 1)
        )

    def tally(self) -> None:
        """Adds the step to its episodes."""
        is_present = self.columns.worker.get() != ABSENT
        self.returns.set(self.returns.get() + np.where(is_present, self.columns.reward.get(), 0))
        self.lengths.set(self.lengths.get() + is_present)
        self.position += is_present.sum()

    @np.errstate(over="ignore")
    def _accept(self) -> None:
        """The one check of a step's values. Python has checked only their shapes and types."""
        steps = self.steps()
        is_sound = abs(steps.reward) < LARGEST_REWARD
        for values in (x for x in (*steps.next_obs, steps.action) if x.dtype.kind == "f"):
            is_sound = is_sound & np.isfinite(values.reshape(self.rows, -1)).all(1)
        is_bad = ~is_sound & (steps.worker != ABSENT)
        recording.fail_on(is_bad.any() * (is_bad.argmax(0) + 1), self._explain)
        self.tally()

    @np.errstate(over="ignore")
    def _explain(self, status: int) -> Exception:
        row, columns = status - 1, self.columns
        self.cut(row)
        if not np.isfinite(columns.action.array[row]).all():
            return self._bad_action(row)
        try:
            self.format.one(self.format.join([leaf.array[row] for leaf in self.latest]))
            checked_reward(columns.reward.array[row])
        except InvalidInputError as error:
            return self.refusal(row, error)
        raise AssertionError("the two checks of a step disagree")

    def _bad_action(self, row: int) -> Exception:
        return InvalidInputError(
            f"The action for environment {row} after step {self.position:,} must be finite, but "
            "holds NaN or infinity. Check the noise or the explorer."
        )

    def _store(self, stored: np.ndarray) -> None:
        """An explorer may store something else than the action, which then needs another column."""
        column = self.columns.action
        if (stored.shape, stored.dtype) != (column.shape, column.dtype):
            is_alike = np.can_cast(stored.dtype, self.action_field.dtype, "same_kind")
            if is_alike and stored.size == self.action.array.size:
                stored = as_array(stored.reshape(self.action.shape), self.action_field.dtype)
        if (stored.shape, stored.dtype) != (column.shape, column.dtype):
            column = Buffer.zeros(stored.shape, stored.dtype)
            self.columns = dataclasses.replace(self.columns, action=column)
        recording.fixed(self, "columns")
        column.set(stored)
