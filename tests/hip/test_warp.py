"""Atoms: which values count as such, and the warp that spreads them out."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from skimage import data

import hipjax as hj
from hipjax.data import histograms
from hipjax.data.inputs import prepare
from hipjax.hip import warp
from hipjax.hip.fit import atoms
from tests import reference
from tests.helpers import assert_close, random_model, small

GRAVEL = data.gravel()[:128, :128]
CLIPPED = np.clip(2.0 * GRAVEL - 200, 0, 255).astype(np.uint8)

# Two atoms that touch, a squeezed gap, a third atom and a spare one.
KNOTS = np.float32([[-1, -0.8, -0.8, -0.6, 0.9, 1, 1, 1]])
WARP = warp.Warp(
    KNOTS, np.float32([[-2, -1, -1, -0.5, -0.2, 1, 1, 1]]), np.float32([[2, 0.1, 1, 1]])
)


def warped(x):
    """`WARP` and the log of its slope, from SciPy's truncated normal."""
    knots, images, reach = (np.float64(own[0]) for own in WARP)
    z = np.interp(x, knots, images) + x - np.clip(x, knots[0], knots[-1])
    slope = np.where((x > -0.6) & (x < 0.9), 0.3 / 1.5, 1.0)
    for (a, b), (c, d), t in zip(
        knots.reshape(-1, 2)[:3], images.reshape(-1, 2), reach, strict=False
    ):
        bell, inside = stats.truncnorm(-t, t, (c + d) / 2, (d - c) / (2 * t)), (x >= a) & (x < b)
        z[inside] = bell.ppf((x[inside] - a) / (b - a))
        slope[inside] = 1 / ((b - a) * bell.pdf(z[inside]))
    return z, np.log(slope)


@pytest.fixture(scope="module")
def models():
    """One with the warp, and the same without."""
    plain = random_model(hj.Config.paper(levels=2, labels=2))
    config = dataclasses.replace(plain.config, atoms=4)
    own = jax.tree.map(lambda x: jnp.asarray(x, plain.dtype), WARP)
    return dataclasses.replace(plain, config=config, warp=own), plain


def atoms_of(image, most=32):
    (table,), pixels = histograms.commonest([prepare(image, None)], None, None)
    return atoms.found(table, pixels, np.abs(image - image.mean()).mean(), most)


def test_the_density_is_that_of_the_warped_image_times_the_jacobian(rng, models):
    (model, plain), x = models, rng.uniform(-1.3, 1.3, (7, 10))
    offset, scale = float(model.offset[0]), float(model.scale[0])
    z, log_slopes = warped(x)
    expected = reference.log_prob(plain, offset + scale * z) + log_slopes.sum()
    assert_close(hj.log_prob(model, offset + scale * x), expected)
    assert_close(hj.pixel_log_prob(model, offset + scale * x).sum(), expected)
    assert_close(hj.e_step(model, [offset + scale * x]).log_likelihood, expected)


def test_samples_follow_the_density(key, models):
    model, _ = models
    edges = np.float32(model.offset + model.scale * np.linspace(-12, 12, 48_001, dtype="f"))
    mass = np.exp(hj.log_prob(model, (edges[1:] + edges[:-1])[:, None, None] / 2)) * np.diff(edges)
    samples = np.sort(hj.sample(key, model, (40_000, 1, 1)), None)
    assert mass.sum() == pytest.approx(1, abs=2e-3)
    assert np.abs(np.searchsorted(samples, edges[1:]) / 40_000 - np.cumsum(mass)).max() < 0.01


def test_values_are_counted_across_batches_where_they_count():
    first, second = np.int16([[-7, 3], [3, 9]]), np.uint8([[3, 200], [9, 9]])
    batches = [prepare(first, None), prepare(second, None, missing=second == 200)]
    (table,), pixels = histograms.commonest(batches, None, None)
    assert (table.tolist(), pixels) == ([[-7, 3, 9], [1, 3, 3]], 7)


@pytest.mark.parametrize(
    ("image", "values"),
    [
        (np.uint8(255) * (GRAVEL > 128), [0, 255]),
        (GRAVEL > 128, [0, 1]),
        (np.int16([-900, 0, 1, 4000])[GRAVEL // 64], [-900, 0, 1, 4000]),
        (np.maximum(GRAVEL, 100), [100]),
        (np.where(GRAVEL > 170, 128, GRAVEL), [128]),
        (GRAVEL, []),
        (GRAVEL // 16, []),
        (GRAVEL.astype(np.uint16) * 257, []),
        (GRAVEL[:4, :4], []),
        (np.float32(GRAVEL > 128), []),
        (np.zeros((16, 16), np.uint8), []),
    ],
    ids=[
        "binary",
        "mask",
        "levels",
        "clipped",
        "inner",
        "photograph",
        "faint",
        "deep",
        "tiny",
        "float",
        "flat",
    ],
)
def test_atoms_are_the_values_that_stand_out(image, values):
    found = atoms_of(image)
    assert found.knots.mean(1).tolist() == values
    assert (np.diff(found.images.ravel()) >= 0).all()


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("image", "gain", "least"),
    [
        (np.uint8(255) * (GRAVEL > 128), 1.0, 0.7),
        (GRAVEL // 32 * 36, 1.0, 0.7),
        (CLIPPED, 0.3, 0.35),
    ],
    ids=["binary", "levels", "clipped"],
)
def test_a_fit_learns_and_samples_the_atoms(key, tmp_path, image, gain, least):
    """A spike gets less than its share, since samples may also fall on both sides of it."""
    model, plain = (hj.fit(key, [image[:96]], small(grow=None, atoms=n))[0] for n in (None, 0))
    hj.save(tmp_path / "model", model)
    ours, theirs = (
        hj.bits_per_dim(key, x, image[96:]) for x in (hj.load(tmp_path / "model"), plain)
    )
    assert ours + gain < theirs
    commonest = np.bincount(image.ravel()).argmax()
    sample = np.asarray(hj.sample(key, model, (256, 256)))
    assert least < np.mean(sample.round() == commonest) / np.mean(image == commonest) < 1.3
    stream = hj.codec.compress(image[96:], prior=model)
    np.testing.assert_array_equal(hj.codec.decompress(stream, prior=model), image[96:])
    blocks = image[:32, :32].reshape(8, 4, 8, 4).mean((1, 3))
    drawn = hj.sample(key, model, (32, 32), coarse=blocks).reshape(8, 4, 8, 4).mean((1, 3))
    assert np.std(np.asarray(drawn) - blocks) < 0.3 * blocks.std()
