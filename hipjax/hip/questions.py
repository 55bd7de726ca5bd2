"""What can be asked of a model about a flattened batch. `density` has the public calls."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from hipjax.batch import Batch, observed
from hipjax.hip import likelihood
from hipjax.hip.analysis import Analysis, analyse
from hipjax.hip.forest import Sites, map_trees
from hipjax.hip.likelihood import Terms, transitions
from hipjax.hip.model import Model
from hipjax.numerics import ceil_div, divide, pad_to
from hipjax.tree import layout, recursions, tiers
from hipjax.tree.tiers import Tiers

Recursion: TypeAlias = Callable[[Tiers[Array], Tiers[Terms], Tiers[Sites]], Any]
"""Gets a chunk's log-potentials, the model's terms and the sites."""


def _over_trees(recursion: Recursion, model: Model, analysis: Analysis) -> Any:
    def chunk(terms: Tiers[Terms], sites: Tiers[Sites], _: Array) -> tuple[None, Any]:
        return None, recursion(likelihood.factors(terms, sites)[0], terms, sites)

    terms = tiers.split(likelihood.terms(model))
    return map_trees(chunk, terms, model, analysis, likelihood.floats_per_site(model))[1]


def _grids(recursion: Recursion, model: Model, analysis: Analysis, padding: int) -> list[Array]:
    """A recursion's results, `[K, sites]` or `[sites]` on each level, as `[N, h, w, K]`."""
    levels = _over_trees(lambda *chunk: tiers.unstack(recursion(*chunk)), model, analysis)
    grids = []
    for level, sites, side in zip(analysis.levels, levels, layout.sides(len(levels)), strict=True):
        grid = layout.unpack(jnp.atleast_2d(sites), side, level.real.shape[-2:])
        grids.append(jnp.where(level.real[:, 0, :, :, None], grid, padding))
    return grids


def log_prob(model: Model, flat: Batch) -> Array:
    return log_prob_of(model, analyse(model, flat))


def log_prob_of(model: Model, analysis: Analysis) -> Array:
    return by_tree(model, analysis).sum((1, 2))


def by_tree(model: Model, analysis: Analysis) -> Array:
    def recursion(potentials: Tiers[Array], terms: Tiers[Terms], _: Tiers[Sites]) -> Array:
        return recursions.log_partition(potentials, transitions(terms))

    sums = _over_trees(recursion, model, analysis)
    roots = likelihood.root_terms(model, analysis)
    trees = jnp.where(analysis.levels[-1].real[:, 0], sums.reshape(roots.shape), 0)
    return roots + trees


def with_values(model: Model, flat: Batch) -> tuple[Array, Array]:
    analysis = analyse(model, flat)
    return log_prob_of(model, analysis), analysis.values()


def bits(model: Model, flat: Batch) -> Array:
    nats, values = with_values(model, flat)
    return -nats / (math.log(2) * values)


def posterior(model: Model, flat: Batch) -> tuple[Array, ...]:
    def recursion(potentials: Tiers[Array], terms: Tiers[Terms], _: Tiers[Sites]) -> Tiers[Array]:
        ups = recursions.upward(potentials, transitions(terms))
        return tiers.each(lambda down: down.posterior, recursions.downward(ups, transitions(terms)))

    grids = _grids(recursion, model, analyse(model, flat), padding=0)
    return tuple(x[..., :n] for x, n in zip(grids, model.config.label_counts, strict=True))


def most_probable_labels(model: Model, flat: Batch) -> tuple[Array, ...]:
    def recursion(potentials: Tiers[Array], terms: Tiers[Terms], sites: Tiers[Sites]) -> Any:
        real = tiers.each(lambda level: level.real, sites)
        return recursions.most_probable(potentials, transitions(terms), real)

    return tuple(x[..., 0] for x in _grids(recursion, model, analyse(model, flat), padding=-1))


def site_log_prob(model: Model, flat: Batch) -> tuple[Array, ...]:
    return site_terms(model, analyse(model, flat))


def site_terms(model: Model, analysis: Analysis) -> tuple[Array, ...]:
    def recursion(potentials: Tiers[Array], terms: Tiers[Terms], _: Tiers[Sites]) -> Tiers[Array]:
        ups = recursions.upward(potentials, transitions(terms))
        return recursions.site_terms(ups, tiers.each(lambda level: level.parents, terms))

    *finer, top = (grid[..., 0] for grid in _grids(recursion, model, analysis, padding=0))
    return (*finer, top + likelihood.root_terms(model, analysis))


def pixel_log_prob(model: Model, flat: Batch) -> Array:
    return shared_out(model, flat, site_log_prob(model, flat))


def shared_out(model: Model, flat: Batch, levels: tuple[Array, ...]) -> Array:
    def blocks(x: Array) -> Array:
        _, height, width = x.shape
        x = pad_to(x, (2 * ceil_div(height, 2), 2 * ceil_div(width, 2)))
        return x[:, ::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, ::2] + x[:, 1::2, 1::2]

    pixels = [observed(flat).astype(model.dtype)]
    for _ in range(model.config.levels):
        pixels.append(blocks(pixels[-1]))
    share = jnp.zeros_like(pixels[-1])
    for level, terms in reversed(list(enumerate(levels))):
        _, height, width = pixels[level].shape
        share += divide(terms, pixels[level + 1])
        share = share.repeat(2, 1).repeat(2, 2)[:, :height, :width]
    return share * pixels[0]
