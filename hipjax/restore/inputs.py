"""Checks on what restoration is given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax.batch import as_picture, to_float
from hipjax.numerics import on_host

MOST_CHANNELS = 4096


def planes_of(image: Any, name: str = "image", missing: Any = None) -> Array:
    """One finite image as floats `[H, W, C]`, with zeros where it is `missing`."""
    image = as_picture(image, name)
    if image.ndim == 3 and image.shape[2] > min(4 * len(image), MOST_CHANNELS):
        raise ValueError(
            f"{name}: expected one image [H, W] or [H, W, C], got {image.shape}, which looks like "
            "a batch or has its channels first. Map over a batch with jax.vmap."
        )
    planes, finite = _planes(image, missing)
    if (known := on_host(finite)) is not None and not known:
        raise ValueError(f"{name}: it holds NaN or infinity. Fill such pixels with `inpaint`.")
    return planes


@jax.jit
def _planes(image: Array, missing: Array | None) -> tuple[Array, Array]:
    planes = jnp.atleast_3d(to_float(image))
    planes = planes if missing is None else jnp.where(missing[..., None], 0, planes)
    return planes, jnp.isfinite(planes).all()


def shaped_like(result: Array, image: Any) -> Array:
    """Without the channel axis, if `image` has none."""
    return result if np.ndim(image) == 3 else result[..., 0]


def as_missing(missing: Any, images: Any, grid: tuple[int, ...], needed: bool = True) -> Array:
    if missing is None and needed and not np.ma.isMaskedArray(images):
        raise ValueError("missing: expected booleans [H, W], or a masked array as the image")
    missing = jnp.zeros(grid, bool) if missing is None else jnp.asarray(missing)
    if missing.dtype != bool:
        raise TypeError(f"missing: expected booleans, true at no-data pixels, got {missing.dtype}")
    if missing.shape != grid:
        raise ValueError(f"missing: expected shape {grid} to match the image, got {missing.shape}")
    if np.ma.is_masked(images):
        missing |= images.mask.reshape(*grid, -1).any(-1)
    if on_host(missing.all()):
        raise ValueError("missing: it is true everywhere, so there is nothing to go on")
    return missing


def as_sigma(sigma: Any, like: Array) -> Array:
    known = on_host(sigma)
    if np.ndim(sigma) or (known is not None and not 0 <= known < np.inf):
        raise ValueError(f"sigma: expected one finite number, at least 0, got {sigma}")
    return jnp.asarray(sigma, like.dtype)
