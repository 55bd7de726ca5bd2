"""The density of the coarsest image: each pixel is a regression on those before it.

Pixels on the top and left borders lack some of their neighbours, so each kind of border has a
Gaussian of its own. With no neighbours there is one Gaussian, and the pixels are independent.
"""

import jax.numpy as jnp
from jax import Array, lax

from hipjax._core import loops
from hipjax.hip import context, position, regression
from hipjax.hip.model import Model


def with_neighbours(model: Model, image: Array, widths: Array | int) -> Array:
    """Before the planes of `[N, planes, h, w]`, those of each neighbour. `widths` may be `[N]`."""
    if not model.config.coarsest_neighbours:
        return image
    count, _, height, width = image.shape
    sites = places((count, height, width))
    widths = jnp.broadcast_to(widths, count).repeat(height * width)
    found = _read(model, image.swapaxes(0, 1), tuple(sites), widths).reshape(
        -1, count, height, width
    )
    return jnp.concatenate([found.swapaxes(0, 1), image], 1)


def places(grid: tuple[int, ...]) -> Array:
    """`[axes, cells]`. The barrier stops XLA from folding what follows from them into constants."""
    return lax.optimization_barrier(jnp.indices(grid, jnp.int32).reshape(len(grid), -1))


def borders(model: Model, rows: Array, columns: Array) -> Array:
    """The number of each pixel's Gaussian."""
    kinds = (rows == 0).astype(jnp.int32) + 2 * (columns == 0).astype(jnp.int32)
    return kinds if model.config.coarsest_neighbours else jnp.zeros_like(kinds)


def regressors(model: Model, positions: Array | None, earlier: Array) -> Array:
    """The context `[size, pixels]`, given the positions and the neighbours of some pixels."""
    if model.bounds is not None:
        low, high = jnp.tile(model.bounds.coarsest, (1, model.config.coarsest_neighbours))
        earlier = jnp.clip(earlier, low[:, None], high[:, None])
    if positions is None or not model.config.position:
        return earlier
    return jnp.concatenate([position.waves(positions), earlier])


def sample(model: Model, noise: Array, true_height: Array | int, true_width: Array | int) -> Array:
    """From standard normal `noise`, `[channels, N, h, w]`, to pixels of that shape."""
    _, count, height, width = noise.shape

    def drawn(image: Array, *at: Array) -> Array:
        own, whole = noise.at[:, *at].get(mode="clip"), jnp.array([true_height, true_width])
        where = position.fractions(jnp.stack(at[1:]), whole[:, None], own.dtype)
        earlier = _read(model, image, at, true_width)
        given = regressors(model, where, earlier)
        kinds = lax.optimization_barrier(borders(model, *at[1:]))  # As in `places`.
        return regression.sample(model.coarsest, kinds, given, own, jnp.ones_like(own, bool))

    if not model.config.coarsest_neighbours:
        return drawn(noise, *places(noise.shape[1:])).reshape(noise.shape)
    slope = context.earlier(model.config.coarsest_neighbours).slope
    images, rows = places((count, height))

    def wavefront(front: Array, image: Array) -> Array:
        columns = front.astype(rows.dtype) - slope * rows
        at = images, rows, jnp.where(columns < 0, width, columns)
        return image.at[:, *at].set(drawn(image, *at), mode="drop")

    return loops.fori_loop(width + slope * (height - 1), wavefront, jnp.zeros_like(noise))


def _read(model: Model, planes: Array, at: tuple[Array, ...], widths: Array | int) -> Array:
    """From `[planes, N, h, w]`, what some pixels read: `[neighbours * planes, pixels]`.

    A neighbour beyond the image is the nearest pixel within it, or zero if that comes no earlier.
    """
    images, rows, columns = at
    offsets = context.earlier(model.config.coarsest_neighbours)
    down, across = (jnp.asarray(x, rows.dtype)[:, None] for x in offsets)
    row = jnp.maximum(rows[None] + down, 0)
    column = jnp.clip(columns[None] + across, 0, jnp.reshape(widths, (1, -1)) - 1)
    found = planes.at[:, images[None], row, column].get(mode="clip")
    is_earlier = (row < rows[None]) | (column < columns[None])
    return lax.collapse(
        jnp.where(is_earlier[None], found, jnp.zeros_like(found)).swapaxes(0, 1), 0, 2
    )
