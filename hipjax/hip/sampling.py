"""Exact samples, from the coarsest level to the finest."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax import chunks, gates, pyramid, regression
from hipjax.batch import grid_shape
from hipjax.hip import context, likelihood
from hipjax.hip.analysis import with_edges
from hipjax.hip.model import Model, at_level, check_model, log_scales, tables
from hipjax.numerics import repeat_to
from hipjax.pyramid import BANDS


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
    grid_shape(shape, model.config.channels, name="shape")
    return _sample(key, model, shape)


@functools.partial(jax.jit, static_argnames="shape")
def _sample(key: Array, model: Model, shape: tuple[int, ...]) -> Array:
    *leading, height, width = grid_shape(shape, model.config.channels)
    count, levels, channels = math.prod(leading), model.config.levels, model.channels
    shapes = [pyramid.level_shape((height, width), level) for level in range(levels + 1)]
    # The generator is slow to compile, so all levels draw at once and take their share.
    ends = np.cumsum([count * h * w for h, w in [*shapes[1:], shapes[-1]]]).tolist()
    keys, choices = jax.random.split(key), len(jax.tree.leaves(tables(model)))
    uniform = jnp.split(jax.random.uniform(keys[0], (choices, ends[-1]), model.dtype), ends, 1)
    normal = jnp.split(
        jax.random.normal(keys[1], (BANDS * channels, ends[-1]), model.dtype), ends, 1
    )

    labels, noise = jnp.zeros((count, *shapes[-1]), jnp.int32), normal[levels][:channels]
    everywhere = jnp.ones_like(noise, bool)
    image = regression.sample(model.coarsest, labels.ravel(), noise[:0], noise, everywhere)
    image = image.reshape(channels, *labels.shape)
    for level in reversed(range(levels)):
        radius, (rows, columns) = model.config.radius, shapes[level]
        windows = context.gather(with_edges(image, radius), context.window(radius))
        present = jnp.moveaxis(pyramid.present((channels, count, rows, columns)), -3, 0)
        given = _Given(
            labels.reshape(1, -1),
            context.evaluate(model.config.context, lax.collapse(windows, 2)),
            present.reshape(normal[level].shape),
            uniform[level],
            normal[level],
        )
        labels, details = _level(model, level, given, labels.shape)
        bands = jnp.moveaxis(details.reshape(present.shape), 0, -3)
        image = pyramid.merge(image, bands, (rows, columns), model.config.pyramid)
        labels = labels.repeat(2, 1).repeat(2, 2)[:, :rows, :columns]
    image = image * model.scale[:, None, None, None] + model.offset[:, None, None, None]
    return jnp.moveaxis(image, 0, -1).reshape(shape)


def _level(model: Model, level: int, given: _Given, grid: tuple[int, ...]) -> tuple[Array, Array]:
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
        (labels, details), columns = drawn, front - slope * rows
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
    labels, details = lax.fori_loop(0, width + slope * (height - 1), wavefront, start)
    return labels.reshape(grid), details.T


def _draw(model: Model, level: int, given: _Given) -> tuple[Array, Array]:
    """The labels and details of sites whose whole context is known."""
    terms = at_level(likelihood.terms(model), level)
    table, uniform = terms.tables, iter(given.uniform)
    said = likelihood.verdict(terms, given.context, given.present)
    labels = chosen = _choose(
        table.transitions, said and said.labels, given.parents[0], next(uniform)
    )
    if table.mixing is not None:
        chosen = _choose(table.mixing, said and said.components, labels, next(uniform))
    log_spread = jnp.zeros_like(given.normal)
    if said is not None:
        log_spread += jnp.take_along_axis(said.spreads, chosen[None], axis=0)
        log_spread += repeat_to(said.details, len(log_spread), 0)
    if table.scale_weights is not None:
        ladder = jnp.array(log_scales(table.scale_weights.shape[-1]), model.dtype)
        log_spread += ladder[_choose(table.scale_weights, None, chosen, next(uniform))][None]
    gaussians, noise = at_level(model.emissions, level), given.normal * jnp.exp(log_spread)
    return labels, regression.sample(gaussians, chosen, given.context, noise, given.present)


def _choose(table: Array, log_odds: Array | None, rows: Array, uniform: Array) -> Array:
    """Draw from each site's row of a table, by inverting the distribution function."""
    if log_odds is None:
        cumulative = jnp.cumsum(table, -1)[rows]
    else:
        cumulative = jnp.cumsum(table[rows] * gates.tilt(table, log_odds).weight.T, -1)
    return (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1, jnp.int32)
