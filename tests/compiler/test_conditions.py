"""Compiled code raises where TensorFlow does, and nowhere else."""

import numpy as np
import pytest
import tensorflow as tf

import symrl
from symrl.executors import Executor
from symrl.graphs import Graph

X = np.float32([[1, 2, 3], [4, 5, 6]])
TABLE = tf.Variable(X, trainable=False)


def asserting(check):
    return lambda x, i: (check(x, i), x)[1]


def looping(x, i):
    def turn(k, total):
        return k + 1, total + tf.gather(x[0], k)

    return tf.while_loop(lambda k, _: k < i, turn, (0, 0.0))[1]


def searching(x, i):
    return tf.while_loop(lambda k: tf.gather(x[0], k) < 3, lambda k: k + 1, [i])[0]


# A function of X and an integer, a good and a bad integer, and words of the message.
NATIVE = {
    "gather": (lambda x, i: tf.gather(x, i, axis=-1), 2, 3, "GatherV2.*outside"),
    "negative": (lambda x, i: tf.gather(tf.cast(x, tf.int32), i), 1, -1, "GatherV2.*outside"),
    "batch": (lambda x, i: tf.gather(x, [0, i], batch_dims=1), 2, 3, "GatherV2"),
    "points": (lambda x, i: tf.gather_nd(x, [[0, i]]), 2, 3, "GatherNd"),
    "scatter": (lambda x, i: tf.scatter_nd([[i]], x[:1], [2, 3]), 1, 2, "ScatterNd"),
    "add": (lambda x, i: tf.tensor_scatter_nd_add(x, [[i]], x[:1]), 1, 2, "TensorScatterAdd"),
    "segment": (lambda x, i: tf.math.unsorted_segment_sum(x, [0, i], 2), -1, 2, "Segment"),
    "label": (
        lambda x, i: tf.nn.sparse_softmax_cross_entropy_with_logits(tf.stack([0, i]), x),
        *(2, 3, "label"),
    ),
    "divide": (lambda x, i: 7 // i, -2, 0, "FloorDiv.*by zero"),
    "modulo": (lambda x, i: 7 % i, 2, 0, "FloorMod.*by zero"),
    "assert": (asserting(lambda x, i: tf.debugging.assert_positive(i, "my i")), 1, 0, "my i"),
    "assert floats": (
        asserting(lambda x, i: tf.debugging.assert_less(x, tf.cast(i, x.dtype), "too big")),
        *(7, 6, "too big"),
    ),
    "numerics": (
        lambda x, i: tf.tanh(tf.debugging.check_numerics(x / tf.cast(i, x.dtype), "ratio")),
        *(1, 0, "infinite: ratio"),
    ),
    "call": (tf.function(lambda x, i: tf.gather(x, i), autograph=False), 1, 2, "GatherV2"),
    "branch": (
        lambda x, i: tf.cond(i < 5, lambda: tf.gather(x, i), lambda: x[0]),
        *(9, 4, "GatherV2"),
    ),
    "first of two": (lambda x, i: tf.gather(x, 1 // i - 1), 1, 0, "by zero"),
}
OTHERS = {
    "element": (lambda x, i: x[None, ..., i], -3, -4, "StridedSlice"),
    "row": (lambda x, i: x[None, i], 1, 2, "StridedSlice"),
    "slice": (lambda x, i: tf.slice(x, [0, i], [-1, 2]), 1, 2, "Slice"),
    "update": (lambda x, i: tf.tensor_scatter_nd_update(x, [[i]], x[:1]), 1, 2, "Update"),
    "variable": (lambda x, i: tf.gather(TABLE, i), 1, 2, "Gather"),
    "loop": (looping, 3, 4, "GatherV2"),
    "map": (lambda x, i: tf.map_fn(lambda row: tf.gather(row, i), x), 2, 3, "GatherV2"),
    "case": (
        lambda x, i: tf.switch_case(i % 2, [lambda: tf.gather(x, i), lambda: x[1]]),
        *(3, 2, "GatherV2"),
    ),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((x, "native") for x in NATIVE), *((x, "xla") for x in NATIVE | OTHERS)]
)
def test_a_block_names_the_operation_and_the_first_step_that_failed(name, backend):
    function, good, bad, words = (NATIVE | OTHERS)[name]
    step = symrl.compile(lambda ctx, x, i: function(x, i), repeat=True, shared="x", backend=backend)
    with pytest.raises(symrl.ConditionError, match=f"step 1 .*{words}") as caught:
        step(X, np.int32([good, bad, bad]))
    assert (caught.value.step, step.count, step.backend) == (1, 0, backend)
    expected = function(tf.constant(X), tf.constant(good))
    np.testing.assert_allclose(step(X, np.int32([good]))[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "function", [searching, lambda x, i: tf.size(tf.unique(x[0])[0]) - tf.gather([1, 2], i)]
)
def test_a_step_that_plain_tensorflow_runs_raises_the_same_error(function):
    step = symrl.compile(lambda ctx, x, i: function(x, i))
    assert step(X, np.int32(0)) == 2
    with pytest.raises(symrl.ConditionError, match=r"not in|outside"):
        step(X, np.int32(7))


@pytest.mark.parametrize("backend", ["native", "xla", "eager"])
def test_a_failed_call_changes_nothing_and_what_is_not_due_cannot_fail(backend):
    def make():
        scalar = symrl.LearnedScalar(0.0).define_exe(symrl.Updater(symrl.Adam(0.1)))

        @symrl.compile(repeat=True, backend="auto" if backend == "eager" else backend)
        def step(ctx, i):
            symrl.minimize(lambda: tf.square(scalar.value - ctx.normal(())), scalar)
            return ctx.every(2, lambda: 6 // i)

        return scalar, step

    (scalar, step), (reference, unbroken) = make(), make()
    with symrl.eager(backend == "eager"):
        with pytest.raises(symrl.ConditionError, match=r"step 2 .*by zero"):
            step(np.int32([1, 0, 0]))
        for one in (step, unbroken):
            assert one(np.int32([2, 0, 3])).tolist() == [3, 0, 2]
    np.testing.assert_equal(scalar.get_state(), reference.get_state())


@pytest.mark.parametrize("dtype", ["float32", "float64"])  # native code and NumPy
@pytest.mark.parametrize("name", ["divide", "assert floats", "label"])
def test_acting_raises_too(name, dtype):
    function, good, bad, words = NATIVE[name]

    def network(params, i):
        return tf.reduce_sum(tf.cast(function(tf.constant(X, dtype), i[0]), dtype))[None]

    single = Executor(Graph(network, {"i": tf.TensorSpec([], tf.int32)}, dtype=dtype)).single()
    assert single.backend == "native"
    assert single.forward({"i": good}) == pytest.approx(network(None, tf.constant([good]))[0])
    with pytest.raises(symrl.ConditionError, match=words):
        single.forward({"i": bad})
