"""Invertible image pyramids, on any height and width.

A level of `H x W` splits into a coarse image and three detail bands, each `ceil(H/2) x ceil(W/2)`.
The bands hold differences along rows, along columns, and along both. On an odd edge some details
do not exist: they are zero, and `present` says which.

>>> import jax.numpy as jnp
>>> image = jnp.arange(15.0).reshape(3, 5)
>>> pyramid, log_det = decompose(image, levels=2, lifting="cdf53")
>>> [d.shape for d in pyramid.details], pyramid.coarsest.shape
([(3, 2, 3), (3, 1, 2)], (1, 2))
>>> bool(jnp.allclose(reconstruct(pyramid, image.shape, "cdf53"), image))
True
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax import lifting as lift
from hipjax.batch import as_array, as_sizes, to_float
from hipjax.lifting import CDF53, CDF97, GAUSSIAN, HAAR, Length, Lifting, Step
from hipjax.numerics import ceil_div

__all__ = [
    "BANDS",
    "CDF53",
    "CDF97",
    "GAUSSIAN",
    "HAAR",
    "Lifting",
    "Pyramid",
    "Step",
    "decompose",
    "level_shape",
    "merge",
    "present",
    "reconstruct",
    "split",
]

BANDS = 3


class Pyramid(NamedTuple):
    """`details`, finest first, are `[..., 3, h, w(, C)]`; `coarsest` is `[..., h, w(, C)]`."""

    details: tuple[Array, ...]
    coarsest: Array


def decompose(
    images: ArrayLike,
    levels: int,
    lifting: Lifting | str = HAAR,
    *,
    sizes: ArrayLike | None = None,
    channel_axis: bool = False,
) -> tuple[Pyramid, Array]:
    """The pyramid of `[..., H, W]` images and the log-determinant `[...]` of the map to it.

    Args:
        images: with `channel_axis`, `[..., H, W, C]`; each channel is transformed alone.
        levels: how many times to split.
        lifting: a `Lifting`, or "haar", "gaussian", "cdf53" or "cdf97".
        sizes: `[..., 2]`, the true heights and widths of padded images.
    """
    coarse = to_float(as_array(images))
    if coarse.ndim < 2 + channel_axis:
        raise ValueError(f"images: expected [..., H, W{', C' * channel_axis}], got {coarse.shape}")
    if levels < 1:
        raise ValueError(f"levels: expected at least 1, got {levels}")
    true_sizes = as_sizes(sizes, coarse.shape[: coarse.ndim - channel_axis])
    if channel_axis:
        coarse = jnp.moveaxis(coarse, -1, 0)
    details, log_dets = [], []
    for level in range(levels):
        coarse, bands, log_det = split(coarse, lifting, level_sizes(true_sizes, level))
        details.append(jnp.moveaxis(bands, 0, -1) if channel_axis else bands)
        log_dets.append(log_det.sum(0) if channel_axis else log_det)
    coarsest = jnp.moveaxis(coarse, 0, -1) if channel_axis else coarse
    return Pyramid(tuple(details), coarsest), jnp.stack(log_dets).sum(0)


def reconstruct(
    pyramid: Pyramid,
    shape: tuple[int, ...],
    lifting: Lifting | str = HAAR,
    *,
    sizes: ArrayLike | None = None,
    channel_axis: bool = False,
) -> Array:
    """Undo `decompose`, given the images' `(H, W)`. Padding comes back as zeros."""
    if len(shape) != 2:
        raise ValueError(f"shape: expected (H, W), got {shape}")
    image = jnp.moveaxis(pyramid.coarsest, -1, 0) if channel_axis else pyramid.coarsest
    true_sizes = as_sizes(sizes, (*image.shape[channel_axis:-2], *shape))
    for level, bands in reversed(list(enumerate(pyramid.details))):
        bands = jnp.moveaxis(bands, -1, 0) if channel_axis else bands
        image = merge(
            image, bands, level_shape(shape, level), lifting, level_sizes(true_sizes, level)
        )
    return jnp.moveaxis(image, 0, -1) if channel_axis else image


def split(
    image: Array, lifting: Lifting | str = HAAR, sizes: Array | None = None
) -> tuple[Array, Array, Array]:
    """One level: `[..., H, W]` to `[..., h, w]`, details `[..., 3, h, w]` and log-determinant."""
    lifting = lift.resolve(lifting)
    height, width = lengths(image.shape, sizes)
    image = lift.crop(lift.crop(image, height, -2), width, -1)
    low, high = lift.forward(image, lifting, height, -2)
    coarse, across = lift.forward(low, lifting, width, -1)
    down, diagonal = lift.forward(high, lifting, width, -1)
    log_det = sum(
        jnp.asarray(lines, image.dtype) * lift.log_det(lifting, length).astype(image.dtype)
        for lines, length in [(width, height), (height, width)]
    )
    log_det = jnp.broadcast_to(log_det, (*image.shape[:-2], 1, 1))[..., 0, 0]
    return coarse, jnp.stack([across, down, diagonal], -3), log_det


def merge(
    coarse: Array,
    details: Array,
    shape: tuple[int, ...],
    lifting: Lifting | str = HAAR,
    sizes: Array | None = None,
) -> Array:
    """Undo `split`, given the image's `(H, W)`."""
    lifting = lift.resolve(lifting)
    expected = (*coarse.shape[:-2], BANDS, *level_shape(shape, 1))
    if details.shape != expected or coarse.shape[-2:] != expected[-2:]:
        raise ValueError(
            f"details: expected {expected} for an image of {tuple(shape)}, "
            f"got {details.shape} with a coarse image of {coarse.shape}"
        )
    height, width = lengths((*coarse.shape[:-2], *shape), sizes)
    across, down, diagonal = jnp.unstack(details, axis=-3)
    low = lift.inverse(coarse, across, lifting, width, -1)
    high = lift.inverse(down, diagonal, lifting, width, -1)
    return lift.inverse(low, high, lifting, height, -2)[..., : shape[0], : shape[1]]


def present(shape: tuple[int, ...], sizes: Array | None = None) -> Array:
    """Which details of a `[..., H, W]` image exist, as booleans `[..., 3, h, w]`."""
    height, width = lengths(shape, sizes)
    grid = (*shape[:-2], *level_shape(shape, 1))
    top, left = (2 * lax.broadcasted_iota(jnp.int32, grid, len(grid) - a) for a in (2, 1))
    bands = [(0, 1), (1, 0), (1, 1)]
    return jnp.stack([(top + dy < height) & (left + dx < width) for dy, dx in bands], -3)


def level_shape(shape: tuple[int, ...], level: int) -> tuple[int, int]:
    """Height and width of a `[..., H, W]` image after `level` splits."""
    return ceil_div(shape[-2], 2**level), ceil_div(shape[-1], 2**level)


def level_sizes(sizes: Array | None, level: int) -> Array | None:
    return None if sizes is None else ceil_div(jnp.asarray(sizes), 2**level)


def lengths(shape: tuple[int, ...], sizes: Array | None) -> tuple[Length, Length]:
    """True height and width, in the form that broadcasts against a `[..., H, W]` array."""
    if sizes is None:
        return shape[-2], shape[-1]
    sizes = jnp.broadcast_to(sizes.astype(jnp.int32), (*shape[:-2], 2))
    return sizes[..., 0, None, None], sizes[..., 1, None, None]
