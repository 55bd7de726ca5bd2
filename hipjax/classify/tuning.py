"""Tuning views to tell classes apart."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import PyTree

from hipjax.data.noise import generator
from hipjax.train.descent import Descent, adam, cosine
from hipjax.train.phases import Gradient, Problem
from hipjax.views import density, features
from hipjax.views.model import Frame
from hipjax.views.seeds import Recipe, Seeds, held_out_scores, moved, parameters, views_of

BATCH, PENALTY = 48, 0.01


@dataclasses.dataclass(frozen=True)
class Tuning(Problem):
    """The cross-entropy of slightly altered images, of those whose numbers are in `training`."""

    key: Array
    recipe: Recipe
    frame: Frame
    seeds: Seeds
    planes: Array
    labels: np.ndarray
    groups: np.ndarray
    training: np.ndarray

    def descent(self, phase: Gradient, number: int) -> Descent:
        random, size = generator(self.key, 1, number), (phase.updates or 1, BATCH)
        chances = 1 / np.bincount(self.labels[self.training])[self.labels[self.training]]
        numbers = random.choice(self.training, size, p=chances / chances.sum())
        shift, (scale, angle, contrast) = 2**self.frame.levels / 2, self.recipe.changes
        changes = random.uniform(-1, 1, (*size, 6)) * [
            shift,
            shift,
            scale,
            angle,
            contrast,
            contrast,
        ]
        batches = (
            numbers,
            self.groups[numbers],
            self.labels[numbers],
            changes.astype(self.seeds.means.dtype),
        )
        return Descent(
            _loss, (self.frame,), (self.seeds, self.planes, batches), size[0], _optimiser
        )


def _optimiser(updates: Array) -> optax.GradientTransformation:
    few, many = (
        adam(lambda _, x: 0.02 * cosine(x), updates),
        adam(lambda _, x: 0.01 * cosine(x), updates),
    )
    kinds = dict.fromkeys(("kept", "log_temperature", "log_std", "bias"), "few") | {"maps": "many"}
    return optax.partition({"few": few, "many": many}, kinds)


def _loss(frame: Frame, free: dict[str, PyTree], fixed: None, data: PyTree, index: Array) -> Array:
    seeds, planes, batches = data
    numbers, groups, labels, changes = (x[index] for x in batches)
    classes = jnp.arange(len(seeds.means))
    centre, unit = (x[None, :, None, None] for x in (seeds.units.centre, seeds.units.pixel_unit))
    gain, offset = changes[:, 4:].T[..., None, None, None]
    images = moved(frame, planes[numbers].astype(unit.dtype), changes[:, :4].at[:, 2].add(1))
    images = centre + (images - centre) * (1 + gain) + unit * offset
    found = features.posed(frame, features.analyse(frame, seeds.units, images)[0])

    # One term all but makes up each class's sum, so only that one is differentiated.
    joint = held_out_scores(views_of(frame, seeds, lax.stop_gradient(free)), seeds, found, groups)
    pose = joint.max(3).argmax(1)
    view = jnp.take_along_axis(joint, pose[:, None, :, None], 1)[:, 0].argmax(2).T
    chosen = jax.tree.map(lambda x: x[jnp.arange(len(x))[None], pose.T], found)
    own = seeds.bands[:, classes[:, None], view], seeds.departures[classes[:, None], view]

    each = jax.vmap(jax.vmap(functools.partial(density.terms, frame), (0, 0, None, 0)))
    terms = each(chosen, *parameters(frame, seeds, free, *own))
    log_densities = (terms[0].sum((2, 3)) + terms[1].sum((2, 3))).T
    logits = log_densities * jnp.exp(-free["log_temperature"]) + free["bias"][None]
    penalty = sum(jnp.square(x).sum() for x in free["maps"]) * PENALTY / len(planes)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + penalty
