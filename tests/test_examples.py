import jax
import pytest

import hipjax as hj
from examples import blackjax_prior, convolutional_emission, equinox_loss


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
