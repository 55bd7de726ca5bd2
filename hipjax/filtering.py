"""Smoothing."""

import math

import numpy as np
from jax import Array, lax

from hipjax import lifting


def blur(images: Array, spread: float, axes: tuple[int, ...] = (-2, -1)) -> Array:
    """A Gaussian blur of `spread` pixels, with edges repeated."""
    reach = math.ceil(2.5 * spread)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / max(spread, 1e-3)) ** 2)
    for axis in axes:
        length = images.shape[axis]
        wide = lifting.extend(images, length, reach, reach, axis)
        terms = [
            tap * lax.slice_in_dim(wide, start, start + length, axis=axis)
            for start, tap in enumerate((taps / taps.sum()).tolist())
        ]
        images = sum(terms[1:], terms[0])
    return images
