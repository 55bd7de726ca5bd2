"""Splitting images into levels of details, and merging them again."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from hipjax._core.compiling import program
from hipjax._core.numerics import ceil_div, to_float
from hipjax.data.inputs import Field, ImageLike, as_array, as_sizes
from hipjax.pyramid import lifting as lift
from hipjax.pyramid.lifting import HAAR, Length, Lifting

BANDS = 3


class Pyramid(NamedTuple):
    """`details`, finest first, are `[..., 3, h, w(, C)]`; `coarsest` is `[..., h, w(, C)]`."""

    details: tuple[Array, ...]
    coarsest: Array


def decompose(
    images: ImageLike,
    levels: int,
    lifting: Lifting | str = HAAR,
    *,
    sizes: Field = None,
    channel_axis: bool = False,
) -> tuple[Pyramid, Array]:
    """The pyramid of `[..., H, W]` images and the log-determinant `[...]` of the map to it.

    Args:
        images: with `channel_axis`, `[..., H, W, C]`; each channel is transformed alone.
        levels: how many times to split.
        lifting: a `Lifting`, or "haar", "gaussian", "cdf53" or "cdf97".
        sizes: `[..., 2]`, the true heights and widths of padded images.
    """
    pixels = as_array(images)
    if pixels.ndim < 2 + channel_axis:
        raise ValueError(f"images: expected [..., H, W{', C' * channel_axis}], got {pixels.shape}")
    if levels < 1:
        raise ValueError(f"levels: expected at least 1, got {levels}")
    sizes = as_sizes(sizes, pixels.shape[: pixels.ndim - channel_axis])
    return _decompose(levels, lift.resolve(lifting), channel_axis, pixels, sizes)


@program(0, 1, 2)
def _decompose(
    levels: int, lifting: Lifting, channel_axis: bool, images: Array, sizes: Array | None
) -> tuple[Pyramid, Array]:
    coarse = to_float(jnp.moveaxis(images, -1, 0) if channel_axis else images)
    details, log_dets = [], []
    for level in range(levels):
        coarse, bands, own = split(coarse, lifting, level_sizes(sizes, level))
        details.append(jnp.moveaxis(bands, 0, -1) if channel_axis else bands)
        log_dets.append(own.sum(0) if channel_axis else own)
    coarsest = jnp.moveaxis(coarse, 0, -1) if channel_axis else coarse
    return Pyramid(tuple(details), coarsest), jnp.stack(log_dets).sum(0)


def reconstruct(
    pyramid: Pyramid,
    shape: tuple[int, ...],
    lifting: Lifting | str = HAAR,
    *,
    sizes: Field = None,
    channel_axis: bool = False,
) -> Array:
    """Undo `decompose`, given the images' `(H, W)`. Padding comes back as zeros."""
    if len(shape) != 2:
        raise ValueError(f"shape: expected (H, W), got {shape}")
    sizes = as_sizes(sizes, (*pyramid.coarsest.shape[: -2 - channel_axis], *shape))
    return _reconstruct(tuple(shape), lift.resolve(lifting), channel_axis, pyramid, sizes)


@program(0, 1, 2)
def _reconstruct(
    shape: tuple[int, ...],
    lifting: Lifting,
    channel_axis: bool,
    pyramid: Pyramid,
    sizes: Array | None,
) -> Array:
    image = jnp.moveaxis(pyramid.coarsest, -1, 0) if channel_axis else pyramid.coarsest
    for level, bands in reversed(list(enumerate(pyramid.details))):
        bands = jnp.moveaxis(bands, -1, 0) if channel_axis else bands
        image = merge(image, bands, level_shape(shape, level), lifting, level_sizes(sizes, level))
    return jnp.moveaxis(image, 0, -1) if channel_axis else image


def split(
    image: Array, lifting: Lifting | str = HAAR, sizes: Array | None = None
) -> tuple[Array, Array, Array]:
    """One level: `[..., H, W]` to `[..., h, w]`, details `[..., 3, h, w]` and log-determinant."""
    lifting = lift.resolve(lifting)
    height, width = lengths(image.shape, sizes)
    image = lift.crop(lift.crop(image, height, -2), width, -1)
    own = jnp.broadcast_to(log_det(lifting, height, width, image.dtype), (*image.shape[:-2], 1, 1))
    return *bands_of(image, lifting, sizes), own[..., 0, 0]


def bands_of(image: Array, lifting: Lifting, sizes: Array | None) -> tuple[Array, Array]:
    """The coarse image and the details, where any padding is known to hold zeros."""
    height, width = lengths(image.shape, sizes)
    low, high = lift.forward(image, lifting, height, -2)
    coarse, across = lift.forward(low, lifting, width, -1)
    down, diagonal = lift.forward(high, lifting, width, -1)
    return coarse, jnp.stack([across, down, diagonal], -3)


def log_det(lifting: Lifting, height: Length, width: Length, dtype: DTypeLike) -> Array:
    """That of `split` on one plane: on each line gains cancel in pairs, leaving any odd one out."""
    odd = [
        jnp.where((n % 2 == 1) & (n > 1), lines, 0)
        for n, lines in [(height, width), (width, height)]
    ]
    return (odd[0] + odd[1]).astype(dtype) * math.log(lifting.gain)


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
