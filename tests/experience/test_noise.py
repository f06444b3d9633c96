import numpy as np
import pytest

import symrl


def test_gaussian_noise_has_its_deviation():
    assert symrl.GaussianNoise(0.3).sample((100, 100)).std() == pytest.approx(0.3, rel=0.03)


def test_ornstein_uhlenbeck_follows_its_recursion_with_a_state_for_each_environment():
    noise, rng, x = (
        symrl.OrnsteinUhlenbeckNoise(mu=0.5, seed=4),
        symrl.GaussianNoise(1, seed=4),
        np.full((2, 3), 0.5),
    )
    for step in range(6):
        x = x + 0.15 * (0.5 - x) + 0.3 * rng.sample((2, 3))
        np.testing.assert_allclose(noise.sample((2, 3)), x)
        if step == 2:
            noise.reset(1)
            x[1] = 0.5


def test_bad_amounts_are_refused_by_name():
    with pytest.raises(symrl.InvalidInputError, match="sigma"):
        symrl.GaussianNoise(-1)
    with pytest.raises(symrl.InvalidInputError, match="theta"):
        symrl.OrnsteinUhlenbeckNoise(theta=2)
