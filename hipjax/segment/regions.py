"""Learning the regions of one image from a first guess at them."""

import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax import classify
from hipjax.classify.classifier import Classifier
from hipjax.classify.textures import usual_config
from hipjax.data import crops
from hipjax.data.dequantising import dequantised
from hipjax.data.inputs import Field, ImageLike, Images, prepare_one
from hipjax.data.masks import holes, with_holes
from hipjax.data.noise import generator
from hipjax.hip.config import Config
from hipjax.hip.fit.together import fit_together
from hipjax.segment.labelling import labelled
from hipjax.train.loop import StepContext, train
from hipjax.train.phases import Rounds

SCRIBBLE_REACH = 10


def from_scribbles(
    key: Array,
    image: ImageLike,
    scribbles: Field,
    *,
    missing: Field = None,
    config: Config | None = None,
    progress: bool = True,
) -> Classifier:
    """A classifier for `label_map`, from strokes on one image.

    `scribbles` is integers `[H, W]`: a class from 0 up, or -1 off the strokes. Each class is
    learned around its strokes, and then again from the regions that it wins.
    """
    prepared, config = opened(image, missing, config)
    scribbles = np.asarray(scribbles)
    if scribbles.shape != prepared.shapes[0] or scribbles.dtype.kind != "i" or scribbles.max() < 1:
        raise ValueError(
            f"scribbles: expected signed integers {prepared.shapes[0]} with classes 0, 1... and -1 "
            f"elsewhere, got {scribbles.dtype} {scribbles.shape}"
        )
    present = np.unique(scribbles[scribbles >= 0])
    if len(present) <= present[-1]:
        absent = np.flatnonzero(present != np.arange(len(present)))[0]
        raise ValueError(f"scribbles: class {absent} has no strokes")
    strokes = np.stack([near(scribbles == label, SCRIBBLE_REACH) for label in present])
    # Strokes are too narrow to teach the coarser levels.
    regions = grown(key, prepared, usual_config(0).resolved(config.channels), strokes, strokes)[0]
    images = [_only(prepared.singles()[0], region) for region in regions]
    return classify.fit(key, images, present, config=config, progress=progress)


def opened(image: ImageLike, missing: Field, config: Config | None) -> tuple[Images, Config]:
    prepared = prepare_one(image, missing, channel_axis=bool(config and config.channels))
    if min(height := prepared.shapes[0][0], width := prepared.shapes[0][1]) < 16:
        raise ValueError(f"image: expected one image of at least 16 x 16, got {(height, width)}")
    config = config or usual_config(height * width / 4)
    if config.channels not in (None, prepared.channels or 1):
        raise ValueError(
            f"image: expected {config.channels} channels, got {prepared.channels or 1}"
        )
    return prepared, config.resolved(prepared.channels)


def grown(
    key: Array, prepared: Images, config: Config, regions: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, Array]:
    """Twice, learn the regions `[classes, H, W]` and label the image. `kept` stay theirs."""
    (image,) = dequantised(key, prepared).singles()
    side, random = crops.side_for([image]), generator(key, 3)
    count = min(len(crops.cut(image, side)), crops.most(side, config.channels))

    def one_round(state: PyTree, _: StepContext) -> tuple[PyTree, float, None]:
        groups = [crops.cut(_only(image, x), side) or crops.cut(image, side) for x in state[0]]
        groups = [crops.some(random, group, count) for group in groups]
        models, objective = fit_together(key, groups, config, side, count)
        labels = labelled(models, np.ones(len(groups), np.float32), prepared)
        won = np.asarray(labels)[None] == np.arange(len(groups))[:, None, None]
        # Borders are uncertain, and a class that won nothing keeps what it had.
        inner = np.stack([~near(~own, 4) for own in won]) & ~kept.any(0) | kept
        return (
            (np.where(inner.sum((1, 2), keepdims=True) > 256, inner, state[0]), labels),
            objective,
            None,
        )

    return train([Rounds("regions", 2, one_round)], (regions, None), progress=False)[0]


def near(marks: np.ndarray, reach: int) -> np.ndarray:
    """Within `reach` pixels each way of a mark."""
    for _ in range(2):
        counts = np.cumsum(np.pad(marks, [(reach + 1, reach), (0, 0)]), 0, dtype=np.int32)
        marks = (counts[2 * reach + 1 :] > counts[: -2 * reach - 1]).T
    return marks


def _only(image: np.ndarray, region: np.ndarray) -> np.ma.MaskedArray:
    return with_holes(image, holes(image) | ~region)
