"""Dequantisation: from the integer `k` to a uniform point of the interval `k +- 0.5`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax.batch import Batch, check, flatten, is_integer, looks_like_colour, to_float


def dequantise(
    key: Array, images: Any, *, sizes: Any = None, missing: Any = None, channel_axis: bool = False
) -> Any:
    """Add to integer images the uniform noise that `fit` and `bits_per_dim` add with this key.

    The noise depends on the key, the image's content and the pixel's position. So an image gets
    the same noise in any batch, padding or device. Float images are returned as they are.

    `images` is `[..., H, W]`, `[..., H, W, C]` with `channel_axis`, or a list of single images.
    A masked array keeps its mask.
    """
    if isinstance(images, list | tuple):
        pairs = zip(images, [None] * len(images) if missing is None else missing, strict=True)
        return [
            dequantise(key, x, sizes=sizes, missing=mask, channel_axis=np.ndim(x) == 3)
            for x, mask in pairs
        ]
    if not channel_axis and looks_like_colour(np.shape(images)):
        raise ValueError(
            f"images: got {np.shape(images)}; for [..., H, W, C], pass channel_axis=True"
        )
    channels = np.shape(images)[-1] if channel_axis else None
    batch = check(Batch(images, sizes, missing), channels)
    noisy = dequantised(key, batch, channels).images
    return np.ma.array(noisy, mask=images.mask) if np.ma.is_masked(images) else noisy


@functools.partial(jax.jit, static_argnames="channels")
def dequantised(key: Array, batch: Batch, channels: int | None) -> Batch:
    """`dequantise` for a checked batch."""
    if not is_integer(batch.images):
        return batch._replace(images=to_float(batch.images))
    # A hash of the position, since `jax.random` promises nothing between arrays of two shapes.
    images = flatten(batch, channels)[0].images
    hashed = jax.random.bits(key, (), jnp.uint32)
    for axis in (1, 2, 3):
        shape = [length if a == axis else 1 for a, length in enumerate(images.shape)]
        hashed = _mix(hashed + lax.broadcasted_iota(jnp.uint32, shape, axis))
    # Zeros, and so padding and missing pixels, add nothing to an image's signature.
    content = _mix(lax.bitcast_convert_type(images.astype(jnp.float32), jnp.uint32))
    signature = (content * hashed).sum((1, 2, 3), jnp.uint32, keepdims=True)
    uniform = ((_mix(hashed ^ signature) >> 9).astype(images.dtype) + 0.5) / 2**23
    noisy = (images + (uniform - 0.5)).transpose(0, 2, 3, 1)
    return batch._replace(images=noisy.reshape(batch.images.shape))


def generator(key: Array, *purpose: int) -> np.random.Generator:
    """Random numbers on the host, which compile nothing, for a key and a purpose."""
    return np.random.default_rng([*np.ravel(jax.random.key_data(key)).tolist(), *purpose])


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: it permutes 32-bit words, keeping 0 and scrambling the rest."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
