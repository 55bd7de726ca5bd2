"""Classifying by the means of feature maps."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.compiling import Static, program
from hipjax._core.numerics import divide
from hipjax.classify.calibration import Fitted, HeldOut, Measured
from hipjax.data import duplicates, engine
from hipjax.data.batch import Map, Planes
from hipjax.data.inputs import prepare
from hipjax.features import pooled
from hipjax.features.extractor import Extractor
from hipjax.features.pooled import WINDOW, Gaussians, Pooled

CELL = 8


def fit(
    extractor: Extractor,
    images: Sequence[np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
) -> Fitted:
    """The Gaussians, and what they say of images that they had not seen.

    Half of each class is held out at a time, with its `groups` whole. A class with too few of those
    holds out windows.
    """
    areas = [np.ma.count(x) / (extractor.channels or 1) for x in images]
    least, side = np.bincount(labels, areas).min(), WINDOW
    while side > 16 and least < 4 * side**2 and np.bincount(labels).min() < 4:
        side //= 2
    prepared = prepare(list(images), extractor.channels)
    values, pixels = engine.apply(
        pooled.windows,
        (extractor, Static(side)),
        prepared,
        extractor.reach("texture"),
        as_numpy=True,
    )
    return fit_windows(extractor, values, pixels, labels, groups)


def fit_windows(
    extractor: Extractor,
    values: Sequence[np.ndarray],
    pixels: Sequence[np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
) -> Fitted:
    """`fit`, from each image's grid of windows."""
    classes, areas = int(labels.max()) + 1, np.concatenate([np.ravel(x) for x in pixels])
    owners = np.repeat(np.arange(len(labels)), [x.size for x in pixels])
    # A half that held only slivers would teach nothing.
    largest = np.zeros(classes)
    np.maximum.at(largest, labels[owners], areas)
    owners = owners[kept := areas > largest[labels[owners]] / 8]
    vectors = np.concatenate([np.reshape(x, (-1, x.shape[-1])) for x in values])[kept]
    places = np.concatenate([np.arange(x.size) for x in pixels])[kept]
    areas, truth = areas[kept], labels[owners]
    if not (sound := np.isfinite(vectors).all(1)).all():
        raise ValueError(f"features: those of image {owners[sound.argmin()]} hold NaN or infinity")
    if (counts := np.bincount(truth, minlength=classes)).min() == 0:
        raise ValueError(f"class {counts.argmin()} has no pixels that are not missing")
    folds, units = np.zeros((2, len(truth)), int)
    for label in range(classes):
        own = np.flatnonzero(truth == label)
        sets, units[own] = groups[owners[own]], own[np.searchsorted(owners[own], owners[own])]
        if len(np.unique(sets)) < 3:
            sets, units[own] = sets * (places.max() + 1) + places[own], own
        halves = duplicates.halves_of(sets)
        folds[own] = halves if halves.any() else -1
    firsts, units = np.unique(units, return_inverse=True)
    sizes, means = np.bincount(units, areas), np.zeros((len(firsts), vectors.shape[1]))
    np.add.at(means, units, vectors * (areas / sizes[units])[:, None])

    distances = np.zeros((len(firsts), classes + 1))
    for fold in np.unique(folds[folds >= 0]):
        seen, unseen = folds != fold, folds[firsts] == fold
        part = pooled.fit(vectors[seen], areas[seen], truth[seen], classes)
        distances[unseen] = _distances(part, means[unseen])
    gaussians = pooled.fit(vectors, areas, truth, classes)
    if (folds < 0).all():  # Nothing can be held out.
        distances = _distances(gaussians, means) + 1
    usable = ((folds[firsts] >= 0) | (folds < 0).all()) & (sizes >= np.median(sizes) / 4)
    distances, sizes, truth = distances[usable], sizes[usable], truth[firsts][usable]
    typical = np.median(sizes)
    scaled = distances * np.minimum(sizes / typical, 1)[:, None]
    logs = np.log(np.maximum(scaled[np.arange(len(truth)), truth], 1e-3))
    # Each class's variance leans on all classes'.
    leaning = (np.bincount(truth, logs, classes) + 4 * logs.mean()) / (
        np.bincount(truth, None, classes) + 4
    )
    variances = np.append(np.exp(leaning), max(scaled[:, -1].mean(), 1e-3))
    dtype = extractor.scale.dtype
    final = Gaussians(*(np.asarray(x, dtype) for x in (*gaussians[:3], variances, typical)))  # type: ignore[arg-type]
    found = jax.device_get(_measured(final, distances.astype(dtype), sizes.astype(dtype)))
    model = Pooled(extractor, jax.device_put(final))
    return Fitted(None, None, np.zeros(classes), HeldOut(found, truth), pooled=model)


def measured(gaussians: Gaussians, sums: tuple[Array, Array]) -> Measured:
    """From `pooled.sums`."""
    totals, pixels = sums
    return _measured(
        gaussians, pooled.distances(gaussians, divide(totals, pixels[:, None])), pixels
    )


def local_ratios(model: Pooled, planes: Planes) -> tuple[Array, Array]:
    """`[N, h, w, classes]`, how much nearer each cell is to a class than to all; and its weight.

    A difference of two distances is linear in the features, so cells can be averaged afterwards.
    """
    values, weights, _ = pooled.cells(model.extractor, planes, CELL)
    distances = pooled.distances(model.gaussians, values)
    unit = model.gaussians.variances[:-1].mean().astype(distances.dtype)
    return (distances[..., -1:] - distances[..., :-1]) / unit, weights


def evidence(model: Pooled, planes: Planes) -> Map:
    """It adds up to the log-ratio that classes of one variance would have."""
    ratios, weights = local_ratios(model, planes)
    shares = divide(weights, weights.sum((1, 2), keepdims=True))[..., None] / CELL**2
    cells = ratios * shares * len(model.gaussians.centre) / 2
    height, width = planes.pixels.shape[2:]
    found = cells.repeat(CELL, 1).repeat(CELL, 2)[:, :height, :width]
    return Map(jnp.where(planes.observed[..., None], found, 0))


@program()
def _measured(gaussians: Gaussians, distances: Array, pixels: Array) -> Measured:
    log_probs, relative = pooled.log_probs(gaussians, distances, pixels)
    depth = jnp.full_like(pixels, len(gaussians.centre))
    return Measured(log_probs[:, :-1], log_probs[:, -1], depth, 0 * depth, relative[:, :-1])


def _distances(gaussians: Gaussians, vectors: np.ndarray) -> np.ndarray:
    """`pooled.distances` in NumPy, since each fold's count would cost a compilation."""
    white = (vectors - gaussians.centre) @ gaussians.whitening
    squares = (white**2).sum(1)[:, None] + (gaussians.means**2).sum(1)
    return np.maximum(squares - 2 * white @ gaussians.means.T, 0) / white.shape[1]
