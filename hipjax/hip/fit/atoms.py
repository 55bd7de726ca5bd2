"""Finding the atoms of integer images, and the warp that spreads them out."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hipjax.hip.warp import Warp

FEW_LEVELS, COVERED = 32, 0.999
"""A channel has few levels if so many values, with gaps between them, cover this share of it."""

MAJOR, MINOR, FEWEST = 0.02, 0.003, 16
"""Otherwise one spike must hold the first share of the pixels. Further atoms need the second. Any
atom needs the third, a count, so that chance in a tiny image makes none."""

SPIKE, SHOULDER = 4.0, 2.5
"""A spike is so many times as common as both values beside it. A shoulder is so many times as
common as the median of those around it."""

WIDEST, REACH = 0.5, 2.0
"""The most that a spike is stretched to, in standardised units, and the `Warp.reach` of a spike
or a level."""

GAP = 0.01
"""What is left of a gap between levels, as a share of their spacing."""

_FLAT = 0.1
"""A `Warp.reach` so short that the interval stays all but uniform."""

_LARGEST = 2**20


class Atoms(NamedTuple):
    """Those of one channel, in the images' units; `knots` and `images` are `[atoms, 2]`."""

    knots: np.ndarray
    images: np.ndarray
    reach: np.ndarray


def found(table: np.ndarray, pixels: float, scale: float, most: int) -> Atoms:
    """At most so many, from a table of `histograms.commonest`."""
    values, counts = table[:, abs(table[0]) < _LARGEST]  # Beyond, float32 holds no interval.
    is_level = counts >= max(FEWEST, pixels * (1 - COVERED) / FEW_LEVELS)
    levels = values[is_level]
    are_few = 2 <= len(levels) <= min(FEW_LEVELS, most) and counts @ is_level >= COVERED * pixels
    if are_few and (len(levels) == 2 or np.ptp(levels) >= 2 * (len(levels) - 1)):
        return _evenly_spaced(levels)
    return _stretched(values, counts, pixels, scale, most)


def warp_of(each: list[Atoms], count: int, offset: np.ndarray, scale: np.ndarray) -> Warp:
    """With room for `count` atoms in each channel."""

    def ends(x: np.ndarray, offset: float, scale: float) -> np.ndarray:
        x = (x.ravel() - offset) / scale if x.size else np.zeros(1)
        return np.pad(x, (0, 2 * count - len(x)), "edge")

    rows = [
        (ends(knots, *units), ends(images, *units), np.pad(reach, (0, count - len(reach))))
        for (knots, images, reach), *units in zip(each, offset, scale, strict=True)
    ]
    knots, images, reach = (np.array(x, offset.dtype) for x in zip(*rows, strict=True))
    return Warp(*jax.device_put((knots, images, np.maximum(reach, _FLAT))))


def _evenly_spaced(levels: np.ndarray) -> Atoms:
    """Over their own range, so that the warped image is the image with wider noise."""
    spacing = np.ptp(levels) / (len(levels) - 1)
    gaps = np.where(np.diff(levels) > 1, GAP * spacing, 0)
    edges = levels[0] + spacing * (np.arange(len(levels) + 1) - 0.5)
    images = np.column_stack([edges[:-1], edges[1:] - np.append(gaps, 0)])
    return Atoms(np.add.outer(levels, [-0.5, 0.5]), images, np.full(len(levels), REACH))


def _stretched(
    values: np.ndarray, counts: np.ndarray, pixels: float, scale: float, most: int
) -> Atoms:
    """Each in proportion to how common it is. The middle of the other values stays in place."""
    if len(values) < 2:
        return _NONE
    beside = sliding_window_view(np.pad(counts, 1), 3)[:, ::2].max(1)
    excess = counts / np.median(sliding_window_view(np.pad(counts, 8, "reflect"), 17), 1)
    is_common, is_spike = counts >= max(MINOR * pixels, FEWEST), counts >= SPIKE * beside
    if not np.any(is_common & is_spike & (counts >= MAJOR * pixels)):
        return _NONE
    chosen = np.flatnonzero(is_common & (is_spike | (excess >= SHOULDER)))
    chosen = np.sort(chosen[np.argsort(-counts[chosen], kind="stable")[:most]])
    widths = np.minimum(np.where(is_spike, 2 * excess, excess), max(WIDEST * scale, 2))[chosen]
    knots, added = np.add.outer(values[chosen], [-0.5, 0.5]), np.cumsum(np.append(0, widths - 1))
    others = np.delete(values, chosen)
    added -= added[np.searchsorted(values[chosen], np.median(others)) if len(others) else 0]
    images = knots + np.column_stack([added[:-1], added[1:]])
    return Atoms(knots, images, np.where(is_spike[chosen], REACH, 0))


_NONE = Atoms(np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0))
