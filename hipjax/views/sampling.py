"""Exact samples of views."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from hipjax import pyramid
from hipjax._core.compiling import program
from hipjax.data.shapes import count_of
from hipjax.pyramid import BANDS, Pyramid
from hipjax.views.features import by_pixel, to_pose
from hipjax.views.model import Views


def sample(key: Array, views: Views, count: int | Sequence[int]) -> Array:
    """Draw `[count, H, W(, C)]`, exactly. `count` may also be the result's whole shape."""
    return _samples(count_of(count, views.frame.shape), key, views)


@program(0)
def _samples(leading: tuple[int, ...], key: Array, views: Views) -> Array:
    planes = jax.vmap(_sample, (0, None))(jax.random.split(key, math.prod(leading)), views)
    return jnp.moveaxis(planes, 1, -1).reshape(leading + views.frame.shape)


def _sample(key: Array, views: Views) -> Array:
    frame, units, dtype = views.frame, views.units, views.means.dtype
    keys = iter(jax.random.split(key, 4 + frame.levels))
    view = jax.random.choice(next(keys), len(views.active), p=views.active)
    noise = jax.random.normal(next(keys), views.log_std.shape, dtype)
    coarsest, details = views.means[view] + jnp.exp(views.log_std) * noise, []
    cells = views.detail_log_std.shape[2:]
    for level, log_std in enumerate(
        views.detail_log_std[view].reshape(frame.levels, BANDS, *cells)
    ):
        std = jnp.exp(by_pixel(frame, log_std, 2 ** (frame.levels - 1 - level))).swapaxes(0, 1)
        squashed = std * jax.random.normal(next(keys), std.shape, dtype)
        details.append(jnp.sinh(squashed) * units.detail_unit[level, :, None, None, None])
    height, width = (n << frame.levels for n in frame.grid)
    pixels = (
        pyramid.reconstruct(Pyramid(tuple(details), coarsest), (height, width))
        if details
        else coarsest
    )
    pixels = to_pose(
        frame, pixels, jax.random.randint(next(keys), (), 0, frame.poses), 2**frame.levels
    )
    whole = jax.random.normal(next(keys), (len(pixels), *frame.size), dtype)
    whole = jnp.sinh(whole.at[:, :height, :width].set(pixels))
    return units.centre[:, None, None] + units.pixel_unit[:, None, None] * whole
