import jax
import numpy as np
import pytest
from skimage import data, restoration

import hipjax as hj
from hipjax import restore
from hipjax.hip.analysis import halo_of
from hipjax.restore import scores

pytestmark = pytest.mark.usefixtures("optimised")

CLEAN = data.camera()[90:165, 200:290].astype(np.float32)
NOISE = np.random.default_rng(0).normal(size=CLEAN.shape).astype(np.float32)
NOISY = CLEAN + 20 * NOISE


def error(estimate, clean=CLEAN):
    return float(np.sqrt(np.mean((np.asarray(estimate) - clean) ** 2)))


def test_it_beats_non_local_means_in_any_units():
    estimate = restore.denoise(NOISY, 20)
    assert error(estimate) < 0.93 * error(restoration.denoise_nl_means(NOISY, 5, h=14, sigma=20))
    for scale, offset in [(1 / 255, 0), (1, 60000), (257, 0)]:
        other = restore.denoise(NOISY * np.float32(scale) + offset, 20 * scale)
        assert error((other - offset) / scale, estimate) < 0.1
    assert error(restore.denoise(NOISY)) < 1.02 * error(estimate)


@pytest.mark.slow
def test_jit_and_vmap_give_the_same():
    images, sigmas = np.stack([NOISY, NOISY[::-1]]), np.float32([20, 0])
    both = jax.jit(jax.vmap(restore.denoise))(images, sigmas)
    assert error(both[0], restore.denoise(NOISY, 20)) < 0.1
    np.testing.assert_array_equal(both[1], images[1])


@pytest.mark.slow
def test_tiles_give_the_gradient_of_log_prob():
    """Of the mirrored image, less what pulls its coarsest pixels to the mean."""
    model, image = restore.packaged().model, np.tile(NOISY[:70] / 20, (2, 2))[:, :150]
    flat = model.coarsest._replace(log_std=model.coarsest.log_std + 20)
    whole = hj.Model(**vars(model) | {"coarsest": flat})
    before = scores.BORDER + 16 * 4
    wide = np.pad(image, [(before, 126), (before, 116)], "reflect")
    wanted = jax.grad(hj.log_prob, 1)(whole, wide)[before:, before:][:140, :150]
    found, edge = (
        scores.score(model, image[..., None], image.shape, 0, 0)[..., 0],
        halo_of(model.config).margin,
    )
    np.testing.assert_allclose(
        found[edge:-edge, edge:-edge], wanted[edge:-edge, edge:-edge], atol=2e-3
    )


def test_colour_gains_from_the_other_channels(rng):
    clean = data.astronaut()[90:165, 180:270].astype(np.float32)
    noisy = (clean + rng.normal(0, 20, clean.shape)).astype(np.float32)
    apart = np.dstack([restore.denoise(x, 20) for x in np.moveaxis(noisy, -1, 0)])
    assert error(restore.denoise(noisy, 20), clean) < 0.9 * error(apart, clean)


def test_grey_in_three_channels_is_as_good_as_grey():
    assert error(restore.denoise(np.dstack([NOISY] * 3))[..., 1]) < 1.02 * error(
        restore.denoise(NOISY)
    )


def test_holes_do_not_lower_the_estimate_of_the_noise():
    holed = np.ma.array(NOISY, mask=np.indices(NOISY.shape)[1] < 60)
    assert float(restore.estimate_sigma(holed)) == pytest.approx(20, rel=0.2)


@pytest.mark.parametrize("image", [CLEAN[:1, :1], CLEAN[:1, :64], 0 * CLEAN, 0 * CLEAN + 255])
@pytest.mark.slow
def test_tiny_and_flat_images(image):
    assert error(restore.denoise(image), image) < 8
    assert error(restore.denoise(image, 5), image) < 8


def test_a_clean_or_saturated_region_is_not_harmed():
    image = np.where(np.arange(90) < 45, NOISY, 255).astype(np.float32)
    assert abs(restore.denoise(image, 20)[:, 55:] - 255).max() < 4
    assert float(restore.estimate_sigma(image)) == pytest.approx(20, rel=0.15)


@pytest.mark.parametrize(("noise", "sigma"), [("poisson", 3.0), ("speckle", 0.5), ("speckle", 1.0)])
def test_other_noise_is_measured_and_removed_without_bias(rng, noise, sigma):
    clean = CLEAN + 10
    if noise == "poisson":
        noisy = rng.poisson(clean / sigma**2) * sigma**2
    else:
        noisy = clean * rng.gamma(sigma**-2, sigma**2, clean.shape)
    assert float(restore.estimate_sigma(noisy, noise=noise)) == pytest.approx(sigma, rel=0.1)
    estimate = restore.denoise(noisy, noise=noise)
    assert error(estimate, clean) < 0.45 * error(noisy, clean)
    assert float(estimate.mean()) == pytest.approx(clean.mean(), rel=0.05)


def stripes(rng, count):
    """Unlike photographs: the columns alternate, with a contrast that drifts."""
    drift = np.cumsum(rng.normal(0, 0.3, (count, 64, 1)), 1) + rng.normal(0, 8, (count, 1, 1))
    return np.float32(drift * (-1) ** np.arange(64) + rng.normal(0, 0.3, (count, 64, 64)))


@pytest.mark.slow
def test_a_model_of_clean_images_serves_as_a_prior(key):
    brick = data.brick().astype(np.float32)
    model = hj.fit(key, brick[None, :256], hj.Config.paper(3, 6), steps=6)[0]
    clean = brick[300:375, :90]
    own, usual = (restore.denoise(clean + 20 * NOISE, 20, prior=x) for x in (model, None))
    assert error(own, clean) < min(1.01 * error(usual, clean), 8)
    # On bricks the packaged prior is the better, and the blend keeps to it. On stripes it is not.
    *others, striped = stripes(np.random.default_rng(0), 25)
    theirs = hj.fit(key, others, hj.Config.paper(3, 6), steps=6)[0]
    own, usual = (
        restore.denoise(striped + 12 * NOISE[:64, :64], 12, prior=x) for x in (theirs, None)
    )
    assert error(own, striped) < 0.9 * error(usual, striped)
    assert error(restore.inpaint(clean, NOISE > 0, prior=model, steps=8), clean) < 4
    with pytest.raises(ValueError, match="poisson"):
        restore.denoise(clean, prior=model, noise="poisson")


@pytest.mark.slow
def test_learning_from_noisy_bands_alone(key, rng, tmp_path):
    clean = stripes(rng, 48)[..., None] * np.float32([1, -1, 0.5, 1, -0.7])
    noisy = clean + np.float32(rng.normal(0, 12, clean.shape))
    hj.save(tmp_path / "prior.npz", restore.fit_noisy(key, noisy[4:], 12)[0])
    ours, theirs = (
        error([restore.denoise(x, 12, prior=prior) for x in noisy[:1]], clean[:1])
        for prior in (hj.load(tmp_path / "prior.npz"), None)
    )
    assert ours < 0.9 * theirs


@pytest.mark.slow
def test_fit_adapts_the_packaged_denoiser(key, rng):
    packaged = restore.packaged()
    start = packaged._replace(cascade=jax.tree.map(lambda x: x[:2], packaged.cascade))
    prior, _ = restore.fit(key, stripes(rng, 8), sigmas=(8, 8), steps=1, rate=5e-3, start=start)
    clean = stripes(rng, 1)[0]
    noisy = clean + 8 * NOISE[:64, :64]
    before, after = (error(restore.denoise(noisy, 8, prior=x), clean) for x in (start, prior))
    assert after < 0.95 * before


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ([NOISY, -1], {}, "sigma"),
        ([NOISY * np.nan], {}, "NaN"),
        ([np.zeros((6, 32, 32))], {}, "batch"),
        ([np.zeros((40, 32, 32))], {}, "channel_axis"),
        ([np.zeros((2, 12, 12))], {}, "batch"),
        ([NOISE], {"noise": "speckle"}, "at least 0"),
        ([NOISY], {"noise": "salt"}, "noise"),
    ],
)
def test_mistakes(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        restore.denoise(*arguments, **options)
