"""Sliding a classifier over a scene."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.compiling import program
from hipjax._core.numerics import nms, power_of_two
from hipjax.classify.classifier import Classifier, check_classifier, measure, threshold
from hipjax.data import buckets, inputs
from hipjax.data.inputs import Field, ImageLike, padded
from hipjax.data.shapes import one_image
from hipjax.data.units import check_units
from hipjax.views.model import Views

BATCH, BLOCK = 128, 1024
"""The windows in one call, and the side of the part of a scene that is on the device at a time."""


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
    scene: ImageLike,
    *,
    ignore: Sequence[int] = (),
    least_probability: float = 0.5,
    false_rejection: float | None = 0.02,
    size: tuple[int, int] | None = None,
    stride: int | None = None,
    prepare: Callable[[np.ndarray], np.ndarray] | None = None,
    missing: Field = None,
    any_units: bool = False,
) -> Detections:
    """Classify each window of `[H, W(, C)]`, and keep the best of those that overlap by half.

    This cannot be traced. Windows with `missing` or masked pixels are passed over.

    Args:
        clf, scene: at the same scale.
        ignore: classes that are not to be reported, such as one for clutter.
        least_probability, false_rejection: what a window must pass; see `predict`.
        size: of the windows. For objects it is that of the training images; else 64 x 64.
        stride: between windows. By default the classifier's own shifts cover it with room to spare.
        prepare: a function to apply to each window first, such as a `Preparation`.
        any_units: as in `log_proba`.
    """
    check_classifier(clf)
    checked = inputs.prepare(scene, clf.channels, missing=missing, name="scene")
    one_image((part := checked.stacked()).images.shape, clf.channels, "scene")
    if prepare is None and not any_units:
        check_units(*clf.units, checked)
    if isinstance(clf.densities, Views):
        frame = clf.densities.frame
        size, stride = size or frame.size, stride or (frame.reach + 1) * 2**frame.levels
    height, width = size = size or (64, 64)
    grid, stride = checked.shapes[0], stride or min(size) // 4
    if grid[0] < height or grid[1] < width or stride < 1:
        raise ValueError(f"scene: expected one image of at least {size}, got {part.images.shape}")
    least = -np.inf if false_rejection is None else threshold(clf, false_rejection)
    pixels, holes = jax.device_get((part.images, part.missing))
    corners, answers = [np.zeros((0, 2), int)], []
    for some, windows in _windows(pixels, holes, size, stride, prepare):
        corners.append(some)
        answers.append(measure(clf, windows, None, None, True, least=least)[1])

    rows = [np.zeros((0, 3))]
    for some, (label, log_proba, membership) in zip(
        corners[1:], jax.device_get(answers), strict=True
    ):
        at = np.arange(len(some)), label[: len(some)]
        rows.append(np.column_stack([at[1], np.exp(log_proba[at]), membership[at]]))
    table = np.column_stack([np.concatenate(corners), np.concatenate(rows)])
    table = table[~np.isin(table[:, 2], [-1, *ignore]) & (table[:, 3] >= least_probability)]
    # Probabilities saturate, so windows are ranked by membership.
    whole = padded(table, [max(power_of_two(len(table)), 1024)])
    chosen, ranks = jax.device_get(
        _apart(whole[:, :2], whole[:, 4], len(table), np.array(size, float))
    )
    *places, probability, membership = table[chosen[ranks > -np.inf]].T
    top, left, label = (x.astype(int) for x in places)
    heights, widths = np.full_like(top, height), np.full_like(top, width)
    return Detections(top, left, heights, widths, label, probability, membership)


def _windows(
    pixels: np.ndarray,
    missing: np.ndarray | None,
    size: tuple[int, int],
    stride: int,
    prepare: Callable[[np.ndarray], np.ndarray] | None,
) -> Iterator[tuple[np.ndarray, Array | np.ndarray]]:
    """Corners, and a whole batch that begins with their windows."""
    lines = [
        np.unique([*range(0, n - m, stride), n - m])
        for n, m in zip(pixels.shape, size, strict=False)
    ]
    for origin in buckets.corners(pixels.shape[:2], (BLOCK, BLOCK)):
        own = (x[(x >= n) & (x < n + BLOCK)] - n for x, n in zip(lines, origin, strict=True))
        at = tuple(slice(n, n + BLOCK + m) for n, m in zip(origin, size, strict=True))
        corners = np.stack(np.meshgrid(*own, indexing="ij"), -1).reshape(-1, 2)
        if missing is not None and len(corners):
            holes = np.lib.stride_tricks.sliding_window_view(missing[at], size)
            corners = corners[[not holes[y, x].any() for y, x in corners]]
        block = jax.device_put(padded(pixels[at], [n + BLOCK for n in size]))
        for first in range(0, len(corners), BATCH):
            some = corners[first : first + BATCH]
            if prepare is None:
                yield some + origin, _cut(size, block, padded(some, [BATCH]))
            else:
                windows = [prepare(pixels[at][y : y + size[0], x : x + size[1]]) for y, x in some]
                yield some + origin, padded(np.stack(windows), [BATCH])


@program(0)
def _cut(size: tuple[int, int], block: Array, corners: Array) -> Array:
    cut = functools.partial(lax.dynamic_slice, block, slice_sizes=size + block.shape[2:])
    return jax.vmap(cut)(padded(corners, (len(corners), block.ndim)))


@program()
def _apart(corners: Array, ranks: Array, count: Array, size: Array) -> tuple[Array, Array]:
    """Of the first `count` windows, those that no better kept one is within half a window of."""

    def near(index: Array) -> Array:
        return (2 * abs(corners - corners[index][None]) <= size[None].astype(corners.dtype)).all(1)

    return nms(jnp.where(jnp.arange(len(ranks)) < count, ranks, -jnp.inf), near, len(ranks))
