import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import hipjax as hj
from tests import reference
from tests.helpers import assert_close


def test_levels_are_those_of_the_pyramid(rng):
    image = rng.normal(size=(5, 7, 2))
    (level,), _ = hj.emissions.analyse(image, 1, channels=2)
    coarse, details = reference.haar(image)
    assert_close(level[1:], (coarse, np.nan_to_num(details), ~np.isnan(details)))


def test_a_users_emission_gives_a_normalised_density():
    def emission(level):
        mean = jnp.sin(level.coarse)[..., None] * jnp.array([[1.0], [-0.5]]).reshape(1, 1, 1, 2, 1)
        return hj.emissions.gaussian(level, mean, 0.2 * mean)

    transitions, axis = (
        [np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.4, 0.6])],
        np.arange(-9, 9, 0.3),
    )
    grid = np.stack(np.meshgrid(axis, axis, axis), -1).reshape(-1, 1, 3)
    log_prob = jax.jit(
        lambda x: hj.emissions.log_prob(emission, transitions, norm.logpdf, x, lifting="cdf97")
    )
    assert np.exp(log_prob(grid)).sum() * 0.3**3 == pytest.approx(1, abs=1e-3)
