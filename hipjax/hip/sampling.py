"""Exact samples, from the coarsest level to the finest."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax._core import loops
from hipjax._core.compiling import concrete, is_traced, program
from hipjax._core.numerics import ceil_div, pad_to, power_of_two
from hipjax.data import buckets
from hipjax.data.batch import Planes, grid_of
from hipjax.data.inputs import ImageLike, namespace, padded, prepare
from hipjax.data.noise import in_corners
from hipjax.data.shapes import grid_shape
from hipjax.hip import (
    ancestral,
    coarsest,
    context,
    inference,
    likelihood,
    position,
    warp,
)
from hipjax.hip.analysis import with_edges
from hipjax.hip.model import Model, at_level, check_model, tables, without_finest
from hipjax.hip.regression import Gaussians
from hipjax.pyramid import BANDS, transform

type _State = tuple[Array, Array]
"""The coarser images `[channels, N, h, w]`, and the label `[N, h, w]` of each site's parent."""


class _Inputs(NamedTuple):
    """One level's parameters, its noise `[planes, N, h, w]`, and the true size of its result."""

    parameters: likelihood.LevelParameters
    gaussians: Gaussians
    uniform: Array
    normal: Array
    size: Array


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
            drawn = ancestral.choose(
                tables(model).transitions[level], log_odds, labels.ravel(), uniform[level][0]
            )
            labels = _inherited(drawn.reshape(labels.shape), shapes[level])

    parameters, numbers = likelihood.parameters(model), range(start or levels)
    whole = [
        jnp.asarray(x if size is None else size) for x, size in zip(shapes, sizes, strict=True)
    ]

    def inputs(level: int, grid: tuple[int, int]) -> _Inputs:
        noise = [pad_to(x[level].reshape(-1, *sites[level]), grid) for x in (uniform, normal)]
        own = at_level((parameters, model.emissions), level)
        return _Inputs(*own, noise[0], noise[1], whole[level])

    def step(state: _State, own: _Inputs) -> tuple[_State, None]:
        state = jax.tree.map(lambda x: x[..., *map(slice, own.normal.shape[2:])], state)
        return _refined(model, state, own, shapes[peeled], own.size), None

    # The coarser levels share the grid of the finest of them, so that their code is compiled once.
    # Wavefronts stop at a level's true size, and so waste less of it.
    state, peeled = (image, labels), 1 if model.config.neighbours else 2
    if len(numbers) > peeled + 1:
        each = (inputs(level, shapes[peeled + 1]) for level in numbers[peeled:])
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *each)
        state = jax.tree.map(lambda x: pad_to(x, shapes[peeled]), state)
        state, numbers = loops.scan(step, state, stacked, reverse=True)[0], numbers[:peeled]
    for level in reversed(numbers):
        state = _refined(
            model, state, inputs(level, shapes[level + 1]), shapes[level], sizes[level]
        )

    image = state[0]
    image = image if model.warp is None else warp.inverse(model.warp, image)
    return jnp.moveaxis(image * scale + offset, 0, -1).reshape(shape)


def _refined(
    model: Model, state: _State, own: _Inputs, shape: tuple[int, int], size: Array | None
) -> _State:
    """One level further down, to images of `shape` whose true `size` may be less."""
    (image, labels), window, halved = state, model.window, transform.level_sizes(size, 1)
    windows = context.gather(with_edges(image, window.reach, halved), window)
    regressors = context.evaluate(model.config.context, lax.collapse(windows, 2))
    at = coarsest.places(labels.shape)[1:]
    found = position.coordinates(model.config, at, ceil_div(own.size[:, None], 2), model.dtype)
    if found is not None:
        regressors = jnp.concatenate([position.features(model.config, found), regressors])
    present = jnp.moveaxis(transform.present((*image.shape[:2], *shape), size), -3, 0)
    planes = labels, regressors, present, own.uniform, own.normal
    given = ancestral.Given(*(x.reshape(x.size // labels.size, labels.size) for x in planes))
    draw = functools.partial(ancestral.draw, own.parameters, own.gaussians)
    labels, details = ancestral.of_level(model, draw, given, labels.shape, halved)
    bands = jnp.moveaxis(details.reshape(present.shape), 0, -3)
    image = transform.merge(image, bands, shape, model.config.pyramid, size)
    return image, _inherited(labels, shape)


def _inherited(labels: Array, shape: tuple[int, int]) -> Array:
    return labels.repeat(2, 1).repeat(2, 2)[:, : shape[0], : shape[1]]
