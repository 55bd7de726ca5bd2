"""A fitted detector, and its scores."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hipjax._core import thresholds
from hipjax._core.aliases import renamed
from hipjax._core.numerics import ceil_div, widened
from hipjax._core.printing import concise
from hipjax.anomaly import scanning, version1
from hipjax.anomaly.scanning import Usual
from hipjax.anomaly.version1 import WindowDetector
from hipjax.data import engine
from hipjax.data.batch import Map, Planes
from hipjax.data.buckets import Reach
from hipjax.data.inputs import Field, ImagesLike, prepare
from hipjax.data.shapes import check_type
from hipjax.data.units import check_units
from hipjax.features import trees
from hipjax.features.extractor import FILTERS, Extractor, levels_of


@concise
class Detector(NamedTuple):
    """What normal images are like.

    Attributes:
        extractor: what makes their feature maps.
        levels: the label tree over those maps, finest first.
        usual: how surprising each place of a normal image is to that tree.
        scores: those of normal images that were not trained on.
    """

    extractor: Extractor
    levels: list[trees.Level]
    usual: Usual
    scores: Array


type AnyDetector = Detector | WindowDetector


@renamed(canvases=None)
def score(
    det: AnyDetector,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    any_units: bool = False,
) -> Array:
    """`[...]`, high for the unusual: the peak of `score_map`. A list may be of any sizes.

    Images that are plainly in other units than the training images are refused, unless `any_units`.
    """
    return jax.device_put(_apply(det, images, any_units, sizes, missing)[0])


def score_map(
    det: AnyDetector,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    any_units: bool = False,
) -> Any:
    """`[..., H, W]`, about 0 where all is usual; for a list of images of mixed sizes, a list.

    If the whole image is unusual, all of its map is raised. Missing pixels and padding get 0.
    """
    return jax.device_put(_apply(det, images, any_units, sizes, missing)[1])


def threshold(det: AnyDetector, false_alarm: float = 0.05) -> float | Array:
    """The score that this share of normal images exceed. It also serves for their maps."""
    _check(det)
    # A maximum's tail has the scale by which it grows with the log of the area.
    least = det.usual.growth if isinstance(det, Detector) else 0.0
    return thresholds.exceeded_at(det.scores, false_alarm, "false_alarm", least)


def _apply(
    det: AnyDetector, images: ImagesLike, any_units: bool, *fields: Field
) -> tuple[Array, Any]:
    _check(det)
    units = det.extractor if isinstance(det, Detector) else det.model
    channels = det.extractor.channels if isinstance(det, Detector) else det.model.config.channels
    reach: Reach = det.extractor.reach("local") if isinstance(det, Detector) else "whole"
    prepared = prepare(images, channels, *fields)
    if not any_units:
        check_units(units.offset, units.scale, prepared)
    # The number of held-out scores would otherwise cost a compilation.
    return engine.apply(_scored, det._replace(scores=units.scale), prepared, reach, as_numpy=True)


def _scored(det: AnyDetector, planes: Planes) -> tuple[Array, Map]:
    if isinstance(det, Detector):
        cells, stride = _cell_scores(det, planes)
    else:
        cells, stride = version1.cell_scores(det, planes)
    # NaN, or a value so large that it overflows, is as unusual as can be.
    is_sound = jnp.isfinite(planes.pixels).all((1, 2, 3)) & jnp.isfinite(cells).all((1, 2))
    seen, cells = planes.observed, jnp.where(is_sound[:, None, None], cells, jnp.inf)
    pixels = cells.repeat(stride, 1).repeat(stride, 2)[:, : seen.shape[1], : seen.shape[2]]
    return jnp.where(seen, pixels, -jnp.inf).max((1, 2)), Map(jnp.where(seen, pixels, 0))


def _cell_scores(det: Detector, planes: Planes) -> tuple[Array, int]:
    det = widened(det, planes.pixels.dtype)
    maps, counted, stride = levels_of(det.extractor, planes)
    found = jnp.moveaxis(trees.surprise(det.levels, maps, counted), -1, 1)
    surprise = Planes(found, ceil_div(planes.extent, stride), ~counted[0])
    scan = scanning.Scan(stride, det.extractor.name == FILTERS)
    return scanning.scores(scan, det.usual, surprise), stride


def _check(det: AnyDetector) -> None:
    if not isinstance(det, WindowDetector):
        check_type("det", det, Detector, "hipjax.anomaly.Detector")
