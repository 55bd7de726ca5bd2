import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from skimage import data, draw

import hipjax as hj
from hipjax import anomaly
from tests.helpers import assert_close
from tests.io.test_folders import fill

TILES = data.gravel().reshape(8, 64, 8, 64).swapaxes(1, 2).reshape(64, 64, 64)
NORMAL, NEW = TILES[::2], TILES[1::2]


def blemished(images):
    images = images.copy()
    images[..., 20:32, 36:48] = 255
    return images


def edges(images):
    """A user's own features."""
    both = abs(jnp.diff(images, axis=1))[:, :, 1:], abs(jnp.diff(images, axis=2))[:, 1:]
    maps = jnp.stack([*both, images[:, 1:, 1:]], -1)
    return jax.image.resize(maps, (len(maps), *(n // 8 for n in images.shape[1:]), 3), "linear")


@pytest.fixture(scope="module")
def det(key):
    return anomaly.fit(key, NORMAL)


def test_finds_defects_at_about_the_stated_rate_of_false_alarms(det, key):
    def rate(det, new):
        turned = np.concatenate([np.rot90(x, n, (1, 2)) for x in (new, new.mT) for n in range(4)])
        return (anomaly.score(det, turned) > anomaly.threshold(det, 0.1)).mean()

    # Thirty-two images cannot pin a rate down, so this takes all their flips and turns. Either half
    # of the tiles may hold more of the odd ones, so each teaches in turn.
    assert 0.01 < (rate(det, NEW) + rate(anomaly.fit(key, NEW), NORMAL)) / 2 < 0.15
    limit = anomaly.threshold(det, 0.1)
    assert (anomaly.score(det, blemished(NEW)) > limit).mean() > 0.9
    maps = anomaly.score_map(det, blemished(NEW))
    assert_close(maps.max((1, 2)), anomaly.score(det, blemished(NEW)))
    peak = np.unravel_index(maps.mean(0).argmax(), (64, 64))
    np.testing.assert_allclose(peak, (26, 42), atol=8)


def test_blank_and_blurred_images_are_unusual(det):
    for plain in (0 * NEW, 0 * NEW + 128, ndimage.gaussian_filter(NEW, (0, 1.5, 1.5))):
        assert anomaly.score(det, plain).min() > anomaly.threshold(det, 0.01)


def test_finds_a_thin_scratch_and_images_from_another_source(det):
    scratched, (rows, columns) = NEW.copy(), draw.line(10, 8, 50, 56)
    scratched[:, rows, columns] = scratched[:, rows + 1, columns] = 255
    grass = data.grass()[:256].reshape(4, 64, 8, 64).swapaxes(1, 2).reshape(NEW.shape)
    for images in (scratched, grass):
        assert (anomaly.score(det, images) > anomaly.threshold(det)).mean() > 0.9


def test_other_units_are_refused(det):
    with pytest.raises(ValueError, match="other units"):
        anomaly.score(det, NEW / 255)
    assert anomaly.score(det, NEW / 255, any_units=True).min() > anomaly.threshold(det)


@pytest.mark.slow
def test_copies_and_a_blank_frame_do_no_harm(key):
    images = NORMAL[np.arange(32) // 2]
    images[0] = 0
    det = anomaly.fit(key, images)
    assert len(det.scores) == 31
    assert (anomaly.score(det, NEW) > anomaly.threshold(det)).mean() < 0.2
    assert (anomaly.score(det, blemished(NEW)) > anomaly.threshold(det)).mean() > 0.9


@pytest.mark.slow
def test_false_alarms_do_not_grow_with_the_area(key, rng):
    def field(*shape):
        return np.float32(
            ndimage.gaussian_filter(rng.normal(size=shape), (0, 1.5, 1.5), mode="wrap")
        )

    det = anomaly.fit(key, field(200, 64, 64))
    for side in (64, 256):
        rate = (anomaly.score(det, field(128, side, side)) > anomaly.threshold(det, 0.1)).mean()
        assert 0.02 < rate < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("features", [edges, "resnet18", "dinov2"])
def test_other_features_through_a_file_and_under_jit(features, key, tmp_path):
    hj.save(tmp_path / "a", anomaly.fit(key, NORMAL, features=features))
    det = hj.load(tmp_path / "a", features=features if callable(features) else None)
    scores = jax.jit(jax.vmap(anomaly.score, (None, 0)))(det, np.stack([NEW, blemished(NEW)]))
    rates = (scores > anomaly.threshold(det)).mean(1)
    assert rates[0] < 0.2 < 0.8 < rates[1]


@pytest.mark.slow
def test_unnoticed_defects_are_left_out(key):
    images = np.concatenate([NORMAL[:26], NORMAL[26:]])
    for number, image in enumerate(images[26:]):
        image[9 * number : 9 * number + 12, 50 - 9 * number : 62 - 9 * number] = 255
    naive, wary = (anomaly.fit(key, images, contamination=share) for share in (0, 0.2))
    found = [
        (anomaly.score(x, blemished(NEW)) > anomaly.threshold(x)).mean() for x in (naive, wary)
    ]
    assert found[1] > max(found[0], 0.9)


@pytest.mark.slow
def test_padding_masks_vmap_and_files(det, tmp_path):
    hj.save(tmp_path / "a", det)
    small = NEW[0, :40, :52]
    found = jax.vmap(anomaly.score, (None, 0))(hj.load(tmp_path / "a"), small[None])
    assert_close(anomaly.score(det, [small, NEW[1]])[:1], found, 1e-3)
    holes = blemished(0 * NEW[0]) > 0
    scores = [anomaly.score(det, np.ma.array(x, mask=holes)) for x in (NEW[0], blemished(NEW[0]))]
    assert scores[0] == scores[1] < anomaly.threshold(det, 0.01)


def test_commands(hipjax):
    fill(Path("parts/tile/train/good"), list(NORMAL))
    fill(Path("parts/tile/test/mixed"), [NEW[3], blemished(NEW[3])])
    fill(Path("parts/tile/ground_truth/mixed"), [blemished(0 * NEW[3])])
    assert "train/good" in hipjax("anomaly", "fit", "parts", "-o", "d.npz")[2]
    status, _, messages = hipjax("anomaly", "fit", "parts/tile", "-o", "d.npz")
    assert (status, "from 32 images" in messages) == (0, True)
    assert "filters" in hipjax("inspect", "d.npz", "-o", "d.png")[1]
    records = json.loads(
        hipjax("anomaly", "score", "d.npz", "parts/tile", "--json", "--overlays", "o")[1]
    )
    assert [r["unusual"] for r in records] == [False, True]
    np.testing.assert_allclose([records[1]["y"], records[1]["x"]], (26, 42), atol=10)
    assert len(list(Path("o").iterdir())) == 2


def test_nan_is_never_normal(det):
    assert anomaly.score(det, np.where(blemished(NEW) > 254, np.nan, NEW)).min() == np.inf


@pytest.mark.slow
def test_a_dozen_small_images_give_a_useful_threshold(key, rng):
    images = rng.normal(120, 8, (76, 32, 32)).astype(np.float32)
    det, new = anomaly.fit(key, images[:12]), images[12:]
    limit = anomaly.threshold(det, 0.1)
    assert (anomaly.score(det, new) > limit).mean() < 0.3
    new[:, 12:16, 16:20] += 30
    assert (anomaly.score(det, new) > limit).mean() > 0.9
