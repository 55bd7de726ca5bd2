"""From pixels to what the model explains: a pyramid, and which of its values count."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.numerics import ceil_div, divide, pad_to
from hipjax.data.batch import Planes, within
from hipjax.data.buckets import Halo
from hipjax.hip import coarsest, context, position, warp
from hipjax.hip.config import Config
from hipjax.hip.model import Model
from hipjax.pyramid import lifting, transform


class Bands(NamedTuple):
    """One pyramid level of a batch, in standardised units. Each field is `[N, planes, h, w]`.

    Attributes:
        coarse: the coarser image, with a margin that repeats its true edges.
        details: band by band, with a margin of zeros if neighbours are in the context.
        usable: the sites that depend on no missing pixel; None if no pixel is missing.
        positions: as in `position.coordinates`; None if the model does not read them.
        log_det: each site's share of that of the warp; None if there is no warp.
    """

    coarse: Array
    details: Array
    usable: Array | None
    positions: Array | None
    log_det: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Analysis:
    """A batch as the model sees it. Every leaf has the images as its first axis.

    Attributes:
        levels: finest first.
        coarsest: `[N, planes, h, w]`, each tree's coarsest pixel, after its neighbours.
        borders: `[N, h, w]`, the number of that pixel's Gaussian.
        trees: `[N, h, w]`, those that are neither padding nor in a tile's margin.
        roots: those of them whose coarsest pixel counts.
        values: `[N, h, w]`, how many values the density covers in each tree.
        log_det: `[N]`, each tree's share of the pyramid's log-determinant.
        extent, weights: `[N, 2]` and `[N]`, the images' true sizes and their weights.
        grids: each level's sites down and across.
        shape: that of all the images, unless they are padded.
        tiled: whether they are the tiler's.
        dense: whether all trees are known to count, though they may be padded.
    """

    levels: list[Bands]
    coarsest: Array
    borders: Array
    trees: Array
    roots: Array
    values: Array
    log_det: Array
    extent: Array
    weights: Array
    grids: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] | None = dataclasses.field(metadata={"static": True})
    tiled: bool = dataclasses.field(default=False, metadata={"static": True})
    dense: bool = dataclasses.field(default=False, metadata={"static": True})

    def real(self, level: int) -> Array:
        """`[N, h, w]`: the sites that are not padding."""
        return within(self.grids[level], self.extent, stride=2 << level)

    def whole(self, level: int) -> Array:
        """`[N, h, w]`: the sites at which all details count."""
        exist = within(self.grids[level], self.extent - (1 << level), stride=2 << level)
        return exist if (usable := self.levels[level].usable) is None else exist & usable[:, 0]


def analyse(model: Model, planes: Planes) -> Analysis:
    config, wavelet = model.config, lifting.resolve(model.config.pyramid)
    # Centring comes first, so that float32 keeps faint structure on a large offset.
    image = planes.pixels.astype(model.dtype) - model.offset[None, :, None, None]
    image *= (1 / model.scale)[None, :, None, None]
    sizes = None if planes.sizes is None else planes.sizes[:, None]
    log_slopes = None
    if model.warp is not None:
        image, log_slopes = jax.vmap(warp.forward, (None, 0))(model.warp, image)
        log_slopes = jnp.where(planes.observed[:, None], log_slopes.sum(1, keepdims=True), 0)
    if sizes is not None:
        image = jnp.where(within(image.shape[2:], sizes), image, 0)
    spoiled = None if planes.missing is None else planes.missing[:, None]
    levels, grids, extent, usable = [], [], planes.extent, None
    whole = extent if planes.window is None else planes.window.whole
    origin = jnp.zeros_like(extent) if planes.window is None else planes.window.origin
    for level in range(1, config.depth + 1):
        image, details = transform.bands_of(image, wavelet, sizes)
        if sizes is not None:  # Or XLA works the masked halves out again for each of their uses.
            image, details = lax.optimization_barrier((image, details))
        if spoiled is not None:
            coarse, bands, _ = transform.split(spoiled.astype(model.dtype), wavelet.reach(), sizes)
            spoiled = coarse > 0
            usable = ~_dependents(model, spoiled, (bands > 0).any(2))
        sizes = transform.level_sizes(sizes, 1)
        details = with_zeros(lax.collapse(details.swapaxes(1, 2), 1, 3), model.neighbours.reach)
        grids.append(image.shape[-2:])
        at = jnp.indices(grids[-1], jnp.int32)[None] + (origin >> level)[..., None, None]
        sites = ceil_div(whole, 1 << level)[..., None, None]
        positions = position.coordinates(config, at, sites, model.dtype)
        share = None
        if log_slopes is not None:  # A site's coarse pixel carries a quarter up to the next level.
            log_slopes = block_sums(log_slopes) / 4
            share = log_slopes * (4 if level == config.depth else 3)
            share = share if usable is None else jnp.where(usable, share, 0)
        coarse = with_edges(image, model.window.reach, sizes)
        levels.append(Bands(coarse, details, usable, positions, share))

    trees = planes.in_core(2**config.depth)
    widths = image.shape[-1] if sizes is None else sizes[:, 0, 1]
    with_neighbours = functools.partial(coarsest.with_neighbours, model, widths=widths)
    borders = coarsest.borders(model, *jnp.indices(trees.shape, jnp.int32)[1:])
    roots = trees if spoiled is None else trees & ~with_neighbours(spoiled).any(1)
    log_det = _log_det(model, whole)
    weights = jnp.ones_like(log_det) if planes.weights is None else planes.weights
    values = model.channels * jnp.where(trees, _values(levels, roots, extent), 0)
    values, weights = values.astype(model.dtype), weights.astype(model.dtype)
    shape, tiled = planes.pixels.shape[2:] if sizes is None else None, planes.window is not None
    return Analysis(
        levels,
        with_neighbours(image),
        borders,
        trees,
        roots,
        values,
        log_det,
        extent,
        weights,
        tuple(grids),
        shape,
        tiled,
    )


@functools.cache
def halo_of(config: Config) -> Halo:
    """How many pixels beyond its own a tree can depend on, in whole trees."""
    steps, side = lifting.resolve(config.pyramid).steps, 2**config.depth
    lifted = sum(max(-step.start, step.start + len(step.weights) - 1) for step in steps)
    neighbours = context.earlier(max(config.neighbours or 0, config.coarsest_neighbours)).reach
    return Halo((max(config.radius, neighbours) + 2 * lifted) * side, side)


def inner(analysis: Analysis, margin: int) -> Analysis:
    """Without the trees in a `margin` of pixels all round, but still with them as context."""
    assert analysis.shape is not None

    def cut(level: int, x: Array) -> Array:
        sites = margin >> (level + 1)
        return x[..., sites : x.shape[-2] - sites, sites : x.shape[-1] - sites]

    top, shape = len(analysis.levels) - 1, tuple(n - 2 * margin for n in analysis.shape)
    by_tree: dict[str, Any] = {
        x: cut(top, getattr(analysis, x))
        for x in ("coarsest", "borders", "trees", "roots", "values")
    }
    levels = [jax.tree.map(functools.partial(cut, n), x) for n, x in enumerate(analysis.levels)]
    grids, extent = (
        tuple(transform.level_shape(shape, n + 1) for n in range(top + 1)),
        analysis.extent - 2 * margin,
    )
    return dataclasses.replace(
        analysis, levels=levels, extent=extent, grids=grids, shape=shape, **by_tree
    )


def with_edges(image: Array, margin: int, sizes: Array | None = None) -> Array:
    """`[..., h, w]` with a margin that repeats its true edges."""
    for axis, length in zip((-2, -1), transform.lengths(image.shape, sizes), strict=True):
        image = lifting.extend(image, length, margin, margin, axis)
    return image


def with_zeros(planes: Array, margin: int) -> Array:
    return jnp.pad(planes, [(0, 0), (0, 0), *[(margin, margin)] * 2]) if margin else planes


def block_sums(planes: Array) -> Array:
    """Over the blocks of 2 x 2 in the last two axes, with zeros beyond an odd edge."""
    planes = pad_to(planes, tuple(n + n % 2 for n in planes.shape[-2:]))
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return rows[..., ::2] + rows[..., 1::2]


def _log_det(model: Model, sizes: Array) -> Array:
    wavelet, levels = lifting.resolve(model.config.pyramid), model.config.depth
    heights, widths = ceil_div(
        sizes.T[..., None], 2 ** np.arange(levels + 1, dtype=np.int32)[None, None]
    )
    total = transform.log_det(wavelet, heights[:, :-1], widths[:, :-1], model.dtype).sum(1)
    return model.channels * divide(total, (heights[:, -1] * widths[:, -1]).astype(model.dtype))


def _values(levels: list[Bands], roots: Array, extent: Array) -> Array:
    """For one channel. Unless some are missing, a tree has as many as it has pixels."""
    count, down, across = roots.shape

    def by_line(level: int, side: int) -> list[Array]:
        """How many pixels of a level each block of `side` of them has, down and across."""
        starts = (jnp.arange(0, n << len(levels) >> level, side, jnp.int32) for n in (down, across))
        ends = ceil_div(extent, 1 << level).T[..., None]
        return [jnp.clip(end - x[None], 0, side) for end, x in zip(ends, starts, strict=True)]

    if levels[0].usable is None:
        rows, columns = by_line(0, 2 ** len(levels))
        return rows[:, :, None] * columns[:, None]
    values = roots.astype(jnp.int32)
    for number, level in enumerate(levels):
        (rows, columns), side = by_line(number, 2), 2 ** (len(levels) - 1 - number)
        usable = pad_to(jnp.asarray(level.usable)[:, 0], (down * side, across * side))
        details = jnp.where(usable, jnp.maximum(rows[:, :, None] * columns[:, None] - 1, 0), 0)
        values += details.reshape(count, down, side, across, side).sum((2, 4), jnp.int32)
    return values


def _dependents(model: Model, coarse: Array, details: Array) -> Array:
    """The sites that read a marked coarse pixel, or their own or a neighbour's marked details."""
    seen = [
        context.gather(with_zeros(marks, offsets.reach), offsets).any(0)
        for marks, offsets in [(coarse, model.window), (details, model.neighbours)]
    ]
    return details | seen[0] | seen[1]
