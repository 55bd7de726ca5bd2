"""Tuning views to tell classes apart."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from hipjax import optimising
from hipjax.classify.seeds import Recipe, Seeds, held_out_scores, moved, parameters, views_of
from hipjax.noise import generator
from hipjax.numerics import all_finite
from hipjax.status import Info, report
from hipjax.training.loop import Turn
from hipjax.views import density, features
from hipjax.views.model import Frame

BATCH, UPDATES, PENALTY = 48, 15, 0.01


def optimiser(updates: int) -> optax.GradientTransformation:
    def adam(rate: float) -> optax.GradientTransformation:
        return optax.adam(optax.cosine_decay_schedule(rate, updates), b2=0.99)

    kinds = dict.fromkeys(("kept", "log_temperature", "log_spread", "bias"), "few") | {
        "maps": "many"
    }
    return optax.partition({"few": adam(0.02), "many": adam(0.01)}, kinds)


@dataclasses.dataclass(frozen=True)
class Tuning:
    name: ClassVar[str] = "tuning"
    key: Array
    recipe: Recipe
    steps: int = 10

    def step(self, state: Any, data: Any, turn: Turn) -> tuple[Any, Info, None]:
        frame, seeds, planes, labels, pupils = data
        random, size = generator(self.key, 1, turn.number), (UPDATES, BATCH)
        chances = 1 / np.bincount(labels[pupils])[labels[pupils]]
        numbers = random.choice(pupils, size, p=chances / chances.sum())
        shift, (scale, angle, contrast) = 2**frame.levels / 2, self.recipe.changes
        limits = [shift, shift, scale, angle, contrast, contrast]
        changes = random.uniform(-1, 1, (*size, 6)) * limits
        batches = numbers, labels[numbers], changes.astype(seeds.means.dtype)
        state, objective, finite = _descend(
            frame, self.steps * UPDATES, seeds, planes, state, batches
        )
        return state, report(objective, finite), None


@functools.partial(jax.jit, static_argnames="updates")
def _descend(
    frame: Frame, updates: int, seeds: Seeds, planes: Array, state: Any, batches: Any
) -> tuple[Any, Array, Array]:
    """Adam on the cross-entropy of slightly altered training images."""
    units, classes = seeds.units, jnp.arange(len(seeds.means))

    def update(state: Any, batch: Any) -> tuple[Any, Array]:
        (free, memory), (numbers, labels, changes) = state, batch
        centre, unit = (x[None, :, None, None] for x in units[:2])
        gain, offset = changes[:, 4:].T[..., None, None, None]
        images = moved(planes[numbers].astype(unit.dtype), changes[:, :4].at[:, 2].add(1))
        images = centre + (images - centre) * (1 + gain) + unit * offset
        found = features.posed(frame, features.analyse(frame, units, images)[0])
        # One term all but makes up each class's sum, so only that one is differentiated.
        joint = held_out_scores(views_of(frame, seeds, free), seeds, found, numbers)
        pose = joint.max(3).argmax(1)
        view = jnp.take_along_axis(joint, pose[:, None, :, None], 1)[:, 0].argmax(2).T
        chosen = jax.tree.map(lambda x: x[jnp.arange(len(x))[None], pose.T], found)
        own = seeds.bands[:, classes[:, None], view], seeds.departures[classes[:, None], view]

        def loss(free: dict[str, Any]) -> Array:
            each = jax.vmap(jax.vmap(functools.partial(density.terms, frame), (0, 0, None, 0)))
            terms = each(chosen, *parameters(frame, seeds, free, *own))
            log_densities = (terms[0].sum((2, 3)) + terms[1].sum((2, 3))).T
            logits = log_densities * jnp.exp(-free["log_temperature"]) + free["bias"][None]
            penalty = sum(jnp.square(x).sum() for x in free["maps"]) * PENALTY / len(planes)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + penalty

        value, gradient = jax.value_and_grad(loss)(free)
        steps, memory = optimising.steps(optimiser(updates), gradient, memory)
        return (optax.apply_updates(free, steps), memory), value

    state, losses = lax.scan(update, state, batches)
    return state, -losses.mean(), all_finite(state[0])
