"""Hindsight replay (Andrychowicz et al., 2017): goals are relabelled when a batch is drawn."""

import copy
import operator
from array import array
from collections.abc import Iterable

import numpy as np

from symrl.envs.infos import of_steps
from symrl.experience.replay import serialization
from symrl.experience.replay.goals import ACHIEVED, DESIRED, Task
from symrl.experience.replay.storage import TERMINATED, Ring
from symrl.experience.step_checks import Step, boundaries, episode_ends, flags, series
from symrl.utils import nests
from symrl.utils.seeds import generator_from
from symrl.utils.types import State


class Hindsight:
    """Gives `ratio` of every `ratio + 1` drawn steps a goal that their episode went on to reach."""

    def __init__(self, ratio: int, task: Task, seed: int) -> None:
        self._share, self._task = ratio / (ratio + 1), task
        self._generator = np.random.default_rng(seed)
        self.clear()

    def clear(self) -> None:
        self._infos: list[State] = []
        """By slot. Neighbours that are alike share one dict."""
        self._futures = _Futures()

    def forget_functions(self) -> None:
        self._task.forget_functions()

    def examine(self, step: Step) -> list[State]:
        """Refuses a step that could not be relabelled, before it is stored. Returns its info."""
        _, terminated, is_last = boundaries(step)
        reward = float(np.asarray(step["reward"]).item())
        self._task.examine({**step, "reward": reward, "terminated": terminated, "is_last": is_last})
        return [step.get("info", {})]

    def examine_columns(self, steps: Step, count: int) -> list[State]:
        """The same for consecutive steps. If any is refused, nothing is learned from the others."""
        columns: State = {
            **{key: nests.unstack(steps[key]) for key in ("obs", "next_obs")},
            "reward": series("reward", steps["reward"], count).tolist(),
            "terminated": flags("terminated", steps["terminated"], count).tolist(),
            "is_last": episode_ends(steps, count).tolist(),
            "info": of_steps(steps.get("info", {}), count),
        }
        self._task = self.tried_on({k: x[row] for k, x in columns.items()} for row in range(count))
        return columns["info"]

    def tried_on(self, steps: Iterable[Step]) -> Task:
        """A copy of the task that has examined these steps."""
        task = copy.copy(self._task)
        for step in steps:
            task.examine(step)
        return task

    def note(self, ring: Ring, told: list[State]) -> None:
        """Keeps these infos as those of the ring's newest steps."""
        infos = self._padded(ring)
        for number, info in enumerate(told, ring.count - len(told)):
            slot = number % ring.capacity
            infos[slot] = infos[slot - 1] if _is_same(info, infos[slot - 1]) else info

    def as_success(self, step: Step) -> Step:
        """The step with the goal that it reached."""
        goal = np.asarray(step["next_obs"][ACHIEVED])
        success = self._task.success(goal, step.get("info", {}), step["terminated"])
        return {**step, **success, "obs": {**step["obs"], DESIRED: goal}}

    def relabel(
        self, ring: Ring, newest: Iterable[int], slots: np.ndarray, gamma: float, n_step: int
    ) -> State:
        """What `ring.gather` gives, with new goals. `newest` are the open episodes' last steps."""
        batch: State = ring.gather(slots.ravel(), gamma, n_step)
        draws = self._generator.random((slots.size, 2))
        rows = np.flatnonzero(draws[:, 0] < self._share)
        if rows.size:
            self._futures.catch_up(ring, newest)
            starts = slots.ravel()[rows]
            reached: State = ring.gather(self._futures.draw(starts, draws[rows, 1]), gamma, 1)
            goals = reached["next_obs"][ACHIEVED]
            self._replay(ring, batch, rows, starts, goals, gamma, n_step)
            batch["obs"][DESIRED][rows] = batch["next_obs"][DESIRED][rows] = goals
        return nests.apply(lambda x: x.reshape(*slots.shape, *x.shape[1:]), batch)

    def _replay(
        self,
        ring: Ring,
        batch: State,
        rows: np.ndarray,
        slots: np.ndarray,
        goals: np.ndarray,
        gamma: float,
        n_step: int,
    ) -> None:
        """Sums the returns of `rows` anew, as far as their episodes would have gone on."""
        task, infos = self._task, self._padded(ring)
        batch["reward"][rows] = 0
        for k in range(n_step):
            step: State = ring.gather(slots, gamma, 1)
            achieved, link = step["next_obs"][ACHIEVED], ring.link.array[slots]
            told = [*map(infos.__getitem__, slots.tolist())]
            is_end = task.ends(achieved, goals, told, step["obs"][DESIRED], link == TERMINATED)
            batch["reward"][rows] += gamma**k * task.reward(achieved, goals, told)
            batch["discount"][rows] = gamma ** (k + 1) * ~is_end
            for key in (key for key in step if key.startswith("next_") and n_step > 1):
                for path, leaf in nests.leaves(step[key]):
                    nests.pick(batch[key], path)[rows] = leaf
            goes_on = (link > 0) & ~is_end
            rows, goals = rows[goes_on], goals[goes_on]
            slots = (slots + link)[goes_on] % ring.capacity
            if not rows.size:
                break

    def get_state(self) -> State:
        distinct = {id(info): info for info in self._infos}
        numbers = {key: number for number, key in enumerate(distinct)}
        return {
            "generator": self._generator.bit_generator.state,
            "infos": serialization.save_values([{}, *distinct.values()]),
            "which": np.array([numbers[id(info)] + 1 for info in self._infos], np.int32),
            "seen": sorted(self._task.seen),
        }

    def set_state(self, state: State | None, slots: np.ndarray) -> None:
        """`slots` says where each saved step now lies, or has -1."""
        self.clear()
        if state is not None:
            self._generator, which = generator_from(state["generator"]), state["which"]
            self._task.seen = frozenset(state["seen"])
            distinct = serialization.load_values(state["infos"], int(which.max(initial=0)) + 1)
            self._infos = [{}] * int((slots >= 0).sum())
            for slot, number in zip(slots.tolist(), which.tolist(), strict=False):
                if slot >= 0:
                    self._infos[slot] = distinct[number]

    def _padded(self, ring: Ring) -> list[State]:
        self._infos += [{}] * (len(ring) - len(self._infos))
        return self._infos


class _Futures:
    """The slots of each step's episode, found from the ring's links, so none need be saved."""

    def __init__(self) -> None:
        self._open: dict[int, array[int]] = {}
        """The episodes under way, by the number of their newest step."""
        self._of: list[array[int]] = []
        self._places = array("q")
        self._counted = 0

    def catch_up(self, ring: Ring, newest: Iterable[int]) -> None:
        links, capacity, oldest = ring.link.array, ring.capacity, ring.count - len(ring)
        self._of += [array("i")] * (len(ring) - len(self._of))
        self._places.extend([0] * (len(ring) - len(self._places)))
        heirs = {
            number + int(links[number % capacity]): episode
            for number, episode in self._open.items()
            if number >= oldest
        }
        for number in range(max(self._counted, oldest), ring.count):
            slot = number % capacity
            episode = self._of[slot] = heirs.pop(number, array("i"))
            self._places[slot] = len(episode)
            episode.append(slot)
            if (link := int(links[slot])) > 0:
                heirs[number + link] = episode
        self._open = {n: self._of[n % capacity] for n in newest if n >= oldest}
        self._counted = ring.count

    def draw(self, slots: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        """For each step, itself or a later one of its episode. None of those is overwritten."""
        episodes = [*map(self._of.__getitem__, slots.tolist())]
        places, lengths = np.asarray(self._places)[slots], np.fromiter(map(len, episodes), np.intp)
        drawn = places + (fractions * (lengths - places)).astype(np.intp)
        return np.fromiter(map(operator.getitem, episodes, drawn.tolist()), np.intp)


def _is_same(one: State, other: State) -> bool:
    are_plain = all(map(np.isscalar, (*one.values(), *other.values())))
    return are_plain and one == other
