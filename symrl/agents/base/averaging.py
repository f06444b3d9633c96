"""A running mean of a policy's weights, which is steadier than the latest of them."""

import tensorflow as tf

from symrl.policies import Policy
from symrl.training.step_lock import StepLock
from symrl.utils.types import State

_YOUNG_SHARE = 0.1  # of the updates so far: the longest span, so that early progress shows


class PolicyAverage:
    """It follows the updates slowly. Any other change of either policy is made in both."""

    def __init__(self, source: Policy, span: int, lock: StepLock) -> None:
        self._source, self._mean, self._span, self._lock = source, source.clone(), span, lock
        self._lead = self._present_lead()

    @property
    def policy(self) -> Policy:
        self.catch_up()
        return self._mean

    def follow(self, count: tf.Tensor) -> None:
        """Within the compiled update number `count`. For one span, it is the latest weights."""
        has_begun = count >= self._span
        span = tf.clip_by_value(_YOUNG_SHARE * tf.cast(count, tf.float32), 1, self._span)
        for latest, mean in zip(self._source.params.cells, self._mean.params.cells, strict=True):
            if latest is mean:  # the normaliser's
                continue
            new, old = latest.get(), mean.get()
            if latest.dtype.kind == "f":  # in this form a frozen weight keeps its bits
                new = tf.where(has_begun, old + (new - old) / tf.cast(span, latest.dtype), new)
            mean.set(new)

    def catch_up(self) -> None:
        if self._present_lead() != self._lead:
            with self._lock:  # another thread may have been in the middle of an update
                if self._present_lead() > self._lead:
                    self._source.sync_weights_to(self._mean)
                elif self._present_lead() < self._lead:
                    self._mean.sync_weights_to(self._source)
                self._lead = self._present_lead()

    def get_state(self) -> State:
        return self.policy.get_state()

    def set_state(self, state: State) -> None:
        self._mean.adapt_to(state)
        self._mean.executor.set_state(self._mean.renamed(state, state)["executor"])
        self._lead = self._present_lead()

    def _present_lead(self) -> int:
        """An update gives both a new version, and anything else only one of them."""
        return self._source.params.flat_cell.version - self._mean.params.flat_cell.version
