"""Fitting a classifier, and choosing its kind."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from hipjax.classify import objects, textures
from hipjax.classify.calibration import ORDINARY, Fitted, HeldOut, calibrated
from hipjax.classify.classifier import Classifier, checked_priors, measure
from hipjax.collate import as_singles
from hipjax.hip.config import Config

CELLS = 8
LEAST_AGREEMENT = 0.06
"""Images are of objects if their layouts correlate by more than this, and more than by chance."""


def fit(
    key: Array,
    images: Any,
    labels: Any,
    any_orientation: bool = False,
    *,
    kind: Literal["objects", "textures"] | None = None,
    config: Config | None = None,
    priors: Any = None,
    names: Sequence[str] = (),
    progress: bool = True,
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
        progress: whether long work shows a bar on standard error.
    """
    images, channels = as_singles(key, images, None if config is None else config.channels)
    labels = _checked_labels(labels, len(images))
    classes = labels.max() + 1
    priors = checked_priors(np.ones(classes) if priors is None else priors, classes)
    if len(names) not in (0, classes):
        raise ValueError(f"names: expected {classes}, got {len(names)}")
    if kind not in ("objects", "textures", None) or (kind == "objects" and config is not None):
        raise ValueError(
            f"kind: expected 'objects' with no config, 'textures' or None, got {kind!r}"
        )
    sizes = sorted({image.shape[:2] for image in images})
    are_alike = len(sizes) == 1 and not any(map(np.ma.is_masked, images))
    if kind is None and config is None and _have_layout(images, labels, any_orientation):
        kind = "objects"
    if kind == "objects":
        if not are_alike:
            raise ValueError(
                f"images: centred objects need one size and no missing pixels, got {sizes[:4]}. "
                "Crop them to one size (--crop), or choose kind='textures' (--kind)."
            )
        fitted = objects.fit(key, np.stack(images), labels, any_orientation, progress)
    else:
        if any_orientation:
            images, labels = _turned(images), np.repeat(labels, 8)
        pixels = np.bincount(labels, [np.ma.count(image) / (channels or 1) for image in images])
        config = (config or textures.usual_config(np.median(pixels))).resolved(channels)
        fitted = textures.fit(key, images, labels, config, progress)
    calibration, names = calibrated(fitted), tuple(map(str, names))
    if kind == "objects" and len(images) == classes:  # No image could be held out.
        calibration = calibration._replace(memberships=calibration.memberships[:0])
    return Classifier(*fitted[:2], jax.device_put(priors), calibration, names)


def calibrate(clf: Classifier, images: Any, labels: Any) -> Classifier:
    """Calibrate again, on labelled images that were not trained on and are like those to come."""
    measured = jax.device_get(measure(clf, images))
    if measured.values.ndim != 1:
        raise ValueError(f"images: expected a list or one leading axis, got {np.shape(images)}")
    labels = _checked_labels(labels, len(measured.values))
    if labels.max() + 1 != len(clf.priors):
        raise ValueError(f"labels: expected all {len(clf.priors)} classes, got {labels.max() + 1}")
    bias, held_out = np.asarray(clf.calibration.bias), HeldOut(measured, labels)
    fitted = Fitted(clf.densities, clf.background, bias, held_out, 1.0, ORDINARY)
    return dataclasses.replace(clf, calibration=calibrated(fitted))


def _checked_labels(labels: Any, count: int) -> np.ndarray:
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


def _turned(images: list[Any]) -> list[Any]:
    return [
        np.rot90(side, turns)
        for image in images
        for side in (image, image[::-1])
        for turns in range(4)
    ]


def _have_layout(images: list[Any], labels: np.ndarray, any_orientation: bool) -> bool:
    """Whether images of a class agree on where they are bright or busy, apart from any shading."""
    usable = [i for i, image in enumerate(images) if min(image.shape[:2]) >= CELLS]
    if len(usable) < len(images):
        return len({image.shape for image in images}) == 1
    usable = np.random.default_rng(0).permutation(usable)[:1024].tolist()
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


def _layout(image: Any) -> np.ndarray:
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
