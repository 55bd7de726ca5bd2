"""Class densities for centred objects: views from the training images, tuned to tell classes apart.

Each view starts as one training image at one angle, smoothed. Tuning then learns how much of each
to keep, which positions matter, and an offset for each class. While it does, an image may not use
its own views, so what is learned holds for new images.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core import chunks
from hipjax._core.compiling import program
from hipjax.classify.calibration import ORDINARY, Fitted, HeldOut, Measured, Plan, measured
from hipjax.classify.tuning import Tuning
from hipjax.data.batch import Map, Planes
from hipjax.data.noise import generator
from hipjax.train.phases import Gradient
from hipjax.views import density, features
from hipjax.views.model import Frame, Views
from hipjax.views.seeds import (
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

MANY = 30
"""With fewer images a class, each is usually a view of its own. The others then say little about
it, and tuning would only overfit."""


def plan(key: Array, images: np.ndarray, labels: np.ndarray, any_orientation: bool) -> Plan:
    recipe, counts = ANY_ORIENTATION if any_orientation else UPRIGHT, np.bincount(labels)
    channels = images.shape[3] if images.ndim == 4 else None
    frame = Frame(images.shape[1:3], channels, recipe.reach, any_orientation)
    planes = jax.device_put(np.moveaxis(images.reshape(*images.shape[:3], -1), -1, 1))
    is_tuned, is_ample = any_orientation or counts.min() >= MANY, counts.min() >= MANY
    owners, angles = choose_views(generator(key), frame, labels, recipe.terms)
    seeds = seeds_of(frame, units_of(frame, images), planes, owners, angles, float(is_tuned))
    free, validation = start(seeds, recipe), np.arange(len(labels))
    if counts.max() > 1:  # A class's only image cannot be held out.
        validation = validation[counts[labels] > 1]
    # Where there are enough, every eighth image of a class is kept from tuning, to calibrate.
    kept_back = np.concatenate([np.flatnonzero(labels == c)[::8] for c in range(len(counts))])
    validation = kept_back if is_ample else validation
    training = np.delete(np.arange(len(labels)), kept_back if is_ample else [])

    def finish(free: dict[str, PyTree]) -> Fitted:
        views, background, scores = _finish(frame, seeds, free, planes, validation)
        temperature = float(np.exp(free["log_temperature"]))
        held_out = HeldOut(scores, labels[validation])
        # Images that were tuned on would call for too low a temperature.
        least = temperature if is_tuned and not is_ample else 1.0
        # Where a few images were chosen to span the views, a held-out one lacks its nearest view
        # and fares far worse than a new one will. A third of the way costs little if they were not.
        bias, shrinkage = temperature * np.asarray(free["bias"]), 0.0 if is_tuned else 1 / 3
        return Fitted(views, background, bias, held_out, least, 2 * ORDINARY, shrinkage)

    problem = Tuning(key, recipe, frame, seeds, planes, labels, training)
    return Plan([Gradient(steps=10, updates=15)] if is_tuned else [], free, problem, finish)


def sums(models: tuple[Views, Views], planes: Planes) -> tuple[Array, Array]:
    """What `calibration.measured` takes, for the stack of the classes and the background."""
    frame, background = models[1].frame, jax.tree.map(lambda x: x[None], models[1])
    found = density.log_probs([models[0], background], planes)
    pixels = features.counted(frame, planes.observed).sum((1, 2), found.dtype)
    return found, pixels * (frame.channels or 1)


def evidence(models: tuple[Views, Views], planes: Planes) -> Map:
    maps = jax.lax.map(lambda views: density.pixel_terms(views, planes).values, models[0])
    return Map(jnp.moveaxis(maps - density.pixel_terms(models[1], planes).values[None], 0, -1))


@program()
def _finish(
    frame: Frame, seeds: Seeds, free: dict[str, PyTree], planes: Array, validation: Array
) -> tuple[Views, Views, Measured]:
    """The classes, the background, and the held-out log-densities of some images under all."""
    views, dtype = views_of(frame, seeds, free), seeds.means.dtype
    means, log_stds = (x.mean(0, keepdims=True) for x in (seeds.means, seeds.log_stds))
    background = Views(
        frame, seeds.units, means, views.log_std.mean(0), log_stds, jnp.ones(1, dtype)
    )
    form = density.linear_form(jax.tree.map(lambda x: x[None], background))

    def chunk(numbers: Array) -> tuple[None, Array]:
        found, rest = features.analyse(frame, seeds.units, planes[numbers].astype(dtype))
        found = features.posed(frame, found)
        joints = held_out_scores(views, seeds, found, numbers), density.scores(form, found)
        sums = jnp.concatenate([jax.nn.logsumexp(joint, (1, 3)) for joint in joints], 1)
        return None, sums + rest.sum((1, 2))[:, None]

    floats = frame.poses * seeds.owners.size
    found = chunks.map_items(chunk, (validation,), floats, least=32)[1]
    return views, background, measured(found, jnp.full_like(found[:, 0], planes[0].size))
