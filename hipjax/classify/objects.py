"""Class densities for centred objects: views from the training images, tuned to tell classes apart.

Each view starts as one training image at one angle, smoothed. Tuning then learns how much of each
to keep, which positions matter, and an offset for each class. While it does, an image may not use
its own views, so what is learned holds for new images.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax import chunks
from hipjax.classify.calibration import ORDINARY, Fitted, HeldOut, Measured
from hipjax.classify.seeds import (
    ANY_ORIENTATION,
    UPRIGHT,
    Seeds,
    choose_views,
    held_out_scores,
    seeds_of,
    start,
    units_of,
    views_of,
)
from hipjax.classify.tuning import Tuning, optimiser
from hipjax.noise import generator
from hipjax.training.loop import train
from hipjax.views import density, features
from hipjax.views.model import Frame, Views

MANY = 30
"""With fewer images a class, each is usually a view of its own. The others then say little about
it, and tuning would only overfit."""


def fit(
    key: Array, images: np.ndarray, labels: np.ndarray, any_orientation: bool, progress: bool
) -> Fitted:
    recipe, counts = ANY_ORIENTATION if any_orientation else UPRIGHT, np.bincount(labels)
    channels = images.shape[3] if images.ndim == 4 else None
    frame = Frame(images.shape[1:3], channels, recipe.reach, any_orientation)
    planes = jax.device_put(np.moveaxis(images.reshape(*images.shape[:3], -1), -1, 1))
    is_tuned, is_ample = any_orientation or counts.min() >= MANY, counts.min() >= MANY
    owners, angles = choose_views(generator(key), frame, labels, recipe.terms)
    seeds = seeds_of(frame, units_of(frame, images), planes, owners, angles, float(is_tuned))
    free, judges = start(seeds, recipe), np.arange(len(labels))
    if counts.max() > 1:  # A class's only image cannot be held out.
        judges = judges[counts[labels] > 1]
    if is_tuned:
        # Where there are enough, every eighth image of a class is kept from tuning, to calibrate.
        kept_back = np.concatenate([np.flatnonzero(labels == c)[::8] for c in range(len(counts))])
        judges = kept_back if is_ample else judges
        pupils = np.delete(np.arange(len(labels)), kept_back if is_ample else [])
        state, data = (free, optimiser(1).init(free)), (frame, seeds, planes, labels, pupils)
        (free, _), _ = train([Tuning(key, recipe)], state, data, None, progress=progress)
    views, background, scores = _finish(frame, seeds, free, planes, judges)
    temperature = float(np.exp(free["log_temperature"]))
    held_out = HeldOut(scores, labels[judges])
    # Images that were tuned on would call for too low a temperature.
    least = temperature if is_tuned and not is_ample else 1.0
    # Where a few images were chosen to span the views, a held-out one lacks its nearest view and
    # fares far worse than a new one will. A third of the way costs little if they were not.
    bias, boldness = temperature * np.asarray(free["bias"]), 0.0 if is_tuned else 1 / 3
    return Fitted(views, background, bias, held_out, least, 2 * ORDINARY, boldness)


@jax.jit
def _finish(
    frame: Frame, seeds: Seeds, free: dict[str, Any], planes: Array, judges: Array
) -> tuple[Views, Views, Measured]:
    """The classes, the background, and the held-out log-densities of some images under all."""
    views, dtype = views_of(frame, seeds, free), seeds.means.dtype
    means, log_spreads = (x.mean(0, keepdims=True) for x in (seeds.means, seeds.log_spreads))
    background = Views(
        frame, seeds.units, means, views.log_spread.mean(0), log_spreads, jnp.ones(1, dtype)
    )
    form = density.linear_form(jax.tree.map(lambda x: x[None], background))

    def chunk(numbers: Array) -> tuple[None, Array]:
        found, rest = features.analyse(frame, seeds.units, planes[numbers].astype(dtype))
        found = features.posed(frame, found)
        joints = held_out_scores(views, seeds, found, numbers), density.scores(form, found)
        sums = jnp.concatenate([jax.nn.logsumexp(joint, (1, 3)) for joint in joints], 1)
        return None, sums + rest.sum((1, 2))[:, None]

    floats = frame.poses * seeds.owners.size
    return (
        views,
        background,
        measured(frame, chunks.map_items(chunk, (judges,), floats, least=32)[1]),
    )


def measured(frame: Frame, log_probs: Array) -> Measured:
    """From `[..., classes + 1]`, the background last."""
    background = log_probs[..., -1]
    values = jnp.full_like(background, frame.size[0] * frame.size[1] * (frame.channels or 1))
    return Measured(log_probs[..., :-1], background, values, jnp.zeros_like(background))
