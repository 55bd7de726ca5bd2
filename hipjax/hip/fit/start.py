"""A model to start EM from, measured from the data."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core.compiling import program
from hipjax._core.numerics import contract, divide
from hipjax.data import engine
from hipjax.data.batch import Planes
from hipjax.data.inputs import Field, ImagesLike, prepare_training
from hipjax.data.shapes import check_type
from hipjax.hip import gates, regression, statistics
from hipjax.hip.analysis import Analysis, halo_of
from hipjax.hip.config import Config
from hipjax.hip.fit import branches, growth
from hipjax.hip.fit.adapting import bounds_of
from hipjax.hip.forest import Sites
from hipjax.hip.gates import Gates
from hipjax.hip.maximising import update_gaussians
from hipjax.hip.model import (
    Bounds,
    Model,
    Prior,
    blank,
    is_small,
    label_mask,
    log_scales,
    tables,
    with_tables,
)
from hipjax.hip.regression import Gaussians
from hipjax.hip.statistics import Statistics
from hipjax.pyramid import BANDS

LOG_STDS = (-2.0, 0.7)
"""The labels start as a ladder of stds over this range around the level's own."""

SITES_PER_PARAMETER = 4
"""How many sites `init` asks for before it gives a growing model another parameter."""

LEAST_RMS = 1e-3
"""The RMS, in standardised units, that is assumed of a regressor or detail that never varies."""

REACH = 12.0
"""The bounds that `init` sets, as a multiple of each regressor's RMS."""

RIDGE = 5e6
"""Over the number of values: what is added to the diagonal of the context's correlations before the
gates whiten it. With little data, gated means must see the strong directions above the weak."""

NEIGHBOURS_RIDGE = 0.02
"""What is added to the diagonal of the neighbouring details' correlations on the coarser levels. On
a nearly periodic image, least squares would give a recursion under which samples grow."""


def init(
    key: Array,
    images: ImagesLike,
    config: Config | None = None,
    *,
    weights: Field = None,
    sizes: Field = None,
    missing: Field = None,
) -> Model:
    """A starting model for `[N, H, W]` or `[N, H, W, C]` images, or a list of single images.

    Each level gets one regression fitted to all its sites. Its labels are copies of that, from calm
    to busy, with some randomness, and children tend to be as busy as their parents. If the config
    grows, each level uses as many Gaussians as its number of sites can plainly support.
    """
    prepared = prepare_training(images, checked(config).channels, sizes, missing, weights)
    config = checked(config).resolved(prepared.channels)
    total = functools.partial(engine.total, images=prepared, reach=halo_of(config))
    model = standardised(total, config)
    return init_from_stats(key, model, total(statistics.of_planes, model), False)


def checked(config: Config | None) -> Config:
    check_type("config", config := Config() if config is None else config, Config, "hipjax.Config")
    return config


def standardised(total: Callable[[engine.Pure, PyTree], PyTree], config: Config) -> Model:
    """A blank model in the units of the images that `total` sums a function over."""
    return blank_model(config, *units(total, config.channels))


def units(
    total: Callable[[engine.Pure, PyTree], PyTree], channels: int | None
) -> tuple[Array, Array]:
    """The offset and the scale of each channel."""
    first = total(deviations, np.zeros(channels or 1, np.float32))
    return _units(mean := _mean(first), total(deviations, mean))


blank_model = program(brief=is_small)(blank)


def deviations(centre: Array, planes: Planes) -> tuple[Array, Array, Array]:
    """By channel: the weighted sums of 1, of deviations from `centre`, and of their sizes."""
    weights = (planes.observed & planes.in_core())[:, None].astype(planes.pixels.dtype)
    if planes.weights is not None:
        weights *= planes.weights[:, None, None, None]
    apart = weights * (planes.pixels - centre.astype(weights.dtype)[None, :, None, None])
    count, first, size = (x.sum(3).sum(2).sum(0) for x in (weights, apart, jnp.abs(apart)))
    return count, first, size


@program()
def _mean(sums: tuple[Array, Array, Array]) -> Array:
    return divide(sums[1], sums[0])


@program()
def _units(mean: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    # Unlike a variance, the mean absolute deviation cannot overflow or underflow.
    rounding, std = _mean(sums), divide(sums[2], sums[0])
    offset = mean + rounding
    is_constant = std <= 1.01 * jnp.abs(rounding)
    return offset, jnp.where(is_constant, jnp.where(offset == 0, 1, jnp.abs(offset)), std)


@program(3, brief=is_small)
def init_from_stats(key: Array, model: Model, stats: Statistics, from_one: bool) -> Model:
    """The starting model, given a blank one and its statistics; `from_one` Gaussian, to be grown.

    Summed over its Gaussians, a blank model's moments are those of the whole level. Taking them
    from the E-step saves `fit` a compilation.
    """
    sites, by_band = stats.sites.sum(1), stats.moments[:, :, :: model.config.groups // BANDS].sum(1)
    if model.config.grow or from_one:
        affordable = sites.max(-1) / (SITES_PER_PARAMETER * growth.parameters_per_gaussian(model))
        most = 1 if from_one else jnp.maximum(affordable, 1)[:, None]
        active = jnp.where(jnp.cumsum(model.active, -1) <= most, model.active, 0)
        model = dataclasses.replace(model, active=active)
    return _initial(key, model, by_band, sites, stats.coarsest, stats.values)


@program(brief=is_small)
def init_from_branches(
    key: Array, model: Model, trees: Analysis, batches: Sites, values: float
) -> Model:
    """The starting model, from a blank one and a pool with its `branches.draw`."""

    def of_slot(x: Array, present: Array) -> Array:
        return contract("ijbn,ijpn,ijqn->bpq", present.astype(x.dtype), x, x)

    assert batches.present is not None
    slots = branches.slots(model.config.depth)
    sums = jax.vmap(of_slot, 2)(batches.x, batches.present)
    sums = jax.ops.segment_sum(sums, slots, model.config.depth)
    details, size = BANDS * model.channels, sums.shape[-1]
    ridge = np.zeros((len(sums), 1, size, size), sums.dtype)
    neighbours = np.arange(size - details * (1 + (model.config.neighbours or 0)), size - details)
    ridge[1:, :, neighbours, neighbours] = NEIGHBOURS_RIDGE
    sums *= 1 + ridge
    model = _initial(
        key, model, sums, sums[..., 0, 0], statistics.of_coarsest(model, trees), values
    )
    bounds = model.bounds and bounds_of(model, trees, batches)
    own = model.gates and gates.following_contrast(model.gates)
    return dataclasses.replace(model, gates=own, bounds=bounds)


def _initial(
    key: Array, model: Model, by_band: Array, sites: Array, coarsest: Array, values: Array | float
) -> Model:
    moments, log_floor = _typical_site(model, by_band, sites)
    power = jnp.diagonal(coarsest.sum((0, 1)))
    rms = jnp.sqrt((power[-model.channels :] + 1) / (power[0] + 1))
    reach = jnp.sqrt(jnp.diagonal(moments[:, 0], axis1=1, axis2=2))[:, 1 : -BANDS * model.channels]
    bounds = Bounds(*(REACH * jnp.stack([-x, x], -2) for x in (reach, rms)))
    one = jax.tree.map(lambda x: x[:, :1], model.emissions)
    pooled = jax.vmap(update_gaussians)(one, moments[:, None], moments[:, None, :, 0, 0], log_floor)

    rank, label_rank = growth.rank(model.active), growth.rank(label_mask(model))
    rungs = LOG_STDS[0] + (LOG_STDS[1] - LOG_STDS[0]) * rank
    jitter = 0.2 * jax.random.normal(key, model.emissions.log_std.shape, model.dtype)
    offsets = jnp.where(model.active.sum(-1)[:, None, None] > 1, rungs[..., None] + jitter, 0)
    emissions = Gaussians(
        jnp.broadcast_to(pooled.coefficients, model.emissions.coefficients.shape),
        jnp.maximum(pooled.log_std + offsets, log_floor[:, None]),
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
        gates=model.gates
        and _gates(jax.random.fold_in(key, 1), model, model.gates, moments, values),
        bounds=model.bounds and bounds,
        prior=Prior(
            moments, pooled.log_std[:, 0], log_floor, None if model.prior.coarsest is None else rms
        ),
    )
    return with_tables(model, tables(model))


def _gates(key: Array, model: Model, closed: Gates, moments: Array, values: Array | float) -> Gates:
    end = moments.shape[-1] - BANDS * model.channels
    contrast = slice(end - closed.whitening.shape[-1], end)
    own = moments[:, -1, contrast, contrast]
    if not model.config.gated_means or not own.size:
        return gates.randomised(key, closed._replace(whitening=jax.vmap(regression.whitening)(own)))
    ridge = jnp.asarray(RIDGE / values, own.dtype) * jnp.eye(own.shape[-1], dtype=own.dtype)
    whitening = jax.vmap(regression.whitening)(own * (1 + ridge[None]))
    energy = contract("lij,ljk,lik->l", whitening, own, whitening) / own.shape[-1]
    whitening *= jax.lax.rsqrt(energy)[:, None, None]
    return gates.randomised(key, closed._replace(whitening=whitening))


def _typical_site(model: Model, sums: Array, sites: Array) -> tuple[Array, Array]:
    """Mean moments `[levels, 3, size, size]` and the log of the floor on each detail's std."""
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
