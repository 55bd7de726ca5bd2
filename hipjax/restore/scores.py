"""The gradient of a log-density by the image, which by Tweedie's formula points to the clean one.

Images here are `[H, W, C]`, in units of the noise's deviation.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax import chunks
from hipjax.batch import Batch
from hipjax.hip.analysis import analyse, inner, margin_of
from hipjax.hip.model import Model, promoted
from hipjax.hip.questions import log_prob_of
from hipjax.numerics import ceil_div

LEVELS, TILE, BORDER = 4, 48, 6
"""The models' depth; the side of a unit of work; how much mirrored image counts all round."""

# Each pass sees the image moved by other rows and columns, so that no tree edge stays in place.
_SHIFTS = np.array(
    [
        [0, 7, 10, 5, 3, 12, 6, 9, 2, 13, 8, 15, 1, 14, 4, 11],
        [0, 3, 13, 6, 9, 7, 10, 4, 14, 1, 11, 8, 15, 5, 2, 12],
    ],
    np.int32,
).T
_LARGEST = 8.0
"""No noise sample is this large. Only images unlike any in training would ask for more."""


def score(model: Model, image: Array, number: Array | int, turn: Array | int) -> Array:
    """The gradient under the `number`-th shift and the `turn`-th flip or rotation.

    It is summed over tiles, each of which sees all its context, so there are no seams.
    """
    height, width, _ = image.shape
    margin, shift = margin_of(model), 2**LEVELS - 1
    counts = [ceil_div(n + 2 * BORDER + shift, TILE) for n in (height, width)]
    corners = np.indices(counts, np.int32).reshape(2, -1).T * TILE
    # One batch size for all images, so that the model compiles once.
    size = 8 if jax.default_backend() == "cpu" else 256
    batches = ceil_div(len(corners), size)
    real = (np.arange(batches * size) < len(corners)).reshape(batches, size)
    before = margin + BORDER + shift
    ends = tuple(TILE * n + 2 * margin + shift for n in counts)
    canvas, total = _canvases(image, before, ends)

    def add(total: Array, batch: tuple[Array, Array]) -> Array:
        tiles, at = _cut(canvas, batch[0], number, TILE + 2 * margin)
        return _paste(total, _of_tiles(model, tiles, np.int32(1) * turn), at, batch[1])

    total = chunks.loop(add, total, (np.resize(corners, (batches, size, 2)), real))
    return _crop(total, before, (height, width))


def log_density(model: Model, tiles: Array, turn: Array | int) -> Array:
    """The sum for turned `[N, S, S, C]` tiles, less their margins and their coarsest pixels."""
    planes = jnp.moveaxis(tiles, -1, 1)
    planes = jnp.where(turn & 1, planes[..., ::-1, :], planes)
    planes = jnp.where(turn & 2, planes[..., ::-1], planes)
    planes = jnp.where(turn & 4, planes.swapaxes(-1, -2), planes)
    model = promoted(model, tiles.dtype)
    trees = inner(analyse(model, Batch(planes)), margin_of(model))
    nothing = jnp.zeros_like(trees.coarsest_present)
    return log_prob_of(model, dataclasses.replace(trees, coarsest_present=nothing)).sum()


def shift_of(number: Array | int) -> Array:
    return jnp.asarray(_SHIFTS)[number % len(_SHIFTS)]


_of_tiles = jax.jit(jax.grad(log_density, 1))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _canvases(image: Array, before: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    for axis, length in enumerate(shape):
        places = np.arange(image.shape[axis])
        places = np.pad(places, (before, length - before - len(places)), "reflect")
        image = jnp.take(image, places, axis, mode="clip")
    return image, jnp.zeros_like(image)


@functools.partial(jax.jit, static_argnums=3)
def _cut(canvas: Array, corners: Array, number: Array, side: int) -> tuple[Array, Array]:
    at = jnp.pad(corners + (2**LEVELS - 1 - shift_of(number))[None], [(0, 0), (0, 1)])
    shape = (side, side, canvas.shape[-1])
    return jax.vmap(lambda corner: lax.dynamic_slice(canvas, corner, shape))(at), at


@functools.partial(jax.jit, donate_argnums=0)
def _paste(total: Array, tiles: Array, at: Array, real: Array) -> Array:
    numbers = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 1, 2))
    tiles = jnp.where(real[:, None, None, None], tiles, 0)
    return lax.scatter_add(total, at, tiles, numbers, mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _crop(total: Array, before: int, shape: tuple[int, int]) -> Array:
    inside = total[before : before + shape[0], before : before + shape[1]]
    return jnp.clip(jnp.nan_to_num(inside), -_LARGEST, _LARGEST)
