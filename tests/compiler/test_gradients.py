"""Gradients whose form in TensorFlow's graph is not the one to run."""

import numpy as np
import pytest
import tensorflow as tf

import symrl
from tests.compiler.test_values import program_of, traced, with_gradient


def nested_branches(x):
    def inner():
        y = tf.sin(x)
        return tf.cond(x[1] > 0, lambda: y * tf.exp(y), lambda: tf.gather(y, [1, 1]) * y)

    return tf.cond(x[0] > 0, lambda: tf.sqrt(x[0]) * x, inner) * x


def test_the_gradient_of_a_branch_is_native_and_owes_nothing_to_the_other_side():
    step = symrl.compile(lambda ctx, x: with_gradient(nested_branches, x), backend="native")
    for x in ([4.0, 1.0], [-4.0, 1.0], [-4.0, -1.0]):
        expected = with_gradient(nested_branches, tf.constant(x))
        np.testing.assert_allclose(step(x), expected, rtol=1e-5)


SLICES = {
    "index": lambda x, k: x[:, k],
    "first axis": lambda x, k: tf.transpose(x, [1, 0, 2])[k],
    "span": lambda x, k: x[:, k : k + 1],
    "overlapping": lambda x, k: x[1:, max(k - 1, 0) : max(k - 1, 0) + 2, 1:],
    "slice": lambda x, k: tf.slice(x, [0, k, 0], [-1, 1, -1]),
    "gather": lambda x, k: tf.gather(x, k, axis=1),
    "gather by data": lambda x, k: tf.gather(x, k - tf.cast(x[0, 0, 0] > 9, tf.int32), axis=1),
    "split anew": lambda x, k: tf.split(x, [k, 1, -1], axis=1)[1],
    "unstack anew": lambda x, k: tf.unstack(x, axis=1)[k],
}


@pytest.mark.parametrize("name", SLICES)
def test_the_gradient_of_many_slices_costs_in_proportion_to_their_number(name):
    def recurrence(x):
        state = 0.0
        for k in range(x.shape[1]):
            state = tf.tanh(state + SLICES[name](x, k))
        return state

    def function(x):
        return with_gradient(recurrence, x)

    def elements(x):
        nodes = program_of(traced(function, [x]), [x]).nodes
        return sum(node.size for node in nodes if node.op != "view")

    short, long = (np.float32(np.random.default_rng(0).normal(size=(3, n, 5))) for n in (18, 54))
    assert elements(long) < 3.3 * elements(short)
    step = symrl.compile(lambda ctx, x: function(x)[1], backend="native")
    np.testing.assert_allclose(step(short), function(tf.constant(short))[1], 1e-4, 1e-7)
