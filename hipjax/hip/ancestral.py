"""Drawing one level's labels and details, given all that is coarser."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core import chunks, loops
from hipjax._core.numerics import ceil_div, repeat_to
from hipjax.hip import gates, likelihood, regression
from hipjax.hip.likelihood import LevelParameters
from hipjax.hip.model import Model, log_scales
from hipjax.hip.regression import Gaussians


class Given(NamedTuple):
    """What is known of a level's sites before it is drawn. Each field is `[planes, sites]`."""

    parents: Array
    context: Array
    present: Array
    uniform: Array
    normal: Array


type Draw = Callable[[Given], tuple[Array, Array]]
"""`draw`, with a level's parameters."""


def of_level(
    model: Model, draw: Draw, given: Given, grid: tuple[int, ...], size: Array | None
) -> tuple[Array, Array]:
    """A level's labels, shaped like `grid`, and its details `[details, sites]`."""
    by_site = jax.tree.map(jnp.transpose, given)
    if not model.config.neighbours:

        def chunk(some: Given) -> tuple[None, tuple[Array, Array]]:
            labels, details = draw(jax.tree.map(jnp.transpose, some))
            return None, (labels, details.T)

        labels, details = chunks.map_items(chunk, (by_site,), likelihood.floats_per_site(model))[1]
        return labels.reshape(grid), details.T

    (count, height, width), slope = grid, model.neighbours.slope
    down, across = np.array(model.neighbours, np.int32)
    span, nowhere = min(height, ceil_div(width, slope)) if slope else height, math.prod(grid)

    def index(rows: Array, columns: Array) -> Array:
        """`[offsets, sites]`; off the grid, a site beyond the last."""
        rows, columns = rows[:, None], columns[:, None]
        site = (jnp.arange(count, dtype=jnp.int32)[None, :, None] * height + rows) * width + columns
        inside = (rows >= 0) & (columns >= 0) & (columns < width)
        return lax.collapse(jnp.where(inside, site, nowhere), 1)

    def wavefront(front: Array, drawn: tuple[Array, Array]) -> tuple[Array, Array]:
        # A slanting front crosses only so many rows.
        (labels, details), front = drawn, front.astype(jnp.int32)
        first = jnp.clip(front // max(slope, 1) + 1 - span, 0, height - span)
        rows = first + jnp.arange(span, dtype=jnp.int32)[None]
        columns = front - slope * rows
        sites = index(rows, columns)[0]
        earlier = index(rows + down[:, None], columns + across[:, None])
        around = details.at[earlier].get(mode="fill", fill_value=0).swapaxes(1, 2)
        here = jax.tree.map(lambda x: x.at[sites].get(mode="clip").T, by_site)
        here = here._replace(context=jnp.concatenate([here.context, lax.collapse(around, 0, 2)]))
        new_labels, new_details = draw(here)
        return (
            labels.at[sites].set(new_labels, mode="drop"),
            details.at[sites].set(new_details.T, mode="drop"),
        )

    start = jnp.zeros_like(given.parents[0]), jnp.zeros_like(by_site.normal)
    tall, wide = (height, width) if size is None else size
    labels, details = loops.fori_loop(wide + slope * (tall - 1), wavefront, start)
    return labels.reshape(grid), details.T


def draw(parameters: LevelParameters, gaussians: Gaussians, given: Given) -> tuple[Array, Array]:
    """The labels and details of sites whose whole context is known."""
    table, uniform = parameters.tables, iter(given.uniform)
    context = likelihood.clipped(parameters, given.context)
    outputs = likelihood.gate_outputs(parameters, context, given.present)
    labels = chosen = choose(
        table.transitions, outputs and outputs.labels, given.parents[0], next(uniform)
    )
    if table.mixing is not None:
        chosen = choose(table.mixing, outputs and outputs.components, labels, next(uniform))
    log_std = jnp.zeros_like(given.normal)
    if outputs is not None:
        log_std += jnp.take_along_axis(outputs.stds, chosen[None], axis=0)
        log_std += repeat_to(outputs.details, len(log_std), 0)
    if table.scale_weights is not None:
        rungs = jnp.array(log_scales(table.scale_weights.shape[-1]), context.dtype)
        log_std += rungs[choose(table.scale_weights, None, chosen, next(uniform))][None]
    noise = given.normal * jnp.exp(log_std)
    details = regression.sample(gaussians, chosen, context, noise, given.present)
    return labels, details if outputs is None or outputs.means is None else details + outputs.means


def choose(table: Array, log_odds: Array | None, rows: Array, uniform: Array) -> Array:
    """Draw from each site's row of a table, by inverting the distribution function."""
    if log_odds is None:
        cumulative = jnp.cumsum(table, -1)[rows]
    else:
        cumulative = jnp.cumsum(table[rows] * gates.tilt(table, log_odds).weight.T, -1)
    return (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1, jnp.int32)
