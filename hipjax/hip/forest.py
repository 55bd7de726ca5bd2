"""Cut a batch into its trees, and run a function over chunks of them.

Given the pixels, trees are independent, so the tree is the unit of work. A chunk may hold trees of
many small images or a few trees of one huge image, and time and memory per pixel are the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax import chunks, regression
from hipjax.batch import Batch
from hipjax.hip import context
from hipjax.hip.analysis import Analysis, Level
from hipjax.hip.model import Model
from hipjax.numerics import add, pad_to
from hipjax.tree import layout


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
    function: Callable[[Model, list[Sites], Array], tuple[Any, Any]],
    model: Model,
    flat: Batch,
    analysis: Analysis,
    floats_per_site: int,
) -> tuple[Any, Any]:
    """Run `totals, by_site = function(model, levels, tree weights)` over all trees.

    Returns the sum of `totals`, and the leaves of `by_site`, `[..., sites]`, for the whole batch.
    `floats_per_site` is the size of the function's largest array, and sets that of the chunks.
    """
    count, _, down, across = analysis.coarsest.shape
    trees, sides = count * down * across, layout.sides(model.config.levels)
    all_present = (
        flat.sizes is None
        and flat.missing is None
        and flat.images.shape[-2:] == (2 * down * sides[0], 2 * across * sides[0])
    )
    weights = jnp.ones(count, model.dtype) if flat.weights is None else flat.weights
    weights = jnp.repeat(weights.astype(model.dtype), down * across)
    # With the trees of pure padding put last, whole chunks of them can be skipped.
    real = analysis.levels[-1].real.ravel()
    order = jnp.arange(trees) if flat.sizes is None else jnp.argsort(~real)

    def one_chunk(model: Model, tiles: list[Level], weights: Array) -> tuple[Any, Any]:
        levels = [_sites(model, t, side, all_present) for t, side in zip(tiles, sides, strict=True)]
        return function(model, levels, weights)

    def run(chunk_count: int, size: int) -> tuple[Any, Any]:
        def by_chunk(x: Array) -> Array:
            return pad_to(x, (chunk_count * size,)).reshape(chunk_count, size)

        corners = jnp.unravel_index(by_chunk(order), (count, down, across))
        tiles = [
            _cut(level, corners, side, (down, across))
            for level, side in zip(analysis.levels, sides, strict=True)
        ]
        needed = None if flat.sizes is None else by_chunk(real[order])[:, 0]
        totals, by_site = _scan(one_chunk, model, (tiles, by_chunk(weights[order])), needed)

        def in_tree_order(x: Array) -> Array:
            x = jnp.moveaxis(x.reshape(*x.shape[:-1], -1, size), 0, -2)
            x = lax.collapse(x, -2)[..., :trees]
            return lax.collapse(x if flat.sizes is None else x[..., jnp.argsort(order)], -2)

        return totals, jax.tree.map(in_tree_order, by_site)

    return chunks.by_backend(run, trees, floats_per_site * sides[0] ** 2)


def _scan(function: Callable[..., Any], model: Model, inputs: Any, needed: Array | None) -> Any:
    """Sum `function`'s first result over chunks and stack its second; zeros if not `needed`."""
    # Recomputing a chunk in the backward pass keeps a gradient's memory that of one chunk.
    function = jax.jit(jax.checkpoint(function, prevent_cse=False))
    shapes = jax.eval_shape(function, model, *jax.tree.map(lambda x: x[0], inputs))
    nothing = jax.tree.map(jnp.zeros_like, shapes)

    def body(totals: Any, chunk: Any) -> tuple[Any, Any]:
        arguments, is_needed = chunk
        if is_needed is None:
            more, by_site = function(model, *arguments)
        else:
            more, by_site = lax.cond(is_needed, function, lambda *_: nothing, model, *arguments)
        return add(totals, more), by_site

    return lax.scan(body, nothing[0], (inputs, needed))


def _cut(level: Level, corners: tuple[Array, ...], side: int, grid: tuple[int, int]) -> Level:
    """Each tree's part of a level, margin included, as `[chunks, planes, rows, columns, trees]`."""

    def cut(planes: Array) -> Array:
        margin = planes.shape[-1] - level.details.shape[-1]
        planes = pad_to(planes, (grid[0] * side + margin, grid[1] * side + margin))
        shape = (1, planes.shape[1], side + margin, side + margin)

        def tile(image: Array, row: Array, column: Array) -> Array:
            corner = (image, 0 * image, row * side, column * side)
            return lax.dynamic_slice(planes, corner, shape, allow_negative_indices=False)[0]

        return jax.vmap(jax.vmap(tile, out_axes=-1))(*corners)

    return jax.tree.map(cut, level)


def _sites(model: Model, tiles: Level, side: int, all_present: bool) -> Sites:
    rows, columns = layout.positions(side)

    def read(tile: Array, down: Any = 0, across: Any = 0) -> Array:
        """`[..., planes, sites]`: each site's value, or those at offsets `[..., 1, 1]` from it."""
        planes, height, width, trees = tile.shape
        index = (np.arange(planes)[:, None] * height + rows + down) * width + columns + across
        # With trees last, this gather copies whole rows.
        return lax.collapse(tile.reshape(-1, trees).at[index].get(mode="promise_in_bounds"), -2)

    window = 2 * model.config.radius + 1
    offsets = np.indices((window, window))[..., None, None]
    regressors = context.evaluate(model.config.context, read(tiles.coarse, *offsets))
    x = regression.stack(regressors, read(tiles.details))
    return Sites(x, None if all_present else read(tiles.present), read(tiles.real)[0])
