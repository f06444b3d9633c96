"""`sample` and `observe`, for a user who steps the environments."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from symrl.agents.base.batches import checked_steps, require_allowed
from symrl.agents.base.driver import Driven, Stepper
from symrl.agents.base.state_registry import Registry
from symrl.envs import infos
from symrl.errors import InvalidInputError, UsageError
from symrl.experience.masks import MASK, NEXT_MASK, mask_within
from symrl.experience.slots import Slots
from symrl.experience.transitions import Transitions
from symrl.training.counts import Counts
from symrl.utils.spaces import ActionBounds, is_continuous
from symrl.utils.types import Observation, State

_MAX_SIZES = 16


class OwnLoop:
    """It checks what the user gives, and then runs the trainer's routines on slots of its own."""

    def __init__(self, agent: Driven, registry: Registry, counts: Counts) -> None:
        self._agent, self._registry, self._counts = agent, registry, counts
        self._steppers: dict[int, Stepper] = {}
        space = agent.spec.action_space
        self._limits = ActionBounds(space, agent.policy.dtype) if is_continuous(space) else None
        self.unobserved: list[np.ndarray] | None = None
        """What a policy with a memory was last asked about, until its step is observed."""

    def stepper(self, rows: int) -> Stepper:
        if rows not in self._steppers:
            if len(self._steppers) == _MAX_SIZES:
                self._steppers.clear()
            slots = Slots(
                self._agent.spec, self._agent.policy.dtype, rows, self._registry.step_spec
            )
            self._steppers[rows] = Stepper(self._agent, self._registry, self._counts, slots)
        return self._steppers[rows]

    def sample(self, obs: Observation, mask: ArrayLike | None) -> np.ndarray:
        policy = self._agent.policy
        is_batch = policy.view.format.is_batch(obs)
        leaves = policy.inputs(obs, mask, is_batch)
        if policy.state_field is not None:
            unobserved, self.unobserved = self.unobserved, leaves
            if unobserved and not all(map(np.array_equal, unobserved, leaves)):
                self.unobserved = None
                raise UsageError(
                    "The memory moves on only with observe, and none has followed the last sample. "
                    "To play episodes, use player(); to drop a step, call end_episode()."
                )
        slots = (stepper := self.stepper(len(leaves[0]))).slots
        for slot, leaf in zip(filter(None, (*slots.latest, slots.mask)), leaves, strict=True):
            slot.set(leaf)
        stepper.actor.act()
        actions, stored = slots.action.get(), slots.columns.action.get()
        extras = {k: x.get() for k, x in slots.columns.extras.items() if k in (MASK, *slots.chosen)}
        self._registry.sampled = {
            env: [action, stored[env], {name: values[env] for name, values in extras.items()}]
            for env, action in enumerate(actions)
        }
        return policy.action_field.nested(actions.copy() if is_batch else actions[0].copy())

    def checked(
        self,
        obs: Observation,
        action: ArrayLike,
        next_obs: Observation,
        outcome: tuple[ArrayLike, ArrayLike, ArrayLike],
        worker: int,
        extras: Mapping[str, ArrayLike],
        info: State | Sequence[State] | None,
    ) -> Callable[[], None]:
        """A function that takes the steps in."""
        policy = self._agent.policy
        steps = checked_steps(policy, obs, action, next_obs, outcome, worker)
        steps.action = self._stored(steps)
        is_batch, given = policy.observation_format.is_batch(obs), dict[str, object](extras)
        for name, holder in {MASK: obs, NEXT_MASK: next_obs}.items():
            is_wanted = any(column.name == name for column in self._registry.extras)
            if is_wanted and mask_within(holder) is not None:
                given.setdefault(name, mask_within(holder))
        steps.extras = self._extras(
            steps, given if is_batch else {k: [x] for k, x in given.items()}
        )
        if policy.mask_field is not None:
            require_allowed(policy, steps.extras[MASK], steps.action)
        if info is not None and self._registry.keeps_infos:
            rows = len(steps)
            told = [infos.of_member(row, info, rows) for row in range(rows)] if is_batch else [info]
            steps.infos = [*map(infos.storable, told)]

        def take() -> None:
            (stepper := self.stepper(len(steps))).slots.fill(steps)
            stepper.observe()
            self.unobserved = None

        return take

    def _stored(self, steps: Transitions) -> np.ndarray:
        """What to store for the actions that the user reports."""
        actions, limits = steps.action, self._limits
        if not self._registry.takes_any_action:
            return np.array([*map(self._own_sample, actions, steps.worker.tolist())])
        if limits and (abs(actions - limits.clip(actions)) > 1e-3 * limits.radius + 1e-6).any():
            space = self._agent.spec.action_space
            given = actions[0] if len(actions) == 1 else actions
            raise InvalidInputError(f"action must lie in {space}, got {given}.")
        return actions

    def _own_sample(self, action: np.ndarray, env: int) -> object:
        sampled, stored, *_ = self._registry.sampled.get(env, (None, None))
        if sampled is None or not np.allclose(action, sampled, rtol=1e-6, atol=1e-7):
            raise UsageError(
                f"{type(self._agent).__name__} learns only from its own choices, so observe needs "
                f"the action that sample last returned ({sampled}); got {action}. If a filter "
                "changes the action, still report the sampled one. With several environments, "
                "give sample one batch with a row for each."
            )
        return stored

    def _extras(self, steps: Transitions, given: Mapping[str, object]) -> dict[str, np.ndarray]:
        """Those that the user gives, and else those that `sample` made for each environment."""
        step_spec, sampled, found = self._registry.step_spec, self._registry.sampled, dict(given)
        for extra in (extra for extra in step_spec.extras if extra.name not in given):
            if extra.name == NEXT_MASK and steps.terminated.all():
                found[NEXT_MASK] = np.ones((len(steps), extra.size))
                continue
            try:
                found[extra.name] = [sampled[env][2][extra.name] for env in steps.worker.tolist()]
            except LookupError:
                raise InvalidInputError(f"observe needs extras={{{extra.name!r}: ...}}.") from None
        return step_spec.checked(found, len(steps))
