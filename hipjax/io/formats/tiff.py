"""TIFF, of which only the strips or tiles that a window touches are read."""

import itertools
import math
import struct
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from hipjax.io.formats import (
    Pages,
    Plane,
    Window,
    is_sideways,
    pictures,
    to_eight_bits,
    upright,
    without_alpha,
)


def open_pages(file: BinaryIO) -> Pages:
    # OME metadata can name other files, which the user has not asked to read.
    tiff = tifffile.TiffFile(file, _multifile=False)
    _refuse_truncated(tiff)
    whole = [s for s in tiff.series if not s.keyframe.is_reduced] or tiff.series
    stacks = [s for s in whole if not s.keyframe.is_mask]
    masks = [s for s in whole if s.keyframe.is_mask]
    first = stacks[0].keyframe
    if len({(s.keyframe.shaped, s.dtype) for s in stacks}) > 1:
        raise ValueError("its pages differ in size or type. Save them as separate files.")
    planes, depth, height, width, samples = first.shaped
    if depth > 1 or first.dtype is None or first.dtype.kind not in "buif":
        raise ValueError(f"expected flat pages of real numbers, got {first.dtype} {first.shape}")

    count, together, order = _arrangement(stacks)
    fields = _fields(tiff, first)
    # As in GDAL, georeferencing overrides orientation.
    orientation = 1 if first.is_geotiff else fields.get("Orientation", 1)

    def load(page: int, window: Window) -> Plane:
        stack, index = (stacks[0], order(page)) if len(stacks) == 1 else _locate(stacks, page)
        stored = _stored_window(window, (height, width), orientation)
        pixels, missing = _as_shown(stack.keyframe, _read(stack, index, stored), fields)
        if masks:
            missing = _either(missing, _read(masks[0], 0, stored)[..., 0] == 0)
        missing = None if missing is None else upright(missing, orientation)
        return upright(pixels, orientation), missing

    size = (width, height) if is_sideways(orientation) else (height, width)
    unit = max(1 if s.dataoffset else math.prod(s.keyframe.chunks) for s in stacks + masks)
    return Pages((count, *size, planes * samples), together, load, unit, fields)


def _refuse_truncated(tiff: Any) -> None:
    """tifffile would return the pages before the break, with no error."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if not len(tiff.pages) or struct.unpack(
        tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize)
    ) != (0,):
        raise ValueError("its list of pages is cut short")


def _length(stack: Any) -> int:
    return stack.size // max(stack.keyframe.size, 1)


def _arrangement(stacks: list[Any]) -> tuple[int, int | None, Any]:
    """The number of pages, how many make an image, and a renumbering that puts bands together."""
    count, stack = sum(map(_length, stacks)), stacks[0]
    leading = dict(zip(stack.axes[: stack.ndim - stack.keyframe.ndim], stack.shape, strict=False))
    if len(stacks) > 1 or any(n > 1 and axis not in "CEZT" for axis, n in leading.items()):
        return count, 1 if count == 1 else None, int
    bands_last = sorted(leading, key=lambda axis: axis in "CE")

    def order(page: int) -> int:
        place = np.unravel_index(page, [leading[axis] for axis in bands_last] or [1])
        index = [place[bands_last.index(axis)] for axis in leading]
        return int(np.ravel_multi_index(index, list(leading.values()))) if leading else 0

    return count, leading.get("C", 1) * leading.get("E", 1), order


def _locate(stacks: list[Any], page: int) -> tuple[Any, int]:
    for stack in stacks:
        if page < _length(stack):
            break
        page -= _length(stack)
    return stack, page


def _stored_window(window: Window, size: tuple[int, int], orientation: int) -> Window:
    """The window of the stored pixels that `upright` turns into this one."""
    places = (np.broadcast_to(x, size) for x in np.indices(size, sparse=True))
    rows, columns = (upright(x, orientation)[window][[0, -1], [0, -1]] for x in places)
    return slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)


def _read(stack: Any, index: int, window: Window) -> np.ndarray:
    """A window `[h, w, samples]` of one page."""
    key, (rows, columns) = stack.keyframe, window
    planes, _, height, width, samples = key.shaped
    if stack.dataoffset is None:
        pixels = _decode(stack[index], key, window)
    else:
        dtype, shape = (
            key.dtype.newbyteorder(key.parent.byteorder),
            (planes, height, width, samples),
        )
        start = stack.dataoffset + index * key.nbytes
        pixels = key.parent.filehandle.memmap_array(dtype, shape, start)[:, rows, columns]
    return np.array(pixels.transpose(1, 2, 0, 3), key.dtype).reshape(*pixels.shape[1:3], -1)


def _decode(page: Any, key: Any, window: Window) -> np.ndarray:
    if page is None:
        raise ValueError("its metadata lists a page that it does not hold")
    (planes, _, height, width, samples), (rows, columns) = key.shaped, window
    tall, wide = (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, width)
    shape = (planes, rows.stop - rows.start, columns.stop - columns.start, samples)
    pixels, file = np.zeros(shape, key.dtype), key.parent.filehandle
    for plane, row, column in itertools.product(
        range(planes),
        range(rows.start // tall, math.ceil(rows.stop / tall)),
        range(columns.start // wide, math.ceil(columns.stop / wide)),
    ):
        index = (plane * math.ceil(height / tall) + row) * math.ceil(width / wide) + column
        top, left = row * tall - rows.start, column * wide - columns.start
        target = pixels[plane, max(top, 0) : top + tall, max(left, 0) : left + wide]
        start, length = page.dataoffsets[index], page.databytecounts[index]
        if start + length > file.size:
            raise ValueError("its pixels are cut short")
        if not length:  # GDAL's sparse files leave out the blocks that hold no data.
            target[...] = key.nodata
            continue
        file.seek(start)
        data = file.read(length)  # Before `key.decode`, whose first use moves in the file.
        block = key.decode(data, index, jpegtables=page.jpegtables)[0][0]
        target[...] = block[max(-top, 0) :, max(-left, 0) :][: len(target), : target.shape[1]]
    return pixels


def _as_shown(key: Any, pixels: np.ndarray, fields: dict[str, Any]) -> Plane:
    missing, kind = None, key.photometric
    extras = list(key.extrasamples)
    if alpha := [i for i, extra in enumerate(extras) if extra != EXTRASAMPLE.UNSPECIFIED]:
        pixels, missing = without_alpha(pixels, alpha[0] - len(extras))
    if "GDAL_NODATA" in fields:
        missing = _either(missing, is_no_data(pixels, fields["GDAL_NODATA"]))

    is_jpeg = key.compression == tifffile.COMPRESSION.JPEG  # Its decoder returns RGB.
    if kind == PHOTOMETRIC.PALETTE:
        colours = key.colormap.T  # Some writers store 8-bit colours in its 16 bits.
        return (colours >> 8 * (colours.max() > 255)).astype(np.uint8)[pixels[..., 0] + 0], missing
    if kind == PHOTOMETRIC.SEPARATED and pixels.dtype == np.uint8 and pixels.shape[-1] == 4:
        inks = Image.frombytes("CMYK", pixels.shape[1::-1], pixels.tobytes())
        inks.info["icc_profile"] = key.iccprofile
        return np.asarray(pictures.as_shown(inks)), missing
    if kind > PHOTOMETRIC.RGB and not (kind == PHOTOMETRIC.YCBCR and is_jpeg):
        name = getattr(kind, "name", kind)
        raise ValueError(f"its colour space, {name}, is not supported. Save it as grey or RGB.")
    if pixels.dtype.kind in "bu":
        white = 2**key.bitspersample - 1
        if kind == PHOTOMETRIC.MINISWHITE:
            pixels = ~pixels if pixels.dtype == bool else white - pixels
        pixels = to_eight_bits(pixels, white) if white < 255 else pixels
    return pixels, missing


def is_no_data(pixels: np.ndarray, value: float) -> np.ndarray:
    """Where all bands hold `value`. One band at 0 is a colour; one at -9999 or NaN is a hole."""
    with np.errstate(over="ignore"):
        found = np.isnan(pixels) if math.isnan(value) else pixels == value
    is_colour = pixels.dtype.kind == "u" and pixels.shape[-1] > 1
    return found.all(-1) if is_colour else found.any(-1)


def _either(a: np.ndarray | None, b: np.ndarray) -> np.ndarray:
    return b if a is None else np.maximum(a, b)


def _fields(tiff: Any, page: Any) -> dict[str, Any]:
    """The first page's tags by name, and the pixel size that ImageJ or OME keep outside them."""
    fields = {
        tag.name: tag.value for tag in page.tags if not tag.name.startswith(("Strip", "Tile"))
    }
    if "GDAL_NODATA" in fields:
        fields["GDAL_NODATA"] = float(fields["GDAL_NODATA"].replace(",", "."))
    if tiff.is_imagej:
        fields["ImageJ"] = {k: v for k, v in tiff.imagej_metadata.items() if k in ("unit", "yunit")}
    if tiff.is_ome:
        images = tifffile.xml2dict(tiff.ome_metadata)["OME"].get("Image", {})
        pixels = (images[0] if isinstance(images, list) else images).get("Pixels", {})
        fields["OME"] = {k: v for k, v in pixels.items() if k.startswith("PhysicalSize")}
    return fields
