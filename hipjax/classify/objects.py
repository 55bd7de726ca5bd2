"""Class densities for centred objects: views from the training images, tuned to tell classes apart.

Each view starts as one training image at one angle, smoothed. Tuning then learns how much of each
to keep, which positions matter, and an offset for each class. While it does, an image may not use
its own views, so what is learned holds for new images.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core import chunks
from hipjax._core.compiling import program
from hipjax.classify.calibration import (
    ORDINARY,
    Fitted,
    HeldOut,
    Measured,
    Plan,
    accuracy,
    measured,
)
from hipjax.classify.tuning import Tuning
from hipjax.data.batch import Map, Planes
from hipjax.data.duplicates import halves_of
from hipjax.data.noise import generator
from hipjax.train.loop import Phase, train
from hipjax.train.phases import Gradient
from hipjax.views import density, features
from hipjax.views.model import Frame, Views
from hipjax.views.seeds import (
    ANY_ORIENTATION,
    TINY,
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


DENSE = 100
"""So many images a class are often a sweep, in which each has a near copy that a new image will
not have. A held-out image then goes without its nearest other one as well."""

TINY_SIDE = 12
"""Images up to this size have no details to spare, and so get no pyramid."""


class Seeded(NamedTuple):
    """Views before tuning, and how images fare without their own group's.

    Attributes:
        validation: the images that can be held out, and that `scores` is of.
    """

    tuning: Tuning
    validation: np.ndarray
    scores: Measured

    @property
    def held_out(self) -> HeldOut:
        return HeldOut(self.scores, self.tuning.labels[self.validation])


def seeded(
    key: Array, images: np.ndarray, labels: np.ndarray, groups: np.ndarray, any_orientation: bool
) -> Seeded:
    is_tiny, counts = max(images.shape[1:3]) <= TINY_SIDE, np.bincount(labels)
    recipe = ANY_ORIENTATION if any_orientation else TINY if is_tiny else UPRIGHT
    channels = images.shape[3] if images.ndim == 4 else None
    frame = Frame(
        images.shape[1:3], channels, recipe.reach, any_orientation, 0 if is_tiny else None
    )
    planes = np.moveaxis(images.reshape(*images.shape[:3], -1), -1, 1)
    owners, poses = choose_views(generator(key), frame, labels, recipe.terms)
    units, is_tuned = units_of(frame, images), any_orientation or counts.min() >= MANY
    # Each group's place among those of its class.
    ranks = np.zeros_like(groups)
    for label in range(len(counts)):
        ranks[labels == label] = np.unique(groups[labels == label], return_inverse=True)[1]
    # A class's only group cannot be held out. Where there are enough, every eighth is kept from
    # tuning, to calibrate.
    can_go = np.isin(labels, labels[ranks > 0]) | ~ranks.any()
    is_kept_back = can_go & (ranks % 8 == 0) & (counts.min() >= MANY) & ranks.any()
    validation = np.flatnonzero(is_kept_back if is_kept_back.any() else can_go)

    def seeds_from(planes: np.ndarray) -> Seeds:
        seeds = seeds_of(frame, units, planes, owners, poses, float(is_tuned))
        return seeds._replace(owners=jax.device_put(np.where(owners < 0, -1, groups[owners])))

    seeds, training = seeds_from(planes), np.flatnonzero(~is_kept_back)
    tuning = Tuning(key, recipe, frame, seeds, jax.device_put(planes), labels, groups, training)
    free = start(seeds, recipe)
    found = Seeded(tuning, validation, _finished(tuning, free, validation)[2])
    if is_tuned or accuracy(found.held_out) > 0.75:
        return found
    # Where a few images span the views, a held-out one lacks its nearest, and fares far worse than
    # a new one will. If the objects are symmetric, a mirror image of another makes up for that.
    choices = [found]
    for axis in (2, 3):
        mirrored = dataclasses.replace(tuning, seeds=seeds_from(np.flip(planes, axis)))
        either = np.maximum(
            found.scores.log_probs, _finished(mirrored, free, validation)[2].log_probs
        )
        choices.append(found._replace(scores=found.scores._replace(log_probs=either)))
    best = max(choices, key=lambda x: accuracy(x.held_out))
    return best if accuracy(best.held_out) > accuracy(found.held_out) + 0.15 else found


def plan(found: Seeded) -> Plan:
    tuning, validation, _ = found
    first, labels = start(tuning.seeds, tuning.recipe), tuning.labels
    is_ample = len(tuning.training) < len(labels)
    phases: list[Phase] = [Gradient(steps=10, updates=15)] if is_ample or tuning.frame.turns else []

    def cross_validated() -> Measured:
        """Each half of the images, under views that were tuned on the other."""
        folds, scores = np.zeros_like(labels), []
        for label in np.unique(labels):
            folds[labels == label] = halves_of(tuning.groups[labels == label])
        for fold in (0, 1):
            seen = (folds != fold) | ~np.isin(labels, labels[folds == 1])
            half = dataclasses.replace(tuning, training=np.flatnonzero(seen))
            scores.append(
                _finished(half, train(phases, first, half, progress=False)[0], validation)[2]
            )
        is_first = folds[validation] == 0
        return jax.tree.map(lambda a, b: np.where(is_first, a.T, b.T).T, *scores)

    def finish(free: dict[str, PyTree]) -> Fitted:
        views, background, scores = _finished(tuning, free, validation)
        if not is_ample:
            scores = cross_validated() if phases else found.scores
        bias = float(np.exp(free["log_temperature"])) * np.asarray(free["bias"])
        return Fitted(views, background, bias, HeldOut(scores, labels[validation]), 2 * ORDINARY)

    return Plan(phases, first, tuning, finish)


def sums(models: tuple[Views, Views], planes: Planes) -> tuple[Array, Array]:
    """What `calibration.measured` takes, for the stack of the classes and the background."""
    frame, background = models[1].frame, jax.tree.map(lambda x: x[None], models[1])
    found = density.log_probs([models[0], background], planes)
    pixels = features.counted(frame, planes.observed).sum((1, 2), found.dtype)
    return found, pixels * (frame.channels or 1)


def evidence(models: tuple[Views, Views], planes: Planes) -> Map:
    maps = jax.lax.map(lambda views: density.pixel_terms(views, planes).values, models[0])
    return Map(jnp.moveaxis(maps - density.pixel_terms(models[1], planes).values[None], 0, -1))


def _finished(
    tuning: Tuning, free: dict[str, PyTree], validation: np.ndarray
) -> tuple[Views, Views, Measured]:
    given = tuning.frame, tuning.seeds, free, tuning.planes, validation, tuning.groups[validation]
    views, background, scores = _finish(*given, np.bincount(tuning.labels).min() >= DENSE)
    return views, background, jax.device_get(scores)


@program()
def _finish(
    frame: Frame,
    seeds: Seeds,
    free: dict[str, PyTree],
    planes: Array,
    validation: Array,
    groups: Array,
    is_dense: Array,
) -> tuple[Views, Views, Measured]:
    """The classes, the background, and the held-out log-densities of some images under all."""
    views, dtype = views_of(frame, seeds, free), seeds.means.dtype
    means, log_stds = (x.mean(0, keepdims=True) for x in (seeds.means, seeds.log_stds))
    background = Views(
        frame, seeds.units, means, views.log_std.mean(0), log_stds, jnp.ones(1, dtype)
    )
    form = density.linear_form(jax.tree.map(lambda x: x[None], background))

    def chunk(numbers: Array, groups: Array) -> tuple[None, Array]:
        found, rest = features.analyse(frame, seeds.units, planes[numbers].astype(dtype))
        found = features.posed(frame, found)
        own = held_out_scores(views, seeds, found, groups)
        nearest = jnp.take_along_axis(seeds.owners[None], own.max(1).argmax(2)[..., None], 2)
        is_nearest = seeds.owners[None] == nearest
        is_nearest &= is_dense & (jnp.isfinite(own[:, 0]) & ~is_nearest).any(2, keepdims=True)
        joints = jnp.where(is_nearest[:, None], -jnp.inf, own), density.scores(form, found)
        sums = jnp.concatenate([jax.nn.logsumexp(joint, (1, 3)) for joint in joints], 1)
        return None, sums + rest.sum((1, 2))[:, None]

    floats = frame.poses * seeds.owners.size
    found = chunks.map_items(chunk, (validation, groups), floats, least=32)[1]
    return views, background, measured(found, jnp.full_like(found[:, 0], planes[0].size))
