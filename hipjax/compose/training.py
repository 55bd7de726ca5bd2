"""Learning a terminal from images with marked places, against the clutter most like it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.aliases import renamed
from hipjax._core.compiling import program
from hipjax.compose import terminals
from hipjax.compose.mipmap import GRIDS, FeatureKind, Mipmap, as_grey, features_of, mipmap_of, views
from hipjax.compose.terminals import Terminal
from hipjax.data.inputs import ImageLike, Images
from hipjax.data.noise import generator
from hipjax.templates.contrasting import Contrast, contrast
from hipjax.train.loop import Callback, History, StepContext, resumed, train
from hipjax.train.phases import Rounds

TILE, TAKEN, AT_ONCE = (16, 32), 12, 8
"""The poses searched for clutter at a time, how many are taken, and the marks in one call."""

_NOWHERE = np.zeros((0, 3))

KEPT = 0.3
"""The share of a round's patches, highest scores first, that join the clutter."""


class Mark(NamedTuple):
    """Where a part is in an image: its centre and height in pixels, and its label if it has one."""

    row: float
    column: float
    height: float
    label: str = ""


@renamed(spread="jitter")
def fit_terminal(
    key: Array,
    images: Sequence[ImageLike],
    marks: Sequence[Sequence[Mark]],
    backgrounds: Sequence[ImageLike],
    *,
    shape: tuple[int, ...],
    box: tuple[float, float] | None = None,
    features: FeatureKind = "edges",
    count: int = 8,
    rivals: int = 24,
    overlap: float = 0.0,
    rounds: int = 4,
    tiles: int = 2500,
    updates: int = 1000,
    jitter: float = 0.1,
    start: Terminal | None = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Terminal:
    """Train a terminal by `templates.contrast`, each round against the last one's worst mistakes.

    Its log-ratio is against such clutter, and so lower than that against a random patch.

    Args:
        key: seeds all that is random.
        images, marks: grey images, and for each of them every instance of the part.
        backgrounds: grey images without the part. They may be masked, as may the images.
        shape: the templates' height and width in pixels, which should include some context.
        box: the part's own height and width within that; by default all of it.
        features, overlap: see `Terminal`.
        count, rivals, updates: as for `templates.contrast`, in each round.
        rounds, tiles: how often to look for clutter, and in how many pieces of the images.
        jitter: how far, as a log, the part's scale may be off. About half of a search's step.
        start: a terminal with the same labels and counts, to go on from.
        history, progress, callback: as in `hipjax.fit`, with a step for each round.
    """
    if len(images) != len(marks) or not any(map(len, marks)) or not len(backgrounds):
        raise ValueError("expected a list of marks for each image, some marks and some backgrounds")
    if features not in GRIDS or min(rounds, tiles) < 1:
        raise ValueError(f"expected features in {list(GRIDS)}, and positive rounds and tiles")
    random, (cell, *_), box = generator(key), GRIDS[features], (*(box or shape),)
    cells = shape[0] // cell, shape[1] // cell
    marks = [[Mark(*mark) for mark in own] for own in marks]
    labels = tuple(sorted({mark.label for own in marks for mark in own}))
    kinds = np.array([labels.index(mark.label) for own in marks for mark in own])
    places = [np.reshape([(*x[:2], x[2] / box[0]) for x in own], (-1, 3)) for own in marks]
    if not all(np.isfinite(x).all() and (x[:, 2] > 0).all() for x in places):
        raise ValueError("marks: expected finite places and positive heights")
    marked, plain = ([as_grey(x, name="images") for x in own] for own in (images, backgrounds))
    patches = np.concatenate(
        [
            _marked(random, *pair, features, cells, jitter)
            for pair in zip(marked, places, strict=True)
        ]
    )
    if start is not None and (
        start.clutter is None or (start.labels, start.cells) != (labels, cells)
    ):
        raise ValueError("start: expected a result of fit_terminal with these labels and shape")

    def one_round(
        terminal: Terminal | None, context: StepContext
    ) -> tuple[Terminal, float, np.ndarray]:
        random, found = generator(key, context.number + 1), []
        # Half the tiles are of backgrounds, and half around marks, where near misses are.
        for pool, where in [(plain, [_NOWHERE] * len(plain)), (marked, places)]:
            chosen = np.bincount(random.integers(len(pool), size=(tiles + 1) // 2))
            for index in chosen.nonzero()[0]:
                source = mipmap_of(pool[index]), pool[index].shapes[0], where[index]
                found += [
                    _clutter(random, terminal, *source, features, cells, box)
                    for _ in range(chosen[index])
                ]
        scores, mined = map(np.concatenate, zip(*jax.device_get(found), strict=True))
        if not (real := (scores > -np.inf) & (np.ptp(mined, (1, 2)) > 0)).any():
            raise ValueError("backgrounds: they are flat, so there is no clutter to learn from")
        clutter = mined[real & (scores >= np.quantile(scores[real], 1 - KEPT))]
        clutter = np.concatenate([context.phase_state, clutter]) if context.number else clutter
        last: Any = terminal and Contrast(terminal.mixture, terminal.clutter, terminal.offset)  # type: ignore[arg-type]
        histories: list[History] = []
        learned = contrast(
            *(jax.random.fold_in(key, context.number), patches, clutter, kinds),
            **{"count": count, "rivals": rivals, "updates": updates, "start": last},
            progress=False,
            callback=lambda _, history: histories.append(history),
        )
        return (
            Terminal(*learned, features, box, overlap, labels),
            histories[-1].objective[-1],
            clutter,
        )

    phases, first = [Rounds("clutter", rounds, one_round)], resumed(start, history, lambda: None)
    return train(phases, first, history=history, progress=progress, callback=callback)[0]


def _marked(
    random: np.random.Generator,
    image: Images,
    places: np.ndarray,
    features: FeatureKind,
    cells: tuple[int, ...],
    jitter: float,
) -> np.ndarray:
    """The patches at marks, each off by as much as the lattice may be."""
    scales = places[:, 2] * np.exp(random.uniform(-jitter, jitter, len(places)))
    centres = (
        places[:, :2]
        + random.uniform(-0.5, 0.5, (len(places), 2)) * GRIDS[features].cell * scales[:, None]
    )
    mipmap, patches = (
        mipmap_of(image),
        [np.zeros((0, cells[0], cells[1] * GRIDS[features].channels), np.float32)],
    )
    for first in range(0, len(places), AT_ONCE):
        some = np.minimum(np.arange(AT_ONCE) + first, len(places) - 1)
        patches.append(
            np.asarray(
                _patches(views(mipmap, centres[some], scales[some], features, cells), features)
            )
        )
    return np.concatenate(patches)[: len(places)]


@program(1)
def _patches(seen: Array, features: FeatureKind) -> Array:
    planes = jax.vmap(functools.partial(features_of, features=features))(seen[:, 0])
    return lax.collapse(jnp.moveaxis(planes, 1, -1), 2)


def _clutter(
    random: np.random.Generator,
    terminal: Terminal | None,
    mipmap: Mipmap,
    shape: tuple[int, ...],
    places: np.ndarray,
    features: FeatureKind,
    cells: tuple[int, ...],
    box: tuple[float, ...],
) -> tuple[Array, Array]:
    """The highest scores in a random tile, other than those at marks, and their patches."""
    if len(places):
        *centre, scale = places[random.integers(len(places))] * [
            1,
            1,
            math.exp(random.laplace(0, 0.17)),
        ]
    else:
        centre = random.uniform(0, shape)
        scale = math.exp(random.uniform(-0.4, max(math.log(min(shape) / max(box) / 2), 0)))
    steps = (
        np.moveaxis(np.indices(TILE), 0, -1)
        - (np.array(TILE) - 1) / 2
        + random.uniform(-0.5, 0.5, 2)
    )
    at = centre + steps * GRIDS[features].cell * scale
    slack = np.maximum(np.multiply(box, [0.18, 0.33]), 1.5 * GRIDS[features].cell)
    near = (abs(at[..., None, :] - places[:, :2]) < slack * places[:, 2:]).all(-1)
    near &= abs(np.log(scale / places[:, 2])) < 0.3
    allowed = ~near.any(-1) & ((at >= 0) & (at < shape)).all(-1)
    whole = tuple(n + m - 1 for n, m in zip(TILE, cells, strict=True))
    seen = views(mipmap, at.mean((0, 1))[None], np.array([scale]), features, whole)
    luck = np.where(allowed, random.random(TILE), -np.inf)
    return _worst(terminal, seen, luck, features, cells)


@program(3, 4)
def _worst(
    terminal: Terminal | None,
    seen: Array,
    luck: Array,
    features: FeatureKind,
    cells: tuple[int, ...],
) -> tuple[Array, Array]:
    (seen,) = seen
    windows = lax.collapse(terminals.windows_of(features_of(seen[0], features), cells), 1)
    luck = jnp.where(terminals.reads_holes(seen, features, cells), -jnp.inf, luck)
    scores = (
        luck
        if terminal is None
        else luck + terminals.log_ratios(terminal, windows)[0].reshape(TILE)
    )
    rank, chosen = lax.top_k(terminals.peaks(scores).ravel(), TAKEN)
    return rank, windows[:, chosen].T.reshape(TAKEN, cells[0], -1)
