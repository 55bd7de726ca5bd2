"""A fitted detector, and its scores."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax import thresholds
from hipjax.anomaly import cues
from hipjax.batch import Batch, check, flatten, grid_shape, observed
from hipjax.canvases import Canvases, canvases_for
from hipjax.collate import collate, is_list, per_image
from hipjax.hip.model import Model
from hipjax.numerics import contract

PLACES = 24
"""What is usual is kept at this many places each way, spread over an image whatever its size."""

ORDINARY = 4.0
"""The Mahalanobis distance of its levels' surprises past which a whole image is unusual."""


class Detector(NamedTuple):
    """What normal images are like.

    Attributes:
        model: of normal images.
        whitening: `[steps, values, values]`, of their windows.
        usual, spread: `[cues, PLACES, PLACES]`, of each cue.
        totals, total_whitening: the mean and the whitening of the levels' surprises.
        scores: those of normal images that were not trained on.
    """

    model: Model
    whitening: Array
    usual: Array
    spread: Array
    totals: Array
    total_whitening: Array
    scores: Array


def skeleton(model: Model, scores: int) -> Detector:
    """The shapes of a detector's arrays."""
    size, levels = (2 * cues.REACH + 1) ** 2 * model.channels, model.config.levels
    places = (len(cues.STEPS) + levels, PLACES, PLACES)
    shapes = (len(cues.STEPS), size, size), places, places, (levels,), (levels, levels), (scores,)
    arrays: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return Detector(model, *arrays)


def score(det: Detector, images: Any, *, canvases: Canvases | None = None) -> Array:
    """`[...]`, high for the unusual: the peak of `score_map`. A list may be of any sizes.

    `canvases` chooses the shapes that a list is padded to; see `collate`.
    """
    _check(det)
    if canvases is None and _is_mixed(images):
        canvases = canvases_for(images)
    channels = det.model.config.channels
    return per_image(lambda batch: _scored(det, batch)[0], Batch(images), channels, canvases)


def score_map(det: Detector, images: Any) -> Any:
    """`[..., H, W]`, in about standard deviations; for a list of images of mixed sizes, a list.

    Both too much and too little detail count. If the whole image is unusually flat, blurred or
    rough, all of the map is raised. Masked pixels get 0.
    """
    _check(det)
    channels = det.model.config.channels
    if not _is_mixed(images):
        return _scored(det, check(Batch(images), channels))[1]
    return score_maps(det, images, canvases_for(images))


def score_maps(det: Detector, images: Any, canvases: Canvases) -> list[np.ndarray]:
    """`score_map` of each image of a list."""
    found = {}
    for indices, batch in collate(Batch(images), det.model.config.channels, canvases):
        for index, padded in zip(indices, np.asarray(_scored(det, batch)[1]), strict=False):
            found[index] = padded[: len(images[index]), : np.shape(images[index])[1]]
    return [found[index] for index in range(len(images))]


def threshold(det: Detector, false_alarm: float = 0.05) -> float:
    """The score that this share of normal images exceed. It also serves for their maps."""
    _check(det)
    return thresholds.exceeded_at(det.scores, false_alarm, "false_alarm")


def _scored(det: Detector, batch: Batch) -> tuple[Array, Array]:
    """Peaks and maps. The cues are compiled apart, so that training and scoring share them."""
    # The number of held-out scores would otherwise cost a compilation.
    return _combined(det._replace(scores=det.totals), batch, cues.measure(det.model, batch))


@jax.jit
def _combined(det: Detector, batch: Batch, found: cues.Cues) -> tuple[Array, Array]:
    rows, columns = hats(found)
    usual, spread = (
        contract("npy,kpq,nqx->nkyx", rows, x, columns) for x in (det.usual, det.spread)
    )
    z = (cues.maps(found, det.whitening) - usual) / spread
    windows, levels = jnp.split(z, [len(cues.STEPS)], 1)
    finest, smoothed = windows[:, :1], functools.partial(cues.smoothed, counted=found.counted)
    spots = jnp.maximum(smoothed(finest, spread=0.7) - smoothed(finest, spread=8) - 1, 0)
    # Calm windows are common, so they count only once they are extreme. The finest level's grain
    # varies with exposure, and is left to the totals.
    broad = jnp.maximum(windows[:, 1:], -windows[:, 1:] - 2).mean(1)
    broad += 2 * (abs(levels[:, min(1, levels.shape[1] - 1) :]).mean(1) - 0.8)
    local = (2 * spots + smoothed(broad[:, None], spread=5))[:, 0]
    white = contract(
        "ij,nj->ni", det.total_whitening, found.covered * (found.totals - det.totals[None])
    )
    local += 2 * jnp.maximum(jnp.sqrt((white**2).sum(1) + 1e-9) - ORDINARY, 0)[:, None, None]

    flat, _ = flatten(batch, det.model.config.channels)
    # NaN, or a value so large that it overflows, is as unusual as can be.
    is_sound = jnp.isfinite(flat.images).all((1, 2, 3)) & jnp.isfinite(local).all((1, 2))
    seen, local = observed(flat), jnp.where(is_sound[:, None, None], local, jnp.inf)
    pixels = local.repeat(cues.CELL, 1).repeat(cues.CELL, 2)[:, : seen.shape[1], : seen.shape[2]]
    shape = grid_shape(batch.images.shape, det.model.config.channels)
    peaks = jnp.where(seen, pixels, -jnp.inf).max((1, 2))
    return peaks.reshape(shape[:-2]), jnp.where(seen, pixels, 0).reshape(shape)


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


def _is_mixed(images: Any) -> bool:
    return is_list(images) and len(set(map(np.shape, images))) > 1


def _check(det: Detector) -> None:
    if not isinstance(det, Detector):
        raise TypeError(f"det: expected a hipjax.anomaly.Detector, got {type(det).__name__}")
