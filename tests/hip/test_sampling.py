import functools

import jax
import numpy as np
import pytest

import hipjax as hj
from tests import reference
from tests.helpers import SPLIT, TIED, assert_close, assert_finite, random_model, slow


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


def test_temperature_scales_the_noise(key):
    """With one label a sample is linear in its noise."""
    model = random_model(hj.Config.paper(levels=1, labels=1))
    cold, half, full = (hj.sample(key, model, (8, 8), temperature=t) for t in (0, 0.5, 1))
    assert_close(half, (cold + full) / 2)
    assert_close(cold, hj.sample(jax.random.key(1), model, (8, 8), temperature=0))
    with pytest.raises(ValueError, match="temperature: expected"):
        hj.sample(key, model, (8, 8), temperature=-1)


@pytest.mark.parametrize(
    "options",
    [{"neighbours": 10, "blocks": True}, slow({"neighbours": 1}), slow({"position": True})],
    ids=["slanting", "along rows", "at once"],
)
def test_at_temperature_zero_each_site_of_a_deep_model_is_its_mean(key, options):
    model = random_model(hj.Config.paper(levels=5, labels=1, **options))
    draw = functools.partial(hj.sample, model=model, shape=(70, 45), temperature=0)
    for image in (draw(key), jax.jit(draw)(key)):
        for level, (f, g) in enumerate(reference.features(model, image)[0]):
            weights, mean, _ = reference.gaussian(*(x[level, 0] for x in model.emissions))
            whole = ~np.isnan(g).any(-1)
            assert_close(g[whole], f[whole] @ weights.T + mean, 1e-4)


@pytest.mark.slow
def test_details_under_a_coarse_image_follow_the_conditional_density(key):
    """A 1 x 3 image has one finest detail, whose parent label the coarse image informs."""
    model = random_model(hj.Config.paper(levels=2, labels=3, **SPLIT), strength=0.4)
    coarse = np.float32([[-1.5, 2.0]])
    samples = np.asarray(hj.sample(key, model, (40_000, 1, 3), coarse=coarse))[:, 0]
    assert_close(samples[:, :2].mean(1), np.full(40_000, -1.5))
    assert_close(samples[:, 2], np.full(40_000, 2.0))
    steps = np.linspace(-60, 60, 6001, dtype=np.float32)
    line = np.stack([-1.5 - steps / 2, -1.5 + steps / 2, 0 * steps + 2], -1)[:, None]
    cumulative = np.exp(np.asarray(hj.log_prob(model, line), float)).cumsum()
    found = np.searchsorted(np.sort(samples[:, 1] - samples[:, 0]), steps + 0.01) / 40_000
    assert np.abs(found - cumulative / cumulative[-1]).max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("halvings", [1, 3])
def test_a_coarse_image_is_kept_in_any_size_and_under_jit(key, rng, halvings):
    model = random_model(hj.Config.paper(levels=3, labels=(3, 2, 2), channels=2, **TIED))
    shape = (3, 21, 18, 2)
    coarse = hj.pyramid.decompose(rng.normal(size=shape), halvings, channel_axis=True)[0].coarsest
    drawn = hj.sample(key, model, shape, coarse=coarse)
    assert_close(hj.pyramid.decompose(drawn, halvings, channel_axis=True)[0].coarsest, coarse, 1e-4)
    assert_close(jax.jit(lambda x: hj.sample(key, model, shape, coarse=x))(coarse), drawn, 1e-3)
    with pytest.raises(ValueError, match=r"coarse: expected .* a size among \[\(11, 9\)"):
        hj.sample(key, model, shape, coarse=np.zeros((5, 5, 2)))
