"""What is measured from a pool and not trained: the bounds, and the coarsest image's density."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.compiling import program
from hipjax.hip import coarsest, statistics
from hipjax.hip.analysis import Analysis
from hipjax.hip.fit import branches
from hipjax.hip.fit.pools import Pool
from hipjax.hip.forest import Sites
from hipjax.hip.maximising import update_coarsest
from hipjax.hip.model import Bounds, Model, is_small
from hipjax.pyramid import BANDS

RIDGES = (0.0, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
TRIAL_SIDE, MOST_EXCESS = 96, 1.15

LEVELS_WITH_BLOCKS = 2
"""On coarser ones a block is larger than any of JPEG's, and bounds of zero hide a site's place."""


def adapted(
    random: np.random.Generator, model: Model, pool: Pool, batches: Sites, keep: bool
) -> Model:
    """With bounds that take in the pool, and unless told to `keep` it a new coarsest density.

    In two dimensions, least squares may give an autoregression whose samples oscillate from bound
    to bound. So it gets the least ridge under which a trial sample has about the data's power.
    """
    noise = random.standard_normal((model.channels, 1, TRIAL_SIDE, TRIAL_SIDE)).astype(model.dtype)
    for ridge in RIDGES:
        trial, excess = _trial(model, pool.trees, pool.share, batches, ridge, noise)
        if keep:
            return dataclasses.replace(trial, coarsest=model.coarsest)
        if not model.config.coarsest_neighbours or excess < MOST_EXCESS**2:
            break
    return trial


def bounds_of(model: Model, trees: Analysis, batches: Sites) -> Bounds:
    """The range of what sites read in a pool and its `branches.draw`. It always takes in zero."""
    assert batches.present is not None
    context = batches.x[..., 1 : -BANDS * model.channels, :]
    context = jnp.where(batches.present.any(-2, keepdims=True), context, 0)
    slots, levels = branches.slots(model.config.depth), model.config.depth
    low = jax.ops.segment_min(context.min((0, 1, -1), initial=0), slots, levels)
    high = jax.ops.segment_max(context.max((0, 1, -1), initial=0), slots, levels)
    context = jnp.stack([low, high], 1)
    if model.config.blocks:
        context = context.at[LEVELS_WITH_BLOCKS:, :, : model.config.positional].set(0)
    pixels = jnp.where(trees.roots[:, None], trees.coarsest[:, -model.channels :], 0)[..., 0, 0]
    ends = pixels.min(0, initial=0), pixels.max(0, initial=0)
    return Bounds(context, jnp.stack(ends))


@program(brief=is_small)
def _trial(
    model: Model, trees: Analysis, share: float, batches: Sites, ridge: float, noise: Array
) -> tuple[Model, Array]:
    """The model for one ridge, and the greatest ratio of a sample's power to the data's."""

    def union(*both: Array) -> Array:
        return jnp.stack([jnp.minimum(*both)[..., 0, :], jnp.maximum(*both)[..., 1, :]], -2)

    if model.bounds is not None:
        bounds = jax.tree.map(union, model.bounds, bounds_of(model, trees, batches))
        model = dataclasses.replace(model, bounds=bounds)
    moments = statistics.of_coarsest(model, trees) / share
    power, size = jnp.diagonal(moments.sum((0, 1))), moments.shape[-1]
    is_neighbour = (np.arange(size) > model.config.waves) & (
        np.arange(size) < size - model.channels
    )
    moments *= 1 + ridge * jnp.asarray(np.diag(is_neighbour), moments.dtype)[None, None]
    model = dataclasses.replace(model, coarsest=update_coarsest(model, moments))
    drawn = coarsest.sample(model, noise, TRIAL_SIDE, TRIAL_SIDE)[:, 0, TRIAL_SIDE // 2 :]
    return model, (
        jnp.square(drawn).mean((1, 2)) * (power[0] + 1) / (power[-model.channels :] + 1)
    ).max()
