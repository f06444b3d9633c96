"""Running statistics of observations."""

import contextlib
import math
from collections.abc import Iterator
from typing import Self

import numpy as np
import tensorflow as tf

from symrl.checkpoint.declared import HasState
from symrl.compiler.frontend import recording
from symrl.compiler.frontend.numpy_ops import as_array
from symrl.compiler.frontend.recording import Held
from symrl.compiler.frontend.tracing import Cell
from symrl.compiler.runtime.routines import ArrayRoutine
from symrl.errors import CheckpointError, InvalidInputError
from symrl.executors.methods import same_rows
from symrl.graphs import Scope
from symrl.utils.images import image_leaves
from symrl.utils.spaces import EnvSpec, ObservationFormat, as_spec
from symrl.utils.types import Observation, State

STATE_NAME = "normalizer"
_CLIP = 10.0
_GROUP = 64
_FARTHEST = 30


class ObservationNormalizer(HasState):
    """Standardises each Box feature by its running mean and variance, and clips it to ±10.

    Parts made with `normalizer=` do this inside their graphs, so their clones and exports do
    too. Only `update` and `observe` change the statistics; acting never does. Until some
    feature has varied, all are only clipped. A stray value counts as 30 deviations at most, or
    one would flatten its feature for good.

    Args:
        spec: An `EnvSpec`, or an environment.
        encoder: That of the networks. The images that it finds are left out.
    """

    _SAVED = ("count", "mean", "variance", "_strays", "_first", "_applied")
    count = Held[int](np.int64)
    mean, variance = Held[np.ndarray](np.float64), Held[np.ndarray](np.float64)
    _strays = Held[np.ndarray](np.float64)
    """For each feature, the share of the latest values that lay too far out."""
    _applied = Held[np.ndarray](np.float64)
    """The mean and the variance that networks use."""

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
        self.observe_rows = ArrayRoutine(self._observe_rows)
        """Takes which rows count, and then the checked leaves of a batch."""
        self.reset()

    def reset(self) -> None:
        """Forgets all observations."""
        size = int(self._is_box.sum())
        self.count, self.mean, self.variance = 0, np.zeros(size), np.ones(size)
        self._strays, self._first, self._is_young = np.zeros(size), np.zeros((0, size)), True
        """It is young, and keeps all rows so far, while they are too few to tell a stray one."""
        self._publish()

    @property
    def is_empty(self) -> bool:
        return self._is_reviewing() and not self.count

    def update(self, obs: Observation) -> None:
        """Takes a batch of observations, each leaf `(B, ...)`, into the statistics."""
        leaves = tuple(self._format.split(obs if recording.current() else self._format.batch(obs)))
        same_rows(obs=leaves)
        self._observe_rows(np.ones(len(leaves[0]), bool), *leaves)

    def observe(self, obs: Observation) -> None:
        """Takes one observation, without a batch axis, into the statistics."""
        self.observe_rows(np.ones(1, bool), *self._format.row(obs))

    def apply(self, params: Scope, features: tf.Tensor, places: list[int]) -> tf.Tensor:
        """Normalises the leaves in those places, flat and side by side, inside a network."""
        statistics = params.state(STATE_NAME, self.cell.shape, dtype=np.float32)
        if places != self.leaves:
            sizes = [self._format.fields[i].flat_dim for i in self.leaves]
            pieces = dict(zip(self.leaves, tf.split(statistics, sizes, axis=1), strict=True))
            statistics = tf.concat([pieces[i] for i in places], axis=1)
        statistics = tf.cast(statistics, features.dtype)
        return tf.clip_by_value((features - statistics[:1]) * statistics[1:], -_CLIP, _CLIP)

    def set_state(self, state: State) -> None:
        """Restores what `get_state` gave, for observations with as many features."""
        if (size := np.size(state["mean"])) != self.mean.size:
            raise CheckpointError(
                f"The saved normaliser has {size} features, but this one {self.mean.size}."
            )
        super().set_state(state)
        self._is_young = self.count == len(self._first)
        self._publish(self._applied)

    def sync_to(self, target: Self, tau: float) -> None:
        """Sets the statistics of `target` to (1 - tau) * target + tau * self."""
        if not np.array_equal(self._is_box, target._is_box):
            raise InvalidInputError(
                f"Cannot sync the normalisers of {self.observation_space} and "
                f"{target.observation_space}, which standardise different features."
            )
        new, old = self.get_state(), target.get_state()
        if 0 < tau < 1:  # no rows give these statistics, so there are none to review
            new = {k: (1 - tau) * old[k] + tau * new[k] for k in new.keys() - {"first"}}
            new |= {"count": math.ceil(new["count"]), "first": old["first"][:0]}
        target.set_state(new if tau else old)

    @contextlib.contextmanager
    def as_if_grown(self) -> Iterator[None]:
        """For asking what can be compiled once it has seen its first observations."""
        is_young, self._is_young = self._is_young, False
        try:
            yield
        finally:
            self._is_young = is_young

    def _is_reviewing(self) -> bool:
        recording.fixed(self, "_is_young")
        if self._is_young:
            recording.on_host("the normaliser reviews its first observations")
        return self._is_young

    def _observe_rows(self, is_present: np.ndarray, *leaves: np.ndarray) -> None:
        pairs = ((self._format.fields[i], leaves[i]) for i in self.leaves)
        boxes = [leaf.reshape(len(leaf), -1) for field, leaf in pairs if field.counts is None]
        if not boxes:
            self._is_young = self._is_reviewing() and not is_present.any()
            self.count += is_present.sum()
            return
        rows = as_array(np.concatenate(boxes, axis=1), np.float64)
        if self._is_reviewing() and self.count == len(self._first):
            self._start_anew(np.concatenate([self._first, rows[is_present]]))
        else:
            self._is_young = False
            self._merge(self._tamed(rows - self.mean, is_present[:, None]), is_present.sum())
        self._publish()

    def _start_anew(self, rows: np.ndarray) -> None:
        """The median and a quantile stand in for statistics that a stray value would spoil."""
        self._is_young = len(rows) < _GROUP
        self._first, self.count = rows[: len(rows) * self._is_young], 0
        if len(rows):
            self.mean = np.median(rows, axis=0)
            spread = np.quantile(abs(rows - self.mean), 0.9, axis=0, method="lower")
            limit = np.where(spread * (len(rows) >= _GROUP // 2) > 0, _FARTHEST * spread, np.inf)
            self._merge(np.clip(rows - self.mean, -limit, limit), len(rows))

    def _tamed(self, shifts: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        """Values are not stray if a tenth of the latest ones lie as far out."""
        shifts, limit = np.where(is_present, shifts, 0), _FARTHEST * np.sqrt(self.variance)
        span = np.maximum(new := is_present.sum(), _GROUP)
        self._strays += ((abs(shifts) > limit).sum(0) - new * self._strays) / span
        limit = np.where((limit > 0) & (self._strays < 0.1), limit, np.inf)
        return np.minimum(np.maximum(shifts, -limit), limit)

    def _merge(self, shifts: np.ndarray, new: int) -> None:
        """Chan's formula, for `new` rows that lie `shifts` from the mean. Other rows are zeros."""
        squares, self.count = self.count * self.variance, self.count + new
        move = shifts.sum(0) / (count := np.maximum(self.count, 1))
        self.mean += move
        self.variance = np.maximum(squares + (shifts * (shifts - move)).sum(0), 0) / count

    def _publish(self, applied: np.ndarray | None = None) -> None:
        self._applied = np.stack([self.mean, self.variance]) if applied is None else applied
        mean, variance = self._applied
        # An observation that never varies would become all zeros, on which ReLUs cannot learn.
        is_used, places = self._is_box & variance.any(), self._is_box.cumsum() * self._is_box
        rows = [
            np.where(is_used, np.concatenate([[neutral], x])[places], neutral)
            for x, neutral in ((mean, 0.0), (1 / np.sqrt(variance + 1e-8), 1.0))
        ]
        self.cell.set(np.stack(rows))
