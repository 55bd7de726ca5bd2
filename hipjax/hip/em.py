"""Expectation-maximisation: equations 9-13 of the paper, with a prior scaled to the data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from hipjax import devices, regression
from hipjax.batch import Batch
from hipjax.collate import collate
from hipjax.hip import statistics
from hipjax.hip.model import Model, Tables, allowed, check_model, promoted, tables, with_tables
from hipjax.hip.statistics import Statistics
from hipjax.numerics import all_finite, divide, repeat_to, select
from hipjax.status import Info, Status, judge
from hipjax.tree import recursions


def e_step(
    model: Model,
    images: ArrayLike | Sequence[Any],
    *,
    weights: Any = None,
    sizes: Any = None,
    missing: Any = None,
    mesh: Mesh | None = None,
) -> Statistics:
    """The expected sufficient statistics of the images, summed over all leading axes.

    `weights`, `[...]`, says how many times each image counts. The other arguments are those of
    `log_prob`. Integers are read at their centres: `dequantise` them first, as `fit` does. If the
    mesh has several hosts, each gives its own images and all get the sum.
    """
    check_model(model)
    devices.check_mesh(mesh)
    batches = collate(Batch(images, sizes, missing, weights), model.config.channels)
    return statistics.of_batches(model, (batch for _, batch in batches), mesh)


def m_step(model: Model, stats: Statistics) -> Model:
    """The model that maximises the expected, penalised log-likelihood.

    Gates are held fixed. If the statistics or the result are not finite, the model is returned
    as it is.
    """
    check_model(model)
    *stacked, size = model.emissions.coefficients.shape
    if stats.moments.shape != (expected := (*stacked[:2], model.config.groups, size, size)):
        raise ValueError(f"stats: expected moments of shape {expected}, got {stats.moments.shape}")
    return update(model, stats, -math.inf, 0.0)[0]


def em_step(
    model: Model,
    images: ArrayLike | Sequence[Any],
    *,
    weights: Any = None,
    sizes: Any = None,
    missing: Any = None,
    mesh: Mesh | None = None,
    previous: ArrayLike = -math.inf,
    tolerance: ArrayLike = 0.0,
) -> tuple[Model, Info]:
    """`e_step`, then `m_step`.

    Given the `previous` step's objective, the status also says whether this one's fell, or rose by
    less than `tolerance` nats per value.
    """
    stats = e_step(model, images, weights=weights, sizes=sizes, missing=missing, mesh=mesh)
    return update(model, stats, previous, tolerance)


@jax.jit
def update(
    model: Model, stats: Statistics, previous: ArrayLike, tolerance: ArrayLike
) -> tuple[Model, Info]:
    """The M-step and its report."""
    model = promoted(model, stats.moments.dtype)
    new = _maximise(model, stats)
    objective = (stats.log_likelihood + log_prior(model)) / stats.values
    status = judge(objective, all_finite((stats, new)), previous, tolerance)
    starved = (model.active > 0) & (stats.sites.max(-1) < 1)
    return select(status == Status.NOT_FINITE, model, new), Info(objective, status, starved)


def _maximise(model: Model, stats: Statistics) -> Model:
    strength, groups = model.config.prior, model.config.groups
    moments = stats.moments + strength * repeat_to(model.prior.moments, groups, 1)[:, None]
    sites = repeat_to(stats.sites, groups, 2) + strength
    emissions = jax.vmap(regression.refit)(model.emissions, moments, sites, model.prior.log_floor)
    moments = stats.coarsest + strength * _unit_moments(model)[None]
    log_floor = jnp.full_like(model.offset, math.log(model.config.floor))
    coarsest = regression.refit(model.coarsest, moments, moments[..., 0, 0], log_floor)

    def table(old: Array, counts: Array, expected: Array, allowed: Array) -> Array:
        # Without gates `expected` is proportional to `old`, and this is equation 13. With them, it
        # maximises the bound that comes from the tangent to the log of the gates' normaliser.
        counts += strength * _uniform(allowed)
        seen = counts.sum(-1, keepdims=True) > jnp.finfo(model.dtype).eps
        new = counts * divide(old, expected + strength * old)
        return recursions.floored(jnp.where(seen, new, old), allowed)

    new = jax.tree.map(table, tables(model), stats.counts, stats.expected, allowed(model))
    return dataclasses.replace(with_tables(model, new), emissions=emissions, coarsest=coarsest)


def log_prior(model: Model) -> Array:
    """The penalty: the log-likelihood of the imaginary sites, less the most that it could be."""

    def table(probabilities: Array, allowed: Array) -> Array:
        uniform = _uniform(allowed)
        return (uniform * jnp.log(jnp.where(uniform > 0, divide(probabilities, uniform), 1))).sum()

    expected = jax.vmap(regression.expected_log_density)(model.emissions, model.prior.moments)
    emissions = (expected + model.prior.log_spread[:, None] + 0.5) * model.active[..., None]
    coarsest = regression.expected_log_density(model.coarsest, _unit_moments(model)) + 0.5
    choices: Tables = jax.tree.map(table, tables(model), allowed(model))
    penalty = sum(jax.tree.leaves(choices), emissions.sum() + coarsest.sum())
    return model.config.prior * penalty if model.config.prior else jnp.zeros_like(penalty)


def _uniform(allowed: Array) -> Array:
    return allowed / allowed.sum(-1, keepdims=True)


def _unit_moments(model: Model) -> Array:
    """An imaginary coarsest pixel: like any other pixel, which standardising has made a unit."""
    return jnp.eye(1 + model.channels, dtype=model.dtype)[None]
