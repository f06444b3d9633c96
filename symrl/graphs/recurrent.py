"""Layers that remember earlier steps. The network round them sees only rows, as ever."""

import tensorflow as tf

from symrl.graphs.initializers import glorot_uniform, orthogonal
from symrl.graphs.layers import dense
from symrl.graphs.scope import Scope
from symrl.utils import checks


def lstm(params: Scope, name: str, x: tf.Tensor, units: int) -> tf.Tensor:
    """Applies an LSTM (Hochreiter and Schmidhuber, 1997) to `x`, `(B, ...)`. Returns `(B, units)`.

    Its memory is the output and then the cells, `2 * units` numbers. The gates are input, forget,
    candidate and output. 1 is added to the forget gate, so that a new layer remembers.
    """
    units = checks.integer("units", units)
    driven = dense(params, name, x, 4 * units, init=glorot_uniform())
    weight = params.get(f"{name}_recurrent_weight", (units, 4 * units), orthogonal())

    def step(driven: tf.Tensor, memory: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        output, cells = tf.split(memory, 2, axis=1)
        write, keep, candidate, show = tf.split(driven + output @ weight, 4, axis=1)
        cells = tf.sigmoid(keep + 1) * cells + tf.sigmoid(write) * tf.tanh(candidate)
        output = tf.sigmoid(show) * tf.tanh(cells)
        return output, tf.concat([output, cells], axis=1)

    return params.share(params.recur(name, 2 * units, driven, step))


def gru(params: Scope, name: str, x: tf.Tensor, units: int) -> tf.Tensor:
    """Applies a GRU (Cho et al., 2014) to `x`, `(B, ...)`. Returns `(B, units)`.

    The output is also its memory. The gates are update, reset and candidate.
    """
    units = checks.integer("units", units)
    driven = dense(params, name, x, 3 * units, init=glorot_uniform())
    weight = params.get(f"{name}_recurrent_weight", (units, 3 * units), orthogonal())

    def step(driven: tf.Tensor, memory: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        new, old = tf.split(driven, 3, axis=1), tf.split(memory @ weight, 3, axis=1)
        keep, recall = tf.sigmoid(new[0] + old[0]), tf.sigmoid(new[1] + old[1])
        memory = keep * memory + (1 - keep) * tf.tanh(new[2] + recall * old[2])
        return memory, memory

    return params.share(params.recur(name, units, driven, step))


MEMORIES = {"lstm": lstm, "gru": gru}
