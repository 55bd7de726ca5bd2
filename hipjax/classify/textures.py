"""Class densities for textures: one HIP model a class, all trained on one compilation."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax import tiles
from hipjax.batch import Batch, flatten
from hipjax.classify.calibration import ORDINARY, Fitted, HeldOut, Measured
from hipjax.fitting.together import fit_together
from hipjax.hip import density
from hipjax.hip.analysis import analyse
from hipjax.hip.config import Config
from hipjax.hip.model import Model, at_level
from hipjax.noise import generator
from hipjax.numerics import divide

JUDGED_VALUES = 2**27
"""The most values that calibration scores, counted once for each class."""


def usual_config(pixels: float) -> Config:
    """For classes of this many pixels. Richer models tell new images apart no better.

    Without the second scale, a few held-out images fit so badly that rejection is useless.
    """
    return Config.paper(tiles.levels_for(pixels, sites=100), labels=4, scales=2)


def fit(
    key: Array, images: Sequence[Any], labels: np.ndarray, config: Config, progress: bool
) -> Fitted:
    """From dequantised images. Each half of a class's tiles is scored by models of the other."""
    random, side = generator(key), tiles.side_for(images)
    groups = [
        [
            tile
            for index in np.flatnonzero(labels == label).tolist()
            for tile in tiles.cut(images[index], side)
        ]
        for label in range(labels.max() + 1)
    ]
    most = tiles.most(side, config.channels)
    groups = [
        tiles.some(random, _at_least_two(group, label), most) for label, group in enumerate(groups)
    ]
    count = max(map(len, groups))
    halves = [
        [group[: len(group) // 2] for group in groups],
        [group[len(group) // 2 :] for group in groups],
    ]

    def trained(groups: list[list[Any]]) -> Model:
        everything = tiles.some(random, [tile for group in groups for tile in group], count)
        return fit_together(key, [*groups, everything], config, side, count, progress)

    judges, rows = max(JUDGED_VALUES // (2 * len(groups) ** 2 * side**2), 1), []
    for seen, unseen in (halves, halves[::-1]):
        models, unseen = trained(seen), [tiles.some(random, group, judges) for group in unseen]
        flat = [tile for group in unseen for tile in group]
        size = len(groups) * min(judges, (count + 1) // 2)
        batch = tiles.stacked(flat, size, side, images[0], any(map(np.ma.is_masked, images)))
        truth = np.repeat(np.arange(len(groups)), list(map(len, unseen)))
        found = jax.device_get(measured(models, batch))
        rows.append(HeldOut(jax.tree.map(operator.itemgetter(slice(len(flat))), found), truth))
    held_out = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
    whole = held_out.measured.values >= np.median(held_out.measured.values) / 2
    models, held_out = trained(groups), jax.tree.map(operator.itemgetter(whole), held_out)
    densities, background = (jax.tree.map(lambda x, at=at: x[at], models) for at in (slice(-1), -1))
    densities, background = jax.device_put((densities, background))
    return Fitted(densities, background, np.zeros(len(groups)), held_out, 1.0, ORDINARY)


def _at_least_two(group: list[Any], label: int) -> list[Any]:
    if not group:
        raise ValueError(f"class {label} has no pixels that are not missing")
    if len(group) > 1:
        return group
    halves = np.array_split(group[0], 2)
    return halves if all(map(np.ma.count, halves)) else group * 2


@jax.jit
def measured(models: Model, batch: Batch) -> Measured:
    """For a checked batch, and a stack of the classes' models and then the background."""
    found, values = jax.lax.map(lambda model: density.with_values(model, batch), models)
    background = at_level(models, -1)
    flat, leading = flatten(batch, background.config.channels)
    finest = analyse(background, flat).levels[0]
    reach, (height, width) = background.neighbours.reach, finest.real.shape[2:]
    sizes = abs(finest.details[..., reach : reach + height, reach : reach + width]).mean(1)
    counted = finest.present.all(1).astype(sizes.dtype)
    roughness = jnp.log(divide((sizes * counted).sum((1, 2)), counted.sum((1, 2))) + 0.01)
    return Measured(
        jnp.moveaxis(found[:-1], 0, -1), found[-1], values[0], roughness.reshape(leading)
    )
