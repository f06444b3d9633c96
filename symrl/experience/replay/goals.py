"""What a goal pays and when it ends an episode, as far as real steps bear that out."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from symrl.errors import InvalidInputError
from symrl.experience.step_checks import Step
from symrl.utils import checks
from symrl.utils.types import State

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_SUCCESS = ("is_success", "success")
# For this many steps, the functions are also tried for what they read beside their arguments.
_TRIAL = 1000
_MUST_USE_ARGUMENTS = (
    "so it cannot judge another goal. Pass {}= a function that takes the goal from its second "
    "argument, and whatever else changes from step to step from info."
)


def has_goals(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()


def require_goals(space: spaces.Space) -> None:
    keys = space.spaces if isinstance(space, spaces.Dict) else {}
    if missing := [key for key in (ACHIEVED, DESIRED) if key not in keys]:
        raise InvalidInputError(
            f"hindsight needs a goal environment, whose observation is a Dict with {ACHIEVED} "
            f"and {DESIRED}. This one lacks {' and '.join(missing)}: {space!s:.200}."
        )
    achieved, desired = keys[ACHIEVED], keys[DESIRED]
    if achieved.shape is None or achieved.shape != desired.shape:
        raise InvalidInputError(
            f"{ACHIEVED} and {DESIRED} must be arrays of one shape, got {achieved} and {desired}."
        )


@dataclass(frozen=True)
class Wrapping:
    """What the wrappers between a function's environment and the agent do, the innermost first."""

    to_inner_goals: Sequence[Callable[[np.ndarray], np.ndarray]] = ()
    to_outer_rewards: Sequence[Callable[[float], float]] = ()

    def inner(self, goals: np.ndarray) -> np.ndarray:
        for undo in reversed(self.to_inner_goals):
            goals = undo(goals)
        return goals

    def outer(self, reward: float) -> float:
        for change in self.to_outer_rewards:
            reward = change(reward)
        return reward


class GoalFunction:
    """`function(achieved, desired, info)` as one number for each row.

    It gets all rows at once for as long as that agrees with single ones. A function that is not
    vectorised may well return something plausible for a batch.
    """

    def __init__(
        self, name: str, function: Callable[..., object], wrapping: Wrapping | None = None
    ) -> None:
        self.name, self._function, self._wrapping = name, function, wrapping or Wrapping()
        self._takes_batches: bool | None = None

    def __call__(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[State]
    ) -> np.ndarray:
        rows, (achieved, desired) = len(achieved), map(self._wrapping.inner, (achieved, desired))
        if self._takes_batches is not False and rows > 1:
            checked = [0, rows - 1] if self._takes_batches else [*range(rows)]
            singly = [self._one(achieved[row], desired[row], infos[row]) for row in checked]
            try:
                values = self._at_once(achieved, desired, infos)
                self._takes_batches = np.allclose(values[checked], singly, 1e-4, 1e-6)
            except Exception:  # it raises what it likes, and has just worked on single rows
                self._takes_batches = False
            if self._takes_batches:
                return values
        return np.array([*map(self._one, achieved, desired, infos)])

    def one(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, object]) -> float:
        return self._one(self._wrapping.inner(achieved), self._wrapping.inner(desired), info)

    def _one(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, object]) -> float:
        try:
            value = self._function(achieved.copy(), desired.copy(), dict(info))
        except Exception as error:
            try:
                return self._at_once(achieved[None], desired[None], [info]).item()
            except Exception:
                raise InvalidInputError(
                    f"{self.name}({ACHIEVED}, {DESIRED}, info) raised {error!r:.200}, with the "
                    f"keys {[*info]} in info."
                ) from error
        if not isinstance(value, bool | np.bool_):
            array = checks.finite(f"The result of {self.name}", value)
            if array.size != 1:
                raise InvalidInputError(f"{self.name} must give one number, got {value!s:.80}.")
            value = array.item()
        return self._wrapping.outer(float(value))

    def gives(self, value: float, achieved: np.ndarray, desired: np.ndarray, info: State) -> bool:
        """Allows for rounding, which may have moved a stored goal across a threshold."""
        low = high = self.one(achieved, desired, info)
        slack, nearby = 1e-4 * (abs(value) + 0.01), _within_rounding(achieved, desired)
        while not low - slack <= value <= high + slack:
            if (moved := next(nearby, None)) is None:
                return False
            found = self.one(moved, desired, info)
            low, high = min(low, found), max(high, found)
        return True

    def needs_goal(self, achieved: np.ndarray, info: State) -> bool:
        try:
            self._function(self._wrapping.inner(achieved).copy(), None, dict(info))
        except Exception:
            return True
        return False

    def _at_once(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Mapping[str, object]]
    ) -> np.ndarray:
        """The infos go as an array of dicts, as goal environments are used to."""
        told = np.fromiter(infos, object, len(infos))
        goals = achieved.copy(), desired.copy()
        values = checks.finite(self.name, self._function(*goals, told)).reshape(len(achieved))
        if not self._wrapping.to_outer_rewards:
            return values.astype(float)
        distinct, which = np.unique(values, return_inverse=True)
        return np.array([*map(self._wrapping.outer, distinct.tolist())])[which]


Functions = tuple[GoalFunction, GoalFunction | None]
"""`compute_reward` and `compute_terminated`."""


class Task:
    """Judges steps under other goals, and lets no real step pass that it would misjudge.

    A goal counts as reached where it pays what the achieved one would. Whether that ends an
    episode, beyond what `compute_terminated` says, is learned from the real steps.

    `find` is called when the functions are first needed, since that may make an environment.
    """

    def __init__(self, find: Callable[[], Functions]) -> None:
        self._find = find
        self.seen: frozenset[str] = frozenset()
        """Of "goal matters", "end at goal", "no end at goal" and "end elsewhere"."""
        self._examined = 0
        self._latest: tuple[tuple[np.ndarray, np.ndarray, State], list[float]] | None = None

    @functools.cached_property
    def _functions(self) -> Functions:
        return self._find()

    def forget_functions(self) -> None:
        """A curriculum may have changed what they give, or another environment may have them."""
        vars(self).pop("_functions", None)
        self._latest = None

    @property
    def reward(self) -> GoalFunction:
        return self._functions[0]

    def ends(
        self,
        achieved: np.ndarray,
        goals: np.ndarray,
        infos: Sequence[State],
        real_goals: np.ndarray,
        real_ends: np.ndarray,
    ) -> np.ndarray:
        """Whether each step terminates under its new goal. An end that no goal caused stays one."""
        (reward, ending), is_end = self._functions, real_ends.copy()
        if self._ends_at_goal:
            best, real, new = (reward(achieved, x, infos) for x in (achieved, real_goals, goals))
            return np.where(real == best, is_end & (new == best), is_end | (new == best))
        if ending is None:
            return is_end
        for row in np.flatnonzero(is_end).tolist():
            is_end[row] = not ending.one(achieved[row], real_goals[row], infos[row])
        return is_end | (ending(achieved, goals, infos) != 0)

    def success(self, achieved: np.ndarray, info: State, terminated: bool) -> State:
        """The `reward` and `terminated` of a step whose goal was the one that it reached."""
        reward, ending = self._functions
        is_end = terminated if ending is None else bool(ending.one(achieved, achieved, info))
        is_end |= self._ends_at_goal
        return {"reward": reward.one(achieved, achieved, info), "terminated": is_end}

    @property
    def _ends_at_goal(self) -> bool:
        return "end at goal" in self.seen and "no end at goal" not in self.seen

    def examine(self, step: Step) -> None:
        """Learns from a real step, or refuses it."""
        reward, info = self.reward, step.get("info", {})
        achieved, paid = np.asarray(step["next_obs"][ACHIEVED]), step["reward"]
        for name in ("obs", "next_obs"):  # a goal may change within a step
            if reward.gives(paid, achieved, goal := np.asarray(step[name][DESIRED]), info):
                break
        else:
            raise InvalidInputError(
                f"hindsight cannot relabel a step that paid {paid:g}, for which compute_reward "
                f"gives {reward.one(achieved, goal, info):g} with the keys {[*info]} in info. If "
                "step or a wrapper changes rewards or goals, pass compute_reward= a function "
                "that gives what the agent is paid from what it sees. If the reward reads info, "
                "recorded data and observe must supply that."
            )
        if self._examined < _TRIAL:
            self._try_functions(achieved, goal, info)
        if "goal matters" not in self.seen:
            self._require_that_goals_matter(step, achieved, goal, info)
        self._learn_ending(step, achieved, goal, info)
        self._examined += 1

    def _try_functions(self, achieved: np.ndarray, goal: np.ndarray, info: State) -> None:
        """A result must be the same one step later, and whether or not the real goal was met."""
        functions = [function for function in self._functions if function is not None]
        results = [function.one(achieved, goal, info) for function in functions]
        flipped = info | {key: not np.any(info.get(key)) for key in _SUCCESS}
        trials = [("whether the real goal was met, from info", (achieved, goal, flipped), results)]
        if self._latest is not None:
            trials.append(("something that changes, such as the real goal", *self._latest))
        for source, arguments, expected in trials:
            for function, result in zip(functions, expected, strict=True):
                if function.one(*arguments) != result:
                    way_out = _MUST_USE_ARGUMENTS.format(function.name)
                    raise InvalidInputError(f"{function.name} reads {source}, {way_out}")
        self._latest = (achieved.copy(), goal.copy(), info), results

    def _require_that_goals_matter(
        self, step: Step, achieved: np.ndarray, goal: np.ndarray, info: State
    ) -> None:
        if _count_results(self.reward, step, goal, info) > 1:
            self.seen |= {"goal matters"}
        # A goal may matter only at an episode's end, or only now and then.
        elif (step["is_last"] or self._examined >= 10 * _TRIAL) and (
            self._examined >= _TRIAL or not self.reward.needs_goal(achieved, info)
        ):
            way_out = _MUST_USE_ARGUMENTS.format("compute_reward")
            raise InvalidInputError(f"compute_reward gives the same for every goal, {way_out}")

    def _learn_ending(
        self, step: Step, achieved: np.ndarray, goal: np.ndarray, info: State
    ) -> None:
        (reward, ending), is_end = self._functions, step["terminated"]
        is_foreseen = ending is not None and ending.gives(is_end, achieved, goal, info)
        if ending is not None and not (is_foreseen or is_end):
            raise InvalidInputError(
                "hindsight cannot relabel a step that did not terminate, though "
                "compute_terminated says so. If a wrapper changes when episodes end, pass "
                "compute_terminated= a function that says when they do."
            )
        if ending and is_end and is_foreseen and _count_results(ending, step, goal, info) > 1:
            return  # it judged the goal that it was given
        if not is_end and "no end at goal" in self.seen:
            return
        is_reached = math.isclose(
            step["reward"], reward.one(achieved, achieved, info), rel_tol=1e-6, abs_tol=1e-9
        )
        if not (is_end or is_reached):
            return
        levels = _count_results(reward, step, goal, info)
        if is_reached and levels > 1:
            seen = self.seen | {"end at goal" if is_end else "no end at goal"}
        else:
            seen = self.seen | {"end elsewhere"} if is_end else self.seen
        # A reward of many levels does not tell how near is near enough.
        is_success = any(np.any(info.get(key)) for key in _SUCCESS)
        may_be_near = ending is None or (is_success and not is_foreseen)
        is_erratic = {"end at goal", "no end at goal"} <= seen and "end elsewhere" not in seen
        if (not is_reached and levels > 2 and may_be_near) or (is_erratic and ending is None):
            raise InvalidInputError(
                "Episodes terminate, and the rewards do not tell hindsight which goals would end "
                "them. Pass compute_terminated= a function of (achieved_goal, desired_goal, "
                "info) that does; if none would, it returns False."
            )
        self.seen = seen


def _count_results(function: GoalFunction, step: Step, goal: np.ndarray, info: State) -> int:
    """How many different ones it gives for the step, over some goals near and far."""
    achieved, found = np.asarray(step["next_obs"][ACHIEVED]), set()
    far = [achieved + x * (1 + abs(achieved.astype(float))) for x in (0.5, 1, -2, 100)]
    for other in (achieved, goal, step["obs"][ACHIEVED], achieved == 0, *far):
        with contextlib.suppress(InvalidInputError), np.errstate(all="ignore"):  # no valid goal
            found.add(function.one(achieved, np.asarray(other).astype(goal.dtype), info))
    return len(found)


def _within_rounding(achieved: np.ndarray, desired: np.ndarray) -> Iterator[np.ndarray]:
    if achieved.dtype.kind == "f" and not np.array_equal(achieved, desired):
        margin = 1e-5 * float(max(abs(achieved).max(), abs(desired).max()))
        for place in np.ndindex(achieved.shape):
            for change in (margin, -margin):
                moved = achieved.copy()
                moved[place] += change
                yield moved
