import jax
import numpy as np
import pytest

import hipjax as hj
from examples import numpyro_gain
from hipjax.distribution import ImageDistribution
from tests.helpers import assert_close, random_model


def test_it_is_the_models_density_also_through_jit(key, model, images):
    own = ImageDistribution(model, (32, 32))
    assert (own.batch_shape, own.event_shape) == ((), (32, 32))
    assert_close(own.log_prob(images), hj.log_prob(model, images), 0)
    assert jax.eval_shape(lambda own: own.sample(key, (2, 3)), own).shape == (2, 3, 32, 32)
    assert jax.eval_shape(lambda own: own.log_prob(images), own).shape == (6,)
    with pytest.raises(ValueError, match=r"value: expected images of \(32, 32\)"):
        own.log_prob(images[:, 1:])
    with pytest.raises(ValueError, match="shape: expected that of one image"):
        ImageDistribution(model, (2, 32, 32))


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_nuts_finds_the_posterior_of_a_gain(key):
    model = random_model(hj.Config.paper(levels=2, labels=2))
    image = 1.3 * hj.sample(key, model, (16, 16))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        gains = np.asarray(numpyro_gain.posterior_gains(key, model, image, draws=600))
    grid = np.linspace(0.9, 1.8, 200, dtype=np.float32)
    log_odds = np.asarray(hj.log_prob(model, np.asarray(image) / grid[:, None, None]), float)
    log_odds -= 257 * np.log(grid) + 2 * np.log(grid) ** 2
    weights = np.exp(log_odds - log_odds.max())
    mean, variance = np.average(grid, weights=weights), np.cov(grid, aweights=weights)
    assert gains.mean() == pytest.approx(mean, abs=0.25 * variance**0.5)
    assert gains.std() == pytest.approx(variance**0.5, rel=0.2)
