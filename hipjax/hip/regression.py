"""Gaussian emissions whose mean is linear in a context: the algebra under equations 9-12.

A site is a vector `x = (1, context, details)`. Its details are modelled as a chain of scalar
regressions, each on everything before it in `x`. That is the paper's N(M f + m, Lambda) with Lambda
in Cholesky form, and it stays a proper density when some details do not exist: these hold zero,
and their links drop out of the chain.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from hipjax._core import loops
from hipjax._core.aliases import renamed
from hipjax._core.numerics import contract, divide, exp, indicator, repeat_to

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@renamed(log_spread="log_std")
class Gaussians(NamedTuple):
    """One chain of regressions for each label.

    Attributes:
        coefficients: the mean of each detail is its row times `x`. Entries for the detail itself
            and later ones are ignored.
        log_std: the log of each regression's residual standard deviation.
    """

    coefficients: Float[Array, "... labels details size"]
    log_std: Float[Array, "... labels details"]


def standard(shape: tuple[int, ...], size: int, dtype: np.dtype) -> Gaussians:
    """Unit Gaussians that ignore their context; `shape` is `(..., labels, details)`."""
    return Gaussians(jnp.zeros((*shape, size), dtype), jnp.zeros(shape, dtype))


class Whitener(NamedTuple):
    """`Gaussians` in the form that scores sites.

    Attributes:
        rows: take `x` to residuals whose squares add up to half the Mahalanobis distance's.
        peaks: each link's log-density at its mean.
    """

    rows: Float[Array, "... details labels size"]
    peaks: Float[Array, "... details labels"]


def whitener(gaussians: Gaussians, log_unit: Float[Array, " details"]) -> Whitener:
    """`log_unit` is the log of each detail's unit, which gives densities in the data's own."""
    rows = _residual_filters(gaussians) * (jnp.exp(-gaussians.log_std) / 2**0.5)[..., None]
    log_std = gaussians.log_std + jnp.broadcast_to(log_unit, gaussians.log_std.shape)
    return Whitener(rows.swapaxes(-2, -3), -(log_std + HALF_LOG_TWO_PI).swapaxes(-1, -2))


def log_density(
    whitener: Whitener,
    x: Float[Array, "size sites"],
    present: Bool[Array, "groups sites"] | None,
    log_stretch: Float[Array, "runs sites"] | None = None,
) -> tuple[Float[Array, "labels _"], Float[Array, "labels sites"]]:
    """Log-density of the details given the context, as a peak and a distance to subtract from it.

    The distance is half the squared Mahalanobis distance. `present` and `log_stretch`, which is
    added to the log-stds, each cover the details in equal runs.
    """
    details, _, size = whitener.rows.shape
    # One product whitens every label's residuals; solving per site is several times slower.
    whitened = contract("rp,pn->rn", whitener.rows.reshape(-1, size), x)
    residuals, peaks = jnp.split(whitened, details), list(whitener.peaks[..., None])
    factors = None if log_stretch is None else exp(-log_stretch)
    if present is not None:
        counted = indicator(present, x.dtype)
        peaks = [a * b for a, b in zip(_runs(peaks, len(counted)), counted[:, None], strict=True)]
        if log_stretch is None or factors is None:
            factors = counted
        else:
            counted = repeat_to(counted, len(factors), 0)
            factors, log_stretch = factors * counted, log_stretch * counted
    if log_stretch is not None:
        peaks.append(-(details // len(log_stretch)) * _runs(list(log_stretch), 1)[0][None])
    if factors is not None:  # Before squaring, since zero times an overflow would be NaN.
        residuals = [
            z * factors[n * len(factors) // details][None] for n, z in enumerate(residuals)
        ]
    return _runs(peaks, 1)[0], _runs([z * z for z in residuals], 1)[0]


def moments(
    x: Float[Array, "size sites"], weights: Float[Array, "labels groups sites"]
) -> Float[Array, "labels groups size size"]:
    """Weighted sums of `x x'`: equation 9 before its division, for each run of details."""
    # The upper triangle alone, as one matrix product, is the fastest form.
    rows, columns = np.triu_indices(len(x))
    packed = contract("kn,pn->pk", weights.reshape(-1, x.shape[1]), x[rows] * x[columns])
    where = np.zeros((len(x), len(x)), np.int32)
    where[rows, columns] = where[columns, rows] = np.arange(len(rows))
    return packed[where].transpose(2, 0, 1).reshape(*weights.shape[:2], len(x), len(x))


def expected_log_density(
    gaussians: Gaussians, moments: Float[Array, "groups size size"]
) -> Float[Array, "labels details"]:
    """Each link's mean log-density, less its constant, on data with these moments of count one."""
    filters = _residual_filters(gaussians)
    by_detail = jnp.repeat(moments, filters.shape[1] // len(moments), axis=0)
    variance = contract("kdp,dpq,kdq->kd", filters, by_detail, filters)
    return -gaussians.log_std - 0.5 * variance * jnp.exp(-2 * gaussians.log_std)


def least_squares(
    gaussians: Gaussians, moments: Float[Array, "labels groups size size"]
) -> tuple[Float[Array, "labels details size"], Float[Array, "labels details"]]:
    """Each link's best coefficients and its residual variance, given moments of count one."""
    groups, details = moments.shape[1], gaussians.log_std.shape[-1]
    by_group = jax.vmap(jax.vmap(_regress, (None, 0)))(_residual_filters(gaussians), moments)
    own = np.arange(details) * groups // details, np.arange(details)
    filters, variance = (x[:, own[0], own[1]] for x in by_group)
    return -filters * _earlier(gaussians), variance


def sample(
    gaussians: Gaussians,
    labels: Int[Array, " sites"],
    context: Float[Array, "context sites"],
    noise: Float[Array, "details sites"],
    present: Bool[Array, "details sites"],
) -> Float[Array, "details sites"]:
    """Turn standard normal `noise` into details, one link of the chain at a time."""
    first = 1 + len(context)

    def link(detail: Array, x: Array) -> Array:
        # The detail itself and later ones still hold zero.
        means = contract("kp,pn->kn", gaussians.coefficients[:, detail], x)
        mean = jnp.take_along_axis(means, labels[None], 0, mode="promise_in_bounds")[0]
        value = mean + jnp.exp(gaussians.log_std[labels, detail]) * noise[detail]
        return x.at[first + detail].set(jnp.where(present[detail], value, 0))

    return loops.fori_loop(len(noise), link, stack(context, jnp.zeros_like(noise)))[first:]


def joint(gaussians: Gaussians) -> tuple[Array, Array]:
    """The chain as one Gaussian: its mean's weights on `(1, context)`, and its covariance."""
    *_, details, size = gaussians.coefficients.shape
    given, links = jnp.split(gaussians.coefficients * _earlier(gaussians), [size - details], -1)
    # The inverse of one less `links`, whose powers soon vanish.
    inverse = jnp.broadcast_to(jnp.eye(details, dtype=links.dtype), links.shape)
    for _ in range((details - 1).bit_length()):
        inverse += contract("...ij,...jk->...ik", links, inverse)
        links = contract("...ij,...jk->...ik", links, links)
    root = inverse * jnp.exp(gaussians.log_std)[..., None, :]
    return contract("...ij,...jp->...ip", inverse, given), contract(
        "...ij,...kj->...ik", root, root
    )


def whitening(moments: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Lower-triangular rows that make data with these second moments uncorrelated and of size 1.

    A value that the earlier ones all but determine is not magnified to match.
    """
    if not moments.size:
        return moments
    rows, variance = _regress(jnp.eye(len(moments), dtype=moments.dtype), moments)
    variance = jnp.maximum(variance, 1e-4 * jnp.diagonal(moments))
    return rows * lax.rsqrt(jnp.where(variance > 0, variance, 1))[:, None]


def stack(context: Array, details: Array) -> Array:
    """The vectors `x`."""
    return jnp.concatenate([jnp.ones_like(details[:1]), context, details])


def _runs(terms: list[Array], count: int) -> list[Array]:
    """Sums over `count` equal runs. Added one by one, terms fuse as a reduction does not on CPU."""
    each = len(terms) // count
    return [functools.reduce(jnp.add, terms[i : i + each]) for i in range(0, len(terms), each)]


def _earlier(gaussians: Gaussians) -> Array:
    """Ones at the coefficients that count, zeros at the others."""
    *_, details, size = (coefficients := gaussians.coefficients).shape
    return jnp.broadcast_to(
        jnp.tri(details, size, size - details - 1, coefficients.dtype), coefficients.shape
    )


def _residual_filters(gaussians: Gaussians) -> Array:
    """Rows that take `x` to each detail less its mean."""
    *_, details, size = (coefficients := gaussians.coefficients).shape
    itself = jnp.eye(details, size, size - details, coefficients.dtype)
    return jnp.broadcast_to(itself, coefficients.shape) - coefficients * _earlier(gaussians)


def _regress(filters: Array, moments: Array) -> tuple[Array, Array]:
    """Improve residual filters `[details, size]` by Gram-Schmidt; return them and their variances.

    Flat regions, ramps and copied channels make the moments singular, so that a Cholesky factor
    does not exist. Here a regressor that the earlier ones explain to within rounding error is
    passed over. It keeps its old coefficient, so the result is never worse than the start.
    """
    details, size = filters.shape
    basis = jnp.concatenate([jnp.eye(size - details, size, dtype=filters.dtype), filters])
    magnitude = contract("pq,q->p", jnp.abs(basis), jnp.sqrt(jnp.diagonal(moments))) ** 2
    rounding = 100 * jnp.finfo(moments.dtype).eps * magnitude

    def project_out(pivot: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, gram = state
        usable = jnp.where(gram[pivot, pivot] > rounding[pivot], gram[pivot, pivot], 0)
        factor = jnp.where(jnp.arange(size) > pivot, divide(gram[pivot], usable), 0)[:, None]
        return basis - factor * basis[pivot][None], gram - factor * gram[pivot][None]

    gram = contract("pi,ij,qj->pq", basis, moments, basis)
    filters = loops.fori_loop(size - 1, project_out, (basis, gram))[0][-details:]
    return filters, contract("di,ij,dj->d", filters, moments, filters)
