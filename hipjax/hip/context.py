"""A site's context: what its details are regressed on (the paper's `f`)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

type Context = Callable[[Array], Array]
"""Maps the window `[side, side, channels]` of the coarser image around a site to a vector."""

NEIGHBOURS = np.array(
    [
        *[(0, -1), (-1, 0), (-1, -1), (-1, 1), (0, -2), (-2, 0)],
        *[(-1, -2), (-2, -1), (-2, 1), (-1, 2), (-2, -2), (-2, 2)],
    ]
)
"""Rows down and columns across to the sites that come earlier in raster order, nearest first."""


class Offsets(NamedTuple):
    """Rows down and columns across from a site."""

    down: np.ndarray
    across: np.ndarray

    @property
    def reach(self) -> int:
        return int(np.abs(self).max(initial=0))

    @property
    def slope(self) -> int:
        """For earlier sites: those with equal `column + slope * row` do not see each other."""
        return 1 + int((self.across // np.maximum(-self.down, 1)).max(initial=-1))


def window(radius: int) -> Offsets:
    return Offsets(*np.indices((2 * radius + 1,) * 2).reshape(2, -1) - radius)


def earlier(count: int) -> Offsets:
    return Offsets(*NEIGHBOURS[:count].T)


def neighbourhood(window: Float[Array, "side side channels"]) -> Float[Array, " context"]:
    """The centre pixel, then the others less the centre.

    As regressors these are equivalent to the raw pixels. But raw pixels are nearly collinear, and
    float32 moments of them lose the small differences that predict details.
    """
    pixels = window.reshape(-1, window.shape[-1])
    before, centre, after = jnp.split(pixels, [len(pixels) // 2, len(pixels) // 2 + 1])
    # Copies, because the gradient of a broadcast is slow here.
    centres = jnp.concatenate([centre] * len(before) or [before])
    return jnp.concatenate([centre, before - centres, after - centres]).ravel()


def contrasts(window: Float[Array, "side side channels"]) -> Float[Array, " context"]:
    """`neighbourhood` with zero for the centre, so that details do not depend on brightness."""
    channels = window.shape[-1]
    return jnp.pad(neighbourhood(window)[channels:], (channels, 0))


def evaluate(
    context: Context, windows: Float[Array, "pixels channels sites"]
) -> Float[Array, "context sites"]:
    """A context function on the pixels at the offsets of a `window`."""
    side = round(len(windows) ** 0.5)
    squares = windows.reshape(side, side, *windows.shape[1:])
    return jax.vmap(context, -1, -1)(squares).astype(windows.dtype)


def gather(planes: Array, offsets: Offsets) -> Array:
    """From `[..., h, w]` with a margin of `offsets.reach`, the copies `[offsets, ..., h, w]`."""
    reach, leading = offsets.reach, planes.shape[:-2]
    shape = (*leading, *(length - 2 * reach for length in planes.shape[-2:]))
    corners = np.pad(np.column_stack(offsets) + reach, [(0, 0), (len(leading), 0)])
    # One gather, where a slice for each offset would each be compiled.
    return jax.vmap(lambda corner: lax.dynamic_slice(planes, corner, shape))(corners)


def size(context: Context, radius: int, channels: int) -> int:
    window = jax.ShapeDtypeStruct((2 * radius + 1, 2 * radius + 1, channels), jnp.float32)
    shape = jax.eval_shape(context, window).shape
    if len(shape) != 1:
        raise ValueError(
            f"context: expected a vector for a window {window.shape}, got shape {shape}"
        )
    return shape[0]
