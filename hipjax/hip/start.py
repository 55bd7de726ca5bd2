"""A model to start EM from, measured from the data."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hipjax import regression
from hipjax.batch import Batch, flatten, observed, refuse_non_finite
from hipjax.collate import collate, infer_channels
from hipjax.hip import em
from hipjax.hip.config import Config
from hipjax.hip.model import Model, Prior, blank, label_transitions
from hipjax.numerics import divide, total
from hipjax.pyramid import BANDS
from hipjax.regression import Gaussians

LOG_SPREADS = (-2.0, 0.7)
"""The labels start as a ladder of spreads over this range around the level's own."""

LEAST_RMS = 1e-3
"""The RMS, in standardised units, that is assumed of a regressor or detail that never varies."""


def init(
    key: Array,
    images: ArrayLike | Sequence[Any],
    config: Config | None = None,
    *,
    weights: Any = None,
    sizes: Any = None,
    missing: Any = None,
) -> Model:
    """A starting model for `[N, H, W]` or `[N, H, W, C]` images, or a list of single images.

    Each level gets one regression fitted to all its sites. Its labels are copies of that, from calm
    to busy, with some randomness, and children tend to be as busy as their parents.
    """
    config = with_channels(config, images)
    batches = list(collate(Batch(images, sizes, missing, weights), config.channels))
    for indices, batch in batches:
        refuse_non_finite(batch, config.channels, indices)
    return from_batches(key, lambda: (batch for _, batch in batches), config)


def with_channels(config: Config | None, images: Any) -> Config:
    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise TypeError(f"config: expected a hipjax.Config, got {type(config).__name__}")
    return dataclasses.replace(config, channels=infer_channels(images, config.channels))


def from_batches(key: Array, batches: Callable[[], Iterable[Batch]], config: Config) -> Model:
    """`init` on checked batches, which are read three times."""
    zero = jnp.zeros(config.channels or 1)
    mean = _mean(total(_deviations(batch, zero, config.channels) for batch in batches()))
    model = _standardised(
        mean, total(_deviations(batch, mean, config.channels) for batch in batches()), config
    )
    # Summed over labels, any model's moments are those of the whole level. Using the E-step for
    # them saves `fit` a compilation.
    return _ladder(key, model, total(em.statistics(model, batch) for batch in batches()))


@functools.partial(jax.jit, static_argnames="channels")
def _deviations(batch: Batch, centre: Array, channels: int | None) -> tuple[Array, Array, Array]:
    """By channel: the weighted sums of 1, of deviations from `centre`, and of their sizes."""
    flat, _ = flatten(batch, channels)
    weights = observed(flat)[:, None].astype(flat.images.dtype)
    if flat.weights is not None:
        weights *= flat.weights[:, None, None, None]
    deviations = weights * (flat.images - centre.astype(weights.dtype)[None, :, None, None])
    count, first, size = (
        x.sum(3).sum(2).sum(0) for x in (weights, deviations, jnp.abs(deviations))
    )
    return count, first, size


@jax.jit
def _mean(sums: tuple[Array, Array, Array]) -> Array:
    return divide(sums[1], sums[0])


@jax.jit
def _standardised(mean: Array, sums: tuple[Array, Array, Array], config: Config) -> Model:
    # Unlike a variance, the mean absolute deviation cannot overflow or underflow.
    rounding, spread = _mean(sums), divide(sums[2], sums[0])
    offset = mean + rounding
    is_constant = spread <= 1.01 * jnp.abs(rounding)
    return blank(
        config, offset, jnp.where(is_constant, jnp.where(offset == 0, 1, jnp.abs(offset)), spread)
    )


@jax.jit
def _ladder(key: Array, model: Model, stats: em.Statistics) -> Model:
    moments, log_floor = _typical_site(model, stats.moments.sum(1))
    one_label = jax.tree.map(lambda x: x[:, :1], model.emissions)
    pooled = jax.vmap(regression.refit)(one_label, moments[:, None], log_floor)

    counts = model.active.sum(-1, keepdims=True)
    rank = jnp.minimum((jnp.cumsum(model.active, -1) - 0.5) / counts, 1)
    rungs = LOG_SPREADS[0] + (LOG_SPREADS[1] - LOG_SPREADS[0]) * rank
    jitter = 0.2 * jax.random.normal(key, model.emissions.log_spread.shape, model.dtype)
    offsets = jnp.where(counts[..., None] > 1, rungs[..., None] + jitter, 0)
    emissions = Gaussians(
        jnp.broadcast_to(pooled.coefficients, model.emissions.coefficients.shape),
        jnp.maximum(pooled.log_spread + offsets, log_floor[:, None]),
    )
    affinity = jnp.exp(-4 * jnp.abs(rank[1:, :, None] - rank[:-1, None, :]))
    model = dataclasses.replace(
        model,
        emissions=emissions,
        transitions=jnp.concatenate([affinity, model.transitions[-1:]]),
        prior=Prior(moments, pooled.log_spread[:, 0], log_floor),
    )
    return dataclasses.replace(model, transitions=label_transitions(model))


def _typical_site(model: Model, sums: Array) -> tuple[Array, Array]:
    """Mean moments `[levels, 3, size, size]` and the log of the floor on each detail's spread."""
    size, count = sums.shape[-1], sums[..., :1, 0]
    power = divide(jnp.diagonal(sums, axis1=-2, axis2=-1), count)
    power = jnp.where(count > 0, jnp.maximum(power, LEAST_RMS**2), 1)
    # A top level may have fewer sites than regressors. One uncorrelated site is added so that its
    # regression does not pass for exact.
    uncorrelated = power[..., None] * jnp.eye(size, dtype=sums.dtype)[None, None]
    moments = (sums + uncorrelated) / (count[..., None] + 1)
    details = power[..., -BANDS * model.channels :].reshape(len(sums), BANDS, BANDS, -1)
    own = jnp.stack([details[:, band, band] for band in range(BANDS)], 1).reshape(len(sums), -1)
    return moments, 0.5 * jnp.log(model.config.floor**2 * own)
