"""Learning the regions of one image from a first guess at them."""

import functools
from collections.abc import Callable
from typing import cast

import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax import classify
from hipjax._core.compiling import Static
from hipjax.classify import pooling
from hipjax.classify.calibration import Fitted
from hipjax.classify.classifier import Classifier
from hipjax.classify.textures import usual_config
from hipjax.classify.training import classifier_of
from hipjax.data import crops, engine
from hipjax.data.dequantising import dequantised
from hipjax.data.inputs import Field, ImageLike, Images, padded, prepare_one
from hipjax.data.masks import holes, with_holes
from hipjax.data.noise import generator
from hipjax.features import pooled
from hipjax.features.extractor import Extractor, Features, extractor_for
from hipjax.features.pooled import Pooled
from hipjax.hip.config import Config
from hipjax.hip.fit.together import fit_together
from hipjax.segment.labelling import Densities, labelled
from hipjax.segment.scribbles import is_ground, near
from hipjax.train.loop import StepContext, train
from hipjax.train.phases import Rounds

SCRIBBLE_REACH = 10
WINDOW = 2
"""The side, in cells, of the windows of features that a region teaches with."""

type Learner = Callable[[np.ndarray], Densities]
"""From regions `[classes, H, W]` of one image to their densities."""


def from_scribbles(
    key: Array,
    image: ImageLike,
    scribbles: Field,
    *,
    features: Features = None,
    missing: Field = None,
    config: Config | None = None,
    progress: bool = True,
) -> Classifier:
    """A classifier for `label_map`, from strokes on one image.

    `scribbles` is integers `[H, W]`: a class of 0 or more, or -1 off the strokes. It may also label
    every pixel. Each class is learned around its strokes, and then again from the regions that it
    wins. `features` and `config` are as in `classify.fit`, and so is the classes' numbering.
    """
    prepared, own = opened(image, missing, config, features)
    scribbles = np.asarray(scribbles)
    present = np.unique(scribbles[scribbles >= 0]) if scribbles.dtype.kind in "biu" else np.zeros(0)
    if scribbles.shape != prepared.shapes[0] or not 2 <= len(present) <= 64:
        raise ValueError(
            f"scribbles: expected integers {prepared.shapes[0]} with 2 to 64 classes, and -1 "
            f"elsewhere, got {scribbles.dtype} {scribbles.shape} with {len(present)}"
        )
    if scribbles.dtype.kind != "i" and is_ground(scribbles == 0, len(present)):
        raise ValueError(
            "scribbles: 0 seems to be the ground. Pass signed integers, with -1 off the strokes."
        )
    others = [(scribbles >= 0) & (scribbles != label) for label in present]
    strokes = np.stack([near(scribbles == label, SCRIBBLE_REACH) for label in present]) & ~np.stack(
        others
    )
    if not (seen := (strokes & ~holes(prepared.singles()[0])).any((1, 2))).all():
        raise ValueError(f"scribbles: class {present[seen.argmin()]} lies on missing pixels alone")
    if features is not None:
        fit = of_features(prepared, features)[0]
        regions = grown(prepared, deciding(fit), strokes, strokes)[0]
        names = () if present[-1] < len(present) else present.tolist()
        return classifier_of(fit(regions), np.full(len(present), 1 / len(present)), names)
    # Strokes are too narrow to teach the coarser levels.
    learner = of_pixels(key, prepared, usual_config(0).resolved(own.channels))
    images = [
        _only(prepared.singles()[0], x) for x in grown(prepared, learner, strokes, strokes)[0]
    ]
    return classify.fit(key, images, present, config=own, progress=progress)


def opened(
    image: ImageLike, missing: Field, config: Config | None, features: Features
) -> tuple[Images, Config]:
    if config is not None and features is not None:
        raise ValueError("choose one of `config` and `features`, which each set the model")
    prepared = prepare_one(image, missing, channel_axis=bool(config and config.channels))
    if min(height := prepared.shapes[0][0], width := prepared.shapes[0][1]) < 16:
        raise ValueError(f"image: expected one image of at least 16 x 16, got {(height, width)}")
    config = config or usual_config(height * width / 4)
    if config.channels not in (None, prepared.channels or 1):
        raise ValueError(
            f"image: expected {config.channels} channels, got {prepared.channels or 1}"
        )
    return prepared, config.resolved(prepared.channels)


def of_pixels(key: Array, prepared: Images, config: Config) -> Learner:
    """Fits a HIP model to each region."""
    (image,) = dequantised(key, prepared).singles()
    side, random = crops.side_for([image]), generator(key, 3)
    count = min(len(crops.cut(image, side)), crops.most(side, config.channels))

    def learned(regions: np.ndarray) -> Densities:
        groups = [crops.cut(_only(image, x), side) or crops.cut(image, side) for x in regions]
        return fit_together(
            key, [crops.some(random, x, count) for x in groups], config, side, count
        )[0]

    return learned


def of_features(
    prepared: Images, features: Features
) -> tuple[Callable[[np.ndarray], Fitted], np.ndarray]:
    """What fits Gaussians to regions of the image's features; and those, `[h, w, depth]` by cell.

    The features are taken once, from the whole image, so that no region's edge shows in them.
    """
    extractor = extractor_for(features, prepared.singles(), prepared.channels)
    given, reach = (extractor, Static(pooling.CELL)), extractor.reach("texture")
    values, pixels = engine.apply(pooled.windows, given, prepared, reach, as_numpy=True)
    return functools.partial(_fitted, extractor, values, pixels), values


def deciding(fit: Callable[[np.ndarray], Fitted]) -> Learner:
    return lambda regions: cast(Pooled, fit(regions).pooled)


def _fitted(
    extractor: Extractor, values: np.ndarray, pixels: np.ndarray, regions: np.ndarray
) -> Fitted:
    means, areas = [], []
    for region in regions:
        weights = pixels * _block_sums(region, pooling.CELL) / pooling.CELL**2
        weights = weights if weights.any() else pixels
        areas.append(_block_sums(weights, WINDOW))
        sums = _block_sums(values * weights[..., None], WINDOW)
        means.append(sums / np.maximum(areas[-1], 1e-9)[..., None])
    return pooling.fit_windows(extractor, means, areas, *[np.arange(len(regions))] * 2)


def grown(
    prepared: Images, learned: Learner, regions: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, Array]:
    """Twice, learn the regions `[classes, H, W]` and label the image. `kept` stay theirs."""

    def one_round(state: PyTree, _: StepContext) -> tuple[PyTree, float, None]:
        labels = labelled(learned(state[0]), np.ones(len(regions), np.float32), prepared)
        won = np.asarray(labels)[None] == np.arange(len(regions))[:, None, None]
        # Borders are uncertain, and a class that won nothing keeps what it had.
        inner = np.stack([~near(~own, 4) for own in won]) & ~kept.any(0) | kept
        following = np.where(inner.sum((1, 2), keepdims=True) > 256, inner, state[0])
        return (following, labels), float(np.mean(following == state[0])), None

    return train([Rounds("regions", 2, one_round)], (regions, None), progress=False)[0]


def _block_sums(x: np.ndarray, side: int) -> np.ndarray:
    whole = padded(np.asarray(x, np.float32), [n + -n % side for n in x.shape[:2]])
    return whole.reshape(len(whole) // side, side, -1, side, *x.shape[2:]).sum((1, 3))


def _only(image: np.ndarray, region: np.ndarray) -> np.ma.MaskedArray:
    return with_holes(image, holes(image) | ~region)
