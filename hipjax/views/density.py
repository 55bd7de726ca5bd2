"""The log-density of images under views, and its map."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hipjax._core import chunks
from hipjax._core.numerics import contract, divide, widened
from hipjax.data import engine
from hipjax.data.batch import Map, Planes
from hipjax.data.inputs import Field, Images, ImagesLike, prepare
from hipjax.views.features import (
    Features,
    analyse,
    blocks_seen,
    by_pixel,
    counted,
    details_in_block,
    details_in_cells,
    over_pixels,
    posed,
    to_pose,
)
from hipjax.views.model import Frame, Units, Views


def log_prob(
    views: Views, images: ImagesLike, *, sizes: Field = None, missing: Field = None
) -> Array:
    """The exact log-density of `[..., H, W(, C)]`, in nats and in the images' own units.

    The block under a coarsest pixel drops out if any of it is `missing`, or beyond the `sizes`.
    """
    return engine.apply(_log_prob, views, prepared(views.frame, images, sizes, missing), "fixed")


def pixel_log_prob(
    views: Views, images: ImagesLike, *, sizes: Field = None, missing: Field = None
) -> Array:
    """A map `[..., H, W]` that adds up to `log_prob`, under the most probable view and pose."""
    return engine.apply(pixel_terms, views, prepared(views.frame, images, sizes, missing), "fixed")


def prepared(frame: Frame, images: ImagesLike, *fields: Field) -> Images:
    found = prepare(images, frame.channels, *fields)
    if 0 in found.leading:
        return prepare(jnp.zeros((*found.leading, *frame.shape)), frame.channels)
    if wrong := set(found.shapes) - {frame.size}:
        raise ValueError(
            f"images: views were learned at {frame.size}, got {min(wrong)}. Crop the images, or "
            "search them with `classify.detect`."
        )
    return found


def log_probs(stacks: list[Views], planes: Planes) -> Array:
    """`[N, models]`, for stacks of models that all share their `frame` and `units`."""
    stacks, frame = widened(stacks, planes.pixels.dtype), stacks[0].frame
    units, forms = jax.tree.map(lambda x: x[0], stacks[0].units), list(map(linear_form, stacks))

    def chunk(pixels: Array, observed: Array | None) -> tuple[None, Array]:
        found, rest, lost = _features(frame, units, pixels, observed)
        sums = [jax.nn.logsumexp(scores(form, found, lost), (1, 3)) for form in forms]
        return None, jnp.concatenate(sums, 1) + rest.sum((1, 2))[:, None]

    floats = frame.poses * max(forms[0].weights.shape[-1], forms[0].constants.size)
    return chunks.map_items(chunk, (planes.pixels, _observed(planes)), floats, least=32)[1]


def _log_prob(views: Views, planes: Planes) -> Array:
    return log_probs([jax.tree.map(lambda x: x[None], views)], planes)[:, 0]


def _observed(planes: Planes) -> Array | None:
    return None if planes.sizes is None and planes.missing is None else planes.observed


def _features(
    frame: Frame, units: Units, pixels: Array, observed: Array | None
) -> tuple[Features, Array, Array | None]:
    """Those at each pose; what no view affects; and ones `[N, poses, 1, h, w]` at lost blocks."""
    found, rest = analyse(frame, units, pixels.astype(units.centre.dtype))
    if observed is None:
        return posed(frame, found), rest, None
    seen = blocks_seen(frame, observed)
    found = Features(jnp.where(seen, found.coarsest, 0), jnp.where(seen[:, None], found.energy, 0))
    lost = posed(frame, found._replace(coarsest=(~seen).astype(rest.dtype))).coarsest
    return posed(frame, found), jnp.where(counted(frame, observed), rest, 0), lost


class Form(NamedTuple):
    """Stacked models' terms as a linear function.

    Attributes:
        weights, constants: `[models, views, features]`, and with each term's probability.
        on_squares: `[models, channels, h, w]`, the weights on the coarsest pixels' squares.
        by_block: `[models, views, h, w]`, each coarsest pixel's share of the constants.
    """

    weights: Array
    constants: Array
    on_squares: Array
    by_block: Array


def linear_form(stack: Views) -> Form:
    precision = jnp.exp(-2 * stack.log_std)[:, None]
    weights = [stack.means * precision, -0.5 * jnp.exp(-2 * stack.detail_log_std)]
    counts = details_in_block(stack.frame).astype(precision.dtype)[None, None]
    by_block = -(0.5 * stack.means**2 * precision + stack.log_std[:, None]).sum(2)
    by_block -= by_pixel(stack.frame, (counts * stack.detail_log_std).sum((2, 3)))
    in_use = lax.stop_gradient(stack.active)
    log_prior = jnp.log(in_use / in_use.sum(1, keepdims=True) / stack.frame.poses)
    flat = jnp.concatenate([lax.collapse(x, 2) for x in weights], -1)
    return Form(flat, by_block.sum((2, 3)) + log_prior, -0.5 * precision[:, 0], by_block)


def scores(form: Form, found: Features, lost: Array | None = None) -> Array:
    """The log of each term, `[N, poses, models, views]`, less what no view affects."""
    flat = jnp.concatenate([lax.collapse(x, 2) for x in found], -1)
    squares = contract("npcyx,mcyx->npm", found.coarsest**2, form.on_squares)
    joint = contract("npd,mvd->npmv", flat, form.weights) + form.constants[None, None]
    if lost is not None:
        joint -= contract("npyx,mvyx->npmv", lost[:, :, 0], form.by_block)
    return joint + squares[..., None]


def terms(
    frame: Frame, found: Features, means: Array, log_std: Array, detail_log_std: Array
) -> tuple[Array, Array]:
    """One posed image under one view: the terms of `scores` by coarsest pixel, and by cell."""
    coarse = -0.5 * (found.coarsest - means) ** 2 * jnp.exp(-2 * log_std) - log_std
    counts = details_in_cells(frame).astype(means.dtype)
    fine = -0.5 * found.energy * jnp.exp(-2 * detail_log_std) - counts * detail_log_std
    return coarse.sum(0), fine.sum((0, 1))


def pixel_terms(views: Views, planes: Planes) -> Map:
    views, frame = widened(views, planes.pixels.dtype), views.frame
    form = linear_form(jax.tree.map(lambda x: x[None], views))

    def one(image: tuple[Array, Array | None]) -> Array:
        moved, rest, lost = _features(frame, views.units, *jax.tree.map(lambda x: x[None], image))
        joint = scores(form, moved, lost)[0, :, 0]
        pose, view = jnp.unravel_index(joint.argmax(), joint.shape)
        chosen = jax.tree.map(lambda x: x[0, pose], moved)
        coarse, fine = terms(
            frame, chosen, views.means[view], views.log_std, views.detail_log_std[view]
        )
        seen = jnp.ones_like(coarse) if lost is None else 1 - lost[0, pose, 0]
        grid = seen * (coarse + by_pixel(frame, fine) / 4)
        grid += seen * divide(jax.nn.logsumexp(joint) - grid.sum(), seen.sum())
        return (rest + over_pixels(frame, to_pose(frame, grid[None], pose, 1)))[0]

    return Map(lax.map(one, (planes.pixels, _observed(planes)), batch_size=16))
