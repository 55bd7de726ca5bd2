"""The paper's label tree over feature maps: given its label, a site's vector is Gaussian.

The density is that of each map's leading principal components, each scaled to unit variance.
What they leave over has one variance under all labels, as in probabilistic PCA.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hipjax import tree
from hipjax._core import chunks, loops
from hipjax._core.compiling import program
from hipjax._core.numerics import contract, divide

LABELS, COMPONENTS, STEPS = 16, 96, 5
PRIOR = 0.5
"""Each Gaussian has seen this many imaginary sites of the whole map's, for each component."""


class Level(NamedTuple):
    """The parameters for one map.

    Attributes:
        centre, projection: `[depth]` and `[depth, components]`.
        precision: of what is left over; 0 if nothing is.
        means, whitening: `[labels, components]`, and the inverses of the covariances' Cholesky
            factors, `[labels, components, components]`.
        transition: `[parent labels, labels]`, or on the last level `[labels]`.
    """

    centre: Array
    projection: Array
    precision: Array
    means: Array
    whitening: Array
    transition: Array


@program()
def surprise(levels: Sequence[Level], maps: Sequence[Array], counted: Sequence[Array]) -> Array:
    """`[N, h, w, 2]` on the finest grid: minus a site's term, and minus its ancestors'."""
    potentials = [
        _log_potentials(level, _projected(level, x), own)
        for level, x, own in zip(levels, maps, counted, strict=True)
    ]
    terms = tree.site_terms(potentials, [level.transition for level in levels])
    height, width = terms[0].shape[1:]
    finest, *above = (
        (_remainder(level, x) * own.astype(term.dtype) - term)
        .repeat(2**n, 1)
        .repeat(2**n, 2)[:, :height, :width]
        for n, (level, x, own, term) in enumerate(zip(levels, maps, counted, terms, strict=True))
    )
    return jnp.stack([finest, sum(above, jnp.zeros_like(finest))], -1)


@program()
def fit(
    key: Array, maps: Sequence[Array], counted: Sequence[Array], repeats: Array
) -> tuple[list[Level], Array]:
    """EM on single trees, each given about `repeats` times. Also returns nats for each tree."""
    weights = [x.astype(maps[0].dtype) / repeats.astype(maps[0].dtype) for x in counted]
    levels = list(map(_principal, maps, weights, strict=True))
    values = list(map(_projected, levels, maps, strict=True))
    keys = jax.random.split(key, len(maps))
    posterior = tuple(map(_nearest_seed, keys, levels, values, weights, strict=True))
    counts = [jnp.ones((LABELS, LABELS), weights[0].dtype)] * (len(maps) - 1)

    def maximised(posterior: Sequence[Array], counts: Sequence[Array]) -> list[Level]:
        return list(map(_maximised, levels, values, weights, posterior, counts, strict=True))

    def step(state: Any, _: None) -> tuple[Any, Any]:
        own = maximised(*state)
        potentials = list(map(_log_potentials, own, values, counted, strict=True))
        found = tree.infer(potentials, [level.transition for level in own])
        return (found.posterior, found.transition_counts), (own, found.log_partition.mean())

    start = posterior, (*counts, jnp.ones(LABELS, weights[0].dtype))
    return jax.tree.map(lambda x: x[-1], loops.scan(step, start, length=STEPS)[1])


def skeleton(depths: Sequence[int], labels: int, components: Sequence[int]) -> list[Level]:
    """The shapes of the arrays."""
    result = []
    for number, (depth, size) in enumerate(zip(depths, components, strict=True), 1):
        rows = (labels,) * (1 if number == len(depths) else 2)
        shapes = (depth,), (depth, size), (), (labels, size), (labels, size, size), rows
        arrays: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        result.append(Level(*arrays))
    return result


def _projected(level: Level, x: Array) -> Array:
    if x.shape[-1] != len(level.centre):
        raise ValueError(f"features: expected a depth of {len(level.centre)}, got {x.shape[-1]}")
    return contract("nyxd,dc->nyxc", x - level.centre[None, None, None], level.projection)


def _remainder(level: Level, x: Array) -> Array:
    """Minus the log-density of what the principal components leave over, up to a constant."""
    if len(level.centre) == level.projection.shape[1]:
        return jnp.zeros_like(x[..., 0])
    kept = contract("nyxc,c->nyx", _projected(level, x) ** 2, 1 / (level.projection**2).sum(0))
    return level.precision / 2 * (((x - level.centre[None, None, None]) ** 2).sum(-1) - kept)


def _log_potentials(level: Level, values: Array, counted: Array) -> Array:
    labels, size = level.means.shape
    log_dets = jnp.log(jnp.diagonal(level.whitening, axis1=1, axis2=2)).sum(1)
    constants = log_dets - size * math.log(2 * math.pi) / 2
    shifts = contract("aij,aj->ai", level.whitening, level.means)

    def chunk(x: Array) -> tuple[None, Array]:
        white = contract("nj,aij->nai", x, level.whitening) - shifts[None]
        return None, constants[None] - 0.5 * contract("nai,nai->na", white, white)

    found = chunks.map_items(chunk, (values.reshape(-1, size),), labels * size)[1]
    return jnp.where(counted[..., None], found.reshape(*counted.shape, labels), 0)


def _principal(x: Array, weights: Array) -> Level:
    """A level with only its projection. Few sites understate small variances, hence the ridge."""
    x, weights, depth = x.reshape(-1, x.shape[-1]), weights.ravel(), x.shape[-1]
    centre = contract("n,nd->d", weights, x) / weights.sum()
    x -= centre[None]
    covariance = contract("ni,nj->ij", x * weights[:, None], x) / weights.sum()
    variances, axes = (v[..., -COMPONENTS:] for v in jnp.linalg.eigh(covariance))
    ridge = (1e-4 + 0.1 * depth / weights.sum()) * variances.mean() + 1e-8 * (centre**2).mean()
    projection = axes / jnp.sqrt(jnp.maximum(variances, 0) + ridge + 1e-20)[None]
    left = jnp.maximum(jnp.trace(covariance) - variances.sum(), 0) / max(depth - COMPONENTS, 1)
    precision = float(depth > COMPONENTS) / (left + ridge + 1e-20)
    return Level(centre, projection, precision, *[centre] * 3)


def _nearest_seed(key: Array, level: Level, values: Array, weights: Array) -> Array:
    """First labels, by the distance to random sites, in which leading components count most."""
    points = values.reshape(-1, values.shape[-1]) / jnp.linalg.norm(level.projection, axis=0)[None]
    seeds = jax.random.choice(key, points, (LABELS,), p=weights.ravel() / weights.sum())
    distances = (seeds**2).sum(1)[None] - 2 * contract("nd,ad->na", points, seeds)
    return jax.nn.one_hot(distances.argmin(1).reshape(weights.shape), LABELS, dtype=values.dtype)


def _maximised(
    level: Level, values: Array, weights: Array, posterior: Array, counts: Array
) -> Level:
    size = values.shape[-1]
    x, shares = values.reshape(-1, size), (posterior * weights[..., None]).reshape(-1, LABELS)
    identity, prior = jnp.eye(size, dtype=x.dtype), PRIOR * size

    def gaussian(share: Array) -> tuple[Array, Array]:
        mean = divide(contract("n,nd->d", share, x), share.sum())
        away = x - mean[None]
        scatter = contract("ni,nj->ij", away * share[:, None], away)
        factor = jnp.linalg.cholesky((scatter + prior * identity) / (share.sum() + prior))
        return mean, jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)

    means, whitening = jax.lax.map(gaussian, shares.T)
    smoothed = counts + 1e-3 * counts.mean()
    transition = smoothed / smoothed.sum(-1, keepdims=True)
    return level._replace(means=means, whitening=whitening, transition=transition)
