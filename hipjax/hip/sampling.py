"""Exact samples, from the coarsest level to the finest."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core import chunks, loops
from hipjax._core.compiling import is_traced, program
from hipjax._core.numerics import power_of_two, repeat_to
from hipjax.data import buckets
from hipjax.data.inputs import namespace
from hipjax.data.noise import in_corners
from hipjax.data.shapes import grid_shape
from hipjax.hip import context, gates, likelihood, regression
from hipjax.hip.analysis import with_edges
from hipjax.hip.model import Model, at_level, check_model, log_scales, tables
from hipjax.pyramid import BANDS, transform


class _Given(NamedTuple):
    """What is known of a level's sites before it is drawn. Each field is `[planes, sites]`."""

    parents: Array
    context: Array
    present: Array
    uniform: Array
    normal: Array


def sample(key: Array, model: Model, shape: Sequence[int]) -> Array:
    """Draw images, in the units of the training images, neither rounded nor clipped.

    `shape` is the result's whole shape: `[..., H, W]`, or `[..., H, W, C]` with channels.
    """
    check_model(model)
    shape = tuple(map(operator.index, shape))
    if min(shape, default=1) < 0:
        raise ValueError(f"shape: expected positive lengths, got {shape}")
    *leading, height, width = grid_shape(shape, model.config.channels, name="shape")
    true = math.prod(leading), height, width
    if not true[0]:
        return jnp.zeros(shape, model.dtype)
    [bucket] = buckets.choose([true[1:]], true[:1], model.channels, "whole", False)
    padded = power_of_two(true[0]), *bucket.shape
    if is_traced(key, model) or padded == true or math.prod(padded) > buckets.LARGEST:
        return _sample(true, shape, key, model, None)
    images = _sample(padded, (*padded, model.channels), key, model, np.array(true, np.int32))
    return jax.device_put(namespace(images).asarray(images)[*map(slice, true)].reshape(shape))


@program(0, 1)
def _sample(
    grid: tuple[int, ...], shape: tuple[int, ...], key: Array, model: Model, true: Array | None
) -> Array:
    """A batch of `grid`, in whose corner lie the images of a batch that is `true` in size."""
    count, levels, channels = grid[0], model.config.levels, model.channels
    shapes = [transform.level_shape(grid, level) for level in range(levels + 1)]
    sizes = [
        transform.level_sizes(None if true is None else true[1:], n) for n in range(levels + 1)
    ]
    keys, choices = jax.random.split(key), len(jax.tree.leaves(tables(model)))

    # The generator is slow to compile, so all levels draw at once and take their share.
    sites = [(count, *x) for x in [*shapes[1:], shapes[-1]]]
    own = (
        None
        if true is None
        else [jnp.append(true[0], jnp.asarray(x)) for x in [*sizes[1:], sizes[-1]]]
    )
    uniform = in_corners(jax.random.uniform, keys[0], choices, sites, own, model.dtype)
    normal = in_corners(jax.random.normal, keys[1], BANDS * channels, sites, own, model.dtype)

    # The barrier stops XLA from folding an index for every site into constants.
    labels = lax.optimization_barrier(jnp.zeros(sites[-1], jnp.int32))
    noise = normal[levels][:channels]
    everywhere = jnp.ones_like(noise, bool)
    image = regression.sample(model.coarsest, labels.ravel(), noise[:0], noise, everywhere)
    image = image.reshape(channels, *labels.shape)
    for level in reversed(range(levels)):
        radius, (rows, columns) = model.config.radius, shapes[level]
        windows = context.gather(
            with_edges(image, radius, sizes[level + 1]), context.window(radius)
        )
        present = transform.present((channels, count, rows, columns), sizes[level])
        present = jnp.moveaxis(present, -3, 0)
        given = _Given(
            labels.reshape(1, -1),
            context.evaluate(model.config.context, lax.collapse(windows, 2)),
            present.reshape(normal[level].shape),
            uniform[level],
            normal[level],
        )
        labels, details = _level(model, level, given, labels.shape, sizes[level + 1])
        bands = jnp.moveaxis(details.reshape(present.shape), 0, -3)
        image = transform.merge(image, bands, (rows, columns), model.config.pyramid, sizes[level])
        labels = labels.repeat(2, 1).repeat(2, 2)[:, :rows, :columns]

    image = image * model.scale[:, None, None, None] + model.offset[:, None, None, None]
    return jnp.moveaxis(image, 0, -1).reshape(shape)


def _level(
    model: Model, level: int, given: _Given, grid: tuple[int, ...], size: Array | None
) -> tuple[Array, Array]:
    """A level's labels, shaped like `grid`, and its details `[details, sites]`."""
    by_site = jax.tree.map(jnp.transpose, given)
    if not model.config.neighbours:

        def chunk(some: _Given) -> tuple[None, tuple[Array, Array]]:
            labels, details = _draw(model, level, jax.tree.map(jnp.transpose, some))
            return None, (labels, details.T)

        labels, details = chunks.map_items(chunk, (by_site,), likelihood.floats_per_site(model))[1]
        return labels.reshape(grid), details.T

    (count, height, width), (down, across), slope = grid, model.neighbours, model.neighbours.slope
    rows, nowhere = jnp.arange(height)[None], math.prod(grid)

    def index(rows: Array, columns: Array) -> Array:
        """`[offsets, sites]`; off the grid, a site beyond the last."""
        rows, columns = rows[:, None], columns[:, None]
        site = (jnp.arange(count)[None, :, None] * height + rows) * width + columns
        inside = (rows >= 0) & (columns >= 0) & (columns < width)
        return lax.collapse(jnp.where(inside, site, nowhere), 1)

    def wavefront(front: Array, drawn: tuple[Array, Array]) -> tuple[Array, Array]:
        (labels, details), columns = drawn, front.astype(rows.dtype) - slope * rows
        sites = index(rows, columns)[0]
        earlier = index(rows + down[:, None], columns + across[:, None])
        around = details.at[earlier].get(mode="fill", fill_value=0).swapaxes(1, 2)
        here = jax.tree.map(lambda x: x.at[sites].get(mode="clip").T, by_site)
        here = here._replace(context=jnp.concatenate([here.context, lax.collapse(around, 0, 2)]))
        new_labels, new_details = _draw(model, level, here)
        return (
            labels.at[sites].set(new_labels, mode="drop"),
            details.at[sites].set(new_details.T, mode="drop"),
        )

    start = jnp.zeros_like(given.parents[0]), jnp.zeros_like(by_site.normal)
    tall, wide = (height, width) if size is None else size
    labels, details = loops.fori_loop(wide + slope * (tall - 1), wavefront, start)
    return labels.reshape(grid), details.T


def _draw(model: Model, level: int, given: _Given) -> tuple[Array, Array]:
    """The labels and details of sites whose whole context is known."""
    parameters = at_level(likelihood.parameters(model), level)
    table, uniform = parameters.tables, iter(given.uniform)
    outputs = likelihood.gate_outputs(parameters, given.context, given.present)
    labels = chosen = _choose(
        table.transitions, outputs and outputs.labels, given.parents[0], next(uniform)
    )
    if table.mixing is not None:
        chosen = _choose(table.mixing, outputs and outputs.components, labels, next(uniform))
    log_std = jnp.zeros_like(given.normal)
    if outputs is not None:
        log_std += jnp.take_along_axis(outputs.stds, chosen[None], axis=0)
        log_std += repeat_to(outputs.details, len(log_std), 0)
    if table.scale_weights is not None:
        rungs = jnp.array(log_scales(table.scale_weights.shape[-1]), model.dtype)
        log_std += rungs[_choose(table.scale_weights, None, chosen, next(uniform))][None]
    gaussians, noise = at_level(model.emissions, level), given.normal * jnp.exp(log_std)
    return labels, regression.sample(gaussians, chosen, given.context, noise, given.present)


def _choose(table: Array, log_odds: Array | None, rows: Array, uniform: Array) -> Array:
    """Draw from each site's row of a table, by inverting the distribution function."""
    if log_odds is None:
        cumulative = jnp.cumsum(table, -1)[rows]
    else:
        cumulative = jnp.cumsum(table[rows] * gates.tilt(table, log_odds).weight.T, -1)
    return (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1, jnp.int32)
