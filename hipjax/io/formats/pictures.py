"""PNG, JPEG, BMP, WebP and GIF."""

import functools
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from hipjax.data.pictures import as_shown, has_grey_mode
from hipjax.io.formats import Pages, Plane, Window, is_sideways, upright, without_alpha

# Called directly, since `Image.open` has a pixel limit that can be changed only for the process.
_READERS: dict[str, Any] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}
_PNG_DEPTH_AT = 24


def open_pages(file: BinaryIO, kind: str) -> Pages:
    is_deep = kind == "PNG" and file.read(_PNG_DEPTH_AT + 1)[_PNG_DEPTH_AT] == 16
    file.seek(0)
    picture = _READERS[kind](file)
    count, (width, height) = getattr(picture, "n_frames", 1), picture.size
    if is_deep and count > 1:
        raise ValueError("an animated 16-bit PNG cannot be read without loss. Save it as TIFF.")
    # PNG's own `getexif` would decode the pixels, before their number has been checked.
    orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)

    @functools.lru_cache(maxsize=1)
    def decoded(page: int) -> np.ndarray:
        if is_deep:  # Pillow cuts 16-bit colour to 8 bits.
            file.seek(0)
            return np.atleast_3d(imagecodecs.png_decode(file.read()))
        picture.seek(page)
        return np.atleast_3d(np.asarray(as_shown(picture)))

    def load(page: int, window: Window) -> Plane:
        pixels = upright(decoded(page), orientation)[window]
        return without_alpha(pixels) if pixels.shape[-1] in (2, 4) else (pixels, None)

    size = (width, height) if is_sideways(orientation) else (height, width)
    bands = 1 if has_grey_mode(picture) else 3
    return Pages((count, *size, bands), 1, load, height * width * bands)
