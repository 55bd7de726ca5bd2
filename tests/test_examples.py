import jax
import numpy as np
import pytest
from skimage import data

import hipjax as hj
from examples import blackjax_prior, convolutional_emission, equinox_loss, slides


@pytest.fixture(autouse=True)
def _usual_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def test_a_network_learns_through_the_tree():
    before, after = convolutional_emission.main(steps=30)
    assert after < before - 0.1


def test_the_prior_teaches_an_equinox_network_to_denoise():
    noisy, denoised = equinox_loss.main(hj.pretrained("natural-grey"), steps=60)
    assert denoised < 0.8 * noisy


def test_a_blackjax_chain_moves_towards_the_clean_image():
    accepted, noisy, mean = blackjax_prior.main(hj.pretrained("natural-grey"), steps=600)
    assert accepted > 0.3
    assert mean < 0.9 * noisy


def test_the_slides_figures_are_drawn_from_a_data_folder(tmp_path, rng):
    (tmp_path / "faces").mkdir()
    (tmp_path / "bsds500" / "train").mkdir(parents=True)
    hj.io.write(tmp_path / "bsds500" / "train" / "a.png", data.camera())
    images = rng.normal(100, 9, (12, 96, 96))
    images[:, 33:39, 58:69] = 20
    places = {
        "eyes": [[(31, 35), (63, 35)]] * 12,
        "nose": [(48, 55)] * 12,
        "mouth": [(48, 70)] * 12,
    }
    people = {"person": np.arange(12), "is_test": np.zeros(12, bool)}
    np.savez(tmp_path / "faces" / "landmarks96.npz", images=images, **places, **people)
    faces = slides.Faces(tmp_path)
    assert faces.patches(rng, "right", (4, 8)).max() == 20
    slides.main(tmp_path, tmp_path, [slides.eyes])
    assert hj.io.read(tmp_path / "slides-eyes.png").std() > 10
