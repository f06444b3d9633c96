"""Running statistics of observations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from symrl.basics import checks
from symrl.basics.images import image_leaves
from symrl.basics.spaces import EnvSpec, ObservationFormat, as_spec
from symrl.basics.types import Observation, State
from symrl.compiler.tracing import Cell
from symrl.errors import CheckpointError, InvalidInputError
from symrl.executors.methods import same_rows
from symrl.graphs import Scope

STATE_NAME = "normalizer"
_CLIP = 10.0
_LARGEST_GROUP = 64
_FARTHEST = 30


class ObservationNormalizer:
    """Standardises each Box feature by its running mean and variance, and clips it to ±10.

    Parts made with `normalizer=` do this inside their graphs, so their clones and exports do
    too. Only `update` and `observe` change the statistics; acting never does. Until some
    feature has varied, all are only clipped. It leaves out the images that `encoder` finds.
    A stray value counts as 30 deviations at most, or one would flatten its feature for good.
    """

    def __init__(self, spec: EnvSpec, *, encoder: str = "flat") -> None:
        self.observation_space = as_spec(spec).observation_space
        self._format = ObservationFormat(self.observation_space, np.float64)
        images = image_leaves(self.observation_space, encoder)
        self.leaves = [i for i in range(len(self._format.fields)) if i not in images]
        """The places of those that it covers."""
        if not self.leaves:
            raise InvalidInputError(
                "There is nothing to normalise: the encoder scales images itself. Leave "
                'normalize_observations out, or pass encoder="flat".'
            )
        fields = [self._format.fields[i] for i in self.leaves]
        self._is_box = np.repeat([f.counts is None for f in fields], [f.flat_dim for f in fields])
        self.cell = Cell("the normaliser", np.zeros((2, self._is_box.size), np.float32))
        self.reset()

    def reset(self) -> None:
        """Forgets all observations."""
        size = int(self._is_box.sum())
        self.count, self.mean, self.variance = 0, np.zeros(size), np.ones(size)
        self._waiting: list[np.ndarray] = []
        self._first = np.zeros((0, size))
        """All rows so far, while they are too few to tell a stray one."""
        self._publish()

    def update(self, obs: Observation) -> None:
        """Takes a batch of observations into the statistics."""
        leaves = tuple(self._format.split(self._format.batch(obs)))
        same_rows(obs=leaves)
        self._merge(self._features(leaves, len(leaves[0])))

    def observe(self, obs: Observation) -> None:
        """Takes one observation. For speed they enter the statistics in groups of up to 64."""
        self.observe_checked(self._format.one(obs))

    def observe_checked(self, obs: Any) -> None:
        """As `observe`, for an observation that is checked already and that nobody will change."""
        is_plain = not self._format.is_nested and self._is_box[0]
        self._waiting.append(
            obs.ravel() if is_plain else self._features(self._format.row(obs), 1)[0]
        )
        if len(self._waiting) >= min(self.count, _LARGEST_GROUP):
            self._merge(np.array(self._waiting, np.float64))
            self._waiting = []

    def apply(self, params: Scope, features: tf.Tensor) -> tf.Tensor:
        """Normalises its leaves, flat and side by side, inside a network."""
        statistics = params.state(STATE_NAME, self.cell.shape, dtype=np.float32)
        statistics = tf.cast(statistics, features.dtype)
        return tf.clip_by_value((features - statistics[:1]) * statistics[1:], -_CLIP, _CLIP)

    def get_state(self) -> State:
        waiting = np.array(self._waiting, np.float64).reshape(len(self._waiting), self.mean.size)
        statistics = {"count": self.count, "mean": self.mean, "variance": self.variance}
        return {**statistics, "waiting": waiting, "first": self._first}

    def set_state(self, state: State) -> None:
        mean, variance, waiting = (
            np.array(checks.finite(key, state[key]), float)
            for key in ("mean", "variance", "waiting")
        )
        if not mean.shape == variance.shape == waiting.shape[1:] == self.mean.shape:
            raise CheckpointError(
                f"The saved normaliser has {mean.size} features, but this one {self.mean.size}."
            )
        self.count = checks.integer("count", state["count"], at_least=0)
        self.mean, self.variance, self._waiting = mean, variance, list(waiting)
        self._first = np.array(state.get("first", waiting[:0]))
        self._publish()

    def _features(self, leaves: Sequence[np.ndarray], rows: int) -> np.ndarray:
        pairs = ((self._format.fields[i], leaves[i]) for i in self.leaves)
        boxes = [leaf.reshape(rows, -1) for field, leaf in pairs if field.counts is None]
        return np.concatenate(boxes or [np.zeros((rows, 0))], axis=1, dtype=np.float64)

    def _merge(self, rows: np.ndarray) -> None:
        """Chan's formula for the variance of two groups."""
        if self.count == len(self._first):
            rows, self.count = np.concatenate([self._first, rows]), 0
            self._first = rows[: len(rows) * (len(rows) < _LARGEST_GROUP)]
        rows = self._tamed(rows)
        self.count += len(rows)
        share, shift = len(rows) / self.count, rows.mean(axis=0) - self.mean
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * rows.var(axis=0)
        self._publish()

    def _tamed(self, rows: np.ndarray) -> np.ndarray:
        """Values are not stray if a tenth of their group lies as far out."""
        center = self.mean if self.count else np.median(rows, axis=0)
        spread, distance = np.sqrt(self.variance) * bool(self.count), abs(rows - center)
        if (distance <= _FARTHEST * spread).all():
            return rows
        if len(rows) >= _LARGEST_GROUP // 2:
            spread = np.maximum(spread, np.quantile(distance, 0.9, axis=0, method="lower"))
        limit = np.where(spread > 0, _FARTHEST * spread, np.inf)
        return np.clip(rows, center - limit, center + limit)

    def _publish(self) -> None:
        statistics = np.zeros(self.cell.shape)
        statistics[1] = 1
        # An observation that never varies would become all zeros, on which ReLUs cannot learn.
        if self.variance.any():
            statistics[:, self._is_box] = self.mean, 1 / np.sqrt(self.variance + 1e-8)
        self.cell.set(statistics)
