"""Smoothing."""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.numerics import contract, divide, to_float

BLOCK = 32
"""Pixels along an axis that one banded matrix blurs."""


def blur(images: Array, sigma: float, mode: Literal["clip", "fill"] = "clip") -> Array:
    """A Gaussian blur of `sigma` pixels on the last two axes. Edges repeat, or "fill" with zeros.

    It is a matrix product on overlapping blocks: a sum of shifted copies is several times as slow,
    to compile and to run.
    """
    if not (reach := math.ceil(2.5 * sigma)):
        return images
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    for _ in range(2):  # Each turn blurs the last axis but one, and makes it the last.
        lines = jnp.moveaxis(to_float(images), -2, 0)
        size = min(BLOCK, len(lines))
        band = np.stack([np.pad(taps / taps.sum(), (n, size - 1 - n)) for n in range(size)])
        index = np.arange(-reach, size + reach)[:, None] + np.arange(0, len(lines), size)
        windows = lines.at[index].get(mode=mode, fill_value=0, wrap_negative_indices=False)
        blocks = contract("ij,jb...->bi...", band.astype(lines.dtype), windows)
        images = jnp.moveaxis(lax.collapse(blocks, 0, 2)[: len(lines)], 0, -1)
    return images


def weighted_blur(images: Array, weights: Array, sigma: float) -> Array:
    """Normalised convolution. Nothing beyond the edge counts, so padding changes nothing."""
    return divide(blur(images * weights, sigma, "fill"), blur(weights, sigma, "fill"))
