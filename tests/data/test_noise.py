import jax
import numpy as np

import hipjax as hj


def test_noise_is_uniform_and_uncorrelated(key):
    images = np.zeros((2, 200, 200, 3), np.uint8)
    images[1, 0, 0, 0] = 1
    noise = np.asarray(hj.dequantise(key, images, channel_axis=True)) - images
    assert np.abs(noise).max() < 0.5
    counts = np.histogram(noise, 20, (-0.5, 0.5))[0]
    assert np.abs(counts / counts.mean() - 1).max() < 0.04
    other = np.asarray(hj.dequantise(jax.random.key(1), images, channel_axis=True)) - images
    for neighbour in [other, noise.swapaxes(1, 2), *(np.roll(noise, 1, axis) for axis in range(4))]:
        assert abs(np.corrcoef(noise.ravel(), neighbour.ravel())[0, 1]) < 0.012


def test_noise_does_not_depend_on_batch_padding_or_hidden_pixels(key, photographs):
    alone = hj.dequantise(key, photographs[2, :20, :9])
    assert (hj.dequantise(key, photographs, sizes=(20, 9))[2, :20, :9] == alone).all()
