"""From pixels to what the model explains: a pyramid, and which of its values count."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hipjax import lifting, pyramid
from hipjax.batch import Batch
from hipjax.hip.model import Model


class Level(NamedTuple):
    """One pyramid level of a batch, in standardised units.

    Attributes:
        coarse: `[N, channels, h + 2 radius, w + 2 radius]`, the coarser image with its true edges
            repeated: the source of contexts.
        details: `[N, 3 channels, h, w]`.
        present: `[N, 3 or 1, h, w]`, the bands that exist and depend on no missing pixel.
        real: `[N, 1, h, w]`, the sites that are not padding.
    """

    coarse: Array
    details: Array
    present: Array
    real: Array


class Analysis(NamedTuple):
    """A batch's levels, finest first, and its coarsest image `[N, channels, h, w]`, masked."""

    levels: list[Level]
    coarsest: Array
    coarsest_present: Array
    log_det: Array


def analyse(model: Model, flat: Batch) -> Analysis:
    config, wavelet = model.config, lifting.resolve(model.config.pyramid)
    # Centring comes first, so that float32 keeps faint structure on a large offset.
    image = flat.images.astype(model.dtype) - model.offset[None, :, None, None]
    image *= (1 / model.scale)[None, :, None, None]
    sizes = None if flat.sizes is None else flat.sizes[:, None]
    spoiled = None if flat.missing is None else flat.missing[:, None]
    levels, log_dets = [], []
    for _ in range(config.levels):
        shape, coarse_sizes = (len(image), 1, *image.shape[-2:]), pyramid.level_sizes(sizes, 1)
        image, details, log_det = pyramid.split(image, wavelet, sizes)
        present = pyramid.present(shape, sizes)[:, 0]
        if sizes is None and shape[-2] % 2 == shape[-1] % 2 == 0:
            present = present[:, :1]  # The bands agree, and moments cost less for one group.
        if spoiled is not None:
            coarse, bands, _ = pyramid.split(spoiled.astype(model.dtype), wavelet.reach(), sizes)
            spoiled = coarse > 0
            in_context = _dilate(spoiled, config.radius)
            present &= ~(in_context | (bands > 0).any(2))
        real = _real(present[:, :1].shape, coarse_sizes)
        by_band = lax.collapse(details.swapaxes(1, 2), 1, 3)
        levels.append(Level(with_edges(image, config.radius, coarse_sizes), by_band, present, real))
        log_dets.append(log_det.sum(1))
        sizes = coarse_sizes
    return Analysis(
        levels, image, real if spoiled is None else real & ~spoiled, jnp.stack(log_dets).sum(0)
    )


def with_edges(image: Array, radius: int, sizes: Array | None = None) -> Array:
    """`[..., h, w]` with a margin of `radius` that repeats its true edges."""
    for axis, length in zip((-2, -1), pyramid.lengths(image.shape, sizes), strict=True):
        image = lifting.extend(image, length, radius, radius, axis)
    return image


def _real(shape: tuple[int, ...], sizes: Array | None) -> Array:
    height, width = pyramid.lengths(shape, sizes)
    return lifting.crop(lifting.crop(jnp.ones(shape, bool), height, -2), width, -1)


def _dilate(mask: Array, radius: int) -> Array:
    side = 2 * radius + 1
    return lax.reduce_window(mask, False, lax.bitwise_or, (1, 1, side, side), (1, 1, 1, 1), "SAME")
