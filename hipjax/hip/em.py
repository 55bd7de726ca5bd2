"""Expectation-maximisation: equations 9-13 of the paper, with a prior scaled to the data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hipjax import regression
from hipjax.batch import Batch, flatten
from hipjax.collate import collate
from hipjax.hip import likelihood
from hipjax.hip.analysis import analyse
from hipjax.hip.forest import Sites, map_trees
from hipjax.hip.model import Model, check_model, in_use, label_transitions, promoted
from hipjax.numerics import all_finite, divide, select, total
from hipjax.pyramid import BANDS
from hipjax.status import Info, Status, judge
from hipjax.tree import layout, recursions


class Statistics(NamedTuple):
    """Weighted sums over images. Those of two batches merge by adding the leaves.

    Attributes:
        moments: `[levels, labels, 3, size, size]`, for each band over the sites that have it.
        transitions: `[levels, labels, labels]`, expected counts, the parent's label first.
        coarsest: `[1, 1, 1 + channels, 1 + channels]`, moments of the coarsest pixels.
        log_likelihood: in nats.
        values: how many values that covers.
    """

    moments: Array
    transitions: Array
    coarsest: Array
    log_likelihood: Array
    values: Array


def e_step(
    model: Model,
    images: ArrayLike | Sequence[Any],
    *,
    weights: Any = None,
    sizes: Any = None,
    missing: Any = None,
) -> Statistics:
    """The expected sufficient statistics of the images, summed over all leading axes.

    `weights`, `[...]`, says how many times each image counts. The other arguments are those of
    `log_prob`. Integers are read at their centres: `dequantise` them first, as `fit` does.
    """
    check_model(model)
    batches = collate(Batch(images, sizes, missing, weights), model.config.channels)
    return total(statistics(model, batch) for _, batch in batches)


def m_step(model: Model, stats: Statistics) -> Model:
    """The model that maximises the expected, penalised log-likelihood.

    If the statistics or the result are not finite, the model is returned as it is.
    """
    check_model(model)
    *stacked, size = model.emissions.coefficients.shape
    if stats.moments.shape != (expected := (*stacked[:2], BANDS, size, size)):
        raise ValueError(f"stats: expected moments of shape {expected}, got {stats.moments.shape}")
    return update(model, stats, -math.inf, 0.0)[0]


def em_step(
    model: Model,
    images: ArrayLike | Sequence[Any],
    *,
    weights: Any = None,
    sizes: Any = None,
    missing: Any = None,
    previous: ArrayLike = -math.inf,
    tolerance: ArrayLike = 0.0,
) -> tuple[Model, Info]:
    """`e_step`, then `m_step`.

    Given the `previous` step's objective, the status also says whether this one's fell, or rose by
    less than `tolerance` nats per value.
    """
    stats = e_step(model, images, weights=weights, sizes=sizes, missing=missing)
    return update(model, stats, previous, tolerance)


@jax.jit
def statistics(model: Model, batch: Batch) -> Statistics:
    """`e_step` for one checked batch."""
    flat, _ = flatten(batch, model.config.channels)
    model = promoted(model, flat.images.dtype)
    analysis = analyse(model, flat)
    size = model.emissions.coefficients.shape[-1]
    floats_per_site = max(likelihood.floats_per_site(model), size * size // 3)
    (moments, counts, log_likelihood), _ = map_trees(_chunk, model, flat, analysis, floats_per_site)

    roots = likelihood.root_terms(model, analysis)
    weights = (
        jnp.ones_like(roots[:, 0, 0]) if flat.weights is None else flat.weights.astype(model.dtype)
    )
    x, present = likelihood.coarsest_sites(analysis)
    return Statistics(
        jnp.stack([jnp.repeat(m, BANDS // m.shape[1], axis=1) for m in moments]),
        jnp.stack(counts),
        regression.moments(x, jnp.repeat(weights, roots[0].size)[None], present),
        log_likelihood + (weights * roots.sum((1, 2))).sum(),
        (weights * likelihood.values(model, analysis)).sum(),
    )


def _chunk(model: Model, levels: list[Sites], weights: Array) -> tuple[Any, None]:
    transitions = label_transitions(model)
    ups = recursions.upward(likelihood.log_potentials(model, levels), transitions)
    downs = recursions.downward(ups, transitions, weights)
    moments, counts, informed = [], [], None
    for sites, up, down, transition in zip(levels, ups, downs, transitions, strict=True):
        if sites.present is not None:
            # A subtree with no data would only echo the old transitions back.
            below = False if informed is None else layout.pool(informed, jnp.logical_or)
            informed = sites.present.any(0) | below
        moments.append(regression.moments(sites.x, down.posterior, sites.present))
        counts.append(recursions.transition_counts(up, down, transition, informed))
    return (moments, counts, (weights * recursions.log_partition(ups)).sum()), None


@jax.jit
def update(
    model: Model, stats: Statistics, previous: ArrayLike, tolerance: ArrayLike
) -> tuple[Model, Info]:
    """The M-step and its report."""
    model = promoted(model, stats.moments.dtype)
    new = _maximise(model, stats)
    objective = (stats.log_likelihood + log_prior(model)) / stats.values
    status = judge(objective, all_finite((stats, new)), previous, tolerance)
    starved = in_use(model) & (stats.moments[..., 0, 0].max(-1) < 1)
    return select(status == Status.NOT_FINITE, model, new), Info(objective, status, starved)


def _maximise(model: Model, stats: Statistics) -> Model:
    strength, config = model.config.prior, model.config
    moments = stats.moments + strength * model.prior.moments[:, None]
    emissions = jax.vmap(regression.refit)(model.emissions, moments, model.prior.log_floor)
    coarsest = regression.refit(
        model.coarsest,
        stats.coarsest + strength * _unit_moments(model)[None],
        jnp.full_like(model.offset, math.log(config.floor)),
    )
    counts = stats.transitions + strength * _uniform(model)  # (13)
    seen = counts.sum(-1, keepdims=True) > jnp.finfo(model.dtype).eps
    transitions = recursions.floored(
        jnp.where(seen, counts, model.transitions), model.active[:, None]
    )
    return dataclasses.replace(
        model, emissions=emissions, transitions=transitions, coarsest=coarsest
    )


def log_prior(model: Model) -> Array:
    """The penalty: the log-likelihood of the imaginary sites, less the most that it could be."""
    expected = jax.vmap(regression.expected_log_density)(model.emissions, model.prior.moments)
    emissions = (expected + model.prior.log_spread[:, None] + 0.5) * model.active[..., None]
    coarsest = regression.expected_log_density(model.coarsest, _unit_moments(model)) + 0.5
    uniform = _uniform(model)
    ratio = jnp.where(uniform > 0, divide(label_transitions(model), uniform), 1)
    penalty = emissions.sum() + coarsest.sum() + (uniform * jnp.log(ratio)).sum()
    return model.config.prior * penalty if model.config.prior else jnp.zeros_like(penalty)


def _uniform(model: Model) -> Array:
    return (model.active / model.active.sum(-1, keepdims=True))[:, None]


def _unit_moments(model: Model) -> Array:
    """An imaginary coarsest pixel: like any other pixel, which standardising has made a unit."""
    return jnp.eye(1 + model.channels, dtype=model.dtype)[None]
