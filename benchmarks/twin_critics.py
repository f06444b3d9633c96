"""Two critics' gradients as separate products, and as one batched product, under XLA."""

import statistics
import time

import numpy as np
import tensorflow as tf


def gradient_steps(width, batch, batched):
    """A function that makes 16 steps of plain descent on two critics."""
    rng = np.random.default_rng(0)
    shapes = [(23, width), (1, width), (width, width), (1, width), (width, 1), (1, 1)]
    stacked = [tf.constant(rng.normal(0, 0.05, (2, *shape)), tf.float32) for shape in shapes]
    critics = [stacked] if batched else [[w[i] for w in stacked] for i in range(2)]
    x = tf.constant(rng.normal(size=(16, batch, 23)), tf.float32)

    def descend(w, rows):
        q = tf.nn.relu(tf.nn.relu(rows @ w[0] + w[1]) @ w[2] + w[3]) @ w[4] + w[5]
        return [
            a - 1e-3 * g for a, g in zip(w, tf.gradients(tf.reduce_mean(q * q), w), strict=True)
        ]

    @tf.function(jit_compile=True, autograph=False)
    def run(critics, x):
        def body(i, critics):
            return i + 1, [descend(w, x[i]) for w in critics]

        return tf.while_loop(lambda i, _: i < 16, body, (0, critics))

    return lambda: run(critics, x)


def seconds(function):
    start = time.perf_counter()
    for _ in range(5):
        function()
    return time.perf_counter() - start


for size in (64, 256):
    separate, batched = (gradient_steps(size, size, flag) for flag in (False, True))
    ratios = [seconds(batched) / seconds(separate) for _ in range(8)][1:]
    print(
        f"width and batch {size}: batched takes {statistics.median(ratios):.2f}x the time",
        f"({min(ratios):.2f}-{max(ratios):.2f})",
    )
