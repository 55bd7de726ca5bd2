"""Two mixtures learned together, of objects and of clutter, so that their ratio tells them apart.

Alone, a mixture's ratio is high on whatever resembles a template more than noise does, and in a
cluttered scene much does. Dividing by a mixture of the clutter's own templates removes that.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from hipjax._core.compiling import program
from hipjax._core.numerics import contract, power_of_two, to_float
from hipjax._core.poses import Poses
from hipjax.data.inputs import Field, ImagesLike, padded
from hipjax.data.noise import generator
from hipjax.data.shapes import check_counts
from hipjax.templates import inputs
from hipjax.templates.mixture import Design, Mixture, normalised
from hipjax.train.descent import Descent, adam
from hipjax.train.loop import Callback, History, resumed, train
from hipjax.train.phases import Gradient, Problem

BATCH, DROPPED, STRONGEST = 128, 0.2, 60.0
"""Patches of each class in an update; the share of templates held back; the limit on kappa."""


class Contrast(NamedTuple):
    """The log-odds are `log_ratio(mixture, patch) - log_ratio(clutter, patch) + offset`."""

    mixture: Mixture
    clutter: Mixture
    offset: Array


def contrast(
    key: Array,
    patches: ImagesLike,
    background: ImagesLike,
    labels: Field = None,
    *,
    count: int = 16,
    rivals: int = 32,
    updates: int = 1500,
    start: Contrast | None = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Contrast:
    """Learn templates by logistic regression of `patches` against `background`, both `[N, h, w]`.

    Args:
        key: seeds the start and the mini-batches.
        patches, background: aligned, and of the templates' own size.
        labels: integers from 0 that sort the patches into kinds, which are also told apart.
        count: templates for each kind. Template `t` is of kind `t // count`.
        rivals: templates of the clutter.
        updates: steps of Adam.
        start: an earlier result to go on from.
        history, progress, callback: as in `hipjax.fit`.
    """
    own = np.asarray(inputs.as_patches(patches))
    others = np.asarray(inputs.as_patches(background, "background", own.shape[1:]))
    kinds = np.zeros(len(own), np.int32) if labels is None else np.asarray(labels, np.int32)
    if kinds.shape != (len(own),) or kinds.min() < 0 or not np.bincount(kinds).all():
        raise ValueError("labels: expected one for each patch, with every number from 0 in use")
    check_counts(count=count, rivals=rivals, updates=updates)
    size = count * (int(kinds.max()) + 1)

    def first() -> Contrast:
        random = generator(key)
        seeds = [
            random.choice(np.flatnonzero(kinds == n), (count, 4)) for n in range(size // count)
        ]
        clutter = others[random.choice(len(others), (rivals, 4))]
        return _seeded(size, np.concatenate([own[np.concatenate(seeds)], clutter]))

    start = resumed(start, history, first)
    if (found := (len(start.mixture.filters), len(start.clutter.filters))) != (size, rivals):
        raise ValueError(f"start: expected {size} and {rivals} templates, got {found}")
    # Few lengths, and so few compilations.
    arrays = [padded(x, [power_of_two(len(x))]) for x in (own, kinds, others)]
    problem = _Regression(count, size, jax.device_put((key, arrays, (len(own), len(others)))))
    steps = max(n for n in range(1, 11) if updates % n == 0)
    phases = [Gradient(steps=steps, updates=updates // steps)]
    return train(phases, start, problem, history=history, progress=progress, callback=callback)[0]


@dataclasses.dataclass(frozen=True)
class _Regression(Problem):
    """Its parameters are all the filters, their biases, and the log of one strength."""

    count: int
    size: int
    data: PyTree

    def descent(self, phase: Gradient, number: int) -> Descent:
        data, updates = (*self.data, number), phase.updates or 1
        return Descent(_loss, (self.count, self.size), data, updates, _optimiser)

    def unconstrain(self, model: Contrast, frozen: Sequence[str]) -> tuple[PyTree, None]:
        return _parameters(model), None

    def constrain(self, parameters: PyTree, fixed: None) -> Contrast:
        return _contrast(self.size, *parameters)


@program(0)
def _seeded(size: int, seeds: Array) -> Contrast:
    filters = normalised(to_float(seeds)).mean(1)
    filters, zeros = normalised(filters - filters[size:].mean(0)[None]), 0 * filters[:, 0, 0]
    return _contrast(size, filters, zeros, zeros[0] + np.log(12.0).item())


@program()
def _parameters(learned: Contrast) -> tuple[Array, Array, Array]:
    mix, clutter, offset = learned
    filters = normalised(jnp.concatenate([mix.filters, clutter.filters]))
    biases = jnp.concatenate([jnp.log(mix.weights) + offset, jnp.log(clutter.weights)])
    return filters, biases, jnp.log(mix.strengths[0] * filters[0].size)


@program(0)
def _contrast(size: int, filters: Array, biases: Array, log_strength: Array) -> Contrast:
    mix, clutter = (_mixture(filters[x], biases[x], log_strength) for x in np.s_[:size, size:])
    return Contrast(mix, clutter, jax.nn.logsumexp(biases[:size]) - jax.nn.logsumexp(biases[size:]))


def _loss(
    count: int, size: int, parameters: PyTree, fixed: None, data: PyTree, index: Array
) -> Array:
    (filters, biases, log_strength), (key, (own, kinds, others), lengths, number) = parameters, data
    keys = jax.random.split(jax.random.fold_in(jax.random.fold_in(key, number), index))
    chosen, rivals = jax.random.randint(keys[0], (2, BATCH), 0, jnp.stack(lengths)[:, None])
    batch = jnp.concatenate([x.astype(filters.dtype) for x in (own[chosen], others[rivals])])
    truth = jnp.concatenate([kinds[chosen], jnp.full(BATCH, size // count, kinds.dtype)])
    c = contract("nyx,kyx->nk", normalised(batch), normalised(filters))
    # Leaving templates out at random keeps all of them in use.
    dropped = jax.random.bernoulli(keys[1], DROPPED, (1, len(filters))).astype(c.dtype)
    terms = jnp.exp(log_strength) * c + biases[None] - 2 * dropped
    logits = jax.nn.logsumexp(terms[:, :size].reshape(len(c), -1, count), -1)
    logits = jnp.column_stack([logits, jax.nn.logsumexp(terms[:, size:], -1)])
    return optax.softmax_cross_entropy_with_integer_labels(logits, truth).mean()


def _optimiser(updates: Array) -> optax.GradientTransformation:
    """Adam at a rate for each kind of parameter, and then back to unit filters and the limit."""

    def projected(steps: PyTree, old: PyTree) -> PyTree:
        rates = 0.1 * old[0][0].size ** -0.5, 0.02, 0.01
        filters, biases, log_strength = (rate * x for rate, x in zip(rates, steps, strict=True))
        most = np.log(STRONGEST).item() - old[2]
        return normalised(old[0] + filters) - old[0], biases, jnp.minimum(log_strength, most)

    plain = adam(lambda done, progress: jnp.minimum((done + 1) / 50, 1 - progress), updates)
    return optax.chain(plain, optax.stateless(projected))


def _mixture(filters: Array, biases: Array, log_strength: Array) -> Mixture:
    """With one strength for all templates, their normalisers cancel in the ratio."""
    count, height, width = filters.shape
    ones = jnp.ones_like(biases)
    return Mixture(
        Design((height, width), Poses()),
        filters,
        templates=filters,
        weights=jnp.maximum(jax.nn.softmax(biases), 1e-30),
        strengths=ones * jnp.exp(log_strength) / (height * width),
        inflation=ones[:, None],
        centres=jnp.tile(jnp.array([0, 0, 1, 0], ones.dtype), (count, 1)),
    )
