"""The units of images, and telling when they are not those that a model learned."""

import operator
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array

from hipjax._core.compiling import is_traced
from hipjax.data.inputs import Images, rows
from hipjax.data.tiling import float_type

FACTOR = 12
"""Units differ if values and their deviation are both this many times too large or too small."""

SAMPLE = 64


def moments(images: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation. A flat channel's deviation is taken from its size."""
    values = np.concatenate([_sampled(x) for x in images[:: len(images) // 512 + 1]])
    if not len(values):
        raise ValueError("images: too few of their pixels hold data")
    # A stray no-data value must not set the units.
    low, high = np.quantile(values, [0.001, 0.999], 0)
    reach = np.where(high > low, 10 * (high - low), np.inf)
    values = values.clip(low - reach, high + reach)
    mean, std = values.mean(0), values.std(0)
    std = np.where(std > 1e-6 * abs(mean), std, np.where(mean != 0, abs(mean) / 100, 1))
    return mean.astype(float_type(images[0])), std.astype(float_type(images[0]))


def check_units(offset: Array, scale: Array, images: Images) -> None:
    """Refuse images if all that are not flat seem to be the model's kind times a large factor."""
    if is_traced(offset, scale, images.parts) or not len(images):
        return
    mean, std = (float(np.sqrt(np.mean(np.square(np.asarray(x, float))))) for x in (offset, scale))
    size, suspects = np.hypot(mean, std), []
    for image in _some(images):
        values = _sampled(image)
        if not len(values) or not np.isfinite(values).all() or not (own := values.std()):
            continue
        ratios = np.array([np.hypot(values.mean(), own) / size, own / std])
        is_dark = image.dtype == np.uint8 and size < 255
        # With a stray huge value, most values are as usual.
        is_large = ratios.min() > FACTOR and np.median(abs(values[values != 0])) > 2 * size
        if not (is_large or (ratios.max() < 1 / FACTOR and not is_dark)):
            return
        suspects.append(values)
    if suspects:
        raise ValueError(
            f"images: values from {suspects[0].min():g} to {suspects[0].max():g} seem to be in "
            f"other units than the training images', {mean:.3g} +- {std:.3g}. Rescale them, or "
            "pass any_units=True (--any-units)."
        )


def _some(images: Images) -> Iterator[np.ndarray]:
    """About `SAMPLE` of those on this host. Each is fetched only if the last left doubt."""
    step = len(images) // SAMPLE + 1
    for part in images.parts[::step]:
        if getattr(part.images, "is_fully_addressable", True):
            flat = rows(part, images.channels)
            for number in range(0, len(flat.images), step):
                one = jax.tree.map(operator.itemgetter(number), flat)
                yield from Images([one], images.channels, ()).singles()


def _sampled(image: np.ndarray) -> np.ndarray:
    """`[pixels, channels]`: up to about 100 x 100 of those that hold data."""
    some = np.ma.atleast_3d(image[*(slice(None, None, n // 96 | 1) for n in image.shape[:2])])
    return np.ma.compress_rows(some.reshape(-1, some.shape[-1])).astype(float)
