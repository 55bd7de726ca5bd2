"""Exact samples, from the coarsest level to the finest."""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from hipjax import pyramid, regression
from hipjax.batch import grid_shape
from hipjax.hip import context
from hipjax.hip.analysis import with_edges
from hipjax.hip.model import Model, check_model, label_transitions
from hipjax.pyramid import BANDS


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
    sites = [count * h * w for h, w in [*shapes[1:], shapes[-1]]]
    starts = [sum(sites[:level]) for level in range(1, levels + 1)]
    label_key, detail_key = jax.random.split(key)
    uniform = jnp.split(jax.random.uniform(label_key, (sum(sites),), model.dtype), starts)
    normal = jax.random.normal(detail_key, (BANDS * channels, sum(sites)), model.dtype)
    *noise, top = jnp.split(normal, starts, axis=1)

    labels, top = jnp.zeros((count, *shapes[-1]), jnp.int32), top[:channels]
    image = regression.sample(
        model.coarsest, labels.ravel(), top[:0], top, jnp.ones_like(top, bool)
    )
    image = image.reshape(channels, *labels.shape)
    transitions = label_transitions(model)
    for level in reversed(range(levels)):
        labels = _choose(transitions[level], labels, uniform[level].reshape(labels.shape))
        image = _refine(model, level, image, labels, noise[level], shapes[level])
        labels = labels.repeat(2, 1).repeat(2, 2)[:, : shapes[level][0], : shapes[level][1]]
    image = image * model.scale[:, None, None, None] + model.offset[:, None, None, None]
    return jnp.moveaxis(image, 0, -1).reshape(shape)


def _choose(transition: Array, parents: Array, uniform: Array) -> Array:
    """Each site's label given its parent's, by inverting the distribution function."""
    cumulative = jnp.cumsum(transition, -1)[parents]
    return (cumulative < uniform[..., None] * cumulative[..., -1:]).sum(-1, jnp.int32)


def _refine(
    model: Model, level: int, coarse: Array, labels: Array, noise: Array, shape: tuple[int, int]
) -> Array:
    """The next finer image `[channels, N, *shape]`."""
    channels, count, height, width = coarse.shape
    side, wide = 2 * model.config.radius + 1, with_edges(coarse, model.config.radius)
    shifted = [wide[..., y : y + height, x : x + width] for y in range(side) for x in range(side)]
    windows = jnp.stack(shifted).reshape(side, side, channels, -1)
    present = jnp.moveaxis(pyramid.present((channels, count, *shape)), -3, 0)
    details = regression.sample(
        jax.tree.map(lambda x: x[level], model.emissions),
        labels.ravel(),
        context.evaluate(model.config.context, windows),
        noise,
        present.reshape(noise.shape),
    )
    bands = jnp.moveaxis(details.reshape(present.shape), 0, -3)
    return pyramid.merge(coarse, bands, shape, model.config.pyramid)
