import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import hipjax as hj
from hipjax.templates import Design, Poses, correlations, log_ratio, nulls, posterior, sample
from tests.helpers import assert_close


def sphere(dimension):
    return stats.beta((dimension - 1) / 2, (dimension - 1) / 2, -1, 2)


def test_equals_float64_numpy(mix, planted):
    patches, grid = planted[1][:5].astype(float), np.linspace(-1, 1, 20_001)[1:-1]
    c, joint = np.zeros((2, 5, 2, 16))
    for n, k, pose in np.ndindex(c.shape):
        window = patches[n, pose // 4 :, pose % 4 :][:6, :6]
        c[n, k, pose] = np.corrcoef(window.ravel(), mix.filters[k].ravel())[0, 1]
        kappa, null = 36 * float(mix.strengths[k]), sphere(35 / float(mix.inflation[k, 0]))
        log_z = special.logsumexp(null.logpdf(grid) + kappa * grid) + np.log(grid[1] - grid[0])
        joint[n, k, pose] = kappa * c[n, k, pose] - log_z + np.log(mix.weights[k] / 16)
    assert_close(correlations(mix, patches), c)
    assert_close(log_ratio(mix, patches), special.logsumexp(joint, (1, 2)), 1e-4)
    assert_close(posterior(mix, patches), special.softmax(joint, (1, 2)), 1e-3)


@pytest.mark.parametrize("name", ["white", "mix"])
def test_the_ratio_integrates_to_one_and_is_bounded(request, name):
    """By quadrature over patches at every correlation with one template."""
    one = jax.tree.map(lambda x: x[:1], request.getfixturevalue(name))
    one = dataclasses.replace(one, design=Design((6, 6), Poses()), weights=jnp.ones(1))
    template = np.asarray(one.filters[0], float)
    other = np.linalg.svd(np.stack([template.ravel(), np.ones(36)]))[2][-1].reshape(6, 6)
    angle = np.linspace(0, np.pi, 2001)
    patches = np.cos(angle)[:, None, None] * template + np.sin(angle)[:, None, None] * other
    ratios = np.asarray(log_ratio(one, patches), float)
    null = sphere(35 / float(one.inflation[0, 0])).pdf(np.cos(angle)[1:-1]) * np.sin(angle)[1:-1]
    assert (np.exp(ratios[1:-1]) * null).sum() * angle[1] == pytest.approx(1, abs=2e-3)
    assert np.isfinite(ratios).all()
    assert (np.diff(ratios) < 1e-3).all()  # Nothing grows at negative correlation.


def test_brightness_contrast_and_hard_patches(mix, planted):
    patches = np.round(planted[1][:4])
    expected = log_ratio(mix, patches)
    for changed in (patches * 1e-20, patches * 1e20, patches / 8 + 60_000, patches.astype(int)):
        assert_close(log_ratio(mix, changed), expected, 1e-4)
    hard = np.stack([np.zeros((9, 9)), np.full((9, 9), 0.1), np.pad(mix.filters[0], (1, 2))] * 2)[
        :4
    ]
    c = correlations(mix, hard)
    assert (abs(c).max(), abs(c[:2]).max()) == (pytest.approx(1), 0)
    assert abs(c).max() <= 1
    value, gradients = jax.value_and_grad(lambda *x: log_ratio(*x).sum(), (0, 1))(mix, hard)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((value, gradients)))


def test_jit_vmap_and_files(mix, white, planted, tmp_path):
    patches, expected = planted[1][:4], log_ratio(mix, planted[1][:4])
    assert_close(jax.jit(jax.vmap(log_ratio, (None, 0)))(mix, patches), expected)
    both = jax.tree.map(lambda *x: jnp.stack(x), mix, white)
    hj.save(tmp_path / "a", both)
    assert_close(jax.vmap(log_ratio, (0, None))(hj.load(tmp_path / "a"), patches)[0], expected)
    with pytest.raises(ValueError, match="got a stack"):
        log_ratio(both, patches)


def test_samples_have_the_wanted_law_and_keep_mean_and_norm(key, white, planted):
    one = jax.tree.map(lambda x: x[:1], white)
    one = dataclasses.replace(one, design=Design((6, 6), Poses()), strengths=jnp.ones(1))
    grid = np.linspace(-1, 1, 4001)
    mass = np.cumsum(sphere(35).pdf(grid) * np.exp(36 * grid))
    for background in ("white", planted[1][:1, :6, :6]):
        samples = np.asarray(sample(key, one, 2000, background))
        c = [np.corrcoef(x.ravel(), one.filters.ravel())[0, 1] for x in samples]
        assert stats.kstest(c, lambda x: np.interp(x, grid, mass / mass[-1])).pvalue > 0.01
    assert_close([samples[7].mean(), samples[7].std()], [background.mean(), background.std()])


def test_nulls(key, model, photographs):
    def roughness(patches):
        return np.median(np.diff(patches * 1.0).var((1, 2)) / patches.var((1, 2)))

    images = list(photographs)
    kinds = nulls.smooth(key, images, (8, 8)), nulls.natural(key, images, (8, 8))
    assert (
        roughness(kinds[0]) < roughness(kinds[1]) < roughness(np.asarray(nulls.white(key, (8, 8))))
    )
    assert nulls.from_model(key, model, (8, 5), 32).shape == (32, 8, 5)
    holed = np.ma.masked_equal(np.pad(np.ones((9, 9)), 2), 0)
    assert nulls.natural(key, [holed], (4, 4), 16).all()
