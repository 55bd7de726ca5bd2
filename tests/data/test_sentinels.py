import numpy as np
import pytest

import hipjax as hj
from hipjax.data import sentinels
from hipjax.data.inputs import prepare
from tests.helpers import assert_close


def found(batches, channels=None, **fields):
    prepared = [prepare(x, channels, **fields) for x in batches]
    fences = sentinels.fences(prepared, channels, None)
    masks = (sentinels.marked(x, fences).stacked().missing for x in prepared)
    return None if fences is None else np.concatenate(list(masks))


@pytest.mark.parametrize("seed", range(8))
def test_planted_sentinels_are_found_however_the_images_are_batched(seed):
    rng = np.random.default_rng(seed)
    images, planted = rng.uniform(0, 255, (6, 20, 20, 2)), np.zeros((6, 20, 20), bool)
    for value in ([-9999], [1e30], [-9999, 65535], [-3e38, 3e38])[seed % 4]:
        at = tuple(rng.integers(planted.shape, size=(5, 3)).T)
        images[*at, seed % 2], planted[at] = value, True
    np.testing.assert_array_equal(found(np.split(images, rng.choice([1, 2, 6])), 2), planted)


def test_real_values_are_kept(rng):
    sparse = rng.random((4, 50, 50)) < 0.002
    noise = rng.normal(size=sparse.shape)
    stars = noise + sparse * rng.pareto(1, sparse.shape) * 100
    stars[0, 0, :2] = 1e5, 3e4
    labels = np.where(rng.random(sparse.shape) < 0.05, 255, noise > 0)
    for images in (255 * sparse, stars, labels, np.zeros_like(noise)):
        assert found([images]) is None


def test_a_vast_value_need_not_be_rare_and_hidden_ones_do_not_count(rng):
    images = rng.normal(size=(2, 10, 10))
    images[0, 5:] = -1e30
    np.testing.assert_array_equal(found([images]), images == -1e30)
    for hidden in ({"missing": images < -9}, {"weights": [0, 1]}, {"sizes": [5, 10]}):
        assert found([images], **hidden) is None


@pytest.mark.parametrize("form", [np.asarray, lambda x: lambda: iter([x[:3], x[3:]])])
def test_a_fit_treats_them_as_missing(key, images, config, form):
    spoiled = images.copy()
    spoiled[4, 7, 7] = -9999
    expected = hj.fit(key, images, config, 3, missing=spoiled < -999)
    assert_close(hj.fit(key, form(spoiled), config, 3), expected, 1e-3)
