import csv
import dataclasses
import io
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hipjax as hj
from hipjax.templates import Design, Poses, find, scan
from tests.helpers import assert_close, slow
from tests.io.test_folders import fill


def test_a_scan_equals_the_ratio_of_each_window(mix, rng):
    poses = Poses(scales=(0.8, 1.3), angles=(0, 25))
    mix = dataclasses.replace(mix, design=Design((14, 14), poses), inflation=jnp.full((2, 4), 2.0))
    image = rng.normal(size=(21, 150)).astype(np.float32)
    image[:, 70:] += 3000  # Faint detail on a large offset.
    maps = jax.vmap(scan, (None, 0))(mix, image[None])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, (7, 6), "edge"), (14, 14))
    assert_close(maps.log_ratio[0], hj.templates.log_ratio(mix, windows), 1e-3)
    best = hj.templates.posterior(mix, windows).reshape(21, 150, -1).argmax(-1)
    assert (maps.template[0] == best // 4).mean() > 0.99
    assert np.isclose(maps.angle[0], poses.table()[best % 4, 3]).mean() > 0.99


def scene(truth, rng):
    image = rng.normal(100, 5, (40, 50))
    image[10:16, 30:36] += 200 * truth[0]
    image[25:31, 4:10] += 200 * truth[1]
    return image


def test_find_gives_the_centres(mix, planted, rng):
    found = find(mix, scene(planted[0], rng), 3)
    places = sorted(zip(found.row[:2].tolist(), found.column[:2].tolist(), strict=True))
    np.testing.assert_allclose(places, [(12.5, 32.5), (27.5, 6.5)], atol=0.4)
    assert found.template[0] != found.template[1]
    assert found.log_ratio[1] > 0 > found.log_ratio[2]
    assert scan(mix, np.zeros((40, 50))).log_ratio.max() < 0


@pytest.mark.parametrize("scale", [2, slow(3)])
def test_find_searches_scales(mix, planted, rng, scale):
    image = scene(planted[0], rng).repeat(scale, 0).repeat(scale, 1)
    found = find(mix, image + rng.normal(0, 5, image.shape), 3)
    places = sorted(zip(found.row[:2].tolist(), found.column[:2].tolist(), strict=True))
    np.testing.assert_allclose(places, scale * np.array([(13, 33), (28, 7)]) - 0.5, atol=scale)
    np.testing.assert_allclose(found.scale[:2], scale, 0.2)


@pytest.mark.slow
def test_commands(hipjax, planted, rng):
    fill(Path("patches"), list(planted[1]), [f"{i}.npy" for i in range(128)])
    fill(Path(), [scene(planted[0], rng).astype(np.uint8)], ["scene.png"])
    learn = ("templates", "learn", "patches", "-o", "t.npz", "--count", 2, "--size", 6)
    assert hipjax(*learn, "--figure", "t.png")[0] == 0
    assert "template mixture" in hipjax("inspect", "t.npz", "-o", "i.png")[1]
    command = ("templates", "find", "t.npz", "scene.png", "--csv", "--overlays", "out")
    rows = list(csv.DictReader(io.StringIO(hipjax(*command)[1])))[:2]
    assert sorted(float(row["x"]) for row in rows) == pytest.approx([6.5, 32.5], abs=0.6)
    assert Path("out/scene.png.overlay.png").exists()
    assert "exists" in hipjax(*command)[2]
    assert "holds a Mixture" in hipjax("score", "t.npz", "scene.png")[2]
    fill(Path("patches"), [np.ones((4, 4))], ["odd.npy"])
    assert "odd.npy is (4, 4)" in hipjax(*learn, "--force")[2]
