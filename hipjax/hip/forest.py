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
from hipjax.data.batch import Planes
from hipjax.hip import context, position, regression
from hipjax.hip.analysis import Analysis, Bands, analyse
from hipjax.hip.model import Model
from hipjax.tree import layout, tiers
from hipjax.tree.tiers import Tiers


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
    worked, is_padded = analysis.trees.ravel(), analysis.shape is None and not analysis.dense
    weights = jnp.where(analysis.trees, analysis.weights[:, None, None], 0).ravel()
    rank = order = jnp.arange(trees, dtype=jnp.int32)
    if is_padded:  # With the trees that count put first, whole chunks of the others are skipped.
        before = jnp.cumsum(worked, dtype=jnp.int32)
        rank = jnp.where(worked, before - 1, before[-1] + order - before)
        order = order.at[rank].set(order, unique_indices=True, mode="promise_in_bounds")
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
        needed = size * np.arange(chunk_count, dtype=np.int32) < before[-1] if is_padded else None
        totals, by_site = chunks.scan(one_chunk, shared, (tiles, by_chunk(weights[order])), needed)

        def in_tree_order(x: Array) -> Array:
            x = jnp.moveaxis(x.reshape(*x.shape[:-1], -1, size), 0, -2)
            x = lax.collapse(x, -2)[..., :trees]
            return lax.collapse(x[..., rank] if is_padded else x, -2)

        return totals, jax.tree.map(in_tree_order, by_site)

    floats = floats_per_site * sides[0] ** 2  # Smaller chunks skip more of a tile.
    return chunks.by_backend(run, trees, floats * 2 if analysis.tiled else floats)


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

    read = [_read(coarse, around), _read(details, neighbours_then_own)]
    read += [] if positions[0] is None else [_read(positions, here)]
    x = tiers.each(functools.partial(vectors, model), *read)
    masks = [] if usable[0] is None else [_read(usable, here)]
    found = tiers.each(sites, x, _places(len(levels), shape), *masks)
    if log_det[0] is None:
        return found
    return tiers.each(lambda own, x: own._replace(log_det=x), found, _read(log_det, here))


def _places(levels: int, shape: tuple[int, ...] | None) -> Tiers[np.ndarray]:
    """`[1 + bands, 2, positions]`: for a site and each of its bands, the pixel that it needs.

    Where a level is even both ways, one band stands for all, and its moments cost a third.
    """

    def together(numbers: Sequence[int]) -> np.ndarray:
        is_even = shape is not None and not any(
            ceil_div(x, 1 << n) % 2 for n in numbers for x in shape
        )
        bands = np.array(
            [(0, 0), (1, 1)] if is_even else [(0, 0), (0, 1), (1, 0), (1, 1)], np.int32
        )
        corners = (
            np.repeat(layout.positions(2 ** (levels - 1 - n)), 4 ** (n - numbers[0]), 1)
            for n in numbers
        )
        return np.stack(
            [(2 * x + bands[..., None]) << n for n, x in zip(numbers, corners, strict=True)]
        )

    grouped = tiers.group(range(levels), together)
    return Tiers([together([level])[0] for level in grouped.peeled], grouped.stacked)


def _read(tiles: Sequence[Array], offsets: context.Offsets) -> Tiers[Array]:
    """From each level's `[planes, rows, columns, trees]` to `[offsets, planes, sites]`.

    With trees last, these gathers copy whole rows.
    """

    def together(levels: Sequence[tuple[Array, int]]) -> Array:
        planes, trees = max(len(tile) for tile, _ in levels), tiles[0].shape[-1]
        start, index = 0, []
        for height, (tile, side) in enumerate(levels):
            width, (rows, columns) = tile.shape[1], np.repeat(layout.positions(side), 4**height, 1)
            down, across = (x[:, None, None] + (width - side) // 2 for x in offsets)
            plane = (np.arange(planes) * len(tile) // planes)[:, None]
            index.append(start + (plane * width + rows + down) * width + columns + across)
            start += tile.size // trees
        table = jnp.concatenate([tile.reshape(-1, trees) for tile, _ in levels])
        return lax.collapse(table.at[np.stack(index)].get(mode="promise_in_bounds"), -2)

    grouped = tiers.group(list(zip(tiles, layout.sides(len(tiles)), strict=True)), together)
    return Tiers([together([level])[0] for level in grouped.peeled], grouped.stacked)
