import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import hipjax as hj
from hipjax.templates import Poses, nulls

POSES = Poses(range(-1, 3), range(-1, 3))


@pytest.fixture(scope="session")
def planted(key):
    """Two patterns of 6 x 6, and 128 natural patches of 9 x 9 that each hold one."""
    rng = np.random.default_rng(0)
    truth = ndimage.gaussian_filter(rng.normal(size=(2, 6, 6)), (0, 0.6, 0.6))
    truth -= truth.mean((1, 2), keepdims=True)
    truth /= np.linalg.norm(truth, axis=(1, 2), keepdims=True)
    patches = nulls.natural(key, [data.camera()], (9, 9), 128).astype(np.float32)
    for patch, (y, x) in zip(patches, rng.integers(4, size=(128, 2)), strict=True):
        patch[y : y + 6, x : x + 6] = rng.normal(patch.mean(), 6, (6, 6)) + 150 * rng.choice(truth)
    return truth, patches


@pytest.fixture(scope="session")
def mix(key, planted):
    return hj.templates.fit(key, planted[1], 2, (6, 6), poses=POSES, steps=6)[0]


@pytest.fixture(scope="session")
def white(key, planted):
    return hj.templates.fit(key, planted[1], 2, (6, 6), "white", poses=POSES, steps=6)[0]
