import csv
import functools
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from skimage import data

import hipjax as hj
from examples import (
    blackjax_prior,
    convolutional_emission,
    dilemma,
    equinox_loss,
    faces,
    finding,
    plates,
    rendering,
    slides,
)


@pytest.fixture(autouse=True)
def _usual_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.slow
def test_a_network_learns_through_the_tree():
    """In a process of its own, since with the tests' quick compiler it would take minutes."""
    command = [sys.executable, convolutional_emission.__file__]
    text = subprocess.check_output(
        command, env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}, text=True
    )
    before, after = map(float, re.findall(r"\d\.\d+", text))
    assert after < min(before - 0.4, 4.05)


@pytest.mark.slow
def test_the_prior_teaches_an_equinox_network_to_denoise():
    noisy, denoised = equinox_loss.main(hj.pretrained("natural-grey"), steps=60)
    assert denoised < 0.8 * noisy


@pytest.mark.slow
def test_a_blackjax_chain_moves_towards_the_clean_image():
    accepted, noisy, mean = blackjax_prior.main(hj.pretrained("natural-grey"), steps=600)
    assert accepted > 0.3
    assert mean < 0.9 * noisy


@pytest.fixture
def folder(tmp_path, rng):
    """Made-up data, laid out as the real data is."""
    for name in ("faces", "plates", "bsds500/train"):
        (tmp_path / name).mkdir(parents=True)
    hj.io.write(tmp_path / "bsds500" / "train" / "a.png", data.camera()[:160, 150:400])
    np.savez(tmp_path / "faces" / "cbcl19.npz", train_faces=rng.integers(0, 255, (2, 19, 19), "u1"))
    made = [rendering.plate(rng) for _ in range(3)]
    crops = [np.asarray(picture.resize((128, 64))) for picture, *_ in made]
    np.savez(tmp_path / "plates" / "us_crops.npz", images=crops, text=[x[1] for x in made])
    images = rng.normal(100, 9, (12, 96, 96))
    for part in np.s_[33:39, 26:37], np.s_[33:39, 58:69], np.s_[46:58, 46:50], np.s_[68:72, 36:60]:
        images[:, *part] = 20
    places = {
        "eyes": [[(31, 35), (63, 35)]] * 12,
        "nose": [(48, 55)] * 12,
        "mouth": [(48, 70)] * 12,
    }
    people = {"person": np.arange(12), "is_test": np.zeros(12, bool)}
    np.savez(
        tmp_path / "faces" / "landmarks96.npz", images=images.astype(np.uint8), **places, **people
    )
    return tmp_path


@pytest.mark.slow
def test_the_slides_figures_are_drawn_from_a_data_folder(folder, rng):
    assert slides.Faces(folder).patches(rng, "right", (4, 8)).max() == 20
    slides.main(folder, folder, [slides.eyes])
    assert hj.io.read(folder / "slides-eyes.png").std() > 10


@pytest.mark.slow
def test_the_perturbed_prior_halves_the_backbones_false_alarms():
    alarms = dilemma.main(scenes=60)
    assert alarms["perturbed"] <= alarms["backbone"] / 2 < alarms["parts alone"] / 2


@pytest.mark.parametrize(("example", "size"), [(faces, {"copies": 2}), (plates, {"count": 80})])
@pytest.mark.slow
def test_an_application_trains_once_and_prints_rows(example, size, folder, capsys, monkeypatch):
    monkeypatch.setitem(example.SEARCH, "windows", 3)
    monkeypatch.setitem(example.SEARCH, "candidates", 32)
    train = functools.partial(example.train, **size, rounds=1, tiles=10, updates=40)
    find = functools.partial(example.find, threshold=-np.inf)
    with np.load(folder / "faces" / "landmarks96.npz") as known:
        plate = rendering.plate(np.random.default_rng(5), "AB123CD")[0]
        thing = known["images"][0] if example is faces else np.asarray(plate.reduce(2))
    clutter = data.camera()[300:460, 200:450]
    scene, (height, width) = clutter.copy(), thing.shape
    scene[40 : 40 + height, 50 : 50 + width] = thing
    hj.io.write(folder / "=1+1.png", scene)
    monkeypatch.chdir(folder)
    arguments = ["--data", ".", "--model", "kept.npz", "=1+1.png"]
    assert finding.main("", "", train, find, example.COLUMNS, arguments) == 0
    first = capsys.readouterr().out
    assert finding.main("", "", None, find, example.COLUMNS, [*arguments, "absent.png"]) == 1
    assert capsys.readouterr().out == first
    header, row, *_ = csv.reader(first.splitlines())
    assert header == ["file", "x", "y", "width", "height", *["text"] * (example is plates)]
    assert row[0] == "./=1+1.png"
    # So little training sets no useful threshold. But the best find must be the thing itself.
    x, y, wide, tall = map(float, row[1:5])
    np.testing.assert_allclose(
        (x + wide / 2, y + tall / 2), (50 + width / 2, 40 + height / 2), atol=width / 4
    )
    best = [
        max(x["log_odds"] for x in find(hj.load("kept.npz"), image)) for image in (scene, clutter)
    ]
    assert best[0] > best[1]
    if example is plates:
        narrow = plates.of_format(hj.load("kept.npz"), "LDDL")
        found = [row["text"] for row in find(narrow, scene)]
        assert found
        assert all(text[1:3].isdigit() and text[::3].isalpha() for text in found)
