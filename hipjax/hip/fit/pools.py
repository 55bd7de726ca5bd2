"""Random samples of the training images' trees, under shifts of the pyramid and part held out."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from hipjax._core import devices
from hipjax._core.compiling import program
from hipjax._core.numerics import power_of_two
from hipjax.data import reservoir
from hipjax.data.batch import flatten, shifted
from hipjax.data.streams import TrainingSet
from hipjax.data.tiling import Tiles
from hipjax.hip import forest
from hipjax.hip.analysis import Analysis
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
    """

    trees: Analysis
    count: int
    share: float
    roles: np.ndarray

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
        """For trees no larger than a block, given their first and last pixels, `[2, trees]`."""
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
) -> Pool:
    """In one pass over the data. Each image is seen as it is, or under so many random `shifts`."""
    seeds = [int(random.integers(2**63)) for _ in range(shifts or 1)]
    parts = _trees(images, model, seeds, hold_out or HoldOut(), shifts > 0)
    # Where trees are drawn from the pool by weight, empty ones cost nothing and save a compilation.
    (trees, roles), seen = reservoir.draw(parts, capacity, images.mesh, hold_out is not None)
    if not seen:
        raise ValueError("images: no pixel counts. Check weights, sizes and missing.")
    return Pool(trees, min(seen, capacity), min(capacity / seen, 1) * len(seeds), np.asarray(roles))


def _trees(
    images: TrainingSet, model: Model, seeds: list[int], hold_out: HoldOut, is_shifted: bool
) -> Iterator[tuple[np.ndarray, tuple[Analysis, np.ndarray]]]:
    """Images are numbered as if the hosts had taken turns with one list."""
    levels, (host, hosts) = model.config.depth, devices.hosts(images.mesh)
    for numbers, tiles in images:
        numbers, shape = numbers * hosts + host, tiles.batch.images.shape[1:3]
        origins, sizes = np.zeros((len(numbers), 2), int), np.tile(shape, (len(numbers), 1))
        if tiles.window is not None:
            origins, sizes = jax.device_get((tiles.window.origin, tiles.window.whole))
        if len(seeds) > 1:  # The same padding would be analysed many times over.
            shape = tuple(min(n, power_of_two(sizes.max())) for n in shape)
        grid = np.indices((len(numbers), *level_shape(shape, levels))).reshape(3, -1)
        slots, places = grid[0], grid[1:] + (origins[grid[0]].T >> levels)
        most = np.clip(sizes // 2, 1, 2**levels if is_shifted else 1).astype(np.uint64)
        for seed in seeds:
            drawn = reservoir.priorities(seed, numbers[:, None], np.arange(2)[None])
            shifts = (drawn % most).astype(np.int32)
            trees, first = (
                _trees_of(shape, model, tiles, shifts),
                (places << levels) + shifts[slots].T,
            )
            last = np.minimum(first + 2**levels, sizes[slots].T) - 1
            drawn = reservoir.priorities(seed, numbers[slots], *places)
            drawn = np.where(np.asarray(trees.weights) > 0, drawn, reservoir.NEVER)
            yield drawn, (trees, hold_out.roles(numbers[slots], first, last))


@program(0)
def _trees_of(shape: tuple[int, ...], model: Model, tiles: Tiles, shifts: Array) -> Analysis:
    batch = tiles.batch
    pixels, missing = jax.tree.map(
        lambda x: x[:, *map(slice, shape)], (batch.images, batch.missing)
    )
    planes = flatten(
        batch._replace(images=pixels, missing=missing), model.config.channels, tiles.window
    )
    return forest.trees_of(model, shifted(planes, shifts))
