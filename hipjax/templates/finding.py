"""The best places of a mixture's templates in an image."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.compiling import Static, program
from hipjax._core.numerics import nms
from hipjax.data import engine
from hipjax.data.batch import Batch, Planes, within
from hipjax.data.inputs import Field, ImageLike, Images, namespace, prepare
from hipjax.data.shapes import check_counts, one_image
from hipjax.data.tiling import float_type
from hipjax.templates.mixture import Mixture, check_mixture
from hipjax.templates.scanning import scanned

SCALES = tuple(2 ** (n / 2) for n in range(-1, 5))
SCALE_COST = 3.0
"""What a place's log-ratio loses for each octave away from the size that was learned."""


class Detections(NamedTuple):
    """Places in an image, best first. Each field is `[count]`.

    Attributes:
        row, column: where the centre of a training patch would be, in the image's pixels.
        log_ratio: `-inf` for the entries beyond the last place found.
        template, scale, angle: the most probable.
    """

    row: Array
    column: Array
    log_ratio: Array
    template: Array
    scale: Array
    angle: Array


def find(
    mix: Mixture,
    image: ImageLike,
    count: int = 10,
    apart: float | None = None,
    *,
    scales: Sequence[float] = SCALES,
    missing: Field = None,
) -> Detections:
    """The `count` best places in one grey image, by default at least half a template `apart`.

    The object is sought at each of `scales` times the size that was learned, and around each at
    the mixture's own scales. A window that holds NaN or a `missing` pixel is never chosen.
    """
    check_mixture(mix)
    check_counts(count=count)
    if not len(scales) or not all(0.25 <= x <= 64 for x in scales):
        raise ValueError(f"scales: expected one or more from 0.25 to 64, got {scales}")
    prepared = prepare(image, None, missing=missing, name="image")
    one_image(prepared.leading + (shape := prepared.shapes[0]), None)
    fitting = [x for x in scales if all(np.divide(shape, x) >= mix.design.patch)]
    scales = fitting or [min(scales, key=lambda x: abs(math.log(x)))]
    parts = [_reduced(prepared.stacked(), x) for x in scales]
    xp = namespace(maps := scanned(mix, Images(parts, None, (len(parts),))))
    dtype = maps.log_ratio[0].dtype
    stacks = [
        Batch(xp.stack([xp.asarray(x, dtype) for x in own], -1)) for own in zip(*maps, strict=True)
    ]
    factors = np.array(scales, dtype)
    least = None if apart is None else apart / factors.max()
    found = engine.apply(
        _in_batch, (Static(count), mix, least), Images(stacks, 4, (len(parts),)), "whole"
    )
    return _merged(
        found, factors, max(mix.filters.shape[1:]) * mix.design.coarse / mix.design.fine / 2, apart
    )


def _reduced(part: Batch, scale: float) -> Batch:
    """Resampled under a triangle as wide as the new pixels, or the old if those are wider."""
    if scale == 1:
        return part
    xp, width = namespace(part), max(scale, 1)

    def resampled(x: Any) -> Any:
        x = xp.asarray(x).astype(dtype := float_type(x))
        for _ in range(2):
            centres = (np.arange(max(int(len(x) / scale), 1))[:, None] + 0.5) * scale - 0.5
            taps = np.ceil(centres - width) + np.arange(math.ceil(2 * width))
            weights = np.maximum(1 - abs(taps - centres) / width, 0)
            weights = (weights / weights.sum(1, keepdims=True)).astype(dtype)
            pairs = zip(taps.clip(0, len(x) - 1).astype(np.int32).T, weights.T, strict=True)
            x = functools.reduce(xp.add, (x[at] * weight[:, None] for at, weight in pairs)).T
        return x

    with np.errstate(invalid="ignore"):  # An infinite pixel becomes NaN, which is never chosen.
        holes = None if part.missing is None else resampled(part.missing) > 0
        return Batch(resampled(part.images), missing=holes)


@program()
def _merged(found: Detections, scales: Array, radius: float, apart: float | None) -> Detections:
    """The best of `[scales, count]` places, in the image's own pixels."""
    factors = jnp.broadcast_to(scales[:, None], found.row.shape)
    row, column = ((x + 0.5) * factors - 0.5 for x in (found.row, found.column))
    # An object is likeliest at the size that was learned.
    log_ratio = found.log_ratio - SCALE_COST * abs(jnp.log2(factors))
    own = found._replace(row=row, column=column, log_ratio=log_ratio, scale=found.scale * factors)
    flat, factors = jax.tree.map(jnp.ravel, (own, factors))

    def near(index: Array) -> Array:
        reach = radius * jnp.maximum(factors, factors[index]) if apart is None else apart
        squares = (flat.row - flat.row[index]) ** 2 + (flat.column - flat.column[index]) ** 2
        # Each scale has kept its own places apart already.
        is_rival = (factors != factors[index]) | (apart is not None)
        return (is_rival & (squares <= reach**2)) | (
            jnp.arange(len(factors), dtype=index.dtype) == index
        )

    chosen, best = nms(flat.log_ratio, near, found.row.shape[1])
    return jax.tree.map(lambda x: x[chosen], flat)._replace(log_ratio=best)


def _in_batch(given: tuple[Static, Mixture, Array | None], planes: Planes) -> Detections:
    return jax.vmap(lambda *x: _best(given[0].value, *given[1:], *x))(planes.pixels, planes.extent)


def _best(count: int, mix: Mixture, apart: Array | None, maps: Array, size: Array) -> Detections:
    """From the four maps of `scan`."""
    factor, dtype, grid = mix.design.coarse, maps.dtype, maps.shape[1:]
    seen = np.array(mix.filters.shape[1:]) // mix.design.fine
    radius = float(seen.max() / 2) if apart is None else jnp.asarray(apart, dtype) / factor
    rows, columns = jnp.indices(grid, dtype, sparse=True)

    def place(index: Array) -> list[Array]:
        return [x.astype(dtype) for x in jnp.unravel_index(index, grid)]

    def near(index: Array) -> Array:
        row, column = place(index)
        return ((rows - row) ** 2 + (columns - column) ** 2 <= radius**2).ravel()

    # Repeated edges make perfect stripes, so a template must be three quarters inside.
    inside = within(
        grid, size - np.array(seen // 4, np.int32), jnp.array(seen // 4, np.int32)
    ) & ~jnp.isnan(maps[0])
    chosen, log_ratio = nms(jnp.where(inside, maps[0], -jnp.inf).ravel(), near, count)
    template, scale, angle = maps[1:].reshape(3, -1)[:, chosen]
    found = Detections._make([*place(chosen), log_ratio, template.astype(jnp.int32), scale, angle])

    # A template may sit off the centre of the patches that it was learned from.
    centres = mix.centres.astype(dtype)
    odd = (np.array(mix.frame(mix.design.patch)) - seen) % 2 / 2
    down, across = (centres[found.template, i] - float(odd[i]) for i in (0, 1))
    size = found.scale / centres[found.template, 2]
    row, column = (
        factor * (x - size * shift - float(1 - m % 2) / 2 + 0.5) - 0.5
        for x, shift, m in [(found.row, down, seen[0]), (found.column, across, seen[1])]
    )
    return found._replace(row=row, column=column)
