"""How images are degraded, as linear functions of `[H, W, C]`, and rough ways back.

A `size` is the true height and width of a padded image.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.compiling import program
from hipjax._core.numerics import ceil_div, divide, pad_to
from hipjax._core.poses import downconvert
from hipjax.data.batch import within

type Size = tuple[Any, ...]
"""Integers, which may be traced."""


def inside(grid: tuple[int, ...], size: Size) -> Array:
    return within(grid, jnp.array(size, jnp.int32))


def cropped(image: Array, size: Size) -> Array:
    """`[..., H, W, C]` with zeros in its padding."""
    mask = inside(image.shape[-3:-1], size)[..., None]
    return jnp.where(jnp.broadcast_to(mask, image.shape), image, 0)


def masked(missing: Array, image: Array) -> Array:
    return jnp.where(missing[..., None], 0, image)


def holed(missing: Array, size: Size, image: Array) -> Array:
    return cropped(masked(missing, image), size)


def cubic(distance: Array) -> Array:
    """Keys' interpolation kernel."""
    x = abs(distance)
    far = jnp.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0)
    return jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)


def _filtered(image: Array, taps: Array, before: int, stride: int, axis: int, true: Any) -> Array:
    """Every `stride`-th of the sums over the window from `before` pixels back; edges mirrored."""
    length, after = image.shape[axis], len(taps) - stride - before
    places = jnp.concatenate([jnp.arange(-before, 0), true + jnp.arange(after)]) % (2 * true)
    edges = jnp.take(image, jnp.minimum(places, 2 * true - 1 - places), axis, mode="clip")
    head, tail = jnp.split(edges, [before], axis)
    wide = jnp.concatenate([head, image, jnp.zeros_like(tail)], axis)
    wide = lax.dynamic_update_slice_in_dim(wide, tail, before + true, axis)
    # With the phases apart, every tap is a plain slice, whose transpose is cheap.
    wide = pad_to(wide, (stride * ceil_div(wide.shape[axis], stride), *wide.shape[axis + 1 :]))
    phases = jnp.unstack(
        wide.reshape(*wide.shape[:axis], -1, stride, *wide.shape[axis + 1 :]), axis=axis + 1
    )
    terms = (
        tap * lax.slice_in_dim(phases[n % stride], n // stride, (n + length) // stride, axis=axis)
        for n, tap in enumerate(taps)
    )
    return functools.reduce(jnp.add, terms)


def reduced(factor: int, size: Size, image: Array) -> Array:
    """Antialiased bicubic reduction to `size`, as in MATLAB's `imresize`."""
    before = 3 * factor // 2
    places = np.arange(-before, factor + before) - (factor - 1) / 2
    taps = cubic(jnp.asarray(places / factor, image.dtype)) / factor
    for axis in range(2):
        image = _filtered(image, taps, before, factor, axis, factor * size[axis])
    return cropped(image, size)


@program(0)
def enlarged(factor: int, size: Size, image: Array) -> Array:
    """Bicubic interpolation: the transpose of `reduced`, made to keep the brightness."""
    large = jnp.zeros_like(
        image, shape=(factor * len(image), factor * image.shape[1], image.shape[2])
    )
    transposed = jax.vjp(functools.partial(reduced, factor, size), large)[1]
    return factor**2 * transposed(image)[0]


def shifted(image: Array, shift: Array, size: Size) -> Array:
    """`image` read at each pixel plus `shift`; beyond its edges, at the edges."""
    whole = jnp.round(shift)
    for axis in range(2):
        taps = cubic(jnp.arange(-2, 3, dtype=image.dtype) - (shift - whole)[axis])
        places = jnp.arange(image.shape[axis]) + whole[axis].astype(int)
        smooth = _filtered(image, taps, 2, 1, axis, size[axis])
        image = jnp.take(smooth, jnp.minimum(places, size[axis] - 1), axis, mode="clip")
    return image


def in_view(shifts: Array, grid: tuple[int, ...], size: Size) -> Array:
    """`[N, H, W]`: the pixels of frames that see nothing beyond the unshifted frame."""
    rows, columns = (
        abs(jnp.arange(m, dtype=shifts.dtype)[None] + shift[:, None] - (n - 1) / 2) < n / 2 - 0.25
        for m, n, shift in zip(grid, jnp.array(size, shifts.dtype), shifts.T, strict=True)
    )
    return rows[:, :, None] & columns[:, None, :] & inside(grid, size)[None]


def framed(shifts: Array, missing: Array, size: Size, image: Array) -> Array:
    """`[N, h, w, C]`: the means of `image` over the pixels of shifted frames."""
    factor = len(image) // missing.shape[1]

    def one(frame: tuple[Array, Array]) -> Array:
        moved = shifted(image, factor * frame[0], (factor * size[0], factor * size[1]))
        return masked(frame[1], downconvert(moved, factor, 0))

    return lax.map(one, (shifts, missing))


def blurred(spectrum: Array, size: Size, image: Array) -> Array:
    """A circular convolution, of which the part of this `size` does not wrap round."""
    whole = jnp.fft.irfft2(spectrum * jnp.fft.rfft2(image, axes=(0, 1)), image.shape[:2], (0, 1))
    return cropped(whole, size)


def filled(sums: Array, weights: Array, size: Size) -> Array:
    """`sums / weights`, with the gaps where `weights` is below one filled from coarser means."""
    height, width, _ = sums.shape
    if height == width == 1:
        return divide(sums, weights)
    even = (2 * ceil_div(height, 2), 2 * ceil_div(width, 2))
    halved = [4 * downconvert(pad_to(x, (*even, x.shape[2])), 2, 0) for x in (sums, weights)]
    coarse = filled(halved[0], halved[1], (ceil_div(size[0], 2), ceil_div(size[1], 2)))
    smooth = coarse.repeat(2, 0).repeat(2, 1)[:height, :width]
    for axis in range(2):
        smooth = _filtered(smooth, jnp.array([0.25, 0.5, 0.25], sums.dtype), 1, 1, axis, size[axis])
    return cropped((sums + jnp.maximum(1 - weights, 0) * smooth) / jnp.maximum(weights, 1), size)
