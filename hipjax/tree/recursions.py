"""Exact inference on a forest of quadtrees: equations 3-8 of Spence, Parra and Sajda.

Levels are `[labels, sites]` in the order of `layout`, grouped in `tiers`. `transition[b, a]` is
Pr(a | parent b). Roots have an imaginary parent whose label is always 0, as in the
paper's footnote, so row 0 of the last transition matrix is their prior.

Messages are scaled probabilities rather than logs: that takes one `exp` a label and makes each
transition a matrix product. It is safe because of `FLOOR`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from hipjax._core.numerics import contract, divide, exp, pad_to
from hipjax.tree import layout, tiers
from hipjax.tree.tiers import Tiers

FLOOR = 1e-6
"""The least transition probability, and part of the model.

It keeps every message above 1e-6 and the product of four above 1e-24, so what float32 loses to
underflow is at most 1e-8 of the result, and equation 8 never divides by zero.
"""


class Upward(NamedTuple):
    """One level of the upward pass. Both arrays are divided by all scales in the site's subtree."""

    likelihood: Float[Array, "labels sites"]  # u
    message: Float[Array, "labels sites"]  # u-tilde, indexed by the parent's label
    log_scale: Float[Array, " sites"]


class Downward(NamedTuple):
    """One level of the downward pass."""

    posterior: Float[Array, "labels sites"]  # u d / Pr(I)
    incoming: Float[Array, "labels sites"]  # d-tilde / Pr(I), indexed by the parent's label


def upward_step(
    below: Array | None, log_potential: Array, transition: Array
) -> tuple[Array, Upward]:
    # Under a derivative, XLA would otherwise work the potentials out inside a slow reduction.
    log_potential = lax.optimization_barrier(log_potential)
    # The result does not depend on the scales, so no gradient needs to pass through them.
    log_scale = _largest(log_potential)
    # XLA may compute the potentials twice and round them differently. Beyond 1e8 nats that would
    # overflow the exponential, or leave no label at all; otherwise the two limits here do nothing.
    relative = log_potential - jnp.maximum(log_scale, jnp.finfo(log_scale.dtype).min)[None]
    likelihood = exp(jnp.minimum(relative, 0.5))
    if below is not None:
        likelihood *= below  # (5)
    message = contract("ba,an->bn", transition, likelihood)  # (6)
    if below is not None:
        scale = jnp.maximum(_largest(message), FLOOR**6)
        likelihood, message = (x * (1 / scale)[None] for x in (likelihood, message))
        log_scale += jnp.log(scale)
    message = jnp.maximum(message, FLOOR / 2)
    return message, Upward(likelihood, message, log_scale)


def downward_step(parent: Array, up: Upward, transition: Array) -> tuple[Array, Downward]:
    incoming = parent / up.message  # (8)
    posterior = up.likelihood * contract("ba,bn->an", transition, incoming)  # (7), (4)
    return posterior, Downward(posterior, incoming)


def transition_counts(
    up: Upward, down: Downward, transition: Array, counted: Array | None
) -> Array:
    """Equation 3 summed over the `counted` sites (all, if None): the counts of equation 13."""
    incoming = down.incoming if counted is None else jnp.where(counted[None], down.incoming, 0)
    return transition * contract("bn,an->ba", incoming, up.likelihood)


def upward(log_potentials: Tiers[Array], transitions: Tiers[Array]) -> Tiers[Upward]:
    return tiers.ascend(upward_step, jnp.multiply, log_potentials, transitions)


def downward(
    ups: Tiers[Upward], transitions: Tiers[Array], weights: Array | None = None
) -> Tiers[Downward]:
    """Posteriors, multiplied by each tree's weight if there is one."""
    root = tiers.roots(tiers.each(lambda up: up.message, ups))
    above = pad_to(jnp.ones_like(root[:1]) if weights is None else weights[None], root.shape)
    return tiers.descend(downward_step, above, ups, transitions)


def evidence(ups: Tiers[Upward]) -> Float[Array, " trees"]:
    """The log of each tree's sum over labellings."""
    root = tiers.roots(tiers.each(lambda up: up.message[0], ups))
    return jnp.log(root) + tiers.by_tree(tiers.each(lambda up: up.log_scale, ups)).sum(0)


@jax.custom_jvp
def log_partition(log_potentials: Tiers[Array], transitions: Tiers[Array]) -> Array:
    """`evidence`, with the downward pass for its derivative, which costs less than autodiff's."""
    return evidence(upward(log_potentials, transitions))


@log_partition.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The change in each message's log, passed up the tree. Its transpose is `downward`."""

    def step(below: Array | None, up: Upward, table: Array, own: Array, moved: Array) -> Any:
        weighted = up.likelihood * (own if below is None else own + below)
        by_table = contract("ba,an->bn", moved, up.likelihood)
        change = (contract("ba,an->bn", table, weighted) + by_table) / up.message
        return change, change[0]

    ups = upward(*primals)
    return evidence(ups), tiers.roots(tiers.ascend(step, jnp.add, ups, primals[1], *tangents))


def site_terms(ups: Tiers[Upward], parents: Tiers[Array]) -> Tiers[Array]:
    """Each site's share of `evidence`: log p(its subtree) - sum log p(a child's subtree).

    Each subtree is taken alone, under its level's `parent_marginals`. So a leaf's term is its own
    marginal log-density, and a term depends on nothing outside the site's block of the image.
    """
    own = tiers.each(lambda up, p: jnp.log(contract("b,bn->n", p, up.message)), ups, parents)
    return tiers.each(
        lambda up, own, below: up.log_scale + own - (0 if below is None else below),
        ups,
        own,
        tiers.children(own, lambda x: layout.pool(x, jnp.add)),
    )


def parent_marginals(transitions: Float[Array, "levels labels labels"]) -> Array:
    """For each level, the prior probabilities of its parents' labels."""
    marginals = [jnp.eye(transitions.shape[1], dtype=transitions.dtype)[0]]
    for transition in transitions[:0:-1]:
        marginals.insert(0, contract("b,ba->a", marginals[0], transition))
    return jnp.stack(marginals)


def most_probable(
    log_potentials: Tiers[Array], transitions: Tiers[Array], real: Tiers[Array]
) -> Tiers[Array]:
    """The single most probable labelling, `[sites]` on each level: the Viterbi recursion.

    Sites that are not `real` must be left out by name. In a sum they drop out by themselves, as
    rows of probabilities add to one; in a maximum they would favour parents with a peaked row.
    """

    def best_by_parent(
        below: Array | None, own: Array, transition: Array, counted: Array
    ) -> tuple[Array, Array]:
        score = own - _peak(own)[None] + (0 if below is None else below)
        score -= _peak(score)[None]
        best = (jnp.log(transition)[:, :, None] + score[None]).max(1)
        return jnp.where(counted[None], best, 0), score

    # Choosing only for the parent's actual label spares an arg-max for each of the others.
    def follow(parent: Array, score: Array, transition: Array) -> tuple[Array, Array]:
        labels = (jnp.log(transition)[parent].T + score).argmax(0).astype(jnp.int32)
        return labels, labels

    scores = tiers.ascend(best_by_parent, jnp.add, log_potentials, transitions, real)
    above = jnp.zeros(tiers.count_trees(scores), jnp.int32)
    return tiers.descend(follow, above, scores, transitions)


def floored(transitions: Array, allowed: Array | float = 1.0) -> Array:
    """Rows that sum to one, with at least about `FLOOR` on `allowed` labels and 0 on others."""
    rows = jnp.maximum(divide(transitions, transitions.sum(-1, keepdims=True)), FLOOR) * allowed
    return rows / rows.sum(-1, keepdims=True)


def _largest(x: Array) -> Array:
    """Over the labels. A few are faster taken one by one, since that fuses on a CPU."""
    x = lax.stop_gradient(x)
    return functools.reduce(jnp.maximum, x) if len(x) <= 4 else x.max(0)


def _peak(log_values: Array) -> Array:
    return jnp.maximum(_largest(log_values), jnp.finfo(log_values.dtype).min)
