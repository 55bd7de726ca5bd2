"""Branches: parts of trees that have about as many sites on every level.

Three quarters of a tree's sites are leaves, so mini-batches of whole trees starve the coarse
levels, on which the look of a sample depends. A branch is the path from a root down to one parent
of leaves, the siblings of each site on that path, and the leaves under the last four. Its
likelihood is the tree's with the other subtrees left out. A root's siblings are other roots.

Sites lie in equal slots of `[4 siblings, branches]`, the one on the path first: four slots for the
leaves and one for each other level. So one `vmap` serves all levels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core import loops
from hipjax._core.compiling import program
from hipjax._core.numerics import ceil_div, contract, pad_to
from hipjax.hip import context, forest, likelihood
from hipjax.hip.analysis import Analysis
from hipjax.hip.fit.pools import Pool
from hipjax.hip.forest import Sites
from hipjax.hip.model import Model
from hipjax.tree import layout, recursions

BATCH, BATCHES = 64, 25
"""Branches in a mini-batch, and mini-batches that are drawn at once."""

_SIBLINGS = np.array([(0, 0, 1, 1), (0, 1, 0, 1)], np.int32)


def slots(levels: int) -> np.ndarray:
    """The level of each slot."""
    return np.array([0] * (4 if levels > 1 else 1) + list(range(1, levels)))


def draw(
    random: np.random.Generator, model: Model, pool: Pool, role: int | None, shards: int = 1
) -> Sites:
    """Mini-batches of the branches above random pixels, `[BATCHES, shards, slots, ..., sites]`."""
    extent = np.asarray(pool.trees.extent).clip(0, 2**model.config.depth)
    odds = pool.weights(role).astype(float) * extent.prod(1)
    shape = BATCHES, shards, ceil_div(BATCH, shards)
    trees = random.choice(len(odds), (*shape, 4), p=odds / odds.sum())
    chosen = np.concatenate([trees, random.integers(extent[trees[..., 0]])], -1)
    return _batches(model, pool.trees, chosen.swapaxes(2, 3).astype(np.int32))


@program()
def _batches(model: Model, trees: Analysis, chosen: Array) -> Sites:
    return lax.map(jax.vmap(lambda one: cut(model, trees, one[:4], one[4:])), chosen)


def cut(model: Model, trees: Analysis, numbers: Array, pixels: Array) -> Sites:
    """The branches above `pixels`, `[2, N]`, of the first of each four trees in `numbers`."""
    levels, here = model.config.depth, context.window(0)
    offsets = model.window, context.Offsets(*np.hstack([model.neighbours, here])), *[here] * 3

    def places(level: int) -> tuple[Array, Array]:
        """The sites' trees `[slots, sites]`, and their rows and columns `[2, slots, sites]`."""
        if level == levels - 1:
            return numbers.reshape(1, -1), jnp.zeros((2, 1, numbers.size), jnp.int32)
        if level:
            at = (pixels[:, None] >> level + 1) ^ _SIBLINGS[..., None]
            return jnp.tile(numbers[:1], 4), at.reshape(2, 1, -1)
        tree, at = places(1)
        return tree.repeat(4, 0), 2 * at + _SIBLINGS[..., None]

    def read(planes: Array | None, own: context.Offsets, tree: Array, at: Array) -> Array | None:
        """`[slots, offsets, planes, sites]`."""
        if planes is None:
            return None
        _, count, _, side = planes.shape
        within = (own.down + own.reach) * side + own.across + own.reach
        within = (within[:, None] + side**2 * np.arange(count)).astype(np.int32)
        corner = (tree * count * side + at[0]) * side + at[1]
        index = corner[:, None, None] + within[None, ..., None]
        return planes.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def of_level(level: int) -> tuple[list[Array | None], Array]:
        tree, at = places(level)
        needed = (2 * at[:, :, None] + _SIBLINGS[:, None, :, None]) << level
        exist = (needed < trees.extent.T[:, tree][:, :, None]).all(0)
        return [read(*x, tree, at) for x in zip(trees.levels[level], offsets, strict=True)], exist

    found = jax.tree.map(lambda *x: jnp.concatenate(x), *map(of_level, range(levels)))
    (coarse, details, usable, positions, log_det), exist = found
    x = jax.vmap(functools.partial(forest.vectors, model))(coarse, details, positions)
    return Sites(x, exist[:, 1:] & usable[:, 0], exist[:, 0], log_det)


def terms(model: Model, sites: Sites) -> tuple[Array, Array]:
    """Each level's share of the log-likelihood, and of the values that it covers.

    Both are `[levels, branches]`, and are scaled to one pixel of the image.
    """
    numbers = slots(levels := model.config.depth)
    leaves = int((numbers == 0).sum())
    parameters = jax.tree.map(
        lambda x: jnp.concatenate([x[:1]] * (leaves - 1) + [x]), likelihood.parameters(model)
    )
    potentials, normalisers, _ = jax.vmap(likelihood.of_level)(parameters, sites)
    normalisers = jnp.ones_like(potentials) if normalisers is None else normalisers

    def step(below: Array | float, slot: tuple[Array, ...]) -> tuple[Array, Array]:
        """What a subtree adds to its parent's log-potential, and its term of `site_log_prob`."""
        potential, normaliser, table, parents = slot
        message, up = recursions.upward_step(None, potential + below, table)
        alone = contract("b,bn->n", parents, message)
        return jnp.log(message / (normaliser * alone[None])), jnp.log(alone) + up.log_scale

    def on_path(below: Array, slot: tuple[Array, ...]) -> tuple[Array, Array]:
        added, own = step(below, slot)
        return pad_to(layout.pool(added, jnp.add), added.shape), own

    each = potentials, normalisers, parameters.tables.transitions, parameters.parents
    added, nats = jax.vmap(functools.partial(step, 0.0))(tuple(x[:leaves] for x in each))
    if levels > 1:
        upper = loops.scan(on_path, added.sum(0), tuple(x[leaves:] for x in each))[1]
        nats = jnp.concatenate([nats, upper])
    assert sites.present is not None
    values = model.channels * sites.present.sum(1, nats.dtype)
    pixels = 4 * np.where(numbers, 1, leaves) * 4.0 ** (numbers + 1)
    share = ((numbers == np.arange(levels)[:, None]) / pixels).astype(nats.dtype)
    nats, values = (contract("ls,sfb->lb", share, x.reshape(len(x), 4, -1)) for x in (nats, values))
    return nats, values
