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
from hipjax.classify.classifier import Classifier, check_classifier
from hipjax.data import engine
from hipjax.data.batch import Map, Planes
from hipjax.data.inputs import Field, Images, ImagesLike, prepare
from hipjax.hip import inference
from hipjax.hip.analysis import with_edges
from hipjax.hip.model import Model, at_level

CELL = 4
DOUBT = 2.0
"""A finest site speaks against a class by at most this many nats, and a coarser one by a little
more. Otherwise one blemish would outvote its whole neighbourhood."""

AGREEMENT = 5.0
"""What a cell gains, in nats, by having the class of all its neighbours."""


def label_map(
    clf: Classifier,
    image: ImagesLike,
    *,
    smoothing: float = 12.0,
    sizes: Field = None,
    missing: Field = None,
) -> Array:
    """Integers `[..., H, W]`: each pixel's class, or -1 where it is missing or padding.

    Every level of every class's tree gives evidence. It is pooled widely at first and then less,
    while neighbouring cells come to agree.

    Args:
        clf: a classifier of textures, from `classify.fit` or `from_scribbles`.
        image: `[..., H, W(, C)]`.
        smoothing: in pixels. Regions much narrower than twice this are lost.
        sizes, missing: as in `hipjax.log_prob`. A list of mixed sizes gives a list.
    """
    check_classifier(clf)
    if not isinstance(clf.densities, Model):
        raise ValueError(
            "clf: it was fitted to centred objects, which have no regions. Fit it with "
            "kind='textures' (--kind textures), or look for them with `classify.detect`."
        )
    if not 0 < smoothing <= 256:
        raise ValueError(f"smoothing: expected more than 0 and at most 256, got {smoothing}")
    prepared = prepare(image, clf.channels, sizes, missing, finite=True)
    return labelled(clf.densities, clf.priors, prepared, smoothing)


def labelled(models: Model, priors: ArrayLike, images: Images, smoothing: float = 12.0) -> Array:
    return engine.apply(_labels, (models, priors, Static(float(smoothing))), images, "whole")


def blurred(cells: Array, sigma: float, planes: Planes, side: int) -> Array:
    """`blur` of `[..., N, h, w]`, a value for each `side` pixels, whose true edges repeat."""
    sizes = None if planes.sizes is None else ceil_div(planes.sizes, side)
    return blur(with_edges(cells, 0, sizes), sigma)


def _labels(given: tuple[Model, Array, Static], planes: Planes) -> Map:
    models, (height, width) = widened(given[0], planes.pixels.dtype), planes.pixels.shape[2:]
    grid, log_priors = (
        (ceil_div(height, CELL), ceil_div(width, CELL)),
        jnp.log(given[1].astype(models.dtype)),
    )
    analysis = inference.analysed(at_level(models, 0), planes)[1]  # The classes share their units.
    evidence = jnp.zeros((), models.dtype)
    for level, terms in enumerate(lax.map(lambda x: inference.site_terms(x, analysis), models)):
        terms = jnp.maximum(terms - terms.max(0, keepdims=True), -DOUBT * (1 + level))
        if level:
            side = 2 ** (level - 1)
            evidence += terms.repeat(side, 2).repeat(side, 3)[..., : grid[0], : grid[1]] / side**2
        else:
            evidence += 4 * downconvert(pad_to(terms, (2 * grid[0], 2 * grid[1])), 2)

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
