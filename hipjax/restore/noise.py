"""Kinds of noise: how strong it is, and the map that makes it standard and about Gaussian."""

import functools
import math
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma

from hipjax.numerics import contract, divide, on_host
from hipjax.restore.inputs import as_sigma, opened

Kind: TypeAlias = Literal["gaussian", "poisson", "speckle"]

_SIDE, _PATCHES, _LEAST_PATCHES, _CALM = 8, 2**15, 300, 0.1


def estimate_sigma(
    image: Any, *, noise: Kind = "gaussian", missing: Any = None, channel_axis: bool = False
) -> Array:
    """The level of white noise in one image, as `denoise` takes it. Masked pixels are left out."""
    planes, missing = opened(image, missing, channel_axis)
    return level(planes, None, noise, missing)


def level(planes: Array, sigma: Any, kind: Kind, missing: Array | None = None) -> Array:
    """`sigma` checked, or if None estimated."""
    if kind not in get_args(Kind):
        raise ValueError(f"noise: expected one of {get_args(Kind)}, got {kind!r}")
    if kind != "gaussian" and (least := on_host(planes.min())) is not None and least < 0:
        raise ValueError(f"image: {kind} noise needs values of at least 0, got {least}")
    return _estimate(planes, missing, kind) if sigma is None else as_sigma(sigma, planes)


@functools.partial(jax.jit, static_argnames="kind")
def _estimate(planes: Array, missing: Array | None, kind: Kind) -> Array:
    seen = jnp.ones(planes.shape, bool) if missing is None else ~missing[..., None]
    if kind == "gaussian":  # Clipped pixels have lost their noise.
        return _deviation(planes, seen & (planes > planes.min()) & (planes < planes.max()), _CALM)
    seen = jnp.broadcast_to(seen, planes.shape)
    if kind == "poisson":
        return divide(_deviation(planes, seen, 1), jnp.sqrt(planes.mean(where=seen)))
    # The variance of the log is trigamma(looks), about expm1(1 / looks).
    return jnp.sqrt(jnp.log1p(_deviation(_log(planes), seen, 1) ** 2))


def _deviation(planes: Array, seen: Array, share: float) -> Array:
    """The high frequencies' power in the `share` of patches that have least at low frequencies.

    Gaussian noise is independent in the two, so choosing by one does not bias the other.
    """
    *grid, channels = planes.shape
    rows, columns = (min(_SIDE, n) for n in grid)
    if rows * columns < 3:
        return jnp.zeros((), planes.dtype)
    stride = max(int(math.sqrt(planes.size / _PATCHES)), 1)
    ys, xs = (np.arange(0, n - m + 1, stride) for n, m in zip(grid, (rows, columns), strict=True))
    corners = np.stack(np.meshgrid(ys, xs, 0), -1).reshape(-1, 3)

    def patches_of(x: Array) -> Array:
        cut = functools.partial(lax.dynamic_slice, x, slice_sizes=(rows, columns, channels))
        return jnp.moveaxis(jax.vmap(cut)(corners), -1, 0).reshape(-1, rows * columns)

    patches, whole = patches_of(planes), patches_of(seen).mean(1, planes.dtype)
    patches -= patches[:, :1]
    peak = abs(patches).max()
    basis = np.kron(_cosines(rows), _cosines(columns)).astype(planes.dtype)
    by_frequency = basis[np.argsort(np.indices((rows, columns)).sum(0), None, "stable")][1:]
    power = contract("ni,ki->nk", divide(patches, peak), by_frequency) ** 2
    low, high = jnp.split(power, [int(0.6 * len(by_frequency))], 1)
    # Exactly flat patches are padding, and those with many holes have too little noise.
    usable = (patches != 0).any(1) & (whole >= 0.9 * jnp.quantile(whole, 0.9)) & (whole > 0)
    calm, count = jnp.where(usable, low.sum(1), jnp.inf), usable.sum(dtype=planes.dtype)
    last = jnp.minimum(jnp.maximum(share * count, _LEAST_PATCHES), count - 1).astype(jnp.int32)
    chosen = (usable & (calm <= jnp.sort(calm)[last])).astype(planes.dtype)
    variances = divide(contract("n,nk->k", chosen, high), contract("n,n->", chosen, whole))
    return peak * jnp.sqrt(jnp.median(variances))


def _cosines(count: int) -> np.ndarray:
    rows = np.cos(np.pi * np.outer(np.arange(count), np.arange(count) + 0.5) / count)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@functools.partial(jax.jit, static_argnames="kind")
def whitened(planes: Array, sigma: Array, kind: Kind) -> Array:
    """An image whose noise has mean zero and deviation one. `sigma` must be positive."""
    match kind:
        case "poisson":  # Anscombe's transform of the counts.
            return 2 * jnp.sqrt(planes / sigma**2 + 3 / 8)
        case "speckle":
            bias = digamma(sigma**-2) + 2 * jnp.log(sigma)
            return (_log(planes) - bias) * lax.rsqrt(jnp.expm1(sigma**2))
    return (planes - planes[:1, :1]) / sigma


@jax.jit
def mean_count(whitened: Array) -> Array:
    """Makitalo and Foi's unbiased inverse of Anscombe's transform."""
    x, root = jnp.maximum(whitened, 2 * math.sqrt(3 / 8)), math.sqrt(1.5)
    return jnp.maximum(x**2 / 4 - 1 / 8 + (root / 4 + (5 * root / 8 / x - 11 / 8) / x) / x, 0)


@jax.jit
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
