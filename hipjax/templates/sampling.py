"""Samples of a template mixture."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from hipjax._core.compiling import program
from hipjax._core.numerics import divide, to_float
from hipjax._core.poses import downconvert
from hipjax.conditional.laws import Correlation
from hipjax.data.shapes import count_of
from hipjax.templates import inputs, mixture
from hipjax.templates.mixture import Mixture


def sample(
    key: Array, mix: Mixture, count: int | Sequence[int], background: inputs.Background = None
) -> Array:
    """Draw `[count, H, W]`: null patches, each moved along a filter to a drawn correlation.

    A patch keeps its mean and norm where the filter covers it, and all its other pixels. That is
    exact for a mixture fitted with `background="white"`, and otherwise approximate.
    `count` may also be the result's whole shape. `background` is by default the mixture's own null,
    and else as in `fit`, except that a HIP model must go through `nulls.from_model`.
    """
    mixture.check_mixture(mix)
    return _sample(count_of(count, mix.design.patch), key, mix, *inputs.null_of(mix, background))


@program(0)
def _sample(
    leading: tuple[int, ...], key: Array, mix: Mixture, background: Array | None, is_used: Array
) -> Array:
    if not (count := math.prod(leading)):
        return jnp.zeros(leading + mix.design.patch, mix.filters.dtype)
    keys, design, dtype = jax.random.split(key, 4), mix.design, mix.filters.dtype
    patches = jax.random.normal(keys[0], (count, *design.patch), dtype)
    if background is not None:
        chosen = jax.random.choice(keys[0], to_float(background), (count,)).astype(dtype)
        patches = jnp.where(is_used, chosen, patches)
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
    return (
        patches.at[:, : change.shape[1], : change.shape[2]]
        .add(change)
        .reshape(leading + design.patch)
    )
