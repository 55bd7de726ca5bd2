"""From images to feature maps, whichever function makes them."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core.archive import Refusal
from hipjax._core.filtering import blur, weighted_blur
from hipjax._core.numerics import ceil_div, divide, pad_to, to_float
from hipjax._core.poses import downconvert
from hipjax._core.printing import concise
from hipjax.data import units
from hipjax.data.batch import Planes, within
from hipjax.data.buckets import Halo, Reach
from hipjax.features import backbones, filters

type Function = Callable[[Array], Array | Sequence[Array]]
type Features = Function | str | os.PathLike[str] | None
"""A function from `[N, H, W(, C)]` to maps `[N, h, w, depth]`; "resnet18" or "dinov2"; a folder
with the weights of either; or None for hipjax's own filters."""

type Purpose = Literal["local", "texture"]
"""Whether maps are for finding local defects, or for telling textures apart by their means."""

FILTERS, FUNCTION = "filters", "function"


@concise
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extractor:
    """What makes feature maps. A model file holds neither the `weights` nor the `function`.

    Attributes:
        offset, scale: `[channels]`, the training images' mean and deviation.
        name: static; "filters", "function", or a network's name.
        identity: static; the SHA-256 of a network's file, or a function's name.
        channels: static; None for grey images.
    """

    offset: Array
    scale: Array
    name: str = dataclasses.field(metadata={"static": True})
    identity: str = dataclasses.field(metadata={"static": True})
    channels: int | None = dataclasses.field(metadata={"static": True})
    weights: PyTree = None
    function: Function | None = dataclasses.field(default=None, metadata={"static": True})

    def reach(self, purpose: Purpose) -> Reach:
        """That of `maps`. Nothing is known of a user's function, so its images are not padded."""
        if self.name == FILTERS and purpose == "texture":
            return Halo(filters.MARGIN, filters.MARGIN)
        return "fixed" if self.name == FUNCTION else "whole"


class Sites(NamedTuple):
    """One feature map `[N, h, w, depth]`, and each site's weight `[N, h, w]`, from 0 to 1."""

    values: Array
    weights: Array
    stride: int


def extractor_for(
    features: Features, images: Sequence[np.ndarray], channels: int | None
) -> Extractor:
    """In the units of these training images."""
    offset, scale = jax.device_put(moments := units.moments(images))
    if features is None:
        return Extractor(offset, scale, FILTERS, "", channels)
    if callable(features):
        name = getattr(features, "__name__", type(features).__name__)
        return Extractor(offset, scale, FUNCTION, name, channels, None, _hashable(features))
    if channels not in (None, 1, 3):
        raise ValueError(
            f"features: {features} takes grey or RGB images, got {channels} channels. Choose three "
            "of them, or pass a function."
        )
    name, digest, weights = backbones.load(features)
    # The networks know natural colours, which units for each channel would distort.
    means, stds = moments
    shared = (
        np.full_like(means, means.mean()),
        np.full_like(stds, np.hypot(stds.mean(), means.std())),
    )
    offset, scale = jax.device_put(shared)
    return Extractor(offset, scale, name, digest, channels, weights)


def restored(features: Features, **stored: Any) -> Extractor:
    """One from a file, joined to the function or the weights that it was fitted with."""
    own = Extractor(**stored)
    if own.name == FILTERS:
        return own
    if own.name == FUNCTION:
        if not callable(features):
            raise Refusal(
                f"it has its own feature function, {own.identity}. Pass it as `features`."
            )
        return dataclasses.replace(own, function=_hashable(features))
    if own.name not in backbones.NETWORKS or callable(features):
        raise Refusal(f"it needs the weights of {own.name}, from the hub or from a folder")
    try:
        backbone = backbones.load(own.name if features is None else features)
    except (OSError, ValueError) as error:
        raise Refusal(f"it needs the weights of {own.name}: {error}") from error
    if backbone.digest != own.identity:
        raise Refusal(
            f"it was fitted with the {own.name} weights whose SHA-256 is {own.identity}, but these "
            f"have {backbone.digest}. Name the folder of the right ones as `features` (--features)."
        )
    return dataclasses.replace(own, weights=backbone.weights)


def maps(extractor: Extractor, planes: Planes, purpose: Purpose) -> list[Sites]:
    """Finest first."""
    dtype = jnp.promote_types(planes.pixels.dtype, extractor.scale.dtype)
    offset, scale = (
        x.astype(dtype)[None, :, None, None] for x in (extractor.offset, extractor.scale)
    )
    observed = planes.observed[:, None]
    pixels = jnp.where(observed, (planes.pixels.astype(dtype) - offset) / scale, 0)
    has_holes = planes.missing is not None and extractor.name != FILTERS
    if has_holes:  # Filled smoothly, and with a border that drops out, lest they pass for defects.
        gaps = within(pixels.shape[2:], planes.extent)[:, None] & ~observed
        pixels = jnp.where(gaps, weighted_blur(pixels, observed.astype(dtype), 8), pixels)
    if extractor.function is not None:
        images = jnp.moveaxis(pixels * scale + offset, 1, -1)
        found = _of_function(extractor.function, images if extractor.channels else images[..., 0])
    else:
        network = backbones.NETWORKS.get(extractor.name, filters)
        weights = offset / scale if network is filters else extractor.weights
        own = getattr(network, purpose)(weights, planes._replace(pixels=pixels))
        found = list(zip(own, network.STRIDES[purpose], strict=True))
    result = []
    for values, stride in found:
        grid = tuple(ceil_div(n, stride) for n in pixels.shape[2:])
        shares = _shares(observed, stride, dtype)
        if has_holes:
            shares *= jnp.exp(-8 * blur(_shares(gaps, stride, dtype), 0.7, "fill"))
        result.append(Sites(values[:, : grid[0], : grid[1]].astype(dtype), shares, stride))
    return result


def levels_of(extractor: Extractor, planes: Planes) -> tuple[list[Array], list[Array], int]:
    """The local maps as levels of a tree; the sites that count; and the finest stride."""
    found = maps(extractor, planes, "local")
    stride, levels = found[0].stride, list[Sites]()
    while len(levels) < 2 or levels[-1].stride < found[-1].stride:
        own = [x for x in found if x.stride == stride << len(levels)] or [coarser(levels[-1], 2)]
        levels.append(own[0]._replace(values=jnp.concatenate([x.values for x in own], -1)))
    weights = levels[0].weights
    counted = [(weights > 0) & (weights >= 0.25 * weights.max((1, 2), keepdims=True))]
    for level in levels[1:]:
        below = counted[-1][:, None]
        counted.append(_shares(below, 2, level.weights.dtype) > 0)
    above = [x.values if extractor.name == FILTERS else _smoothed(x) for x in levels[1:]]
    return [levels[0].values, *above], counted, stride


def _smoothed(sites: Sites) -> Array:
    """Steadier than one site's activations. The finest level stays sharp, for small defects."""
    planes = jnp.moveaxis(sites.values, -1, 1)
    return jnp.moveaxis(weighted_blur(planes, sites.weights[:, None], 0.8), 1, -1)


def _shares(marks: Array, stride: int, dtype: np.dtype) -> Array:
    """`[N, h, w]`, the share of each block of `[N, 1, H, W]` that is true."""
    return filters.block_means(
        [pad_to(marks, tuple(n + -n % stride for n in marks.shape[2:])).astype(dtype)], stride
    )[:, 0]


def coarser(sites: Sites, factor: int) -> Sites:
    """The weighted means of blocks of sites."""
    both = jnp.concatenate([sites.values, jnp.ones_like(sites.values[..., :1])], -1)
    widths = [(0, 0), *((0, -n % factor) for n in both.shape[1:3]), (0, 0)]
    sums = downconvert(jnp.pad(both * sites.weights[..., None], widths), factor, 1)
    return Sites(divide(sums[..., :-1], sums[..., -1:]), sums[..., -1], sites.stride * factor)


def _hashable(function: Function) -> Function:
    """One that is a pytree of arrays, such as an Equinox module, cannot be static as it is."""
    return function if jax.tree_util.all_leaves([function]) else functools.partial(function)


def _of_function(function: Function, images: Array) -> list[tuple[Array, int]]:
    """Each map is stretched over the image at the nearest stride that is a power of two."""
    found, result = jax.tree.leaves(function(images)), []
    count, height, width = images.shape[:3]
    for values in map(to_float, found):
        values = values[..., None] if values.ndim == 3 else values
        is_map = values.ndim == 4 and len(values) == count and 0 not in values.shape[1:]
        if not is_map or values.shape[1] > height or values.shape[2] > width:
            raise ValueError(
                f"features: expected maps [N, h, w, depth] no larger than the images "
                f"{images.shape}, with the depth last, got {values.shape}"
            )
        stride = 2 ** round(math.log2(max(height, width) / max(values.shape[1:3])))
        shape = count, ceil_div(height, stride), ceil_div(width, stride), values.shape[3]
        result.append((jax.image.resize(values, shape, "linear"), stride))
    if not result:
        raise ValueError("features: the function gave no maps")
    return sorted(result, key=lambda pair: pair[1])
