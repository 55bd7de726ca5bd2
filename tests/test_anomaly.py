import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import ndimage
from skimage import data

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


@pytest.fixture(scope="module")
def det(key):
    return anomaly.fit(key, NORMAL)


def test_finds_defects_at_about_the_stated_rate_of_false_alarms(det):
    limit = anomaly.threshold(det, 0.1)
    # Thirty-two images cannot pin a rate down, so this takes all their flips and turns. The
    # threshold errs on the high side, since it comes from detectors of two thirds of the images.
    turned = np.concatenate([np.rot90(x, n, (1, 2)) for x in (NEW, NEW.mT) for n in range(4)])
    assert 0.01 < (anomaly.score(det, turned) > limit).mean() < 0.15
    assert (anomaly.score(det, blemished(NEW)) > limit).mean() > 0.9
    maps = anomaly.score_map(det, blemished(NEW))
    assert_close(maps.max((1, 2)), anomaly.score(det, blemished(NEW)))
    peak = np.unravel_index(maps.mean(0).argmax(), (64, 64))
    np.testing.assert_allclose(peak, (26, 42), atol=8)


def test_blank_and_blurred_images_are_unusual(det):
    for plain in (0 * NEW, 0 * NEW + 128, ndimage.gaussian_filter(NEW, (0, 1.5, 1.5))):
        assert anomaly.score(det, plain).min() > anomaly.threshold(det, 0.01)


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
    assert hipjax("anomaly", "fit", fill(Path("good"), list(NORMAL)), "-o", "d.npz")[0] == 0
    fill(Path("new"), [NEW[3], blemished(NEW[3])])
    records = json.loads(hipjax("anomaly", "score", "d.npz", "new", "--json", "--overlays", "o")[1])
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
