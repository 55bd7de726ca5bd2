"""The detector that model files of format 1 hold. It still scores, but is no longer fitted.

It joins a HIP model's surprise on each level with that of small windows under one Gaussian.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hipjax._core.aliases import renamed
from hipjax._core.filtering import blur, weighted_blur
from hipjax._core.numerics import ceil_div, contract, divide, mean, pad_to, widened
from hipjax._core.poses import downconvert
from hipjax._core.printing import concise
from hipjax.anomaly.scanning import PLACES, standardised
from hipjax.data.batch import Planes
from hipjax.hip import context, inference
from hipjax.hip.analysis import with_edges
from hipjax.hip.model import Model
from hipjax.pyramid import lifting

CELL = 4
STEPS, REACH = (1, 3, 8), 2
"""Windows of `2 * REACH + 1` samples each way, at these spacings in cells."""


ORDINARY = 4.0
"""The Mahalanobis distance of its levels' surprises past which a whole image is unusual."""


@concise
@renamed(usual="mean", spread="std")
class WindowDetector(NamedTuple):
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


def skeleton(model: Model, scores: int) -> WindowDetector:
    """The shapes of a detector's arrays."""
    size, levels = (2 * REACH + 1) ** 2 * model.channels, model.config.depth
    places = (len(STEPS) + levels, PLACES, PLACES)
    shapes = (len(STEPS), size, size), places, places, (levels,), (levels, levels), (scores,)
    arrays: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return WindowDetector(model, *arrays)


class Cues(NamedTuple):
    """What is measured of a batch.

    Attributes:
        levels: `[N, levels, h, w]`, HIP's surprise on each level, about the image's own mean.
        totals: `[N, levels]`, that mean, in nats for each value.
        covered: `[N, levels]`, the share of each level's sites that it is over.
        shades: `[N, channels, h, w]`, brightness relative to the image's own.
        counted: `[N, 1, h, w]`, the share of each cell's pixels that count.
        extent: `[N, 2]`, the images' heights and widths in cells.
    """

    levels: Array
    totals: Array
    covered: Array
    shades: Array
    counted: Array
    extent: Array


def _measure(model: Model, planes: Planes) -> Cues:
    model, analysis = inference.analysed(model, planes)
    grid = tuple(ceil_div(n, CELL) for n in planes.pixels.shape[2:])

    def on_grid(x: Array, side: int) -> Array:
        """From a map with a value for each `side` pixels."""
        if side <= CELL:
            return downconvert(pad_to(x, tuple(n * CELL // side for n in grid)), CELL // side)
        return x.repeat(side // CELL, -2).repeat(side // CELL, -1)[..., : grid[0], : grid[1]]

    def average(x: Array, weights: Array) -> Array:
        return divide(
            (x * weights).sum((-2, -1), keepdims=True), weights.sum((-2, -1), keepdims=True)
        )

    levels, totals, covered = [], [], []
    for number, terms in enumerate(inference.site_terms(model, analysis)):
        is_data = analysis.whole(number)[:, None].astype(terms.dtype)
        surprise = -terms.reshape(is_data.shape) / (3 * model.channels)
        totals.append(total := average(surprise, is_data))
        covered.append(average(is_data, analysis.real(number)[:, None].astype(terms.dtype)))
        levels.append(on_grid(is_data * jnp.arcsinh(surprise - total), 2 ** (number + 1)))

    seen = planes.observed[:, None].astype(model.dtype)
    centred = seen * (planes.pixels.astype(model.dtype) - model.offset[None, :, None, None])
    own, counted = average(centred, seen), on_grid(seen, 1)
    gain = abs(own + model.offset[None, :, None, None]) + abs(model.scale)[None, :, None, None]
    shades = divide(on_grid(seen * (centred - own) / gain, 1), counted)
    shades = jnp.where(counted > 0, shades, weighted_blur(shades, counted, 3))
    extent = ceil_div(analysis.extent, CELL)
    for axis in (0, 1):
        shades = lifting.extend(shades, extent[:, axis, None, None, None], 0, 0, axis + 2)
    means, shares = (jnp.concatenate(x, 1)[..., 0, 0] for x in (totals, covered))
    return Cues(jnp.concatenate(levels, 1), means, shares, shades, counted, extent)


def _windows(shades: Array) -> list[Array]:
    """For each spacing `[values, N, h, w]`, each window less its mean."""
    result = []
    for step in STEPS:
        wide = blur(with_edges(shades, REACH * step), 0.45 * step if step > 1 else 0)
        offsets = context.Offsets(*(step * x for x in context.window(REACH)))
        samples = context.gather(wide, offsets).transpose(2, 0, 1, 3, 4)
        result.append(lax.collapse(samples - mean(samples.swapaxes(0, 1))[:, None], 0, 2))
    return result


def _maps(cues: Cues, whitening: Array) -> Array:
    """`[N, cues, h, w]`: the log of each window's Mahalanobis distance, then HIP's levels."""
    pairs = zip(whitening, _windows(cues.shades), strict=True)
    distances = jnp.stack([mean(contract("ij,jnyx->inyx", *x) ** 2) for x in pairs], 1)
    return jnp.concatenate(
        [jnp.log(distances + 0.01), weighted_blur(cues.levels, cues.counted, 2)], 1
    )


def cell_scores(det: WindowDetector, planes: Planes) -> tuple[Array, int]:
    """The map `[N, h, w]`, and its stride."""
    det, found = widened(det, planes.pixels.dtype), _measure(det.model, planes)
    z = standardised(_maps(found, det.whitening), det.mean, det.std, found.extent)
    windows, levels = jnp.split(z, [len(STEPS)], 1)
    finest, smoothed = windows[:, :1], functools.partial(weighted_blur, weights=found.counted)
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
    return local, CELL
