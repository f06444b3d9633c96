"""Random graphs, on every back end of the IR, against TensorFlow's values and gradients."""

import shutil

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from symrl.compiler.backends.native.elementwise import operations
from symrl.compiler.frontend import tf_ops
from symrl.compiler.ir import nodes as ir
from symrl.compiler.ir.primitives import ELEMENTWISE
from tests.compiler import machines
from tests.compiler.operations import OPERATIONS, SHARP, SMOOTH, WITHOUT_GRADIENT, size

SPECIAL = [np.nan, np.inf, -np.inf, 0, 1, -1]


def with_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    weights = np.float32(np.random.default_rng(0).uniform(0.5, 1.5, y.shape))
    return [y, tf.convert_to_tensor(tape.gradient(y, x, weights, "zero"))]


def one_operation(name, seed):
    """A function of two matrices: one of ordinary numbers, and one with NaN and infinity too."""
    rng = np.random.default_rng([seed, *name.encode()])
    plain, special = (np.float32(rng.normal(size=(size(rng), size(rng)))) for _ in range(2))
    special = np.where(
        rng.random(special.shape) < 0.05, rng.choice(SPECIAL, special.shape), special
    )

    def function(plain, special):
        def operation(x):
            return OPERATIONS[name](np.random.default_rng(seed), x)

        first = [operation(plain)] if name in WITHOUT_GRADIENT else with_gradient(operation, plain)
        return [*first, operation(special)]

    return function, [plain, np.float32(special)]


def random_graph(seed):
    """Each step takes any earlier result, so values are shared, and some are outputs as well."""
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(size(rng), size(rng))))
    if seed % 4 == 0:
        x.flat[rng.integers(x.size)] = rng.choice(SPECIAL[:3])

    def graph(x):
        rng = np.random.default_rng([seed, 1])
        # Not tanh, whose gradient is mostly rounding where it saturates.
        values = [x, tf.nn.softsign(SHARP[rng.choice(list(SHARP))](rng, x))]
        for _ in range(5):
            source = values[max(rng.integers(len(values), size=2))][:70, :70]
            values.append(SMOOTH[rng.choice(list(SMOOTH))](rng, source))
        wanted = [value for value in values[1:-1] if rng.random() < 0.4] + values[-1:]
        return tf.concat([tf.reshape(value, [-1]) for value in wanted], 0)

    return lambda x: [graph(x)] if seed % 4 == 0 else with_gradient(graph, x), [x]


def traced(function, inputs):
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def program_of(concrete, inputs):
    nodes = [ir.placeholder(x.shape, x.dtype) for x in inputs]
    given = {tensor.name: node for tensor, node in zip(concrete.inputs, nodes, strict=False)}
    return tf_ops.read(concrete, nodes, given)


def compare(function, inputs, runners=machines.MACHINES):
    program = program_of(traced(function, inputs), inputs)
    expected = [x.numpy() for x in function(*map(tf.constant, inputs))]
    for name, run in runners.items():
        for i, (got, wanted) in enumerate(zip(run(program, inputs), expected, strict=True)):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            finite = np.abs(wanted[np.isfinite(wanted)])
            scale = max(1, np.quantile(finite, 0.9) if finite.size else 1)
            np.testing.assert_allclose(
                got, wanted, 2e-4, 5e-5 * scale, err_msg=f"{name}, output {i}"
            )


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_agrees_with_tensorflow(name):
    compare(*one_operation(name, seed=0))


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_agree_with_tensorflow(seed):
    compare(*random_graph(seed))


def test_the_operations_cover_every_rule():
    used = set()
    for name in OPERATIONS:
        graph = traced(*one_operation(name, seed=0)).graph
        used |= {op.type for op in graph.get_operations()}
    assert set(tf_ops.RULES) - used == set()
    assert set(ELEMENTWISE) == {
        op for kind in ("f4", "i4", "u4") for op in operations(np.dtype(kind))
    }


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_atan2_is_accurate_in_every_quadrant_and_at_zeros_and_infinities(dtype):
    sizes = [*np.logspace(-30, 30, 21), *np.linspace(0, 3, 50), np.inf, np.nan]
    sides = np.array([*sizes, *np.negative(sizes)], dtype)
    y, x = map(np.ascontiguousarray, np.meshgrid(sides, sides))
    (got,) = machines.natively(program_of(traced(tf.atan2, [y, x]), [y, x]), [y, x])
    np.testing.assert_allclose(got, np.arctan2(y, x), 4 * np.finfo(dtype).eps, 1e-37)


def test_the_gamma_functions_are_accurate_on_both_sides_of_zero():
    x = np.float32([*np.logspace(-10, 30, 500), *np.linspace(-20.3, 20, 700)])
    exact = scipy.special.gammaln, scipy.special.digamma, lambda x: scipy.special.polygamma(1, x)

    def all_three(x):
        return tf.math.lgamma(x), tf.math.digamma(x), tf.math.polygamma(1.0, x)

    results = machines.natively(program_of(traced(all_three, [x]), [x]), [x])
    for got, function in zip(results, exact, strict=True):
        np.testing.assert_allclose(got, function(np.float64(x)), 2e-6, 5e-6)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "erfc"])
def test_polynomials_are_accurate_over_all_floats(name):
    magnitudes = np.concatenate([np.logspace(-37, 38, 20_000), np.linspace(0, 100, 20_000)])
    x = np.float32([*magnitudes, *-magnitudes, *SPECIAL])
    node = ir.placeholder(x.shape, x.dtype)
    with np.errstate(all="ignore"):
        exact = getattr(scipy.special if "erf" in name else np, name)(x.astype(np.float64))
        wanted = exact.astype(np.float32)
    # In erfc's tail, the rounding of x * x is multiplied by x * x.
    tolerance = 1e-5 if name == "erfc" else 5e-7
    for run in (machines.natively, machines.MACHINES["128 bits"]):
        (got,) = run(ir.Program([node], [ir.apply(name, node)]), [x])
        np.testing.assert_allclose(got, wanted, tolerance, 3e-38)


def test_no_index_and_no_divisor_can_crash():
    extremes = np.array([0, -1, 3, 2**62, -(2**63), 2**63 - 1])

    def function(x, i):
        added = tf.math.unsorted_segment_sum(tf.ones(6), i, 3)
        return [tf.gather(x, i), tf.gather(i, i), added, i[4] // i[:2], i[4] % i[:2]]

    inputs = [np.float32([[1, 2], [3, 4], [5, 6]]), extremes]
    program = program_of(traced(function, inputs), inputs)
    expected = [
        [[1, 2]] + [[np.nan] * 2] * 5,
        [0, 0, 2**62, 0, 0, 0],
        [1, 0, 0],
        [0, -(2**63)],
        [0, 0],
    ]
    for run in machines.MACHINES.values():
        for got, wanted in zip(run(program, inputs), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("seed", range(3))
def test_code_for_aarch64_is_generated(seed):
    function, inputs = random_graph(seed)
    program = program_of(traced(function, inputs), inputs)
    module, _, _ = machines.prepared(program, inputs, machines.AARCH64)
    header = machines.AARCH64.assemble(module.text)[:20]
    assert header[:4] == b"\x7fELF" and header[18] == 183  # the machine's number in ELF


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs Debian's qemu-user and gcc-aarch64-linux-gnu",
)
@pytest.mark.parametrize("seed", range(6))
def test_code_for_aarch64_agrees_with_tensorflow_under_emulation(seed, tmp_path):
    compare(*random_graph(seed), {"aarch64": lambda *job: machines.emulated(*job, tmp_path)})
