"""What restoration is given, and how its results are handed back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax.batch import as_picture, looks_like_batch, to_float
from hipjax.masks import holes, unmasked, with_holes
from hipjax.numerics import on_host
from hipjax.restore.operators import filled

MOST_CHANNELS = 4096


def opened(
    image: Any, missing: Any, channel_axis: bool, needs_holes: bool = False
) -> tuple[Array, Any]:
    """A user's image as planes, smoothly filled where it has holes; and those, or None."""
    if np.ndim(image) == 3 and not channel_axis and looks_like_batch(np.shape(image)):
        raise ValueError(
            f"image: expected one image [H, W] or [H, W, C], got {np.shape(image)}, which looks "
            "like a batch or has its channels first. Map over a batch with jax.vmap, or if the "
            "last axis does hold channels, pass channel_axis=True."
        )
    if missing is None and not np.ma.is_masked(image) and not needs_holes:
        return planes_of(image), None
    missing = as_missing(missing, image, np.shape(image)[:2])
    planes = planes_of(unmasked(image), missing=missing)
    return filled(planes, (~missing[..., None]).astype(planes.dtype)), missing


def planes_of(image: Any, name: str = "image", missing: Any = None) -> Array:
    """One finite image as floats `[H, W, C]`, with zeros where it is `missing`."""
    image = as_picture(image, name)
    if image.ndim == 3 and image.shape[2] > MOST_CHANNELS:
        raise ValueError(f"{name}: expected at most {MOST_CHANNELS} channels, got {image.shape}")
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


def masked_like(result: Array, image: Any) -> Any:
    """`shaped_like`, with any holes of `image` marked again, at the result's scale."""
    if not np.ma.is_masked(image):
        return shaped_like(result, image)
    factor = len(result) // len(image)
    missing = holes(image).repeat(factor, 0).repeat(factor, 1)
    return with_holes(np.array(shaped_like(result, image)), missing)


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
