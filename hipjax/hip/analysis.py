"""From pixels to what the model explains: a pyramid, and which of its values count."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hipjax import lifting, pyramid
from hipjax.batch import Batch
from hipjax.hip import context
from hipjax.hip.model import Model
from hipjax.numerics import divide, pad_to


class Level(NamedTuple):
    """One pyramid level of a batch, in standardised units. Each field is `[N, planes, h, w]`.

    Attributes:
        coarse: the coarser image, with a margin that repeats its true edges.
        details: band by band, with a margin of zeros if neighbours are in the context.
        present: the bands that exist and depend on no missing pixel; one plane if all agree.
        real: the sites that are not padding.
    """

    coarse: Array
    details: Array
    present: Array
    real: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Analysis:
    """A batch as the model sees it. Every leaf has the images as its first axis.

    Attributes:
        levels: finest first.
        coarsest, coarsest_present: the coarsest image `[N, channels, h, w]`, and its mask.
        log_det: the pyramid's log-determinant, shared out over the trees.
        weights: `[N]`.
        complete: whether every detail of every tree is known to count.
        padded: whether some trees may hold nothing but padding.
    """

    levels: list[Level]
    coarsest: Array
    coarsest_present: Array
    log_det: Array
    weights: Array
    complete: bool = dataclasses.field(metadata={"static": True})
    padded: bool = dataclasses.field(metadata={"static": True})

    def values(self) -> Array:
        """How many values of each image the density covers: all, unless some are missing."""
        return self.values_by_tree().sum((1, 2))

    def values_by_tree(self) -> Array:
        """The same, `[N, h, w]`, for each tree."""
        count, channels, down, across = self.coarsest.shape
        values = self.coarsest_present[:, 0].astype(self.coarsest.dtype)
        for number, level in enumerate(reversed(self.levels)):
            side, planes = 2**number, level.present.shape[1]
            sites = pad_to(level.present.sum(1, values.dtype), (down * side, across * side))
            by_tree = sites.reshape(count, down, side, across, side).sum((2, 4))
            values += by_tree * (pyramid.BANDS // planes)
        return channels * values


def analyse(model: Model, flat: Batch) -> Analysis:
    config, wavelet = model.config, lifting.resolve(model.config.pyramid)
    # Centring comes first, so that float32 keeps faint structure on a large offset.
    image = flat.images.astype(model.dtype) - model.offset[None, :, None, None]
    image *= (1 / model.scale)[None, :, None, None]
    sizes = None if flat.sizes is None else flat.sizes[:, None]
    spoiled = None if flat.missing is None else flat.missing[:, None]
    levels, log_dets = [], []
    for _ in range(config.levels):
        shape, coarse_sizes = (len(image), 1, *image.shape[-2:]), pyramid.level_sizes(sizes, 1)
        image, details, log_det = pyramid.split(image, wavelet, sizes)
        present = pyramid.present(shape, sizes)[:, 0]
        if sizes is None and shape[-2] % 2 == shape[-1] % 2 == 0:
            present = present[:, :1]  # Moments cost less for one group than for three.
        if spoiled is not None:
            coarse, bands, _ = pyramid.split(spoiled.astype(model.dtype), wavelet.reach(), sizes)
            spoiled = coarse > 0
            present &= ~_dependents(model, spoiled, (bands > 0).any(2))
        real = _real(present[:, :1].shape, coarse_sizes)
        details = with_zeros(lax.collapse(details.swapaxes(1, 2), 1, 3), model.neighbours.reach)
        levels.append(Level(with_edges(image, config.radius, coarse_sizes), details, present, real))
        log_dets.append(log_det.sum(1))
        sizes = coarse_sizes

    counted = real if spoiled is None else real & ~spoiled
    share = divide(jnp.stack(log_dets).sum(0), real.sum((1, 2, 3), model.dtype))
    whole_trees = all(length % 2**config.levels == 0 for length in flat.images.shape[-2:])
    return Analysis(
        levels,
        image,
        counted,
        log_det=jnp.where(counted, share[:, None, None, None], 0),
        weights=jnp.ones_like(share) if flat.weights is None else flat.weights.astype(model.dtype),
        complete=whole_trees and flat.sizes is None and flat.missing is None,
        padded=flat.sizes is not None,
    )


def margin_of(model: Model) -> int:
    """How many pixels beyond its own a tree can depend on, in whole trees."""
    config, steps = model.config, lifting.resolve(model.config.pyramid).steps
    lifted = sum(max(-step.start, step.start + len(step.weights) - 1) for step in steps)
    return (max(config.radius, model.neighbours.reach) + 2 * lifted) * 2**config.levels


def inner(analysis: Analysis, margin: int) -> Analysis:
    """Without the trees in a `margin` of pixels all round, but still with them as context."""

    def cut(x: Array, level: int) -> Array:
        sites = margin >> (level + 1)
        return x[..., sites : x.shape[-2] - sites, sites : x.shape[-1] - sites]

    levels = [Level(*(cut(x, n) for x in level)) for n, level in enumerate(analysis.levels)]
    roots = ("coarsest", "coarsest_present", "log_det")
    cut_roots: Any = {name: cut(getattr(analysis, name), len(levels) - 1) for name in roots}
    return dataclasses.replace(analysis, levels=levels, **cut_roots)


def with_edges(image: Array, margin: int, sizes: Array | None = None) -> Array:
    """`[..., h, w]` with a margin that repeats its true edges."""
    for axis, length in zip((-2, -1), pyramid.lengths(image.shape, sizes), strict=True):
        image = lifting.extend(image, length, margin, margin, axis)
    return image


def with_zeros(planes: Array, margin: int) -> Array:
    return (
        jnp.pad(planes, [(0, 0), (0, 0), (margin, margin), (margin, margin)]) if margin else planes
    )


def _real(shape: tuple[int, ...], sizes: Array | None) -> Array:
    height, width = pyramid.lengths(shape, sizes)
    return lifting.crop(lifting.crop(jnp.ones(shape, bool), height, -2), width, -1)


def _dependents(model: Model, coarse: Array, details: Array) -> Array:
    """The sites that read a marked coarse pixel, or their own or a neighbour's marked details."""
    around = context.window(model.config.radius)
    seen = [
        context.gather(with_zeros(marks, offsets.reach), offsets).any(0)
        for marks, offsets in [(coarse, around), (details, model.neighbours)]
    ]
    return details | seen[0] | seen[1]
