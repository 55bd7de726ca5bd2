"""Small views of an image at any place and scale, and the features that terminals read in them.

Places are in pixels from the image's top left corner, so the first pixel's centre is (0.5, 0.5).
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.compiling import program
from hipjax._core.numerics import divide, pad_to, root
from hipjax._core.poses import downconvert
from hipjax.data import buckets, engine
from hipjax.data.batch import within
from hipjax.data.inputs import Field, ImageLike, Images, prepare
from hipjax.data.shapes import one_image

type FeatureKind = Literal["pixels", "edges"]

FAINT = 1e-3
"""Differences below this share of the image's range count as none."""


class Grid(NamedTuple):
    """Features come as `channels` for each cell of `cell` pixels, and need a `margin` of pixels."""

    cell: int
    channels: int
    margin: int


GRIDS = {"pixels": Grid(1, 1, 0), "edges": Grid(2, 8, 2)}


class Mipmap(NamedTuple):
    """An image and its reductions by each power of two, one below the other in `pixels`.

    Each row of `sheets` has a reduction's first row, its height and its width, up to the `last`.
    `pixels` has one plane, and a second with the share of missing pixels if there are any.
    """

    pixels: Array
    sheets: Array
    last: Array


def as_grey(image: ImageLike, missing: Field = None, name: str = "image") -> Images:
    prepared = prepare(image, None, missing=missing, name=name, finite=True)
    one_image(prepared.leading + prepared.shapes[0], None, name)
    return prepared


def mipmap_of(image: Images) -> Mipmap:
    pixels, _, missing, _ = engine.one_padded(image, lambda *size: buckets.holding(size))
    return _mipmap(pixels, missing, np.array(image.shapes[0], np.int32))


@program()
def _mipmap(image: Array, missing: Array | None, size: Array) -> Mipmap:
    seen = within(image.shape, size) if missing is None else within(image.shape, size) & ~missing
    values = jnp.where(seen, lax.stop_gradient(image), jnp.nan)
    # A few hot pixels must not set the range.
    rows, columns = jnp.arange(32, dtype=size.dtype)[None] * (1 + size // 32)[:, None]
    some = values.at[rows[:, None], columns[None]].get(mode="fill")
    low, high = jnp.nan_to_num(jnp.nanquantile(some, np.array([0.005, 0.995], image.dtype)))
    span = jnp.where(high > low, high - low, jnp.nanmax(values) - jnp.nanmin(values))
    planes = [jnp.clip(divide(jnp.where(seen, image - low, 0), span), -100, 100)]
    sheets = [jnp.stack(planes + ([] if missing is None else [missing.astype(image.dtype)]))]
    while min(sheets[-1].shape[1:]) >= 16:
        sheets.append(downconvert(sheets[-1], 2))
    tops = np.cumsum([0] + [x.shape[1] for x in sheets[:-1]], dtype=np.int32)
    sizes = size[None] >> jnp.arange(len(sheets), dtype=size.dtype)[:, None]
    wide = jnp.concatenate([pad_to(x, image.shape[1:]) for x in sheets], 1)
    return Mipmap(wide, jnp.column_stack([tops, sizes]), (sizes.min(1) >= 16).sum())


@program(3, 4)
def views(
    mipmap: Mipmap, centres: Array, scales: Array, features: FeatureKind, cells: tuple[int, ...]
) -> Array:
    """`[N, planes, h, w]`: the pixels from which `cells` of features come. Edges are repeated.

    `scales` says how many of the image's pixels one of a view's spans.
    """
    cell, _, margin = GRIDS[features]
    shape = tuple(cell * n + 2 * margin for n in cells)

    def one(centre: Array, scale: Array) -> Array:
        # A sheet that is up to twice too fine, so that the last reduction can be antialiased.
        number = jnp.clip(jnp.floor(jnp.log2(scale) + 1e-4), 0, mipmap.last.astype(scale.dtype))
        top, *lengths = mipmap.sheets[number.astype(jnp.int32)]
        centre, scale = centre / 2**number, scale / 2**number
        corner = jnp.floor(centre).astype(jnp.int32) - np.array(shape, np.int32) - 2
        rows, columns = (
            jnp.clip(start + jnp.arange(2 * n + 5, dtype=jnp.int32), 0, length - 1)
            for start, n, length in zip(corner, shape, lengths, strict=True)
        )
        region = mipmap.pixels.at[:, top + rows[:, None], columns[None]].get(
            mode="promise_in_bounds"
        )
        shift = np.array(shape, scale.dtype) / 2 - (centre - corner.astype(scale.dtype)) / scale
        return jax.image.scale_and_translate(
            region, (len(region), *shape), (1, 2), jnp.full(2, 1 / scale), shift, "linear"
        )

    return jax.vmap(one)(*(x.astype(mipmap.pixels.dtype) for x in (centres, scales)))


def features_of(view: Array, features: FeatureKind) -> Array:
    """`[channels, rows, columns]`. Correlations with them do not depend on brightness or contrast.

    "edges" are the roots of the gradient's strength in eight directions, pooled over 4x4 pixels.
    """
    if features == "pixels":
        return FAINT / 8 * jnp.round((view - view[:1, :1]) * (8 / FAINT))[None]
    down, across = view[2:, 1:-1] - view[:-2, 1:-1], view[1:-1, 2:] - view[1:-1, :-2]
    angles = np.arange(8)[:, None, None] * np.pi / 4
    sines, cosines = (f(angles).astype(view.dtype) for f in (np.sin, np.cos))
    size = root(down**2 + across**2)[None]
    planes = jax.nn.relu(sines * down[None] + cosines * across[None] - 0.7 * size - FAINT)
    for axis in (1, 2):
        end = planes.shape[axis] - 3
        taps = [lax.slice_in_dim(planes, n, end + n, 2, axis) for n in range(4)]
        planes = taps[0] + taps[3] + 2 * (taps[1] + taps[2])
    return root(planes)
