"""Work in chunks that suit the back end, also under a user's own `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree

from hipjax._core import loops
from hipjax._core.numerics import add, ceil_div

CPU_CHUNK = 2**20
"""Floats in a chunk's largest array on a CPU, where intermediates should stay in cache."""

ACCELERATOR_CHUNK = 2**27
"""The same elsewhere. There, launches are dear, and chunks serve only to bound memory."""


def by_backend[Result](
    run: Callable[[int, int], Result], items: int, floats_per_item: int
) -> Result:
    """Call `run(chunks, items_per_chunk)` with a split that suits the platform compiled for."""
    cpu, other = (_split(items, size // floats_per_item) for size in (CPU_CHUNK, ACCELERATOR_CHUNK))
    if cpu == other:
        return run(*cpu)
    return lax.platform_dependent(cpu=lambda: run(*cpu), default=lambda: run(*other))


def _split(items: int, limit: int) -> tuple[int, int]:
    if items <= 1.5 * limit:  # One chunk needs no loop, and compiles sooner.
        return 1, items
    chunks = ceil_div(items, 2 ** (max(limit, 1).bit_length() - 1))
    size = ceil_div(items, chunks)
    return chunks, size if size < 8 else 8 * ceil_div(size, 8)  # Whole SIMD vectors.


def folding_vmap[Result](function: Callable[[Any, Any], Result]) -> Callable[[Any, Any], Result]:
    """Make `vmap` over the data of `function(model, data)` lengthen the batch instead.

    A plain `vmap` would multiply the size of every chunk by that of the mapped axis. All leaves of
    the data and of the result must have the batch as their first axis.
    """
    function = jax.jit(functools.partial(any_count, function))  # So that it is traced once.
    folded = custom_vmap(function)

    @folded.def_vmap
    def _(size: int, mapped: list[PyTree], model: PyTree, data: PyTree) -> tuple[PyTree, PyTree]:
        if any(jax.tree.leaves(mapped[0])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            result = jax.vmap(function, axes)(model, data)
        else:
            each = jax.tree.leaves(data)[0].shape[int(jax.tree.leaves(mapped[1])[0])]
            data = jax.tree.map(functools.partial(_fold, size), mapped[1], data)
            result = jax.tree.map(
                lambda x: x.reshape(size, each, *x.shape[1:]), folded(model, data)
            )
        return result, jax.tree.map(lambda _: True, result)

    # `custom_vmap` has no reverse-mode derivative, so derivatives get a rule of their own.
    differentiable = jax.custom_jvp(lambda model, data: folded(model, data))
    differentiable.defjvp(functools.partial(_jvp, function), symbolic_zeros=True)
    return differentiable


def any_count[Result](
    function: Callable[[Any, Any], Result], model: PyTree, data: PyTree
) -> Result:
    """`function`, also on a batch that is empty or whose length is symbolic, as in an export."""
    count = jax.tree.leaves(data)[0].shape[0]
    if not jax.export.is_symbolic_dim(count) and count:
        return function(model, data)
    found = lax.map(lambda one: function(model, one), jax.tree.map(lambda x: x[:, None], data))
    return jax.tree.map(lambda x: x[:, 0], found)


def any_sum[Result](function: Callable[[Any, Any], Result], model: PyTree, data: PyTree) -> Result:
    """`any_count` for a function that sums over the batch."""
    found = any_count(lambda *x: jax.tree.map(lambda y: y[None], function(*x)), model, data)
    return jax.tree.map(lambda x: x.sum(0, x.dtype), found)


def _fold(size: int, is_mapped: bool, x: jax.Array) -> jax.Array:
    x = x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
    return x.reshape(size * x.shape[1], *x.shape[2:])


def _jvp(function: Callable[..., Any], primals: PyTree, tangents: PyTree) -> PyTree:
    """`jax.jvp`, sparing the work for leaves that are not being differentiated."""
    leaves = jax.tree.leaves(tangents)
    moving = {i: t for i, t in enumerate(leaves) if not isinstance(t, SymbolicZero)}
    places = list(moving)  # The closures below outlive this trace, and must not hold its tangents.

    def restricted(*point: PyTree) -> tuple[Callable[..., Any], dict[int, jax.Array]]:
        fixed, structure = jax.tree.flatten(point)

        def of_moving(values: dict[int, jax.Array]) -> PyTree:
            moved = [values.get(i, x) for i, x in enumerate(fixed)]
            return function(*jax.tree.unflatten(structure, moved))

        return of_moving, {i: fixed[i] for i in places}

    only_data = min(places) >= len(jax.tree.leaves(primals[0]))
    if not only_data or getattr(jax.eval_shape(function, *primals), "ndim", None) != 1:
        of_moving, values = restricted(*primals)
        return jax.jvp(of_moving, (values,), (moving,))

    # The gradient of each item's number by its own data is one more function of the batch. Folding
    # that keeps `vmap(grad(...))` and `grad(vmap(...))` in chunks as well.
    def with_gradient(model: PyTree, data: PyTree) -> tuple[jax.Array, Any]:
        result, pull_back = jax.vjp(*restricted(model, data))
        return result, pull_back(jnp.ones_like(result))[0]

    result, gradient = folding_vmap(with_gradient)(*primals)
    terms = [(gradient[i] * t).sum(tuple(range(1, t.ndim))) for i, t in moving.items()]
    return result, sum(terms[1:], terms[0]).astype(result.dtype)


def scan(function: Callable[..., Any], shared: PyTree, inputs: PyTree, needed: PyTree) -> PyTree:
    """Run `function(shared, *chunk)` on each chunk, or take zeros where it is not `needed`.

    Returns the sum of its first result, and the stack of its second.
    """
    first = jax.tree.map(lambda x: x[0], inputs)
    if len(jax.tree.leaves(inputs)[0]) == 1:
        totals, by_site = function(shared, *first)
        return totals, jax.tree.map(lambda x: x[None], by_site)
    # Recomputing a chunk in the backward pass keeps a gradient's memory that of one chunk.
    function = jax.jit(jax.checkpoint(function, prevent_cse=False))
    shapes = jax.eval_shape(function, shared, *first)
    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    nothing = loops.varying_like(nothing, function, shared, *first)

    def body(totals: PyTree, chunk: PyTree) -> tuple[PyTree, PyTree]:
        arguments, is_needed = chunk
        if is_needed is None:
            more, by_site = function(shared, *arguments)
        else:
            more, by_site = lax.cond(is_needed, function, lambda *_: nothing, shared, *arguments)
        return add(totals, more), by_site

    return loops.scan(body, nothing[0], (inputs, needed))


def map_items(
    function: Callable[..., tuple[PyTree, PyTree]],
    arrays: PyTree,
    floats_per_item: int,
    least: int = 64,
    needed: PyTree = None,
) -> tuple[PyTree, PyTree]:
    """Run `totals, by_item = function(*arrays)` on chunks of the arrays' first axis.

    Returns the sum of `totals`, and `by_item` joined on its first axis. The last chunk is padded
    with zeros. A chunk may always hold `least` items, since matrix products need some width. One
    with no item that is `needed` gives zeros.
    """
    count = len(jax.tree.leaves(arrays)[0])

    def run(chunks: int, size: int) -> tuple[PyTree, PyTree]:
        def split(x: jax.Array) -> jax.Array:
            widths = [(0, chunks * size - count)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(x, widths).reshape(chunks, size, *x.shape[1:])

        parts = jax.tree.map(split, arrays)
        some = None if needed is None else split(needed).any(1)
        totals, by_item = scan(lambda _, *chunk: function(*chunk), None, parts, some)
        return totals, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], by_item)

    return by_backend(run, count, min(floats_per_item, CPU_CHUNK // least))
