"""Smoothing, against SciPy."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from hipjax._core.filtering import blur
from tests.helpers import assert_close


@pytest.mark.parametrize(("mode", "theirs"), [("clip", "nearest"), ("fill", "constant")])
@pytest.mark.parametrize(
    ("shape", "std"), [((1, 5), 3.0), ((2, 3, 33, 70), 1.4), ((64, 31), 20.0), ((4, 4), 0.0)]
)
def test_blur_matches_scipy(rng, shape, std, mode, theirs):
    images = np.float32(rng.normal(size=shape))
    radius = math.ceil(2.5 * std)
    expected = ndimage.gaussian_filter(images, std, mode=theirs, radius=radius, axes=(-2, -1))
    assert_close(blur(jnp.asarray(images), std, mode), expected)
