"""The tree recursions on ordinary grids, for anyone's emission model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax._core.compiling import program
from hipjax._core.numerics import ceil_div, pad_to, to_float
from hipjax.tree import layout, recursions, tiers
from hipjax.tree.tiers import Tiers


class Inference(NamedTuple):
    """The result of `infer`.

    Attributes:
        log_partition: `[...]`, as from `log_partition`.
        posterior: Pr(label | data) at each site, shaped like the log-potentials.
        transition_counts: expected counts over all sites and images, shaped like the transitions.
    """

    log_partition: Array
    posterior: tuple[Array, ...]
    transition_counts: tuple[Array, ...]


@program()
def log_partition(log_potentials: Sequence[ArrayLike], transitions: Sequence[ArrayLike]) -> Array:
    """The log of the sum, over all labellings, of their probability times their potentials.

    Args:
        log_potentials: `[..., h, w, labels]` for each level, finest first. Each level is half the
            size of the one before, rounded up. Label counts may differ. Zeros mean no evidence,
            and `-inf` rules a label out.
        transitions: for each level, probabilities `[parent labels, labels]`; for the last, the
            roots' prior `[labels]`. Rows are normalised and raised to at least `FLOOR`.

    Returns:
        `[...]`. With log-densities as potentials, this is the log-density of the data.
    """
    forest = _Forest(log_potentials, transitions)
    return forest.by_image(recursions.log_partition(forest.log_potentials, forest.transitions))


@program()
def infer(log_potentials: Sequence[ArrayLike], transitions: Sequence[ArrayLike]) -> Inference:
    """Everything that an E-step needs. The arguments are those of `log_partition`."""
    forest = _Forest(log_potentials, transitions)
    ups = recursions.upward(forest.log_potentials, forest.transitions)
    downs = recursions.downward(ups, forest.transitions)
    padded = tiers.each(recursions.transition_counts, ups, downs, forest.transitions, forest.real)
    counts = tuple(
        count[: math.prod(shape[:-1]), : shape[-1]].reshape(shape)
        for count, shape in zip(tiers.join_sums(padded), map(jnp.shape, transitions), strict=True)
    )
    posterior = forest.unpack(tiers.each(lambda down: down.posterior, downs))
    return Inference(forest.by_image(recursions.evidence(ups)), posterior, counts)


@program()
def most_probable(
    log_potentials: Sequence[ArrayLike], transitions: Sequence[ArrayLike]
) -> tuple[Array, ...]:
    """The jointly most probable labels, `[..., h, w]` on each level."""
    forest = _Forest(log_potentials, transitions)
    labels = recursions.most_probable(forest.log_potentials, forest.transitions, forest.real)
    return tuple(grid[..., 0] for grid in forest.unpack(tiers.each(lambda x: x[None], labels)))


@program()
def site_terms(
    log_potentials: Sequence[ArrayLike], transitions: Sequence[ArrayLike]
) -> tuple[Array, ...]:
    """Each site's share of `log_partition`, `[..., h, w]` on each level.

    A leaf's is its own marginal log-density. A parent's is what its subtree has beyond its
    children's.
    """
    forest = _Forest(log_potentials, transitions)
    ups = recursions.upward(forest.log_potentials, forest.transitions)
    terms = recursions.site_terms(ups, tiers.split(recursions.parent_marginals(forest.table)))
    return tuple(grid[..., 0] for grid in forest.unpack(tiers.each(lambda x: x[None], terms)))


class _Forest:
    """Grids in the layout of the recursions, with all levels padded to one label count."""

    def __init__(self, log_potentials: Sequence[ArrayLike], transitions: Sequence[ArrayLike]):
        grids = [to_float(x) for x in log_potentials]
        self.shapes = [x.shape for x in grids]
        _check(self.shapes, [jnp.shape(x) for x in transitions])
        self.leading, self.sides = self.shapes[0][:-3], layout.sides(len(grids))
        capacity = max(shape[-1] for shape in self.shapes)
        self.log_potentials = self.pack([pad_to(x, (capacity,), -jnp.inf) for x in grids])
        # Parent labels that do not exist repeat a row, so that their messages are not zero.
        rows = [recursions.floored(jnp.atleast_2d(x).astype(grids[0].dtype)) for x in transitions]
        squares = [pad_to(x, (capacity,))[np.arange(capacity) % len(x)] for x in rows]
        self.table = jnp.stack(squares)
        self.transitions = tiers.split(self.table)
        # Other sites are added to complete the trees on the edges.
        on_grid = self.pack([jnp.ones((*shape[:-1], 1), bool) for shape in self.shapes])
        self.real = tiers.each(lambda x: x[0], on_grid)

    def pack(self, grids: Sequence[Array]) -> Tiers[Array]:
        pairs = zip(grids, self.sides, strict=True)
        return tiers.stack([layout.pack(x.reshape(-1, *x.shape[-3:]), side) for x, side in pairs])

    def unpack(self, levels: Tiers[Array]) -> tuple[Array, ...]:
        def grid(sites: Array, side: int, shape: tuple[int, ...]) -> Array:
            return layout.unpack(sites[: shape[-1]], side, shape[-3:-1]).reshape(*shape[:-1], -1)

        return tuple(map(grid, tiers.unstack(levels), self.sides, self.shapes, strict=True))

    def by_image(self, by_tree: Array) -> Array:
        return by_tree.reshape(*self.leading, -1).sum(-1)


def _check(shapes: list[tuple[int, ...]], transitions: list[tuple[int, ...]]) -> None:
    if not shapes or min(map(len, shapes)) < 3:
        raise ValueError(f"log_potentials: expected [..., h, w, labels] a level, got {shapes}")
    *leading, height, width, _ = shapes[0]
    for level, shape in enumerate(shapes):
        grid = (*leading, ceil_div(height, 2**level), ceil_div(width, 2**level), shape[-1])
        if shape != grid:
            raise ValueError(f"log_potentials[{level}]: expected shape {grid}, got {shape}")
    labels = [shape[-1] for shape in shapes]
    expected = [*zip(labels[1:], labels[:-1], strict=True), (labels[-1],)]
    if transitions != expected:
        raise ValueError(f"transitions: expected shapes {expected}, got {transitions}")
