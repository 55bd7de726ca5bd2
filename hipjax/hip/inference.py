"""The pure functions of a model and a batch. `density` has the public calls."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from hipjax._core.numerics import divide, pad_to, widened
from hipjax.data.batch import Map, Planes
from hipjax.hip import likelihood
from hipjax.hip.analysis import Analysis, analyse, block_sums
from hipjax.hip.forest import Sites, map_trees
from hipjax.hip.likelihood import LevelParameters, transitions
from hipjax.hip.model import Model
from hipjax.tree import layout, recursions, tiers
from hipjax.tree.tiers import Tiers

type Recursion = Callable[[Tiers[Array], Tiers[LevelParameters], Tiers[Sites]], Any]
"""Gets a chunk's log-potentials, the model's parameters and the sites."""


def analysed(model: Model, planes: Planes) -> tuple[Model, Analysis]:
    """Both in the wider of their precisions."""
    model = widened(model, planes.pixels.dtype)
    return model, analyse(model, planes)


def log_prob(model: Model, planes: Planes) -> Array:
    return log_prob_of(*analysed(model, planes))


def log_prob_of(model: Model, analysis: Analysis) -> Array:
    def recursion(potentials: Tiers[Array], parameters: Tiers, _: Tiers[Sites]) -> Array:
        return recursions.log_partition(potentials, transitions(parameters))

    sums, roots = _over_trees(recursion, model, analysis), likelihood.root_terms(model, analysis)
    return (roots + jnp.where(analysis.trees, sums.reshape(roots.shape), 0)).sum((1, 2))


def with_values(model: Model, planes: Planes) -> tuple[Array, Array]:
    """`log_prob`, and how many values of each image it covers."""
    model, analysis = analysed(model, planes)
    return log_prob_of(model, analysis), analysis.values.sum((1, 2))


def bits(sums: tuple[Array, Array]) -> Array:
    """From `with_values`."""
    return -sums[0] / (math.log(2) * sums[1])


def posterior(model: Model, planes: Planes) -> tuple[Map, ...]:
    def recursion(potentials: Tiers[Array], parameters: Tiers, _: Tiers[Sites]) -> Tiers[Array]:
        ups = recursions.upward(potentials, table := transitions(parameters))
        return tiers.each(lambda down: down.posterior, recursions.downward(ups, table))

    grids = _grids(recursion, *analysed(model, planes), padding=0)
    return _maps([x[..., :n] for x, n in zip(grids, model.config.label_counts, strict=True)])


def likelihoods(model: Model, planes: Planes) -> list[Array]:
    """Equation 5's `u` on each level, `[N, h, w, labels]`, up to a factor for each site."""

    def recursion(potentials: Tiers[Array], parameters: Tiers, _: Tiers[Sites]) -> Tiers[Array]:
        ups = recursions.upward(potentials, transitions(parameters))
        return tiers.each(lambda up: up.likelihood, ups)

    return _grids(recursion, *analysed(model, planes), padding=1)


def most_probable_labels(model: Model, planes: Planes) -> tuple[Map, ...]:
    def recursion(potentials: Tiers[Array], parameters: Tiers, sites: Tiers[Sites]) -> Tiers[Array]:
        real = tiers.each(lambda level: level.real, sites)
        return recursions.most_probable(potentials, transitions(parameters), real)

    return _maps([x[..., 0] for x in _grids(recursion, *analysed(model, planes), padding=-1)])


def site_log_prob(model: Model, planes: Planes) -> tuple[Map, ...]:
    return _maps(site_terms(*analysed(model, planes)))


def site_terms(model: Model, analysis: Analysis) -> list[Array]:
    def recursion(potentials: Tiers[Array], parameters: Tiers, _: Tiers[Sites]) -> Tiers[Array]:
        ups = recursions.upward(potentials, transitions(parameters))
        return recursions.site_terms(ups, tiers.each(lambda level: level.parents, parameters))

    *finer, top = (grid[..., 0] for grid in _grids(recursion, model, analysis, padding=0))
    return [*finer, top + likelihood.root_terms(model, analysis)]


def pixel_log_prob(model: Model, planes: Planes) -> Map:
    return Map(by_pixel(site_terms(*analysed(model, planes)), planes.observed))


def by_pixel(levels: list[Array], observed: Array) -> Array:
    """Each site's term, shared among its `observed` pixels."""
    shape = tuple(n << len(levels) for n in levels[-1].shape[1:])
    pixels = [pad_to(observed, shape).astype(levels[0].dtype)]
    for _ in levels:
        pixels.append(block_sums(pixels[-1]))
    share = jnp.zeros_like(pixels[-1])
    for terms, counts in zip(levels[::-1], pixels[::-1], strict=False):
        # Fused with what makes it, the repetition takes three times as long on a CPU.
        share = lax.optimization_barrier(share + divide(pad_to(terms, counts.shape[1:]), counts))
        share = jnp.stack([share, share], -1).reshape(*share.shape[:2], 2 * share.shape[2])
        share = lax.optimization_barrier(share).repeat(2, 1)
    return (share * pixels[0])[:, : observed.shape[1], : observed.shape[2]]


def _over_trees(recursion: Recursion, model: Model, analysis: Analysis) -> PyTree:
    def chunk(parameters: LevelParameters, sites: Tiers[Sites], _: Array) -> tuple[None, PyTree]:
        potentials, _factors, sites = likelihood.factors(parameters, sites)
        return None, recursion(potentials, tiers.split(parameters), sites)

    parameters = likelihood.parameters(model)
    return map_trees(chunk, parameters, model, analysis, likelihood.floats_per_site(model))[1]


def _grids(recursion: Recursion, model: Model, analysis: Analysis, padding: int) -> list[Array]:
    """A recursion's results, `[K, sites]` or `[sites]` on each level, as `[N, h, w, K]`."""
    levels = _over_trees(lambda *chunk: tiers.unstack(recursion(*chunk)), model, analysis)
    grids = []
    for number, (sites, side) in enumerate(zip(levels, layout.sides(len(levels)), strict=True)):
        grid = layout.unpack(jnp.atleast_2d(sites), side, analysis.grids[number])
        grids.append(jnp.where(analysis.real(number)[..., None], grid, padding))
    return grids


def _maps(levels: list[Array]) -> tuple[Map, ...]:
    return tuple(Map(x, 2 << level) for level, x in enumerate(levels))
