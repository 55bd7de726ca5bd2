"""From a map of surprise to a map of scores: a scan statistic over places and scales."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.filtering import weighted_blur
from hipjax._core.numerics import array_module, contract, divide
from hipjax.data.batch import Planes

PLACES = 24
"""What is usual is kept at this many places each way, spread over an image whatever its size."""

NARROW, WIDE = (6, 12), 32
"""The deviations of the blurs, in pixels."""

CHANCE, WIDE_WEIGHT = 1.5, 0.25
"""Narrow blurs have many places at which to be high by chance, so they count only beyond this many
deviations. Below that the map is a share of the wide blur's, which outlines large defects better.
That varies with exposure, and so counts in full only beyond twice as many."""


class Usual(NamedTuple):
    """What normal images give.

    Attributes:
        median, spread: `[2]`, of their surprise on the finest level, and on those above.
        edge: `[2]`, what each of those gains beside an image's edge, whatever the image's size.
        mean, std: `[3, PLACES, PLACES]`, of their `cues`.
        sites, growth: their peaks rise by `growth` with the log of their area. A map is lowered or
            raised to that of an image of this many sites.
    """

    median: Array
    spread: Array
    edge: Array
    mean: Array
    std: Array
    sites: Array
    growth: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Scan:
    """How a map of surprise is read.

    Attributes:
        stride: its sites' side in pixels.
        is_relative: whether the narrow blurs are about the image's own mean. Filters need that,
            since they respond to all of a rough image.
    """

    stride: int
    is_relative: bool


def cues(scan: Scan, usual: Usual, surprise: Planes) -> Array:
    """`[N, 3, h, w]`: narrow blurs of the finest level and of the rest, and a wide one."""
    median, spread, edge = (
        x[None, :, None, None] for x in (usual.median, usual.spread, usual.edge)
    )
    weights = surprise.observed[:, None].astype(surprise.pixels.dtype)
    usual_level = median + edge * edges(surprise.pixels.shape[2:], surprise.extent).astype(
        edge.dtype
    )
    # The few wild sites of normal images would otherwise set the deviations.
    finest, above = jnp.split(jnp.arcsinh((surprise.pixels - usual_level) / spread) * weights, 2, 1)
    narrow, total = [finest, above], finest + above
    if scan.is_relative:
        own = (divide(x.sum((2, 3)), weights.sum((2, 3)))[..., None, None] for x in (finest, total))
        narrow = [finest - next(own), total - next(own) / 2]
    pairs = zip([*narrow, total], [*NARROW, WIDE], strict=True)
    return jnp.concatenate([weighted_blur(x, weights, n / scan.stride) for x, n in pairs], 1)


def edges[Whole: Array | np.ndarray](grid: tuple[int, ...], extent: Whole) -> Whole:
    """`[N, 2, h, w]`: how many of its image's edges each site touches, and its parent."""
    xp, counts = array_module(extent), []
    for axis, length in enumerate(grid):
        at = xp.arange(length, dtype=extent.dtype)[None]
        last = extent[:, axis, None] - 1
        ends = ((at >> n == 0, at >> n == last >> n) for n in (0, 1))
        counts.append(xp.stack([a.astype(at.dtype) + b.astype(at.dtype) for a, b in ends], 1))
    return counts[0][..., None] + counts[1][..., None, :]


def scores(scan: Scan, usual: Usual, surprise: Planes) -> Array:
    """`[N, h, w]`."""
    z = standardised(cues(scan, usual, surprise), usual.mean, usual.std, surprise.extent)
    sites = jnp.maximum(surprise.observed.sum((1, 2), z.dtype), 1)[:, None, None]
    wide = jnp.maximum(WIDE_WEIGHT * z[:, -1], z[:, -1] - 2 * CHANCE)
    found = jnp.maximum(z[:, :-1].max(1) - CHANCE, wide)
    return found - usual.growth * jnp.log(sites / usual.sites)


def standardised(maps: Array, mean: Array, std: Array, extent: Array) -> Array:
    """`[N, cues, h, w]` in units of what is usual at each place."""
    rows, columns = _hats(maps, extent)
    mean, std = (contract("npy,kpq,nqx->nkyx", rows, x, columns) for x in (mean, std))
    return (maps - mean) / std


def moments(given: tuple[Scan, Usual], surprise: Planes) -> Array:
    """`[N, 3, cues, PLACES, PLACES]`: the sums of 1, of each cue and of its square."""
    maps = cues(*given, surprise)
    powers = jnp.stack([jnp.ones_like(maps), maps, maps**2], 1)
    rows, columns = _hats(maps, surprise.extent)
    counted = jnp.where(surprise.observed[:, None, None], powers, 0)
    return contract("npy,nmkyx,nqx->nmkpq", rows, counted, columns)


def _hats(maps: Array, extent: Array) -> list[Array]:
    """For rows and for columns, `[N, PLACES, cells]`: each cell's weights on the places near it."""
    result, dtype = [], maps.dtype
    for own, length in zip(extent.T.astype(dtype), maps.shape[2:], strict=True):
        step = PLACES / jnp.maximum(own, 1)[:, None, None]
        at = jnp.clip(
            (jnp.arange(length, dtype=dtype)[None, None] + 0.5) * step - 0.5, 0, PLACES - 1
        )
        weights = jnp.maximum(
            jnp.maximum(step, 1) - abs(at - jnp.arange(PLACES, dtype=dtype)[None, :, None]), 0
        )
        result.append(weights / weights.sum(1, keepdims=True))
    return result
