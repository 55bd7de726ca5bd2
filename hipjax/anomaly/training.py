"""Learning what is normal."""

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from hipjax.anomaly import scanning
from hipjax.anomaly.detector import Detector
from hipjax.anomaly.scanning import Scan, Usual
from hipjax.data import duplicates, engine
from hipjax.data.batch import Map, Planes
from hipjax.data.inputs import Field, ImagesLike, prepare, prepare_training
from hipjax.data.masks import holes
from hipjax.data.noise import generator
from hipjax.features import forest as forests
from hipjax.features.extractor import Features, extractor_for
from hipjax.features.forest import Forest
from hipjax.hip.config import Config
from hipjax.train.loop import Callback, History, StepContext, resumed, train
from hipjax.train.phases import Rounds

MOST_PIXELS = 2**25
"""The features of about this many are kept, or of four times as many with the default filters."""

STEADYING = 4.0
"""At each place, what is usual leans on the whole image's by this many images."""

SPREAD = 3.0
"""Surprise is compressed beyond this many of a typical image's deviations."""

GROSS = 8.0
"""An image that scores this many median deviations too high, as a blank frame does, is left out."""


def fit(
    key: Array,
    images: ImagesLike,
    *,
    features: Features = None,
    contamination: float = 0.0,
    config: Config | None = None,
    sizes: Field = None,
    missing: Field = None,
    start: PyTree = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Detector:
    """Learn from normal images: `[N, H, W]`, `[N, H, W, C]`, or a list of any sizes.

    Each image is also scored by a tree that has seen neither it nor its copies, for `threshold`.

    Args:
        key: seeds all that is random.
        images: may be masked.
        features: "resnet18" or "dinov2"; a folder with the weights of either; or a JAX function
            from `[N, H, W(, C)]` to maps `[N, h, w, depth]`. By default, oriented filters.
        contamination: the share of them that may hold unnoticed defects. That share, the most
            unusual, is left out. Stating too much raises the true rate of false alarms.
        config: only its `channels` are used.
        sizes, missing, start, history, progress, callback: as in `classify.fit`.
    """
    if not 0 <= contamination < 0.5:
        raise ValueError(f"contamination: expected at least 0 and under 0.5, got {contamination}")
    prepared = prepare_training(images, None if config is None else config.channels, sizes, missing)
    singles, groups = _chosen(key, prepared.singles(), MOST_PIXELS * (1 if features else 4))
    extractor = extractor_for(features, singles, prepared.channels)
    forest, count = forests.forest_of(extractor, singles), len(singles)
    scan = Scan(forest.stride, features is None)
    # Defects that are alike hide each other. So twice as many are set aside before choosing.
    dropped = min(round(contamination * count), count - 2)
    lengths = count, max(count - 2 * dropped, (count + 1) // 2, 2), count - dropped

    def one_round(state: PyTree, context: StepContext) -> tuple[PyTree, float, None]:
        before, scores, _ = state
        kept = _least_unusual(scores, groups, lengths[context.number])
        if np.array_equal(kept, before):
            return state, context.previous, None
        scores, usual, objective = _cross_validated(key, scan, forest, groups, kept)
        return (kept, scores, usual), objective, None

    def last_round(state: PyTree, _: StepContext) -> tuple[Detector, float, None]:
        kept, scores, usual = jax.device_get(state)
        # From as many trees as each fold had, or new images would score lower than held-out ones.
        levels, objective = forests.fitted(key, forest, kept, 1 - 1 / _fold_count(groups[kept]))
        return Detector(extractor, levels, *jax.device_put((usual, scores[kept]))), objective, None

    phases = [Rounds("folds", 3, one_round), Rounds("detector", 1, last_round)]
    state = resumed(start, history, lambda: (np.zeros(0, int), np.zeros(count, np.float32), None))
    return train(phases, state, history=history, progress=progress, callback=callback)[0]


def _chosen(key: Array, images: list[np.ndarray], most: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The images to learn from, and their groups. A lone one is cut up, to hold some of it out."""
    if not (images := [x for x in images if np.ma.count(x)]):
        raise ValueError("images: too few of their pixels hold data")
    order = generator(key, 1).permutation(len(images))
    pixels = np.cumsum([np.prod(images[n].shape[:2]) for n in order])
    images = [images[n] for n in np.sort(order[: max(int((pixels <= most).sum()), 4)])]
    if not (groups := duplicates.groups_of(images)).any():
        images, groups = _quarters(images[0]), np.arange(4)
    if min(min(image.shape[:2]) for image in images) < 8:
        raise ValueError("images: expected at least 8 pixels each way, or 16 for a single image")
    return images, groups


def _quarters(grid: np.ndarray) -> list[np.ndarray]:
    return [x for half in np.array_split(grid, 2) for x in np.array_split(half, 2, 1)]


def _least_unusual(scores: np.ndarray, groups: np.ndarray, length: int) -> np.ndarray:
    """At most `length` images, none of them grossly unusual, in two groups or more."""
    order = np.argsort(scores := np.asarray(scores), kind="stable")
    above = scores - np.median(scores)
    ordinary = int((above <= GROSS * max(float(np.median(abs(above))), 0.5)).sum())
    second = int((groups[order] != groups[order[0]]).argmax())
    return np.sort(order[: max(min(length, max(ordinary, round(0.75 * len(scores)))), second + 1)])


def _fold_count(groups: np.ndarray) -> int:
    """More for few images, of which each fold can then spare fewer."""
    return min(max(192 // len(groups), 4), 8, len(np.unique(groups)))


def _cross_validated(
    key: Array, scan: Scan, forest: Forest, groups: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, Usual, float]:
    """Each image's score where it was not seen, what is usual for the `kept`, and the objective."""
    count = _fold_count(groups[kept])
    folds = groups % count
    folds[kept] = duplicates.folds_of(generator(key, 2), groups[kept], count)
    found: dict[int, np.ndarray] = {}
    for fold in range(count):
        levels, objective = forests.fitted(key, forest, kept[folds[kept] != fold])
        unseen = np.flatnonzero(folds == fold)
        found |= zip(unseen.tolist(), forests.surprises(levels, forest, unseen), strict=True)
    maps = [found[n] for n in range(len(groups))]
    surprise, dtype = prepare(maps, 2), maps[0].dtype
    edge, values = _without_edges([maps[n] for n in kept])
    median = np.median(np.concatenate(values), 0)
    spread = SPREAD * np.median([x.std(0) for x in values], 0) + 1
    sites = np.array([np.ma.count(x) / 2 for x in maps])

    def usual(mean: ArrayLike, std: ArrayLike, growth: float = 0) -> Usual:
        fields = median, spread, edge, mean, std, np.median(sites[kept]), growth
        return Usual(*(np.asarray(x, dtype) for x in fields))  # type: ignore[arg-type]

    moments = engine.apply(scanning.moments, (scan, usual(0, 1)), surprise, "whole", as_numpy=True)
    for fold in range(count):
        others = usual(*_by_place(moments[kept[folds[kept] != fold]]))
        own = engine.apply(_map, (scan, others), surprise, "whole", as_numpy=True)
        found |= {
            n: np.ma.array(own[n], mask=holes(maps[n]))
            for n in np.flatnonzero(folds == fold).tolist()
        }
    growth = _growth([found[n] for n in kept])
    peaks = np.array([found[n].max() for n in range(len(groups))])
    scores = peaks - growth * np.log(sites / np.median(sites[kept]))
    return scores.astype(dtype), usual(*_by_place(moments[kept]), growth), objective


def _without_edges(maps: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """What surprise gains for each edge touched, by least squares; and each map less that."""
    values, touched = [], []
    for x in maps:
        counts = scanning.edges(x.shape[:2], np.array([x.shape[:2]]))[0]
        values.append(np.ma.getdata(x)[~holes(x)])
        touched.append(np.moveaxis(counts, 0, -1)[~holes(x)])
    away = (whole := np.concatenate(touched)) - whole.mean(0)
    edge = (away * np.concatenate(values)).sum(0) / np.maximum((away**2).sum(0), 1)
    return edge, [x - edge * own for x, own in zip(values, touched, strict=True)]


def _map(given: tuple[Scan, Usual], surprise: Planes) -> Map:
    return Map(scanning.scores(*given, surprise))


def _by_place(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of each cue, from each image's moments."""
    (weight, first, second), images = moments.sum(0, float), len(moments)
    lean = STEADYING * weight.mean((1, 2), keepdims=True) / images
    first, second = (
        (x + lean * x.sum((1, 2), keepdims=True) / weight.sum((1, 2), keepdims=True))
        / (weight + lean)
        for x in (first, second)
    )
    variance = np.maximum(second - first**2, 0)
    # Few images understate how much images differ, and so a wide blur leans on the narrowest.
    least = variance[0].mean() * (0.01 + 0.5 / images) + 1e-4
    return first, np.sqrt(variance + least)


def _growth(maps: list[np.ndarray]) -> float:
    """How peaks rise with the log of the area, from those of whole maps and of their quarters."""
    rises = [whole.max() - x.max() for whole in maps for x in _quarters(whole) if np.ma.count(x)]
    # The quarters of a small map are too alike. Gumbel's law gives the same scale from the peaks.
    low, high = np.quantile([whole.max() for whole in maps], [0.25, 0.75])
    return float(max(np.median(rises) / np.log(4), min((high - low) / 1.57, 0.6)))
