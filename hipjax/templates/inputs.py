"""Checking patches, nulls and weights."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from hipjax.batch import as_array, as_weights, grid_shape
from hipjax.numerics import on_host
from hipjax.templates import nulls


def as_background(background: Any, shape: tuple[int, ...]) -> Any:
    """Checked null patches, or None for white noise."""
    if background is None:
        return nulls.scale_free(*shape)
    if isinstance(background, str):
        if background != "white":
            raise ValueError(f"background: expected patches, 'white' or None, got {background!r}")
        return None
    return as_patches(background, "background", shape)


def as_patch_weights(weights: Any, count: int) -> Any:
    if weights is None:
        return np.ones(count, np.float32)
    weights = as_weights(weights, (count,))
    if (known := on_host(weights)) is not None and not known.any():
        raise ValueError("weights: all are zero")
    return jnp.broadcast_to(weights, count)


def as_patches(patches: Any, name: str = "patches", shape: tuple[int, ...] | None = None) -> Any:
    """Checked patches `[N, H, W]`, of a given `shape` if there is one."""
    patches = as_array(patches)
    if patches.ndim != 3 or shape not in (None, patches.shape[1:]):
        height, width = shape or "HW"
        raise ValueError(f"{name}: expected grey [N, {height}, {width}], got {patches.shape}")
    grid_shape(patches.shape, None, name)
    if (known := on_host(patches)) is not None and not (
        sound := np.isfinite(known).all((1, 2))
    ).all():
        raise ValueError(f"{name}: patch {sound.argmin()} holds NaN or infinity")
    return patches
