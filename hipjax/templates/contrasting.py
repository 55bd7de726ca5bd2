"""Two mixtures learned together, of objects and of clutter, so that their ratio tells them apart.

Alone, a mixture's ratio is high on whatever resembles a template more than noise does, and in a
cluttered scene much does. Dividing by a mixture of the clutter's own templates removes that.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from hipjax import optimising
from hipjax.noise import generator
from hipjax.numerics import contract
from hipjax.poses import Poses
from hipjax.templates import inputs
from hipjax.templates.mixture import Design, Mixture, normalised

BATCH, DROPPED, STRONGEST = 128, 0.2, 60.0
"""Patches of each class in an update; the share of templates held back; the limit on kappa."""


class Contrast(NamedTuple):
    """The log-odds are `log_ratio(mixture, patch) - log_ratio(clutter, patch) + offset`."""

    mixture: Mixture
    clutter: Mixture
    offset: Array


def contrast(
    key: Array,
    patches: Any,
    background: Any,
    labels: Any = None,
    *,
    count: int = 16,
    rivals: int = 32,
    updates: int = 1500,
    start: Contrast | None = None,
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
    """
    patches = np.asarray(inputs.as_patches(patches))
    background = np.asarray(inputs.as_patches(background, "background", patches.shape[1:]))
    labels = np.zeros(len(patches), np.int32) if labels is None else np.asarray(labels, np.int32)
    if labels.shape != (len(patches),) or labels.min() < 0 or not np.bincount(labels).all():
        raise ValueError("labels: expected one for each patch, with every number from 0 in use")
    if min(count, rivals, updates) < 1:
        raise ValueError(f"expected positive counts, got {count}, {rivals} and {updates}")
    random, kinds = generator(key), int(labels.max()) + 1
    if start is None:
        own = [random.choice(np.flatnonzero(labels == kind), (count, 4)) for kind in range(kinds)]
        seeds = (
            patches[np.concatenate(own)],
            background[random.choice(len(background), (rivals, 4))],
        )
        filters = normalised(jnp.concatenate(seeds)).mean(1)
        free = filters - filters[-rivals:].mean(0)[None], jnp.zeros(len(filters)), jnp.log(12.0)
    else:
        (mix, clutter, offset), pixels = start, patches[0].size
        if (own_counts := (len(mix.filters), len(clutter.filters))) != (kinds * count, rivals):
            raise ValueError(
                f"start: expected {kinds * count} and {rivals} templates, got {own_counts}"
            )
        biases = [jnp.log(mix.weights) + offset, jnp.log(clutter.weights)]
        filters = jnp.concatenate([mix.filters, clutter.filters])
        free = filters, jnp.concatenate(biases), jnp.log(mix.strengths[0] * pixels)
    free = jax.tree.map(lambda x: x.astype(filters.dtype), (normalised(free[0]), *free[1:]))
    state, size = _ADAM.init(free), kinds * count
    for update in range(updates):
        chosen = random.integers(len(patches), size=BATCH)
        batch = np.concatenate(
            [patches[chosen], background[random.integers(len(background), size=BATCH)]]
        )
        rate = min((update + 1) / 50, 1 - update / updates)
        free, state = _update(free, state, batch, labels[chosen], key, update, rate, count, kinds)
    filters, biases, log_strength = free
    mix, clutter = (_mixture(filters[x], biases[x], log_strength) for x in np.s_[:size, size:])
    return Contrast(mix, clutter, jax.nn.logsumexp(biases[:size]) - jax.nn.logsumexp(biases[size:]))


_ADAM = optax.scale_by_adam(b2=0.99)


@functools.partial(jax.jit, static_argnames=("count", "kinds"))
def _update(
    free: Any,
    state: Any,
    batch: Array,
    labels: Array,
    key: Array,
    update: Array,
    rate: Array,
    count: int,
    kinds: int,
) -> tuple[Any, Any]:
    columns = normalised(batch.astype(free[0].dtype)).reshape(len(batch), -1)
    # Leaving templates out at random keeps all of them in use.
    kept = jax.random.bernoulli(jax.random.fold_in(key, update), 1 - DROPPED, (1, len(free[0])))
    truth = jnp.concatenate([labels, jnp.full_like(labels, kinds)])

    def loss(free: Any) -> Array:
        filters, biases, log_strength = free
        c = contract("ni,ki->nk", columns, normalised(filters).reshape(len(filters), -1))
        terms = jnp.exp(log_strength) * c + biases[None] - jnp.where(kept, 0, 2).astype(c.dtype)
        own, clutter = jnp.split(terms, [kinds * count], 1)
        logits = jax.nn.logsumexp(own.reshape(-1, kinds, count), -1)
        logits = jnp.column_stack([logits, jax.nn.logsumexp(clutter, -1)])
        return optax.softmax_cross_entropy_with_integer_labels(logits, truth).mean()

    steps, state = optimising.steps(_ADAM, jax.grad(loss)(free), state)
    rates = 0.1 * columns.shape[1] ** -0.5, 0.02, 0.01
    filters, biases, log_strength = (
        x - rate * own * step for x, own, step in zip(free, rates, steps, strict=True)
    )
    return (
        normalised(filters),
        biases,
        lax.min(log_strength, jnp.log(STRONGEST).astype(biases.dtype)),
    ), state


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
