"""Kinds of noise: how strong it is, and the map that makes it standard and about Gaussian."""

import functools
import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma
from jax.typing import ArrayLike

from hipjax._core.compiling import concrete, program
from hipjax._core.devices import automatic
from hipjax._core.numerics import contract, divide, power_of_two, root
from hipjax.data.inputs import Field, ImageLike, padded
from hipjax.restore.inputs import as_sigma, opened
from hipjax.restore.operators import Size, inside

type Kind = Literal["gaussian", "poisson", "speckle"]

_SIDE, _PATCHES, _LEAST_PATCHES, _CALM = 8, 2**15, 300, 0.1


@automatic
def estimate_sigma(
    image: ImageLike, *, noise: Kind = "gaussian", missing: Field = None, channel_axis: bool = False
) -> Array:
    """The level of white noise in one image, as `denoise` takes it. Missing pixels are left out."""
    found = opened(image, missing, channel_axis)
    return level(found.filled, found.missing, found.size, None, noise)


def level(
    planes: Array, missing: Array | None, size: Size, sigma: ArrayLike | None, kind: Kind
) -> Array:
    """`sigma` checked, or if None estimated."""
    if kind not in get_args(Kind.__value__):
        raise ValueError(f"noise: expected one of {get_args(Kind.__value__)}, got {kind!r}")
    if kind != "gaussian" and (least := concrete(planes.min())) is not None and least < 0:
        raise ValueError(f"image: {kind} noise needs values of at least 0, got {least}")
    if sigma is not None:
        return as_sigma(sigma, planes)
    shape, stride = (
        tuple(min(_SIDE, n) for n in size),
        max(int(math.sqrt(math.prod(size) * planes.shape[2] / _PATCHES)), 1),
    )
    lines = (np.arange(0, n - m + 1, stride) for n, m in zip(size, shape, strict=True))
    corners = np.stack(np.meshgrid(*lines, 0), -1).reshape(-1, 3)
    area = math.prod(planes.shape[:2])
    room = area if area <= 2 * _PATCHES else power_of_two(len(corners))  # Few lengths.
    return _estimate(kind, shape, planes, missing, size, padded(corners, [room]), len(corners))


@program(0, 1)
def _estimate(
    kind: Kind,
    shape: tuple[int, ...],
    planes: Array,
    missing: Array | None,
    size: Size,
    corners: Array,
    length: Array,
) -> Array:
    deviation = functools.partial(_deviation, shape, corners, length)
    real = jnp.broadcast_to(inside(planes.shape[:2], size)[..., None], planes.shape)
    seen = real if missing is None else real & ~missing[..., None]
    if kind == "gaussian":  # Clipped pixels have lost their noise.
        low, high = (
            planes.min(where=real, initial=jnp.inf),
            planes.max(where=real, initial=-jnp.inf),
        )
        return deviation(planes, seen & (planes > low) & (planes < high), _CALM)
    if kind == "poisson":
        return divide(deviation(planes, seen, 1), root(planes.mean(where=seen)))
    # The variance of the log is trigamma(looks), about expm1(1 / looks).
    return root(jnp.log1p(deviation(_log(planes), seen, 1) ** 2))


def _deviation(
    shape: tuple[int, ...], corners: Array, length: Array, planes: Array, seen: Array, share: float
) -> Array:
    """The high frequencies' power in the `share` of patches that have least at low frequencies.

    Gaussian noise is independent in the two, so choosing by one does not bias the other. The
    patches have this `shape`, and the first `length` of the `corners`.
    """
    (rows, columns), channels = shape, planes.shape[2]
    if rows * columns < 3:
        return jnp.zeros((), planes.dtype)

    def patches_of(x: Array) -> Array:
        cut = functools.partial(lax.dynamic_slice, x, slice_sizes=(rows, columns, channels))
        return jnp.moveaxis(jax.vmap(cut)(corners), -1, 0).reshape(-1, rows * columns)

    patches, whole = patches_of(planes), patches_of(seen).mean(1, planes.dtype)
    whole = jnp.where(jnp.tile(jnp.arange(len(corners)) < length, channels), whole, jnp.nan)
    patches -= patches[:, :1]
    peak = abs(patches).max()
    basis = np.kron(_cosines(rows), _cosines(columns)).astype(planes.dtype)
    by_frequency = basis[np.argsort(np.indices((rows, columns)).sum(0), None, "stable")][1:]
    power = contract("ni,ki->nk", divide(patches, peak), by_frequency) ** 2
    low, high = jnp.split(power, [int(0.6 * len(by_frequency))], 1)
    # Exactly flat patches are padding, and those with many holes have too little noise.
    usable = (patches != 0).any(1) & (whole >= 0.9 * jnp.nanquantile(whole, 0.9)) & (whole > 0)
    calm, count = jnp.where(usable, low.sum(1), jnp.inf), usable.sum(dtype=planes.dtype)
    last = jnp.minimum(jnp.maximum(share * count, _LEAST_PATCHES), count - 1).astype(jnp.int32)
    chosen = (usable & (calm <= jnp.sort(calm)[last])).astype(planes.dtype)
    variances = divide(
        contract("n,nk->k", chosen, high), contract("n,n->", chosen, jnp.nan_to_num(whole))
    )
    return peak * root(jnp.median(variances))


def _cosines(count: int) -> np.ndarray:
    rows = np.cos(np.pi * np.outer(np.arange(count), np.arange(count) + 0.5) / count)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@program(2)
def whitened(planes: Array, sigma: Array, kind: Kind) -> Array:
    """An image whose noise has mean zero and deviation one. `sigma` must be positive."""
    match kind:
        case "poisson":  # Anscombe's transform of the counts.
            return 2 * jnp.sqrt(planes / sigma**2 + 3 / 8)
        case "speckle":
            bias = digamma(sigma**-2) + 2 * jnp.log(sigma)
            return (_log(planes) - bias) * lax.rsqrt(jnp.expm1(sigma**2))
    return (planes - planes[:1, :1]) / sigma


@program()
def mean_count(whitened: Array) -> Array:
    """Makitalo and Foi's unbiased inverse of Anscombe's transform."""
    x, root = jnp.maximum(whitened, 2 * math.sqrt(3 / 8)), math.sqrt(1.5)
    return jnp.maximum(x**2 / 4 - 1 / 8 + (root / 4 + (5 * root / 8 / x - 11 / 8) / x) / x, 0)


@program()
def speckle_about(planes: Array, pilot: Array, sigma: Array) -> Array:
    """`log(image) / sigma` with standard noise, given a `pilot` estimate of the log.

    The cube root of a gamma variable is nearly Gaussian, where its log has a long dark tail.
    """
    ratio = jnp.exp((_log(planes) - pilot) / 3)
    return (pilot + 3 * (ratio - 1 + sigma**2 / 9)) / sigma


def _log(planes: Array) -> Array:
    """A zero counts as a quarter of the least other value, as it would after rounding."""
    least = jnp.where(planes > 0, planes, planes.max()).min()
    return jnp.log(jnp.maximum(planes, jnp.maximum(least / 4, jnp.finfo(planes.dtype).tiny)))
