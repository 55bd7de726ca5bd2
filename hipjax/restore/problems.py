"""Inpainting, upscaling, deblurring and fusion, each as a linear problem for the solver.

All take the `prior`, `key` and `steps` of `solve`, and return floats in the image's own units.
`missing` and `channel_axis` are as for `denoise`. Upscaling and deblurring keep a masked array's
holes marked.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from hipjax._core.compiling import concrete, is_traced, program
from hipjax._core.devices import automatic
from hipjax._core.limits import MAX_PIXELS, refuse_huge
from hipjax._core.numerics import ceil_div, pad_to, to_float
from hipjax.data import masks
from hipjax.data.buckets import rounded
from hipjax.data.inputs import Field, ImageLike, ImagesLike, as_array, infer_channels, prepare
from hipjax.hip.model import Model
from hipjax.restore import noise, operators
from hipjax.restore.denoiser import Denoiser
from hipjax.restore.inputs import Opened, as_sigma, fill, of_images, opened
from hipjax.restore.operators import Size
from hipjax.restore.registration import shifts_of
from hipjax.restore.solver import STEPS, Problem, run

MOST_FACTOR = 8
_REDUCTIONS = {n: functools.partial(operators.reduced, n) for n in range(1, MOST_FACTOR + 1)}


@automatic
def inpaint(
    image: ImageLike,
    missing: Field = None,
    *,
    sigma: ArrayLike = 0.0,
    prior: Denoiser | Model | None = None,
    key: Array | None = None,
    steps: int = STEPS,
    channel_axis: bool = False,
) -> Array:
    """Fill the pixels of `[H, W(, C)]` that are `missing`, `[H, W]`, or masked.

    What they hold is ignored. The others stay as they are, unless they have noise of `sigma`.
    """
    if missing is None and isinstance(image, np.ma.MaskedArray):
        missing = masks.holes(image)
    if (found := opened(image, missing, channel_axis)._replace(is_masked=False)).missing is None:
        raise ValueError("missing: expected booleans [H, W], or a masked array as the image")
    planes, size = found.planes, found.size
    problem = Problem(
        Partial(operators.holed, found.missing, size), planes, as_sigma(sigma, planes), size, size
    )
    result = run(problem, found.filled, prior, key, steps, separable=True)
    return found.result(jnp.where(found.missing[..., None] | (problem.sigma > 0), result, planes))


@automatic
def upscale(
    image: ImageLike,
    factor: int,
    *,
    missing: Field = None,
    sigma: ArrayLike = 0.0,
    prior: Denoiser | Model | None = None,
    key: Array | None = None,
    steps: int = STEPS,
    channel_axis: bool = False,
    max_pixels: int = MAX_PIXELS,
) -> Any:
    """The image, `factor` times as large each way, of which this is the bicubic reduction."""
    found = opened(image, missing, channel_axis)
    large, planes = _enlarged(factor, found, max_pixels), found.filled
    problem = Problem(
        Partial(_REDUCTIONS[factor], found.size), planes, as_sigma(sigma, planes), large, found.size
    )
    start = operators.enlarged(int(factor), found.size, planes)
    return found.result(run(problem, start, prior, key, steps, separable=True), factor)


@automatic
def deblur(
    image: ImageLike,
    kernel: ImageLike,
    sigma: ArrayLike | None = None,
    *,
    missing: Field = None,
    prior: Denoiser | Model | None = None,
    key: Array | None = None,
    steps: int = STEPS,
    channel_axis: bool = False,
) -> Any:
    """Undo a convolution with a known `kernel`, followed by noise of `sigma`.

    The kernel `[h, w]` is the picture of a point at `[h // 2, w // 2]`, and is scaled to add up to
    one. Nothing is assumed beyond the image's edges. By default `sigma` is estimated.
    """
    found, point = opened(image, missing, channel_axis), as_array(kernel, "kernel")
    total = concrete(point.sum())
    if point.ndim != 2 or (total is not None and not 0 < total < np.inf):
        raise ValueError(f"kernel: expected [h, w] with a positive sum, got shape {point.shape}")
    planes, corner = found.filled, tuple((n - 1) // 2 for n in point.shape)
    level = noise.level(planes, found.missing, found.size, sigma, "gaussian")
    # The unknown reaches beyond the edges. Lengths with small factors keep the transforms fast.
    size = tuple(_smooth(n + m - 1) for n, m in zip(found.size, point.shape, strict=True))
    shape = size if is_traced(planes) else tuple(map(rounded, size))
    spectrum, observed, start = _widened(shape, corner, planes, point, found.size)
    problem = Problem(
        Partial(operators.blurred, spectrum, found.size), observed, level, size, found.size
    )
    return found.result(run(problem, start, prior, key, steps, separable=True), corner=corner)


@automatic
def fuse(
    frames: ImagesLike,
    shifts: Field = None,
    factor: int = 1,
    *,
    sigma: ArrayLike | None = None,
    missing: Field = None,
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
    prepared = prepare(
        frames,
        infer_channels(frames, None, strict=False),
        missing=missing,
        name="frames",
        finite=True,
    )
    if len(sizes := set(prepared.shapes)) != 1:
        raise ValueError(f"frames: expected one or more of one size, got {sorted(sizes)[:3]}")
    found = of_images(prepared, "frames")
    stack, size, large = found.planes, found.size, _enlarged(factor, found, max_pixels)
    unseen, whole = jnp.zeros(stack.shape[:3], bool), stack
    if found.missing is not None:
        unseen, whole = found.missing, jax.vmap(fill, (0, 0, None))(stack, found.missing, size)
    if sigma is None:
        sigma = jnp.nanmedian(
            jax.vmap(lambda x, holes: noise.level(x, holes, size, None, "gaussian"))(whole, unseen)
        )
    moves = shifts_of(whole, size) if shifts is None else jnp.asarray(shifts, stack.dtype)
    finite = concrete(jnp.isfinite(moves).all())
    if moves.shape != (len(stack), 2) or not (finite is None or finite):
        raise ValueError(f"shifts: expected finite numbers {(len(stack), 2)}, got {moves.shape}")
    unseen, observed, start = _shift_and_add(int(factor), moves, unseen, stack, size)
    problem = Problem(
        Partial(operators.framed, moves, unseen, size),
        observed,
        as_sigma(sigma, stack),
        large,
        size,
    )
    return found.result(run(problem, start, prior, key, steps, separable=True), factor)


@program(0, 1)
def _widened(
    shape: tuple[int, ...], corner: tuple[int, ...], planes: Array, kernel: Array, size: Size
) -> tuple[Array, Array, Array]:
    """In this shape: the kernel's spectrum, the image, and the image with its edges repeated."""
    kernel, start = to_float(kernel).astype(planes.dtype), planes
    spectrum = jnp.fft.rfft2(pad_to(kernel[::-1, ::-1] / kernel.sum(), shape)).conj()[..., None]
    for axis, length in enumerate(shape):
        start = jnp.take(
            start, jnp.clip(jnp.arange(length) - corner[axis], 0, size[axis] - 1), axis, mode="clip"
        )
    return spectrum, pad_to(planes, start.shape), start


@program(0)
def _shift_and_add(
    factor: int, shifts: Array, missing: Array, frames: Array, size: Size
) -> tuple[Array, Array, Array]:
    """Where the frames say nothing of the scene, what they say elsewhere, and a first guess."""
    missing |= ~operators.in_view(shifts, frames.shape[1:3], size)
    frames = operators.masked(missing, frames)
    whole = jnp.round(factor * shifts) / factor  # Interpolation would make some weights negative.

    def added(frames: Array) -> Array:
        like = jnp.zeros_like(frames[0]).repeat(factor, 0).repeat(factor, 1)
        transposed = jax.vjp(functools.partial(operators.framed, whole, missing, size), like)[1]
        return factor**2 * transposed(frames)[0]

    sums = added(frames), added(jnp.ones_like(frames[..., :1]))
    return missing, frames, operators.filled(*sums, (factor * size[0], factor * size[1]))


def _enlarged(factor: int, found: Opened, max_pixels: int) -> Size:
    """The size of a result, if it may be made."""
    if not isinstance(factor, int | np.integer) or not 1 <= factor <= MOST_FACTOR:
        raise ValueError(f"factor: expected a static integer, 1 to {MOST_FACTOR}, got {factor!r}")
    size = tuple(int(factor) * n for n in found.size)
    refuse_huge((*size, found.planes.shape[-1]), max_pixels)
    return size


def _smooth(length: int) -> int:
    """The next of 8 to 16 times a power of two."""
    step = 2 ** max(length.bit_length() - 4, 0)
    return step * ceil_div(length, step)
