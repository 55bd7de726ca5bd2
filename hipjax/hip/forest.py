"""Cut a batch into its trees, and run a function over chunks of them.

Given the pixels, trees are independent, so the tree is the unit of work. A chunk may hold trees of
many small images or a few trees of one huge image, and time and memory per pixel are the same.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax import chunks, regression
from hipjax.batch import Batch, flatten
from hipjax.hip import context
from hipjax.hip.analysis import Analysis, Level, analyse
from hipjax.hip.model import Model, promoted
from hipjax.numerics import pad_to, repeat_to
from hipjax.pyramid import BANDS
from hipjax.tree import layout, tiers
from hipjax.tree.tiers import Tiers


class Sites(NamedTuple):
    """One level of a chunk, in the order of `tree.layout`.

    Attributes:
        x: `[size, sites]`, the vectors of `regression`.
        present: `[3 or 1, sites]`, or None if all details of all sites count.
        real: `[sites]`, false for padding.
    """

    x: Array
    present: Array | None
    real: Array


def map_trees(
    function: Callable[[Any, Tiers[Sites], Array], tuple[Any, Any]],
    shared: Any,
    model: Model,
    analysis: Analysis,
    floats_per_site: int,
) -> tuple[Any, Any]:
    """Run `totals, by_site = function(shared, sites, tree weights)` over all trees.

    Returns the sum of `totals`, and the leaves of `by_site`, `[..., sites]`, for the whole batch.
    `floats_per_site` is the size of the function's largest array, and sets that of the chunks.
    """
    count, _, down, across = analysis.coarsest.shape
    trees, sides = count * down * across, layout.sides(model.config.levels)
    weights = jnp.repeat(analysis.weights, down * across)
    # With the trees of pure padding put last, whole chunks of them can be skipped.
    real = analysis.levels[-1].real.ravel()
    order = jnp.argsort(~real) if analysis.padded else jnp.arange(trees)

    def one_chunk(shared: Any, tiles: list[Level], weights: Array) -> tuple[Any, Any]:
        return function(shared, _sites(model, tiles, analysis.complete), weights)

    def run(chunk_count: int, size: int) -> tuple[Any, Any]:
        def by_chunk(x: Array) -> Array:
            return pad_to(x, (chunk_count * size,)).reshape(chunk_count, size)

        corners = jnp.unravel_index(by_chunk(order), (count, down, across))
        tiles = jax.vmap(jax.vmap(functools.partial(_tree, analysis.levels)))(*corners)
        needed = by_chunk(real[order])[:, 0] if analysis.padded else None
        totals, by_site = chunks.scan(one_chunk, shared, (tiles, by_chunk(weights[order])), needed)

        def in_tree_order(x: Array) -> Array:
            x = jnp.moveaxis(x.reshape(*x.shape[:-1], -1, size), 0, -2)
            x = lax.collapse(x, -2)[..., :trees]
            return lax.collapse(x[..., jnp.argsort(order)] if analysis.padded else x, -2)

        return totals, jax.tree.map(in_tree_order, by_site)

    return chunks.by_backend(run, trees, floats_per_site * sides[0] ** 2)


@jax.jit
def trees_of(model: Model, batch: Batch) -> Analysis:
    """A checked batch as images of one tree each, whose margins hold their true surroundings.

    Any selection of these is a fair sample of the images' likelihood, as crops would not be.
    Trees with no data get weight zero.
    """
    flat, _ = flatten(batch, model.config.channels)
    analysis = analyse(promoted(model, flat.images.dtype), flat)
    count, _, down, across = analysis.coarsest.shape
    corners = jnp.unravel_index(jnp.arange(count * down * across), (count, down, across))
    levels = [
        level._replace(present=repeat_to(level.present, BANDS, 1))
        for level in jax.vmap(functools.partial(_tree, analysis.levels))(*corners)
    ]
    coarsest = analysis.coarsest, analysis.coarsest_present, analysis.log_det
    roots = [x.transpose(0, 2, 3, 1).reshape(-1, x.shape[1], 1, 1) for x in coarsest]
    weights = jnp.repeat(analysis.weights, down * across)
    trees = Analysis(levels, roots[0], roots[1], roots[2], weights, complete=False, padded=True)
    return dataclasses.replace(trees, weights=jnp.where(trees.values() > 0, weights, 0))


def _tree(levels: list[Level], image: Array, row: Array, column: Array) -> list[Level]:
    """One tree's part of each level, margins included, as `[planes, rows, columns]`."""
    down, across = levels[-1].real.shape[-2:]

    def tile(side: int, width: int, planes: Array) -> Array:
        margin = planes.shape[-1] - width
        planes = pad_to(planes, (down * side + margin, across * side + margin))
        corner = (image, 0 * image, row * side, column * side)
        shape = (1, planes.shape[1], side + margin, side + margin)
        return lax.dynamic_slice(planes, corner, shape, allow_negative_indices=False)[0]

    return [
        jax.tree.map(functools.partial(tile, side, level.real.shape[-1]), level)
        for level, side in zip(levels, layout.sides(len(levels)), strict=True)
    ]


def _sites(model: Model, levels: list[Level], complete: bool) -> Tiers[Sites]:
    here, around = context.window(0), context.window(model.config.radius)
    neighbours_then_own = context.Offsets(*np.concatenate([model.neighbours, here], axis=1))
    trees_last = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), levels)
    coarse, details, present, real = zip(*trees_last, strict=True)

    def sites(windows: Array, details: Array, present: Array, real: Array) -> Sites:
        regressors = context.evaluate(model.config.context, windows)
        x = regression.stack(regressors, lax.collapse(details, 0, 2))
        return Sites(x, None if complete else present[0], real[0, 0])

    parts = (coarse, around), (details, neighbours_then_own), (present, here), (real, here)
    return tiers.each(sites, *(_read(*part) for part in parts))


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
