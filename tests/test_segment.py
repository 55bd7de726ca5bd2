import json
from pathlib import Path

import numpy as np
import pytest
from skimage import data

import hipjax as hj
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
    with pytest.raises(ValueError, match="class 1 has no strokes"):
        hj.segment.from_scribbles(key, MOSAIC, 2 * TRUTH)
