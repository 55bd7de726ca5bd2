"""The gradient of a log-density by the image, which by Tweedie's formula points to the clean one.

Images here are `[H, W, C]`, in units of the noise's deviation.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.compiling import loop, program
from hipjax._core.numerics import ceil_div
from hipjax.data import buckets
from hipjax.data.batch import Planes
from hipjax.hip.analysis import halo_of, inner
from hipjax.hip.inference import analysed, log_prob_of
from hipjax.hip.model import Model
from hipjax.restore.operators import Size, cropped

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


def score(model: Model, image: Array, size: Size, number: Array | int, turn: Array | int) -> Array:
    """The gradient under the `number`-th shift and the `turn`-th flip or rotation.

    It is summed over tiles, each of which sees all its context, so there are no seams.
    """
    margin, shift = halo_of(model.config).margin, 2**LEVELS - 1
    corners = np.array(
        [*buckets.corners([n + 2 * BORDER + shift for n in size], (TILE, TILE))], np.int32
    )
    # One batch size for all images, so that the model compiles once.
    count = 8 if jax.default_backend() == "cpu" else 256
    batches = ceil_div(len(corners), count)
    real = (np.arange(batches * count) < len(corners)).reshape(batches, count)
    before = margin + BORDER + shift
    ends = (
        TILE * ceil_div(n + 2 * BORDER + shift, TILE) + 2 * margin + shift for n in image.shape[:2]
    )
    wide, total = _mirrored(image, before, tuple(ends), size)
    number, turn = jnp.int32(number), jnp.int32(turn)

    def add(total: Array, batch: tuple[Array, Array]) -> Array:
        tiles, at = _cut(wide, batch[0], number, TILE + 2 * margin)
        return _paste(total, _of_tiles(model, tiles, turn), at, batch[1])

    total = loop(add, total, (np.resize(corners, (batches, count, 2)), real))
    return _crop(total, before, image.shape[:2], size)


def log_density(model: Model, tiles: Array, turn: Array | int) -> Array:
    """The sum for turned `[N, S, S, C]` tiles, less their margins and their coarsest pixels."""
    planes = jnp.moveaxis(tiles, -1, 1)
    planes = jnp.where(turn & 1, planes[..., ::-1, :], planes)
    planes = jnp.where(turn & 2, planes[..., ::-1], planes)
    planes = jnp.where(turn & 4, planes.swapaxes(-1, -2), planes)
    model, analysis = analysed(model, Planes(planes))
    trees = inner(analysis, halo_of(model.config).margin)
    return log_prob_of(model, dataclasses.replace(trees, roots=jnp.zeros_like(trees.roots))).sum()


def shift_of(number: Array | int) -> Array:
    return jnp.asarray(_SHIFTS)[number % len(_SHIFTS)]


_of_tiles = program()(jax.grad(log_density, 1))


@program(1, 2)
def _mirrored(image: Array, before: int, shape: tuple[int, ...], size: Size) -> tuple[Array, Array]:
    for axis, length in enumerate(shape):
        period = jnp.maximum(2 * size[axis] - 2, 1)
        places = (jnp.arange(length) - before) % period
        image = jnp.take(image, jnp.minimum(places, period - places), axis, mode="clip")
    return image, jnp.zeros_like(image)


@program(3)
def _cut(wide: Array, corners: Array, number: Array, side: int) -> tuple[Array, Array]:
    at = jnp.pad(corners + (2**LEVELS - 1 - shift_of(number))[None], [(0, 0), (0, 1)])
    shape = (side, side, wide.shape[-1])
    return jax.vmap(lambda corner: lax.dynamic_slice(wide, corner, shape))(at), at


@program(donate=0)
def _paste(total: Array, tiles: Array, at: Array, real: Array) -> Array:
    numbers = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 1, 2))
    tiles = jnp.where(real[:, None, None, None], tiles, 0)
    return lax.scatter_add(total, at, tiles, numbers, mode="promise_in_bounds")


@program(1, 2)
def _crop(total: Array, before: int, shape: tuple[int, ...], size: Size) -> Array:
    inside = total[before : before + shape[0], before : before + shape[1]]
    return cropped(jnp.clip(jnp.nan_to_num(inside), -_LARGEST, _LARGEST), size)
