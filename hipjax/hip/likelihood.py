"""The factors of the density: each label's likelihood at each site, and the coarsest image's."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hipjax import gates, regression
from hipjax.gates import Tilt
from hipjax.hip.analysis import Analysis
from hipjax.hip.forest import Sites
from hipjax.hip.model import Model, Tables, at_level, log_scales, tables
from hipjax.numerics import contract
from hipjax.pyramid import BANDS
from hipjax.tree import layout, recursions


class Factors(NamedTuple):
    """One level's potentials, and what the E-step needs of how they came about.

    A field is None where the model lacks that ingredient.

    Attributes:
        log_potential: `[labels, sites]`. For the paper's model, log Pr(g | f, a) of equation 2.
        transition: how the gates tilt the transitions.
        mixture, mixing: the sum over each label's components, and how the gates tilt it.
        scales: the posterior of each scale given the Gaussian, `[scales, gaussians, sites]`.
        precision: `[gaussians, groups or 1, sites]`, the expected factor from gates and scales.
    """

    log_potential: Array
    transition: Tilt | None
    mixture: recursions.Upward | None
    mixing: Tilt | None
    scales: Array | None
    precision: Array | None


def log_potentials(model: Model, levels: list[Sites]) -> list[Array]:
    return [level.log_potential for level in factors(model, levels)]


def factors(model: Model, levels: list[Sites]) -> list[Factors]:
    """Potentials under which the tree, with the model's ungated transitions, gives the density.

    A gated transition is `table[b, a] * weight[a] / normaliser[b]`. Its weight goes into the site's
    potential and its normaliser into the parent's, so the recursions know nothing of gates.
    """
    table = tables(model)
    result = [_level(model, level, at_level(table, level), x) for level, x in enumerate(levels)]
    marginals = recursions.parent_marginals(table.transitions)
    for level, marginal in enumerate(marginals):
        if (tilt := result[level].transition) is None:
            continue
        # Dividing both by this changes no sum over labels, but makes each site's term in the maps
        # a normalised density. It also settles the roots, whose only parent has label 0.
        mean = contract("b,bn->n", marginal, tilt.normaliser)[None]
        result[level] = _add(result[level], tilt.log_weight - jnp.log(mean))
        if level + 1 < len(levels):
            children = layout.pool(tilt.normaliser * (1 / mean), jnp.multiply)
            result[level + 1] = _add(result[level + 1], -jnp.log(children))
    return result


def verdict(
    model: Model, level: int, context: Array, present: Array | None
) -> gates.Verdict | None:
    """What the gates say, if there are any. They are silent at a site with no details."""
    if model.gates is None:
        return None
    said = gates.evaluate(at_level(model.gates, level), context)
    # The gates may not take any detail's spread below the floor.
    least = model.prior.log_floor[level, None] - model.emissions.log_spread[level]
    least = least.reshape(len(least), len(said.details), -1).max(-1)
    bounds = (own[:, None] - added[None] for own, added in zip(least.T, said.details, strict=True))
    said = said._replace(spreads=functools.reduce(jnp.maximum, bounds, said.spreads))
    if present is None:
        return said
    return jax.tree.map(lambda x: jnp.where(present.any(0, keepdims=True), x, 0), said)


def _level(model: Model, level: int, table: Tables, sites: Sites) -> Factors:
    details = BANDS * model.channels
    log_unit = jnp.tile(jnp.log(jnp.abs(model.scale)), BANDS)
    gaussians = at_level(model.emissions, level)
    said = verdict(model, level, sites.x[1:-details], sites.present)
    stretch = None if said is None else said.details
    peak, distance = regression.log_density(gaussians, sites.x, sites.present, log_unit, stretch)
    dimension: Array | int = details
    if sites.present is not None:
        dimension = sites.present.sum(0, model.dtype)[None] * (details // len(sites.present))

    transition = mixture = mixing = scales = precision = None
    if said is not None:
        transition = gates.tilt(table.transitions, said.labels)
        precision = jnp.exp(-2 * said.spreads)
        peak, distance = peak - dimension * said.spreads, distance * precision
    if table.scale_weights is not None:
        distance, scales, own = _over_scales(table.scale_weights, distance, dimension)
        precision = own if precision is None else precision * own
    log_potential = peak - distance
    if table.mixing is not None:
        log_potential += _spare(table.mixing)
        if said is not None and said.components is not None:
            mixing = gates.tilt(table.mixing, said.components)
            log_potential += mixing.log_weight
        # A site's component is one more leaf under its label.
        message, mixture = recursions.upward_step(None, log_potential, table.mixing)
        message = message if mixing is None else message / mixing.normaliser
        log_potential = jnp.log(message) + mixture.log_scale[None]
    log_potential += _spare(table.transitions)
    if precision is not None:
        precision = precision[:, None] * (1 if stretch is None else jnp.exp(-2 * stretch)[None])
    return Factors(log_potential, transition, mixture, mixing, scales, precision)


def _over_scales(
    weights: Array, distance: Array, dimension: Array | int
) -> tuple[Array, Array, Array]:
    """Sum over scales, which share a distance: the distance in effect, posterior, precision."""
    ladder = log_scales(weights.shape[-1])
    terms = [
        jnp.log(weight)[:, None] - dimension * rung - distance * math.exp(-2 * rung)
        for weight, rung in zip(weights.T, ladder, strict=True)
    ]
    peak = lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    shares = [jnp.exp(term - peak) for term in terms]
    whole = functools.reduce(jnp.add, shares)
    precisions = (share * math.exp(-2 * rung) for share, rung in zip(shares, ladder, strict=True))
    posterior = jnp.stack(shares) / whole[None]
    return -peak - jnp.log(whole), posterior, functools.reduce(jnp.add, precisions) / whole


def _spare(table: Array) -> Array:
    """`-inf` for the choices that a table never makes, so that they cannot set a site's scale."""
    return jnp.where(table[0, :, None] > 0, 0, -jnp.inf).astype(table.dtype)


def _add(factors: Factors, term: Array) -> Factors:
    return factors._replace(log_potential=factors.log_potential + term)


def floats_per_site(model: Model) -> int:
    """The size of the largest array that `factors` makes."""
    _, gaussians, details, size = model.emissions.coefficients.shape
    return max(gaussians * details, size, model.transitions.shape[-1], *(model.config.gates or ()))


def coarsest_sites(analysis: Analysis) -> tuple[Array, Array]:
    """The coarsest pixels as vectors with no context, and their mask."""
    pixels = analysis.coarsest.swapaxes(0, 1).reshape(analysis.coarsest.shape[1], -1)
    return regression.stack(pixels[:0], pixels), analysis.coarsest_present.reshape(1, -1)


def root_terms(model: Model, analysis: Analysis) -> Array:
    """What the trees leave out, `[N, h, w]`: each coarsest pixel, and a share of the Jacobian."""
    log_unit = jnp.log(jnp.abs(model.scale))
    peak, distance = regression.log_density(model.coarsest, *coarsest_sites(analysis), log_unit)
    return (peak - distance).reshape(analysis.log_det[:, 0].shape) + analysis.log_det[:, 0]
