import numpy as np
import pytest
import tifffile

import hipjax as hj
from tests.io.test_reading import assert_same, noise

KEYS = (1, 1, 0, 2, 1025, 0, 1, 1, 3072, 0, 1, 32633)


@pytest.mark.parametrize(
    ("suffix", "dtype", "shape"),
    [
        *[("png", t, s) for t in ("uint8", "uint16") for s in [(9, 14), (9, 14, 3)]],
        *[("TIF", t, s) for t in ("int16", "float32") for s in [(9, 14), (9, 14, 3), (9, 14, 4)]],
        ("pgm", "uint16", (9, 14)),
        ("ppm", "uint8", (9, 14, 3)),
        ("bmp", "uint8", (9, 14, 3)),
        ("webp", "uint8", (9, 14)),
        ("npy", "float64", (9, 14, 3)),
    ],
)
def test_round_trip(tmp_path, rng, suffix, dtype, shape):
    path, image = tmp_path / f"a.{suffix}", noise(rng, shape, dtype)
    hj.io.write(path, image)
    assert_same(hj.io.read(path), image)
    if suffix in ("png", "TIF", "webp"):
        hole = rng.random(shape[:2]) < 0.3
        hj.io.write(path, np.ma.array(image, mask=np.broadcast_to(hole.T, shape[::-1]).T))
        assert_same(hj.io.read(path), image, hole)


def test_floats_take_the_sources_depth(tmp_path):
    hj.io.write(tmp_path / "in.png", np.zeros((1, 3), np.uint16))
    hj.io.write(tmp_path / "out.png", np.array([[-3.0, 999.6, 7e4]]), like=tmp_path / "in.png")
    assert_same(hj.io.read(tmp_path / "out.png"), np.array([[0, 1000, 65535]], np.uint16))


def test_what_would_lose_data_is_refused(tmp_path):
    deep = np.ones((4, 4), np.uint16)
    for name, image, message in [
        ("a.jpg", deep, "cannot hold uint16"),
        ("a.png", deep / 2, "cannot hold float64"),
        ("a.png", np.dstack([deep] * 4), "cannot hold 4 bands"),
        ("a.npy", np.ma.masked_equal(np.eye(4), 1), "cannot hold missing"),
        ("a.xyz", deep, "ends in .png"),
    ]:
        with pytest.raises(ValueError, match=message):
            hj.io.write(tmp_path / name, image)
    with pytest.raises(ValueError, match="do not all fit in uint8"):
        hj.io.write(tmp_path / "a.png", 300 * deep, dtype="uint8")
    assert not list(tmp_path.iterdir())


def test_georeferencing_follows_windows_and_resampling(tmp_path, rng):
    source, path = tmp_path / "in.tif", tmp_path / "out.tif"
    image = rng.integers(1, 999, (20, 30)).astype(np.int16)
    image[2, 3] = -9999
    tags = [(33550, "d", 3, (10, 20, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
    tags += [(34735, "H", len(KEYS), KEYS), (42113, "s", 0, "-9999")]
    tifffile.imwrite(source, image, extratags=tags, resolution=(40, 50), resolutionunit=3)

    def placement():
        with tifffile.TiffFile(path) as tiff:
            geo, page = tiff.geotiff_metadata, tiff.pages.first
        (dx, dy, _), (i, j, _, x, y, _) = geo["ModelPixelScale"], geo["ModelTiepoint"]
        assert (geo["ProjectedCSTypeGeoKey"], page.resolutionunit, page.nodata) == (32633, 3, -9999)
        return x - i * dx, y + j * dy, dx, dy, *page.resolution

    hj.io.write(path, hj.io.read(source) * 1.0, like=source)
    np.testing.assert_array_equal(tifffile.imread(path), image, strict=True)
    assert placement() == (5e5, 4e6, 10, 20, 40, 50)
    hj.io.write(path, np.ones((10, 20)), like=source, window=np.s_[5:10, 3:13])
    assert placement() == (5e5 + 30, 4e6 - 100, 5, 10, 80, 100)


def test_a_true_pixel_never_becomes_no_data(tmp_path):
    source, path = tmp_path / "in.tif", tmp_path / "out.tif"
    tifffile.imwrite(source, np.ones((2, 2), np.uint8), extratags=[(42113, "s", 0, "0")])
    hole = np.eye(2, dtype=bool)
    hj.io.write(path, np.ma.array([[5, -0.2], [3, 5]], mask=hole), like=source)
    assert_same(hj.io.read(path), np.array([[0, 0], [3, 0]], np.uint8), hole)


def test_microscope_pixel_sizes_are_kept(tmp_path):
    source, path, image = tmp_path / "in.tif", tmp_path / "out.tif", np.ones((4, 4), np.uint16)
    tifffile.imwrite(source, image, imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    hj.io.write(path, image, like=source)
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.imagej_metadata["unit"], tiff.pages.first.resolution) == ("um", (4, 4))
    tifffile.imwrite(source, image, ome=True, metadata={"PhysicalSizeX": 0.5})
    hj.io.write(path, np.ones((8, 8)), like=source)
    with tifffile.TiffFile(path) as tiff:
        assert 'PhysicalSizeX="0.25"' in tiff.ome_metadata
