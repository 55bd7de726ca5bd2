"""Label maps: which texture each pixel belongs to."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax import classify, tiles
from hipjax.batch import Batch, check, flatten, grid_shape, observed, refuse_non_finite
from hipjax.classify.classifier import Classifier, check_classifier
from hipjax.classify.textures import usual_config
from hipjax.collate import as_singles
from hipjax.filtering import blur
from hipjax.fitting.together import fit_together
from hipjax.hip.config import Config
from hipjax.hip.density import posterior, site_log_prob
from hipjax.hip.model import Model, at_level
from hipjax.masks import holes, with_holes
from hipjax.noise import generator
from hipjax.numerics import ceil_div, pad_to
from hipjax.poses import downconvert

CELL = 4
DOUBT = 2.0
"""A finest site speaks against a class by at most this many nats, and a coarser one by a little
more. Otherwise one blemish would outvote its whole neighbourhood."""

AGREEMENT = 5.0
"""What a cell gains, in nats, by having the class of all its neighbours."""

SCRIBBLE_REACH = 10
ROUNDS = 3


def label_map(clf: Classifier, image: Any, *, smoothing: float = 12.0) -> Array:
    """Integers `[..., H, W]`: each pixel's class, or -1 where it is masked.

    Every level of every class's tree gives evidence. It is pooled widely at first and then less,
    while neighbouring cells come to agree.

    Args:
        clf: a classifier of textures, from `classify.fit` or `from_scribbles`.
        image: `[..., H, W(, C)]`.
        smoothing: in pixels. Regions much narrower than twice this are lost.
    """
    check_classifier(clf)
    if not isinstance(clf.densities, Model):
        raise ValueError(
            "clf: it was fitted to centred objects, which have no regions. Fit it with "
            "kind='textures' (--kind textures), or look for them with `classify.detect`."
        )
    if not 0 < smoothing <= 256:
        raise ValueError(f"smoothing: expected more than 0 and at most 256, got {smoothing}")
    batch = check(Batch(image), clf.channels)
    refuse_non_finite(batch, clf.channels, range(batch.images.size))
    return _label_map(clf.densities, clf.priors, batch, float(smoothing))


@functools.partial(jax.jit, static_argnames="smoothing")
def _label_map(models: Model, priors: Array, batch: Batch, smoothing: float) -> Array:
    shape = grid_shape(batch.images.shape, models.config.channels)
    grid = [ceil_div(n, CELL) for n in shape[-2:]]
    sites = lax.map(
        lambda model: site_log_prob(model, batch.images, sizes=batch.sizes, missing=batch.missing),
        models,
    )
    evidence: Any = 0
    for level, terms in enumerate(x.reshape(len(x), -1, *x.shape[-2:]) for x in sites):
        terms = jnp.maximum(terms - terms.max(0, keepdims=True), -DOUBT * (1 + level))
        if level:
            side = 2 ** (level - 1)
            evidence += terms.repeat(side, 2).repeat(side, 3)[..., : grid[0], : grid[1]] / side**2
        else:
            evidence += 4 * downconvert(pad_to(terms, (2 * grid[0], 2 * grid[1])), 2)

    def settled(logits: Array, spread: float, steps: int) -> Array:
        own = blur(evidence, spread / 2) + jnp.log(priors)[:, None, None, None] / spread**2
        return lax.fori_loop(
            0, steps, lambda _, z: own + AGREEMENT * blur(jax.nn.softmax(z, 0), spread), logits
        )

    spread = smoothing / CELL
    logits = settled(settled(blur(evidence, 4 / 3 * spread), spread, 6), spread / 2, 4)
    logits = jax.image.resize(
        jnp.maximum(logits, -1e9), (*logits.shape[:2], CELL * grid[0], CELL * grid[1]), "linear"
    )
    labels = jnp.where(jnp.isnan(logits).any(0), -1, logits.argmax(0))[:, : shape[-2], : shape[-1]]
    return jnp.where(observed(flatten(batch, models.config.channels)[0]), labels, -1).reshape(shape)


def from_scribbles(
    key: Array, image: Any, scribbles: Any, *, config: Config | None = None, progress: bool = True
) -> Classifier:
    """A classifier for `label_map`, from strokes on one image.

    `scribbles` is integers `[H, W]`: a class from 0 up, or -1 off the strokes. Each class is
    learned around its strokes, and then again from the regions that it wins.
    """
    image, config = _one(key, image, config)
    scribbles = np.asarray(scribbles)
    if scribbles.shape != image.shape[:2] or scribbles.dtype.kind != "i" or scribbles.max() < 1:
        raise ValueError(
            f"scribbles: expected signed integers {image.shape[:2]} with classes 0, 1... and -1 "
            f"elsewhere, got {scribbles.dtype} {scribbles.shape}"
        )
    present = np.unique(scribbles[scribbles >= 0])
    if len(present) <= present[-1]:
        absent = np.flatnonzero(present != np.arange(len(present)))[0]
        raise ValueError(f"scribbles: class {absent} has no strokes")
    strokes = np.stack([_near(scribbles == label, SCRIBBLE_REACH) for label in present])
    # Strokes are too narrow to teach the coarser levels.
    regions = _grown(key, image, usual_config(0).resolved(config.channels), strokes, strokes, 2)[0]
    images = [_only(image, region) for region in regions]
    return classify.fit(key, images, present, config=config, progress=progress)


def unsupervised(key: Array, image: Any, regions: int, *, config: Config | None = None) -> Array:
    """Split one image into this many textures: integers `[H, W]`, or -1 where it is masked.

    Places are first clustered by the labels that one model of the whole image gives them. Each
    cluster then gets a model of its own, and the image is labelled again. A region that dies out
    takes over part of another, so there can still be fewer regions than were asked for.
    """
    if regions not in range(2, 65):
        raise ValueError(f"regions: expected 2 to 64, got {regions!r}")
    image, config = _one(key, image, config)
    side = tiles.side_for([image])
    pieces = tiles.some(generator(key), tiles.cut(image, side), tiles.most(side, config.channels))
    rich = Config.paper(levels=3, labels=12).resolved(config.channels)
    model = at_level(fit_together(key, [pieces], rich, side, len(pieces), progress=False), 0)
    features = np.asarray(_usage(model, check(Batch(image), config.channels)))
    random, points = generator(key, 1), features.reshape(len(features), -1).T
    cells, numbers = _clusters(random, points, regions), np.arange(regions)[:, None, None]
    for _ in range(ROUNDS):
        spread = cells.reshape(features.shape[1:]).repeat(8, 0).repeat(8, 1)
        start = spread[None, : len(image), : image.shape[1]] == numbers
        labels = _grown(key, image, config, start, np.zeros_like(start), rounds=2)[1]
        cells = np.asarray(labels)[::8, ::8].flatten()
        sizes = np.bincount(cells[cells >= 0], minlength=regions)
        if sizes.min() > 0.2 * sizes.mean():
            break
        # Near a border the features are blends, which would pass for a texture of their own.
        grid = cells.reshape(features.shape[1:])
        inner = np.any([~_near(grid != label, 4) for label in range(regions)], 0).ravel()
        if not inner.any():
            break
        cells[_best_split(random, points, np.where(inner, cells, -1))] = sizes.argmin()
    return labels


def _best_split(random: np.random.Generator, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """For a region that has died out: the part of another that is least like the rest of it."""

    def split(label: int) -> tuple[float, np.ndarray]:
        members = np.flatnonzero(cells == label)
        own = points[members] - points[members].mean(0)
        part = _clusters(random, own, 2) == 0
        gain = np.square(own[part].sum(0)).sum() / max(part.sum() * np.mean(~part), 1)
        return gain, members[part]

    return max(map(split, np.unique(cells[cells >= 0])), key=lambda pair: pair[0])[1]


def _one(key: Array, image: Any, config: Config | None) -> tuple[Any, Config]:
    if np.ndim(image) not in (2, 3) or min(np.shape(image)[:2]) < 16:
        raise ValueError(f"image: expected one image of at least 16 x 16, got {np.shape(image)}")
    config = config or usual_config(len(image) * np.shape(image)[1] / 4)
    (image,), channels = as_singles(key, [image], config.channels)
    return image, config.resolved(channels)


def _grown(
    key: Array, image: Any, config: Config, regions: np.ndarray, kept: np.ndarray, rounds: int
) -> tuple[np.ndarray, Array]:
    """Alternately learn the regions `[classes, H, W]` and label the image. `kept` stay theirs."""
    side, random = tiles.side_for([image]), generator(key, 3)
    count = min(len(tiles.cut(image, side)), tiles.most(side, config.channels))
    batch, priors = check(Batch(image), config.channels), np.ones(len(regions), image.dtype)
    for _ in range(rounds):
        groups = [
            tiles.cut(_only(image, region), side) or tiles.cut(image, side) for region in regions
        ]
        groups = [tiles.some(random, group, count) for group in groups]
        models = fit_together(key, groups, config, side, count, progress=False)
        labels = _label_map(models, priors, batch, 12.0)
        won = np.asarray(labels)[None] == np.arange(len(regions))[:, None, None]
        # Borders are uncertain, and a class that won nothing keeps what it had.
        inner = np.stack([~_near(~own, 4) for own in won]) & ~kept.any(0) | kept
        regions = np.where(inner.sum((1, 2), keepdims=True) > 256, inner, regions)
    return regions, labels


def _only(image: Any, region: np.ndarray) -> np.ma.MaskedArray:
    return with_holes(image, holes(image) | ~region)


def _near(marks: np.ndarray, reach: int) -> np.ndarray:
    """Within `reach` pixels each way of a mark."""
    for _ in range(2):
        counts = np.cumsum(np.pad(marks, [(reach + 1, reach), (0, 0)]), 0, dtype=np.int32)
        marks = (counts[2 * reach + 1 :] > counts[: -2 * reach - 1]).T
    return marks


@jax.jit
def _usage(model: Model, batch: Batch) -> Array:
    """`[labels, H / 8, W / 8]`: the root of how much each label is used around each place."""
    levels = posterior(model, batch.images, missing=batch.missing)
    grid, planes = levels[-1].shape[:2], []
    for level, shares in enumerate(levels):
        factor = 4 >> level
        shares = pad_to(jnp.moveaxis(shares, -1, 0), (factor * grid[0], factor * grid[1]))
        planes.append(downconvert(shares, factor))
    return jnp.sqrt(blur(jnp.concatenate(planes), 2))


def _clusters(random: np.random.Generator, points: np.ndarray, count: int) -> np.ndarray:
    """The best of ten runs of k-means, learned on a sample."""

    def distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
        return (centres**2).sum(1) - 2 * points @ centres.T

    def run(sample: np.ndarray) -> np.ndarray:
        centres = random.choice(sample, count)
        for _ in range(20):
            members = distances(sample, centres).argmin(1) == np.arange(count)[:, None]
            centres = (members @ sample + 1e-3 * centres) / (members.sum(1, keepdims=True) + 1e-3)
        return centres

    sample = random.permutation(points)[:4096]
    best = min((run(sample) for _ in range(10)), key=lambda x: distances(sample, x).min(1).sum())
    return distances(points, best).argmin(1)
