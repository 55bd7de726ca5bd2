"""Sliding a classifier over a scene."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hipjax.batch import as_array, grid_shape
from hipjax.classify.classifier import Classifier, check_classifier, predict
from hipjax.masks import unmasked
from hipjax.views.model import Views

BATCH = 128


class Detections(NamedTuple):
    """Windows of a scene, best first. Each field is a NumPy array `[count]`."""

    top: np.ndarray
    left: np.ndarray
    height: np.ndarray
    width: np.ndarray
    label: np.ndarray
    probability: np.ndarray
    membership: np.ndarray


def detect(
    clf: Classifier,
    scene: Any,
    *,
    ignore: Sequence[int] = (),
    least_probability: float = 0.5,
    false_rejection: float | None = 0.02,
    size: tuple[int, int] | None = None,
    stride: int | None = None,
    prepare: Any = None,
) -> Detections:
    """Classify each window of `[H, W(, C)]`, and keep the best of those that overlap by half.

    This runs on the host, a batch of windows at a time. Windows with masked pixels are passed over.

    Args:
        clf, scene: at the same scale.
        ignore: classes that are not to be reported, such as one for clutter.
        least_probability, false_rejection: what a window must pass; see `predict`.
        size: of the windows. For objects it is that of the training images; else 64 x 64.
        stride: between windows. By default the classifier's own shifts cover it with room to spare.
        prepare: a function to apply to each window first, such as a `Preparation`.
    """
    check_classifier(clf)
    pixels = as_array(unmasked(scene))
    if isinstance(clf.densities, Views):
        frame = clf.densities.frame
        size, stride = size or frame.size, stride or (frame.reach + 1) * 2**frame.levels
    height, width = size = size or (64, 64)
    grid, stride = grid_shape(pixels.shape, clf.channels, "scene"), stride or min(size) // 4
    if len(grid) != 2 or grid[0] < height or grid[1] < width or stride < 1:
        raise ValueError(f"scene: expected one image of at least {size}, got {pixels.shape}")
    tops, lefts = (
        np.unique([*range(0, n - m, stride), n - m]) for n, m in zip(grid, size, strict=True)
    )
    pixels, mask = np.asarray(pixels), np.ma.getmask(scene)
    corners = [
        (y, x)
        for y in tops
        for x in lefts
        if not np.any(mask) or not mask[y : y + height, x : x + width].any()
    ]
    rows = []
    for start in range(0, len(corners), BATCH):
        some = corners[start : start + BATCH]
        windows = [(prepare or np.asarray)(pixels[y : y + height, x : x + width]) for y, x in some]
        batch = np.stack(windows + windows[:1] * (BATCH - len(some)))
        answers = map(np.asarray, predict(clf, batch, false_rejection))
        for (y, x), label, log_proba, membership in zip(some, *answers, strict=False):
            if label >= 0 and label not in ignore and np.exp(log_proba[label]) >= least_probability:
                rows.append((y, x, label, np.exp(log_proba[label]), membership[label]))
    # Probabilities saturate, so windows are ranked by membership.
    table = np.array(sorted(rows, key=lambda row: -row[-1]), float).reshape(-1, 5)
    top, left, label, probability, membership = table[_apart(table[:, :2], size)].T
    top, left, label = (x.astype(int) for x in (top, left, label))
    heights, widths = np.full_like(top, height), np.full_like(top, width)
    return Detections(top, left, heights, widths, label, probability, membership)


def _apart(corners: np.ndarray, size: tuple[int, int]) -> list[int]:
    """The windows that no earlier kept one is within half a window of."""
    kept, free = [], np.ones(len(corners), bool)
    for index, corner in enumerate(corners):
        if free[index]:
            kept.append(index)
            free &= (2 * abs(corners - corner) > size).any(1)
    return kept
