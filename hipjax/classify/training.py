"""Fitting a classifier, and choosing its kind."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax.classify import objects, textures
from hipjax.classify.calibration import ORDINARY, Fitted, HeldOut, calibrated
from hipjax.classify.classifier import Classifier, checked_priors, measure
from hipjax.data.dequantising import dequantised
from hipjax.data.inputs import Field, ImagesLike, prepare_training
from hipjax.data.noise import generator
from hipjax.data.tiling import float_type
from hipjax.hip.config import Config
from hipjax.train.loop import Callback, History, StepContext, resumed, train
from hipjax.train.phases import Rounds

CELLS = 8
LEAST_AGREEMENT = 0.06
"""Images are of objects if their layouts correlate by more than this, and more than by chance."""


def fit(
    key: Array,
    images: ImagesLike,
    labels: Field,
    any_orientation: bool = False,
    *,
    kind: Literal["objects", "textures"] | None = None,
    config: Config | None = None,
    priors: Field = None,
    names: Sequence[str] = (),
    sizes: Field = None,
    missing: Field = None,
    start: PyTree = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Classifier:
    """Learn a density for each class, and calibrate them.

    Args:
        key: seeds all that is random.
        images: `[N, H, W]`, `[N, H, W, C]`, or a list of single images.
        labels: integers `[N]`, from 0 to the number of classes less one.
        any_orientation: whether an image may be turned by any angle, or flipped.
        kind: "objects" are centred in images of one size, and get `Views`. "textures" may have any
            sizes or be masked, and get HIP models. By default, images are taken for objects if
            those of a class agree on where their bright and their busy parts are.
        config: for textures, that of the HIP models. Giving one chooses textures.
        priors: the classes' probabilities. By default they are equal, whatever the training counts.
        names: of the classes.
        sizes, missing, progress: as in `hipjax.fit`.
        start, history, callback: the callback gets the state of training and its history after each
            step. To resume, give those back with the same key and arguments.
    """
    prepared = prepare_training(images, None if config is None else config.channels, sizes, missing)
    singles, truth = prepared.singles(), _checked_labels(labels, len(prepared))
    classes = truth.max() + 1
    shares = checked_priors(np.ones(classes) if priors is None else priors, classes)
    if len(names) not in (0, classes):
        raise ValueError(f"names: expected {classes}, got {len(names)}")
    if kind not in ("objects", "textures", None) or (kind == "objects" and config is not None):
        raise ValueError(
            f"kind: expected 'objects' with no config, 'textures' or None, got {kind!r}"
        )
    if kind is None and config is None and _have_layout(key, singles, truth, any_orientation):
        kind = "objects"
    if kind == "objects":
        shapes = sorted({image.shape[:2] for image in singles})
        if len(shapes) > 1 or any(map(np.ma.is_masked, singles)):
            raise ValueError(
                f"images: centred objects need one size and no missing pixels, got {shapes[:4]}. "
                "Crop them to one size (--crop), or choose kind='textures' (--kind)."
            )
        # Views have floors under their deviations, and so no use for dequantising.
        plan = objects.plan(
            key, np.stack(singles).astype(float_type(singles[0])), truth, any_orientation
        )
    else:
        noisy = dequantised(key, prepared).singles()
        if any_orientation:
            singles, noisy, truth = _turned(singles), _turned(noisy), np.repeat(truth, 8)
        pixels = np.bincount(truth, [np.ma.count(x) / (prepared.channels or 1) for x in singles])
        config = (config or textures.usual_config(np.median(pixels))).resolved(prepared.channels)
        plan = textures.plan(key, singles, noisy, truth, config)

    def last_round(state: PyTree, _: StepContext) -> tuple[Classifier, float, None]:
        calibration = calibrated(fitted := plan.finish(state))
        if kind == "objects" and len(singles) == classes:  # No image could be held out.
            calibration = calibration._replace(memberships=calibration.memberships[:0])
        parts = fitted.densities, fitted.background, jax.device_put(shares), calibration
        found, own = fitted.held_out.measured.log_probs, fitted.held_out.labels
        return (
            Classifier(*parts, tuple(map(str, names))),
            float(np.mean(np.argmax(found, 1) == own)),
            None,
        )

    phases = [*plan.phases, Rounds("calibration", 1, last_round)]
    state = resumed(start, history, lambda: plan.state)
    return train(
        phases, state, plan.problem, history=history, progress=progress, callback=callback
    )[0]


def calibrate(
    clf: Classifier,
    images: ImagesLike,
    labels: Field,
    *,
    sizes: Field = None,
    missing: Field = None,
) -> Classifier:
    """Calibrate again, on labelled images that were not trained on and are like those to come."""
    measured = jax.device_get(measure(clf, images, sizes, missing)[0])
    if measured.values.ndim != 1:
        raise ValueError(
            f"images: expected a list or one leading axis, got {measured.values.shape}"
        )
    if not (sound := np.isfinite(measured.log_probs).all(1)).all():
        raise ValueError(f"images: image {sound.argmin()} holds NaN, infinity or huge values")
    labels = _checked_labels(labels, len(measured.values))
    if labels.max() + 1 != len(clf.priors):
        raise ValueError(f"labels: expected all {len(clf.priors)} classes, got {labels.max() + 1}")
    bias, held_out = np.asarray(clf.calibration.bias), HeldOut(measured, labels)
    fitted = Fitted(clf.densities, clf.background, bias, held_out, 1.0, ORDINARY)
    return dataclasses.replace(clf, calibration=calibrated(fitted))


def _checked_labels(labels: Field, count: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape != (count,) or labels.dtype.kind not in "biu":
        raise ValueError(f"labels: expected {count} integers, got {labels.dtype} {labels.shape}")
    present = np.unique(labels := labels.astype(np.int64))
    if present[0] < 0 or len(present) < 2:
        raise ValueError(
            f"labels: expected two or more classes, numbered from 0, got {present[:9]}"
        )
    if (gaps := np.flatnonzero(present != np.arange(len(present)))).size:
        raise ValueError(
            f"labels: class {gaps[0]} has no images. Number the classes 0, 1, 2 and on."
        )
    return labels


def _turned(images: list[np.ndarray]) -> list[np.ndarray]:
    return [
        np.rot90(side, turns)
        for image in images
        for side in (image, image[::-1])
        for turns in range(4)
    ]


def _have_layout(
    key: Array, images: list[np.ndarray], labels: np.ndarray, any_orientation: bool
) -> bool:
    """Whether images of a class agree on where they are bright or busy, apart from any shading."""
    usable = [i for i, image in enumerate(images) if min(image.shape[:2]) >= CELLS]
    if len(usable) < len(images):
        return len({image.shape for image in images}) == 1
    usable = generator(key, 4).permutation(usable)[:1024].tolist()
    maps, labels = np.array([_layout(images[i]) for i in usable]), labels[usable]
    pairs = ~np.eye(len(maps), dtype=bool)
    within = pairs & (labels[:, None] == labels[None])
    groups = [within if within.any() else pairs]
    if any_orientation:  # One class may be of objects and the other of clutter.
        groups += [within & (labels == label) for label in np.unique(labels)[:4]]
    likeness = np.einsum("ikd,jkd->kij", maps, maps)
    return any(
        likeness[:, group].mean(1).max()
        > np.clip(1.3 / np.sqrt(group.sum() / 2), LEAST_AGREEMENT, 0.5)
        for group in groups
        if group.any()
    )


def _layout(image: np.ndarray) -> np.ndarray:
    """Unit vectors `[2, cells]` of brightness and of busyness, with any plane taken out."""
    grey = np.ma.filled(image, np.ma.mean(image)).reshape(*image.shape[:2], -1).mean(-1, float)
    maps = np.stack([grey, np.hypot(*np.gradient(grey))])
    for axis in (1, 2):
        edges = np.linspace(0, maps.shape[axis], CELLS + 1).astype(int)
        maps = np.add.reduceat(maps, edges[:-1], axis) / np.expand_dims(
            np.diff(edges), (0, 3 - axis)
        )
    rows, columns = np.indices((CELLS, CELLS)).reshape(2, -1)
    planes = np.linalg.qr(np.column_stack([np.ones(CELLS**2), rows, columns]))[0]
    maps = maps.reshape(2, -1)
    maps -= maps @ planes @ planes.T
    return maps / (np.linalg.norm(maps, axis=1, keepdims=True) + 1e-30)
