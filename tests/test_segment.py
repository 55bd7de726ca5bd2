import json
from pathlib import Path

import numpy as np
import pytest
from skimage import data

import hipjax as hj
from hipjax.segment.scribbles import from_picture
from tests.io.test_folders import fill

PHOTOS = np.stack([data.brick(), data.grass()])
ROWS, COLUMNS = np.indices((128, 128))
TRUTH = (64 + 20 * np.sin(ROWS / 25) < COLUMNS).astype(int)
MOSAIC = np.take_along_axis(PHOTOS[:, 300:428, 300:428], TRUTH[None], 0)[0]


@pytest.mark.slow
def test_from_class_patches(key):
    clf = hj.classify.fit(key, PHOTOS[:, :128, :128], [0, 1])
    holes = (abs(ROWS - 20) < 5) & (abs(COLUMNS - 20) < 5)
    found = hj.segment.label_map(clf, np.ma.array(MOSAIC, mask=holes))
    assert (found == np.where(holes, -1, TRUTH)).mean() > 0.96
    assert (found[holes] == -1).all()


@pytest.mark.slow
def test_from_scribbles_through_the_command(hipjax):
    strokes = np.full((128, 128, 3), 255, np.uint8)
    strokes[20:100, 22], strokes[30:110, 106] = (0, 0, 255), (255, 0, 0)
    fill(Path(), [MOSAIC, strokes], ["m.png", "s.png"])
    records = json.loads(hipjax("segment", "m.png", "--scribbles", "s.png", "-o", "o", "--json")[1])
    assert [r["class"] for r in records] == ["0 0 255", "255 0 0"]
    assert (hj.io.read("o/m.png.labels.png") == TRUTH).mean() > 0.95
    assert "choose one" in hipjax("segment", "m.png", "-o", "o")[2]


@pytest.mark.slow
def test_unsupervised(key):
    agreement = (hj.segment.unsupervised(key, MOSAIC, 2) == TRUTH).mean()
    assert max(agreement, 1 - agreement) > 0.95
    with pytest.raises(ValueError, match="0 seems to be the ground"):
        hj.segment.from_scribbles(key, MOSAIC, np.uint8((ROWS == 9) * (1 + TRUTH)))


@pytest.mark.slow
def test_with_features(key):
    scribbles = np.where((abs(COLUMNS - 64) > 44) & (abs(ROWS - 64) < 40), 3 + 4 * TRUTH, -1)
    clf = hj.segment.from_scribbles(key, MOSAIC, scribbles, features="resnet18")
    assert clf.names == ("3", "7")
    assert (hj.segment.label_map(clf, MOSAIC) == TRUTH).mean() > 0.93
    agreement = (hj.segment.unsupervised(key, MOSAIC, 2, features="resnet18") == TRUTH).mean()
    assert max(agreement, 1 - agreement) > 0.9


def test_pictures_of_strokes_of_any_width_and_of_whole_regions():
    colours, labels = np.uint8([[0, 0, 255], [0, 160, 0], [255, 0, 0], [255] * 3]), 0 * ROWS - 1
    labels[10:110, 8:32], labels[10:110, 48:72], labels[30:90, 100] = 0, 1, 2
    picture = colours[labels]
    picture[10:110, 32] = 128, 128, 255  # A soft edge.
    clear = np.ma.array(picture, mask=np.dstack([(picture == 255).all(-1)] * 3))
    for given in (picture, clear):
        assert (from_picture(given)[0] == labels)[:, np.arange(128) != 32].all()
    for regions in (TRUTH, COLUMNS // 50):
        assert (from_picture(colours[regions])[0] == regions).all()
