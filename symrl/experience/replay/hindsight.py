"""Hindsight replay (Andrychowicz et al., 2017): goals are relabelled when a batch is drawn."""

import functools
import warnings
from array import array
from collections.abc import Callable, Iterable

import numpy as np

from symrl.basics import nests
from symrl.basics.randomness import Stock, generator_from
from symrl.basics.types import State
from symrl.experience.replay import states
from symrl.experience.replay.goals import ACHIEVED, DESIRED, GoalFunction
from symrl.experience.replay.ring import TERMINATED, Ring
from symrl.experience.steps import Step

Functions = tuple[Callable[..., object], Callable[..., object] | None]
"""`compute_reward` and `compute_terminated`."""


class Hindsight:
    """Gives `ratio` of every `ratio + 1` drawn steps a goal that their episode went on to reach.

    `find` is called when the functions are first needed, since that may make an environment.
    """

    def __init__(self, ratio: int, find: Callable[[], Functions], seed: int) -> None:
        self._share, self._find = ratio / (ratio + 1), find
        self._stock = Stock(np.random.default_rng(seed))
        self._warned: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self._infos: list[State] = []
        """By slot. Neighbours that are alike share one dict."""
        self._futures = _Futures()

    @functools.cached_property
    def _functions(self) -> tuple[GoalFunction, GoalFunction | None]:
        reward, ends = self._find()
        ending = None if ends is None else GoalFunction("compute_terminated", ends)
        return GoalFunction("compute_reward", reward), ending

    def note(self, ring: Ring, info: State, count: int = 1) -> None:
        """Keeps `info` as that of the ring's newest steps."""
        infos = self._padded(ring)
        for slot in (number % ring.capacity for number in range(ring.count - count, ring.count)):
            infos[slot] = infos[slot - 1] if _is_same(info, infos[slot - 1]) else info

    def as_success(self, step: Step) -> Step:
        """The step with the goal that it reached. Warns if the functions disagree with it."""
        (reward, ends), info = self._functions, step.get("info", {})
        obs, next_obs = step["obs"], step["next_obs"]
        goal = np.asarray(next_obs[ACHIEVED])
        recomputed = (reward.one(goal, np.asarray(x[DESIRED]), info) for x in (obs, next_obs))
        if all(abs(x - step["reward"]) > 1e-4 * (abs(x) + 0.01) for x in recomputed):
            self._warn(
                "compute_reward does not give the rewards that the environment pays, so real and "
                "relabelled steps disagree. A wrapper that changes rewards or goals needs a "
                "compute_reward of its own."
            )
        if step["terminated"] and ends is None:
            self._warn(
                "Episodes terminate, but there is no compute_terminated, so relabelled steps end "
                "where the real ones did. If reaching the goal ends them, pass compute_terminated=."
            )
        is_end = step["terminated"] if ends is None else bool(ends.one(goal, goal, info))
        success = {"reward": reward.one(goal, goal, info), "terminated": is_end}
        return {**step, **success, "obs": {**obs, DESIRED: goal}}

    def relabel(
        self, ring: Ring, newest: Iterable[int], slots: np.ndarray, gamma: float, n_step: int
    ) -> State:
        """What `ring.gather` gives, with new goals. `newest` are the open episodes' last steps."""
        batch: State = ring.gather(slots.ravel(), gamma, n_step)
        draws = self._stock.take("fraction", (slots.size, 2))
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
        (reward, ends), infos = self._functions, self._padded(ring)
        batch["reward"][rows] = 0
        for k in range(n_step):
            step: State = ring.gather(slots, gamma, 1)
            achieved, link = step["next_obs"][ACHIEVED], ring.rows["link"][slots]
            told, is_end = [infos[slot] for slot in slots.tolist()], link == TERMINATED
            if ends is not None:
                for row in np.flatnonzero(is_end):  # an end that no goal caused stays one
                    is_end[row] = not ends.one(achieved[row], step["obs"][DESIRED][row], told[row])
                is_end |= ends(achieved, goals, told) != 0
            batch["reward"][rows] += gamma**k * reward(achieved, goals, told)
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
            "generator": self._stock.generator.bit_generator.state,
            "infos": states.save_values([{}, *distinct.values()]),
            "which": np.array([numbers[id(info)] + 1 for info in self._infos], np.int32),
        }

    def set_state(self, state: State | None, slots: np.ndarray) -> None:
        """`slots` says where each saved step now lies, or has -1."""
        self.clear()
        if state is not None:
            self._stock, which = Stock(generator_from(state["generator"])), state["which"]
            distinct = states.load_values(state["infos"], int(which.max(initial=0)) + 1)
            self._infos = [{}] * int((slots >= 0).sum())
            for slot, number in zip(slots.tolist(), which.tolist(), strict=False):
                if slot >= 0:
                    self._infos[slot] = distinct[number]

    def _padded(self, ring: Ring) -> list[State]:
        self._infos += [{}] * (len(ring) - len(self._infos))
        return self._infos

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


class _Futures:
    """The slots of each step's episode, found from the ring's links, so none need be saved."""

    def __init__(self) -> None:
        self._open: dict[int, array[int]] = {}
        """The episodes under way, by the number of their newest step."""
        self._of: list[array[int]] = []
        self._places = array("q")
        self._counted = 0

    def catch_up(self, ring: Ring, newest: Iterable[int]) -> None:
        links, capacity, oldest = ring.rows["link"], ring.capacity, ring.count - len(ring)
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
        drawn = []
        for slot, fraction in zip(slots.tolist(), fractions.tolist(), strict=True):
            episode, place = self._of[slot], self._places[slot]
            drawn.append(episode[place + int(fraction * (len(episode) - place))])
        return np.array(drawn, np.intp)


def _is_same(one: State, other: State) -> bool:
    are_plain = all(map(np.isscalar, (*one.values(), *other.values())))
    return are_plain and one == other
