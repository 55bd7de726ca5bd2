"""The best places of a mixture's templates in an image."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.compiling import Static
from hipjax._core.numerics import nms
from hipjax.data import engine
from hipjax.data.batch import Batch, Planes, within
from hipjax.data.inputs import Field, ImageLike, Images, namespace, prepare
from hipjax.data.shapes import check_counts, one_image
from hipjax.templates.mixture import Mixture, check_mixture
from hipjax.templates.scanning import scanned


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
    missing: Field = None,
) -> Detections:
    """The `count` best places in one grey image, by default at least half a template `apart`.

    A window that holds NaN or a `missing` pixel is never chosen.
    """
    check_mixture(mix)
    check_counts(count=count)
    prepared = prepare(image, None, missing=missing, name="image")
    one_image(prepared.leading + prepared.shapes[0], None)
    xp = namespace(maps := scanned(mix, prepared))
    stack = xp.stack([xp.asarray(x, maps.log_ratio.dtype) for x in maps], -1)
    return engine.apply(
        _in_batch, (Static(count), mix, apart), Images([Batch(stack)], 4, ()), "whole"
    )


def _in_batch(given: tuple[Static, Mixture, float | None], planes: Planes) -> Detections:
    return jax.vmap(lambda *x: _best(given[0].value, *given[1:], *x))(planes.pixels, planes.extent)


def _best(count: int, mix: Mixture, apart: float | None, maps: Array, size: Array) -> Detections:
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
