"""A whole stream: a header, one part for each group of channels, and a checksum."""

import numbers
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from hipjax._core.limits import MAX_PIXELS, refuse_huge
from hipjax._core.numerics import is_integer
from hipjax.codec import parts, predictor
from hipjax.data.inputs import ImageLike, as_array
from hipjax.data.shapes import channels_of_one
from hipjax.hip.model import Model

MAGIC, FORMAT_VERSION = b"HIPZ", 1

# Magic, version, type's kind and size, height, width, channels, largest error, pixels' checksum.
_HEADER = struct.Struct("<4sBcBIIHHI")
_CHECKSUM = struct.Struct("<I")
_DAMAGE = (ValueError, TypeError, AssertionError, OverflowError, struct.error, zlib.error)


def compress(
    image: ImageLike,
    *,
    prior: Model | None = None,
    max_error: int = 0,
    max_pixels: int = MAX_PIXELS,
) -> bytes:
    """The bytes from which `decompress` gives back the image, on any machine.

    Args:
        image: integers `[H, W]` or `[H, W, C]` that span at most 16 bits.
        prior: a model of such images in their own units, with their channels or with one. The
            same is needed to decompress. By default, the packaged models of photographs.
        max_error: how far any value may be off. 0 is lossless.
        max_pixels: a larger image is refused, as `decompress` would refuse it.
    """
    image = np.asarray(as_array(image, "image", for_jax=False))
    channels_of_one(image.shape, channel_axis=True)
    if not is_integer(image):
        raise TypeError(f"image: expected integers, got {image.dtype}. Round it first.")
    if not isinstance(max_error, numbers.Integral) or not 0 <= max_error < 2**16:
        raise ValueError(f"max_error: expected an integer from 0 to 65535, got {max_error!r}")
    refuse_huge(image.shape, max_pixels)
    planes = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)
    planes = planes.view(np.uint8) if planes.dtype == bool else planes
    prior = None if prior is None else predictor.checked_prior(prior)
    if len(planes) >= 2**16 or (prior is not None and prior.channels not in (1, len(planes))):
        expected = "under 65536" if prior is None else f"the prior's {prior.channels}"
        raise ValueError(f"image: expected {expected} channels, got shape {image.shape}")
    first = 3 if len(planes) in (3, 4) else 1
    groups = np.split(planes, range(first if prior is None else prior.channels, len(planes)))
    coded, decoded = zip(*(parts.encode(x, prior, int(max_error)) for x in groups), strict=True)
    kind, shape = (image.dtype.kind.encode(), image.dtype.itemsize), (*image.shape, 0)[:3]
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, *kind, *shape, max_error, _checksum(decoded))
    body = b"".join([header, *coded])
    return body + _CHECKSUM.pack(zlib.crc32(body))


def decompress(
    data: bytes, *, prior: Model | None = None, max_pixels: int = MAX_PIXELS
) -> np.ndarray:
    """The image that `compress` was given, in its own shape and type.

    A stream that is damaged, cut short, newer, made with another `prior` or larger than
    `max_pixels` raises a `ValueError`.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"data: expected bytes, got {type(data).__name__}")
    view, prior = memoryview(bytes(data)), None if prior is None else predictor.checked_prior(prior)
    if view[:4] != MAGIC:
        raise ValueError("this is not a hipjax stream: it does not start with HIPZ")
    if len(view) > 4 and view[4] != FORMAT_VERSION:
        raise ValueError(
            f"the stream has format version {view[4]}, and this hipjax reads up to "
            f"{FORMAT_VERSION}. Upgrade hipjax, unless the stream is damaged."
        )
    body = view[: -_CHECKSUM.size]
    if len(body) < _HEADER.size or (zlib.crc32(body),) != _CHECKSUM.unpack(view[len(body) :]):
        raise ValueError("the stream is damaged or cut short: its checksum does not match")
    _, _, kind, size, height, width, channels, max_error, checksum = _HEADER.unpack_from(body)
    refuse_huge((height, width, channels or 1), max_pixels)
    try:
        if kind not in b"bui" or not height * width:
            raise ValueError("its type or size is not an image's")
        dtype, rest, groups = np.dtype(f"{kind.decode()}{size}"), body[_HEADER.size :], []
        while rest:
            group, rest = parts.decode(rest, (height, width), dtype, prior, max_error)
            groups.append(group)
            if sum(map(len, groups)) > (channels or 1):
                raise ValueError("it holds more channels than it states")
        if sum(map(len, groups)) < (channels or 1) or _checksum(groups) != checksum:
            raise ValueError("its pixels do not match their checksum")
    except parts.WrongPrior:
        raise
    except _DAMAGE as error:
        raise ValueError(f"the stream is damaged: {error}") from error
    image = np.stack([plane for group in groups for plane in group], -1)
    return image if channels else image[..., 0]


def _checksum(groups: Sequence[np.ndarray]) -> int:
    checksum = 0
    for plane in (plane for group in groups for plane in group):
        checksum = zlib.crc32(plane.astype(plane.dtype.newbyteorder("<")).tobytes(), checksum)
    return checksum
