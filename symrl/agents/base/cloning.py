"""Behaviour cloning: fits any policy to recorded actions."""

import math
import time
from typing import cast

import numpy as np
import tensorflow as tf

from symrl.agents.base.batches import Batch, take
from symrl.configs import AgentConfig
from symrl.errors import UsageError
from symrl.executors import Context
from symrl.executors.compiled import compile
from symrl.experience.masks import MASK
from symrl.graphs.mixed import MixedDistribution
from symrl.parts import minimize
from symrl.policies import Policy, StochasticPolicy
from symrl.training.progress import Progress
from symrl.utils import checks
from symrl.utils.actions import MixedField
from symrl.utils.schedules import CosineSchedule
from symrl.utils.seeds import derive
from symrl.utils.spaces import ActionBounds, is_continuous

_BLOCK_BYTES, _MAX_BLOCK, _SETTLING = 32 * 2**20, 64, 700
# A fit takes a number of updates, however few the rows. Those on images are too slow for many.
_EPOCHS, _UPDATES, _UPDATES_ON_IMAGES, _IMAGE_BYTES = 20, 8000, 500, 4096
_STATISTICS_WEIGHT = 100_000  # in steps


class CloningOptions:
    """The checked arguments of `imitate`."""

    def __init__(
        self, epochs: int | None, batch_size: int, learning_rate: float, progress: bool
    ) -> None:
        self.epochs = None if epochs is None else checks.integer("epochs", epochs)
        self.batch_size = checks.integer("batch_size", batch_size)
        self.learning_rate = checks.number("learning_rate", learning_rate, above=0)
        self.progress = checks.flag("progress", progress)


def squared_error(policy: Policy, predicted: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """The mean over rows and components, in half action ranges."""
    radius = ActionBounds(policy.action_field.space, policy.dtype).radius
    return tf.reduce_mean(tf.square((predicted - action) / (radius + (radius == 0))))


def clone(policy: Policy, data: Batch, config: AgentConfig, options: CloningOptions) -> None:
    """Trains a copy, so that the policy's own updater stays as it is."""
    student = policy.sibling(seed=derive(config.seed, "student"))
    if student.updater is None or (optimizer := student.updater.optimizer) is None:
        raise UsageError("imitate needs a policy whose updater has a default optimiser.")
    policy.sync_weights_to(student)
    rate = optimizer.learning_rate  # which siblings share
    try:
        _teach(student, data, config, options)
    finally:
        optimizer.learning_rate = rate
    student.sync_weights_to(policy)
    # The weights fit these statistics, which a few rollouts must not outweigh.
    if policy.normalizer is not None:
        policy.normalizer.count = max(policy.normalizer.count, _STATISTICS_WEIGHT)


def _teach(student: Policy, data: Batch, config: AgentConfig, options: CloningOptions) -> None:
    assert student.updater is not None and student.updater.optimizer is not None
    size, generator = len(data["action"]), np.random.default_rng(derive(config.seed, "cloning"))
    batch_size, row_bytes = min(options.batch_size, size), student.observation_format.nbytes
    count = math.ceil(size / batch_size)
    updates = _UPDATES if row_bytes < _IMAGE_BYTES else _UPDATES_ON_IMAGES
    epochs = options.epochs or max(_EPOCHS, math.ceil(updates / count))
    student.updater.optimizer.learning_rate = CosineSchedule(
        options.learning_rate, 0, epochs * count
    )

    def update(ctx: Context, batch: Batch) -> tf.Tensor:
        return minimize(lambda: cloning_loss(student, batch), student)

    step = compile(
        update, repeat=True, seed=config.seed, backend=config.backend, threads=config.threads
    )
    fitting = _BLOCK_BYTES // (batch_size * row_bytes)
    block = max(1, min(fitting, _MAX_BLOCK, count))
    step.prepare(take(data, np.zeros((block, batch_size), int)))
    bar, scores = Progress("Cloning", 0, epochs * count, options.progress, "updates"), {}
    try:
        for _ in range(epochs):
            order = np.resize(generator.permutation(size), (count, batch_size))
            for first in range(0, count, block):
                scores["loss"] = float(step(take(data, order[first : first + block])).mean())
                if time.monotonic() >= bar.due:
                    bar.show(student.updater.count, scores)
    finally:
        bar.close(student.updater.count, scores)
    # Batch norm's averages lag behind the weights. They catch up now that the rate is 0.
    for _ in range(math.ceil(_SETTLING / block) if student.graph.adjusted else 0):
        step(take(data, generator.integers(size, size=(block, batch_size))))


def cloning_loss(policy: Policy, batch: Batch) -> tf.Tensor:
    """Likelihood would shrink a Gaussian to nothing on greedy actions, and end its exploring."""
    obs, action = batch["obs"], batch["action"]
    if not isinstance(policy, StochasticPolicy):
        return squared_error(policy, policy.get_actions(obs), action)
    distribution = policy.distribution(obs, mask=batch.get(MASK))
    if is_continuous(policy.action_space):
        return squared_error(policy, distribution.mode(), action)
    if not isinstance(distribution, MixedDistribution):
        return -tf.reduce_mean(distribution.log_prob(action))
    size, choices = cast(MixedField, policy.action_field).continuous, distribution.discrete
    is_continuous_part = np.arange(action.shape[1]) < size
    loss = squared_error(policy, tf.where(is_continuous_part, distribution.mode(), action), action)
    return loss if choices is None else loss - tf.reduce_mean(choices.log_prob(action[:, size:]))
