"""Null patches: what a patch looks like when it holds no template.

Any `[N, H, W]` array of patches serves as a `background`. These functions make the usual ones.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from hipjax.data.inputs import ImageLike, prepare
from hipjax.data.noise import generator
from hipjax.hip.model import Model
from hipjax.hip.sampling import sample

COUNT = 1024


def white(key: Array, shape: tuple[int, ...], count: int = COUNT) -> Array:
    """White noise. Training needs no samples of it, since its law is known exactly."""
    return jax.random.normal(key, (count, *shape))


def natural(
    key: Array, images: Sequence[ImageLike], shape: tuple[int, ...], count: int = COUNT
) -> np.ndarray:
    """Patches from random places in grey images of any sizes, avoiding any masked pixels."""
    fitting = prepare(list(images), None).singles()
    if not fitting or any(np.less(x.shape, shape).any() for x in fitting):
        raise ValueError(f"images: expected one or more grey images [H, W] of at least {shape}")
    random, patches = generator(key), []
    for index in random.integers(len(fitting), size=20 * count):
        top, left = random.integers(np.subtract(fitting[index].shape, shape) + 1)
        if not np.ma.is_masked(patch := fitting[index][top:, left:][: shape[0], : shape[1]]):
            patches.append(np.ma.getdata(patch))
        if len(patches) == count:
            return np.stack(patches)
    raise ValueError(f"images: too few patches of {shape} are free of missing pixels")


def smooth(
    key: Array, images: Sequence[ImageLike], shape: tuple[int, ...], count: int = COUNT
) -> np.ndarray:
    """The quarter of natural patches whose neighbouring pixels differ least, for their contrast."""
    patches = natural(key, images, shape, 4 * count).astype(np.float32)
    steps = sum(np.square(np.diff(patches, axis=axis)).mean((1, 2)) for axis in (1, 2))
    variance = patches.var((1, 2))
    roughness = np.where(variance > 0, steps / np.where(variance > 0, variance, 1), np.inf)
    return patches[np.argsort(roughness)[:count]]


def from_model(key: Array, model: Model, shape: tuple[int, ...], count: int = COUNT) -> np.ndarray:
    """Patches of a grey HIP model's samples, cut at random so that the trees' edges average out."""
    side = 2 * max(*shape, 2**model.config.depth)
    images = sample(key, model, (max(count // 16, 1), side, side))
    return natural(key, list(np.asarray(images)), shape, count)


@functools.lru_cache(maxsize=4)
def scale_free(height: int, width: int) -> np.ndarray:
    """The default null: Gaussian patches whose power falls with the square of frequency.

    Photographs have that spectrum, and the spectrum is all that training uses of a null.
    """
    random, size = np.random.RandomState(0), 2 * max(height, width)
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
    noise = np.fft.rfft2(random.normal(size=(COUNT // 4, size, size)))
    fields = np.fft.irfft2(noise / np.maximum(frequency, 0.5 / size), (size, size))
    corners = itertools.product((0, size // 2), repeat=2)
    patches = [fields[:, y : y + height, x : x + width] for y, x in corners]
    return np.concatenate(patches, dtype=np.float32)
