"""What a critic expects along a recorded episode."""

from collections.abc import Callable

import numpy as np

from symrl.agents.base.batches import Batch, take
from symrl.critics import ContinuousMLPQ, ValueMLP
from symrl.critics.value import SharedValue
from symrl.experience.masks import MASK
from symrl.parts import Part
from symrl.policies import Policy, StochasticPolicy

_ROWS = 256  # a whole episode of images would take gigabytes of activations


def values_along(policy: Policy, critic: Part | None, episode: Batch) -> np.ndarray | None:
    if isinstance(critic, ContinuousMLPQ):
        return in_parts(lambda steps: critic.get_qvals(steps["obs"], steps["action"]), episode)
    if isinstance(critic, SharedValue) and isinstance(policy, StochasticPolicy):
        state = np.zeros((1, policy.graph.state_size)) if policy.state_field else None

        def value(steps: Batch) -> np.ndarray:
            nonlocal state
            now = policy.distribution(steps["obs"], state=state, mask=steps.get(MASK))
            state = now.next_state
            return np.asarray(critic.of(now))

        return in_parts(value, episode, _ROWS if state is None else 1)
    if isinstance(critic, ValueMLP):
        return in_parts(lambda steps: critic.get_values(steps["obs"]), episode)
    return None


def in_parts(
    function: Callable[[Batch], np.ndarray], episode: Batch, rows: int = _ROWS
) -> np.ndarray:
    starts = range(0, len(episode["action"]), rows)
    return np.concatenate([function(take(episode, slice(i, i + rows))) for i in starts])
