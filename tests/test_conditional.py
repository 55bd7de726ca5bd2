import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from hipjax import conditional
from hipjax.conditional import Correlation, Normal, Smoothed
from tests.helpers import assert_close


@pytest.mark.parametrize("dimension", [2, 3, 7.5, 99, 2000])
def test_correlation_law_against_bessel_functions(dimension):
    tilts = np.array([0.3, 1, 3, 30]) * dimension
    law, order = Correlation(jnp.float32(dimension), jnp.array(tilts)), dimension / 2 - 1
    with np.errstate(all="ignore"):
        bessel = np.log(special.ive(order, tilts)) + tilts
        mean = special.ive(order + 1, tilts) / special.ive(order, tilts)
    expected = bessel + order * np.log(2 / tilts) + special.gammaln(order + 0.5) + np.log(np.pi) / 2
    known = np.isfinite(expected)
    np.testing.assert_allclose(law.log_mass()[known], expected[known], rtol=1e-5, atol=2e-4)
    np.testing.assert_allclose(law.mean()[known], mean[known], atol=2e-4)


def test_correlation_law_is_that_of_white_noise(key, rng):
    noise = rng.normal(size=(4000, 12))
    found = np.array([np.corrcoef(row, np.arange(12))[0, 1] for row in noise], np.float32)
    assert Correlation.of(found).dimension == pytest.approx(11, rel=0.06)
    assert stats.ks_2samp(Correlation(jnp.full(4000, 11.0)).sample(key), found).pvalue > 0.01
    c = jnp.linspace(-0.9, 0.9, 7)
    assert_close(Correlation(11.0).log_prob(c), stats.beta(5, 5, -1, 2).logpdf(c), 1e-4)
    slides = np.log(4 / (1 - np.exp(-8))) - 4 * (1 - np.asarray(c))
    assert_close(Correlation(3.0, 4.0).log_prob(c), slides, 1e-4)


def test_perturbing_patch_variance_gives_it_the_wanted_law(key):
    def feature(patch):
        return jnp.log(patch.var())

    null, wanted = jax.random.normal(key, (22_000, 3, 3)), Normal(0.1, 0.25)
    ratios = conditional.feature_log_ratio(feature, wanted, null[2000:], null[:2000])
    assert jnp.exp(ratios).mean() == pytest.approx(1, abs=0.05)
    values = jax.vmap(feature)(conditional.resample(key, null[2000:], ratios, 3000))
    assert stats.kstest(values, stats.norm(0.1, 0.25).cdf).statistic < 0.04


def test_the_ratio_learns_the_feature_and_the_naive_likelihood_does_not(rng):
    """The data differ from the null along y; along x, both are merely narrow."""
    null = jnp.array(rng.normal(size=(2000, 2)) * [0.1, 1])
    data = jnp.array(rng.normal(size=(500, 2)) * [0.1, 0.3] + [0, 1])

    def objectives(angle):
        def feature(y):
            return y[0] * jnp.cos(angle) + y[1] * jnp.sin(angle)

        wanted = Normal.of(values := jax.vmap(feature)(data))
        ratios = conditional.feature_log_ratio(feature, wanted, data, null, Normal.of)
        return ratios.mean(), wanted.log_prob(values).mean()

    angles = jnp.linspace(0, np.pi / 2, 4)
    ratio, naive = jax.vmap(objectives)(angles)
    assert (ratio.argmax() > 1, naive.argmax()) == (True, 0)
    assert jax.grad(lambda angle: objectives(angle)[0])(0.1) > 1


def test_mixtures_and_smoothed_laws(rng):
    ratios, weights = rng.normal(size=(5, 3)), np.array([0.2, 0.0, 0.8])
    joint = np.exp(ratios) * weights
    assert_close(conditional.mixture_log_ratio(jnp.array(ratios), weights), np.log(joint.sum(1)))
    posterior = conditional.mixture_posterior(jnp.array(ratios), weights)
    assert_close(posterior, joint / joint.sum(1, keepdims=True))
    expected = np.log(stats.norm(ratios[:, 0], 0.5).pdf(0.3).mean())
    assert_close(Smoothed(jnp.array(ratios[:, 0]), 0.5).log_prob(jnp.float32(0.3)), expected)
