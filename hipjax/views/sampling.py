"""Exact samples of views."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from hipjax import pyramid
from hipjax.pyramid import Pyramid
from hipjax.views.features import by_pixel, to_pose
from hipjax.views.model import Views


def sample(key: Array, views: Views, count: int) -> Array:
    """Draw `[count, H, W(, C)]`, exactly."""
    images = _sample(jax.random.split(key, count), views)
    return images[:, 0] if views.frame.channels is None else jnp.moveaxis(images, 1, -1)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def _sample(key: Array, views: Views) -> Array:
    frame, units, dtype = views.frame, views.units, views.means.dtype
    keys = iter(jax.random.split(key, 4 + frame.levels))
    view = jax.random.choice(next(keys), len(views.active), p=views.active)
    noise = jax.random.normal(next(keys), views.log_spread.shape, dtype)
    coarsest, details = views.means[view] + jnp.exp(views.log_spread) * noise, []
    for level, log_spread in enumerate(jnp.split(views.detail_log_spread[view], frame.levels)):
        spread = jnp.exp(by_pixel(frame, log_spread, 2 ** (frame.levels - 1 - level))).swapaxes(
            0, 1
        )
        squashed = spread * jax.random.normal(next(keys), spread.shape, dtype)
        details.append(jnp.sinh(squashed) * units.detail_unit[level, :, None, None, None])
    height, width = (n << frame.levels for n in frame.grid)
    pixels = pyramid.reconstruct(Pyramid(tuple(details), coarsest), (height, width))
    pixels = to_pose(
        frame, pixels, jax.random.randint(next(keys), (), 0, frame.poses), 2**frame.levels
    )
    whole = jax.random.normal(next(keys), (len(pixels), *frame.size), dtype)
    whole = jnp.sinh(whole.at[:, :height, :width].set(pixels))
    return units.centre[:, None, None] + units.pixel_unit[:, None, None] * whole
