import jax
import numpy as np
import pytest

from hipjax import radar
from tests.helpers import assert_close


def test_numpy_and_jit_agree_on_complex_zero_and_huge_chips(rng):
    chips = (rng.normal(size=(3, 7, 6)) + 1j * rng.normal(size=(3, 7, 6))).astype(np.complex64)
    chips *= np.array([1, 0, 1e30], np.float32)[:, None, None]

    def prepare(x):
        x = radar.normalise_gain(radar.root_magnitude(radar.centre_crop(x, (4, 5))))
        return x, radar.log_magnitude(x)

    unit, logs = prepare(chips)
    assert_close(jax.jit(prepare)(chips), (unit, logs))
    assert_close((unit**2).mean((1, 2)), np.array([1, 0, 1.0]))
    assert np.isfinite(logs).all()
    with pytest.raises(ValueError, match="cannot crop 8 x 8 from 7 x 6"):
        radar.centre_crop(chips, 8)


def test_missing_pixels_do_not_set_the_gain():
    chip = np.array([[2.0, np.nan], [2.0, 1e9]])
    found = radar.normalise_gain(chip, missing=np.array([[False, True]] * 2))
    assert found[:, 0].tolist() == [1, 1]
