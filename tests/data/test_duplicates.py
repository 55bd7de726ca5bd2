import imagecodecs
import numpy as np
from skimage import data

from hipjax.data.duplicates import folds_of, groups_of

TILES = list(data.gravel()[:128].reshape(2, 64, 8, 64).swapaxes(1, 2).reshape(16, 64, 64))


def test_copies_stay_together_whatever_their_exposure_noise_or_compression(rng):
    jpeg = imagecodecs.jpeg_decode(imagecodecs.jpeg_encode(TILES[3], 85))
    copies = [TILES[0].copy(), TILES[1] // 2 + 9, TILES[2] + rng.normal(0, 2, (64, 64)), jpeg]
    groups = groups_of(TILES + copies)
    assert len(set(groups[:16])) == 16
    assert groups[16:].tolist() == groups[:4].tolist()
    folds = folds_of(rng, groups, 4)
    assert folds[16:].tolist() == folds[:4].tolist()
    assert np.bincount(folds[:16]).tolist() == [4] * 4


def test_images_that_are_all_alike_are_not_one_group(rng):
    images = [TILES[0] + rng.normal(0, 1, (64, 64)) for _ in range(9)]
    assert len(set(groups_of([*images, images[0]]))) == 9
