"""Samples of a template mixture."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hipjax.batch import to_float
from hipjax.conditional.laws import Correlation
from hipjax.numerics import divide
from hipjax.poses import downconvert
from hipjax.templates import inputs, mixture
from hipjax.templates.mixture import Mixture


def sample(key: Array, mix: Mixture, count: int, background: Any = None) -> Array:
    """Draw `[count, H, W]`: null patches, each moved along a filter to a drawn correlation.

    A patch keeps its mean and norm where the filter covers it, and all its other pixels. That is
    exact for a mixture fitted and sampled with `background="white"`, and otherwise approximate.
    `background` is as in `fit`, except that a HIP model must go through `nulls.from_model`.
    """
    mixture.check_mixture(mix)
    return _sample(key, mix, count, inputs.as_background(background, mix.design.patch))


@functools.partial(jax.jit, static_argnames="count")
def _sample(key: Array, mix: Mixture, count: int, background: Array | None) -> Array:
    keys, design, dtype = jax.random.split(key, 4), mix.design, mix.filters.dtype
    if background is None:
        patches = jax.random.normal(keys[0], (count, *design.patch), dtype)
    else:
        patches = jax.random.choice(keys[0], to_float(background), (count,)).astype(dtype)
    frame = mix.frame(design.patch)
    laid = mixture.posed(mix.filters, mix.poses, frame, design.fine)
    pose = jax.random.randint(keys[1], (count,), 0, len(mix.poses))
    which = jax.random.choice(keys[2], len(mix.weights), (count,), p=mix.weights)
    law = Correlation(*(jnp.asarray(x)[pose, which] for x in mixture.wanted_law(mix, laid)))
    c, along, covered = (
        law.sample(keys[3])[:, None],
        laid.weights[pose, which],
        jnp.asarray(laid.covered)[pose],
    )

    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum(1, keepdims=True)

    pixels = downconvert(patches, design.coarse).reshape(count, -1)
    centred = covered * (pixels - dot(pixels, covered) / dot(covered, covered))
    rest = centred - dot(centred, along) * along
    moved = c * along + jnp.sqrt(1 - c**2) * divide(rest, jnp.sqrt(dot(rest, rest)))
    change = (jnp.sqrt(dot(centred, centred)) * moved - centred).reshape(count, *frame)
    change = change.repeat(design.coarse, 1).repeat(design.coarse, 2)
    return patches.at[:, : change.shape[1], : change.shape[2]].add(change)
