"""The E-step: expected sufficient statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hipjax._core.numerics import contract, divide, indicator, repeat_to
from hipjax._core.printing import concise
from hipjax.data.batch import Planes
from hipjax.hip import gates, likelihood, regression
from hipjax.hip.analysis import Analysis
from hipjax.hip.forest import Sites, map_trees
from hipjax.hip.inference import analysed
from hipjax.hip.likelihood import Factors, LevelParameters, transitions
from hipjax.hip.model import Model, Tables, tables
from hipjax.pyramid import BANDS
from hipjax.tree import recursions, tiers
from hipjax.tree.tiers import Tiers


@concise
class Statistics(NamedTuple):
    """Weighted sums over images. Those of two batches merge by adding the leaves.

    Attributes:
        moments: `[levels, gaussians, groups, size, size]`, over the sites that have that group.
        sites: `[levels, gaussians, 3]`, how many sites have each band.
        counts: for each of the model's tables, how often each choice was made.
        expected: how often it was there to be made: each row's total, with every site counted as
            far as the gates favour that choice. It does not hold the table itself.
        coarsest: `[1 or 4, 1, size, size]`, moments of the coarsest pixels.
        log_likelihood: in nats.
        values: how many values that covers.
    """

    moments: Array
    sites: Array
    counts: Tables
    expected: Tables
    coarsest: Array
    log_likelihood: Array
    values: Array


class TabledStatistics(Statistics):
    """From a file of format 1, in which `expected` was multiplied by the model's tables."""


def untabled(stats: Statistics, model: Model) -> Statistics:
    if not isinstance(stats, TabledStatistics):
        return stats
    return Statistics(*stats)._replace(expected=jax.tree.map(divide, stats.expected, tables(model)))


def of_planes(model: Model, planes: Planes) -> Statistics:
    return of_analysis(*analysed(model, planes), by_level=False)[0]


def of_analysis(
    model: Model, analysis: Analysis, by_level: bool = True
) -> tuple[Statistics, Array]:
    """The statistics, and each level's share of the log-likelihood, by which growth is judged."""

    def chunk(levels: LevelParameters, sites: Tiers[Sites], weights: Array) -> tuple[tuple, None]:
        potentials, factors, sites = likelihood.factors(levels, sites)
        parameters = tiers.split(levels)
        ups = recursions.upward(potentials, transitions(parameters))
        downs = recursions.downward(ups, transitions(parameters), weights)
        informed = tiers.ascend(_informed, jnp.logical_or, sites)
        sums = tiers.each(_level, parameters, sites, informed, factors, ups, downs)
        if by_level:
            parents = tiers.each(lambda level: level.parents, parameters)
            shares = tiers.by_tree(recursions.site_terms(ups, parents))
        else:
            shares = recursions.evidence(ups)[None]
        return (sums, contract("lt,t->l", shares, weights)), None

    def in_groups(level: tuple) -> tuple:
        moments, sites, *rest = level
        return repeat_to(moments, model.config.groups, 1), repeat_to(sites, BANDS, 1), *rest

    size = model.emissions.coefficients.shape[-1]
    floats_per_site = (
        max(likelihood.floats_per_site(model), size * size // 3) + 4 * model.transitions.shape[-1]
    )
    parameters = likelihood.parameters(model)
    (sums, shares), _ = map_trees(chunk, parameters, model, analysis, floats_per_site)
    moments, sites, counts, expected = tiers.join_sums(tiers.each(in_groups, sums))

    roots, weights = likelihood.root_terms(model, analysis), analysis.weights
    coarsest = of_coarsest(model, analysis)
    log_likelihood = shares.sum() + (weights * roots.sum((1, 2))).sum()
    values = (weights * analysis.values.sum((1, 2))).sum()
    return Statistics(moments, sites, counts, expected, coarsest, log_likelihood, values), shares


def of_coarsest(model: Model, analysis: Analysis) -> Array:
    x, counted = likelihood.coarsest_sites(model, analysis)
    weights = jnp.repeat(analysis.weights, analysis.roots[0].size)
    return regression.moments(x, jnp.where(counted, weights[None], 0)[:, None])


def _informed(below: Array | None, sites: Sites) -> tuple[Array, Array | None]:
    """Where a subtree has data. One with none would only echo the old transitions back."""
    if sites.present is None:
        return sites.real, None
    informed = sites.present.any(0) | (False if below is None else below)
    return informed, informed


def _level(
    parameters: LevelParameters,
    sites: Sites,
    informed: Array | None,
    factors: Factors,
    up: recursions.Upward,
    down: recursions.Downward,
) -> tuple[Array, Array, Tables, Tables]:
    table = parameters.tables
    labels = _choice(table.transitions, factors.transition, up, down, informed)
    has_details = None if sites.present is None else sites.present.any(0)
    posterior = down.posterior
    mixing: tuple = (None, None)
    scales: tuple = (None, None)
    if factors.mixture is not None:
        posterior, down = recursions.downward_step(posterior, factors.mixture, table.mixing)
        mixing = _choice(table.mixing, factors.mixing, factors.mixture, down, has_details)
    if factors.scales is not None:
        counts = contract("skn,kn->ks", factors.scales, _masked(posterior, has_details))
        scales = counts, _row_totals(table.scale_weights, counts)

    moments, occupancy = _moments(factors, posterior, sites.present)
    observed, expected = (Tables(*x) for x in zip(labels, mixing, scales, strict=True))
    return moments, occupancy, observed, expected


def _moments(factors: Factors, posterior: Array, present: Array | None) -> tuple[Array, Array]:
    """`moments` and `sites` of one level, for as few groups of details as differ."""

    def given(counted: Array | None) -> tuple[Array, Array]:
        weights = posterior[:, None] if counted is None else posterior[:, None] * counted[None]
        if factors.precision is None:
            moments = regression.moments(factors.x, weights)
            return moments, moments[..., 0, 0]
        groups = max(weights.shape[1], factors.precision.shape[1])
        scaled = repeat_to(weights, groups, 1) * factors.precision
        return regression.moments(factors.x, scaled), weights.sum(-1)

    def shared(counted: Array) -> tuple[Array, Array]:
        return jax.tree.map(lambda x: repeat_to(x, BANDS, 1), given(counted[:1]))

    counted = None if present is None else indicator(present, posterior.dtype)
    is_gated = factors.precision is not None and factors.precision.shape[1] > 1
    if counted is None or len(counted) == 1 or is_gated:
        return given(counted)
    # The bands differ only on an odd edge, which most chunks lack.
    return lax.cond(abs(counted[1:] - counted[:-1]).sum() > 0, given, shared, counted)


def _choice(
    table: Array,
    tilt: gates.Tilt | None,
    up: recursions.Upward,
    down: recursions.Downward,
    counted: Array | None,
) -> tuple[Array, Array]:
    """One table's `counts` and `expected`."""
    counts = recursions.transition_counts(up, down, table, counted)
    if tilt is None:
        return counts, _row_totals(table, counts)
    return counts, gates.exposure(tilt, _masked(down.incoming * up.message, counted))


def _row_totals(table: Array, counts: Array) -> Array:
    return jnp.where(table > 0, counts.sum(1, keepdims=True), 0)


def _masked(x: Array, mask: Array | None) -> Array:
    return x if mask is None else jnp.where(mask[None], x, 0)
