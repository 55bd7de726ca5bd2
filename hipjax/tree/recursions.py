"""Exact inference on a forest of quadtrees: equations 3-8 of Spence, Parra and Sajda.

Levels are `[labels, sites]` in the order of `layout`, finest first. `transitions[l, b, a]` is
Pr(a | parent b) on level `l`. Roots have an imaginary parent whose label is always 0, as in the
paper's footnote, so row 0 of the last transition matrix is their prior.

Messages are scaled probabilities rather than logs: that takes one `exp` a label and makes each
transition a matrix product. It is safe because of `FLOOR`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from hipjax.numerics import contract, divide, pad_to
from hipjax.tree import layout, sweeps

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
    # The result does not depend on the scales, so no gradient needs to pass through them.
    log_scale = lax.stop_gradient(log_potential).max(0)
    # XLA may compute the potentials twice and round them differently. Beyond 1e8 nats that would
    # overflow the exponential, or leave no label at all; otherwise the two limits here do nothing.
    relative = log_potential - jnp.maximum(log_scale, jnp.finfo(log_scale.dtype).min)[None]
    likelihood = jnp.exp(jnp.minimum(relative, 0.5))
    if below is not None:
        likelihood *= below  # (5)
        scale = jnp.maximum(lax.stop_gradient(likelihood).max(0), FLOOR**5)
        likelihood, log_scale = likelihood * (1 / scale)[None], log_scale + jnp.log(scale)
    message = jnp.maximum(contract("ba,an->bn", transition, likelihood), FLOOR / 2)  # (6)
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


def upward(log_potentials: Sequence[Array], transitions: Array) -> list[Upward]:
    return sweeps.ascend(upward_step, jnp.multiply, log_potentials, transitions)


def downward(
    ups: Sequence[Upward], transitions: Array, weights: Array | None = None
) -> list[Downward]:
    """Posteriors, multiplied by each tree's weight if there is one."""
    root = ups[-1].message
    above = pad_to(jnp.ones_like(root[:1]) if weights is None else weights[None], root.shape)
    return sweeps.descend(downward_step, above, ups, transitions)


def log_partition(ups: Sequence[Upward]) -> Float[Array, " trees"]:
    root = jnp.log(ups[-1].message[0])
    return sum((up.log_scale.reshape(-1, len(root)).sum(0) for up in ups), root)


def site_terms(ups: Sequence[Upward], transitions: Array) -> list[Array]:
    """Each site's share of `log_partition`: log p(its subtree) - sum log p(a child's subtree).

    Each subtree is taken alone, under the prior marginal of its top label. So a leaf's term is its
    own marginal log-density, and a term depends on nothing outside the site's block of the image.
    """
    pairs = zip(parent_marginals(transitions), ups, strict=True)
    evidence = [contract("b,bn->n", marginal, up.message) for marginal, up in pairs]
    terms = [up.log_scale + jnp.log(own) for up, own in zip(ups, evidence, strict=True)]
    children = [layout.pool(jnp.log(own), jnp.add) for own in evidence[:-1]]
    return [terms[0], *(term - below for term, below in zip(terms[1:], children, strict=True))]


def parent_marginals(transitions: Array) -> list[Array]:
    """For each level, the prior probabilities of its parents' labels."""
    marginals = [jnp.eye(transitions.shape[1], dtype=transitions.dtype)[0]]
    for transition in transitions[:0:-1]:
        marginals.insert(0, contract("b,ba->a", marginals[0], transition))
    return marginals


def most_probable(
    log_potentials: Sequence[Array], transitions: Array, real: Sequence[Array]
) -> list[Array]:
    """The single most probable labelling, `[sites]` on each level: the Viterbi recursion.

    Sites that are not `real` must be left out by name. In a sum they drop out by themselves, as
    rows of probabilities add to one; in a maximum they would favour parents with a peaked row.
    """

    def best_by_parent(
        below: Array | None, level: tuple[Array, Array], log_transition: Array
    ) -> tuple[Array, Array]:
        own, counted = level
        score = own - _peak(own)[None] + (0 if below is None else below)
        joint = log_transition[:, :, None] + (score - _peak(score)[None])[None]
        return jnp.where(counted[None], joint.max(1), 0), joint.argmax(1).astype(jnp.int32)

    def follow(parent: Array, choices: Array, _: Array) -> tuple[Array, Array]:
        labels = jnp.take_along_axis(choices, parent[None], axis=0)[0]
        return labels, labels

    levels = list(zip(log_potentials, real, strict=True))
    choices = sweeps.ascend(best_by_parent, jnp.add, levels, jnp.log(transitions))
    return sweeps.descend(follow, jnp.zeros_like(choices[-1][0]), choices, transitions)


def floored(transitions: Array, allowed: Array | float = 1.0) -> Array:
    """Rows that sum to one, with at least about `FLOOR` on `allowed` labels and 0 on others."""
    rows = jnp.maximum(divide(transitions, transitions.sum(-1, keepdims=True)), FLOOR) * allowed
    return rows / rows.sum(-1, keepdims=True)


def _peak(log_values: Array) -> Array:
    return jnp.maximum(lax.stop_gradient(log_values).max(0), jnp.finfo(log_values.dtype).min)
