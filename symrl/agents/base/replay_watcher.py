"""Shows an agent's normalisers the steps that others have put into its replay."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from symrl.agents.base.batches import Batch, take
from symrl.compiler.frontend.recording import Held
from symrl.experience import ReplayBuffer, ReplayProtocol
from symrl.experience.reward_scale import RECORDED, RewardScale
from symrl.parts import ObservationNormalizer
from symrl.utils import checks
from symrl.utils.types import State

_ROWS_AT_ONCE = 1024


class ReplayWatcher:
    """The agent calls `catch_up` before it stores steps itself, and `skip` after."""

    _seen = Held[int](np.int64)
    count = Held[int](np.int64)
    """The steps that have entered the replay, by whatever way."""

    def __init__(
        self,
        replay: ReplayProtocol,
        normalizer: ObservationNormalizer | None,
        rewards: RewardScale | None,
    ) -> None:
        self._normalizer, self._rewards = normalizer, rewards
        self._watch(replay)
        self.count = 0

    def catch_up(self, replay: ReplayProtocol) -> None:
        if replay is not self._replay:  # the user has assigned another
            self._watch(replay)
        if (unseen := self._added() - self._seen) <= 0:
            self._seen += unseen
            return
        is_wanted = self._normalizer is not None or self._rewards is not None
        for steps in self._newest(min(unseen, len(self._replay))) if is_wanted else ():
            if self._normalizer is not None:
                self._normalizer.update(steps["obs"])
            if self._rewards is not None:
                outcomes = (steps[name].tolist() for name in ("reward", "terminated", "is_last"))
                self._rewards.observe_series(RECORDED, *outcomes)
        self.skip(unseen)

    def skip(self, stored: int) -> None:
        added = self._added()
        self.count += added - self._seen if self.is_exact else stored
        self._seen = added

    @property
    def is_exact(self) -> bool:
        """Whether `count` leaves out the steps that the replay holds back."""
        return self._buffer is not None

    def add(self, stored: int) -> None:
        """As `skip`, in a form that can be traced, for a replay that holds no step back."""
        self._seen += stored
        self.count += stored

    def get_state(self) -> State:
        return {"unseen": max(0, self._added() - self._seen), "count": self.count}

    def set_state(self, state: State) -> None:
        unseen = checks.integer("unseen", state["unseen"], at_least=0)
        self._seen = self._added() - min(unseen, len(self._replay))
        self.count = checks.integer("count", state["count"], at_least=0)

    def _watch(self, replay: ReplayProtocol) -> None:
        self._replay = replay
        is_ours = all(hasattr(replay, name) for name in ("added", "newest"))  # or wraps one
        self._buffer = cast(ReplayBuffer, replay) if is_ours else None
        self._seen = self._added() - len(replay)

    def _added(self) -> int:
        return len(self._replay) if self._buffer is None else self._buffer.added

    def _newest(self, count: int) -> Iterator[Batch]:
        if self._buffer is not None:
            yield from self._buffer.newest(count, _ROWS_AT_ONCE)
            return
        # Any other replay can only be sampled. Those rows are in no order, so each is a return.
        for first in range(0, count, _ROWS_AT_ONCE):
            rows = min(_ROWS_AT_ONCE, count - first)
            steps = take(self._replay.sample(rows, blocks=1, gamma=1.0, n_step=1), 0)
            yield steps | {"terminated": steps["discount"] == 0, "is_last": np.ones(rows, bool)}
