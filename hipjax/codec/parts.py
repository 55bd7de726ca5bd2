"""One part of a stream: the channels that one prior codes together."""

import struct
import zlib
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hipjax import priors
from hipjax.codec import predictor
from hipjax.codec.symbols import LEAST_BITS, Coder
from hipjax.codec.walk import Scaling, walk
from hipjax.hip.model import Model

MOST_SPAN = 2**16 - 1
DEFLATED, MODELLED = 0, 1
OWN_UNITS = 255
"""As `halvings`: the values are in the prior's units, and are not fitted to them."""


class WrongPrior(ValueError):
    """A sound stream, whose prior is not at hand."""


class Head(NamedTuple):
    """What comes before a part's palette and payload.

    Attributes:
        channels, planes: how many channels it covers, and how many it stores: one, if all agree.
        least, span: the least value, and how much more the greatest is.
        halvings: details are halved this often to look like those of an 8-bit photograph.
        palette, payload: their lengths in bytes.
    """

    method: int
    channels: int
    planes: int
    least: int
    span: int
    halvings: int
    prior: bytes
    palette: int
    payload: int


LAYOUT = struct.Struct("<BHHqHB8sHI")


def encode(pixels: np.ndarray, prior: Model | None, max_error: int) -> tuple[bytes, np.ndarray]:
    """The bytes of `[channels, H, W]`, and the pixels that they decode to."""
    channels, least, most = len(pixels), int(pixels.min()), int(pixels.max())
    if most - least > MOST_SPAN or most >= 2**63:
        raise ValueError(f"image: expected values that 16 bits can span, got {least} to {most}")
    if prior is None and (pixels == pixels[0]).all():
        pixels = pixels[:1]
    # Unsigned arithmetic cannot overflow here, as that of int8 or int16 would.
    above = (pixels - pixels.dtype.type(least)).view(f"u{pixels.itemsize}").astype(np.int32)
    numbers = (above + max_error) // (2 * max_error + 1)
    used = _levels_in_use(numbers)
    palette = b"" if used.all() else zlib.compress(np.packbits(used).tobytes(), 9)
    numbers = (np.cumsum(used, dtype=np.int32) - 1)[numbers]

    halvings = _halvings(numbers) if prior is None else OWN_UNITS
    prior = prior or _packaged(len(pixels))
    head = Head(
        DEFLATED, channels, len(pixels), least, most - least, halvings, b"", len(palette), 0
    )
    payload = zlib.compress(numbers.astype(_stored_type(used)).tobytes())
    if 8 * len(payload) > 2 * LEAST_BITS * numbers.size:
        coder = Coder()
        walk(coder, prior, _units(head, used, max_error), numbers.shape[1:], numbers)
        if len(words := coder.words().astype("<u4").tobytes()) < len(payload):
            payload, head = words, head._replace(method=MODELLED, prior=predictor.identity(prior))
    head = head._replace(payload=len(payload))
    decoded = _pixels(head, numbers, used, max_error, pixels.dtype)
    return LAYOUT.pack(*head) + palette + payload, decoded


def decode(
    data: memoryview, shape: tuple[int, int], dtype: np.dtype, prior: Model | None, max_error: int
) -> tuple[np.ndarray, memoryview]:
    """The pixels `[channels, H, W]` of the part that `data` starts with, and the rest of `data`."""
    head = Head(*LAYOUT.unpack_from(data))
    middle = LAYOUT.size + head.palette
    palette, payload = data[LAYOUT.size : middle], data[middle : middle + head.payload]
    fits = head.planes == head.channels > 0 or (head.planes, head.channels) == (1, 3)
    if len(payload) != head.payload or not fits:
        raise ValueError("a part's sizes do not fit together")
    used = np.ones((head.span + max_error) // (2 * max_error + 1) + 1, bool)
    if palette:
        bits = np.frombuffer(_inflated(palette, (len(used) + 7) // 8), np.uint8)
        used = np.unpackbits(bits, count=len(used)).astype(bool)
    values = head.planes * shape[0] * shape[1]
    if head.method == DEFLATED:
        stored = _stored_type(used)
        numbers = np.frombuffer(_inflated(payload, values * stored.itemsize), stored)
    elif head.method != MODELLED or values * LEAST_BITS > 8 * len(payload) + 128:
        raise ValueError("it holds too few bits for its stated size, or names no known method")
    else:
        coder = Coder(np.frombuffer(payload, "<u4").astype(np.uint32))
        numbers = walk(coder, _named(head, prior), _units(head, used, max_error), shape, None)
    pixels = _pixels(head, numbers.reshape(head.planes, *shape), used, max_error, dtype)
    return pixels, data[middle + head.payload :]


def _pixels(
    head: Head, numbers: np.ndarray, used: np.ndarray, max_error: int, dtype: np.dtype
) -> np.ndarray:
    if numbers.min() < 0 or numbers.max() >= used.sum():
        raise ValueError("its values leave their stated range")
    levels = np.minimum(np.flatnonzero(used) * (2 * max_error + 1), head.span) + head.least
    return np.broadcast_to(levels.astype(dtype)[numbers], (head.channels, *numbers.shape[1:]))


def _levels_in_use(numbers: np.ndarray) -> np.ndarray:
    """All of them, unless the histogram is a comb, as that of a stretched image is."""
    counts = np.bincount(numbers.ravel())
    before_a_gap = counts[:-1][counts[1:] == 0]
    usual = np.sort(before_a_gap)[:-1].sum()  # The largest may be a border or a background.
    is_comb = 4 * usual > numbers.size - counts.max() and numbers.size > 16 * (counts > 0).sum()
    return counts > 0 if is_comb else np.ones(len(counts), bool)


def _halvings(numbers: np.ndarray) -> int:
    """Enough to bring the range to eight bits, but not so many that the grain is lost."""
    differences = abs(np.diff(numbers[:, :: max(numbers.shape[1] // 256, 1)]))
    grain = int(np.median(differences[differences > 0])) if differences.any() else 0
    return max(min(int(numbers.max()).bit_length() - 8, grain.bit_length() - 2), 0)


def _units(head: Head, used: np.ndarray, max_error: int) -> Scaling:
    count = max(int(used.sum()) - 1, 1)
    if head.halvings == OWN_UNITS:
        step = Fraction((2 * max_error + 1) * max(len(used) - 1, 1), count)
        return Scaling(Fraction(head.least), step, step, count)
    gain = Fraction(1, 2**head.halvings)
    if 0 <= head.least <= 255 - head.span and count == head.span:
        return Scaling(Fraction(head.least), gain, gain, count)
    return Scaling(Fraction(0), Fraction(255, count), gain, count)


def _stored_type(used: np.ndarray) -> np.dtype:
    return np.dtype("u1" if used.sum() <= 256 else "<u2")


def _inflated(data: memoryview, size: int) -> bytes:
    if len(result := zlib.decompressobj().decompress(data, size + 1)) != size:
        raise ValueError("it does not unpack to its stated size")
    return result


def _packaged(planes: int) -> Model:
    return priors.read(priors.editions(priors.NAMES[planes > 1])[-1])


def _named(head: Head, given: Model | None) -> Model:
    paths = reversed(priors.editions(priors.NAMES[head.planes > 1]))
    for model in map(priors.read, paths) if given is None else [given]:
        if predictor.identity(model) == head.prior and model.channels == head.planes:
            return model
    instead = "no packaged one" if given is None else "not the one given"
    raise WrongPrior(
        f"the stream was made with the prior {head.prior.hex()}, which is {instead}. "
        "Pass the same `prior` as to `compress`, if any."
    )
