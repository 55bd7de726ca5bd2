"""Learning what is normal."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax import tiles
from hipjax.anomaly import cues
from hipjax.anomaly.detector import Detector, hats, score
from hipjax.batch import Batch
from hipjax.canvases import Canvases, canvases_for
from hipjax.collate import as_singles, collate
from hipjax.fitting.together import fit_together
from hipjax.hip.config import Config
from hipjax.hip.model import Model, at_level
from hipjax.noise import generator
from hipjax.numerics import contract
from hipjax.progress import progress_bar

STEADYING = 20.0
"""At each place, what is usual leans on the whole image's by this many cells."""


def fit(
    key: Array,
    images: Any,
    *,
    contamination: float = 0.0,
    config: Config | None = None,
    progress: bool = True,
) -> Detector:
    """Learn from normal images: `[N, H, W]`, `[N, H, W, C]`, or a list of any sizes.

    Each image is also scored by a detector that has not seen it, for `threshold`.

    Args:
        key: seeds all that is random.
        images: may be masked.
        contamination: the share of them that may hold unnoticed defects. That share, the most
            unusual, is left out. Stating too much raises the true rate of false alarms.
        config: of the HIP model. By default a small one, with fewer levels for less data.
        progress: whether long work shows a bar on standard error.
    """
    if not 0 <= contamination < 0.5:
        raise ValueError(f"contamination: expected at least 0 and under 0.5, got {contamination}")
    images, channels = as_singles(key, images, None if config is None else config.channels)
    if len(images) == 1:
        images = [x for half in np.array_split(images[0], 2) for x in np.array_split(half, 2, 1)]
    if min(min(image.shape[:2]) for image in images) < 2 * cues.CELL:
        raise ValueError("images: expected at least 8 pixels each way, or 16 for a single image")
    levels = tiles.levels_for(sum(map(_cells, images)) * cues.CELL**2, sites=500)
    config = config or Config.paper(levels, labels=8, scales=2)
    random, config, side = generator(key), config.resolved(channels), tiles.side_for(images)
    count = min(sum(len(tiles.cut(image, side)) for image in images), tiles.most(side, channels))
    canvases = canvases_for(images)

    def learned(numbers: np.ndarray) -> Detector:
        some = [images[number] for number in numbers]
        pieces = tiles.some(
            random, [tile for image in some for tile in tiles.cut(image, side)], count
        )
        model = at_level(fit_together(key, [pieces], config, side, count, progress=False), 0)
        return _around(model, some, canvases)

    def held_out(numbers: np.ndarray) -> np.ndarray:
        scores, order = np.zeros(len(images), np.float32), random.permutation(numbers)
        # With few images, a detector of half of them would be much worse than that of all.
        folds = np.array_split(order, min(max(96 // len(order), 2), len(order), 8))
        for unseen in progress_bar(folds, progress, unit="fold", leave=False):
            seen = np.setdiff1d(order, unseen)
            scores[unseen] = score(learned(seen), [images[n] for n in unseen], canvases=canvases)
        return scores[numbers]

    numbers = np.arange(len(images))
    scores, dropped = held_out(numbers), min(round(contamination * len(images)), len(images) - 2)
    if dropped:
        numbers = np.sort(np.argsort(scores)[:-dropped])
        scores = held_out(numbers)
    return jax.device_put(learned(numbers)._replace(scores=jnp.asarray(scores)))


def _around(model: Model, images: list[Any], canvases: Canvases) -> Detector:
    """The detector whose `model` this is."""
    batches = collate(Batch(images), model.config.channels, canvases)
    measured = [(len(indices), cues.measure(model, batch)) for indices, batch in batches]

    def summed(function: Callable[[cues.Cues], Array]) -> Any:
        return sum(np.asarray(function(found), float) for _, found in measured)

    size, products = (2 * cues.REACH + 1) ** 2 * model.channels, summed(_products)
    # Windows at a wide spacing overlap, so there are few to learn their covariance from.
    cells = sum(map(_cells, images))
    ridges = [1e-3 + 5 * step**2 / cells for step in cues.STEPS]
    pairs = zip(products / cells, ridges, strict=True)
    whitening = np.stack([_whitening(x, ridge * np.trace(x) / size + 1e-20) for x, ridge in pairs])
    weight, first, second = summed(functools.partial(_moments, whitening.astype(model.dtype)))
    first, second = (
        (x + STEADYING * x.sum((1, 2), keepdims=True) / weight.sum((1, 2), keepdims=True))
        / (weight + STEADYING)
        for x in (first, second)
    )
    rows = [np.array([found.totals, found.covered])[:, :count] for count, found in measured]
    totals, covered = np.concatenate(rows, 1)
    # Few images understate how much images differ, so a little is added to their spread.
    usual = (covered * totals).sum(0) / np.maximum(covered.sum(0), 1e-9)
    deviations = covered * (totals - usual)
    doubt = 0.02**2 + 0.5 * (deviations**2).mean() / len(totals) + 0.02 / len(totals)
    total_whitening = _whitening(deviations.T @ deviations / len(totals), doubt)
    fields = (
        whitening,
        first,
        np.sqrt(np.maximum(second - first**2, 0) + 1e-4),
        usual,
        total_whitening,
        np.zeros(0),
    )
    return Detector(model, *(jnp.asarray(x.astype(model.dtype)) for x in fields))


def _cells(image: Any) -> float:
    return np.ma.count(image) / np.prod(image.shape[2:]) / cues.CELL**2


def _whitening(covariance: np.ndarray, ridge: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance.astype(float))
    return vectors.T / np.sqrt(np.maximum(values, 0) + ridge)[:, None]


@jax.jit
def _products(found: cues.Cues) -> Array:
    """The sums of the windows' products, for each spacing."""
    windows, counted = cues.windows(found.shades), found.counted[None, :, 0]
    return jnp.stack([contract("inyx,jnyx->ij", x * counted, x) for x in windows])


@jax.jit
def _moments(whitening: Array, found: cues.Cues) -> Array:
    """The sums of 1, of each cue and of its square, by place."""
    maps = cues.maps(found, whitening)
    powers = jnp.stack([jnp.ones_like(maps), maps, maps**2]) * found.counted[None]
    rows, columns = hats(found)
    return contract("npy,mnkyx,nqx->mkpq", rows, powers, columns)
