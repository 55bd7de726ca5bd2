import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from skimage import data, restoration

from benchmarks import degradations as d
from hipjax import restore
from hipjax.restore import operators, registration
from tests.helpers import slow

pytestmark = pytest.mark.usefixtures("optimised")

CLEAN = data.camera()[90:162, 200:284].astype(np.float32)
MISSING = np.random.default_rng(0).random(CLEAN.shape) < 0.5


def psnr(estimate):
    return d.psnr(np.asarray(estimate), CLEAN)


def test_inpainting_keeps_what_is_seen_and_ignores_the_rest():
    estimate = restore.inpaint(CLEAN, MISSING)
    assert psnr(estimate) > psnr(restoration.inpaint_biharmonic(CLEAN, MISSING)) + 0.5
    np.testing.assert_array_equal(estimate[~MISSING], CLEAN[~MISSING])
    few = restore.inpaint(CLEAN, MISSING, steps=2)
    for value in (1e9, np.nan):
        spoiled = np.ma.array(np.where(MISSING, value, CLEAN), mask=MISSING, dtype=np.float32)
        np.testing.assert_array_equal(restore.inpaint(spoiled, steps=2), few)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: restore.denoise(x, 5),
        lambda x: restore.upscale(x, 2, steps=2),
        lambda x: restore.deblur(x, np.ones((3, 3)), 2, steps=2),
    ],
)
def test_holes_are_ignored_and_stay_marked(function):
    hole = np.pad(np.ones((6, 6), bool), [(30, 36), (40, 38)])
    one, other = (
        function(np.ma.array(np.where(hole, x, CLEAN), mask=hole)) for x in (-1e9, np.nan)
    )
    factor = len(one) // len(CLEAN)
    np.testing.assert_array_equal(one.mask, np.kron(hole, np.ones((factor, factor), bool)))
    np.testing.assert_array_equal(one.data, other.data)
    assert abs(one - np.asarray(function(CLEAN))).mean() < 0.5


def test_a_cube_of_bands_must_be_declared():
    cube = np.stack([CLEAN[:16, :16] + n for n in range(16)], -1)
    with pytest.raises(ValueError, match="channel_axis=True"):
        restore.upscale(cube, 1)
    assert abs(restore.upscale(cube, 1, steps=1, channel_axis=True) - cube).max() < 0.1


def test_a_large_hole_in_a_flat_image_stays_flat():
    hole = np.pad(np.ones((40, 40), bool), [(16, 16), (22, 22)])
    np.testing.assert_allclose(restore.inpaint(0 * CLEAN + 60000, hole, steps=4), 60000, atol=0.1)


@pytest.mark.slow
def test_jit_and_vmap_give_the_same_in_colour():
    images = np.stack([np.dstack([CLEAN, CLEAN**2 / 255, 255 - CLEAN])] * 2)
    both = jax.jit(jax.vmap(lambda x, mask: restore.inpaint(x, mask, steps=2)))(
        images, np.stack([MISSING, ~MISSING])
    )
    assert abs(both[1] - restore.inpaint(images[1], ~MISSING, steps=2)).mean() < 0.05


@pytest.mark.parametrize("factor", [2, slow(3), slow(4)])
def test_upscaling_undoes_pillows_reduction(factor):
    small = d.bicubic(CLEAN, 1 / factor)
    ours = operators.reduced(
        factor, np.array(CLEAN.shape) // factor, jnp.asarray(CLEAN[..., None])
    )[..., 0]
    np.testing.assert_allclose(ours[2:-2, 2:-2], small[2:-2, 2:-2], atol=1e-3)
    estimate = restore.upscale(small, factor, steps=12)
    assert psnr(estimate) > psnr(d.bicubic(small, factor)) + 0.7
    assert abs(d.bicubic(estimate, 1 / factor) - small)[2:-2, 2:-2].max() < 0.5


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_deblurring_takes_an_uneven_kernel_and_any_border(rng, mode):
    kernel = np.tril(np.ones((6, 5))) * np.arange(1, 6)
    blurred = ndimage.convolve(CLEAN, kernel / kernel.sum(), mode=mode)
    blurred += np.float32(rng.normal(0, 2, CLEAN.shape))
    assert psnr(restore.deblur(blurred, kernel, steps=16)) > psnr(blurred) + 4


@pytest.mark.slow
def test_fusion_finds_the_shifts_and_skips_what_is_missing(rng):
    frames = np.float32(d.frames(rng, CLEAN, 8))
    np.testing.assert_allclose(
        registration.shifts_of(frames[..., None], frames.shape[1:]), d.SHIFTS, atol=0.1
    )
    missing = rng.random(frames.shape) < 0.1
    estimate = restore.fuse(np.where(missing, np.nan, frames), factor=2, missing=missing, steps=16)
    assert psnr(estimate) > psnr(d.shift_and_add(frames)) + 1.5
    camera = data.camera().astype(np.float32)
    far = np.stack([camera[90:154, 200:264], ndimage.shift(camera, (7.25, -11.5))[90:154, 200:264]])
    np.testing.assert_allclose(
        registration.shifts_of(far[..., None], far.shape[1:])[1], (-7.25, 11.5), atol=0.05
    )


@pytest.mark.slow
def test_a_complex_operator_of_ones_own(rng):
    kept = rng.random(CLEAN.shape) < 0.3
    kept[:4, :4] = kept[-4:, :4] = True

    def operator(image):
        return jnp.where(kept, jnp.fft.fft2(image), 0)

    observed = operator(CLEAN)
    start = jnp.fft.ifft2(observed).real
    assert psnr(restore.solve(operator, observed, start, steps=16)) > psnr(start) + 8
    assert psnr(restore.solve(operator, observed, 0 * CLEAN, steps=16)) > psnr(start) + 8
    with pytest.raises(ValueError, match="linear"):
        restore.solve(jnp.square, CLEAN, CLEAN)
    with pytest.raises(ValueError, match="observed"):
        restore.solve(operator, CLEAN[1:], CLEAN)


@pytest.mark.slow
def test_the_spread_of_samples_follows_the_error(key):
    mean, std = restore.uncertainty(key, restore.inpaint, CLEAN, MISSING, count=4, steps=16)
    assert not std[~MISSING].any()
    errors, std = abs(mean - CLEAN)[MISSING], std[MISSING]
    assert np.corrcoef(errors, std)[0, 1] > 0.3
    assert 0.4 < np.sqrt((std**2).mean() / (errors**2).mean()) < 2.5


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: restore.inpaint(CLEAN, MISSING[1:]), "missing: expected shape"),
        (lambda: restore.inpaint(CLEAN, MISSING | True), "everywhere"),
        (lambda: restore.upscale(CLEAN, 1.5), "factor"),
        (lambda: restore.upscale(CLEAN, 4, max_pixels=9999), "limit"),
        (lambda: restore.deblur(CLEAN, np.zeros((3, 3))), "kernel"),
        (lambda: restore.fuse([CLEAN, CLEAN[1:]]), "one size"),
        (lambda: restore.fuse(np.zeros((16, 16, 3))), "one colour image"),
        (lambda: restore.fuse([CLEAN] * 2, [0, 0], sigma=1), "shifts"),
    ],
)
def test_mistakes(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
