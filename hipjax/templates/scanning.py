"""Sliding a mixture over a whole image."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax import chunks, lifting
from hipjax.batch import to_float
from hipjax.numerics import ceil_div, greedy
from hipjax.poses import downconvert, source, support
from hipjax.templates import mixture
from hipjax.templates.density import checked
from hipjax.templates.mixture import Mixture

ROWS, RUN = 8, 128
"""The most rows, and the columns, in a block of the maps."""


class Scan(NamedTuple):
    """Maps `[..., H, W]`, for a template centred on each pixel; smaller by any `coarse` factor.

    A template of even size is centred half a pixel above or left of the pixel.

    Attributes:
        log_ratio: of the mixture over templates, scales and angles.
        template, scale, angle: the most probable.
    """

    log_ratio: Array
    template: Array
    scale: Array
    angle: Array


def scan(mix: Mixture, images: ArrayLike) -> Scan:
    """Try every template at every pixel of grey `[..., H, W]`. The image's edges are repeated."""
    return _scan(*checked(mix, images, "images"))


@jax.jit
def _scan(mix: Mixture, images: Array) -> Scan:
    mix, flat = mixture.in_common_type(mix, to_float(images).reshape(-1, *images.shape[-2:]))
    maps = chunks.folding_vmap(_of_batch)(mix, flat)
    return jax.tree.map(lambda x: x.reshape(images.shape[:-2] + x.shape[1:]), maps)


def _box(mix: Mixture) -> tuple[int, int]:
    """The least frame, with the templates' parity, that holds them at every scale and angle."""
    seen = tuple(m // mix.design.fine for m in mix.filters.shape[1:])
    margin = math.ceil(math.hypot(*seen) * max(mix.poses.scales) / 2)
    frame = tuple(m + 2 * margin for m in seen)
    covered = np.any(support(source(mix.poses.unshifted().table(), seen, frame), seen), 0)
    return int(covered.any(1).sum()), int(covered.any(0).sum())


def _of_batch(mix: Mixture, images: Array) -> Scan:
    """A few rows share each window, as shifts within it, which saves most of the copying."""
    forms, (tall, wide) = mix.poses.unshifted(), _box(mix)
    rows = min(ROWS, (tall + 1) // 2)
    frame = (tall + rows - 1, wide)
    seen = mix.filters.shape[1] // mix.design.fine
    shifts = np.arange(rows) + (tall - seen) // 2 - (frame[0] - seen) // 2
    laid = mixture.posed(
        mix.filters, dataclasses.replace(forms, down=shifts.tolist()), frame, mix.design.fine
    )
    terms = mixture.weighted_terms(mix, laid)

    images = downconvert(images, mix.design.coarse)
    count, height, width = images.shape
    peak = jnp.where(jnp.isfinite(images), abs(images), 0).max((1, 2), keepdims=True)
    # A power of two, so that scaling rounds nothing.
    images *= jnp.ldexp(jnp.ones_like(peak), -jnp.frexp(lax.stop_gradient(peak))[1])
    bands, runs = ceil_div(height, rows), ceil_div(width, RUN)
    ends = bands * rows - height + (tall - 1) // 2, runs * RUN - width + (wide - 1) // 2
    images = lifting.extend(images, height, tall // 2, ends[0], 1)
    images = lifting.extend(images, width, wide // 2, ends[1], 2)
    corners = np.indices((count, bands, runs)).reshape(3, -1).T * [1, rows, RUN]

    def chunk(corners: Array) -> tuple[None, Any]:
        cut = functools.partial(
            lax.dynamic_slice, images, slice_sizes=(1, frame[0], RUN + wide - 1)
        )
        strips = jax.vmap(cut)(corners)[:, 0].swapaxes(0, 1)
        windows = jnp.stack([strips[..., x : x + RUN] for x in range(wide)], 1)
        # Taking each window's own centre from it keeps faint detail beside a bright region.
        centres = strips[None, None, frame[0] // 2, :, wide // 2 : wide // 2 + RUN]
        c = mixture.correlations(laid, (windows - centres).reshape(math.prod(frame), -1))
        maps = _total_and_best(terms.at(c).reshape(rows, -1, c.shape[-1]))
        return None, [x.reshape(rows, -1, RUN).swapaxes(0, 1) for x in maps]

    floats = RUN * max(math.prod(frame), terms.linear.size)
    blocks = chunks.map_items(chunk, (corners.astype(np.int32),), floats, least=1)[1]
    blocks = [x.reshape(count, bands, runs, rows, RUN).swapaxes(2, 3) for x in blocks]
    log_ratio, best = (x.reshape(count, bands * rows, -1)[:, :height, :width] for x in blocks)
    form, template = jnp.divmod(best, len(mix.filters))
    scales, angles = jnp.asarray(forms.table()[:, 2:].T, images.dtype)
    return Scan(log_ratio + math.log(rows), template, scales[form], angles[form])


def _total_and_best(joint: Array) -> tuple[Array, Array]:
    """Over the middle axis. On a CPU, `argmax` is several times slower than two maxima."""
    peak = lax.stop_gradient(joint).max(1, keepdims=True)
    numbers = np.arange(joint.shape[1], dtype=joint.dtype)[None, :, None]
    best = jnp.where(joint >= peak - 1e-6 * abs(peak), numbers, 0).max(1).astype(jnp.int32)
    return peak[:, 0] + jnp.log(jnp.exp(joint - peak).sum(1)), best


class Finds(NamedTuple):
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


def find(mix: Mixture, image: ArrayLike, count: int = 10, apart: float | None = None) -> Finds:
    """The `count` best places in one grey image, by default at least half a template `apart`."""
    mix, image = checked(mix, image, "image")
    if np.ndim(image) != 2 or count < 1:
        raise ValueError(
            f"expected an image [H, W] and a positive count, got {np.shape(image)} and {count}"
        )
    return find_in_padded(mix, image, None, count, apart)


@functools.partial(jax.jit, static_argnames="count")
def find_in_padded(
    mix: Mixture, image: Array, allowed: Array | None, count: int, apart: float | None = None
) -> Finds:
    """`find`, among the `allowed` pixels. A window that holds NaN is never chosen."""
    maps = _scan(mix, image)
    factor, dtype = mix.design.coarse, maps.log_ratio.dtype
    seen = np.array(mix.filters.shape[1:]) // mix.design.fine
    radius = float(seen.max() / 2) if apart is None else apart / factor
    rows, columns = jnp.indices(maps.log_ratio.shape, dtype, sparse=True)

    def place(index: Array) -> list[Array]:
        return [x.astype(dtype) for x in jnp.unravel_index(index, maps.log_ratio.shape)]

    def near(index: Array) -> Array:
        row, column = place(index)
        return ((rows - row) ** 2 + (columns - column) ** 2 <= radius**2).ravel()

    left = jnp.where(jnp.isnan(maps.log_ratio), -jnp.inf, maps.log_ratio)
    # Repeated edges make perfect stripes, so a template must be three quarters inside.
    inside = (
        jnp.ones(left.shape, dtype)
        if allowed is None
        else downconvert(allowed.astype(dtype), factor)
    )
    reach = (seen // 4).tolist()
    inside = jnp.pad(inside, [(n, n) for n in reach])
    inside = lax.reduce_window(inside, 1.0, lax.min, (2 * reach[0] + 1, 1), (1, 1), "VALID")
    inside = lax.reduce_window(inside, 1.0, lax.min, (1, 2 * reach[1] + 1), (1, 1), "VALID")
    chosen, log_ratio = greedy(jnp.where(inside > 0.5, left, -jnp.inf).ravel(), near, count)
    found = Finds._make([*place(chosen), log_ratio, *(x.ravel()[chosen] for x in maps[1:])])
    # A template may sit off the centre of the patches that it was learned from.
    odd = (np.array(mix.frame(mix.design.patch)) - seen) % 2 / 2
    down, across = (mix.centres[found.template, i] - float(odd[i]) for i in (0, 1))
    size = found.scale / mix.centres[found.template, 2]
    row, column = (
        factor * (x - size * shift - float(1 - m % 2) / 2 + 0.5) - 0.5
        for x, shift, m in [(found.row, down, seen[0]), (found.column, across, seen[1])]
    )
    return found._replace(row=row, column=column)
