"""The feature maps of training images, kept on the host as single trees."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from hipjax._core.numerics import power_of_four
from hipjax.data import engine
from hipjax.data.batch import Map, Planes
from hipjax.data.inputs import padded, prepare
from hipjax.data.masks import with_holes
from hipjax.data.noise import generator
from hipjax.features import trees
from hipjax.features.extractor import Extractor, levels_of

MOST_SITES = 2**14
"""A tree's parameters gain little from a larger sample of its finest sites."""


class Forest(NamedTuple):
    """Trees in the order of their images, and within each in raster order.

    Attributes:
        maps, counted: for each level `[trees, side, side, depth]`, and without the depth.
        owners: `[trees]`, the image that each is from.
        grids: for each image, the shape of its finest map.
        stride: that map's.
    """

    maps: list[np.ndarray]
    counted: list[np.ndarray]
    owners: np.ndarray
    grids: list[tuple[int, ...]]
    stride: int

    @property
    def batch(self) -> int:
        """The trees in one compiled call."""
        return min(power_of_four(len(self.owners)), max(MOST_SITES // self.counted[0][0].size, 1))


def forest_of(extractor: Extractor, images: Sequence[np.ndarray]) -> Forest:
    prepared = prepare(list(images), extractor.channels)
    maps, counted = engine.apply(
        _maps, extractor, prepared, extractor.reach("local"), as_numpy=True
    )
    grids, sizes = [x.shape for x in counted[0]], [x.size for x in counted[-1]]

    def joined(levels: list[Sequence[np.ndarray]]) -> list[np.ndarray]:
        sides = (2**n for n in reversed(range(len(levels))))
        return [np.concatenate([_blocks(x, side) for x in levels.pop(0)]) for side in sides]

    like: Any = jax.ShapeDtypeStruct((1, extractor.channels or 1, *prepared.shapes[0]), np.float32)
    stride = jax.eval_shape(_maps, extractor, Planes(like))[0][0].stride
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return Forest(joined(maps), joined(counted), owners, grids, stride)


def fitted(
    key: Array, forest: Forest, seen: np.ndarray, share: float = 1
) -> tuple[list[trees.Level], float]:
    """The parameters for this share of the `seen` images' trees, and their log-likelihood."""
    usable = np.flatnonzero(np.isin(forest.owners, seen) & forest.counted[-1][:, 0, 0])
    if not len(usable):
        raise ValueError("images: too few of their pixels hold data")
    usable = generator(key).permutation(usable)[: math.ceil(share * len(usable))]
    chosen = np.resize(usable, forest.batch)
    repeats = np.float32(max(forest.batch / len(usable), 1))
    maps, counted = ([x[chosen] for x in own] for own in (forest.maps, forest.counted))
    levels, objective = trees.fit(key, maps, counted, repeats)
    return levels, float(objective)


def surprises(levels: list[trees.Level], forest: Forest, images: np.ndarray) -> list[np.ndarray]:
    """For each of these images, in increasing order, a map that is masked where no site counts."""
    numbers, found = np.flatnonzero(np.isin(forest.owners, images)), []
    for first in range(0, len(numbers), size := min(forest.batch, 1024)):
        chosen = np.resize(numbers[first : first + size], size)
        maps, counted = ([x[chosen] for x in own] for own in (forest.maps, forest.counted))
        found.append(with_holes(np.asarray(trees.surprise(levels, maps, counted)), ~counted[0]))
    starts = np.searchsorted(forest.owners[numbers], images)
    pieces = np.split(np.ma.concatenate(found)[: len(numbers)], starts[1:])
    return [_pasted(x, forest.grids[n]) for x, n in zip(pieces, images.tolist(), strict=True)]


def _maps(extractor: Extractor, planes: Planes) -> tuple[list[Map], list[Map]]:
    maps, counted, stride = levels_of(extractor, planes)
    own, theirs = ([Map(x, stride << n) for n, x in enumerate(each)] for each in (maps, counted))
    return own, theirs


def _blocks(grid: np.ndarray, side: int) -> np.ndarray:
    whole = padded(np.asarray(grid), [n + -n % side for n in grid.shape[:2]])
    blocks = whole.reshape(-1, side, whole.shape[1] // side, side, *grid.shape[2:])
    return blocks.swapaxes(1, 2).reshape(-1, side, side, *grid.shape[2:])


def _pasted(blocks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    side = blocks.shape[1]
    rows = blocks.reshape(-(-shape[0] // side), -1, *blocks.shape[1:]).swapaxes(1, 2)
    return rows.reshape(len(rows) * side, -1, *blocks.shape[3:])[: shape[0], : shape[1]]
