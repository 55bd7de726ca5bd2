import tracemalloc

import numpy as np
import pytest
from PIL import Image

import hipjax as hj
from hipjax.io import folders
from tests.helpers import assert_close


def fill(folder, images, names=None):
    for name, image in zip(names or range(len(images)), images, strict=True):
        path = folder / (name if names else f"{name:04}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        hj.io.write(path, image)
    return folder


def test_litter_is_ignored_and_no_image_is(tmp_path, photographs):
    names = ["a b.PNG", "deep/er/é.tif", "x.JPG"]
    fill(tmp_path, photographs[:3], names)
    Image.fromarray(photographs[3]).save(tmp_path / "z", "PNG")
    for litter in (".DS_Store", "Thumbs.db", "._x.png", "notes.txt", "desktop.ini"):
        (tmp_path / litter).write_bytes(b"\0\1junk")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    assert hj.io.find(tmp_path) == [tmp_path / name for name in [*names, "z"]]
    assert_close(hj.io.read_folder(tmp_path)[1], photographs[1], 0)
    for name in ("broken.png", "phone.HEIC"):
        (tmp_path / name).write_bytes(b"junk")
        with pytest.raises(ValueError, match=name):
            hj.io.open_folder(tmp_path)
        (tmp_path / name).unlink()


def test_grey_among_colour_and_mixed_depths(tmp_path, photographs):
    grey, colour = photographs[0][:20], np.dstack(photographs[:3])
    fill(tmp_path, [grey, colour])
    assert_close(hj.io.read_folder(tmp_path), [np.dstack([grey] * 3), colour], 0)
    luma = np.asarray(Image.fromarray(colour).convert("L"), int)
    assert np.abs(hj.io.read_folder(tmp_path, grey=True)[1] - luma).max() <= 1
    fill(tmp_path, [grey, grey * np.uint16(257)])
    with pytest.raises(ValueError, match=r"0000.png has uint8, .*0001.png has uint16.*eight_bit"):
        hj.io.read_folder(tmp_path)
    assert_close(hj.io.read_folder(tmp_path, eight_bit=True), [grey, grey], 0)


def test_classes(tmp_path, photographs):
    fill(tmp_path, photographs[:3], ["b/1.png", "b/sub/2.png", "a/1.png"])
    images, labels, names, _ = hj.io.read_classes(tmp_path)
    assert (labels.tolist(), names) == ([0, 1, 1], ["a", "b"])
    assert_close(images, list(photographs[[2, 0, 1]]), 0)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match=r"no images in .*empty"):
        hj.io.read_classes(tmp_path)
    fill(tmp_path, photographs[:1], ["loose.png"])
    with pytest.raises(ValueError, match=r"loose\.png is in none"):
        hj.io.read_classes(tmp_path)


def test_nan_names_the_file(tmp_path):
    fill(tmp_path, [np.array([[1, np.nan]])], ["holes.tif"])
    with pytest.raises(ValueError, match=r"holes\.tif: it holds NaN"):
        hj.io.read_folder(tmp_path)
    assert hj.io.read_folder(tmp_path, no_data=np.nan)[0].mask.tolist() == [[False, True]]


def test_a_stream_holds_a_bounded_part_and_cuts_large_images(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(folders, "PART_VALUES", 2**17)
    monkeypatch.setattr(folders, "WHOLE_PIXELS", 2**17)
    monkeypatch.setattr(folders, "WINDOW_SIDE", 200)
    images = [rng.random((256, 256)) for _ in range(30)] + [rng.random((1300, 1100))]
    files = hj.io.open_folder(fill(tmp_path, images, [f"{i:02}.npy" for i in range(31)]))
    tracemalloc.start()
    total = sum(image.sum() for part in files for image in part)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == pytest.approx(sum(image.sum() for image in images))
    assert peak < sum(image.nbytes for image in images) / 4


@pytest.mark.parametrize("magnitude", [None, "root", "log"])
def test_preparation_removes_gain_and_survives_a_file(tmp_path, rng, model, magnitude):
    prepare = hj.io.Preparation(crop=4, magnitude=magnitude, gain=True)
    chip = rng.random((9, 8))
    centre = chip[2:6, 2:6] ** (0.5 if magnitude == "root" else 1)
    unit = centre / np.sqrt(np.mean(centre**2))
    assert_close(prepare(700 * chip), np.log(unit + 1e-3) if magnitude == "log" else unit)
    hj.save(tmp_path / "a", hj.io.Prepared(model, prepare))
    assert hj.load(tmp_path / "a").preparation == prepare


def test_gain_keeps_colour_and_frames_count_towards_the_limit(tmp_path):
    red = hj.io.Preparation(gain=True)(np.ones((2, 2, 3)) * [200, 20, 20])
    assert_close(red[..., 0], 10 * red[..., 1])
    np.save(tmp_path / "a.npy", np.ones((20, 8, 8)))
    with pytest.raises(ValueError, match="limit is 100"):
        hj.io.read_folder(tmp_path, pages="frames", max_pixels=100)
