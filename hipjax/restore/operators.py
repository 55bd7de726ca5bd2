"""How images are degraded, as linear functions of `[H, W, C]`, and rough ways back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax.numerics import ceil_div, divide, pad_to
from hipjax.poses import downconvert


def masked(missing: Array, image: Array) -> Array:
    return jnp.where(missing[..., None], 0, image)


def cubic(distance: Array) -> Array:
    """Keys' interpolation kernel."""
    x = abs(distance)
    far = jnp.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0)
    return jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)


def _filtered(image: Array, taps: Array, before: int, stride: int, axis: int) -> Array:
    """Every `stride`-th of the sums over the window from `before` pixels back; edges mirrored."""
    length, widths = image.shape[axis], [(0, 0)] * image.ndim
    widths[axis] = (before, len(taps) - stride - before)
    wide = jnp.pad(image, widths, "symmetric")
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


def reduced(image: Array, *, factor: int) -> Array:
    """Antialiased bicubic reduction, as in MATLAB's `imresize`."""
    before = 3 * factor // 2
    places = np.arange(-before, factor + before) - (factor - 1) / 2
    taps = cubic(jnp.asarray(places / factor, image.dtype)) / factor
    return _filtered(_filtered(image, taps, before, factor, 0), taps, before, factor, 1)


def enlarged(image: Array, factor: int) -> Array:
    """Bicubic interpolation: the transpose of `reduced`, made to keep the brightness."""
    large = jax.ShapeDtypeStruct(
        (factor * image.shape[0], factor * image.shape[1], image.shape[2]), image.dtype
    )
    transposed = jax.linear_transpose(functools.partial(reduced, factor=factor), large)
    return factor**2 * transposed(image)[0]


def shifted(image: Array, shift: Array) -> Array:
    """`image` read at each pixel plus `shift`; beyond its edges, at the edges."""
    whole = jnp.round(shift)
    for axis in range(2):
        taps = cubic(jnp.arange(-2, 3, dtype=image.dtype) - (shift - whole)[axis])
        places = jnp.arange(image.shape[axis]) + whole[axis].astype(int)
        image = jnp.take(_filtered(image, taps, 2, 1, axis), places, axis, mode="clip")
    return image


def in_view(shifts: Array, shape: tuple[int, ...]) -> Array:
    """`[N, H, W]`: the pixels of frames that see nothing beyond the unshifted frame."""
    rows, columns = (
        abs(jnp.arange(n, dtype=shifts.dtype)[None] + shift[:, None] - (n - 1) / 2) < n / 2 - 0.25
        for n, shift in zip(shape, shifts.T, strict=True)
    )
    return rows[:, :, None] & columns[:, None, :]


def framed(shifts: Array, missing: Array, image: Array) -> Array:
    """`[N, h, w, C]`: the means of `image` over the pixels of shifted frames."""
    factor = len(image) // missing.shape[1]

    def one(frame: tuple[Array, Array]) -> Array:
        return masked(frame[1], downconvert(shifted(image, factor * frame[0]), factor, 0))

    return lax.map(one, (shifts, missing))


def blurred(spectrum: Array, observed: Array, image: Array) -> Array:
    """A circular convolution, of which the part shaped like `observed` does not wrap round."""
    whole = jnp.fft.irfft2(spectrum * jnp.fft.rfft2(image, axes=(0, 1)), image.shape[:2], (0, 1))
    return whole[: observed.shape[0], : observed.shape[1]]


@jax.jit
def filled(sums: Array, weights: Array) -> Array:
    """`sums / weights`, with the gaps where `weights` is below one filled from coarser means."""
    height, width, _ = sums.shape
    if height == width == 1:
        return divide(sums, weights)
    even = (2 * ceil_div(height, 2), 2 * ceil_div(width, 2))
    coarse = filled(
        *(4 * downconvert(pad_to(x, (*even, x.shape[2])), 2, 0) for x in (sums, weights))
    )
    smooth = coarse.repeat(2, 0).repeat(2, 1)[:height, :width]
    for axis in range(2):
        smooth = _filtered(smooth, jnp.array([0.25, 0.5, 0.25], sums.dtype), 1, 1, axis)
    return (sums + jnp.maximum(1 - weights, 0) * smooth) / jnp.maximum(weights, 1)
