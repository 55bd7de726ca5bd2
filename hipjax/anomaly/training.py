"""Learning what is normal."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core.compiling import program
from hipjax._core.numerics import contract
from hipjax.anomaly import cues
from hipjax.anomaly.detector import Detector, combined, hats
from hipjax.data import crops, tiling
from hipjax.data.batch import flatten
from hipjax.data.dequantising import dequantised
from hipjax.data.inputs import Field, Images, ImagesLike, padded, prepare, prepare_training
from hipjax.data.noise import generator
from hipjax.data.tiling import Tiles
from hipjax.hip.config import Config
from hipjax.hip.fit.together import fit_together
from hipjax.hip.model import Model, at_level
from hipjax.train.loop import Callback, History, StepContext, resumed, train
from hipjax.train.phases import Rounds

STEADYING = 20.0
"""At each place, what is usual leans on the whole image's by this many cells."""


def fit(
    key: Array,
    images: ImagesLike,
    *,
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

    Each image is also scored by a detector that has not seen it, for `threshold`.

    Args:
        key: seeds all that is random.
        images: may be masked.
        contamination: the share of them that may hold unnoticed defects. That share, the most
            unusual, is left out. Stating too much raises the true rate of false alarms.
        config: of the HIP model. By default a small one, with fewer levels for less data.
        sizes, missing, start, history, progress, callback: as in `classify.fit`.
    """
    if not 0 <= contamination < 0.5:
        raise ValueError(f"contamination: expected at least 0 and under 0.5, got {contamination}")
    prepared = prepare_training(images, None if config is None else config.channels, sizes, missing)
    plain, noisy = (_quartered(x.singles()) for x in (prepared, dequantised(key, prepared)))
    if min(min(image.shape[:2]) for image in plain) < 2 * cues.CELL:
        raise ValueError("images: expected at least 8 pixels each way, or 16 for a single image")
    cells, side = np.array(list(map(_cells, plain))), crops.side_for(plain)
    levels = crops.levels_for(cells.sum() * cues.CELL**2, sites=500)
    config = (config or Config.paper(levels, labels=8, scales=2)).resolved(prepared.channels)
    pieces, scored = [crops.cut(image, side) for image in noisy], prepare(plain, prepared.channels)
    count = min(sum(map(len, pieces)), crops.most(side, prepared.channels))

    def learned(seen: np.ndarray, *purpose: int) -> tuple[Detector, np.ndarray, float]:
        """A detector of some images, its scores of all, and its model's objective."""
        some = crops.some(generator(key, *purpose), [x for n in seen for x in pieces[n]], count)
        models, objective = fit_together(key, [some], config, side, count)
        return *_around(_first(models), scored, seen, cells[seen].sum()), objective

    def held_out(length: int) -> Rounds:
        """Folds of the `length` least unusual images. The others count as unseen in each."""
        # With few images, a detector of half of them would be much worse than that of all.
        folds = min(max(96 // length, 2), length, 8)

        def one_round(state: PyTree, context: StepContext) -> tuple[PyTree, float, None]:
            kept, scores = state
            kept = kept if context.number else np.sort(np.argsort(scores, kind="stable")[:length])
            unseen = np.array_split(generator(key, length).permutation(kept), folds)[context.number]
            _, found, objective = learned(
                seen := np.setdiff1d(kept, unseen), length, context.number + 1
            )
            found[seen] = scores[seen]
            return (kept, found), objective, None

        return Rounds("folds", folds, one_round)

    def last_round(state: PyTree, context: StepContext) -> tuple[Detector, float, None]:
        det, _, objective = learned(kept := np.asarray(state[0]))
        return det._replace(scores=jnp.asarray(state[1][kept])), objective, None

    # Defects that are alike hide each other. So twice as many are set aside before choosing.
    dropped = min(round(contamination * len(plain)), len(plain) - 2)
    cleaner = max(len(plain) - 2 * dropped, (len(plain) + 1) // 2, 2)
    lengths = [len(plain), cleaner, len(plain) - dropped] if dropped else [len(plain)]
    phases = [*map(held_out, lengths), Rounds("detector", 1, last_round)]
    state = resumed(start, history, lambda: (None, np.zeros(len(plain), np.float32)))
    return train(phases, state, history=history, progress=progress, callback=callback)[0]


def _quartered(images: list[np.ndarray]) -> list[np.ndarray]:
    """A lone image is cut up, so that some of it can be held out."""
    if len(images) > 1:
        return images
    return [x for half in np.array_split(images[0], 2) for x in np.array_split(half, 2, 1)]


def _around(
    model: Model, images: Images, seen: np.ndarray, cells: float
) -> tuple[Detector, np.ndarray]:
    """The detector that has this `model` and has `seen` some images; and its scores of all."""
    measured = []
    for tiles, pieces in tiling.cut(images, "whole"):
        numbers = np.array([piece.part for piece in pieces])
        weights = padded(np.isin(numbers, seen), [len(tiles.batch.images)])
        measured.append((numbers, weights, _measure(model, tiles)))

    def summed(function: Callable[[cues.Cues, np.ndarray], Array]) -> np.ndarray:
        return np.sum(
            jax.device_get([function(x, weights) for _, weights, x in measured]), 0, float
        )

    size, products = (2 * cues.REACH + 1) ** 2 * model.channels, summed(_products)
    # Windows at a wide spacing overlap, so there are few to learn their covariance from.
    ridges = [1e-3 + 5 * step**2 / cells for step in cues.STEPS]
    pairs = zip(products / cells, ridges, strict=True)
    whitening = np.stack([_whitening(x, ridge * np.trace(x) / size + 1e-20) for x, ridge in pairs])
    weight, first, second = summed(functools.partial(_moments, whitening.astype(model.dtype)))
    first, second = (
        (x + STEADYING * x.sum((1, 2), keepdims=True) / weight.sum((1, 2), keepdims=True))
        / (weight + STEADYING)
        for x in (first, second)
    )
    rows = [np.array([found.totals, found.covered])[:, weights] for _, weights, found in measured]
    totals, covered = np.concatenate(rows, 1)
    # Few images understate how much images differ, so a little is added to their std.
    mean = (covered * totals).sum(0) / np.maximum(covered.sum(0), 1e-9)
    deviations = covered * (totals - mean)
    doubt = 0.02**2 + 0.5 * (deviations**2).mean() / len(totals) + 0.02 / len(totals)
    total_whitening = _whitening(deviations.T @ deviations / len(totals), doubt)
    fields = (
        whitening,
        first,
        np.sqrt(np.maximum(second - first**2, 0) + 1e-4),
        mean,
        total_whitening,
        np.zeros(0),
    )
    det = Detector(model, *(jnp.asarray(x.astype(model.dtype)) for x in fields))
    scores = np.zeros(len(images), model.dtype)
    for (numbers, _, found), (tiles, _) in zip(measured, tiling.cut(images, "whole"), strict=True):
        scores[numbers] = np.asarray(_peaks(det, tiles, found))[: len(numbers)]
    return det, scores


def _cells(image: np.ndarray) -> float:
    return np.ma.count(image) / np.prod(image.shape[2:]) / cues.CELL**2


def _whitening(covariance: np.ndarray, ridge: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance.astype(float))
    return vectors.T / np.sqrt(np.maximum(values, 0) + ridge)[:, None]


@program()
def _first(models: Model) -> Model:
    return at_level(models, 0)


@program()
def _measure(model: Model, tiles: Tiles) -> cues.Cues:
    return cues.measure(model, flatten(tiles.batch, model.config.channels, tiles.window))


@program()
def _peaks(det: Detector, tiles: Tiles, found: cues.Cues) -> Array:
    return combined(det, flatten(tiles.batch, det.model.config.channels), found)[0]


@program()
def _products(found: cues.Cues, seen: Array) -> Array:
    """The sums of the windows' products, for each spacing."""
    windows, counted = (
        cues.windows(found.shades),
        jnp.where(seen[:, None, None], found.counted[:, 0], 0)[None],
    )
    return jnp.stack([contract("inyx,jnyx->ij", x * counted, x) for x in windows])


@program()
def _moments(whitening: Array, found: cues.Cues, seen: Array) -> Array:
    """The sums of 1, of each cue and of its square, by place."""
    maps = cues.maps(found, whitening)
    powers = jnp.stack([jnp.ones_like(maps), maps, maps**2]) * found.counted[None]
    powers = jnp.where(seen[None, :, None, None, None], powers, 0)
    rows, columns = hats(found)
    return contract("npy,mnkyx,nqx->mkpq", rows, powers, columns)
