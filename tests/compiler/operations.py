"""Small TensorFlow functions of a matrix, which between them hold every operation that is read."""

import numpy as np
import tensorflow as tf

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 31, 32, 33, 48, 65, 70]


def size(rng):
    return int(rng.choice(SIZES))


def other(rng, x, *shape):
    """Another operand, which is no constant and has a gradient."""
    shape = shape or x.shape
    count = int(np.prod(shape))
    flat = tf.tile(tf.reshape(x, [-1]), [-(-count // x.shape.num_elements())])[:count]
    return tf.reshape(flat[::-1], shape) * np.float32(rng.uniform(0.5, 1.5, shape))


def broadcastable(rng, x):
    shapes = [x.shape, (1, x.shape[1]), (x.shape[0], 1), (x.shape[1],), (1,)]
    return other(rng, x, *shapes[rng.integers(len(shapes))])


def whole(x, dtype=tf.int32):
    """Integers from -9 to 9, whatever `x` holds."""
    return tf.cast(tf.where(tf.abs(x) < 3, 3 * x, 0), dtype)


def index(rng, x, limit, *shape):
    """Indices below `limit` that depend on the data."""
    signs = tf.cast(tf.stop_gradient(other(rng, x, *shape)) > 0, tf.int32)
    return (signs + rng.integers(limit, size=shape)) % limit


def axis(rng):
    return int(rng.integers(-2, 2))


def floats(*values):
    return tf.concat([tf.cast(value, tf.float32) for value in values], axis=1)


def unary(function):
    return lambda rng, x: function(x)


def binary(function):
    return lambda rng, x: function(x, broadcastable(rng, x))


def reduction(function):
    def reduce(rng, x):
        axes = [0, 1, [0, 1]][rng.integers(3)]
        return function(x, axes, keepdims=True) + tf.reshape(function(x, 1), [-1, 1])

    return reduce


def product(rng, x):
    left, right = (bool(flag) for flag in rng.integers(2, size=2))
    shape = x.shape[0 if left else 1], size(rng)
    weight = other(rng, x, *(shape[::-1] if right else shape))
    return tf.matmul(x, weight, left, right) / shape[0]


def layer(rng, x):
    weight = other(rng, x, x.shape[1], size(rng))
    return tf.tanh(tf.nn.bias_add(x @ weight / x.shape[1], weight[0]))


def ensemble(rng, x):
    weights = other(rng, x, 3, x.shape[1], size(rng)) / x.shape[1]
    hidden = tf.tanh(x @ weights)
    squares = tf.matmul(hidden, hidden, transpose_b=True) @ x
    return tf.reduce_mean(squares, 0) / (x.shape[0] * hidden.shape[2])


def einsum(rng, x):
    hidden = tf.einsum("bi,eio->obe", x, other(rng, x, 2, x.shape[1], size(rng)))
    return tf.einsum("obe,be->bo", hidden, other(rng, x, x.shape[0], 2)) / x.shape[1]


def normalized(rng, x):
    mean, variance = tf.nn.moments(x, [axis(rng)], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.1)


def cube(rng, x):
    stacked = tf.stack([x, other(rng, x), tf.ones_like(x)], int(rng.integers(3)))
    turned = tf.transpose(stacked, rng.permutation(3))
    totals = tf.reduce_mean(turned, [0, 2], keepdims=True) + tf.reduce_mean(turned, 1, True)
    return tf.reshape(turned * totals, [x.shape[0], -1])


def pieces(rng, x):
    wide = tf.concat([x, other(rng, x, x.shape[0], size(rng)), tf.sin(x)], 1)
    first, second = tf.split(tf.concat([wide, 2 * wide], 0), 2)
    left, right = tf.split(first + second[::-1], [1, -1], -1)
    return tf.concat([right[:, ::2], left, tf.slice(wide, [0, 1], [-1, 1]), x[..., None, -1]], -1)


def windows(rng, x):
    """Overlapping ones, as a convolution has; of these, the first two lie end to end."""
    cube = tf.stack([tf.sin(x), x, other(rng, x)], 2)
    cube = tf.concat([cube, -cube, 2 * cube], 1)
    patches = tf.concat([cube[:, :-2], cube[:, 1:-1]], 2), cube[:, 2:], cube[:, 1:-1]
    return tf.reshape(tf.concat(patches, 2), [x.shape[0], -1])


def deep_product(rng, x):
    """An inner axis that is cut into blocks, and a right side that is fetched ahead."""
    left, right = other(rng, x, x.shape[0], 2050), other(rng, x, 2050, 130)
    return left @ right / 2050


def padded(rng, x):
    widths = rng.integers(3, size=(2, 2))
    return tf.pad(tf.pad(x, widths), widths[::-1], constant_values=0.5)


def shapes(rng, x):
    """As functions traced for any batch size have them."""
    rows = tf.raw_ops.Size(input=x) // tf.raw_ops.ShapeN(input=[x, x])[1][1]
    turned = tf.raw_ops.Transpose(x=x, perm=tf.raw_ops.InvertPermutation(x=[1, 0]))
    shape = tf.dynamic_stitch([[1], [0]], [tf.raw_ops.Shape(input=turned)[:1], [rows]])
    ramp = tf.cast(tf.range(tf.raw_ops.Rank(input=x), shape[1] + 2), tf.float32)
    return tf.ensure_shape(tf.fill(shape, x[0, 0]) + tf.broadcast_to(ramp, shape) * x / 9, x.shape)


def shape_gradients(rng, x):
    sizes = [tf.constant([*x.shape]), tf.constant([x.shape[0], 1])]
    _, axes = tf.raw_ops.BroadcastGradientArgs(s0=sizes[0], s1=sizes[1])
    offsets = tf.raw_ops.ConcatOffset(concat_dim=1, shape=sizes)
    return tf.reduce_sum(x, axes, keepdims=True) + tf.cast(offsets[1][1], tf.float32) / 9


def gathered(rng, x):
    along = axis(rng)
    return tf.gather(x, index(rng, x, x.shape[along], size(rng)), axis=along)


def points(rng, x, count):
    return tf.stack([index(rng, x, limit, count) for limit in x.shape], 1)


def integers(rng, x, dtype):
    a, b = whole(x, dtype), whole(other(rng, x), dtype)
    b = tf.where(b == 0, tf.ones_like(b), b)
    results = a // b, a % b, tf.maximum(a, b) - tf.abs(-a) * tf.sign(b), tf.minimum(a, b) <= a * b
    totals = (f(a, 1, keepdims=True) for f in (tf.reduce_sum, tf.reduce_max, tf.reduce_min))
    return floats(*results, *totals, tf.cast(a, tf.bool), tf.cast(tf.cast(a, tf.int8), tf.uint8))


def branches(rng, x):
    """As `ctx.every` writes them: nested, and with a side that something else needs too."""
    first, second = x[0, 0] > 0, x[-1, -1] > 0
    shared, hidden = tf.sin(x), layer(rng, x)
    inner = tf.raw_ops.Select(condition=second, x=hidden, y=tf.zeros_like(hidden))
    joined = tf.concat([inner, tf.raw_ops.Select(condition=first, x=shared, y=x)], 1)
    outer = tf.raw_ops.Select(condition=first, x=2 * joined, y=tf.ones_like(joined))
    rows = tf.raw_ops.Select(condition=x[:, 0] > 0, x=shared, y=-x)
    return tf.concat([outer, rows], 1)


def draws(rng, x):
    seed = whole(tf.reshape(other(rng, x, 2), [2])) + rng.integers(2**30, size=2)
    kept = tf.nn.experimental.stateless_dropout(x, 0.3, seed)
    return kept + tf.random.stateless_normal(x.shape, tf.cast(seed, tf.int64) - 2**40)


SMOOTH = {
    **{f.__name__: unary(f) for f in (tf.sin, tf.cos, tf.tanh, tf.sigmoid, tf.negative, tf.square)},
    **{f.__name__: unary(f) for f in (tf.nn.softplus, tf.nn.softsign, tf.nn.gelu, tf.nn.silu)},
    **{f.__name__: unary(f) for f in (tf.math.erf, tf.math.erfc, tf.nn.elu, tf.nn.softmax)},
    **{f.__name__: binary(f) for f in (tf.add, tf.subtract, tf.multiply)},
    **{f.__name__: reduction(f) for f in (tf.reduce_mean, tf.reduce_logsumexp)},
    **{f.__name__: f for f in (product, layer, ensemble, einsum, normalized, cube, pieces, padded)},
    **{f.__name__: f for f in (shapes, shape_gradients)},
    "log_softmax": unary(tf.nn.log_softmax),
    "squared_difference": binary(tf.math.squared_difference),
    "transpose": unary(tf.transpose),
    "reshape": lambda rng, x: tf.reshape(tf.transpose(x), x.shape),
    "reverse": lambda rng, x: tf.reverse(x, [axis(rng)]),
    "unstack": lambda rng, x: tf.unstack(tf.stack([x, tf.sin(x)], -1), axis=2)[1],
    "squeeze": lambda rng, x: tf.squeeze(tf.expand_dims(x, 1), 1) * tf.stop_gradient(x),
    "add_n": lambda rng, x: tf.add_n([tf.raw_ops.Add(x=x, y=x), x, tf.raw_ops.OnesLike(x=x)]),
    "l2": lambda rng, x: x * tf.nn.l2_loss(x) / x.shape.num_elements() + tf.raw_ops.ZerosLike(x=x),
    "call": lambda rng, x: tf.function(lambda a: tf.sin(a) * 2)(x),
}
"""Rounding in their argument changes their result little, so they can follow any operation."""

SHARP = {
    **{f.__name__: unary(f) for f in (tf.abs, tf.sign, tf.floor, tf.math.ceil, tf.round, tf.sqrt)},
    **{f.__name__: unary(f) for f in (tf.math.rint, tf.math.rsqrt, tf.math.reciprocal, tf.atanh)},
    **{f.__name__: unary(f) for f in (tf.exp, tf.math.expm1, tf.math.log, tf.math.log1p)},
    **{f.__name__: unary(f) for f in (tf.nn.relu, tf.nn.leaky_relu, tf.nn.selu)},
    **{f.__name__: binary(f) for f in (tf.maximum, tf.minimum, tf.divide, tf.math.divide_no_nan)},
    **{f.__name__: binary(f) for f in (tf.math.multiply_no_nan, tf.math.xlogy, tf.math.xdivy)},
    **{f.__name__: reduction(f) for f in (tf.reduce_sum, tf.reduce_max, tf.reduce_min)},
    **{f.__name__: f for f in (gathered, branches, draws, windows)},
    "sort": lambda rng, x: tf.sort(tf.where(x == x, x, 0), axis(rng)),
    "top_k": lambda rng, x: floats(
        *tf.math.top_k(tf.where(x == x, x, 0), min(3, x.shape[1])),
        tf.argsort(whole(x), stable=True),
    ),
    **{f.__name__: unary(f) for f in (tf.acos, tf.asin, tf.atan, tf.tan)},
    "atan2": binary(tf.atan2),
    "gamma": lambda rng, x: floats(
        *(f(4 * x * x + 0.1) for f in (tf.math.lgamma, tf.math.digamma))
    ),
    "cross": lambda rng, x: tf.linalg.cross(*(other(rng, y, 5, 3) for y in (x, tf.sin(x)))),
    "roll": lambda rng, x: tf.roll(x, rng.integers(-99, 99, 3), [0, 1, axis(rng)]),
    "running": lambda rng, x: floats(
        *(
            f(tf.sin(x) / 4 + 1, axis(rng), exclusive, reverse)
            for f in (tf.cumsum, tf.math.cumprod)
            for exclusive, reverse in ((False, False), (True, False), (True, True))
        )
    ),
    "relu6": lambda rng, x: tf.nn.relu6(4 * x),
    "pow": lambda rng, x: tf.abs(x) ** other(rng, x) + x**2 + x**3,
    "clip": lambda rng, x: tf.clip_by_value(x, -0.5, 0.7),
    "where": lambda rng, x: tf.where(x > broadcastable(rng, x), x, broadcastable(rng, x)),
    "gather_rows": lambda rng, x: tf.gather(
        x, index(rng, x, x.shape[1], x.shape[0], 2), batch_dims=1
    ),
    "gather_nd": lambda rng, x: tf.gather_nd(x, points(rng, x, size(rng)))[None],
    "scatter": lambda rng, x: tf.tensor_scatter_nd_add(x, points(rng, x, x.shape[1]), x[0]),
    "segments": lambda rng, x: tf.math.unsorted_segment_sum(x, index(rng, x, 4, x.shape[0]) - 1, 5),
}

WITHOUT_GRADIENT = {
    "deep_product": deep_product,
    "elu_gradients": lambda rng, x: floats(
        *(f(gradients=tf.sin(x), outputs=x) for f in (tf.raw_ops.EluGrad, tf.raw_ops.SeluGrad))
    ),
    "range": lambda rng, x: (
        x[:, :1] * tf.concat([tf.range(0.0, 1, d) for d in (0.02, 0.01, 0.3)], 0)
    ),
    "floor_division": lambda rng, x: floats(x // 0.25, x % -0.75),
    "compare": lambda rng, x: floats(x < 0, x <= 0, x >= x[0], x == x[0], x != x[0]),
    "logic": lambda rng, x: floats((x > 0) & ~(x > 1) | (x[0] < 0)),
    "kinds": lambda rng, x: floats(tf.math.is_nan(x), tf.math.is_inf(x), tf.math.is_finite(x)),
    "any": lambda rng, x: floats(*(f(x > -1, 1, True) for f in (tf.reduce_any, tf.reduce_all))),
    "prod": lambda rng, x: tf.reduce_prod(tf.sin(x) / 9 + 1, axis(rng), True),
    "argmax": lambda rng, x: floats(
        *(f(whole(x), axis(rng))[None] for f in (tf.argmax, tf.argmin))
    ),
    "one_hot": lambda rng, x: tf.one_hot(whole(x[0]), size(rng), 2.0, -1.0, int(rng.integers(2))),
    "int32": lambda rng, x: integers(rng, x, tf.int32),
    "int64": lambda rng, x: integers(rng, x, tf.int64),
    "bytes": lambda rng, x: floats(tf.gather(tf.cast(whole(x), tf.uint8), index(rng, x, 1, 5))),
    "cond": lambda rng, x: tf.cond(
        x[0, 0] > 0, lambda: tf.exp(x) @ x[0, :, None], lambda: x[:, :1]
    ),
    "cross_entropy": lambda rng, x: floats(
        tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=x, labels=tf.nn.softmax(-x))[1],
        tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-x), x)[:, None],
    ),
}
SHARP["sparse_cross_entropy"] = lambda rng, x: tf.nn.sparse_softmax_cross_entropy_with_logits(
    index(rng, x, x.shape[1], x.shape[0]), x
)[:, None]

OPERATIONS = SMOOTH | SHARP | WITHOUT_GRADIENT
