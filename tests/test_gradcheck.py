import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import symrl
from symrl import search
from symrl.gradcheck import (
    check_gradients,
    numerical_diff_dist,
    numerical_diff_function,
    numerical_diff_policy,
)
from symrl.graphs import Graph, dense
from tests.envs import SPEC

COVARIANCE = np.array([[2.0, 0.6], [0.6, 0.5]])
SEARCHES = [
    (lambda: search.FixedSearch([1, -1], COVARIANCE), COVARIANCE, 2),
    (lambda: search.DiagonalSearch([1, -1], [0.5, 2]), np.diag([0.25, 4]), 4),
    (lambda: search.CholeskySearch([1, -1], COVARIANCE), COVARIANCE, 5),
]


def test_any_shape_and_integer_input():
    point = np.arange(6).reshape(2, 3)
    np.testing.assert_allclose(
        numerical_diff_function(lambda x: (x**2).sum() / 4, point), point / 2, atol=1e-8
    )
    assert numerical_diff_function(lambda x: x**3, 2) == pytest.approx(12)


@pytest.mark.parametrize("wrap", [np.float32, float])
def test_a_float32_function_gets_a_fitting_step(wrap):
    gradient = numerical_diff_function(
        lambda x: wrap(np.sin(x.astype(np.float32)).sum()), [1.0, 2.0]
    )
    np.testing.assert_allclose(gradient, np.cos([1, 2]), atol=1e-3)


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: float(np.sum(np.float32(x) ** 2)) / 3, [30, 7], [20, 14 / 3]),
        (lambda x: np.sin(500 * np.float32(x)), 0, 500),
        (lambda x: float(np.float32(x) - 1000), 1000, 1),
        (lambda x: np.log(x).sum(), [1e-3, 1], [1000, 1]),
        (lambda x: np.maximum(x, 0), -0.01, 0),
    ],
)
def test_hidden_float32_and_nearby_edges_give_no_wrong_answer(function, point, expected):
    np.testing.assert_allclose(numerical_diff_function(function, point), expected, rtol=2e-3)


def test_a_float32_policy_is_evaluated_in_float64():
    policy = symrl.GaussianMLPPolicy(SPEC, hidden=(2,))
    pair = [1, 2, 3], [0.3, -0.2]
    np.testing.assert_allclose(numerical_diff_policy(policy, *pair), policy.diff(*pair), atol=1e-6)


class ForeignPolicy:
    def __init__(self, dtype, fails_after=np.inf):
        self.weights, self.calls, self.fails_after = np.array([0.1, 0.7], dtype), 0, fails_after

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights[:] = weights

    def __call__(self, state, action):
        self.calls += 1
        if self.calls > self.fails_after:
            raise ZeroDivisionError
        return np.exp(self.weights @ state) * action


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-3)])
def test_foreign_policies_get_their_weights_back(dtype, tolerance):
    state = np.array([1.0, -2.0])
    policy, failing = ForeignPolicy(dtype), ForeignPolicy(dtype, fails_after=4)
    np.testing.assert_allclose(
        numerical_diff_policy(policy, state, 2), policy(state, 2) * state, atol=tolerance
    )
    with pytest.raises(ZeroDivisionError):
        numerical_diff_policy(failing, state, 2)
    assert (
        policy.weights.tobytes()
        == failing.weights.tobytes()
        == ForeignPolicy(dtype).weights.tobytes()
    )


@pytest.mark.parametrize(("make", "covariance", "size"), SEARCHES)
def test_search_distributions(make, covariance, size):
    dist, reference, theta = make(), stats.multivariate_normal([1, -1], covariance), [0.4, -0.3]
    before = dist.get_parameters()
    assert (dist.log_pdf(theta), dist.entropy()) == pytest.approx(
        (reference.logpdf(theta), reference.entropy())
    )
    np.testing.assert_allclose(dist.diff(theta), numerical_diff_dist(dist, theta), atol=1e-9)
    assert dist.parameters_size == size and dist.get_parameters().tobytes() == before.tobytes()
    np.testing.assert_allclose(
        np.cov([dist.sample() for _ in range(5000)], rowvar=False), covariance, atol=0.2
    )
    with pytest.raises(symrl.InvalidInputError, match="shape"):
        dist.set_parameters(np.ones(size + 1))


def test_bad_searches_are_refused():
    with pytest.raises(symrl.InvalidInputError, match="positive definite"):
        search.CholeskySearch([0, 0], [[1, 2], [2, 1]])
    with pytest.raises(symrl.InvalidInputError, match="positive"):
        search.DiagonalSearch([0, 0], 0)


@pytest.mark.parametrize(("slope", "failed"), [(2.0, []), (2.01, ["gain"])])
def test_a_planted_gradient_is_caught_by_name(slope, failed):
    @tf.custom_gradient
    def square(x):
        return x * x, lambda upstream: upstream * slope * x

    def network(params, obs):
        return dense(params, "out", obs, 2) * square(
            params.get("gain", (2,), lambda rng, shape: rng.normal(size=shape))
        )

    report = check_gradients(Graph(network, {"obs": (3,)}))
    assert report.failed == failed and bool(report) == (not failed)
    assert ("WRONG" in str(report)) == bool(failed)


def test_a_float32_keras_model_passes_with_a_wider_tolerance():
    layers = [
        keras.layers.Dense(n, "tanh", kernel_initializer=keras.initializers.GlorotUniform(n))
        for n in (4, 2)
    ]
    report = check_gradients(Graph(keras.Sequential(layers), {"obs": (3,)}))
    assert report and report.tolerance > 1e-4, report
