"""SOAP (Vyas and others, 2024): Adam in the eigenvectors of each weight matrix's gradients.

A small network's inputs are strongly correlated, and so are its outputs' errors. Turned into these
coordinates, they no longer hold Adam back.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import PyTree

from hipjax._core.numerics import contract, divide

FIRST, PERIOD = 10, 50
"""The eigenvectors are first found after so many updates, and then renewed this often."""

LONGEST = 256
"""A longer side of a matrix is not turned, since its eigenvectors would cost too much."""

MEMORY = 0.99

type Sides = tuple[Array | None, Array | None]
"""Square matrices for the rows and for the columns."""


class State(NamedTuple):
    """Adam's, in turned coordinates; and each matrix's running Gram matrices and eigenvectors."""

    adam: optax.ScaleByAdamState
    grams: list[Sides]
    bases: list[Sides]


def scale_by_soap() -> optax.GradientTransformation:
    """For a list of stacks of matrices, `[stack, rows, columns]`."""
    # With a smaller `eps`, rounding errors would drive the directions that have no gradient.
    adam = optax.scale_by_adam(b2=MEMORY, eps=1e-7)

    def init(matrices: PyTree) -> PyTree:
        bases = [(_identity(x, 1), _identity(x, 2)) for x in matrices]
        return State(adam.init(matrices), jax.tree.map(jnp.zeros_like, bases), bases)

    def update(gradients: PyTree, state: PyTree, _: PyTree = None) -> PyTree:
        steps, moments = adam.update(_turned(gradients, state.bases), state.adam)
        steps = _turned(steps, jax.tree.map(jnp.matrix_transpose, state.bases))
        grams = [_accumulated(*x) for x in zip(state.grams, gradients, strict=True)]
        state = State(moments, grams, state.bases)
        return steps, lax.cond(state.adam.count % PERIOD == FIRST, _renewed, lambda x: x, state)

    return optax.GradientTransformation(init, update)


def _renewed(state: State) -> State:
    """With today's eigenvectors, and Adam's moments carried over to them."""
    bases = jax.tree.map(lambda gram: jnp.linalg.eigh(gram)[1], state.grams)
    changes = jax.tree.map(lambda old, new: contract("lia,lib->lab", old, new), state.bases, bases)
    means, old = _turned(state.adam.mu, changes), state.adam.nu
    squares = list(map(_mean_squares, old, means, state.grams, bases, strict=True))
    return State(state.adam._replace(mu=means, nu=squares), state.grams, bases)


def _mean_squares(old: Array, mean: Array, grams: Sides, bases: Sides) -> Array:
    """From their sums over rows and columns, as in Adafactor, but at least the squared mean.

    Turning the old ones would leak those of steep directions into gentle ones, and stall these.
    """
    if not jax.tree.leaves(grams):
        return old

    def sums(axis: int, gram: Array | None, basis: Array | None) -> Array:
        if gram is None or basis is None:
            return old.sum(axis)
        return abs(contract("lia,lij,lja->la", basis, gram, basis))

    rows, columns = map(sums, (2, 1), grams, bases, strict=True)
    shares = divide(columns, columns.sum(1, keepdims=True))
    return jnp.maximum(rows[:, :, None] * shares[:, None], mean * mean)


def _turned(matrices: PyTree, bases: list[Sides]) -> list[Array]:
    def one(x: Array, sides: Sides) -> Array:
        x = x if sides[0] is None else contract("lia,lij->laj", sides[0], x)
        return x if sides[1] is None else contract("laj,ljb->lab", x, sides[1])

    return [one(*x) for x in zip(matrices, bases, strict=True)]


def _accumulated(grams: Sides, gradient: Array) -> Sides:
    scaled = (1 - MEMORY) * gradient
    rows, columns = (
        None if old is None else MEMORY * old + contract(subscripts, gradient, scaled)
        for old, subscripts in zip(grams, ("lij,lkj->lik", "lij,lik->ljk"), strict=True)
    )
    return rows, columns


def _identity(like: Array, axis: int) -> Array | None:
    if not 1 < (side := like.shape[axis]) <= LONGEST:
        return None
    return jnp.broadcast_to(jnp.eye(side, dtype=like.dtype), (len(like), side, side))
