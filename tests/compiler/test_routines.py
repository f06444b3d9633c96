"""NumPy code gives the same whether NumPy runs it or it is compiled."""

import numpy as np
import pytest
import scipy.stats

from symrl.compiler.frontend import recording
from symrl.compiler.frontend.randomness import Streams
from symrl.compiler.frontend.recording import Buffer, Held
from symrl.compiler.runtime.routines import ArrayRoutine, Routine

RNG = np.random.default_rng(0)
X, N = RNG.normal(size=(7, 37)), RNG.integers(-9, 9, (7, 37))


def natively(function, *arrays):
    results = []
    routine = Routine(lambda: results.append(kept(function(*(Buffer(x).get() for x in arrays)))))
    routine()
    assert routine.reason is None
    return results[-1].array


def kept(value):
    (buffer := Buffer.zeros(value.shape, value.dtype)).set(value)
    return buffer


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: (x * 3 - n) / (abs(x) + 1),
        lambda x, n: x.astype(np.float32) * 2 + 1,
        lambda x, n: n % 4 + 10 * (n // 4) + x // 1,
        lambda x, n: np.float_power(abs(x), 0.6),
        lambda x, n: np.where((n > 0) & ~(x >= 1) | (n != 3), np.sqrt(abs(x)), 0),
        lambda x, n: np.isfinite(np.where(n > 0, x, np.inf)).all(0),
        lambda x, n: x.cumsum(0) + x.cumsum(1) + (n > 0).cumsum(1),
        lambda x, n: np.argsort(x, kind="stable") + 100 * np.argsort(n, kind="stable"),
        lambda x, n: np.argsort(n[:, :2], kind="stable")[::-1],
        lambda x, n: n.argmax(1) + n.min(1) + (n > 0).sum(1),
        lambda x, n: x[n[:, :3] % 7][..., None, 2:5],
        lambda x, n: np.concatenate([np.stack([x[0], n[1]]), np.ones((1, 37))]).reshape(-1),
        lambda x, n: (n.astype(np.uint64) * 0xBF58476D1CE4E5B9) >> 11,
    ],
)
def test_an_array_function_has_numpys_bits(function):
    np.testing.assert_array_equal(natively(function, X, N), function(X, N), strict=True)


class Machine:
    count = Held[int](np.int64)

    def __init__(self):
        self.count, self.limit, self.table = 0, 5, Buffer.zeros((4, 2), np.float32)

    def run(self):
        recording.fixed(self, "limit")
        recording.fail_on(self.count > 100, lambda status: OverflowError(self.count))
        first = self.count
        recording.repeat(lambda: self.count < first + self.limit, self.step)
        recording.when(
            self.count % 2 == 0, lambda: self.table.put([3, 3, -1, 4], [[1], [2], [3], [4]])
        )

    def step(self):
        self.table.put(self.count % 3, self.count)
        self.table.put(0, self.table.rows(self.count % 3 + np.zeros(1, int)).sum())
        self.count += 1


def test_state_and_control_flow():
    plain, compiled = Machine(), Machine()
    routine = Routine(compiled.run)
    for limit in (5, 5, 0, 91):
        plain.limit = compiled.limit = limit
        plain.run()
        routine()
        assert routine.reason is None and compiled.count == plain.count
        np.testing.assert_array_equal(compiled.table.array, plain.table.array)
    with pytest.raises(OverflowError, match="101"):
        routine()
    assert compiled.count == 101 and (compiled.table.array == plain.table.array).all()


def test_what_needs_python_runs_there_round_compiled_routines():
    machine, seen = Machine(), []
    inner = Routine(machine.run)
    outer = Routine(lambda: (inner(), seen.append(float(machine.count))))
    outer()
    assert seen == [5] and inner.reason is None and "values" in outer.reason


def test_results_belong_to_the_caller():
    double = ArrayRoutine(lambda x: {"y": 2 * x})
    first, second = double(X), double(X + 1)
    np.testing.assert_array_equal([first["y"], second["y"]], [2 * X, 2 * (X + 1)])


@pytest.mark.parametrize(
    ("kind", "law"),
    [("normal", "norm"), ("uniform", "uniform"), ("fraction", "uniform"), ("gumbel", "gumbel_r")],
)
def test_draws_follow_their_law_and_are_independent(kind, law):
    streams = Streams(3)
    values = streams.draw(kind, (200,), 200)
    assert scipy.stats.kstest(values.ravel(), law).pvalue > 0.001
    others = np.roll(values, 1, 0), np.roll(values, 1, 1), Streams(4).draw(kind, (200,), 200)
    for other in (*others, streams.at(0, 200, 1, kind, (200,))):
        assert abs(np.corrcoef(values.ravel(), other.ravel())[0, 1]) < 0.02
    one_by_one = Streams(3)
    np.testing.assert_array_equal([one_by_one.draw(kind, (200,)) for _ in range(200)], values)
    compiled = natively(lambda: streams.at(streams.count - 200, 200, 0, kind, (200,)))
    np.testing.assert_allclose(compiled, values, atol=1e-5)


def test_every_permutation_is_as_likely():
    streams = Streams(0)
    orders = natively(lambda: streams.draw("permutation", (6000, 3)))
    np.testing.assert_array_equal(orders, Streams(0).draw("permutation", (6000, 3)))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and scipy.stats.chisquare(counts).pvalue > 0.001
