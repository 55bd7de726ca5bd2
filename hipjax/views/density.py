"""The log-density of images under views, and its map."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax import chunks
from hipjax.batch import as_array, grid_shape, to_float
from hipjax.numerics import contract
from hipjax.views.features import (
    Features,
    analyse,
    by_pixel,
    details_in_cells,
    posed,
    spread_out,
    to_pose,
)
from hipjax.views.model import Frame, Views


def log_prob(views: Views, images: ArrayLike) -> Array:
    """The exact log-density of `[..., H, W(, C)]`, in nats and in the images' own units."""
    return log_probs([jax.tree.map(lambda x: x[None], views)], images)[..., 0]


def log_probs(stacks: list[Views], images: ArrayLike) -> Array:
    """`[..., models]`, for stacks of models that all share their `frame` and `units`."""
    return _log_probs(stacks, checked(stacks[0].frame, images))


def checked(frame: Frame, images: Any) -> Any:
    images = as_array(images)
    if grid_shape(images.shape, frame.channels)[-2:] != frame.size:
        raise ValueError(
            f"images: views were learned at {frame.size}, got {images.shape}. Crop the images, or "
            "search them with `classify.detect`."
        )
    return images


def as_planes(frame: Frame, images: Array) -> Array:
    """Floats `[N, channels, H, W]`."""
    return to_float(images).reshape(-1, *frame.size, frame.channels or 1).transpose(0, 3, 1, 2)


@jax.jit
def _log_probs(stacks: list[Views], images: Array) -> Array:
    frame = stacks[0].frame

    def of_batch(stacks: list[Views], planes: Array) -> Array:
        units, forms = jax.tree.map(lambda x: x[0], stacks[0].units), list(map(linear_form, stacks))

        def chunk(planes: Array) -> tuple[None, Array]:
            found, rest = analyse(frame, units, planes)
            found = posed(frame, found)
            sums = [jax.nn.logsumexp(scores(form, found), (1, 3)) for form in forms]
            return None, jnp.concatenate(sums, 1) + rest.sum((1, 2))[:, None]

        floats = frame.poses * max(forms[0].weights.shape[-1], forms[0].constants.size)
        return chunks.map_items(chunk, (planes,), floats, least=32)[1]

    planes = as_planes(frame, images)
    dtype = np.promote_types(planes.dtype, stacks[0].means.dtype)
    answer = chunks.folding_vmap(of_batch)(
        *jax.tree.map(lambda x: x.astype(dtype), (stacks, planes))
    )
    return answer.reshape(*grid_shape(images.shape, frame.channels)[:-2], -1)


class Form(NamedTuple):
    """Stacked models' terms as a linear function.

    Attributes:
        weights, constants: `[models, views, features]`, and with each term's probability.
        on_squares: `[models, channels, h, w]`, the weights on the coarsest pixels' squares.
    """

    weights: Array
    constants: Array
    on_squares: Array


def linear_form(stack: Views) -> Form:
    precision = jnp.exp(-2 * stack.log_spread)[:, None]
    counts = details_in_cells(stack.frame).astype(precision.dtype)[None, None]
    weights = [stack.means * precision, -0.5 * jnp.exp(-2 * stack.detail_log_spread)]
    constant = -(0.5 * stack.means**2 * precision + stack.log_spread[:, None]).sum((2, 3, 4))
    constant -= (counts * stack.detail_log_spread).sum((2, 3, 4, 5))
    in_use = lax.stop_gradient(stack.active)
    constant += jnp.log(in_use / in_use.sum(1, keepdims=True) / stack.frame.poses)
    return Form(
        jnp.concatenate([lax.collapse(x, 2) for x in weights], -1), constant, -0.5 * precision[:, 0]
    )


def scores(form: Form, found: Features) -> Array:
    """The log of each term, `[N, poses, models, views]`, less what no view affects."""
    flat = jnp.concatenate([lax.collapse(x, 2) for x in found], -1)
    squares = contract("npcyx,mcyx->npm", found.coarsest**2, form.on_squares)
    return (
        contract("npd,mvd->npmv", flat, form.weights)
        + form.constants[None, None]
        + squares[..., None]
    )


def terms(
    frame: Frame, found: Features, means: Array, log_spread: Array, detail_log_spread: Array
) -> tuple[Array, Array]:
    """One posed image under one view: the terms of `scores` by coarsest pixel, and by cell."""
    coarse = -0.5 * (found.coarsest - means) ** 2 * jnp.exp(-2 * log_spread) - log_spread
    counts = details_in_cells(frame).astype(means.dtype)
    fine = -0.5 * found.energy * jnp.exp(-2 * detail_log_spread) - counts * detail_log_spread
    return coarse.sum(0), fine.sum((0, 1))


def pixel_log_prob(views: Views, images: ArrayLike) -> Array:
    """A map `[..., H, W]` that adds up to `log_prob`, under the most probable view and pose."""
    return _pixel_log_prob(views, checked(views.frame, images))


@jax.jit
def _pixel_log_prob(views: Views, images: Array) -> Array:
    frame, form = views.frame, linear_form(jax.tree.map(lambda x: x[None], views))

    def one(planes: Array) -> Array:
        found, rest = analyse(frame, views.units, planes[None].astype(views.means.dtype))
        joint = scores(form, moved := posed(frame, found))[0, :, 0]
        pose, view = jnp.unravel_index(joint.argmax(), joint.shape)
        chosen = jax.tree.map(lambda x: x[0, pose], moved)
        coarse, fine = terms(
            frame, chosen, views.means[view], views.log_spread, views.detail_log_spread[view]
        )
        grid = coarse + by_pixel(frame, fine) / 4
        grid += (jax.nn.logsumexp(joint) - grid.sum()) / grid.size
        return (rest + spread_out(frame, to_pose(frame, grid[None], pose, 1)))[0]

    maps = lax.map(one, as_planes(frame, images), batch_size=16)
    return maps.reshape(grid_shape(images.shape, frame.channels))
