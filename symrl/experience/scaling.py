"""The scale of rewards."""

import math

from symrl.basics import checks
from symrl.basics.types import State


class RewardScale:
    """The deviation of the running discounted return, over all steps so far.

    It has no epsilon and no prior, either of which would tie it to one unit of reward.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._returns: dict[int, float] = {}
        self.reset()

    def reset(self) -> None:
        self._count, self._mean, self._squares = 0, 0.0, 0.0

    @property
    def value(self) -> float:
        """What to divide rewards by: at least a hundredth of the mean, should returns not vary."""
        return max(math.sqrt(self._squares / max(self._count, 1)), abs(self._mean) / 100) or 1.0

    def observe(self, envs: list[int], rewards: list[float], lasts: list[bool]) -> None:
        for env, reward, is_last in zip(envs, rewards, lasts, strict=True):
            total = self._gamma * self._returns.get(env, 0.0) + reward
            self._returns[env] = 0.0 if is_last else total
            self._count += 1
            shift = total - self._mean
            self._mean += shift / self._count
            self._squares += shift * (total - self._mean)

    def end_episode(self, env: int | None) -> None:
        self._returns = {i: x for i, x in self._returns.items() if env not in (None, i)}

    def get_state(self) -> State:
        sums = {"count": self._count, "mean": self._mean, "squares": self._squares}
        return sums | {"returns": [*self._returns.items()]}

    def set_state(self, state: State) -> None:
        self._count = checks.integer("count", state["count"], at_least=0)
        self._mean, self._squares = (checks.number(k, state[k]) for k in ("mean", "squares"))
        self._returns = {int(env): float(total) for env, total in state["returns"]}
