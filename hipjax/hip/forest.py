"""Cut a batch into its trees, and run a function over chunks of them.

Given the pixels, trees are independent, so the tree is the unit of work. A chunk may hold trees of
many small images or a few trees of one huge image, and time and memory per pixel are the same.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from hipjax._core import chunks
from hipjax._core.numerics import ceil_div, pad_to, widened
from hipjax.data.batch import Planes, within
from hipjax.hip import context, position, regression
from hipjax.hip.analysis import Analysis, Bands, analyse
from hipjax.hip.config import Config
from hipjax.hip.model import Model
from hipjax.tree import layout, tiers
from hipjax.tree.tiers import Tiers

type Piece = tuple[int, np.ndarray]
"""A level, and the rows and columns `[2, positions]` of some of a tree's sites on it."""


class Sites(NamedTuple):
    """One level of a chunk, in the order of `tree.layout`.

    Attributes:
        x: `[size, sites]`, the vectors of `regression`.
        present: `[3 or 1, sites]`, or None if all details of all sites count.
        real: `[sites]`, false for padding.
        log_det: `[1, 1, sites]`, as in `Bands`.
    """

    x: Array
    present: Array | None
    real: Array
    log_det: Array | None = None


def map_trees(
    function: Callable[[Any, Tiers[Sites], Array], tuple[PyTree, PyTree]],
    shared: PyTree,
    model: Model,
    analysis: Analysis,
    floats_per_site: int,
) -> tuple[PyTree, PyTree]:
    """Run `totals, by_site = function(shared, sites, tree weights)` over all trees.

    Returns the sum of `totals`, and the leaves of `by_site`, `[..., sites]`, for the whole batch.
    `floats_per_site` is the size of the function's largest array, and sets that of the chunks.
    """
    trees, sides = analysis.trees.size, layout.sides(model.config.depth)
    is_padded = analysis.shape is None and not analysis.dense
    weights = jnp.where(analysis.trees, analysis.weights[:, None, None], 0).ravel()
    is_sorted = is_padded or any(n % (2 * sides[0]) for n in analysis.shape or ())
    rank = order = jnp.arange(trees, dtype=jnp.int32)
    if is_sorted:
        order = _whole_first(analysis, 2 * sides[0])
        rank = rank.at[order].set(rank, unique_indices=True, mode="promise_in_bounds")
    elif trees > 2**14:  # XLA would spend seconds on folding all their corners into constants.
        order = lax.optimization_barrier(order)

    def one_chunk(shared: PyTree, trees: PyTree, weights: Array) -> PyTree:
        tiles, extent = _cut(analysis, trees) if analysis.tiled else trees
        return function(shared, _sites(model, tiles, extent, analysis.shape), weights)

    def run(chunk_count: int, size: int) -> tuple[PyTree, PyTree]:
        def by_chunk(x: Array) -> Array:
            return pad_to(x, (chunk_count * size,)).reshape(chunk_count, size)

        # A tile's trees are cut chunk by chunk, which spares the skipped ones. Elsewhere each chunk
        # would then add a whole batch of zeros to a gradient by the images.
        tiles: PyTree = by_chunk(order)
        tiles = tiles if analysis.tiled else jax.vmap(functools.partial(_cut, analysis))(tiles)
        needed = by_chunk(analysis.trees.ravel()[order])[:, 0] if is_padded else None
        totals, by_site = chunks.scan(one_chunk, shared, (tiles, by_chunk(weights[order])), needed)

        def in_tree_order(x: Array) -> Array:
            x = jnp.moveaxis(x.reshape(*x.shape[:-1], -1, size), 0, -2)
            x = lax.collapse(x, -2)[..., :trees]
            return lax.collapse(x[..., rank] if is_sorted else x, -2)

        return totals, jax.tree.map(in_tree_order, by_site)

    floats = floats_per_site * sides[0] ** 2  # Smaller chunks skip more of a tile.
    return chunks.by_backend(run, trees, floats * 2 if analysis.tiled else floats)


def _whole_first(analysis: Analysis, side: int) -> Array:
    """The trees in order: whole ones, those that an edge cuts, and those that do not count.

    So few chunks have sites that lack some bands, and chunks of the last kind can be skipped.
    """
    whole = within(analysis.trees.shape[1:], analysis.extent - (side - 1), stride=side)
    kinds = lax.optimization_barrier(jnp.where(analysis.trees, jnp.where(whole, 0, 1), 2))
    return jnp.argsort(kinds.ravel()).astype(jnp.int32)


def trees_of(model: Model, planes: Planes) -> Analysis:
    """A batch as images of one tree each, whose margins hold their true surroundings.

    Any selection of these is a fair sample of the images' likelihood, as crops would not be.
    Trees with no data get weight zero.
    """
    analysis = analyse(widened(model, planes.pixels.dtype), planes)
    (count, down, across), sides = analysis.trees.shape, layout.sides(model.config.depth)
    levels, extent = _cut(analysis, jnp.arange(count * down * across, dtype=jnp.int32))
    if planes.missing is None:  # Trees of all batches must be alike.
        usable = (jnp.ones((len(extent), 1, side, side), bool) for side in sides)
        levels = [x._replace(usable=own) for x, own in zip(levels, usable, strict=True)]
    coarsest = jnp.moveaxis(analysis.coarsest, 1, -1).reshape(len(extent), -1, 1, 1)
    borders, trees, roots, values = (
        x.reshape(-1, 1, 1)
        for x in (analysis.borders, analysis.trees, analysis.roots, analysis.values)
    )
    log_det, weights = (x.repeat(down * across) for x in (analysis.log_det, analysis.weights))
    weights, grids = jnp.where(values.ravel() > 0, weights, 0), tuple((n, n) for n in sides)
    return Analysis(
        levels, coarsest, borders, trees, roots, values, log_det, extent, weights, grids, None
    )


def vectors(model: Model, windows: Array, details: Array, positions: Array | None = None) -> Array:
    """Those of `regression`, from `[offsets, planes, sites]`. A site's own details come last."""
    regressors = context.evaluate(model.config.context, windows)
    if positions is not None:
        regressors = jnp.concatenate([position.features(model.config, positions[0]), regressors])
    return regression.stack(regressors, lax.collapse(details, 0, 2))


def _cut(analysis: Analysis, numbers: Array) -> tuple[list[Bands], Array]:
    """These trees' parts of each level, margins included, and how far their images go on."""
    _, down, across = analysis.trees.shape
    image, row, column = numbers // (down * across), numbers // across % down, numbers % across

    def tile(side: int, width: int, planes: Array) -> Array:
        margin = planes.shape[-1] - width
        planes = pad_to(planes, (down * side + margin, across * side + margin))
        shape = (1, planes.shape[1], side + margin, side + margin)
        cut = functools.partial(
            lax.dynamic_slice, planes, slice_sizes=shape, allow_negative_indices=False
        )
        return jax.vmap(cut)((image, 0 * image, row * side, column * side))[:, 0]

    sides = layout.sides(len(analysis.levels))
    levels = [
        jax.tree.map(functools.partial(tile, side, grid[1]), level)
        for level, grid, side in zip(analysis.levels, analysis.grids, sides, strict=True)
    ]
    return levels, analysis.extent[image] - 2 * sides[0] * jnp.stack([row, column], 1)


def _sites(
    model: Model, levels: list[Bands], extent: Array, shape: tuple[int, ...] | None
) -> Tiers[Sites]:
    here, around = context.window(0), model.window
    neighbours_then_own = context.Offsets(*np.concatenate([model.neighbours, here], axis=1))
    coarse, details, usable, positions, log_det = zip(
        *jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), levels), strict=True
    )

    def sites(x: Array, places: Array, usable: Array | None = None) -> Sites:
        down, across = (places[:, n, :, None] < extent[None, None, :, n] for n in range(2))
        # Fused with the reshaping, the comparisons would not be vectorised on a CPU.
        exist = lax.collapse(lax.optimization_barrier(down & across), 1)
        if usable is None and shape is not None and not any(n % 2 ** len(levels) for n in shape):
            return Sites(x, None, exist[0])
        return Sites(x, exist[1:] if usable is None else exist[1:] & usable[0], exist[0])

    def read(tiles: Sequence[Array], offsets: context.Offsets = here) -> Tiers[Array]:
        return _by_tier(functools.partial(_read, tiles, offsets), pieces)

    pieces = _pieces(model.config)
    parts = [read(coarse, around), read(details, neighbours_then_own)]
    parts += [] if positions[0] is None else [read(positions)]
    x = tiers.each(functools.partial(vectors, model), *parts)
    masks = [] if usable[0] is None else [read(usable)]
    found = tiers.each(sites, x, _by_tier(functools.partial(_places, shape), pieces), *masks)
    if log_det[0] is None:
        return found
    return tiers.each(lambda own, x: own._replace(log_det=x), found, read(log_det))


def _pieces(config: Config) -> Tiers[list[Piece]]:
    """What each tier holds. Gates take long to compile, so all their levels are slots."""
    counts = [side**2 for side in layout.sides(config.depth)]

    def piece(level: int, numbers: np.ndarray) -> Piece:
        return level, np.array(layout.positions(2 ** (config.depth - 1 - level)))[:, numbers]

    def together(levels: Sequence[int]) -> list[Piece]:
        return [piece(n, np.arange(counts[n]).repeat(4 ** (n - levels[0]))) for n in levels]

    if config.gates is not None:
        return Tiers([], [piece(*slot) for slot in tiers.slots(config.depth)])
    grouped = tiers.group(range(config.depth), together)
    return Tiers([together([level]) for level in grouped.peeled], grouped.stacked)


def _by_tier[Result: (Array, np.ndarray)](
    function: Callable[[list[Piece]], Result], pieces: Tiers[list[Piece]]
) -> Tiers[Result]:
    stacked = None if pieces.stacked is None else function(pieces.stacked)
    return Tiers([function(own)[0] for own in pieces.peeled], stacked)


def _places(shape: tuple[int, ...] | None, pieces: list[Piece]) -> np.ndarray:
    """`[pieces, 1 + bands, 2, positions]`: for a site and each of its bands, the pixel it needs.

    Where a level is even both ways, one band stands for all, and its moments cost a third.
    """
    is_even = shape is not None and not any(
        ceil_div(x, 1 << level) % 2 for level, _ in pieces for x in shape
    )
    bands = np.array([(0, 0), (1, 1)] if is_even else [(0, 0), (0, 1), (1, 0), (1, 1)], np.int32)
    return np.stack([(2 * at + bands[..., None]) << level for level, at in pieces])


def _read(tiles: Sequence[Array], offsets: context.Offsets, pieces: list[Piece]) -> Array:
    """From each level's `[planes, rows, columns, trees]` to `[pieces, offsets, planes, sites]`.

    With trees last, these gathers copy whole rows.
    """
    first, last, sides = pieces[0][0], pieces[-1][0], layout.sides(len(tiles))
    rows = [tile.reshape(-1, tile.shape[-1]) for tile in tiles[first : last + 1]]
    starts, index = np.cumsum([0, *map(len, rows)]), []
    for level, at in pieces:
        planes, _, width, _ = tiles[level].shape
        down, across = np.array(offsets)[..., None, None] + (width - sides[level]) // 2
        plane = np.arange(planes)[:, None]
        index.append(
            starts[level - first] + (plane * width + at[0] + down) * width + at[1] + across
        )
    found = jnp.concatenate(rows).at[np.stack(index)].get(mode="promise_in_bounds")
    return lax.collapse(found, -2)
