"""Random samples of the training images' trees, shifted, reflected and part held out."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core import devices, threads
from hipjax._core.compiling import program
from hipjax._core.numerics import power_of_two
from hipjax.data import reservoir
from hipjax.data.batch import Batch, flatten, shifted
from hipjax.data.streams import TrainingSet
from hipjax.data.tiling import Tiles
from hipjax.hip import forest
from hipjax.hip.analysis import Analysis
from hipjax.hip.fit.symmetries import Symmetries
from hipjax.hip.model import Model
from hipjax.pyramid import level_shape

TEACHING, STRADDLING, HELD_OUT = range(3)
"""How a tree lies to the held-out pixels: it covers none of them, some, or only them."""


@dataclasses.dataclass(frozen=True)
class Pool:
    """Trees in random order; beyond the first `count`, empty ones make up a round number.

    Attributes:
        share: the fraction that they are of the trees in the data. Under shifts it may exceed one.
        roles: `TEACHING`, `STRADDLING` or `HELD_OUT` for each.
        owners: the number of each one's image.
    """

    trees: Analysis
    count: int
    share: float
    roles: np.ndarray
    owners: np.ndarray

    def weights(self, role: int | None = None) -> np.ndarray:
        """Zero for the trees of other roles, unless the data is too small to have both."""
        weights = np.asarray(self.trees.weights)
        can_split = all(weights[self.roles == own].any() for own in (TEACHING, HELD_OUT))
        return weights * (self.roles == role) if can_split and role is not None else weights


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """One in every `period` square blocks of pixels, staggered from row to row and image to image.

    It is a set of pixels, so no shift of the pyramid lets a held-out value teach.
    """

    side: int = 1
    period: int = 1

    def roles(self, images: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """For trees no larger than a block, given two opposite corners, `[2, trees]`."""
        ends = first // self.side, last // self.side
        held = [(images + 3 * y[0] + x[1]) % self.period == 1 for y in ends for x in ends]
        return np.any(held, 0).astype(np.int32) + np.all(held, 0)


def draw(
    images: TrainingSet,
    model: Model,
    random: np.random.Generator,
    capacity: int,
    hold_out: HoldOut | None = None,
    shifts: int = 0,
    symmetries: Symmetries | None = None,
) -> Pool:
    """In one pass over the data.

    Each image is seen as it is, or under so many random `shifts`, each with random `symmetries`.
    """
    seeds = [int(random.integers(2**63)) for _ in range(shifts or 1)]
    view = _View(hold_out or HoldOut(), shifts > 0, symmetries or Symmetries())
    host, hosts = devices.hosts(images.mesh)
    # Images are numbered as if the hosts had taken turns with one list.
    batches = ((numbers * hosts + host, tiles, seed) for numbers, tiles in images for seed in seeds)
    parts = threads.each(lambda batch: _trees(model, *batch, view), batches, images.mesh)
    # Where trees are drawn from the pool by weight, empty ones cost nothing and save a compilation.
    (trees, *marks), seen = reservoir.draw(parts, capacity, images.mesh, hold_out is not None)
    if not seen:
        raise ValueError("images: no pixel counts. Check weights, sizes and missing.")
    share = min(capacity / seen, 1) * len(seeds)
    return Pool(trees, min(seen, capacity), share, *map(np.asarray, marks))


class _View(NamedTuple):
    hold_out: HoldOut
    is_shifted: bool
    symmetries: Symmetries


def _trees(
    model: Model, numbers: np.ndarray, tiles: Tiles, seed: int, view: _View
) -> tuple[np.ndarray, tuple[Analysis, np.ndarray, np.ndarray]]:
    """The priorities of one batch's trees under one seed, and the trees with roles and owners."""
    levels, is_transposed = model.config.depth, view.symmetries.axes and seed % 2
    tiles = _transposed(tiles) if is_transposed else tiles
    shape = tiles.batch.images.shape[1:3]
    origins, sizes = np.zeros((len(numbers), 2), int), np.tile(shape, (len(numbers), 1))
    if tiles.window is not None:
        origins, sizes = jax.device_get((tiles.window.origin, tiles.window.whole))
    # Under many shifts, the same padding would be analysed many times over.
    shape = tuple(min(n, power_of_two(sizes.max())) for n in shape)

    drawn = reservoir.priorities(seed, numbers[:, None], np.arange(5)[None])
    most = np.clip(sizes // 2, 1, 2**levels if view.is_shifted else 1).astype(np.uint64)
    shifts, flips = (drawn[:, :2] % most).astype(np.int32), drawn[:, 2:] % 2 > 0
    flips &= view.symmetries[:3]
    trees = _trees_of(shape, model, tiles, shifts, flips)

    slots, *grid = np.indices((len(numbers), *level_shape(shape, levels))).reshape(3, -1)
    origin, extent = origins[slots].T, np.minimum(sizes - origins, shape)[slots].T
    first = (np.array(grid) << levels) + shifts[slots].T
    corners = np.array([first, np.minimum(first + 2**levels, extent) - 1])
    corners = origin + np.where(flips[slots, :2].T, extent - 1 - corners, corners)
    roles = view.hold_out.roles(numbers[slots], *corners[:, :: -1 if is_transposed else 1])
    drawn = reservoir.priorities(seed, numbers[slots], *(grid + (origin >> levels)))
    drawn = np.where(np.asarray(trees.weights) > 0, drawn, reservoir.NEVER)
    return drawn, (trees, roles, numbers[slots].astype(np.int32))


@program()
def _transposed(tiles: Tiles) -> Tiles:
    (pixels, sizes, missing, weights), window = tiles
    pixels, missing = jax.tree.map(lambda x: x.swapaxes(1, 2), (pixels, missing))
    sizes, window = jax.tree.map(lambda x: x[:, ::-1], (sizes, window))
    return Tiles(Batch(pixels, sizes, missing, weights), window)


@program(0)
def _trees_of(
    shape: tuple[int, ...], model: Model, tiles: Tiles, shifts: Array, flips: Array
) -> Analysis:
    """`flips` are those of the rows, the columns and the values."""
    batch = tiles.batch
    pixels, missing = jax.tree.map(
        lambda x: x[:, *map(slice, shape)], (batch.images, batch.missing)
    )
    planes = flatten(
        batch._replace(images=pixels, missing=missing), model.config.channels, tiles.window
    )
    negative = 2 * model.offset.astype(planes.pixels.dtype)[None, :, None, None] - planes.pixels
    pixels = jnp.where(flips[:, 2, None, None, None], negative, planes.pixels)
    return forest.trees_of(model, shifted(planes._replace(pixels=pixels), shifts, flips[:, :2]))
