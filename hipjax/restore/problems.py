"""Inpainting, upscaling, deblurring and fusion, each as a linear problem for the solver.

All take the `prior`, `key` and `steps` of `solve`, and return floats in the image's own units.
`channel_axis` is as for `denoise`. Upscaling and deblurring keep a masked array's holes marked.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from hipjax.batch import as_array, looks_like_colour, to_float
from hipjax.hip.model import Model
from hipjax.limits import MAX_PIXELS, refuse_huge
from hipjax.masks import unmasked
from hipjax.numerics import ceil_div, on_host, pad_to
from hipjax.restore import noise, operators
from hipjax.restore.denoiser import Denoiser
from hipjax.restore.inputs import as_missing, as_sigma, masked_like, opened, planes_of, shaped_like
from hipjax.restore.registration import shifts_of
from hipjax.restore.solver import STEPS, Problem, run

MOST_FACTOR = 8
_REDUCTIONS = {
    factor: Partial(functools.partial(operators.reduced, factor=factor))
    for factor in range(1, MOST_FACTOR + 1)
}


def inpaint(
    image: Any,
    missing: Any = None,
    *,
    sigma: Any = 0.0,
    prior: Denoiser | Model | None = None,
    key: Array | None = None,
    steps: int = STEPS,
    channel_axis: bool = False,
) -> Array:
    """Fill the pixels of `[H, W(, C)]` that are `missing`, `[H, W]`, or masked.

    What they hold is ignored. The others stay as they are, unless they have noise of `sigma`.
    """
    start, missing = opened(image, missing, channel_axis, needs_holes=True)
    planes = operators.masked(missing, start)
    problem = Problem(Partial(operators.masked, missing), planes, as_sigma(sigma, planes))
    result = run(problem, start, prior, key, steps, separable=True)
    return shaped_like(jnp.where(missing[..., None] | (problem.sigma > 0), result, planes), image)


def upscale(
    image: Any,
    factor: int,
    *,
    sigma: Any = 0.0,
    prior: Denoiser | Model | None = None,
    key: Array | None = None,
    steps: int = STEPS,
    channel_axis: bool = False,
    max_pixels: int = MAX_PIXELS,
) -> Any:
    """The image, `factor` times as large each way, of which this is the bicubic reduction."""
    planes, _ = opened(image, None, channel_axis)
    _check_factor(factor, planes.shape, max_pixels)
    problem = Problem(_REDUCTIONS[factor], planes, as_sigma(sigma, planes))
    start = _enlarged(planes, int(factor))
    return masked_like(run(problem, start, prior, key, steps, separable=True), image)


def deblur(
    image: Any,
    kernel: Any,
    sigma: Any = None,
    *,
    prior: Denoiser | Model | None = None,
    key: Array | None = None,
    steps: int = STEPS,
    channel_axis: bool = False,
) -> Any:
    """Undo a convolution with a known `kernel`, followed by noise of `sigma`.

    The kernel `[h, w]` is the picture of a point at `[h // 2, w // 2]`, and is scaled to add up to
    one. Nothing is assumed beyond the image's edges. By default `sigma` is estimated.
    """
    (planes, missing), kernel = opened(image, None, channel_axis), to_float(as_array(kernel))
    total = on_host(kernel.sum())
    if kernel.ndim != 2 or (total is not None and not 0 < total < np.inf):
        raise ValueError(f"kernel: expected [h, w] with a positive sum, got shape {kernel.shape}")
    (height, width, _), (rows, columns) = planes.shape, ((n - 1) // 2 for n in kernel.shape)
    # Lengths with small factors keep the Fourier transforms fast.
    shape = [_smooth(n + m - 1) for n, m in zip((height, width), kernel.shape, strict=True)]
    widths = [(rows, shape[0] - height - rows), (columns, shape[1] - width - columns), (0, 0)]
    kernel = pad_to(kernel[::-1, ::-1] / kernel.sum(), tuple(shape))
    spectrum = jnp.fft.rfft2(kernel.astype(planes.dtype)).conj()[..., None]
    operator = Partial(operators.blurred, spectrum, jnp.zeros((height, width, 0), kernel.dtype))
    problem = Problem(operator, planes, noise.level(planes, sigma, "gaussian", missing))
    result = run(problem, jnp.pad(planes, widths, "edge"), prior, key, steps, separable=True)
    return masked_like(result[rows : rows + height, columns : columns + width], image)


def fuse(
    frames: Any,
    shifts: Any = None,
    factor: int = 1,
    *,
    sigma: Any = None,
    missing: Any = None,
    prior: Denoiser | Model | None = None,
    key: Array | None = None,
    steps: int = STEPS,
    max_pixels: int = MAX_PIXELS,
) -> Array:
    """One image, `factor` times as large each way, from several frames of a scene.

    Args:
        frames: `[N, H, W(, C)]` or a list. Each pixel is the mean of the scene over its area.
        shifts: `[N, 2]`, rows and columns in the frames' pixels: at `p`, a frame shows what an
            unshifted one would at `p + shift`. By default they are estimated against the first.
        factor: how many of the result's pixels span one of a frame's.
        sigma: the frames' noise. By default it is estimated.
        missing: booleans `[N, H, W]`, true where a frame has no data.
        prior, key, steps: as for `solve`.
        max_pixels: a larger result is refused.
    """
    if len(sizes := {np.shape(frame) for frame in frames}) != 1:
        raise ValueError(f"frames: expected one or more of one size, got {sorted(sizes)[:3]}")
    if looks_like_colour(shape := (len(frames), *min(sizes))) and len(shape) == 3:
        raise ValueError(f"frames: got {shape}, which looks like one colour image. Pass a list.")
    if any(map(np.ma.is_masked, frames)):
        frames = np.ma.stack(list(frames))
    missing = as_missing(missing, frames, (len(frames), *min(sizes)[:2]), needed=False)
    stack = jnp.stack(
        [planes_of(unmasked(x), f"frames[{n}]", missing[n]) for n, x in enumerate(frames)]
    )
    _check_factor(factor, stack.shape[1:], max_pixels)
    if shifts is None or sigma is None:
        whole = jax.vmap(operators.filled)(stack, (~missing[..., None]).astype(stack.dtype))
    if shifts is None:
        shifts = shifts_of(whole)
    if sigma is None:
        each = jax.vmap(lambda x, holes: noise.level(x, None, "gaussian", holes))(whole, missing)
        sigma = jnp.nanmedian(each)
    shifts = jnp.asarray(shifts, stack.dtype)
    finite = on_host(jnp.isfinite(shifts).all())
    if shifts.shape != (len(stack), 2) or not (finite is None or finite):
        raise ValueError(f"shifts: expected finite numbers {(len(stack), 2)}, got {shifts.shape}")
    missing |= ~operators.in_view(shifts, stack.shape[1:3])
    operator = Partial(operators.framed, shifts, missing)
    problem = Problem(operator, operators.masked(missing, stack), as_sigma(sigma, stack))
    start = _shift_and_add(shifts, missing, problem.observed, int(factor))
    return shaped_like(run(problem, start, prior, key, steps, separable=True), frames[0])


_enlarged = jax.jit(operators.enlarged, static_argnums=1)


@functools.partial(jax.jit, static_argnums=3)
def _shift_and_add(shifts: Array, missing: Array, frames: Array, factor: int) -> Array:
    whole = jnp.round(factor * shifts) / factor  # Interpolation would make some weights negative.

    def added(frames: Array) -> Array:
        like = jnp.zeros_like(frames[0]).repeat(factor, 0).repeat(factor, 1)
        transposed = jax.vjp(functools.partial(operators.framed, whole, missing), like)[1]
        return factor**2 * transposed(frames)[0]

    return operators.filled(added(frames), added(jnp.ones_like(frames[..., :1])))


def _check_factor(factor: Any, shape: tuple[int, ...], max_pixels: int) -> None:
    if not isinstance(factor, int | np.integer) or not 1 <= factor <= MOST_FACTOR:
        raise ValueError(f"factor: expected a static integer, 1 to {MOST_FACTOR}, got {factor!r}")
    refuse_huge((factor * shape[0], factor * shape[1], shape[2]), max_pixels)


def _smooth(length: int) -> int:
    """The next of 8 to 16 times a power of two."""
    step = 2 ** max(length.bit_length() - 4, 0)
    return step * ceil_div(length, step)
