"""Preparing radar chips. These take `[..., H, W]`, NumPy or JAX, and return the same kind.

>>> import numpy as np
>>> chip = normalise_gain(root_magnitude(centre_crop(np.full((128, 128), 9.0), 64)))
>>> chip.shape, float(chip.max())
((64, 64), 1.0)
"""

from collections.abc import Sequence
from typing import Any


def centre_crop(images: Any, size: int | Sequence[int]) -> Any:
    """The central `size` pixels. Of an odd margin, the larger part is at the bottom or right."""
    height, width = size if isinstance(size, Sequence) else (size, size)
    *_, rows, columns = images.shape
    if not (0 < height <= rows and 0 < width <= columns):
        raise ValueError(f"size: cannot crop {height} x {width} from {rows} x {columns} pixels")
    top, left = (rows - height) // 2, (columns - width) // 2
    return images[..., top : top + height, left : left + width]


def root_magnitude(images: Any) -> Any:
    """The square root of the magnitude, which brings speckle close to Gaussian."""
    return _magnitude(images) ** 0.5


def log_magnitude(images: Any, floor: float = 1e-3, *, missing: Any = None) -> Any:
    """`log(magnitude + floor * RMS)`. Speckle becomes additive, and zeros stay finite."""
    magnitude = _magnitude(images)
    return magnitude.__array_namespace__().log(magnitude + floor * _rms(magnitude, missing))


def normalise_gain(images: Any, *, missing: Any = None) -> Any:
    """Each image divided by its RMS over the pixels that are not `missing`."""
    return _inexact(images) / _rms(_magnitude(images), missing)


def _inexact(images: Any) -> Any:
    is_wide = images.dtype.kind in "fc" and images.dtype.itemsize >= 4
    return images if is_wide else images.astype("float32")


def _magnitude(images: Any) -> Any:
    return abs(_inexact(images))


def _rms(magnitude: Any, missing: Any) -> Any:
    """1 for an image of zeros. Dividing by the peak first keeps the squares in range."""
    xp, axes = magnitude.__array_namespace__(), {"axis": (-2, -1), "keepdims": True}
    counted = xp.ones_like(magnitude)
    if missing is not None:
        magnitude, counted = (
            xp.where(xp.broadcast_to(missing, x.shape), 0, x) for x in (magnitude, counted)
        )
    peak = xp.max(magnitude, **axes)
    unit = xp.where(peak > 0, peak, 1)
    power = xp.sum((magnitude / unit) ** 2, **axes) / xp.maximum(xp.sum(counted, **axes), 1)
    return unit * xp.sqrt(xp.where(peak > 0, power, 1))
