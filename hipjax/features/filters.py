"""Feature maps that need no weights: rectified differences on a Gaussian pyramid.

A difference counts only where all its pixels do, so padding and holes leave no trace.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.filtering import blur, weighted_blur
from hipjax._core.numerics import ceil_div, contract, divide, pad_to, root
from hipjax.data.batch import Planes

STRIDE, SCALES = 8, 4
STRIDES = {"local": [STRIDE, 2 * STRIDE], "texture": [STRIDE]}
MARGIN = 64
"""A cell of `texture` looks no further than this beyond its own pixels."""

DIRECTIONS = (0, 1), (1, 1), (1, 0), (1, -1)
SHADES = np.linspace(-1.5, 1.5, 6)


def local(level: Array, planes: Planes) -> list[Array]:
    """For finding defects: how each cell differs from those around it, and what those are like.

    Each image's exposure is divided out, and only its mean tells of it. `level` is the training
    images' mean, in deviations above zero.
    """
    pixels, weights = _padded(planes)
    own = divide(pixels.sum((2, 3), keepdims=True), weights.sum((2, 3), keepdims=True))
    power = ((own + level) ** 2).mean(1, keepdims=True) + 0.25
    pixels = (pixels - own * weights) * jnp.sqrt(((level**2).mean() + 0.25) / power)
    counted = block_means([weights], STRIDE)
    shade = divide(block_means([pixels], STRIDE), counted)
    energies = root(_energies(pixels, weights, with_shares=False)[0])
    grey = shade.mean(1, keepdims=True)
    steps = [jnp.where(x[:, 1] > 0, x[:, 0] - grey, 0) for x in _neighbours(grey, counted)]
    # A thin scratch changes a cell's extremes far more than its mean or its energies.
    tails = [jnp.maximum(sign * pixels.mean(1, keepdims=True), 0) ** 4 for sign in (1, -1)]
    both = jnp.concatenate(
        [energies, shade, root(divide(block_means(tails, STRIDE), counted)) / 4], 1
    )
    fine = jnp.concatenate([both - weighted_blur(both, counted, 3), *steps], 1)
    sums = (block_means([blur(x, 1.5, "fill")], 2) for x in (both * counted, counted))
    coarse = divide(*sums)
    coarse = jnp.concatenate([coarse, jnp.broadcast_to(own, own.shape[:2] + coarse.shape[2:])], 1)
    return [jnp.moveaxis(x, 1, -1) for x in (fine, coarse)]


def texture(_: Array, planes: Planes) -> list[Array]:
    """For telling textures apart by these maps' means."""
    pixels, weights = _padded(planes)
    energies, shares = _energies(pixels, weights, with_shares=True)
    away = pixels.mean(1, keepdims=True) - SHADES.astype(pixels.dtype)[None, :, None, None]
    shades = block_means([weights / (1 + 4 * away**2) ** 2, pixels], STRIDE)
    shades = divide(shades, block_means([weights], STRIDE))
    found = jnp.log(energies + 0.002), root(energies), shares, shades
    return [jnp.moveaxis(jnp.concatenate(found, 1), 1, -1)]


def _padded(planes: Planes) -> tuple[Array, Array]:
    pixels, observed = planes.pixels, planes.observed
    shape = tuple(2 * STRIDE * ceil_div(n, 2 * STRIDE) for n in pixels.shape[2:])
    weights = pad_to(observed[:, None].astype(pixels.dtype), shape)
    return lax.optimization_barrier((pad_to(pixels, shape) * weights, weights))


def block_means(parts: list[Array], side: int) -> Array:
    """The means of blocks of `[N, planes, H, W]`, joined on the second axis.

    Adding rows first keeps the long loop vectorised on a CPU, and fused with what it adds.
    """
    rows = [x.reshape(*x.shape[:2], -1, side, x.shape[-1]) for x in parts]
    summed = jnp.concatenate([sum(jnp.unstack(x, axis=3)) for x in rows], 1)
    blocks = summed.reshape(*summed.shape[:3], -1, side)
    return contract("npyxs,s->npyx", blocks, jnp.full(side, side**-2, blocks.dtype))


def _energies(pixels: Array, weights: Array, with_shares: bool) -> list[Array]:
    """By cell: the mean of each response and, `with_shares`, of its share of all at its pixel.

    The responses are the slope, ridge and valley of the mean channel, and others' slopes.
    """
    grey, sums = pixels.mean(1, keepdims=True), []
    planes = jnp.concatenate([grey, (pixels - grey)[:, 1:]], 1)
    for scale in range(SCALES):
        if scale:
            both = block_means(
                [blur(jnp.concatenate([planes * weights, weights], 1), 0.7, "fill")], 2
            )
            planes = divide(both[:, :-1], both[:, -1:])
            weights = (block_means([weights], 2) > 0).astype(weights.dtype)
        slopes, bends, valid = _differences(planes, weights)
        responses = [abs(slopes), jnp.maximum(bends, 0), jnp.maximum(-bends, 0)]
        if with_shares:
            each = (y for x in (slopes, bends) for y in jnp.unstack(abs(x), axis=1))
            total = functools.reduce(jnp.add, each)[:, None]
            inverse = lax.optimization_barrier(1 / (total / (slopes.shape[1] + 8) + 0.02))
            responses += [x * inverse for x in responses]
        sums.append(block_means([valid, *responses], STRIDE >> scale))
    cells = blur(jnp.stack(sums, 1), 0.4, "fill")  # So that a cell on the edge has some.
    cells = cells.reshape(len(cells), SCALES, -1, len(DIRECTIONS), *cells.shape[3:])
    means = jnp.split(divide(cells[:, :, 1:], cells[:, :, :1]), 1 + with_shares, 2)
    return [lax.collapse(x, 1, 4) for x in means]


def _differences(planes: Array, weights: Array) -> tuple[Array, Array, Array]:
    """First differences, the first plane's second ones, and where they count, by direction."""
    ahead, behind = _neighbours(planes, weights)
    valid = weights * ahead[:, -1] * behind[:, -1]
    slopes = lax.collapse((ahead - behind)[:, :-1] * valid[:, None], 1, 3)
    bends = 0.7 * (2 * planes[:, :1] - ahead[:, 0] - behind[:, 0]) * valid
    return lax.optimization_barrier((slopes, bends, valid))


def _neighbours(planes: Array, weights: Array) -> list[Array]:
    """Those ahead and those behind, `[N, planes + 1, directions, H, W]`, with weights last."""
    height, width = planes.shape[2:]
    wide = jnp.pad(jnp.concatenate([planes, weights], 1), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return lax.optimization_barrier(
        [
            jnp.stack(
                [wide[..., 1 + s * y :, 1 + s * x :][..., :height, :width] for y, x in DIRECTIONS],
                2,
            )
            for s in (1, -1)
        ]
    )
