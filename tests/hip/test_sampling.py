import jax
import numpy as np
import pytest

import hipjax as hj
from tests.helpers import SPLIT, TIED, assert_finite, random_model


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 8), {}),
        ((7, 8), {"levels": 2, **TIED}),
        ((5, 6, 2), {"levels": 2, "channels": 2, **SPLIT}),
        ((5, 7), {"pyramid": "cdf97", "labels": (3, 1, 2)}),
        ((3, 6, 2), {"channels": 2, "pyramid": "gaussian"}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_the_score_of_samples_has_mean_zero(key, shape, options):
    """E[d log p / d theta] = 0 for every parameter, if samples follow p and p is normalised."""
    model = random_model(hj.Config.paper(**{"levels": 3, "labels": 3, **options}))
    batches = hj.sample(key, model, (100, 200, *shape))
    score = jax.grad(lambda model, x: hj.log_prob(model, x).mean())
    scores = jax.jit(lambda xs: jax.lax.map(lambda x: score(model, x), xs))(batches)
    flat = np.concatenate([np.reshape(x, (100, -1)) for x in jax.tree.leaves(scores)], axis=1)
    flat = flat[:, flat.std(0) > 1e-5]
    z = flat.mean(0) / (flat.std(0) / 10)
    assert len(z) > 150
    assert np.abs(z).max() < 5
    assert np.sqrt(np.mean(z**2)) < 1.25


def test_a_histogram_of_samples_matches_the_density(key):
    model = random_model(hj.Config.paper(levels=2, labels=3), strength=0.4)
    samples = np.asarray(hj.sample(key, model, (200_000, 1, 2)))[:, 0]
    counts, *_ = np.histogram2d(*samples.T, bins=12, range=[[-3, 3]] * 2)
    centres = (np.arange(120) + 0.5) / 20 - 3
    grid = np.stack(np.meshgrid(centres, centres, indexing="ij"), -1)[:, :, None]
    mass = np.exp(hj.log_prob(model, grid)).reshape(12, 10, 12, 10).sum((1, 3)) / 400
    expected = mass * len(samples)
    assert np.abs((counts - expected) / np.sqrt(expected + 5)).max() < 4.5


def test_shape_is_the_whole_shape_and_keys_decide(key, model):
    first = hj.sample(key, model, (2, 1, 9, 5))
    assert first.shape == (2, 1, 9, 5)
    assert_finite(first)
    assert (first == hj.sample(key, model, (2, 1, 9, 5))).all()
    assert (first != hj.sample(jax.random.key(1), model, (2, 1, 9, 5))).all()
    assert (first[0] != first[1]).all()
