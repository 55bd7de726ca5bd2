"""The order of a stream: coarse to fine, and along wavefronts. Writing and reading share it."""

import functools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hipjax._core.numerics import ceil_div
from hipjax.codec import fixed
from hipjax.codec.fixed import NAT
from hipjax.codec.predictor import CERTAIN, LARGEST, UNIT_BITS, FixedLevel, Forecast
from hipjax.codec.symbols import FRACTIONS, Coder
from hipjax.hip.config import BLOCK, WAVES
from hipjax.hip.model import Model
from hipjax.pyramid import BANDS, level_shape

MOST_SITES = 1024
"""At once, so that the arrays stay in cache."""


class Scaling(NamedTuple):
    """A coded integer `n` in the prior's units: `zero + step * n`, or as a detail `gain * n`.

    The integers run from 0 to `top`.
    """

    zero: Fraction
    step: Fraction
    gain: Fraction
    top: int


def walk(
    coder: Coder,
    prior: Model,
    units: Scaling,
    shape: tuple[int, int],
    planes: np.ndarray | None,
) -> np.ndarray:
    """Write the integers `planes`, `[channels, *shape]`, or with None read them."""
    levels, reading = (
        [FixedLevel(prior, n) for n in range(prior.config.depth)],
        _reading(prior, units),
    )
    given: list[np.ndarray | None] = [None] * len(levels)
    if planes is not None:
        for level in range(len(levels)):
            planes, given[level] = _split(planes)
    grid = level_shape(shape, len(levels))
    image = _coarsest(coder, np.zeros((prior.channels, *grid), int) if planes is None else planes)
    beliefs = np.full((1, *level_shape(grid, 1)), CERTAIN, np.int16)
    for level in reversed(range(len(levels))):
        finer = level_shape(shape, level)
        details, beliefs = _level(
            coder, levels[level], reading, image, given[level], beliefs, finer
        )
        image = _merge(image, details)[:, : finer[0], : finer[1]]
    return image


class _Reading(NamedTuple):
    """`Scaling` as integers `[channels]` that lead to the units of a site's vector."""

    prior: Model
    zero: np.ndarray
    step: np.ndarray
    gain: np.ndarray
    top: int


def _reading(prior: Model, units: Scaling) -> _Reading:
    rows = []
    for offset, scale in zip(prior.offset.tolist(), prior.scale.tolist(), strict=True):
        exact = units.zero - Fraction(offset), units.step, units.gain
        rounded = (round(x * 2**UNIT_BITS / Fraction(scale)) for x in exact)
        rows.append([max(min(x, 2**28), -(2**28)) for x in rounded])
    zero, step, gain = np.array(rows).T
    return _Reading(prior, zero, step, np.where(gain, gain, 1), units.top)


def _coarsest(coder: Coder, image: np.ndarray) -> np.ndarray:
    """Each pixel is predicted by the last, with a std that follows their differences."""
    _, height, width = image.shape
    image, nothing, last = image.copy(), np.zeros(len(image)), np.zeros(len(image), int)
    typical = 32 * 256
    for row, column in np.ndindex(height, width):
        here = image[:, row, width - 1 - column if row % 2 else column]
        log_std = fixed.logarithm(nothing + typical, 16) - fixed.logarithm(np.array(256), 16)
        here[:] = coder.code(here, last * FRACTIONS, log_std, nothing + NAT).clip(0, 2**16)
        typical += (256 * int(abs(here - last).max()) - typical) // 8
        last = here
    return image


def _level(
    coder: Coder,
    level: FixedLevel,
    reading: _Reading,
    coarse: np.ndarray,
    details: np.ndarray | None,
    parents: np.ndarray,
    finer: tuple[int, ...],
) -> tuple[np.ndarray, np.ndarray]:
    """The details `[3 * channels, h, w]` of one level, and the posterior of its labels."""
    channels, height, width = coarse.shape
    window, earlier = reading.prior.window, reading.prior.neighbours
    margin, count = max(window.reach, earlier.reach), BANDS * channels
    planes = np.zeros((channels + count, height + 2 * margin, width + 2 * margin), np.int32)
    planes[:channels] = np.pad(coarse, [(0, 0), (margin, margin), (margin, margin)], "edge")
    inside = planes[channels:, margin : margin + height, margin : margin + width]
    if details is not None:
        inside[...] = details

    # Where in `planes` each value of a site's vector lies, counted from the site.
    flat, stride, area = planes.reshape(-1), planes.shape[2], planes[0].size
    pixels = window.down * stride + window.across
    pixels = np.concatenate([[0], pixels[pixels != 0]])[:, None] + area * np.arange(channels)
    sites = np.append(earlier.down * stride + earlier.across, 0)
    sites = sites[:, None] + area * np.arange(channels, channels + count)
    places = np.concatenate([[0], pixels.ravel(), sites.ravel()])[:, None]
    gains = np.tile(reading.gain, (len(places) - 1) // channels - 1)
    gains = np.concatenate([[0], reading.step, gains]).astype(float)[:, None]
    # Rounding down makes the second band a quarter too low, on average.
    biases = np.concatenate([0 * reading.gain, reading.gain // 4, 0 * reading.gain])
    parts: list = [
        [2**UNIT_BITS],
        reading.zero,
        np.zeros(pixels[1:].size),
        np.tile(biases, len(sites)),
    ]
    shifts = np.concatenate(parts)[:, None]
    own_gains, own_shifts = gains[-count:, 0], shifts[-count:, 0]
    log_gains = fixed.logarithm(abs(own_gains), UNIT_BITS)

    def code(
        at: np.ndarray, present: list[np.ndarray | None], detail: int, forecast: Forecast
    ) -> np.ndarray:
        gain, shift = own_gains[detail], own_shifts[detail]
        mean = fixed.clamp(np.floor((forecast.mean - shift) * FRACTIONS / gain), -(2**21), 2**21)
        arguments = [mean, forecast.log_std - log_gains[detail], forecast.variety]
        if reading.prior.warp is not None:
            # It expects the warp's noise on an atom. But a black or a white block has no details.
            pixel = flat[at + area * (detail % channels)]
            is_inside = (pixel > 0) & (pixel < reading.top)
            pairs = zip(arguments, (0, fixed.LEAST_LOG, 0), strict=True)
            arguments = [np.where(is_inside, *pair) for pair in pairs]
        where = some = at + places[detail - count, 0]
        if (kept := present[detail // channels]) is not None:
            some, arguments = where[kept], [x[kept] for x in arguments]
        flat[some] = coder.code(flat[some], *arguments)
        return fixed.clamp(flat[where] * gain + shift, -LARGEST, LARGEST)

    beliefs = np.zeros((0 if level.is_finest else level.labels, height, width), np.int16)
    for rows, columns in _wavefronts(height, width, earlier.slope):
        at = (rows + margin) * stride + (columns + margin)
        x = flat[places + at].astype(float)
        around = x[1 + channels : 1 + pixels.size].reshape(-1, channels, len(at))
        around -= x[1 : 1 + channels]
        x = fixed.clamp(x * gains + shifts, -LARGEST, LARGEST)
        if reading.prior.config.waves:
            x = np.concatenate([x[:1], _waves(rows, height), _waves(columns, width), x[1:]])
        elif reading.prior.config.blocks:
            x = np.concatenate([x[:1], _walsh(rows, columns), x[1:]])
        posterior = level.code(
            x,
            parents[:, rows >> 1, columns >> 1].astype(float),
            functools.partial(code, at, _present(rows, columns, finer)),
        )
        if not level.is_finest:
            beliefs[:, rows, columns] = posterior
    return inside, beliefs


def _waves(places: np.ndarray, length: int) -> np.ndarray:
    """`position.waves` along one axis, in the units of a site's vector."""
    phases = np.outer(np.arange(1, WAVES + 1), 2 * places + 1) % (4 * length)
    return (abs(phases - 2 * length) - length << UNIT_BITS) // length


def _walsh(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`position.features` of places in blocks, in the units of a site's vector."""
    table = np.array([(-1, -1, 1, 1), (1, -1, -1, 1), (-1, 1, -1, 1)]) * 2**UNIT_BITS
    return table[:, np.stack([rows, columns]) % BLOCK].reshape(-1, len(rows))


def _wavefronts(height: int, width: int, slope: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows and columns of sites that do not see each other, top first."""
    slope = min(slope, width)
    for front in range(width + slope * (height - 1)):
        first, last = 0, height
        if slope:
            first, last = max(ceil_div(front - width + 1, slope), 0), min(front // slope + 1, last)
        for start in range(first, last, MOST_SITES):
            rows = np.arange(start, min(start + MOST_SITES, last))
            yield rows, front - slope * rows


def _present(rows: np.ndarray, columns: np.ndarray, finer: tuple[int, ...]) -> list:
    """For each band, the sites that have it; None for all."""
    down = None if 2 * rows[-1] + 1 < finer[0] else 2 * rows + 1 < finer[0]
    across = None if 2 * columns[0] + 1 < finer[1] else 2 * columns + 1 < finer[1]
    return [across, down, down if across is None else across if down is None else across & down]


def _split(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`pyramid.split` for Haar, rounding down. Repeating an odd edge makes its details zero."""

    def halves(even: np.ndarray, odd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (even + odd) >> 1, odd - even

    image = np.pad(image, [(0, 0), *((0, n % 2) for n in image.shape[1:])], "edge")
    low, high = halves(image[:, ::2], image[:, 1::2])
    (coarse, across), (down, diagonal) = (halves(x[..., ::2], x[..., 1::2]) for x in (low, high))
    return coarse, np.concatenate([across, down, diagonal])


def _merge(coarse: np.ndarray, details: np.ndarray) -> np.ndarray:
    def woven(low: np.ndarray, high: np.ndarray, axis: int) -> np.ndarray:
        even = low - (high >> 1)
        shape = [2 * n if a == axis else n for a, n in enumerate(low.shape)]
        return np.stack([even, even + high], axis + 1, dtype=np.int32).reshape(shape)

    across, down, diagonal = np.split(details, BANDS)
    return woven(woven(coarse, across, 2), woven(down, diagonal, 2), 1)
