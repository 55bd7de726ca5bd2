"""A model to start EM from, measured from the data."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from hipjax import devices, gates, regression
from hipjax.batch import Batch, flatten, observed, refuse_non_finite
from hipjax.collate import collate, infer_channels
from hipjax.gates import Gates
from hipjax.hip import growth, statistics
from hipjax.hip.config import Config
from hipjax.hip.model import Model, Prior, blank, label_mask, log_scales, tables, with_tables
from hipjax.hip.statistics import Statistics
from hipjax.numerics import divide, total
from hipjax.pyramid import BANDS
from hipjax.regression import Gaussians

LOG_SPREADS = (-2.0, 0.7)
"""The labels start as a ladder of spreads over this range around the level's own."""

SITES_PER_PARAMETER = 4
"""How many sites `init` asks for before it gives a growing model another parameter."""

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
    to busy, with some randomness, and children tend to be as busy as their parents. If the config
    grows, each level uses as many Gaussians as its number of sites can plainly support.
    """
    config = with_channels(config, images)
    batches = list(collate(Batch(images, sizes, missing, weights), config.channels))
    for indices, batch in batches:
        refuse_non_finite(batch, config.channels, indices)
    model = standardised([batch for _, batch in batches], config)
    stats = statistics.of_batches(model, (batch for _, batch in batches))
    return ladder(key, model, stats, from_one=False)


def with_channels(config: Config | None, images: Any) -> Config:
    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise TypeError(f"config: expected a hipjax.Config, got {type(config).__name__}")
    return config.resolved(infer_channels(images, config.channels))


def standardised(batches: Iterable[Batch], config: Config, mesh: Mesh | None = None) -> Model:
    """A blank model in the units of these checked batches, which are read twice."""

    def sums(centre: Array) -> tuple[Array, Array, Array]:
        own = total(_deviations(batch, centre, config.channels) for batch in batches)
        return devices.over_hosts(mesh, own)

    mean = _mean(sums(jnp.zeros(config.channels or 1)))
    return _blank(mean, sums(mean), config)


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
def _blank(mean: Array, sums: tuple[Array, Array, Array], config: Config) -> Model:
    # Unlike a variance, the mean absolute deviation cannot overflow or underflow.
    rounding, spread = _mean(sums), divide(sums[2], sums[0])
    offset = mean + rounding
    is_constant = spread <= 1.01 * jnp.abs(rounding)
    return blank(
        config, offset, jnp.where(is_constant, jnp.where(offset == 0, 1, jnp.abs(offset)), spread)
    )


@functools.partial(jax.jit, static_argnames="from_one")
def ladder(key: Array, model: Model, stats: Statistics, from_one: bool) -> Model:
    """The starting model, given a blank one and its statistics; `from_one` Gaussian, to be grown.

    Summed over its Gaussians, a blank model's moments are those of the whole level. Taking them
    from the E-step saves `fit` a compilation.
    """
    sites, by_band = stats.sites.sum(1), stats.moments[:, :, :: model.config.groups // BANDS].sum(1)
    moments, log_floor = _typical_site(model, by_band, sites)
    one = jax.tree.map(lambda x: x[:, :1], model.emissions)
    pooled = jax.vmap(regression.refit)(one, moments[:, None], moments[:, None, :, 0, 0], log_floor)
    if model.config.grow or from_one:
        affordable = sites.max(-1) / (SITES_PER_PARAMETER * growth.parameters_per_gaussian(model))
        most = 1 if from_one else jnp.maximum(affordable, 1)[:, None]
        active = jnp.where(jnp.cumsum(model.active, -1) <= most, model.active, 0)
        model = dataclasses.replace(model, active=active)

    rank, label_rank = growth.rank(model.active), growth.rank(label_mask(model))
    rungs = LOG_SPREADS[0] + (LOG_SPREADS[1] - LOG_SPREADS[0]) * rank
    jitter = 0.2 * jax.random.normal(key, model.emissions.log_spread.shape, model.dtype)
    offsets = jnp.where(model.active.sum(-1)[:, None, None] > 1, rungs[..., None] + jitter, 0)
    emissions = Gaussians(
        jnp.broadcast_to(pooled.coefficients, model.emissions.coefficients.shape),
        jnp.maximum(pooled.log_spread + offsets, log_floor[:, None]),
    )

    def affinity(rows: Array, columns: Array) -> Array:
        return jnp.exp(-4 * jnp.abs(rows[:, :, None] - columns[:, None, :]))

    transitions = jnp.concatenate(
        [affinity(label_rank[1:], label_rank[:-1]), model.transitions[-1:]]
    )
    model = dataclasses.replace(
        model,
        emissions=emissions,
        transitions=transitions,
        mixing=None if model.mixing is None else affinity(label_rank, rank),
        gates=model.gates and _gates(jax.random.fold_in(key, 1), model, model.gates, moments),
        prior=Prior(moments, pooled.log_spread[:, 0], log_floor),
    )
    return with_tables(model, tables(model))


def _gates(key: Array, model: Model, closed: Gates, moments: Array) -> Gates:
    end = moments.shape[-1] - BANDS * model.channels
    contrast = slice(end - closed.whitening.shape[-1], end)
    whitening = jax.vmap(regression.whitening)(moments[:, -1, contrast, contrast])
    return gates.randomised(key, closed._replace(whitening=whitening))


def _typical_site(model: Model, sums: Array, sites: Array) -> tuple[Array, Array]:
    """Mean moments `[levels, 3, size, size]` and the log of the floor on each detail's spread."""
    size, count = sums.shape[-1], sites[..., None]
    # Scale labels weight the sites unevenly, but must not change how many there are.
    sums *= divide(sites, sums[..., 0, 0])[..., None, None]
    power = divide(jnp.diagonal(sums, axis1=-2, axis2=-1), count)
    power = jnp.where(count > 0, jnp.maximum(power, LEAST_RMS**2), 1)
    # A top level may have fewer sites than regressors. One uncorrelated site is added so that its
    # regression does not pass for exact.
    uncorrelated = power[..., None] * jnp.eye(size, dtype=sums.dtype)[None, None]
    moments = (sums + uncorrelated) / (count[..., None] + 1)
    details = power[..., -BANDS * model.channels :].reshape(len(sums), BANDS, BANDS, -1)
    own = jnp.stack([details[:, band, band] for band in range(BANDS)], 1).reshape(len(sums), -1)
    narrowest_scale = log_scales(model.config.scales or 1)[0]
    return moments, 0.5 * jnp.log(model.config.floor**2 * own) - narrowest_scale
