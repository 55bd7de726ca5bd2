"""Labelling each pixel by a classifier of textures."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax._core import loops
from hipjax._core.compiling import Static
from hipjax._core.filtering import blur
from hipjax._core.numerics import ceil_div, pad_to, widened
from hipjax._core.poses import downconvert
from hipjax.classify import pooling
from hipjax.classify.classifier import Classifier, check_classifier
from hipjax.data import engine
from hipjax.data.batch import Map, Planes
from hipjax.data.inputs import Field, Images, ImagesLike, prepare
from hipjax.data.units import check_units
from hipjax.features.pooled import Pooled
from hipjax.hip import inference
from hipjax.hip.analysis import with_edges
from hipjax.hip.model import Model, at_level

CELL = 4
DOUBT = 2.0
"""A finest site speaks against a class by at most this many nats, and a coarser one by a little
more. Otherwise one blemish would outvote its whole neighbourhood."""

AGREEMENT = 5.0
"""What a cell gains, in nats, by having the class of all its neighbours."""


type Densities = Model | Pooled
"""A stack of HIP models, or Gaussians on features."""


def label_map(
    clf: Classifier,
    image: ImagesLike,
    *,
    smoothing: float = 12.0,
    sizes: Field = None,
    missing: Field = None,
    any_units: bool = False,
) -> Array:
    """Integers `[..., H, W]`: each pixel's class, or -1 where it is missing or padding.

    Every level of every class's tree gives evidence, or with `features=` every cell. It is pooled
    widely at first and then less, while neighbouring cells come to agree.

    Args:
        clf: a classifier of textures, from `classify.fit` or `from_scribbles`.
        image: `[..., H, W(, C)]`.
        smoothing: in pixels. Regions much narrower than twice this are lost.
        sizes, missing: as in `hipjax.log_prob`. A list of mixed sizes gives a list.
        any_units: as in `classify.log_proba`.
    """
    check_classifier(clf)
    densities = clf.pooled if clf.densities is None else clf.densities
    if not isinstance(densities, Model | Pooled):
        raise ValueError(
            "clf: it was fitted to centred objects, which have no regions. Fit it with "
            "kind='textures' (--kind textures), or look for them with `classify.detect`."
        )
    if not 0 < smoothing <= 256:
        raise ValueError(f"smoothing: expected more than 0 and at most 256, got {smoothing}")
    prepared = prepare(image, clf.channels, sizes, missing, finite=True)
    if not any_units:
        check_units(*clf.units, prepared)
    return labelled(densities, clf.priors, prepared, smoothing)


def labelled(
    models: Densities, priors: ArrayLike, images: Images, smoothing: float = 12.0
) -> Array:
    reach = models.extractor.reach("local") if isinstance(models, Pooled) else "whole"
    return engine.apply(_labels, (models, priors, Static(float(smoothing))), images, reach)


def blurred(cells: Array, sigma: float, planes: Planes, side: int) -> Array:
    """`blur` of `[..., N, h, w]`, a value for each `side` pixels, whose true edges repeat."""
    sizes = None if planes.sizes is None else ceil_div(planes.sizes, side)
    return blur(with_edges(cells, 0, sizes), sigma)


def _of_pixels(models: Model, planes: Planes, grid: tuple[int, int]) -> Array:
    analysis = inference.analysed(at_level(models, 0), planes)[1]  # The classes share their units.
    evidence = jnp.zeros((), models.dtype)
    for level, terms in enumerate(lax.map(lambda x: inference.site_terms(x, analysis), models)):
        terms = jnp.maximum(terms - terms.max(0, keepdims=True), -DOUBT * (1 + level))
        if level:
            side = 2 ** (level - 1)
            evidence += terms.repeat(side, 2).repeat(side, 3)[..., : grid[0], : grid[1]] / side**2
        else:
            evidence += 4 * downconvert(pad_to(terms, (2 * grid[0], 2 * grid[1])), 2)
    return evidence


def _of_features(model: Pooled, planes: Planes, grid: tuple[int, int]) -> Array:
    ratios, weights = pooling.local_ratios(model, planes)
    ratios = jnp.moveaxis(ratios, -1, 0)
    terms = jnp.maximum(4 * (ratios - ratios.max(0, keepdims=True)), -6 * DOUBT) * weights[None]
    side = pooling.CELL // CELL
    return terms.repeat(side, 2).repeat(side, 3)[..., : grid[0], : grid[1]]


def _labels(given: tuple[Densities, Array, Static], planes: Planes) -> Map:
    models, (height, width) = widened(given[0], planes.pixels.dtype), planes.pixels.shape[2:]
    grid = ceil_div(height, CELL), ceil_div(width, CELL)
    if isinstance(models, Pooled):
        evidence = _of_features(models, planes, grid)
    else:
        evidence = _of_pixels(models, planes, grid)
    log_priors = jnp.log(given[1].astype(evidence.dtype))

    def smooth(cells: Array, sigma: float) -> Array:
        return blurred(cells, sigma, planes, CELL)

    def settled(logits: Array, sigma: float, steps: int) -> Array:
        own = smooth(evidence, sigma / 2) + log_priors[:, None, None, None] / sigma**2
        return loops.fori_loop(
            steps, lambda _, z: own + AGREEMENT * smooth(jax.nn.softmax(z, 0), sigma), logits
        )

    sigma = given[2].value / CELL
    logits = smooth(settled(settled(smooth(evidence, 4 / 3 * sigma), sigma, 6), sigma / 2, 4), 0)
    shape = (*logits.shape[:2], CELL * grid[0], CELL * grid[1])
    logits = jax.image.resize(jnp.maximum(logits, -1e9), shape, "linear")[..., :height, :width]
    return Map(jnp.where(planes.observed & ~jnp.isnan(logits).any(0), logits.argmax(0), -1))
