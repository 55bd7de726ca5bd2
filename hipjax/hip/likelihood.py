"""The factors of the density: each label's likelihood at each site, and the coarsest image's."""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hipjax._core.numerics import contract, exp, indicator, repeat_to, total
from hipjax.hip import coarsest, gates, regression
from hipjax.hip.analysis import Analysis
from hipjax.hip.forest import Sites
from hipjax.hip.gates import Gates, Tilt
from hipjax.hip.model import Model, Tables, log_scales, tables
from hipjax.pyramid import BANDS
from hipjax.tree import layout, recursions, tiers
from hipjax.tree.tiers import Tiers


class Factors(NamedTuple):
    """What the E-step needs of how a level's potentials came about.

    A field is None where the model lacks that ingredient.

    Attributes:
        x: the vectors that the Gaussians saw, with a clipped context and less any gated means.
        transition: how the gates tilt the transitions.
        mixture, mixing: the sum over each label's components, and how the gates tilt it.
        scales: the posterior of each scale given the Gaussian, `[scales, gaussians, sites]`.
        precision: `[gaussians, groups or 1, sites]`, the expected factor from gates and scales.
    """

    x: Array
    transition: Tilt | None
    mixture: recursions.Upward | None
    mixing: Tilt | None
    scales: Array | None
    precision: Array | None


class LevelParameters(NamedTuple):
    """A level's parameters as its sites need them, worked out once for all chunks.

    Attributes:
        parents: the prior probabilities of the parents' labels.
        least: `[gaussians, groups]`, the least that the gates may add to a log-std.
        units: `[details]`, those of the gated means.
        bounds: `[2, context]`, or None.
    """

    whitener: regression.Whitener
    tables: Tables
    parents: Array
    gates: Gates | None
    least: Array
    units: Array
    bounds: Array | None


def parameters(model: Model) -> LevelParameters:
    """For all levels."""
    table, log_unit = tables(model), jnp.tile(jnp.log(jnp.abs(model.scale)), BANDS)
    least = model.prior.log_floor[:, None] - model.emissions.log_std
    return LevelParameters(
        regression.whitener(model.emissions, log_unit),
        table,
        recursions.parent_marginals(table.transitions),
        model.gates,
        least.reshape(*least.shape[:2], model.config.groups, -1).max(-1),
        jnp.exp(model.prior.log_std),
        model.bounds and model.bounds.context,
    )


def transitions(parameters: Tiers[LevelParameters]) -> Tiers[Array]:
    return tiers.each(lambda level: level.tables.transitions, parameters)


def factors(
    parameters: LevelParameters, sites: Tiers[Sites]
) -> tuple[Tiers[Array], Tiers[Factors], Tiers[Sites]]:
    """Log-potentials under which the tree, with the ungated transitions, gives the density.

    For the paper's model they are log Pr(g | f, a) of equation 2, `[labels, sites]`. A gated
    transition is `table[b, a] * weight[a] / normaliser[b]`. Its weight goes into the site's
    potential and its normaliser into the parent's, so the recursions know nothing of gates.

    The results, and the `sites` with them, are in the tiers that the recursions take.
    """
    own = tiers.split(parameters) if sites.peeled else tiers.to_slots(parameters)
    found = tiers.each(lambda level, x: (*of_level(level, x), x), own, sites)
    levels = tiers.from_slots(found, len(parameters.parents))
    potentials, normalisers, rest, sites = (
        tiers.each(operator.itemgetter(n), levels) for n in range(4)
    )
    if normalisers.peeled[0] is not None:
        below = tiers.children(normalisers, lambda z: jnp.log(layout.pool(z, jnp.multiply)))
        potentials = tiers.each(lambda x, z: x if z is None else x - z, potentials, below)
    return potentials, rest, sites


def clipped(parameters: LevelParameters, context: Array) -> Array:
    """A bound is a function of earlier values like any other, so the density stays exact."""
    return (
        context if parameters.bounds is None else jnp.clip(context, *parameters.bounds[..., None])
    )


def gate_outputs(
    parameters: LevelParameters, context: Array, present: Array | None
) -> gates.GateOutputs | None:
    """What the gates say, if there are any. They move no label at a site with no details."""
    if parameters.gates is None:
        return None
    counted = None if present is None else indicator(present, context.dtype)
    has_details = None if counted is None else functools.reduce(jnp.maximum, counted)[None]
    outputs = gates.evaluate(parameters.gates, _times(context, has_details))
    # The gates may not take any detail's std below the floor.
    pairs = zip(parameters.least.T, outputs.details, strict=True)
    bounds = (own[:, None] - added[None] for own, added in pairs)
    stds, means = functools.reduce(jnp.maximum, bounds, outputs.stds), outputs.means
    if means is not None:
        means *= parameters.units[:, None]
        means = means if counted is None else means * repeat_to(counted, len(means), 0)
    return outputs._replace(labels=_times(outputs.labels, has_details), stds=stds, means=means)


def _times(x: Array, factor: Array | None) -> Array:
    return x if factor is None else x * factor


def of_level(parameters: LevelParameters, sites: Sites) -> tuple[Array, Array | None, Factors]:
    """The sites' own log-potentials, the gated transitions' normalisers, and the rest."""
    table, details = parameters.tables, len(parameters.whitener.rows)
    x, context = sites.x, clipped(parameters, sites.x[1:-details])
    outputs = gate_outputs(parameters, context, sites.present)
    if outputs is not None and outputs.means is not None:
        x = regression.stack(context, x[-details:] - outputs.means)
    elif parameters.bounds is not None:
        x = regression.stack(context, x[-details:])
    stretch = None if outputs is None else outputs.details
    peak, distance = regression.log_density(parameters.whitener, x, sites.present, stretch)
    dimension: Array | int = details
    if sites.present is not None:
        counted = indicator(sites.present, peak.dtype)
        dimension = total(counted)[None] * (details // len(counted))

    transition = normaliser = mixture = mixing = scales = precision = None
    if outputs is not None:
        precision = exp(-2 * outputs.stds)
        peak, distance = peak - dimension * outputs.stds, distance * precision
    if table.scale_weights is not None:
        distance, scales, own = _over_scales(table.scale_weights, distance, dimension)
        precision = own if precision is None else precision * own
    log_potential = peak + _spare(table.transitions if table.mixing is None else table.mixing)
    log_potential -= distance
    if table.mixing is not None:
        if outputs is not None and outputs.components is not None:
            mixing = gates.tilt(table.mixing, outputs.components)
            log_potential += mixing.log_weight
        # A site's component is one more leaf under its label.
        message, mixture = recursions.upward_step(None, log_potential, table.mixing)
        message = message if mixing is None else message / mixing.normaliser
        log_potential = jnp.log(message) + mixture.log_scale[None] + _spare(table.transitions)
    if outputs is not None:
        transition = gates.tilt(table.transitions, outputs.labels)
        # Dividing both by this changes no sum over labels, but makes each site's term in the maps
        # a normalised density. It also settles the roots, whose only parent has label 0.
        usual = contract("b,bn->n", parameters.parents, transition.normaliser)[None]
        log_potential += transition.log_weight - jnp.log(usual)
        normaliser = transition.normaliser * (1 / usual)
    if sites.log_det is not None:
        log_potential += sites.log_det[0]
    if precision is not None:
        precision = precision[:, None] * (1 if stretch is None else exp(-2 * stretch)[None])
    return log_potential, normaliser, Factors(x, transition, mixture, mixing, scales, precision)


def _over_scales(
    weights: Array, distance: Array, dimension: Array | int
) -> tuple[Array, Array, Array]:
    """Sum over scales, which share a distance: the distance in effect, posterior, precision."""
    rungs = log_scales(weights.shape[-1])
    terms = [
        jnp.log(weight)[:, None] - dimension * rung - distance * math.exp(-2 * rung)
        for weight, rung in zip(weights.T, rungs, strict=True)
    ]
    peak = lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    shares = [exp(term - peak) for term in terms]
    whole = functools.reduce(jnp.add, shares)
    precisions = (share * math.exp(-2 * rung) for share, rung in zip(shares, rungs, strict=True))
    posterior = jnp.stack(shares) / whole[None]
    return -peak - jnp.log(whole), posterior, functools.reduce(jnp.add, precisions) / whole


def _spare(table: Array) -> Array:
    """`-inf` for the choices that a table never makes, so that they cannot set a site's scale."""
    return jnp.where(table[0, :, None] > 0, 0, -jnp.inf).astype(table.dtype)


def floats_per_site(model: Model) -> int:
    """The size of the largest array that `factors` makes, and of the gates' layers."""
    _, gaussians, details, size = model.emissions.coefficients.shape
    return max(gaussians * details, size, model.transitions.shape[-1]) + sum(model.config.widths)


def coarsest_sites(model: Model, analysis: Analysis) -> tuple[Array, Array]:
    """The coarsest pixels' vectors, and `[gaussians, pixels]`: those that count under each."""
    planes, positions = jax.tree.map(
        lambda x: lax.collapse(x.swapaxes(0, 1), 1),
        (analysis.coarsest, analysis.levels[-1].positions),
    )
    earlier, pixels = jnp.split(planes, [len(planes) - model.channels])
    kinds = jnp.arange(len(model.coarsest.log_std), dtype=jnp.int32)[:, None]
    counted = analysis.roots.reshape(1, -1) & (analysis.borders.reshape(1, -1) == kinds)
    return regression.stack(coarsest.regressors(model, positions, earlier), pixels), counted


def root_terms(model: Model, analysis: Analysis) -> Array:
    """What the trees leave out, `[N, h, w]`: each coarsest pixel, and a share of the Jacobian."""
    whitener = regression.whitener(model.coarsest, jnp.log(jnp.abs(model.scale)))
    x, counted = coarsest_sites(model, analysis)
    peak, distance = regression.log_density(whitener, x, None)
    log_det = jnp.where(analysis.roots, analysis.log_det[:, None, None], 0)
    return jnp.where(counted, peak - distance, 0).sum(0).reshape(log_det.shape) + log_det
