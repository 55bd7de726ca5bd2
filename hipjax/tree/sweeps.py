"""Run one step function up or down the levels of a forest, under `lax.scan`.

A scan needs equal shapes, so every scanned level is widened to the finest of them by repeating its
sites. Widening all levels to the leaves would cost several times the real work; so the finest
levels, which hold nearly all sites, are peeled off and go through the same step at their own size.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from hipjax.tree import layout

Result = TypeVar("Result")

PEELED = 3


def ascend(
    step: Callable[[Array | None, Any, Array], tuple[Array, Result]],
    combine: Callable[[Array, Array], Array],
    levels: Sequence[Any],
    transitions: Array,
) -> list[Result]:
    """From the leaves up: `message, result = step(messages combined, level, transition)`."""
    peeled, trees = _peeled(len(levels)), jax.tree.leaves(levels[-1])[0].shape[-1]
    below, results = None, []
    for index in range(peeled):
        message, result = step(below, levels[index], transitions[index])
        below = layout.pool(message, combine) if index + 1 < len(levels) else None
        results.append(result)
    if below is None:
        return results

    def body(below: Array, inputs: tuple[Any, Array]) -> tuple[Array, Result]:
        message, result = step(below, *inputs)
        return _widen(layout.pool(message, combine), 4, trees), result

    _, stacked = lax.scan(body, below, (_stack(levels[peeled:], trees), transitions[peeled:]))
    return results + _unstack(stacked, len(levels) - peeled, trees)


def descend(
    step: Callable[[Array, Any, Array], tuple[Array, Result]],
    above_roots: Array,
    levels: Sequence[Any],
    transitions: Array,
) -> list[Result]:
    """From the roots down: `state, result = step(parent's state, level, transition)`."""
    peeled, trees = _peeled(len(levels)), above_roots.shape[-1]
    above, results = above_roots, []

    def body(above: Array, inputs: tuple[Any, Array]) -> tuple[Array, Any]:
        state, result = step(above, *inputs)
        return layout.inherit(_narrow(state, 4, trees)), (state, result)

    if scanned := len(levels) - peeled:
        inputs = (_stack(levels[peeled:], trees), transitions[peeled:])
        start = _widen(above, 4 ** (scanned - 1), trees)
        _, (states, stacked) = lax.scan(body, start, inputs, reverse=True)
        above, results = layout.inherit(states[0]), _unstack(stacked, scanned, trees)
    for index in reversed(range(peeled)):
        state, result = step(above, levels[index], transitions[index])
        above, results = layout.inherit(state), [result, *results]
    return results


def _peeled(levels: int) -> int:
    """The leaves are always peeled, and a scan is worth having from two levels on."""
    return levels if levels < 3 else min(PEELED, levels - 2)


def _stack(levels: Sequence[Any], trees: int) -> Any:
    def stack(*arrays: Array) -> Array:
        return jnp.stack([_widen(x, 4**height, trees) for height, x in enumerate(arrays)])

    return jax.tree.map(stack, *levels)


def _unstack(stacked: Any, count: int, trees: int) -> list[Any]:
    def level(height: int) -> Any:
        return jax.tree.map(lambda x: _narrow(x[height], 4**height, trees), stacked)

    return [level(height) for height in range(count)]


def _widen(x: Array, times: int, trees: int) -> Array:
    copies = jnp.repeat(x.reshape(*x.shape[:-1], -1, 1, trees), times, axis=-2)
    return copies.reshape(*x.shape[:-1], -1)


def _narrow(x: Array, times: int, trees: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, times, trees)[..., 0, :].reshape(*x.shape[:-1], -1)
