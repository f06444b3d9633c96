"""The scale of rewards."""

import math

from symrl.basics import checks
from symrl.basics.types import State

_TYPICAL_SHARE = 0.6  # of the limit, which leaves room for values above the typical one


class RewardScale:
    """The deviation of the running discounted return, over all steps so far.

    It has no epsilon and no prior, either of which would tie it to one unit of reward.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self.limit = math.inf
        """What scaled values must stay within, for a critic that cannot go beyond."""
        self._returns: dict[int, float] = {}
        self._values: dict[int, float] = {}
        """Returns that go on through time limits, as a critic's values do."""
        self.reset()

    def reset(self) -> None:
        self._count, self._mean, self._squares, self._value_squares = 0, 0.0, 0.0, 0.0

    @property
    def value(self) -> float:
        """What to divide rewards by: at least a hundredth of the mean, should returns not vary."""
        count = max(self._count, 1)
        fitting = math.sqrt(self._value_squares / count) / (_TYPICAL_SHARE * self.limit)
        return max(math.sqrt(self._squares / count), abs(self._mean) / 100, fitting) or 1.0

    def observe(
        self, envs: list[int], rewards: list[float], terminations: list[bool], lasts: list[bool]
    ) -> None:
        for env, reward, is_end, is_last in zip(envs, rewards, terminations, lasts, strict=True):
            total = self._gamma * self._returns.get(env, 0.0) + reward
            value = self._gamma * self._values.get(env, 0.0) + reward
            self._returns[env] = 0.0 if is_last else total
            self._values[env] = 0.0 if is_end else value
            self._count += 1
            shift = total - self._mean
            self._mean += shift / self._count
            self._squares += shift * (total - self._mean)
            self._value_squares += value * value

    def end_episode(self, env: int | None) -> None:
        self._returns = {i: x for i, x in self._returns.items() if env not in (None, i)}

    def get_state(self) -> State:
        running = {"returns": [*self._returns.items()], "values": [*self._values.items()]}
        sums = {"mean": self._mean, "squares": self._squares, "value_squares": self._value_squares}
        return {"count": self._count} | sums | running

    def set_state(self, state: State) -> None:
        self._count = checks.integer("count", state["count"], at_least=0)
        self._mean, self._squares, self._value_squares = (
            checks.number(name, state[name]) for name in ("mean", "squares", "value_squares")
        )
        self._returns, self._values = (
            {int(env): float(total) for env, total in state[name]} for name in ("returns", "values")
        )
