"""Dequantisation: from the integer `k` to a uniform point of the interval `k +- 0.5`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.numerics import is_integer
from hipjax.data import engine, pictures
from hipjax.data.batch import Map, Planes
from hipjax.data.buckets import Halo
from hipjax.data.inputs import Field, Images, ImagesLike, prepare, prepare_one
from hipjax.data.masks import with_holes
from hipjax.data.shapes import looks_like_colour
from hipjax.data.tiling import float_type


def dequantise(
    key: Array,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    channel_axis: bool = False,
) -> Any:
    """Add to integer images the uniform noise that `fit` and `bits_per_dim` add with this key.

    The noise depends on the key, the image's content and the pixel's position. So an image gets
    the same noise in any batch, padding or device. Float images are returned as they are.
    `images` is `[..., H, W]`, `[..., H, W, C]` with `channel_axis`, or a list of single images.
    A masked array keeps its mask.
    """
    if isinstance(images, list | tuple):
        masks: Any = [None] * len(images) if missing is None else missing
        return [
            dequantise(key, x, sizes=sizes, missing=mask, channel_axis=np.ndim(x) == 3)
            for x, mask in zip(images, masks, strict=True)
        ]
    if pictures.is_picture(images):
        (images,) = prepare_one(images).singles()  # type: ignore[arg-type]
        channel_axis = images.ndim == 3
    shape = np.shape(images)  # type: ignore[arg-type]
    if not channel_axis and looks_like_colour(shape):
        raise ValueError(f"images: got {shape}; for [..., H, W, C], pass channel_axis=True")
    prepared = prepare(images, shape[-1] if channel_axis else None, sizes, missing)
    if not is_integer(noisy := prepared.parts[0].images):
        noisy = jax.device_put(noisy.astype(float_type(noisy), copy=False))
    else:
        noisy = engine.apply(_pixels if channel_axis else _grey, None, prepared, Halo(0), key=key)
    return with_holes(noisy, np.ma.getmaskarray(images)) if np.ma.is_masked(images) else noisy  # type: ignore[arg-type]


def dequantised(key: Array, images: Images) -> Images:
    """`dequantise` for checked images, as floats on the host."""
    function = _pixels if images.channels else _grey
    noisy = engine.apply(function, None, images, Halo(0), key=key, as_numpy=True)
    each = (
        noisy if isinstance(noisy, list) else np.reshape(noisy, (-1, *images.parts[0].images.shape))
    )
    parts = [part._replace(images=x) for part, x in zip(images.parts, each, strict=True)]
    return dataclasses.replace(images, parts=parts)


def _pixels(_: None, planes: Planes) -> Map:
    return Map(jnp.moveaxis(planes.pixels, 1, -1))


def _grey(_: None, planes: Planes) -> Map:
    return Map(planes.pixels[:, 0])
