"""Q(s, a) as a distribution over evenly spaced values."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from symrl.critics.q_function import ContinuousMLPQ
from symrl.executors.methods import Array, Operand, graph_method
from symrl.graphs import Scope
from symrl.graphs.distributions import safe_log
from symrl.graphs.initializers import orthogonal
from symrl.parts import minimize
from symrl.utils import checks
from symrl.utils.types import Observation


@dataclass(eq=False, repr=False, kw_only=True)
class CategoricalQ(ContinuousMLPQ):
    """Q(s, a) as the mean of a distribution over fixed values (Bellemare et al., 2017).

    It learns by cross-entropy, whose gradient is bounded whatever the error. Rewards must be scaled
    so that returns fit, as `normalize_rewards` does. A `network` returns the logits, or their
    softmax. It takes the arguments of `ContinuousMLPQ`, and two more.

    Args:
        atoms: The number of values, which are evenly spaced.
        limit: The values run from `-limit` to `limit`.
    """

    atoms: int = 101
    limit: float = 5.0

    def __post_init__(self) -> None:
        self.atoms = checks.integer("atoms", self.atoms, at_least=2, at_most=10_000)
        self.limit = checks.number("limit", self.limit, above=0)
        super().__post_init__()
        self.support = np.linspace(-self.limit, self.limit, self.atoms, dtype=self.graph.dtype)

    def get_logits(
        self,
        obs: Observation,
        action: Operand,
        *,
        rows: slice = slice(None),
        training: bool = False,
    ) -> Array:
        """Returns the logits of the values, `(B, atoms)`.

        Args:
            obs, action: Batches of B rows.
            rows: The slice of the rows to return. Batch norm still sees them all.
            training: Whether batch norm uses this batch's statistics.
        """
        span = rows.start, rows.stop, rows.step
        return self._logits(self._inputs(obs, action), span=span, training=bool(training))

    def mean(self, probs: tf.Tensor) -> tf.Tensor:
        """`(B, atoms)` to `(B,)`."""
        return tf.reduce_sum(probs * self.support.astype(probs.dtype.name), axis=1)

    def project(self, values: tf.Tensor, probs: tf.Tensor) -> tf.Tensor:
        """Shares each mass between the two atoms round its value. `(B, N)` to `(B, atoms)`."""
        rows, last = tf.shape(values)[0], self.atoms - 1
        place = tf.clip_by_value((values + self.limit) * (last / (2 * self.limit)), 0, last)
        below = tf.minimum(tf.floor(place), last - 1)
        index = tf.cast(below, tf.int32) + self.atoms * tf.range(rows)[:, None]
        upper = probs * (place - below)
        lower, upper = (
            tf.reshape(tf.math.unsorted_segment_sum(x, index, rows * self.atoms), [-1, self.atoms])
            for x in (probs - upper, upper)
        )
        return lower + tf.pad(upper[:, :-1], [[0, 0], [1, 0]])

    def _compute(self, params: Scope, obs: tf.Tensor, *action: tf.Tensor) -> tf.Tensor:
        """The last layer is left to `_logits`, which spends nothing on rows that nobody wants."""
        if self._network is not None:
            output = self._run_network(params, [self.atoms], obs, *action)
            return (safe_log(output) if self._ends_in_softmax else output,)
        features = self._mlp(params, self._features(params, obs, *action), None, orthogonal(), None)
        weight = params.get("out_weight", (features.shape[1], self.atoms), orthogonal())
        return features, weight, params.get("out_bias", (self.atoms,))

    def _note_ending(self, operation: str) -> None:
        self._ends_in_softmax = operation == "Softmax"

    def _expected(self, outputs: tf.Tensor) -> tf.Tensor:
        return self.mean(tf.nn.softmax(_last_layer(*outputs)))

    @graph_method
    def _logits(
        self,
        inputs: tuple[tf.Tensor, ...],
        *,
        span: tuple[int | None, ...] = (None,),
        training: bool = False,
    ) -> tf.Tensor:
        x, *last = self._forward(*inputs, training=training)
        return _last_layer(x[slice(*span)], *last)

    @graph_method
    def _update_params(
        self, inputs: tuple[tf.Tensor, ...], target: tf.Tensor, weight: Operand = 1.0
    ) -> tf.Tensor:
        probs = self.project(target[:, None], tf.ones_like(target[:, None]))

        def loss() -> tf.Tensor:
            terms = probs * tf.nn.log_softmax(self._logits(inputs))
            return -tf.reduce_mean(weight * tf.reduce_sum(terms, axis=1))

        return minimize(loss, self)


def _last_layer(x: tf.Tensor, *layer: tf.Tensor) -> tf.Tensor:
    return x @ layer[0] + layer[1] if layer else x
