from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

import hipjax as hj

CLEAN = data.camera()[90:162, 200:284]


def error(path, clean=CLEAN):
    return np.sqrt(np.mean((hj.io.read(path).astype(float) - clean) ** 2))


def test_denoise_keeps_the_depth_and_the_holes(hipjax, rng):
    noisy = np.ma.array(CLEAN * 200.0 + rng.normal(6000, 3000, CLEAN.shape), mask=CLEAN < 8)
    hj.io.write("noisy.png", noisy, dtype="uint16")
    assert hipjax("denoise", "noisy.png", "-o", "out.png")[0] == 0
    assert hj.io.read("out.png").dtype == np.uint16
    np.testing.assert_array_equal(hj.io.read("out.png").mask, noisy.mask)
    assert error("out.png", CLEAN * 200.0 + 6000) < 1700
    assert "--force" in hipjax("denoise", "noisy.png", "-o", "out.png")[2]


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_the_linear_problems(hipjax, rng):
    holes = rng.random(CLEAN.shape) < 0.3
    hj.io.write("holed.png", CLEAN * ~holes), hj.io.write("mask.png", holes)
    hj.io.write("small.png", np.asarray(Image.fromarray(CLEAN).resize((42, 36))))
    hj.io.write("soft.png", ndimage.gaussian_filter(CLEAN, 1.0))
    for n in range(2):
        hj.io.write(f"{n}.png", CLEAN + rng.normal(0, 12, CLEAN.shape), dtype="uint8")
    for name, *rest in (
        ["inpaint", "holed.png", "--mask", "mask.png"],
        ["upscale", "small.png"],
        ["deblur", "soft.png", "--gaussian", 1],
        ["fuse", "0.png", "1.png"],
    ):
        assert hipjax(name, *rest, "-o", f"{name}.png")[0] == 0
        assert error(f"{name}.png") < 8.5
    assert "--mask" in hipjax("inpaint", "soft.png", "-o", "x.png")[2]
    assert "--kernel" in hipjax("deblur", "soft.png", "-o", "x.png")[2]


def test_compress_and_decompress(hipjax):
    hj.io.write("a.png", data.astronaut()[:30, :31] * np.uint16(256))
    assert hipjax("compress", "a.png", "-o", "a.hipz")[0] == 0
    assert hipjax("decompress", "a.hipz", "-o", "b.png")[0] == 0
    np.testing.assert_array_equal(hj.io.read("b.png"), hj.io.read("a.png"), strict=True)
    Path("cut.hipz").write_bytes(Path("a.hipz").read_bytes()[:-9])
    status, _, message = hipjax("decompress", "cut.hipz", "-o", "c.png")
    assert (status, Path("c.png").exists()) == (1, False)
    assert "cut short" in message
    hj.save("denoiser.npz", hj.restore.packaged())
    assert "--prior" in hipjax("compress", "a.png", "-o", "d", "--prior", "denoiser.npz")[2]


@pytest.mark.parametrize("alpha", [0, 254])
def test_compress_loses_no_transparency(hipjax, alpha):
    Image.fromarray(np.dstack([CLEAN, np.where(CLEAN > 99, alpha, 255).astype(np.uint8)])).save(
        "a.png"
    )
    assert "transparency" in hipjax("compress", "a.png", "-o", "a.hipz")[2]
