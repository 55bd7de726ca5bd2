"""Every task sees every form of the same images alike."""

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image
from skimage import data

import hipjax as hj
from hipjax import anomaly, classify, restore, segment, templates
from tests.helpers import assert_close, random_model, slow, slow_but
from tests.test_contracts import stored

PIXELS = data.camera()[100:164, 200:232].reshape(2, 32, 32)
HOLES = np.pad(np.ones((5, 9), bool), [(3, 24), (20, 3)])
BATCHED = {
    "log_prob": ("model", hj.log_prob),
    "objective": ("model", hj.objective),
    "textures": ("textures", classify.log_proba),
    "objects": ("objects", classify.membership),
    "evidence": ("objects", classify.evidence),
    "label_map": ("textures", segment.label_map),
    "score": ("detector", anomaly.score),
    "scan": ("mixture", lambda *x, **y: templates.scan(*x, **y).log_ratio.clip(-99)),
}
SINGLE = {
    "find": lambda x, **y: templates.find(stored()["mixture"], x, 2, **y),
    "parse": lambda x, **y: hj.compose.parse(
        stored()["hierarchy"], x, threshold=-np.inf, **y
    ).score.clip(-99),
    "denoise": lambda x, **y: restore.denoise(x, prior=stored()["denoiser"], **y),
    "upscale": lambda x, **y: restore.upscale(x, 2, prior=stored()["denoiser"], steps=2, **y),
    "deblur": lambda x, **y: restore.deblur(
        x, np.ones((3, 3)), prior=stored()["denoiser"], steps=2, **y
    ),
}


def with_alpha(pixels):
    return Image.fromarray(np.dstack([pixels, np.where(HOLES, 0, 255).astype("u1")]))


@pytest.mark.parametrize("name", slow_but(["log_prob"], BATCHED))
def test_every_form_of_a_batch(name):
    fitted, function = stored()[BATCHED[name][0]], BATCHED[name][1]
    expected = function(fitted, np.float32(PIXELS))
    pictures = [Image.fromarray(PIXELS[0]).convert("RGB"), Image.fromarray(PIXELS[1]).convert("P")]
    for form in (
        PIXELS,
        PIXELS.astype(">i4"),
        list(PIXELS),
        pictures,
        lambda: [PIXELS[:0], PIXELS],
    ):
        assert_close(function(fitted, form), expected, 1e-5)
    holed = function(fitted, np.where(HOLES, np.nan, PIXELS), missing=HOLES)
    masked = np.ma.array(PIXELS, mask=[HOLES] * 2)
    for form in (masked, list(map(with_alpha, PIXELS))):
        assert_close(function(fitted, form), holed, 1e-5)
    assert_close(jax.jit(function)(fitted, PIXELS, missing=HOLES), holed, 1e-4)
    with pytest.raises(ValueError, match=r"looks like one colour image"):
        function(fitted, np.zeros((32, 32, 3)))


@pytest.mark.parametrize("name", ["log_prob", "textures", slow("label_map"), slow("score"), "scan"])
def test_sizes_give_the_unpadded_answer(name):
    fitted, function = stored()[BATCHED[name][0]], BATCHED[name][1]
    padded = np.pad(
        np.float32(PIXELS[:, :27, :30]), [(0, 0), (0, 9), (0, 2)], constant_values=np.nan
    )
    expected = np.asarray(function(fitted, PIXELS[:, :27, :30]))
    found = np.asarray(function(fitted, padded, sizes=(27, 30)))
    assert_close(found[*map(slice, expected.shape)], expected, 1e-4)


@pytest.mark.parametrize("name", slow_but(["find"], SINGLE))
def test_every_form_of_one_image(name):
    function = SINGLE[name]
    assert_close(function(Image.fromarray(PIXELS[0])), function(PIXELS[0]), 0)
    holed = function(np.where(HOLES, np.nan, PIXELS[0]), missing=HOLES)
    assert_close(function(with_alpha(PIXELS[0])), holed, 1e-5)
    with pytest.raises(ValueError, match="batch"):
        function(np.zeros((2, 32, 32)))


def test_nothing_is_found_where_it_would_read_a_hole():
    best = templates.find(stored()["mixture"], PIXELS[0], 1)
    missing = np.zeros((32, 32), bool)
    missing[round(float(best.row[0])), round(float(best.column[0]))] = True
    other = templates.find(stored()["mixture"], PIXELS[0], 1, missing=missing)
    assert other.log_ratio[0] < best.log_ratio[0]
    nearly_all = np.indices((32, 32)).sum(0) > 0
    assert not hj.compose.parse(
        stored()["hierarchy"], PIXELS[0], threshold=-np.inf, missing=nearly_all
    ).found.any()


def test_the_blocks_of_views_with_a_hole_are_marginalised():
    """With one view at one pose, blocks are independent, so a hole removes just their terms."""
    views = stored()["objects"].background
    still = hj.views.Views(
        views.frame.__class__((32, 32), reach=0), *list(vars(views).values())[1:]
    )
    holes = np.zeros((32, 32), bool)
    holes[8:12, 4:16] = True
    expected = np.asarray(hj.views.pixel_log_prob(still, PIXELS))[:, ~holes].sum(1)
    assert_close(hj.views.log_prob(still, PIXELS, missing=holes), expected)
    whole = hj.views.pixel_log_prob(views, PIXELS, missing=HOLES)
    assert_close(whole.sum((1, 2)), hj.views.log_prob(views, PIXELS, missing=HOLES))
    assert not np.asarray(whole)[:, HOLES].any()


def test_pillow_images_are_seen_as_a_viewer_shows_them(model):
    colour, pixels = random_model(hj.Config.paper(2, 2, channels=3)), data.astronaut()[:20, :30]
    palette, turned = Image.fromarray(pixels).quantize(16), Image.fromarray(np.rot90(pixels))
    turned.getexif()[ExifTags.Base.Orientation] = 6
    pairs = [
        (palette, palette.convert("RGB")),
        (turned, pixels),
        (palette.convert("CMYK"), palette.convert("RGB")),
    ]
    for picture, shown in [*pairs, (Image.fromarray(pixels[..., 0]), pixels[..., [0, 0, 0]])]:
        assert hj.log_prob(colour, picture) == hj.log_prob(colour, np.asarray(shown))
    deep, binary = PIXELS[0] * np.uint16(257), PIXELS[0] > 99
    assert hj.log_prob(model, Image.fromarray(deep)) == hj.log_prob(model, deep)
    assert hj.log_prob(model, Image.fromarray(binary)) == hj.log_prob(model, 255 * binary)
    np.testing.assert_array_equal(
        hj.codec.decompress(hj.codec.compress(palette)), palette.convert("RGB")
    )


@pytest.mark.slow
def test_calibration_sees_integers_as_scoring_does(key, rng):
    """Dequantised, a flat area has grain. A detector that expected it would flag every image."""
    images = np.full((60, 32, 32), 40, np.uint8)
    images[:, :, 16:] = rng.integers(100, 156, (60, 32, 16))
    det = anomaly.fit(key, images[:20])
    assert (anomaly.score(det, images[20:]) > anomaly.threshold(det, 0.1)).mean() < 0.3
