"""Sliding a mixture over a whole image."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core import chunks
from hipjax._core.numerics import ceil_div, pad_to
from hipjax._core.poses import downconvert, source, support
from hipjax.data import engine
from hipjax.data.batch import Map, Planes, within
from hipjax.data.buckets import Halo
from hipjax.data.inputs import Field, Images, ImagesLike, prepare
from hipjax.pyramid import lifting, transform
from hipjax.templates import mixture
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


def scan(mix: Mixture, images: ImagesLike, *, sizes: Field = None, missing: Field = None) -> Scan:
    """Try every template at every pixel of grey `[..., H, W]`. The image's edges are repeated.

    The log-ratio is `-inf` in padding, and where a template would read a `missing` pixel. For a
    list of mixed sizes, each map is a list.
    """
    mixture.check_mixture(mix)
    return jax.device_put(scanned(mix, prepare(images, None, sizes, missing)))


def scanned(mix: Mixture, images: Images) -> Scan:
    factor = mix.design.coarse
    halo = Halo(factor * (max(_box(mix)) // 2 + 1), factor)
    maps = engine.apply(_of_batch, mix, images, halo, as_numpy=factor > 1)
    if factor == 1:
        return maps
    # Pixels left over at the edges make no reduced one.
    crops = [(..., *(slice(n // factor) for n in shape)) for shape in images.shapes]
    if isinstance(maps.log_ratio, list):
        return Scan._make([x[at] for x, at in zip(own, crops, strict=True)] for own in maps)
    return Scan._make(x[crops[0]] for x in maps)


def _box(mix: Mixture) -> tuple[int, int]:
    """The least frame, with the templates' parity, that holds them at every scale and angle."""
    seen = tuple(m // mix.design.fine for m in mix.filters.shape[1:])
    margin = math.ceil(math.hypot(*seen) * max(mix.poses.scales) / 2)
    frame = tuple(m + 2 * margin for m in seen)
    covered = np.any(support(source(mix.poses.unshifted().table(), seen, frame), seen), 0)
    return int(covered.any(1).sum()), int(covered.any(0).sum())


def _of_batch(mix: Mixture, planes: Planes) -> Scan:
    """A few rows share each window, as shifts within it, which saves most of the copying."""
    (mix, images), factor = mixture.in_common_type(mix, planes.pixels[:, 0]), mix.design.coarse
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
    sizes = None if planes.sizes is None else planes.sizes // factor
    true_height, true_width = transform.lengths(images.shape, sizes)
    images = lifting.extend(images, true_height, tall // 2, ends[0], 1)
    images = lifting.extend(images, true_width, wide // 2, ends[1], 2)
    corners = np.array(np.indices((count, bands, runs)).reshape(3, -1).T * [1, rows, RUN], np.int32)
    needed = None if sizes is None else (corners[:, 1:] < sizes[corners[:, 0]]).all(1)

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
    blocks = chunks.map_items(chunk, (corners,), floats, least=1, needed=needed)[1]
    blocks = [x.reshape(count, bands, runs, rows, RUN).swapaxes(2, 3) for x in blocks]
    log_ratio, best = (x.reshape(count, bands * rows, -1)[:, :height, :width] for x in blocks)
    form, template = jnp.divmod(best, len(mix.filters))
    scales, angles = jnp.asarray(forms.table()[:, 2:].T, images.dtype)
    if sizes is not None:
        log_ratio = jnp.where(within((height, width), sizes), log_ratio, -jnp.inf)
    if planes.missing is not None:
        holes = downconvert(
            (planes.missing & within(planes.missing.shape[1:], planes.extent)).astype(images.dtype),
            factor,
        )
        margins = [(0, 0), *((n // 2, (n - 1) // 2) for n in (tall, wide))]
        holes = lax.reduce_window(holes, 0.0, lax.max, (1, tall, wide), (1, 1, 1), margins)
        log_ratio = jnp.where(holes > 0, -jnp.inf, log_ratio)
    grid = tuple(ceil_div(n, factor) for n in planes.pixels.shape[2:])
    maps = log_ratio + math.log(rows), template, scales[form], angles[form]
    return Scan._make(Map(pad_to(x, grid), factor) for x in maps)


def _total_and_best(joint: Array) -> tuple[Array, Array]:
    """Over the middle axis. On a CPU, `argmax` is several times slower than two maxima."""
    peak = lax.stop_gradient(joint).max(1, keepdims=True)
    numbers = np.arange(joint.shape[1], dtype=joint.dtype)[None, :, None]
    best = jnp.where(joint >= peak - 1e-6 * abs(peak), numbers, 0).max(1).astype(jnp.int32)
    return peak[:, 0] + jnp.log(jnp.exp(joint - peak).sum(1)), best
