"""Small views of an image at any place and scale, and the features that terminals read in them.

Places are in pixels from the image's top left corner, so the first pixel's centre is (0.5, 0.5).
"""

import functools
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax.batch import as_array, grid_shape, to_float
from hipjax.numerics import divide, on_host
from hipjax.poses import downconvert

Features: TypeAlias = Literal["pixels", "edges"]

FAINT = 1e-3
"""Differences below this share of the image's range count as none."""


class Grid(NamedTuple):
    """Features come as `channels` for each cell of `cell` pixels, and need a `margin` of pixels."""

    cell: int
    channels: int
    margin: int


GRIDS = {"pixels": Grid(1, 1, 0), "edges": Grid(2, 8, 2)}


class Atlas(NamedTuple):
    """An image and its reductions by each power of two, one below the other in `pixels`.

    Each row of `sheets` has a reduction's first row, its height and its width.
    """

    pixels: Array
    sheets: Array


def as_grey(image: Any, name: str = "image") -> Any:
    image = as_array(image)
    if len(grid_shape(image.shape, None, name)) != 2:
        raise ValueError(f"{name}: expected one grey image [H, W], got {image.shape}")
    if (known := on_host(image)) is not None and not np.isfinite(known).all():
        raise ValueError(f"{name}: it holds NaN or infinity")
    return image


@jax.jit
def atlas_of(image: Array) -> Atlas:
    image = to_float(image)
    # A few hot or no-data pixels must not set the range.
    some = image[:: 1 + len(image) // 32, :: 1 + image.shape[1] // 32]
    low, high = jnp.quantile(some, np.array([0.005, 0.995], image.dtype))
    span = jnp.where(high > low, high - low, image.max() - image.min())
    sheets = [jnp.clip(divide(image - low, span), -100, 100)]
    while min(sheets[-1].shape) >= 16:
        sheets.append(downconvert(sheets[-1], 2))
    shapes = np.array([sheet.shape for sheet in sheets], np.int32)
    wide = [jnp.pad(x, [(0, 0), (0, image.shape[1] - x.shape[1])]) for x in sheets]
    tops = np.cumsum(shapes[:, 0], dtype=np.int32) - shapes[:, 0]
    return Atlas(jnp.concatenate(wide), jnp.asarray(np.column_stack([tops, shapes])))


@functools.partial(jax.jit, static_argnames=("features", "cells"))
def views(
    atlas: Atlas, centres: Array, scales: Array, features: Features, cells: tuple[int, int]
) -> Array:
    """`[N, h, w]`: the pixels from which `cells` of features come. Edges are repeated.

    `scales` says how many of the image's pixels one of a view's spans.
    """
    cell, _, margin = GRIDS[features]
    shape = tuple(cell * n + 2 * margin for n in cells)

    def one(centre: Array, scale: Array) -> Array:
        # A sheet that is up to twice too fine, so that the last reduction can be antialiased.
        number = jnp.clip(jnp.floor(jnp.log2(scale) + 1e-4), 0, len(atlas.sheets) - 1)
        top, *lengths = atlas.sheets[number.astype(jnp.int32)]
        centre, scale = centre / 2**number, scale / 2**number
        corner = jnp.floor(centre).astype(jnp.int32) - np.array(shape, np.int32) - 2
        rows, columns = (
            jnp.clip(start + jnp.arange(2 * n + 5, dtype=jnp.int32), 0, length - 1)
            for start, n, length in zip(corner, shape, lengths, strict=True)
        )
        region = atlas.pixels.at[top + rows[:, None], columns[None]].get(mode="promise_in_bounds")
        shift = np.array(shape, scale.dtype) / 2 - (centre - corner.astype(scale.dtype)) / scale
        return jax.image.scale_and_translate(
            region, shape, (0, 1), jnp.full(2, 1 / scale), shift, "linear"
        )

    return jax.vmap(one)(*(x.astype(atlas.pixels.dtype) for x in (centres, scales)))


def features_of(view: Array, features: Features) -> Array:
    """`[channels, rows, columns]`. Correlations with them do not depend on brightness or contrast.

    "edges" are the roots of the gradient's strength in eight directions, pooled over 4x4 pixels.
    """
    if features == "pixels":
        return FAINT / 8 * jnp.round((view - view[:1, :1]) * (8 / FAINT))[None]
    down, across = view[2:, 1:-1] - view[:-2, 1:-1], view[1:-1, 2:] - view[1:-1, :-2]
    angles = np.arange(8)[:, None, None] * np.pi / 4
    sines, cosines = (f(angles).astype(view.dtype) for f in (np.sin, np.cos))
    size = jnp.sqrt(down**2 + across**2)[None]
    planes = jax.nn.relu(sines * down[None] + cosines * across[None] - 0.7 * size - FAINT)
    for axis in (1, 2):
        end = planes.shape[axis] - 3
        taps = [lax.slice_in_dim(planes, n, end + n, 2, axis) for n in range(4)]
        planes = taps[0] + taps[3] + 2 * (taps[1] + taps[2])
    return jnp.sqrt(planes)
