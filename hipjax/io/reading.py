"""Reading one image file."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hipjax._core.extras import needs
from hipjax._core.limits import MAX_PIXELS, pixels_in
from hipjax.data.masks import with_holes
from hipjax.data.pictures import is_grey
from hipjax.io.formats import Layout, Pages, Window, to_eight_bits

with needs("io"):
    from hipjax.io.formats import arrays, phoenix, pictures, tiff

type Location = str | os.PathLike[str]

_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "PGM": rb"P[1-6]\s+[#0-9]",
    "npy": rb"\x93NUMPY",
    "Phoenix": rb"\s*\[PhoenixHeaderVer",
}


class Header(NamedTuple):
    """What a file says of itself.

    Attributes:
        format: such as "PNG", "TIFF" or "Phoenix".
        frames: how many separate images it holds.
        size: their height and width, as a viewer shows them.
        fields: a TIFF's tags or a Phoenix header's fields, by name.
    """

    format: str
    frames: int
    size: tuple[int, int]
    fields: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to read files. Every reading function takes these as keywords.

    Attributes:
        pages: whether a multi-page file holds the "bands" of one image, or separate "frames" such
            as depths or times. By default, what the file declares.
        no_data: a value that marks missing pixels, besides any that the file declares.
        max_pixels: a header that claims more is refused before memory is allocated.
        opaque_only: a pixel is missing if it is transparent at all, and not only if more than half.
    """

    pages: Layout | None = None
    no_data: float | None = None
    max_pixels: int = MAX_PIXELS
    opaque_only: bool = False

    def __post_init__(self) -> None:
        if self.pages not in ("bands", "frames", None):
            raise ValueError(f"pages: expected 'bands', 'frames' or None, got {self.pages!r}")


def read(path: Location, *, window: Window | None = None, **options: Any) -> np.ndarray:
    """A file's pixels as a viewer shows them, with every bit kept: `[H, W]` or `[H, W, C]`.

    A file of several frames gives `[N, H, W(, C)]`. If any pixel is transparent or holds no data,
    the result is a masked array, whose mask hipjax's functions take as `missing`.

    Args:
        path: PNG, JPEG, TIFF, BMP, WebP, GIF, PGM, `.npy` or Phoenix, known by its content.
        window: `numpy.s_[top:bottom, left:right]`. Of a TIFF or `.npy`, no more than that is read.
            A window has the file's own bands, even if they are equal.
        options: see `Options`.
    """
    with opened(path, Options(**options)) as file:
        window, is_whole = file.inside(window or np.s_[:, :]), window is None
        file.refuse_huge(window, file.header.frames)
        frames = [file.load(frame, window) for frame in range(file.header.frames)]
    if len({frame.shape for frame in frames}) > 1:  # An animation may turn to colour midway.
        frames = [frame.repeat(3 // frame.shape[-1], -1) for frame in frames]
    pixels = frames[0] if len(frames) == 1 else _stack(frames)
    return pixels[..., 0] if pixels.shape[-1] == 1 or (is_whole and is_grey(pixels)) else pixels


def read_header(path: Location, **options: Any) -> Header:
    """A file's `Header`. No pixel is decoded."""
    with opened(path, Options(**options)) as file:
        return file.header


def read_windows(
    path: Location, side: int = 1024, **options: Any
) -> Iterator[tuple[int, Window, np.ndarray]]:
    """Go through a file of any size: yields the frame, the window, and what `read` gives for it."""
    with opened(path, Options(**options)) as file:
        for frame, window in file.windows(side):
            pixels = file.load(frame, window)
            yield frame, window, pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def format_of(file: BinaryIO) -> str | None:
    start = file.read(64)
    file.seek(0)
    return next((k for k, mark in _SIGNATURES.items() if re.match(mark, start, re.DOTALL)), None)


@dataclasses.dataclass(frozen=True)
class File:
    """An open image file, whose pages are grouped into frames."""

    path: Location
    header: Header
    pages: Pages
    options: Options

    def load(self, frame: int, window: Window) -> np.ndarray:
        """`[h, w, bands]`, masked if any pixel is missing."""
        self.refuse_huge(window)
        each = self.pages.shape[0] // self.header.frames
        with _naming(self.path):
            planes = [self.pages.load(frame * each + page, window) for page in range(each)]
            pixels = np.concatenate([np.asarray(pixels) for pixels, _ in planes], -1)
        masks = [mask for _, mask in planes if mask is not None]
        if self.options.no_data is not None:
            masks.append(tiff.is_no_data(pixels, self.options.no_data))
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        pixels = to_eight_bits(pixels, 1) if pixels.dtype == bool else pixels
        least = 0.25 if self.options.opaque_only else 1
        if not np.any(missing := np.any([mask >= least for mask in masks], 0)):
            return pixels
        return with_holes(pixels, missing)

    def windows(self, side: int) -> Iterator[tuple[int, Window]]:
        if side < 1:
            raise ValueError(f"side: expected at least 1, got {side}")
        height, width = self.header.size
        for frame in range(self.header.frames):
            for top in range(0, height, side):
                for left in range(0, width, side):
                    yield frame, self.inside(np.s_[top : top + side, left : left + side])

    def inside(self, window: Window) -> Window:
        rows, columns = (range(n)[part] for n, part in zip(self.header.size, window, strict=True))
        if not all(isinstance(x, range) and x.step == 1 and x for x in (rows, columns)):
            raise ValueError(
                f"window: expected two slices, with no step, that meet {self.path}, which is "
                f"{self.header.size}, got {window}"
            )
        return slice(rows.start, rows.stop), slice(columns.start, columns.stop)

    def refuse_huge(self, window: Window, frames: int = 1) -> None:
        count, *_, bands = self.pages.shape
        area = frames * math.prod(part.stop - part.start for part in window)
        in_all = pixels_in(area, bands * (count // self.header.frames))
        pixels = max(in_all, self.pages.unit // min(bands, 3))
        if pixels > self.options.max_pixels:
            raise ValueError(
                f"cannot read {self.path}: that takes {pixels:,} pixels at once, and the limit is "
                f"{self.options.max_pixels:,}. If that is right, raise max_pixels (--max-pixels)."
            )


@contextlib.contextmanager
def opened(path: Location, options: Options) -> Iterator[File]:
    with open(path, "rb") as file:
        with _naming(path):
            kind = format_of(file)
            pages = _open_pages(file, kind, options.pages)
            count, height, width, _ = pages.shape
            if min(pages.shape) < 1:
                raise ValueError("it has no pixels")
            together = {"bands": count, "frames": 1, None: pages.together}[options.pages]
            if together is None:
                raise ValueError(
                    "it does not say whether its pages are the bands of one image or separate "
                    "frames. Set pages='bands' or pages='frames' (--pages)."
                )
        header = Header(str(kind), count // together, (height, width), pages.fields)
        yield File(path, header, pages, options)


def _open_pages(file: BinaryIO, kind: str | None, layout: Layout | None) -> Pages:
    match kind:
        case None:
            raise ValueError(f"it is not a {', '.join(_SIGNATURES)} file")
        case "TIFF":
            return tiff.open_pages(file)
        case "Phoenix":
            return phoenix.open_pages(file)
        case "npy":
            return arrays.open_npy(file, layout)
        case "PGM":
            return arrays.open_netpbm(file)
    return pictures.open_pages(file, kind)


@contextlib.contextmanager
def _naming(path: Location) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Given a damaged file, decoders raise errors of every kind.
        raise ValueError(f"cannot read {path}: {error or type(error).__name__}") from error


def _stack(frames: list[np.ndarray]) -> np.ndarray:
    joined = np.ma.stack(frames)
    return joined if np.ma.is_masked(joined) else joined.data
