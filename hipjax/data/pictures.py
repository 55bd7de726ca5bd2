"""Pillow's images as a viewer shows them. Pillow is imported only once one is met."""

import io
import sys
from typing import TYPE_CHECKING

import numpy as np

from hipjax.data.masks import with_holes

if TYPE_CHECKING:
    from PIL.Image import Image


def is_picture(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def pixels_of(picture: Image) -> np.ndarray:
    """Upright `[H, W]` or `[H, W, 3]`, masked where it is less than half opaque."""
    from PIL import ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode[0] in "IF":  # Deep grey, which converting would cut to 8 bits.
        return np.asarray(picture)
    pixels = np.atleast_3d(np.asarray(as_shown(picture)))
    if pixels.shape[-1] in (2, 4):
        pixels, clear = pixels[..., :-1], pixels[..., -1] < 128
        pixels = with_holes(pixels, clear) if clear.any() else pixels
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def as_shown(picture: Image) -> Image:
    """Grey or RGB, with alpha if there is any."""
    from PIL import ImageCms

    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB")  # type: ignore[assignment]
    mode = "L" if has_grey_mode(picture) else "RGB"
    return picture.convert(mode + "A" if picture.has_transparency_data else mode)


def has_grey_mode(picture: Image) -> bool:
    return picture.mode in ("1", "L", "LA", "I;16")


def is_grey(pixels: np.ndarray) -> bool:
    """Whether `[..., bands]` is one band, or grey stored as colour."""
    if pixels.shape[-1] != 3:
        return pixels.shape[-1] == 1
    return not np.ma.filled(pixels[..., 1:] != pixels[..., :1], False).any()
