"""The input conventions: what counts as a batch of images, and the errors for what does not.

Throughout, `channels` is None for grey images, which have no channel axis.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax.masks import unmasked
from hipjax.numerics import on_host

PICTURE_SIDE = 16
"""An array whose two axes before a last one of 3 or 4 are this long looks like a colour picture."""

MANY_CHANNELS = 16


class Batch(NamedTuple):
    """Images with what is known about them. A stream given to `fit` may yield these.

    Attributes:
        images: `[..., H, W]` or `[..., H, W, C]`.
        sizes: integers `[..., 2]`, the true heights and widths of images padded at the bottom and
            on the right.
        missing: booleans `[..., H, W]`, true at no-data pixels.
        weights: `[...]`, how many times each image counts.
    """

    images: Any
    sizes: Any = None
    missing: Any = None
    weights: Any = None


def check(batch: Batch, channels: int | None) -> Batch:
    """Turn the fields into arrays and raise on any mistake. This launches no device work."""
    given = batch.images
    if isinstance(given, list | tuple) and any(map(np.ma.is_masked, given)):
        given = np.ma.stack(given)
    images = as_array(unmasked(given))
    grid = grid_shape(images.shape, channels)
    missing = None if batch.missing is None else _as_missing(batch.missing, images.shape, grid)
    if np.ma.is_masked(given):
        masked = _as_missing(given.mask, images.shape, grid)
        missing = masked if missing is None else masked | np.broadcast_to(missing, grid)
    return Batch(images, as_sizes(batch.sizes, grid), missing, as_weights(batch.weights, grid[:-2]))


def flatten(batch: Batch, channels: int | None) -> tuple[Batch, tuple[int, ...]]:
    """A checked batch with every field on one leading axis, and the leading shape it had.

    Images become floats `[N, C, H, W]`, with zeros in place of whatever does not count.
    """
    *leading, height, width = grid_shape(batch.images.shape, channels)

    def rows(x: Any, *tail: int) -> Any:
        return None if x is None else jnp.broadcast_to(x, (*leading, *tail)).reshape(-1, *tail)

    images = to_float(batch.images).reshape(-1, height, width, channels or 1).transpose(0, 3, 1, 2)
    sizes, weights = rows(batch.sizes, 2), rows(batch.weights)
    if sizes is not None:
        sizes = jnp.clip(sizes.astype(jnp.int32), 0, np.array([[height, width]], np.int32))
    if weights is not None:
        weights = weights.astype(images.dtype)
    flat = Batch(images, sizes, rows(batch.missing, height, width), weights)
    return flat._replace(images=jnp.where(observed(flat)[:, None], images, 0)), tuple(leading)


def observed(flat: Batch) -> Array:
    """Which pixels `[N, H, W]` of a flattened batch count."""
    shape = (len(flat.images), *flat.images.shape[-2:])
    mask = jnp.ones(shape, bool) if flat.missing is None else ~flat.missing
    if flat.sizes is not None:
        for axis in range(2):
            mask &= (
                lax.broadcasted_iota(jnp.int32, shape, axis + 1) < flat.sizes[:, axis, None, None]
            )
    if flat.weights is not None:
        mask &= flat.weights[:, None, None] != 0
    return mask


def refuse_non_finite(batch: Batch, channels: int | None, indices: Sequence[int]) -> None:
    """Raise if a pixel that counts is NaN or infinite, unless the batch is being traced.

    `indices` are the numbers by which the user knows the images.
    """
    finite = None if is_integer(batch.images) else on_host(_finite_images(batch, channels))
    if finite is not None and not finite.all():
        index = indices[int(finite.argmin())]
        raise ValueError(
            f"images: image {index} holds NaN or infinity. Mark such pixels with `missing=`, "
            "or leave the image out."
        )


@functools.partial(jax.jit, static_argnames="channels")
def _finite_images(batch: Batch, channels: int | None) -> Array:
    return jnp.isfinite(flatten(batch, channels)[0].images).all((1, 2, 3))


def grid_shape(
    shape: tuple[int, ...], channels: int | None, name: str = "images"
) -> tuple[int, ...]:
    """The `[..., H, W]` part of the images' shape."""
    if channels is not None and (len(shape) < 3 or shape[-1] != channels):
        raise ValueError(f"{name}: expected shape [..., H, W, {channels}], got {shape}")
    if channels is None and len(shape) < 2:
        raise ValueError(f"{name}: expected shape [..., H, W], got {shape}")
    if channels is None and looks_like_colour(shape):
        raise ValueError(
            f"{name}: expected grey images [..., H, W], got {shape}, which looks like "
            f"[..., H, W, {shape[-1]}]. Convert it to grey, or train on a batch [N, H, W, C]."
        )
    if math.prod(shape) == 0:
        raise ValueError(f"{name}: expected at least one pixel, got shape {shape}")
    return shape if channels is None else shape[:-1]


def as_array(images: Any, for_jax: bool = True) -> Any:
    """A NumPy or JAX array of real numbers; `for_jax`, only ones that JAX would not wrap."""
    listed = images if isinstance(images, list | tuple) else [images]
    if any(map(np.ma.is_masked, listed)):
        raise ValueError("images: this function cannot leave out masked pixels. Fill them first.")
    if len(sizes := set(map(np.shape, listed))) > 1:
        raise ValueError(f"images: this function needs one size, got {sorted(sizes)[:3]}")
    array = images if isinstance(images, jax.Array) else np.asarray(images)
    if not (is_integer(array) or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(
            f"images: expected an array of real numbers, got {type(images).__name__} "
            f"of dtype {array.dtype}"
        )
    if isinstance(array, np.ndarray):
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if for_jax:
            _refuse_wrapping(array)
    return array


def as_picture(image: Any, name: str = "image", for_jax: bool = True) -> Any:
    """`as_array`, for one image `[H, W]` or `[H, W, C]`."""
    image = as_array(image, for_jax)
    if image.ndim not in (2, 3) or not image.size:
        raise ValueError(f"{name}: expected one image [H, W] or [H, W, C], got shape {image.shape}")
    return image


def as_sizes(sizes: Any, grid: tuple[int, ...]) -> Any:
    if sizes is None:
        return None
    sizes = _as_field("sizes", sizes, (*grid[:-2], 2), least_rank=1)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"sizes: expected integers, got {sizes.dtype}")
    if (known := on_host(sizes)) is not None:
        wrong = known[((known < 0) | (known > grid[-2:])).any(-1)]
        if wrong.size:
            raise ValueError(f"sizes: expected (0, 0) to {grid[-2:]}, got {wrong[0].tolist()}")
    return sizes


def as_weights(weights: Any, leading: tuple[int, ...]) -> Any:
    if weights is None:
        return None
    weights = _as_field("weights", weights, leading, least_rank=0)
    if (known := on_host(weights)) is None:
        return weights
    if (wrong := known[~(np.isfinite(known) & (known >= 0))]).size:
        raise ValueError(f"weights: expected finite numbers, none negative, got {wrong[0]}")
    return known.astype(float)


def check_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name}: expected a positive integer, got {value!r}")


def is_integer(images: Any) -> bool:
    return bool(jnp.issubdtype(images.dtype, jnp.integer) or images.dtype == bool)


def to_float(images: Any) -> Array:
    """Integers become JAX's default float, and floats at least float32."""
    images = jnp.asarray(images)
    if is_integer(images):
        return images.astype(float)
    return images if images.dtype.itemsize >= 4 else images.astype(jnp.float32)


def looks_like_colour(shape: tuple[int, ...]) -> bool:
    if len(shape) < 3 or min(shape[-3:-1]) < PICTURE_SIDE:
        return False
    return shape[-1] in (3, 4) or (shape[-1] == 1 and len(shape) > 3)


def looks_like_batch(shape: tuple[int, ...]) -> bool:
    """Whether `[H, W, C]` may well be a batch of grey images, or have its channels first."""
    height, width, channels = shape
    if channels < MANY_CHANNELS:
        return channels > 4 * height
    return channels == width or channels > 2 * height


def _refuse_wrapping(array: np.ndarray) -> None:
    """JAX would silently wrap 64-bit integers to 32 bits."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if is_integer(array) and narrow != array.dtype and array.size:
        low, high = array.min(), array.max()
        if low < np.iinfo(narrow).min or high > np.iinfo(narrow).max:
            raise ValueError(
                f"images: integers from {low} to {high} do not fit in {narrow}. "
                "Convert them to floats, or turn on jax_enable_x64."
            )


def _as_missing(missing: Any, shape: tuple[int, ...], grid: tuple[int, ...]) -> Any:
    by_channel = shape != grid and np.shape(missing) == shape
    missing = _as_field("missing", missing, shape if by_channel else grid, least_rank=2)
    if missing.dtype != bool:
        raise TypeError(f"missing: expected booleans, true at no-data pixels, got {missing.dtype}")
    return missing.any(-1) if by_channel else missing


def _as_field(name: str, value: Any, shape: tuple[int, ...], least_rank: int) -> Any:
    """`value` as an array of `shape`, less any leading axes over which it is shared."""
    if not isinstance(value, jax.Array):
        known = on_host(value)
        value = jnp.asarray(value) if known is None else known
    if (
        not least_rank <= value.ndim <= len(shape)
        or value.shape != shape[len(shape) - value.ndim :]
    ):
        raise ValueError(f"{name}: expected shape {shape} to match the images, got {value.shape}")
    return value
