"""Images of any sizes as equal tiles, so that any of them, in any number, share a compilation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hipjax.batch import Batch
from hipjax.masks import holes

MOST_VALUES = 2**20
"""A small model gains nothing from a larger sample."""


def most(side: int, channels: int | None) -> int:
    """How many tiles make such a sample."""
    return max(MOST_VALUES // (side**2 * (channels or 1)), 2)


def levels_for(pixels: float, sites: int) -> int:
    """The most levels, up to four, at which this many pixels still give the top one `sites`."""
    return max([1, *(levels for levels in range(2, 5) if pixels / 4**levels >= sites)])


def some(random: np.random.Generator, tiles: Sequence[Any], count: int) -> list[Any]:
    """At most `count`, chosen at random but kept in order."""
    return [tiles[index] for index in np.sort(random.permutation(len(tiles))[:count])]


def side_for(images: Sequence[Any], largest: int = 64) -> int:
    """A power of two from 16 to `largest` that holds the typical image's shorter side."""
    typical = int(np.median([min(image.shape[:2]) for image in images]))
    return min(max(2 ** (typical - 1).bit_length(), 16), largest)


def cut(image: Any, side: int) -> list[Any]:
    """The tiles of `[H, W(, C)]` that are not wholly masked, in raster order."""
    height, width = image.shape[:2]
    tiles = (
        image[y : y + side, x : x + side]
        for y in range(0, height, side)
        for x in range(0, width, side)
    )
    return [tile for tile in tiles if not np.ma.getmaskarray(tile).all()]


def stacked(tiles: Sequence[Any], count: int, side: int, like: Any, masked: bool) -> Batch:
    """A batch of `count`, padded with tiles of size zero. `like` has the channels and type."""
    images = np.zeros((count, side, side, *like.shape[2:]), np.result_type(like.dtype, np.float32))
    sizes, missing = np.zeros((count, 2), np.int32), np.zeros((count, side, side), bool)
    for number, tile in enumerate(tiles):
        sizes[number] = height, width = tile.shape[:2]
        images[number, :height, :width] = np.ma.filled(tile, 0)
        missing[number, :height, :width] = holes(tile)
    return Batch(images, sizes, missing if masked else None)
