"""Context functions: what a site's details are regressed on (the paper's `f`)."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

Context: TypeAlias = Callable[[Array], Array]
"""Maps the window `[side, side, channels]` of the coarser image around a site to a vector."""


def neighbourhood(window: Float[Array, "side side channels"]) -> Float[Array, " context"]:
    """The centre pixel, and the others less the centre.

    As regressors these are equivalent to the raw pixels. But raw pixels are nearly collinear, and
    float32 moments of them lose the small differences that predict details.
    """
    pixels = window.reshape(-1, window.shape[-1])
    centre = len(pixels) // 2
    others = (np.arange(len(pixels)) != centre)[:, None]
    return (pixels - jnp.where(others, pixels[centre, None], 0)).ravel()


def evaluate(
    context: Context, windows: Float[Array, "side side channels sites"]
) -> Float[Array, "context sites"]:
    return jax.vmap(context, -1, -1)(windows).astype(windows.dtype)


def size(context: Context, radius: int, channels: int) -> int:
    window = jax.ShapeDtypeStruct((2 * radius + 1, 2 * radius + 1, channels), jnp.float32)
    shape = jax.eval_shape(context, window).shape
    if len(shape) != 1:
        raise ValueError(
            f"context: expected a vector for a window {window.shape}, got shape {shape}"
        )
    return shape[0]
