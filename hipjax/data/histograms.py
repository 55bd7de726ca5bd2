"""Which values images take, and how often. This is counted on the host."""

from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from hipjax._core.devices import from_all_hosts
from hipjax._core.numerics import ceil_div, is_integer
from hipjax.data.batch import Batch
from hipjax.data.buckets import LARGEST
from hipjax.data.inputs import Images, rows

KEPT = 256
"""How many of a channel's commonest values are reported."""

_WIDEST = 2**17


def commonest(
    data: Iterable[Images], channels: int | None, mesh: Mesh | None
) -> tuple[list[np.ndarray], float]:
    """For each channel a `merged` table of its commonest values; and the number of pixels.

    Only integer images have any, since no value of a continuous one should recur.
    """
    tables, pixels = [np.zeros((2, 0))] * (channels or 1), 0
    for block in (x for images in data for part in images.parts for x in counted(part, channels)):
        pixels += len(block)
        if is_integer(block):
            pairs = zip(tables, map(_histogram, block.T), strict=True)
            tables = [_most(merged(np.hstack(pair)), _WIDEST) for pair in pairs]
    own = np.zeros((len(tables), 2, KEPT))
    for row, table in zip(own, tables, strict=True):
        row[:, : min(table.shape[1], KEPT)] = _most(table, KEPT)
    tables = [merged(np.hstack(x)) for x in from_all_hosts(mesh, own).swapaxes(0, 1)]
    return tables, from_all_hosts(mesh, np.array([pixels], float)).sum()


def merged(table: np.ndarray) -> np.ndarray:
    """A row of values above a row of counts, with each value once and in rising order."""
    values, counts = table[:, table[1] > 0]
    distinct, which = np.unique(values, return_inverse=True)
    return np.array([distinct, np.bincount(which, counts)])


def counted(part: Batch, channels: int | None) -> Iterator[np.ndarray]:
    """The pixels that count, `[pixels, channels]`, a bounded number at a time."""
    pixels, sizes, missing, weights = rows(jax.device_get(part), channels)
    count, height, width = pixels.shape[:3]
    step, tall = ceil_div(LARGEST // 4, height * width), ceil_div(LARGEST // 4, width)
    for first, top in np.ndindex(ceil_div(count, step), ceil_div(height, tall)):
        some, lines = slice(first * step, (first + 1) * step), slice(top * tall, (top + 1) * tall)
        block = pixels[some, lines]
        kept = np.ones(block.shape[:3], bool) if missing is None else ~missing[some, lines]
        if sizes is not None:
            kept &= np.arange(height)[lines, None] < sizes[some, :1, None]
            kept &= np.arange(width) < sizes[some, 1:, None]
        if weights is not None:
            kept &= weights[some, None, None] > 0
        if kept.any():
            yield (block if kept.all() else block[kept]).reshape(-1, channels or 1)


def _histogram(values: np.ndarray) -> np.ndarray:
    least, most = int(values.min()), int(values.max())
    if most - least >= _WIDEST or most >= 2**63:
        return np.array(np.unique(values, return_counts=True), float)
    counts = np.bincount(values.astype(np.int64) - least)
    return np.array([np.arange(len(counts)) + float(least), counts])


def _most(table: np.ndarray, count: int) -> np.ndarray:
    return table[:, np.argsort(-table[1], kind="stable")[:count]]
