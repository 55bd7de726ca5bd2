"""Sentinels: values such as -9999 or 1e30 that stand for no data, but are not marked as missing."""

from collections.abc import Iterable

import numpy as np
from jax.sharding import Mesh

from hipjax._core.devices import from_all_hosts
from hipjax.data.batch import Batch
from hipjax.data.histograms import counted, merged
from hipjax.data.inputs import Images

GAP, RARE, VAST = 10, 0.01, 1e6
"""A channel's least or greatest value is a sentinel if it is rare, and lies beyond all other values
by `GAP` times their range. Beyond `VAST` times, where float32 could not hold both, it need not be
rare. If all others are equal, as in a binary image, it is no sentinel."""


def fences(data: Iterable[Images], channels: int | None, mesh: Mesh | None) -> np.ndarray | None:
    """`[2, channels]`: all but the sentinels lie between these. None if there is no sentinel."""
    summaries = [_Extremes() for _ in range(channels or 1)]
    # No 8-bit value is far enough to do harm.
    parts = (x for images in data for x in images.parts if x.images.dtype.itemsize > 1)
    for pixels in (x for part in parts for x in counted(part, channels)):
        for summary, values in zip(summaries, pixels.T, strict=True):
            summary.add(values)
    tables = from_all_hosts(mesh, np.array([summary.table for summary in summaries]))
    found = np.array([_fence(*merged(np.hstack(own))) for own in tables.swapaxes(0, 1)]).T
    return found if np.isfinite(found).any() else None


def marked(images: Images, fence: np.ndarray | None) -> Images:
    """With the pixels beyond a fence missing."""

    def mark(part: Batch) -> Batch:
        assert fence is not None
        pixels = np.asarray(part.images)
        pixels = pixels if images.channels else pixels[..., None]
        beyond = ((pixels < fence[0]) | (pixels > fence[1])).any(-1)
        return part._replace(
            missing=beyond if part.missing is None else beyond | np.asarray(part.missing)
        )

    return (
        images
        if fence is None
        else Images(list(map(mark, images.parts)), images.channels, images.leading)
    )


class _Extremes:
    """Values and their counts: the two least, the two greatest, and one for all the rest."""

    def __init__(self) -> None:
        self.table = np.zeros((2, 5))

    def add(self, values: np.ndarray) -> None:
        low, high = values.min(), values.max()
        inner = values[(values > low) & (values < high)]
        ends = np.unique([low, high, *([inner.min(), inner.max()] if inner.size else [])])
        own = [np.count_nonzero(values == end) for end in ends]
        new = np.array([[*ends, ends[len(ends) // 2]], [*own, values.size - sum(own)]], float)
        distinct, counts = merged(np.hstack([self.table, new]))
        kept = np.unique(
            np.clip([0, 1, len(distinct) - 2, len(distinct) - 1], 0, len(distinct) - 1)
        )
        self.table = np.zeros((2, 5))
        self.table[:, : len(kept)] = distinct[kept], counts[kept]
        self.table[:, -1] = distinct[len(distinct) // 2], counts.sum() - counts[kept].sum()


def _fence(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Of the readings with a sentinel at both ends or at one, the first that holds."""
    for below, above in ((1, 1), (1, 0), (0, 1)):
        if len(rest := values[below : len(values) - above]) < 2:
            continue
        gaps = np.array([rest[0] - values[0], values[-1] - rest[-1]])
        least = np.where(counts[[0, -1]] <= RARE * counts.sum(), GAP, VAST) * np.ptp(rest)
        if (gaps > least)[[bool(below), bool(above)]].all():
            return rest[0] if below else -np.inf, rest[-1] if above else np.inf
    return -np.inf, np.inf
