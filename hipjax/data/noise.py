"""Random numbers that do not depend on how images are batched, padded or cut."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax.data.batch import Planes


def uniform(key: Array, planes: Planes, known: Array) -> Array:
    """Noise within +-0.5 that depends on the key, the image's content and the pixel's position.

    `known`, `[N]` or `[1]`, has the `signature` of each image that has been cut, and else zero.
    """
    hashed = _positions(key, planes)
    own = jnp.where(known > 0, known, signature(key, planes))[:, None, None, None]
    return ((_mix(hashed ^ own) >> 9).astype(planes.pixels.dtype) + 0.5) / 2**23 - 0.5


def signature(key: Array, planes: Planes) -> Array:
    """A hash `[N]` that adds up over tiles. Padding and missing pixels, as zeros, add nothing."""
    pixels = (
        planes.pixels
        if planes.window is None
        else jnp.where(planes.in_core()[:, None], planes.pixels, 0)
    )
    content = _mix(lax.bitcast_convert_type(pixels.astype(jnp.float32), jnp.uint32))
    return (content * _positions(key, planes)).sum((1, 2, 3), jnp.uint32)


def in_corners(
    draw: Callable[..., Array],
    key: Array,
    rows: int,
    shapes: Sequence[tuple[int, ...]],
    true: Sequence[Array] | None,
    dtype: np.dtype,
) -> list[Array]:
    """One `draw`, shared out as `[rows, size]` for each of some arrays.

    If those are padded, their corners of the `true` shapes get what unpadded ones would, since
    JAX's default generator makes each number from its flat index alone. With another generator the
    numbers are as random, but differ with the padding.
    """
    ends = np.cumsum(list(map(math.prod, shapes))).tolist()
    drawn = draw(key, (rows, ends[-1]), dtype)
    if true is None:
        return jnp.split(drawn, ends[:-1], 1)
    starts, found = (
        jnp.cumsum(jnp.stack([x.prod(dtype=x.dtype) for x in true]), dtype=true[0].dtype),
        [],
    )
    for number, (shape, own) in enumerate(zip(shapes, true, strict=True)):
        index = jnp.zeros((), own.dtype)
        for axis in range(len(shape)):
            index = index * own[axis] + lax.broadcasted_iota(own.dtype, shape, axis)
        index = index.reshape(1, -1) + (starts[number - 1] if number else 0)
        index += starts[-1] * jnp.arange(rows, dtype=own.dtype)[:, None]
        found.append(drawn.ravel().at[index].get(mode="clip"))
    return found


def generator(key: Array, *purpose: int) -> np.random.Generator:
    """Random numbers on the host, which compile nothing, for a key and a purpose."""
    return np.random.default_rng([*np.ravel(jax.random.key_data(key)).tolist(), *purpose])


def _positions(key: Array, planes: Planes) -> Array:
    """A hash of each place, since `jax.random` promises nothing between arrays of two shapes."""
    hashed = jax.random.bits(key, (), jnp.uint32)
    for axis in (1, 2, 3):
        shape = [length if a == axis else 1 for a, length in enumerate(planes.pixels.shape)]
        at = lax.broadcasted_iota(jnp.uint32, shape, axis)
        if axis > 1 and planes.window is not None:
            at += planes.window.origin[:, axis - 2, None, None, None].astype(jnp.uint32)
        hashed = _mix(hashed + at)
    return hashed


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: it permutes 32-bit words, keeping 0 and scrambling the rest."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
