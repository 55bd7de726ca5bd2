"""Splitting an image into textures with no labels."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.filtering import blur
from hipjax._core.numerics import pad_to
from hipjax._core.poses import downconvert
from hipjax.data import crops, engine
from hipjax.data.batch import Map, Planes
from hipjax.data.dequantising import dequantised
from hipjax.data.inputs import Field, ImageLike, Images
from hipjax.data.noise import generator
from hipjax.features.extractor import Features
from hipjax.hip import inference
from hipjax.hip.config import Config
from hipjax.hip.fit.together import fit_together
from hipjax.hip.model import Model, at_level
from hipjax.segment.labelling import blurred
from hipjax.segment.regions import deciding, grown, of_features, of_pixels, opened
from hipjax.segment.scribbles import near

ROUNDS = 3


def unsupervised(
    key: Array,
    image: ImageLike,
    regions: int,
    *,
    features: Features = None,
    missing: Field = None,
    config: Config | None = None,
) -> Array:
    """Split one image into this many textures: integers `[H, W]`, or -1 where it is missing.

    Places are first clustered by the labels that one model of the whole image gives them. Each
    cluster then gets a model of its own, and the image is labelled again. A region that dies out
    takes over part of another, so there can still be fewer regions than were asked for.
    With `features`, as in `classify.fit`, their maps take the place of the labels and the models.
    """
    if regions not in range(2, 65):
        raise ValueError(f"regions: expected 2 to 64, got {regions!r}")
    prepared, config = opened(image, missing, config, features)
    if features is None:
        learner, maps = of_pixels(key, prepared, config), _label_usage(key, prepared)
    else:
        fit, values = of_features(prepared, features)
        learner, maps = deciding(fit), np.asarray(blur(jnp.moveaxis(values, -1, 0), 2))
    random, points = generator(key, 1), maps.reshape(len(maps), -1).T
    height, width = prepared.shapes[0]
    cells, numbers = _clusters(random, points, regions), np.arange(regions)[:, None, None]
    for _ in range(ROUNDS):
        pixels = cells.reshape(maps.shape[1:]).repeat(8, 0).repeat(8, 1)
        start = pixels[None, :height, :width] == numbers
        labels = grown(prepared, learner, start, np.zeros_like(start))[1]
        cells = np.asarray(labels)[::8, ::8].flatten()
        sizes = np.bincount(cells[cells >= 0], minlength=regions)
        if sizes.min() > 0.2 * sizes.mean():
            break
        # Near a border the features are blends, which would pass for a texture of their own.
        grid = cells.reshape(maps.shape[1:])
        inner = np.any([~near(grid != label, 4) for label in range(regions)], 0).ravel()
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


def _label_usage(key: Array, prepared: Images) -> np.ndarray:
    """`_usage` as `[labels, h, w]`, under one model of the whole image."""
    (image,) = dequantised(key, prepared).singles()
    side = crops.side_for([image])
    pieces = crops.some(generator(key), crops.cut(image, side), crops.most(side, prepared.channels))
    rich = Config.paper(levels=3, labels=12).resolved(prepared.channels)
    models = fit_together(key, [pieces], rich, side, len(pieces))[0]
    return np.moveaxis(np.asarray(engine.apply(_usage, models, prepared, "whole")), -1, 0)


def _usage(models: Model, planes: Planes) -> Map:
    """`[N, H / 8, W / 8, labels]`: the root of how much each label is used around each place."""
    levels = [x.values for x in inference.posterior(at_level(models, 0), planes)]
    grid, used = levels[-1].shape[1:3], []
    for level, shares in enumerate(levels):
        factor = 4 >> level
        shares = pad_to(jnp.moveaxis(shares, -1, 0), (factor * grid[0], factor * grid[1]))
        used.append(downconvert(shares, factor))
    return Map(jnp.moveaxis(jnp.sqrt(blurred(jnp.concatenate(used), 2, planes, 8)), 0, -1), 8)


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
