"""What can be asked of a model about a flattened batch. `density` has the public calls."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from hipjax.batch import Batch, observed
from hipjax.hip import likelihood
from hipjax.hip.analysis import Analysis, analyse
from hipjax.hip.forest import Sites, map_trees
from hipjax.hip.model import Model, tables
from hipjax.numerics import ceil_div, divide, pad_to
from hipjax.tree import layout, recursions


def _over_trees(
    recursion: Callable[[list[Array], Array, list[Sites]], Any], model: Model, analysis: Analysis
) -> Any:
    """Run `recursion(log-potentials, transitions, sites)` on all trees of a batch."""

    def chunk(model: Model, levels: list[Sites], _: Array) -> tuple[None, Any]:
        potentials = likelihood.log_potentials(model, levels)
        return None, recursion(potentials, tables(model).transitions, levels)

    return map_trees(chunk, model, analysis, likelihood.floats_per_site(model))[1]


def _grids(
    recursion: Callable[..., list[Array]], model: Model, analysis: Analysis, padding: int
) -> list[Array]:
    """A recursion's results, `[K, sites]` on each level, as `[N, h, w, K]`."""
    levels = _over_trees(recursion, model, analysis)
    grids = []
    for level, sites, side in zip(analysis.levels, levels, layout.sides(len(levels)), strict=True):
        *_, height, width = level.real.shape
        grid = layout.unpack(sites, side, (height, width))
        grids.append(jnp.where(level.real[:, 0, :, :, None], grid, padding))
    return grids


def log_prob(model: Model, flat: Batch) -> Array:
    return log_prob_of(model, analyse(model, flat))


def log_prob_of(model: Model, analysis: Analysis) -> Array:
    return by_tree(model, analysis).sum((1, 2))


def by_tree(model: Model, analysis: Analysis) -> Array:
    def recursion(potentials: list[Array], transitions: Array, _: list[Sites]) -> Array:
        return recursions.log_partition(recursions.upward(potentials, transitions))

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
    def recursion(potentials: list[Array], transitions: Array, _: list[Sites]) -> list[Array]:
        downs = recursions.downward(recursions.upward(potentials, transitions), transitions)
        return [
            down.posterior[:n] for down, n in zip(downs, model.config.label_counts, strict=True)
        ]

    return tuple(_grids(recursion, model, analyse(model, flat), padding=0))


def most_probable_labels(model: Model, flat: Batch) -> tuple[Array, ...]:
    def recursion(potentials: list[Array], transitions: Array, levels: list[Sites]) -> list[Array]:
        real = [sites.real for sites in levels]
        return [labels[None] for labels in recursions.most_probable(potentials, transitions, real)]

    return tuple(
        grid[..., 0] for grid in _grids(recursion, model, analyse(model, flat), padding=-1)
    )


def site_log_prob(model: Model, flat: Batch) -> tuple[Array, ...]:
    return site_terms(model, analyse(model, flat))


def site_terms(model: Model, analysis: Analysis) -> tuple[Array, ...]:
    def recursion(potentials: list[Array], transitions: Array, _: list[Sites]) -> list[Array]:
        ups = recursions.upward(potentials, transitions)
        return [terms[None] for terms in recursions.site_terms(ups, transitions)]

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
