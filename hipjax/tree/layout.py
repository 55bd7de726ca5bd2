"""The private array layout of a forest of quadtrees.

A level is `[..., sites]`, where `sites` runs over the positions within a tree and, fastest, over
the trees. Positions are ordered so that the four children of all parents lie in four contiguous
slabs, each in the parents' order. Every step of the recursions is then elementwise on long rows.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.numerics import ceil_div, pad_to


@functools.cache
def positions(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns, in layout order, of the sites of one tree on a level `side` sites wide."""
    if side == 1:
        return np.zeros(1, np.int32), np.zeros(1, np.int32)
    rows, columns = positions(side // 2)
    return (
        np.concatenate([2 * rows + down for down in (0, 0, 1, 1)]),
        np.concatenate([2 * columns + across for across in (0, 1, 0, 1)]),
    )


def sides(levels: int) -> list[int]:
    """The width of one tree on each level, finest first."""
    return [2**height for height in reversed(range(levels))]


def pool(children: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Combine the four children of each parent."""
    a, b, c, d = jnp.split(children, 4, axis=-1)
    return combine(combine(a, b), combine(c, d))


def inherit(parents: Array) -> Array:
    """Give each child its parent's value."""
    return jnp.concatenate([parents] * 4, -1)  # On a CPU, several times as fast as a broadcast.


def pack(grid: Array, side: int) -> Array:
    """`[N, h, w, K]` to `[K, sites]`, completing the trees on the edges with zeros."""
    count, height, width, depth = grid.shape
    down, across = ceil_div(height, side), ceil_div(width, side)
    grid = pad_to(grid, (down * side, across * side, depth))
    trees = grid.reshape(count * down, side, across, side, depth).transpose(4, 1, 3, 0, 2)
    rows, columns = positions(side)
    return trees.reshape(depth, side * side, -1)[:, rows * side + columns].reshape(depth, -1)


def unpack(sites: Array, side: int, shape: tuple[int, ...]) -> Array:
    """`[K, sites]` to `[N, h, w, K]`, for a level whose `shape` is `(h, w)`."""
    (height, width), depth = shape, len(sites)
    down, across = ceil_div(height, side), ceil_div(width, side)
    rows, columns = positions(side)
    trees = sites.reshape(depth, side * side, -1)[:, np.argsort(rows * side + columns)]
    grid = trees.reshape(depth, side, side, -1, across).transpose(3, 1, 4, 2, 0)
    return grid.reshape(-1, down * side, across * side, depth)[:, :height, :width]
