import numpy as np
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from symrl.basics.randomness import Stock, draw


@given(
    st.sampled_from(["normal", "gumbel", "fraction", "permutation"]),
    st.lists(st.sampled_from([(1, 3), (8, 2), (700, 1), (9000, 1), "state", "undo"]), max_size=12),
)
def test_a_stock_gives_the_draws_and_the_state_of_drawing_on_demand(kind, requests):
    stock, plain = Stock(np.random.default_rng(0)), np.random.default_rng(0)
    for request in [*requests, "state"]:
        if request == "state":
            assert stock.generator.bit_generator.state == plain.bit_generator.state
        elif request == "undo":
            stock.take(kind, (1, 3))
            stock.put_back()
        else:
            for _ in range(4):
                np.testing.assert_array_equal(stock.take(kind, request), draw(plain, kind, request))


def test_gumbel_draws_follow_scipy():
    draws = draw(np.random.default_rng(0), "gumbel", (20_000,))
    assert scipy.stats.kstest(draws, "gumbel_r").pvalue > 0.01
