"""JAX's loops, such that they also work under a user's `shard_map`.

There, a value's type says whether it differs between devices. A state that starts as a constant
does not, and JAX refuses a loop whose body changes that.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import PyTree


def scan[Tree, Result](
    body: Callable[[Tree, Any], tuple[Tree, Result]],
    state: Tree,
    items: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Tree, Result]:
    def once(state: Tree) -> Tree:
        return body(state, jax.tree.map(lambda x: lax.full_like(x, 0, shape=x.shape[1:]), items))[0]

    return lax.scan(body, _settled(once, state), items, length, reverse)


def fori_loop[Tree](count: int | Array, body: Callable[[Array, Tree], Tree], state: Tree) -> Tree:
    return lax.fori_loop(0, count, body, _settled(lambda x: body(lax.full((), 0), x), state))


def while_loop[Tree](
    goes_on: Callable[[Tree], Array], body: Callable[[Tree], Tree], state: Tree
) -> Tree:
    return lax.while_loop(goes_on, body, _settled(body, state))


def conjugate_gradients(
    product: Callable[[Array], Array], target: Array, tolerance: float, most: int
) -> Array:
    """The `x` for which the symmetric, positive definite `product(x)` is `target`."""
    # JAX 0.12 fails if the solver holds anything that is the same on all devices. Linearising
    # computes such things beforehand, and marks them as differing.
    if jax.sharding.get_abstract_mesh().manual_axes:
        product = jax.linearize(product, target)[1]
    zero = lax.full_like(target, 0, shape=())
    return cg(product, target, tol=tolerance, atol=zero, maxiter=most)[0]


def varying_like[Tree](tree: Tree, function: Callable[..., Tree], *arguments: PyTree) -> Tree:
    """`tree`, marked as differing between devices wherever the function's result would."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    results = jax.make_jaxpr(lambda: function(*arguments))().out_avals
    axes = (_varying(y) - _varying(jax.typeof(x)) for x, y in zip(leaves, results, strict=True))
    cast = (lax.pcast(x, tuple(new), to="varying") for x, new in zip(leaves, axes, strict=True))
    return jax.tree.unflatten(structure, list(cast))


def _settled[Tree](step: Callable[[Tree], Tree], state: Tree) -> Tree:
    while True:
        state, before = varying_like(state, step, state), state
        if state is before or _types(state) == _types(before):
            return state


def _types(tree: PyTree) -> list[frozenset[str]]:
    return [_varying(jax.typeof(x)) for x in jax.tree.leaves(tree)]


def _varying(kind: Any) -> frozenset[str]:
    return kind.manual_axis_type.varying
