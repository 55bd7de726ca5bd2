"""The M-step: equations 10-13 of Spence, Parra and Sajda, with a prior scaled to the data.

Write `<.>` for equation 9, the mean over sites weighted by the posterior of one label. The prior
adds imaginary sites to those means and imaginary draws to the counts, and changes nothing else.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from hipjax._core.numerics import divide, repeat_to
from hipjax.hip import regression
from hipjax.hip.model import Model, Tables, allowed, tables, with_tables
from hipjax.hip.regression import Gaussians
from hipjax.hip.statistics import Statistics
from hipjax.tree import recursions


def update_gaussians(old: Gaussians, moments: Array, sites: Array, log_floor: Array) -> Gaussians:
    """Least squares of the details `g` on the context `f`, for each label:

        g-bar  = <g> - M <f>                                       (10)
        M      = (<g f'> - g-bar <f'>) <f f'>^-1                   (11)
        Lambda = <(g - M f - g-bar) (g - M f - g-bar)'>            (12)

    `moments / sites` is `<x x'>` for `x = (1, f, g)`. Elimination solves all three at once, and
    leaves them in Cholesky form; `paper_parameters` gives the plain one. `old` settles only what
    the data leave open.
    """
    coefficients, variance = regression.least_squares(old, divide(moments, sites[..., None, None]))
    log_std = 0.5 * jnp.log(jnp.maximum(variance, jnp.exp(2 * log_floor)[None]))
    seen = repeat_to(sites, len(log_floor), 1) > jnp.finfo(sites.dtype).eps
    return Gaussians(
        jnp.where(seen[..., None], coefficients, old.coefficients),
        jnp.where(seen, log_std, old.log_std),
    )


def update_transitions(old: Array, counts: Array, expected: Array, allowed: Array) -> Array:
    """Each row of counts over its total:

        Pr(a | b) = sum_x Pr(a(x), b(parent x) | I) / sum_x Pr(b(parent x) | I)     (13)

    Without gates, `expected` is that denominator. With them, this maximises the bound that comes
    from the tangent to the log of their normaliser. `old` fills only the rows that saw nothing.
    """
    seen = counts.sum(-1, keepdims=True) > jnp.finfo(counts.dtype).eps
    return recursions.floored(jnp.where(seen, divide(counts, expected), old), allowed)


def maximise(model: Model, stats: Statistics) -> Model:
    """Both updates, on the statistics of the data and of the prior together."""
    strength, groups = model.config.prior, model.config.groups
    moments = stats.moments + strength * repeat_to(model.prior.moments, groups, 1)[:, None]
    sites = repeat_to(stats.sites, groups, 2) + strength
    emissions = jax.vmap(update_gaussians)(model.emissions, moments, sites, model.prior.log_floor)

    coarsest = update_coarsest(model, stats.coarsest)

    def table(old: Array, counts: Array, expected: Array, allowed: Array) -> Array:
        counts += strength * _uniform(allowed)
        return update_transitions(old, counts, expected + strength, allowed)

    new = jax.tree.map(table, tables(model), stats.counts, stats.expected, allowed(model))
    return dataclasses.replace(with_tables(model, new), emissions=emissions, coarsest=coarsest)


def update_coarsest(model: Model, moments: Array) -> Gaussians:
    moments += model.config.prior * _coarsest_prior(model)[None]
    log_floor = jnp.full_like(model.offset, math.log(model.config.floor))
    return update_gaussians(model.coarsest, moments, moments[..., 0, 0], log_floor)


def log_prior(model: Model) -> Array:
    """The penalty: the log-likelihood of the imaginary sites, less the most that it could be."""

    def table(probabilities: Array, allowed: Array) -> Array:
        uniform = _uniform(allowed)
        return (uniform * jnp.log(jnp.where(uniform > 0, divide(probabilities, uniform), 1))).sum()

    expected = jax.vmap(regression.expected_log_density)(model.emissions, model.prior.moments)
    emissions = (expected + model.prior.log_std[:, None] + 0.5) * model.active[..., None]
    coarsest = regression.expected_log_density(model.coarsest, _coarsest_prior(model)) + 0.5
    if model.prior.coarsest is not None:
        coarsest += jnp.log(model.prior.coarsest)[None]
    choices: Tables = jax.tree.map(table, tables(model), allowed(model))
    penalty = sum(jax.tree.leaves(choices), emissions.sum() + coarsest.sum())
    return model.config.prior * penalty if model.config.prior else jnp.zeros_like(penalty)


def _uniform(allowed: Array) -> Array:
    return allowed / allowed.sum(-1, keepdims=True)


def _coarsest_prior(model: Model) -> Array:
    """The moments of an imaginary coarsest pixel, which is unrelated to its context."""
    rms = jnp.ones_like(model.offset) if model.prior.coarsest is None else model.prior.coarsest
    power = jnp.tile(rms**2, model.config.coarsest_neighbours + 1)
    return jnp.diag(jnp.pad(power, (1 + model.config.waves, 0), constant_values=1))[None]
