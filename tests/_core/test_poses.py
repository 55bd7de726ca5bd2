import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from hipjax._core.poses import Poses, lay
from tests.helpers import assert_close


def test_poses_shift_turn_and_scale_as_documented(rng):
    pattern = rng.normal(size=(5, 5)).astype(np.float32)
    laid = lay(jnp.array(pattern[None]), Poses((-1, 2), (1,), (1,), (0, 90)), (10, 9))[:, 0]
    assert_close(laid[0, 1:6, 3:8], pattern)
    assert_close(laid[3, 4:9, 3:8], np.rot90(pattern))
    doubled = lay(jnp.array(pattern[None]), Poses(scales=(2,)), (9, 9))[0, 0]
    assert_close(doubled, ndimage.zoom(pattern, 9 / 5, order=1))


def test_a_fine_pattern_is_shifted_and_then_reduced(rng):
    pattern = rng.normal(size=(8, 8)).astype(np.float32)
    laid = lay(jnp.array(pattern[None]), Poses((0.5,), (0,)), (7, 4), fine=2)[0, 0]
    assert_close(laid[2:5], pattern[1:7].reshape(3, 2, 4, 2).mean((1, 3)))
