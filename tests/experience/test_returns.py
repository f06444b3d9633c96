import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from symrl.errors import InvalidInputError
from symrl.experience.advantages import generalized_advantages

numbers = st.floats(-100, 100)
rows = st.tuples(numbers, numbers, numbers, st.sampled_from("....tx"), st.integers(-1, 2))


@given(st.lists(rows, min_size=1, max_size=40), st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_matches_the_sum_that_defines_it(steps, gamma, lam, one_worker):
    reward, value, next_value, end, worker = map(np.array, zip(*steps, strict=True))
    expected = np.zeros(len(steps))
    for start in range(len(steps)):
        own = [t for t in range(start, len(steps)) if one_worker or worker[t] == worker[start]]
        for k, t in enumerate(own):
            error = reward[t] + gamma * next_value[t] * (end[t] != "x") - value[t]
            expected[start] += (gamma * lam) ** k * error
            if end[t] != ".":
                break
    arrays = (reward, value, next_value, end == "x", end != ".")
    before = [array.copy() for array in arrays]
    result = generalized_advantages(
        *arrays, gamma=gamma, gae_lambda=lam, worker=None if one_worker else worker
    )
    np.testing.assert_allclose(result, expected, atol=1e-9)
    np.testing.assert_equal(list(arrays), before)


@pytest.mark.parametrize(("terminated", "expected"), [(False, [10, 10, 10]), (True, [1.9, 1, 10])])
def test_a_time_limit_bootstraps_and_termination_does_not(terminated, expected):
    value = np.full(3, 10.0)
    advantages = generalized_advantages(
        [1, 1, 1], value, value, [False, terminated, False], [0, 1, 0], gamma=0.9, gae_lambda=1
    )
    np.testing.assert_allclose(advantages + value, expected)


def test_reward_to_go_from_columns_keeps_float32():
    zeros = np.zeros((3, 1), np.float32)
    result = generalized_advantages(zeros + 4, zeros, zeros, zeros, zeros, gamma=0.5, gae_lambda=1)
    assert result.dtype == np.float32
    assert result.tolist() == [7, 6, 4]


def test_the_value_after_termination_is_never_read():
    assert generalized_advantages([2], [1], [np.nan], [1], [1], gamma=1, gae_lambda=1) == [1]


def test_no_steps():
    assert generalized_advantages(*[[]] * 5, gamma=1, gae_lambda=1, worker=[]).shape == (0,)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", [np.nan, 0]),
        ("reward", 1.0),
        ("value", [0]),
        ("next_value", [0, np.inf]),
        ("terminated", [0, 2]),
        ("is_last", np.zeros((2, 2))),
        ("worker", [0, 1, 2]),
        ("gamma", 1.5),
        ("gae_lambda", -1),
    ],
)
def test_bad_input_is_refused_by_name(name, value):
    good = dict.fromkeys(["reward", "value", "next_value", "terminated", "is_last"], (0, 0))
    with pytest.raises(InvalidInputError, match=f"^{name} "):
        generalized_advantages(**good | {"gamma": 0.9, "gae_lambda": 0.9, name: value})
