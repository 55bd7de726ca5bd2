"""The levels of a forest, with the coarse ones stacked so that their code is compiled once.

A `scan` or `vmap` over levels needs equal shapes, so each level of the stack is widened to the
finest of them by repeating its sites. Widening all levels to the leaves would cost several times
the real work. So the finest levels, which hold nearly all sites, are peeled off and go through the
same functions at their own size.

A function that is slow to compile runs on slots instead: the peeled levels are cut into pieces as
wide as the last of them, and one `vmap` serves all. That wastes up to a tenth of the work.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from hipjax._core import loops
from hipjax.tree import layout

MOST_PEELED = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiers[Level]:
    """Something for each level, finest first. The leaves of `stacked` have levels first."""

    peeled: list[Level]
    stacked: Level | None


def group(levels: Sequence[Any], together: Callable[[Sequence[Any]], Any]) -> Tiers:
    """Leave the finest levels alone, and put the others `together` if there are several."""
    if len(levels) < 4:
        return Tiers(list(levels), None)
    peeled = min(MOST_PEELED, len(levels) - 2)
    return Tiers(list(levels[:peeled]), together(levels[peeled:]))


def split[Level](parameters: Level) -> Tiers[Level]:
    """From leaves `[levels, ...]`."""
    numbers = group(range(len(jax.tree.leaves(parameters)[0])), lambda rest: slice(rest[0], None))
    return jax.tree.map(lambda tier: jax.tree.map(lambda x: x[tier], parameters), numbers)


def stack[Level](levels: Sequence[Level]) -> Tiers[Level]:
    """From leaves `[..., sites]` on each level."""

    def widened(*xs: Array) -> Array:
        return jnp.stack([_widen(x, 4**n, xs[-1].shape[-1]) for n, x in enumerate(xs)])

    return group(levels, lambda rest: jax.tree.map(widened, *rest))


def unstack(tiers: Tiers[Array]) -> list[Array]:
    """Undo `stack`."""
    stacked = () if tiers.stacked is None else tiers.stacked
    return tiers.peeled + [_narrow(x, 4**n, count_trees(tiers)) for n, x in enumerate(stacked)]


def slots(levels: int) -> list[tuple[int, np.ndarray]]:
    """Each slot's level, and the numbers of the positions within a tree that it holds."""
    counts = [side**2 for side in layout.sides(levels)]
    width = counts[min(MOST_PEELED, levels) - 1]
    return [
        (level, piece)
        for level, count in enumerate(counts)
        for piece in np.arange(count).repeat(max(width // count, 1)).reshape(-1, width)
    ]


def to_slots[Level](parameters: Level) -> Tiers[Level]:
    """From leaves `[levels, ...]`. All slots are stacked, and only `each` takes such tiers."""

    def repeated(x: Array) -> Array:
        counts = np.bincount([level for level, _ in slots(len(x))])[: MOST_PEELED - 1].tolist()
        copies = (lax.broadcast(x[level], (count,)) for level, count in enumerate(counts))
        return jnp.concatenate([*copies, x[len(counts) :]])

    return Tiers([], jax.tree.map(repeated, parameters))


def from_slots[Level](tiers: Tiers[Level], levels: int) -> Tiers[Level]:
    """Tiers of `[..., sites]` as `stack` gives them, if they are slots."""
    if tiers.peeled:
        return tiers
    numbers, pieces = zip(*slots(levels), strict=True)

    def of_level(level: int, x: Array) -> Array:
        first, own = numbers.index(level), len(pieces[0])
        sites = lax.collapse(jnp.moveaxis(x[first : first + numbers.count(level)], 0, -2), -2)
        return _narrow(sites, own // len(set(pieces[first])), x.shape[-1] // own)

    each_level = [
        jax.tree.map(functools.partial(of_level, n), tiers.stacked) for n in range(levels)
    ]
    return stack(each_level)


def each[Result](function: Callable[..., Result], *tiers: Tiers) -> Tiers[Result]:
    """`function` on each level."""
    peeled, stacked = _transposed(tiers)
    return Tiers(
        [function(*level) for level in peeled],
        None if stacked[0] is None else jax.vmap(function)(*stacked),
    )


def join_sums[Result](sums: Tiers[Result]) -> Result:
    """From sums over each level's sites to leaves `[levels, ...]`, with each site counted once."""

    def join(*tiers: Array) -> Array:
        if sums.stacked is None:
            return jnp.stack(tiers)
        *peeled, stacked = tiers
        copies = 4.0 ** np.arange(len(stacked)).reshape(-1, *[1] * (stacked.ndim - 1))
        return jnp.concatenate([jnp.stack(peeled), stacked / copies.astype(stacked.dtype)])

    return jax.tree.map(join, *sums.peeled, *([] if sums.stacked is None else [sums.stacked]))


def by_tree(terms: Tiers[Array]) -> Array:
    """From `[sites]` to each level's sum over each tree, `[levels, trees]`."""
    trees = count_trees(terms)
    return join_sums(each(lambda x: x.reshape(-1, trees).sum(0), terms))


def count_trees(tiers: Tiers) -> int:
    if tiers.stacked is None:
        return jax.tree.leaves(tiers.peeled[-1])[0].shape[-1]
    leaf = jax.tree.leaves(tiers.stacked)[0]
    return leaf.shape[-1] // 4 ** (len(leaf) - 1)


def roots(tiers: Tiers[Array]) -> Array:
    """The last level of `unstack`."""
    return (
        tiers.peeled[-1] if tiers.stacked is None else tiers.stacked[-1, ..., : count_trees(tiers)]
    )


def children(tiers: Tiers[Array], pool: Callable[[Array], Array]) -> Tiers[Array | None]:
    """On each level, what `pool` makes of the one below; None for the leaves."""
    peeled = [None, *map(pool, tiers.peeled[:-1])]
    if tiers.stacked is None:
        return Tiers(peeled, None)
    above = _widen(pool(tiers.stacked[:-1]), 4, count_trees(tiers))
    return Tiers(peeled, jnp.concatenate([pool(tiers.peeled[-1])[None], above]))


def ascend[Result](
    step: Callable[..., tuple[Array, Result]],
    combine: Callable[[Array, Array], Array],
    *tiers: Tiers,
) -> Tiers[Result]:
    """From the leaves up: `message, result = step(children's messages combined, *level)`."""
    (peeled, stacked), trees = _transposed(tiers), count_trees(tiers[0])
    message, results = None, []
    for level in peeled:
        message, result = step(None if message is None else layout.pool(message, combine), *level)
        results.append(result)
    if message is None or stacked[0] is None:
        return Tiers(results, None)

    def body(below: Array, level: PyTree) -> tuple[Array, Result]:
        message, result = step(below, *level)
        return _widen(layout.pool(message, combine), 4, trees), result

    return Tiers(results, loops.scan(body, layout.pool(message, combine), stacked)[1])


def descend[Result](
    step: Callable[..., tuple[Array, Result]], above_roots: Array, *tiers: Tiers
) -> Tiers[Result]:
    """From the roots down: `state, result = step(parent's state, *level)`."""
    (peeled, stacked), trees = _transposed(tiers), above_roots.shape[-1]
    above, scanned = above_roots, None
    results: list[Result] = []

    def body(parents: Array, level: PyTree) -> tuple[Array, Result]:
        return step(layout.inherit(_narrow(parents, 4, trees)), *level)

    if stacked[0] is not None:
        copies = jax.tree.leaves(stacked[0])[0].shape[-1] // trees
        state, scanned = loops.scan(body, _widen(above, copies, trees), stacked, reverse=True)
        above = layout.inherit(state)
    for level in reversed(peeled):
        state, result = step(above, *level)
        above, results = layout.inherit(state), [result, *results]
    return Tiers(results, scanned)


def _transposed(tiers: Sequence[Tiers]) -> tuple[list[tuple], tuple]:
    """The arguments for each peeled level, and those for the stack."""
    return list(zip(*(x.peeled for x in tiers), strict=True)), tuple(x.stacked for x in tiers)


def _widen(x: Array, times: int, trees: int) -> Array:
    copies = jnp.repeat(x.reshape(*x.shape[:-1], -1, 1, trees), times, axis=-2)
    return copies.reshape(*x.shape[:-1], -1)


def _narrow(x: Array, times: int, trees: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, times, trees)[..., 0, :].reshape(*x.shape[:-1], -1)
