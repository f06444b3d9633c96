import numpy as np
import pytest
from gymnasium import spaces

import symrl
from symrl.utils.spaces import ObservationFormat

PAIR = spaces.Box(-1, 1, (2,))


def test_the_order_of_a_dicts_keys_does_not_change_the_layout():
    items = [("b", PAIR), ("a", spaces.Discrete(2))]
    formats = [ObservationFormat(spaces.Dict(order)) for order in (items, items[::-1])]
    assert formats[0].paths == formats[1].paths == [("a",), ("b",)]


def test_a_tuple_may_be_a_list_but_not_a_list_of_observations():
    format, obs = ObservationFormat(spaces.Tuple([PAIR, PAIR])), ([0, 1], [1, 0])
    np.testing.assert_equal(format.one(list(obs)), obs)
    for wrong in ([obs, obs], (*obs, "more"), obs[:1], np.zeros((2, 2))):
        with pytest.raises(symrl.InvalidInputError, match="same structure"):
            format.split(wrong)


def test_flat_dimensions_count_choices():
    spec = symrl.EnvSpec(spaces.Tuple([PAIR, spaces.MultiDiscrete([2, 3])]), spaces.Discrete(4))
    assert (spec.observation_dim, spec.action_dim) == (7, 4)


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.Dict(), spaces.Discrete(10**9), (3,)])
def test_other_spaces_are_refused(space):
    with pytest.raises(symrl.InvalidInputError):
        symrl.EnvSpec(space, PAIR)
