"""The tree recursions on ordinary grids, for anyone's emission model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hipjax.batch import to_float
from hipjax.numerics import ceil_div, pad_to
from hipjax.tree import layout, recursions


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


@jax.jit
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
    return forest.by_image(recursions.log_partition(forest.upward()))


@jax.jit
def infer(log_potentials: Sequence[ArrayLike], transitions: Sequence[ArrayLike]) -> Inference:
    """Everything that an E-step needs. The arguments are those of `log_partition`."""
    forest = _Forest(log_potentials, transitions)
    ups = forest.upward()
    downs = recursions.downward(ups, forest.transitions)
    posterior, counts = [], []
    for level, (up, down) in enumerate(zip(ups, downs, strict=True)):
        labels, shape = forest.shapes[level][-1], jnp.shape(transitions[level])
        posterior.append(forest.unpack(down.posterior[:labels], level))
        count = recursions.transition_counts(
            up, down, forest.transitions[level], forest.real(level)
        )
        counts.append(count[: math.prod(shape[:-1]), :labels].reshape(shape))
    return Inference(
        forest.by_image(recursions.log_partition(ups)), tuple(posterior), tuple(counts)
    )


@jax.jit
def most_probable(
    log_potentials: Sequence[ArrayLike], transitions: Sequence[ArrayLike]
) -> tuple[Array, ...]:
    """The jointly most probable labels, `[..., h, w]` on each level."""
    forest = _Forest(log_potentials, transitions)
    real = [forest.real(level) for level in range(len(forest.shapes))]
    labels = recursions.most_probable(forest.log_potentials, forest.transitions, real)
    return tuple(forest.unpack(x[None], level)[..., 0] for level, x in enumerate(labels))


class _Forest:
    """Grids in the layout of the recursions, with all levels padded to one label count."""

    def __init__(self, log_potentials: Sequence[ArrayLike], transitions: Sequence[ArrayLike]):
        grids = [to_float(x) for x in log_potentials]
        self.shapes = [x.shape for x in grids]
        _check(self.shapes, [jnp.shape(x) for x in transitions])
        self.leading, self.sides = self.shapes[0][:-3], layout.sides(len(grids))
        capacity = max(shape[-1] for shape in self.shapes)
        packed = [self.pack(grid, level) for level, grid in enumerate(grids)]
        self.log_potentials = [pad_to(x, (capacity, x.shape[1]), -jnp.inf) for x in packed]
        # Parent labels that do not exist get rows of ones, so that their messages are not zero.
        rows = [recursions.floored(jnp.atleast_2d(x).astype(grids[0].dtype)) for x in transitions]
        self.transitions = jnp.stack([pad_to(x, (capacity, capacity), 1) for x in rows])

    def upward(self) -> list[recursions.Upward]:
        return recursions.upward(self.log_potentials, self.transitions)

    def real(self, level: int) -> Array:
        """Which sites are on the grid, rather than added to complete a tree."""
        return self.pack(jnp.ones((*self.shapes[level][:-1], 1), bool), level)[0]

    def pack(self, grid: Array, level: int) -> Array:
        return layout.pack(grid.reshape(-1, *grid.shape[-3:]), self.sides[level])

    def unpack(self, sites: Array, level: int) -> Array:
        height, width = self.shapes[level][-3:-1]
        grid = layout.unpack(sites, self.sides[level], (height, width))
        return grid.reshape(*self.leading, *grid.shape[1:])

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
