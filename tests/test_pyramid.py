import jax
import numpy as np
import pytest
import pywt

from hipjax import pyramid
from hipjax.pyramid import Lifting, Step
from tests.helpers import assert_close, slow

OWN = Lifting((Step("odd", (0.1, -0.6, -0.6, 0.1), -1), Step("even", (0.3,), -1)), gain=1.3)
LIFTINGS = ["haar", "gaussian", "cdf53", "cdf97", pytest.param(OWN, id="own")]


@pytest.mark.parametrize("lifting", ["haar", slow("gaussian"), slow("cdf53"), *LIFTINGS[3:]])
@pytest.mark.parametrize(
    "shape", [(129, 255), slow((225, 225)), slow((1, 64)), (1, 1), slow((8, 8))], ids=str
)
def test_reconstruction_is_exact(rng, lifting, shape):
    @jax.jit
    def round_trip(x):
        return pyramid.reconstruct(pyramid.decompose(x, 5, lifting)[0], shape, lifting)

    images = rng.normal(size=(2, *shape))
    assert_close(round_trip(images), images, 3e-5)


@pytest.mark.parametrize("lifting", LIFTINGS)
@pytest.mark.parametrize("shape", [(4, 4), (5, 7), (1, 3)], ids=str)
def test_log_det_is_that_of_the_matrix(float64, lifting, shape):
    basis = np.eye(np.prod(shape)).reshape(-1, *shape)
    (details, coarsest), log_det = jax.jit(lambda x: pyramid.decompose(x, 2, lifting))(basis)
    masks = [np.asarray(pyramid.present(pyramid.level_shape(shape, level))) for level in range(2)]
    columns = [np.asarray(bands)[:, mask] for bands, mask in zip(details, masks, strict=True)]
    matrix = np.concatenate([*columns, np.reshape(coarsest, (len(basis), -1))], axis=1)
    assert_close(log_det[0], np.linalg.slogdet(matrix)[1], 1e-12)
    assert not any(
        np.asarray(bands)[:, ~mask].any() for bands, mask in zip(details, masks, strict=True)
    )


@pytest.mark.parametrize(
    ("lifting", "wavelet", "mode", "skip"),
    [
        ("haar", "haar", "symmetric", 0),
        ("cdf53", "bior2.2", "reflect", 1),
        ("cdf97", "bior4.4", "reflect", 2),
    ],
)
@pytest.mark.parametrize("shape", [(16, 20), (15, 21)], ids=str)
def test_agrees_with_pywavelets_up_to_the_edges(rng, lifting, wavelet, mode, skip, shape):
    image = rng.normal(size=shape)
    (details,), coarse = pyramid.decompose(image, 1, lifting)[0]
    low, (down, across, diagonal) = pywt.dwt2(image, wavelet, mode)
    height, width = coarse.shape
    theirs = np.stack([low, across, down, diagonal])[:, skip : skip + height, skip : skip + width]
    # PyWavelets gives each half a gain of root two, and takes differences the other way round.
    theirs *= np.array([0.5, -1, -1, 2])[:, None, None]
    assert_close(coarse, theirs[0])
    assert_close(details, theirs[1:] * np.asarray(pyramid.present(shape)))


def test_gaussian_low_pass_is_the_binomial_filter(rng):
    image, taps = rng.normal(size=(13, 16)), np.array([1, 4, 6, 4, 1]) / 16
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 2, mode="reflect"), (5, 5))
    blurred = np.einsum("yxij,i,j->yx", windows, taps, taps)
    assert_close(pyramid.decompose(image, 1, "gaussian")[0].coarsest, blurred[::2, ::2])


@pytest.mark.parametrize("lifting", LIFTINGS[:4])
def test_a_constant_image_keeps_its_value_and_has_no_details(lifting):
    details, coarsest = jax.jit(lambda x: pyramid.decompose(x, 4, lifting)[0])(
        np.full((3, 11), 7.0)
    )
    assert_close(coarsest, np.full((1, 1), 7.0))
    assert max(np.abs(bands).max() for bands in details) < 1e-4


@pytest.mark.parametrize("lifting", ["haar", "cdf53", *map(slow, ["gaussian", "cdf97", OWN])])
def test_padded_colour_images_give_the_unpadded_results(rng, lifting):
    sizes = np.array([[9, 6], [1, 11], [4, 5]])
    padded = np.full((3, 10, 11, 2), np.nan)
    for image, (height, width) in zip(padded, sizes, strict=True):
        image[:height, :width] = rng.normal(size=(height, width, 2))
    options = {"lifting": lifting, "channel_axis": True}
    decompose = jax.jit(lambda x, sizes=None: pyramid.decompose(x, 2, sizes=sizes, **options))
    together, log_dets = decompose(padded, sizes)
    for index, (height, width) in enumerate(sizes):
        alone, log_det = decompose(padded[index, :height, :width])
        assert_close(log_dets[index], log_det)
        for big, small in zip(jax.tree.leaves(together), jax.tree.leaves(alone), strict=True):
            assert_close(big[index, ..., : small.shape[-3], : small.shape[-2], :], small)
    back = jax.jit(lambda p: pyramid.reconstruct(p, (10, 11), sizes=sizes, **options))(together)
    assert_close(back, np.nan_to_num(padded))


def test_integers_are_not_wrapped():
    details = pyramid.decompose(np.array([[255, 0]], np.uint8), 1)[0].details
    assert details[0][0, 0, 0] == -255


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"lifting: .*'cdf97'.*got 'db4'"):
        pyramid.decompose(np.zeros((4, 4)), 1, "db4")
    with pytest.raises(ValueError, match=r"expected \(3, 3, 3\).*got \(3, 2, 2\)"):
        pyramid.reconstruct(pyramid.decompose(np.zeros((4, 4)), 1)[0], (5, 5))
    with pytest.raises(ValueError, match="gain"):
        Lifting((), gain=0.0)
