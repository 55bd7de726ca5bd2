"""A fitted detector, and its scores."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hipjax._core import thresholds
from hipjax._core.aliases import renamed
from hipjax._core.numerics import contract, widened
from hipjax._core.printing import concise
from hipjax.anomaly import cues
from hipjax.data import engine
from hipjax.data.batch import Map, Planes
from hipjax.data.inputs import Field, ImagesLike, prepare
from hipjax.data.shapes import check_type
from hipjax.hip.model import Model

PLACES = 24
"""What is usual is kept at this many places each way, spread over an image whatever its size."""

ORDINARY = 4.0
"""The Mahalanobis distance of its levels' surprises past which a whole image is unusual."""


@concise
@renamed(usual="mean", spread="std")
class Detector(NamedTuple):
    """What normal images are like.

    Attributes:
        model: of normal images.
        whitening: `[steps, values, values]`, of their windows.
        mean, std: `[cues, PLACES, PLACES]`, of each cue.
        totals, total_whitening: the mean and the whitening of the levels' surprises.
        scores: those of normal images that were not trained on.
    """

    model: Model
    whitening: Array
    mean: Array
    std: Array
    totals: Array
    total_whitening: Array
    scores: Array


def skeleton(model: Model, scores: int) -> Detector:
    """The shapes of a detector's arrays."""
    size, levels = (2 * cues.REACH + 1) ** 2 * model.channels, model.config.depth
    places = (len(cues.STEPS) + levels, PLACES, PLACES)
    shapes = (len(cues.STEPS), size, size), places, places, (levels,), (levels, levels), (scores,)
    arrays: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return Detector(model, *arrays)


@renamed(canvases=None)
def score(
    det: Detector, images: ImagesLike, *, sizes: Field = None, missing: Field = None
) -> Array:
    """`[...]`, high for the unusual: the peak of `score_map`. A list may be of any sizes."""
    return jax.device_put(_apply(det, images, sizes, missing)[0])


def score_map(
    det: Detector, images: ImagesLike, *, sizes: Field = None, missing: Field = None
) -> Any:
    """`[..., H, W]`, in about standard deviations; for a list of images of mixed sizes, a list.

    Both too much and too little detail count. If the whole image is unusually flat, blurred or
    rough, all of the map is raised. Missing pixels and padding get 0.
    """
    return jax.device_put(_apply(det, images, sizes, missing)[1])


def threshold(det: Detector, false_alarm: float = 0.05) -> float | Array:
    """The score that this share of normal images exceed. It also serves for their maps."""
    _check(det)
    return thresholds.exceeded_at(det.scores, false_alarm, "false_alarm")


def _apply(det: Detector, images: ImagesLike, *fields: Field) -> tuple[Array, Any]:
    _check(det)
    prepared = prepare(images, det.model.config.channels, *fields)
    # The number of held-out scores would otherwise cost a compilation.
    return engine.apply(_scored, det._replace(scores=det.totals), prepared, "whole", as_numpy=True)


def _scored(det: Detector, planes: Planes) -> tuple[Array, Map]:
    return combined(widened(det, planes.pixels.dtype), planes, cues.measure(det.model, planes))


def combined(det: Detector, planes: Planes, found: cues.Cues) -> tuple[Array, Map]:
    """Peaks and maps."""
    rows, columns = hats(found)
    mean, std = (contract("npy,kpq,nqx->nkyx", rows, x, columns) for x in (det.mean, det.std))
    z = (cues.maps(found, det.whitening) - mean) / std
    windows, levels = jnp.split(z, [len(cues.STEPS)], 1)
    finest, smoothed = windows[:, :1], functools.partial(cues.smoothed, counted=found.counted)
    spots = jnp.maximum(smoothed(finest, sigma=0.7) - smoothed(finest, sigma=8) - 1, 0)
    # Calm windows are common, so they count only once they are extreme. The finest level's grain
    # varies with exposure, and is left to the totals.
    broad = jnp.maximum(windows[:, 1:], -windows[:, 1:] - 2).mean(1)
    broad += 2 * (abs(levels[:, min(1, levels.shape[1] - 1) :]).mean(1) - 0.8)
    local = (2 * spots + smoothed(broad[:, None], sigma=5))[:, 0]
    white = contract(
        "ij,nj->ni", det.total_whitening, found.covered * (found.totals - det.totals[None])
    )
    local += 2 * jnp.maximum(jnp.sqrt((white**2).sum(1) + 1e-9) - ORDINARY, 0)[:, None, None]

    # NaN, or a value so large that it overflows, is as unusual as can be.
    is_sound = jnp.isfinite(planes.pixels).all((1, 2, 3)) & jnp.isfinite(local).all((1, 2))
    seen, local = planes.observed, jnp.where(is_sound[:, None, None], local, jnp.inf)
    pixels = local.repeat(cues.CELL, 1).repeat(cues.CELL, 2)[:, : seen.shape[1], : seen.shape[2]]
    return jnp.where(seen, pixels, -jnp.inf).max((1, 2)), Map(jnp.where(seen, pixels, 0))


def hats(found: cues.Cues) -> list[Array]:
    """For rows and for columns, `[N, PLACES, cells]`: each cell's weights on the places near it."""
    result, dtype = [], found.shades.dtype
    for extent, length in zip(found.extent.T.astype(dtype), found.shades.shape[2:], strict=True):
        step = PLACES / jnp.maximum(extent, 1)[:, None, None]
        at = jnp.clip(
            (jnp.arange(length, dtype=dtype)[None, None] + 0.5) * step - 0.5, 0, PLACES - 1
        )
        weights = jnp.maximum(
            jnp.maximum(step, 1) - abs(at - jnp.arange(PLACES, dtype=dtype)[None, :, None]), 0
        )
        result.append(weights / weights.sum(1, keepdims=True))
    return result


def _check(det: Detector) -> None:
    check_type("det", det, Detector, "hipjax.anomaly.Detector")
