"""What is done to a file's pixels before a model sees them, in training and ever after."""

import dataclasses
import numbers
import zlib
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hipjax import radar
from hipjax.data.masks import holes, with_holes
from hipjax.data.pictures import is_grey
from hipjax.io.formats import Layout, to_eight_bits

LUMA = np.array([0.299, 0.587, 0.114], np.float32)

_CHOICES: dict[str, tuple[Any, ...]] = {
    "pages": ("bands", "frames", None),
    "dtype": ("float", *(f"{u}int{bits}" for u in ("u", "") for bits in (8, 16, 32, 64)), None),
    "magnitude": ("log", "root", None),
    **dict.fromkeys(("grey", "eight_bit", "gain"), (False, True)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preparation:
    """Steps that apply in the order below. Calling it prepares one image, `[H, W(, C)]`.

    Attributes:
        pages, no_data: how the files are read; see `reading.Options`.
        grey: turn colour into luma.
        eight_bit: shrink 16-bit images to 8 bits, so that 65535 becomes 255.
        dtype: what an image must hold by now, such as "uint8" or "float"; None for anything.
        bands: how many it must have; None for any. Grey is repeated to make three.
        crop: keep this many central pixels each way.
        magnitude: take the "log" or the "root" of the magnitude.
        gain: scale each image to unit RMS, after a root or before a log.
    """

    pages: Layout | None = None
    no_data: float | None = None
    grey: bool = False
    eight_bit: bool = False
    dtype: str | None = None
    bands: int | None = None
    crop: int | None = None
    magnitude: Literal["log", "root"] | None = None
    gain: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name}: expected one of {choices}, got {value!r}")
        if not isinstance(self.no_data, numbers.Real | None):
            raise ValueError(f"no_data: expected a number, got {self.no_data!r}")
        for name in ("bands", "crop"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name}: expected a positive integer, got {value!r}")

    @property
    def changes_units(self) -> bool:
        return self.gain or self.magnitude is not None

    @property
    def changes_images(self) -> bool:
        """Whether a model would mislead if given images that were only read."""
        return self.changes_units or self.eight_bit or self.crop is not None

    def __call__(self, image: ArrayLike) -> np.ndarray:
        if np.ndim(image) not in (2, 3):
            raise ValueError(f"image: expected [H, W] or [H, W, C], got shape {np.shape(image)}")
        image = np.ma.atleast_3d(np.ma.asarray(image))
        missing = holes(image)
        planes = np.moveaxis(self._conformed(image.filled(0)), -1, 0)
        if self.crop is not None:
            planes, missing = (radar.centre_crop(x, self.crop) for x in (planes, missing))
        if not np.isfinite(planes).all():
            raise ValueError(
                "it holds NaN or infinity. If such pixels are to be left out, say so with "
                "no_data (--no-data nan)."
            )
        if missing.all():
            raise ValueError("all its pixels are transparent or hold no data")
        if self.changes_units:
            planes = self._in_new_units(planes, missing)
        pixels = np.moveaxis(planes, 0, -1)
        if missing.any():
            pixels = with_holes(pixels, missing)
        return pixels[..., 0] if len(planes) == 1 else pixels

    def _conformed(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[-1] == 3 and (self.grey or (self.bands == 1 and is_grey(pixels))):
            luma = pixels[..., 0] if is_grey(pixels) else pixels @ LUMA
            pixels = (luma if pixels.dtype.kind == "f" else luma.round()).astype(pixels.dtype)
            pixels = pixels[..., None]
        if self.eight_bit and pixels.dtype == np.uint16:
            pixels = to_eight_bits(pixels, 65535)
        if self.dtype not in (None, found := kind_of(pixels.dtype)):
            can_shrink = (self.dtype, found) == ("uint8", "uint16")
            raise ValueError(
                f"it holds {found} values where {self.dtype} is expected, so its units differ. "
                + ("Shrink it with eight_bit (--eight-bit)." if can_shrink else "Convert it.")
            )
        if (self.bands, pixels.shape[-1]) == (3, 1):
            pixels = pixels.repeat(3, -1)
        if self.bands not in (None, pixels.shape[-1]):
            expected = "grey [H, W]" if self.bands == 1 else f"[H, W, {self.bands}]"
            can_convert = (self.bands, pixels.shape[-1]) == (1, 3)
            hint = " Convert it with grey (--grey)." if can_convert else ""
            raise ValueError(f"it has shape {pixels.shape} where {expected} is expected.{hint}")
        return pixels

    def _in_new_units(self, planes: np.ndarray, missing: np.ndarray) -> np.ndarray:
        if planes.dtype.kind != "f":
            # Nothing later could tell that these were integers, so they are dequantised here.
            # This noise is part of what a stored preparation means, so it is not `dequantise`'s.
            # NumPy promises that `RandomState` gives the same numbers in every release.
            random = np.random.RandomState(zlib.crc32(planes.tobytes()))
            planes = (planes + random.uniform(-0.5, 0.5, planes.shape)).astype(np.float32)
        # With the bands one above another, they share one gain and colour is kept.
        tall, missing = planes.reshape(-1, planes.shape[-1]), np.tile(missing, (len(planes), 1))
        if self.magnitude == "root":
            tall = radar.root_magnitude(tall)
        if self.gain:
            tall = radar.normalise_gain(tall, missing=missing)
        if self.magnitude == "log":
            tall = radar.log_magnitude(tall, missing=missing)
        return tall.reshape(planes.shape)


class Prepared(NamedTuple):
    """Something fitted, and the preparation that images need before they are given to it."""

    fitted: Any
    preparation: Preparation


def kind_of(dtype: np.dtype) -> str:
    """Floats of all widths can be in the same units; integers of two widths are not."""
    return "float" if dtype.kind == "f" else dtype.name
