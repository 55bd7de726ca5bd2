"""Exact samples, from the coarsest level to the finest."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax._core import chunks, loops
from hipjax._core.compiling import concrete, is_traced, program
from hipjax._core.numerics import power_of_two, repeat_to
from hipjax.data import buckets
from hipjax.data.batch import Planes, grid_of
from hipjax.data.inputs import ImageLike, namespace, padded, prepare
from hipjax.data.noise import in_corners
from hipjax.data.shapes import grid_shape
from hipjax.hip import coarsest, context, gates, inference, likelihood, position, regression, warp
from hipjax.hip.analysis import with_edges
from hipjax.hip.model import Model, at_level, check_model, log_scales, tables, without_finest
from hipjax.pyramid import BANDS, transform


class _Given(NamedTuple):
    """What is known of a level's sites before it is drawn. Each field is `[planes, sites]`."""

    parents: Array
    context: Array
    present: Array
    uniform: Array
    normal: Array


def sample(
    key: Array,
    model: Model,
    shape: Sequence[int],
    *,
    temperature: ArrayLike = 1.0,
    coarse: ImageLike | None = None,
) -> Array:
    """Draw images, in the units of the training images, neither rounded nor clipped.

    Args:
        key, model: with the default options, the result is an exact draw from `log_prob`.
        shape: the result's whole shape: `[..., H, W]`, or `[..., H, W, C]` with channels.
        temperature: multiplies every standard deviation. Below 1, samples are smoother.
        coarse: the images halved one or more times, with lengths rounded up; one for all, or one
            for each. Only the finer details are then drawn, exactly, given this level of the
            pyramid. Under the default pyramid its pixels are the means of blocks.
    """
    check_model(model)
    shape = tuple(map(operator.index, shape))
    if min(shape, default=1) < 0:
        raise ValueError(f"shape: expected positive lengths, got {shape}")
    known = concrete(temperature)
    if jnp.ndim(temperature) or (known is not None and not 0 <= known < math.inf):
        raise ValueError(f"temperature: expected one finite number, at least 0, got {temperature}")
    *leading, height, width = grid = grid_shape(shape, model.config.channels, name="shape")
    true = math.prod(leading), height, width
    start, pixels = (None, None) if coarse is None else _checked(model, coarse, grid)
    if not true[0]:
        return jnp.zeros(shape, model.dtype)
    [bucket] = buckets.choose([true[1:]], true[:1], model.channels, "whole", False)
    wide = power_of_two(true[0]), *bucket.shape
    given = key, model, temperature
    if is_traced(given, pixels) or wide == true or math.prod(wide) > buckets.LARGEST:
        return _sample(true, shape, start, *given, pixels, None)
    if start is not None and pixels is not None:
        pixels = padded(pixels, (wide[0], *transform.level_shape(wide, start)))
    images = _sample(wide, (*wide, model.channels), start, *given, pixels, np.array(true, np.int32))
    return jax.device_put(namespace(images).asarray(images)[*map(slice, true)].reshape(shape))


def _checked(model: Model, coarse: ImageLike, grid: tuple[int, ...]) -> tuple[int, Any]:
    """How often `coarse` has been halved, and its pixels `[N, h, w, channels]`."""
    channels = model.config.channels
    batch = prepare(coarse, channels, name="coarse", finite=True).stacked()
    if batch.missing is not None or batch.sizes is not None:
        raise ValueError("coarse: expected images of one size, with no masked pixels")
    own, shapes = (
        grid_of(batch, channels),
        [transform.level_shape(grid, n + 1) for n in range(model.config.depth)],
    )
    if own[-2:] not in shapes or own[:-2] not in ((), grid[:-2]):
        raise ValueError(
            f"coarse: expected one image, or {grid[:-2]}, of a size among {shapes}, got {own}"
        )
    xp, pixels = namespace(batch), batch.images.reshape(-1, *own[-2:], model.channels)
    pixels = xp.broadcast_to(pixels, (math.prod(grid[:-2]), *pixels.shape[1:]))
    return shapes.index((own[-2], own[-1])) + 1, pixels.astype(model.dtype)


@program(0, 1, 2)
def _sample(
    grid: tuple[int, ...],
    shape: tuple[int, ...],
    start: int | None,
    key: Array,
    model: Model,
    temperature: Array,
    coarse: Array | None,
    true: Array | None,
) -> Array:
    """A batch of `grid`, in whose corner lie the images of a batch that is `true` in size."""
    count, levels, channels = grid[0], model.config.depth, model.channels
    shapes = [transform.level_shape(grid, level) for level in range(levels + 1)]
    sizes = [
        transform.level_sizes(None if true is None else true[1:], n) for n in range(levels + 1)
    ]
    offset, scale = model.offset[:, None, None, None], model.scale[:, None, None, None]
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

    normal = [x * jnp.asarray(temperature, x.dtype) for x in normal]

    # The barrier stops XLA from folding an index for every site into constants.
    labels = lax.optimization_barrier(jnp.zeros(sites[-1], jnp.int32))
    if start is None or coarse is None:
        noise = normal[levels][:channels].reshape(channels, *labels.shape)
        image = coarsest.sample(
            model, noise, *(shapes[-1] if true is None else jnp.asarray(sizes[-1]))
        )
    else:
        own_sizes = (
            None if true is None else jnp.broadcast_to(jnp.asarray(sizes[start]), (count, 2))
        )
        planes = Planes(jnp.moveaxis(coarse, -1, 1), own_sizes)
        image = (planes.pixels.swapaxes(0, 1) - offset) / scale
        if model.warp is not None:
            image = warp.of_means(model.warp, image)
            planes = planes._replace(pixels=(image * scale + offset).swapaxes(0, 1))
        image = jnp.where(planes.observed[None], image, 0)
        # The labels above are drawn from their posterior, which the given image alone settles.
        above = (
            [] if start == levels else inference.likelihoods(without_finest(model, start), planes)
        )
        for level, weights in reversed(list(enumerate(above, start))):
            log_odds = jnp.log(lax.collapse(weights, 0, 3).T)
            drawn = _choose(
                tables(model).transitions[level], log_odds, labels.ravel(), uniform[level][0]
            )
            labels = _inherited(drawn.reshape(labels.shape), shapes[level])
    for level in reversed(range(start or levels)):
        window, (rows, columns) = model.window, shapes[level]
        windows = context.gather(with_edges(image, window.reach, sizes[level + 1]), window)
        regressors = context.evaluate(model.config.context, lax.collapse(windows, 2))
        at = coarsest.places(labels.shape)[1:]
        whole = jnp.asarray(shapes[level + 1] if true is None else sizes[level + 1])[:, None]
        if (found := position.coordinates(model.config, at, whole, model.dtype)) is not None:
            regressors = jnp.concatenate([position.features(model.config, found), regressors])
        present = transform.present((channels, count, rows, columns), sizes[level])
        present = jnp.moveaxis(present, -3, 0)
        given = _Given(
            labels.reshape(1, -1),
            regressors,
            present.reshape(normal[level].shape),
            uniform[level],
            normal[level],
        )
        labels, details = _level(model, level, given, labels.shape, sizes[level + 1])
        bands = jnp.moveaxis(details.reshape(present.shape), 0, -3)
        image = transform.merge(image, bands, (rows, columns), model.config.pyramid, sizes[level])
        labels = _inherited(labels, (rows, columns))

    image = image if model.warp is None else warp.inverse(model.warp, image)
    return jnp.moveaxis(image * scale + offset, 0, -1).reshape(shape)


def _inherited(labels: Array, shape: tuple[int, int]) -> Array:
    return labels.repeat(2, 1).repeat(2, 2)[:, : shape[0], : shape[1]]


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
    context = likelihood.clipped(parameters, given.context)
    outputs = likelihood.gate_outputs(parameters, context, given.present)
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
    details = regression.sample(gaussians, chosen, context, noise, given.present)
    return labels, details if outputs is None or outputs.means is None else details + outputs.means


def _choose(table: Array, log_odds: Array | None, rows: Array, uniform: Array) -> Array:
    """Draw from each site's row of a table, by inverting the distribution function."""
    if log_odds is None:
        cumulative = jnp.cumsum(table, -1)[rows]
    else:
        cumulative = jnp.cumsum(table[rows] * gates.tilt(table, log_odds).weight.T, -1)
    return (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1, jnp.int32)
