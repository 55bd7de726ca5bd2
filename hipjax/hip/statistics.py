"""The E-step: expected sufficient statistics."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from hipjax import devices, gates, regression
from hipjax.batch import Batch, flatten
from hipjax.hip import likelihood
from hipjax.hip.analysis import Analysis, analyse
from hipjax.hip.forest import Sites, map_trees
from hipjax.hip.likelihood import Factors, Terms, transitions
from hipjax.hip.model import Model, Tables, promoted
from hipjax.numerics import contract, repeat_to, total
from hipjax.pyramid import BANDS
from hipjax.tree import recursions, tiers
from hipjax.tree.tiers import Tiers


class Statistics(NamedTuple):
    """Weighted sums over images. Those of two batches merge by adding the leaves.

    Attributes:
        moments: `[levels, gaussians, groups, size, size]`, over the sites that have that group.
        sites: `[levels, gaussians, 3]`, how many sites have each band.
        counts: for each of the model's tables, how often each choice was made.
        expected: how often the model would have made it without seeing the site's details.
        coarsest: `[1, 1, 1 + channels, 1 + channels]`, moments of the coarsest pixels.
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


@jax.jit
def of_batch(model: Model, batch: Batch) -> Statistics:
    return _of_flat(model, flatten(batch, model.config.channels)[0])


def of_batches(model: Model, batches: Iterable[Batch], mesh: Mesh | None = None) -> Statistics:
    """Of all hosts' batches. Each device keeps its own sum until the last of them."""
    if mesh is None:
        return total(of_batch(model, batch) for batch in batches)
    by_device = total(_by_device(model, batch, mesh) for batch in batches)
    return devices.over_hosts(mesh, devices.over_devices(mesh, by_device))


@functools.partial(jax.jit, static_argnames="mesh")
def _by_device(model: Model, batch: Batch, mesh: Mesh) -> Statistics:
    def run(model: Model, batch: Batch) -> Statistics:
        flat, _ = flatten(batch, model.config.channels)
        if flat.weights is None:  # So that padding has none.
            flat = flat._replace(weights=jnp.ones_like(flat.images[:, 0, 0, 0]))
        return devices.sums(mesh, _of_flat)(model, flat)

    return devices.within(mesh, run, apart=True)(model, batch)


def _of_flat(model: Model, flat: Batch) -> Statistics:
    model = promoted(model, flat.images.dtype)
    return _of_analysis(model, analyse(model, flat), by_level=False)[0]


def of_trees(model: Model, trees: Analysis, mesh: Mesh | None = None) -> tuple[Statistics, Array]:
    """The statistics, and each level's share of the log-likelihood, by which growth is judged."""
    return devices.plain(mesh, _of_trees(model, trees, mesh))


@functools.partial(jax.jit, static_argnames="mesh")
def _of_trees(model: Model, trees: Analysis, mesh: Mesh | None) -> tuple[Statistics, Array]:
    function = functools.partial(_of_analysis, by_level=True)
    return devices.within(mesh, devices.summed(mesh, function))(model, trees)


def _of_analysis(model: Model, analysis: Analysis, by_level: bool) -> tuple[Statistics, Array]:
    def chunk(terms: Tiers[Terms], sites: Tiers[Sites], weights: Array) -> tuple[tuple, None]:
        potentials, factors = likelihood.factors(terms, sites)
        ups = recursions.upward(potentials, transitions(terms))
        downs = recursions.downward(ups, transitions(terms), weights)
        informed = tiers.ascend(_informed, jnp.logical_or, sites)
        sums = tiers.each(_level, terms, sites, informed, factors, ups, downs)
        if by_level:
            parents = tiers.each(lambda level: level.parents, terms)
            shares = tiers.by_tree(recursions.site_terms(ups, parents))
        else:
            shares = recursions.evidence(ups)[None]
        return (sums, contract("lt,t->l", shares, weights)), None

    def widened(level: tuple) -> tuple:
        moments, sites, *rest = level
        return repeat_to(moments, model.config.groups, 1), repeat_to(sites, BANDS, 1), *rest

    size = model.emissions.coefficients.shape[-1]
    floats_per_site = max(likelihood.floats_per_site(model), size * size // 3)
    terms = tiers.split(likelihood.terms(model))
    (sums, shares), _ = map_trees(chunk, terms, model, analysis, floats_per_site)
    moments, sites, counts, expected = tiers.join_sums(tiers.each(widened, sums))

    roots, weights = likelihood.root_terms(model, analysis), analysis.weights
    x, present = likelihood.coarsest_sites(analysis)
    coarsest = regression.moments(
        x, jnp.where(present, jnp.repeat(weights, roots[0].size)[None], 0)[None]
    )
    log_likelihood = shares.sum() + (weights * roots.sum((1, 2))).sum()
    values = (weights * analysis.values()).sum()
    return Statistics(moments, sites, counts, expected, coarsest, log_likelihood, values), shares


def _informed(below: Array | None, sites: Sites) -> tuple[Array, Array | None]:
    """Where a subtree has data. One with none would only echo the old transitions back."""
    if sites.present is None:
        return sites.real, None
    informed = sites.present.any(0) | (False if below is None else below)
    return informed, informed


def _level(
    terms: Terms,
    sites: Sites,
    informed: Array | None,
    factors: Factors,
    up: recursions.Upward,
    down: recursions.Downward,
) -> tuple[Array, Array, Tables, Tables]:
    table = terms.tables
    labels = _choice(table.transitions, factors.transition, up, down, informed)
    has_details = None if sites.present is None else sites.present.any(0)
    posterior = down.posterior
    mixing: Any = (None, None)
    scales: Any = (None, None)
    if factors.mixture is not None:
        posterior, down = recursions.downward_step(posterior, factors.mixture, table.mixing)
        mixing = _choice(table.mixing, factors.mixing, factors.mixture, down, has_details)
    if factors.scales is not None:
        counts = contract("skn,kn->ks", factors.scales, _masked(posterior, has_details))
        scales = counts, gates.expected_counts(table.scale_weights, None, counts)

    weights = posterior[:, None]
    if sites.present is not None:
        weights = jnp.where(sites.present[None], weights, 0)
    if factors.precision is None:
        moments = regression.moments(sites.x, weights)
        occupancy = moments[..., 0, 0]
    else:
        groups = max(weights.shape[1], factors.precision.shape[1])
        moments = regression.moments(sites.x, repeat_to(weights, groups, 1) * factors.precision)
        occupancy = weights.sum(-1)
    observed, expected = (Tables(*x) for x in zip(labels, mixing, scales, strict=True))
    return moments, occupancy, observed, expected


def _choice(
    table: Array,
    tilt: gates.Tilt | None,
    up: recursions.Upward,
    down: recursions.Downward,
    counted: Array | None,
) -> tuple[Array, Array]:
    """Observed and expected counts of one table's choices."""
    counts = recursions.transition_counts(up, down, table, counted)
    given = counts if tilt is None else _masked(down.incoming * up.message, counted)
    return counts, gates.expected_counts(table, tilt, given)


def _masked(x: Array, mask: Array | None) -> Array:
    return x if mask is None else jnp.where(mask[None], x, 0)
