"""EM for template mixtures."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hipjax._core import loops
from hipjax._core.chunks import map_items
from hipjax._core.compiling import program
from hipjax._core.numerics import all_finite, cast_like, contract, select, to_float
from hipjax._core.status import Info, Status, judge
from hipjax.data.inputs import Field, ImagesLike
from hipjax.templates import inputs, mixture
from hipjax.templates.mixture import Mixture

PRIOR = 1.0
"""Each template has also seen this many imaginary patches that do not correlate with it at all."""

MARGIN = 0.2
"""The share of a typical null patch's own inflation that is added to a template's.

Real nulls have heavier tails than `Correlation`. With no margin, EM finds the templates whose null
law is most understated, which are noise.
"""

ASCENT_STEPS = 2


class Statistics(NamedTuple):
    """Sums over patches, weighted by the posterior of each pose and template. They add.

    Attributes:
        counts: `[poses, count]`.
        patches: `[poses, count, pixels]`, of the patches over their norms.
        by_correlation, squares: the same times the correlation, and the correlation's square.
            None unless the law is "slides".
        log_ratio, total: the patches' log-ratio, and their number.
    """

    counts: Array
    patches: Array
    by_correlation: PyTree
    squares: PyTree
    log_ratio: Array
    total: Array


def em_step(
    mix: Mixture,
    patches: ImagesLike,
    background: inputs.Background = None,
    *,
    weights: Field = None,
    previous: ArrayLike = -math.inf,
    tolerance: ArrayLike = 0.0,
) -> tuple[Mixture, Info]:
    """One step of EM, which never lowers the objective: the penalised log-ratio for each pixel.

    `background` is by default the mixture's own null. The other arguments are those of
    `hipjax.em_step`.
    """
    mixture.check_mixture(mix)
    data = *inputs.with_weights(patches, weights), *inputs.null_of(mix, background)
    return step(mix, *data, previous, tolerance)[:2]


@program()
def step(
    mix: Mixture,
    patches: Array,
    weights: Array,
    background: Array | None,
    is_used: ArrayLike,
    previous: ArrayLike,
    tolerance: ArrayLike,
) -> tuple[Mixture, Info, Array]:
    """`em_step`, and each template's expected log-ratio on its patches after it.

    Unless the background `is_used`, the null is white noise, with no second program to compile.
    """
    wide, patches = mixture.in_common_type(mix, patches)
    null = functools.partial(with_null, background=background, is_used=is_used)
    stats, frame = (
        statistics(wide, patches, weights.astype(patches.dtype)),
        mix.frame(patches.shape),
    )
    new, info, expected = update(wide, stats, null, frame, previous, tolerance)
    is_plain = jnp.logical_not(background is not None and is_used) & (mix.design.fine == 1)
    pictures = jnp.where(is_plain, new.filters, _pictures(new, stats, frame))
    pictures = select(info.status == Status.NOT_FINITE, wide.templates, pictures)
    new = dataclasses.replace(new, templates=pictures, background=mix.background)
    return cast_like(new, mix), info, expected.astype(mix.weights.dtype)


def _pictures(mix: Mixture, stats: Statistics, frame: tuple[int, int]) -> Array:
    """The warp's transpose takes the sums of patches back to the templates' frame."""

    def lay(templates: Array) -> Array:
        return mixture.laid_out(templates, mix.poses, frame, mix.design.fine)[0]

    (sums,) = jax.vjp(lay, mix.filters)[1](stats.patches)
    return mixture.normalised(sums + 1e-6 * mix.filters)


def statistics(mix: Mixture, patches: Array, weights: Array) -> Statistics:
    """The E-step, for float patches `[N, H, W]`."""
    design = mix.design
    laid = mixture.posed(mix.filters, design.poses, mix.frame(patches.shape), design.fine)
    terms = mixture.weighted_terms(mix, laid)

    def chunk(patches: Array, weights: Array) -> tuple[Statistics, None]:
        pixels = mixture.as_columns(patches, design.coarse)
        c = mixture.correlations(laid, pixels)
        posterior, log_ratio = mixture.softmax(terms.at(c))
        posterior *= weights[None, None]
        scaled = posterior * mixture.inverse_norms(laid.covered, pixels)[:, None]
        is_linear = terms.square is None
        return Statistics(
            posterior.sum(-1),
            contract("pkn,in->pki", scaled, pixels),
            None if is_linear else contract("pkn,in->pki", scaled * c, pixels),
            None if is_linear else (posterior * c * c).sum(-1),
            (weights * log_ratio).sum(),
            weights.sum(),
        ), None

    return map_items(chunk, (patches, weights), terms.linear.size)[0]


def with_null(mix: Mixture, background: Array | None, is_used: ArrayLike) -> Mixture:
    """The mixture with `inflation` measured on null patches; white noise needs none."""
    if background is None:
        return dataclasses.replace(mix, inflation=jnp.ones_like(mix.inflation))
    design, frame = mix.design, mix.frame(background.shape)
    laid = mixture.posed(mix.filters, design.poses.unshifted(), frame, design.fine)
    pixels = mixture.as_columns(to_float(background).astype(mix.weights.dtype), design.coarse)
    freedom = laid.covered.sum(1, keepdims=True) - 1
    measured = (mixture.correlations(laid, pixels) ** 2).mean(-1) * freedom
    # What a null patch would measure if it were the template: 1 under white noise.
    norms = mixture.inverse_norms(laid.covered, pixels)
    pairs = contract("pi,in->pn", laid.covered, pixels * jnp.roll(pixels, 1, 1))
    sums = contract("pi,in->pn", laid.covered, pixels)
    c = (pairs - sums * jnp.roll(sums, 1, 1) / (freedom + 1)) * norms * jnp.roll(norms, 1, 1)
    typical = (c**2).mean(-1, keepdims=True) * freedom
    inflation = measured + MARGIN * jnp.maximum(typical - 1, 0.1)
    return dataclasses.replace(mix, inflation=jnp.where(is_used, inflation.T, 1))


def update(
    mix: Mixture,
    stats: Statistics,
    null: Callable[[Mixture], Mixture],
    frame: tuple[int, int],
    previous: ArrayLike,
    tolerance: ArrayLike,
) -> tuple[Mixture, Info, Array]:
    """The M-step and its report."""
    counts = stats.counts.sum(0)
    weights = (counts + PRIOR) / (counts + PRIOR).sum()
    laid = mixture.posed(mix.filters, mix.poses, frame, mix.design.fine)
    imaginary = mixture.terms(mix, laid).constant.mean(0)
    penalty = PRIOR * (imaginary + jnp.log(mix.weights * len(weights))).sum()
    objective = (stats.log_ratio + penalty) / (stats.total * math.prod(frame))
    found = stats.counts + PRIOR / len(stats.counts)
    centres = contract(
        "pk,pi->ki",
        found / found.sum(0, keepdims=True),
        jnp.asarray(mix.poses.table(), weights.dtype),
    )
    new, expected_log_ratio = _ascend(
        dataclasses.replace(mix, weights=weights, centres=centres), stats, null, frame
    )
    status = judge(objective, all_finite((stats, new)), previous, tolerance)
    return (
        select(status == Status.NOT_FINITE, mix, new),
        Info(objective, status, counts < 1),
        expected_log_ratio,
    )


class _Point(NamedTuple):
    """For each template: parameters, their expected log-ratio, and the steps to raise it."""

    filters: Array
    strengths: Array
    inflation: Array
    expected_log_ratio: Array
    direction: Array
    log_factor: Array


def _ascend(
    mix: Mixture, stats: Statistics, null: Callable[[Mixture], Mixture], frame: tuple[int, int]
) -> tuple[Mixture, Array]:
    """Raise each template's expected log-ratio, taking only the steps that do."""
    counts = stats.counts + PRIOR / len(stats.counts)

    def value_of(filters: Array, strengths: Array) -> tuple[Array, tuple[Array, ...]]:
        trial = null(dataclasses.replace(mix, filters=filters, strengths=strengths))
        laid = mixture.posed(filters, mix.design.poses, frame, mix.design.fine)
        terms = mixture.terms(trial, laid)
        pull = terms.linear * (laid.weights * stats.patches).sum(-1)
        value, push = pull + counts * terms.constant, pull
        if terms.square is not None:  # The square of a correlation is at least its tangent.
            product = 2 * terms.square * (laid.weights * stats.by_correlation).sum(-1)
            value, push = value + product - terms.square * stats.squares, pull + product
        most = (terms.linear * counts).sum(0)
        return value.sum(), (value.sum(0), trial.inflation, pull.sum(0), push.sum(0), most)

    def measure(filters: Array, strengths: Array) -> _Point:
        gradients, extras = jax.grad(value_of, (0, 1), has_aux=True)(filters, strengths)
        value, inflation, pull, push, most = extras
        # Under white noise, a whole step takes a template to the mean of its patches.
        direction = gradients[0] / jnp.maximum(push, 1e-3 * most)[:, None, None]
        # The best strength makes the law's mean correlation the observed one, and for a mean
        # of c is nearly proportional to c / (1 - c^2).
        means = jnp.clip(
            jnp.stack([pull, pull - strengths * gradients[1]]) / most[None], 1e-3, 0.9999
        )
        observed, expected = jnp.log(means / (1 - means**2))
        return _Point(filters, strengths, inflation, value, direction, observed - expected)

    def step(_: Array, state: tuple[_Point, Array]) -> tuple[_Point, Array]:
        best, length = state
        filters = mixture.normalised(best.filters + length[:, None, None] * best.direction)
        trial = measure(filters, best.strengths * jnp.exp(jnp.minimum(length, 1) * best.log_factor))
        rose = trial.expected_log_ratio > best.expected_log_ratio
        best = jax.vmap(select)(rose, trial, best)
        return best, jnp.where(rose, length, length / 4)

    # The first pass of the loop only measures the start, so that `measure` is compiled once.
    zeros = jnp.zeros_like(mix.strengths)
    start = _Point(
        mix.filters, mix.strengths, mix.inflation, zeros - jnp.inf, 0 * mix.filters, zeros
    )
    best, _ = loops.fori_loop(ASCENT_STEPS + 1, step, (start, zeros + 1))
    return dataclasses.replace(
        mix, filters=best.filters, strengths=best.strengths, inflation=best.inflation
    ), best.expected_log_ratio
