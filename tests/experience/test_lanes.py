import copy
import pickle

import numpy as np
import pytest

from symrl.compiler.frontend.recording import Buffer
from symrl.compiler.runtime.routines import Routine
from symrl.experience.lanes import Lanes
from symrl.experience.transitions import ABSENT
from symrl.utils.types import MAX_ENVS


def listed(lanes):
    return [(env, row.tolist()) for env, row in lanes.items()]


def test_it_lists_what_compiled_code_and_python_have_written():
    lanes, envs = Lanes((2,), np.float64), Buffer(np.array([5000, ABSENT, 3]))
    write = Routine(lambda: lanes.put(envs.get(), np.arange(6.0).reshape(3, 2)))
    write()
    assert write.reason is None
    assert listed(lanes) == [(3, [4, 5]), (5000, [0, 1])]

    lanes[3], lanes[MAX_ENVS - 1], lanes[-1] = 0, (6, 7), (8, 9)
    assert listed(lanes) == [(5000, [0, 1]), (MAX_ENVS - 1, [6, 7]), (-1, [8, 9])]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_holds_only_the_rows_in_use(copied):
    lanes = Lanes((2,), np.int64)
    lanes[7], lanes[-2] = (1, 2), (3, 4)
    other = copied(lanes)
    lanes[7] = 0
    assert listed(other) == [(7, [1, 2]), (-2, [3, 4])]
    assert len(pickle.dumps(other)) < 1000
