"""The border between the host and compiled code. Only code at that border may ask about tracing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core import devices, loops, programs


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static[Tree]:
    """A hashable value among arrays, which is known when compiling."""

    value: Tree


def program[Tree](
    *static: int, donate: int | None = None, brief: Callable[..., bool] | None = None
) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
    """`jax.jit` whose compilations are held in a bounded cache, and which takes sharded arrays.

    `static` has the places of static arguments, which must come by position. `brief` says of the
    arguments whether the call does so little that optimising its code would not pay.
    """

    def decorate(function: Callable[..., Tree]) -> Callable[..., Tree]:
        def jitted(donated: int | None, is_brief: bool) -> Callable[..., Tree]:
            return jax.jit(
                devices.automatic(function),
                static_argnums=static,
                donate_argnums=donated,
                compiler_options={"xla_backend_optimization_level": 0} if is_brief else None,
            )

        @functools.wraps(function)
        def call(*arguments: PyTree, **keywords: PyTree) -> PyTree:
            leaves, structure = jax.tree.flatten((arguments, keywords))
            arrays = [(x.shape, x.dtype) for x in leaves if isinstance(x, Array | np.ndarray)]
            # Under `vmap`, a constant is too small to hold the batch of results.
            fits = donate is not None and is_tracer(arguments[donate]) == any(
                map(is_tracer, leaves)
            )
            # Only the outermost `jit` may have compiler options.
            is_brief = brief is not None and brief(*arguments, **keywords)
            is_brief = is_brief and jax.default_backend() == "cpu" and not is_traced(leaves)
            signature = (structure, fits, is_brief, *arrays, *(arguments[n] for n in static))
            make = functools.partial(jitted, donate if fits else None, is_brief)
            return programs.run(function, signature, make, arguments, keywords)

        return call

    return decorate


def is_tracer(x: object) -> bool:
    return isinstance(x, Array) and not hasattr(x, "sharding")


def is_traced(*trees: PyTree) -> bool:
    """Whether a JAX transformation is following these, or `jit` is following everything."""
    return any(map(is_tracer, jax.tree.leaves((trees, _zero()))))


def concrete(x: object) -> np.ndarray | None:
    """The values of something small, for a check; None while they are being traced."""
    return None if any(map(is_tracer, jax.tree.leaves(x))) else np.asarray(x)


def loop[Tree](body: Callable[[Tree, Any], Tree], state: Tree, items: PyTree) -> Tree:
    """`state = body(state, item)` along the first axis of `items`.

    Under `jit` this is a scan. Outside, it is a Python loop, so that a slow-compiling function of
    fixed shapes in `body` is not compiled again for each shape of `state`.
    """
    if is_traced():
        return loops.scan(lambda state, item: (body(state, item), None), state, items)[0]
    leaves = jax.tree.leaves(items)
    # NumPy's items cost no compilation, and those on a device only one.
    item = _item if all(isinstance(x, np.ndarray) for x in leaves) else _item_on_device
    for index in range(len(leaves[0])):
        state = body(state, item(items, index))
    return state


def each[Tree](function: Callable[[Array], Tree], items: Array) -> Tree:
    """`lax.map`, as a Python loop outside `jit`, for the same reason as `loop`."""
    if is_traced():
        return jax.lax.map(function, items)
    return jax.tree.map(lambda *parts: jnp.stack(parts), *map(function, items))


def _item[Tree](items: Tree, index: int) -> Tree:
    return jax.tree.map(lambda x: x[index], items)


_item_on_device = program()(_item)
_zero = jax.jit(lambda: 0)
