"""Image file formats. Each module's `open_pages` presents a file as `Pages`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

type Window = tuple[slice, slice]
"""Rows and columns, as `numpy.s_[top:bottom, left:right]` gives them."""

type Layout = Literal["bands", "frames"]
"""Whether a file's pages are the bands of one image, or are separate images."""

type Plane = tuple[np.ndarray, np.ndarray | None]
"""Pixels `[H, W, bands]`, and any mask `[H, W]`: 1 for no data, 0.25 if a little transparent."""


class Pages(NamedTuple):
    """An open file, of which no pixel has been decoded yet.

    Attributes:
        shape: pages, height, width and bands of a page, as the header claims them.
        together: how many consecutive pages make one image; None if the file does not say.
        load: decodes a window of a page. The window's bounds are explicit and inside the page.
        unit: the most values that `load` decodes in one piece, however small the window.
        fields: what else the header says.
    """

    shape: tuple[int, int, int, int]
    together: int | None
    load: Callable[[int, Window], Plane]
    unit: int
    fields: Mapping[str, Any] = {}


def without_alpha(pixels: np.ndarray, alpha: int = -1) -> Plane:
    """Pixels that are less than half opaque are missing."""
    opaque = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    clear, faint = (pixels[..., alpha] < least for least in (opaque / 2, opaque))
    return np.delete(pixels, alpha, -1), np.maximum(clear, faint * np.float16(0.25))


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """`[H, W, ...]` as a viewer shows it, given its EXIF or TIFF orientation."""
    pixels = pixels.swapaxes(0, 1) if is_sideways(orientation) else pixels
    pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def is_sideways(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def to_eight_bits(pixels: np.ndarray, white: int) -> np.ndarray:
    """Stretch or shrink `0..white` to `0..255`."""
    return np.rint(pixels * np.float32(255 / white)).astype(np.uint8)
