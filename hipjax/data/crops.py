"""Random squares of training images, for the small models that tasks fit many of."""

from collections.abc import Sequence

import numpy as np

from hipjax._core.numerics import power_of_two
from hipjax.data.buckets import corners

MOST_VALUES = 2**20
"""A small model gains nothing from a larger sample."""


def most(side: int, channels: int | None) -> int:
    """How many tiles make such a sample."""
    return max(MOST_VALUES // (side**2 * (channels or 1)), 2)


def levels_for(pixels: float, sites: int) -> int:
    """The most levels, up to four, at which this many pixels still give the top one `sites`."""
    return max([1, *(levels for levels in range(2, 5) if pixels / 4**levels >= sites)])


def some[Tree](random: np.random.Generator, tiles: Sequence[Tree], count: int) -> list[Tree]:
    """At most `count`, chosen at random but kept in order."""
    return [tiles[index] for index in np.sort(random.permutation(len(tiles))[:count]).tolist()]


def side_for(images: Sequence[np.ndarray], largest: int = 64) -> int:
    """A power of two from 16 to `largest` that holds the typical image's shorter side."""
    typical = int(np.median([min(image.shape[:2]) for image in images]))
    return min(max(power_of_two(typical), 16), largest)


def cut(image: np.ndarray, side: int) -> list[np.ndarray]:
    """The tiles of `[H, W(, C)]` that are not wholly masked, in raster order."""
    tiles = (image[y : y + side, x : x + side] for y, x in corners(image.shape[:2], (side, side)))
    return [tile for tile in tiles if not np.ma.getmaskarray(tile).all()]
