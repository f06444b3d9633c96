"""The collector for a graph environment, all of whose work is routines."""

import warnings

import numpy as np
from numpy.typing import DTypeLike

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.recording import Buffer, Held
from symrl.compiler.runtime.routines import Routine
from symrl.envs.members import LocalMembers
from symrl.envs.simulated import GraphTask, Result
from symrl.envs.sources import EnvSource
from symrl.errors import CheckpointError, InvalidInputError
from symrl.experience.collectors.base import Collector, Episode
from symrl.experience.masks import MASK, NEXT_MASK, mask_within
from symrl.experience.slots import StepSpec
from symrl.experience.transitions import ABSENT, numbered
from symrl.utils.seeds import derive
from symrl.utils.types import State

STATE_PREFIX = "state/"
"""An extra whose name begins with this is that key of the state before the step."""
_LOGGED = 4096


class GraphCollector(Collector):
    """`begin` resets and `move` steps. The episodes that end wait in a log."""

    _logged = Held[int](np.int64)

    def __init__(
        self,
        source: EnvSource,
        task: GraphTask,
        count: int,
        seed: int,
        dtype: DTypeLike,
        step_spec: StepSpec,
    ) -> None:
        super().__init__(source, [], count, seed, dtype, step_spec)
        self._task, adapter = task, task.env.to_gymnasium()
        self.members = LocalMembers([adapter], count, is_shared=True, graph=source.shared)
        self._simulator = task.simulator(count)
        self._simulator.reseed(derive(seed, "graph"))
        self._simulator.where = self.slots.where
        self._is_over, self._logged = Buffer(np.ones(count, bool)), 0
        self._numbers = [name for name, shape in self._simulator.infos.items() if not shape]
        self._log = Buffer.zeros((_LOGGED + count, 3 + len(self._numbers)), np.float64)
        self.begin, self.move = Routine(self._begin_episodes), Routine(self._move)
        self.accept = Routine(self.slots.tally)  # the simulator has checked the step

    def has_room(self) -> bool:
        """Whether the log can take the episodes of another step."""
        return self._logged < _LOGGED

    def restart(self, position: int) -> None:
        self.slots.position = position
        self.begin()

    def step(self) -> bool:
        self.move()
        return self._logged > 0

    def take_episodes(self) -> dict[int, Episode]:
        return dict(self.take_log())

    def take_log(self) -> list[tuple[int, Episode]]:
        """The episodes since the last call, each with its environment."""
        rows, self._logged = self._log.array[: self._logged].tolist(), 0
        return [
            (int(env), Episode(total, int(length), dict(zip(self._numbers, told, strict=True))))
            for env, total, length, *told in rows
        ]

    def abandon(self) -> None:
        self._is_over.set(True)

    def close(self) -> None:
        self._task.idle[self.count] = self._simulator

    def statistics_of(self, env: int) -> list[State]:
        return []

    def get_state(self) -> list[State]:
        """As other collectors do, it says of each environment whether an episode is under way."""
        states: list[State] = [
            {
                "episodes": 0,
                "actions": None,
                "obs": None if is_over else [],
                "statistics": [],
                "is_abandoned": False,
                "episode": None,
            }
            for is_over in self._is_over.array.tolist()
        ]
        states[0]["graph"] = self._simulator.get_state() | {
            "slots": [x.get() for x in self._kept()]
        }
        return states

    def resume(self, state: list[State], statistics: list[State]) -> list[int]:
        under_way = [
            env for env, saved in enumerate(state[: self.count]) if saved["obs"] is not None
        ]
        graph = state[0].get("graph") if state else None
        try:
            if graph is None or len(state) != self.count:
                raise CheckpointError("it was saved with other environments")
            self._simulator.set_state(graph)
        except CheckpointError as error:
            if under_way:
                warnings.warn(
                    f"The resume is not exact: {error}. New episodes begin.", stacklevel=2
                )
            return under_way
        for buffer, values in zip(self._kept(), graph["slots"], strict=True):
            buffer.set(values)
        self._is_over.set([saved["obs"] is None for saved in state])
        return []

    def _kept(self) -> list[Buffer]:
        slots = self.slots
        return [*slots.latest, slots.returns, slots.lengths, *([slots.mask] if slots.mask else [])]

    def _begin_episodes(self) -> None:
        def reset() -> None:
            is_over, slots = self._is_over.get(), self.slots
            self._show(self._simulator.reset(is_over), np.zeros(self.count, bool))
            for total in (slots.returns, slots.lengths):
                total.set(np.where(is_over, 0, total.get()))
            self._is_over.set(False)

        self.slots.is_pending.set(True)
        recording.when(self._is_over.get().any(), reset)

    def _move(self) -> None:
        slots, columns, limit = self.slots, self.slots.columns, self._task.limit
        slots.is_pending.set(True)
        recording.barrier()
        slots.check_actions()
        before = self._simulator.arrays()
        result = self._simulator.step(slots.action.get())
        reward, terminated = result.outcome["reward"], result.outcome["terminated"]
        lengths = slots.lengths.get() + 1
        is_last = terminated if limit is None else terminated | (lengths >= limit)
        self._show(result, is_last)
        columns.reward.set(reward)
        columns.terminated.set(terminated)
        columns.is_last.set(is_last)
        self._is_over.set(is_last)
        self._keep_extras(result.infos | {STATE_PREFIX + name: x for name, x in before.items()})
        if slots.step_spec.infos:
            recording.on_host("each step's info is kept, as hindsight needs")
            slots.infos = [
                {k: x[row] for k, x in result.infos.items()} for row in range(self.count)
            ]

        envs = np.arange(self.count)
        places, self._logged = numbered(np.where(is_last, envs, ABSENT), self._logged)
        told = (result.infos[name] for name in self._numbers)
        self._log.put(
            places, np.stack([envs, slots.returns.get() + reward, lengths, *told], axis=1)
        )

    def _show(self, result: Result, is_last: np.ndarray) -> None:
        slots = self.slots
        if slots.mask is not None:
            mask = (
                mask_within(slots.format.join(result.obs)) if result.mask is None else result.mask
            )
            self._keep_mask(slots.mask, mask, is_last)
        for slot, leaf in zip(slots.latest, result.obs, strict=True):
            slot.set(leaf)

    def _keep_mask(self, slot: Buffer, mask: object, is_last: np.ndarray) -> None:
        field = self._mask_fields[MASK]
        if getattr(mask, "shape", None) != slot.shape:
            raise InvalidInputError(
                f"This agent needs masks of shape (n, {field.size}), from the environment's "
                f"action_masks(state) or as {MASK!r} in its Dict observation."
            )
        mask, is_empty = field.completed(mask)  # type: ignore[arg-type]
        is_bad = is_empty & ~is_last
        recording.fail_on(is_bad.any() * (is_bad.argmax(0) + 1), self._explain_mask)
        slot.set(mask)

    def _explain_mask(self, status: int) -> Exception:
        return self.slots.refusal(status - 1, InvalidInputError(f"{MASK} allows no action."))

    def _keep_extras(self, offered: dict[str, np.ndarray]) -> None:
        slots = self.slots
        if slots.mask is not None:
            offered[NEXT_MASK] = slots.mask.get()
        for name, buffer in slots.columns.extras.items():
            if name in (MASK, *slots.chosen):
                continue
            name = name if name in offered else name.removeprefix("next_")
            if getattr(offered.get(name), "size", None) != buffer.array.size:
                raise InvalidInputError(
                    f"The infos do not give the extra {name!r} with shape {buffer.shape}."
                )
            buffer.set(offered[name].reshape(buffer.shape))
