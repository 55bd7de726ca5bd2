"""Batches: as users give them, and as the pure functions take them.

Throughout, `channels` is None for grey images, which have no channel axis.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from hipjax._core.numerics import to_float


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


class Window(NamedTuple):
    """Where tiles lie in their images. Each field is `[N, 2]`, in rows and columns.

    Attributes:
        origin: of the tile in the image.
        start, stop: of the tile's core, within the tile. Around it is a margin of context.
        whole: the image's true size.
    """

    origin: Array
    start: Array
    stop: Array
    whole: Array


class Planes(NamedTuple):
    """The input of the pure functions. Pixels that do not count hold zero."""

    pixels: Float[Array, "N C H W"]
    sizes: Int[Array, "N 2"] | None = None
    missing: Bool[Array, "N H W"] | None = None
    weights: Float[Array, " N"] | None = None
    window: Window | None = None

    @property
    def extent(self) -> Int[Array, "N 2"]:
        """`sizes`, also where there is no padding."""
        if self.sizes is not None:
            return self.sizes
        # XLA would spend seconds on working out, as constants, all masks that follow from these.
        return jax.lax.optimization_barrier(
            jnp.broadcast_to(np.array(self.pixels.shape[2:], np.int32), (self.pixels.shape[0], 2))
        )

    @property
    def observed(self) -> Bool[Array, "N H W"]:
        """Which pixels count."""
        mask = within(self.pixels.shape[2:], self.extent)
        if self.missing is not None:
            mask &= ~self.missing
        return mask if self.weights is None else mask & (self.weights[:, None, None] != 0)

    def in_core(self, stride: int = 1) -> Bool[Array, "N h w"]:
        """Which blocks of `stride` pixels lie in the true image, and not in a tile's margin."""
        grid = tuple(math.ceil(n / stride) for n in self.pixels.shape[2:])
        if self.window is None:
            return within(grid, self.extent, stride=stride)
        stop = jnp.minimum(self.extent, self.window.stop)
        return within(grid, stop, self.window.start, stride)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Map:
    """Marks a result `[N, h, w, ...]` that has an entry for each block of `stride` pixels."""

    values: Array
    stride: int = dataclasses.field(default=1, metadata={"static": True})


def within(
    grid: tuple[int, ...], stop: Array, start: Array | None = None, stride: int = 1
) -> Bool[Array, "... h w"]:
    """Which blocks of a grid begin between the corners `[..., 2]`."""
    masks = []
    for axis, length in enumerate(grid):
        at = stride * jnp.arange(length, dtype=stop.dtype).reshape(*[1] * (stop.ndim - 1), length)
        mask = at < stop[..., axis, None]
        masks.append(mask if start is None else mask & (at >= start[..., axis, None]))
    return masks[0][..., None] & masks[1][..., None, :]


def shifted(planes: Planes, shifts: Int[Array, "N 2"], flips: Bool[Array, "N 2"]) -> Planes:
    """Reversed along the axes in `flips`, then without the first rows and columns.

    A tile's core is reversed with it, and moves on by the shift.
    """
    extent, window = planes.extent, planes.window
    starts = shifts + jnp.where(flips, np.array([planes.pixels.shape[2:]], np.int32) - extent, 0)

    def moved(x: Array, start: Array, flip: Array) -> Array:
        x = jnp.where(flip[0], x[..., ::-1, :], x)
        x = jnp.where(flip[1], x[..., ::-1], x)
        wide = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, n) for n in x.shape[-2:]])
        return jax.lax.dynamic_slice(wide, jnp.pad(start, (x.ndim - 2, 0)), x.shape)

    pixels, missing = jax.tree.map(
        lambda x: jax.vmap(moved)(x, starts, flips), (planes.pixels, planes.missing)
    )
    if window is not None:
        window = window._replace(
            start=jnp.where(flips, jnp.maximum(extent - window.stop, 0), window.start),
            stop=jnp.where(flips, extent - window.start, window.stop),
        )
    return Planes(pixels, jnp.maximum(extent - shifts, 0), missing, planes.weights, window)


def grid_of(batch: Batch, channels: int | None) -> tuple[int, ...]:
    """The `[..., H, W]` part of the images' shape."""
    return batch.images.shape[: -1 if channels else None]


def flatten(batch: Batch, channels: int | None, window: Window | None = None) -> Planes:
    """A checked batch, with all its leading axes made one."""
    *leading, height, width = grid_of(batch, channels)
    count = math.prod(leading)

    def rows(x: Any, *tail: int) -> Any:
        return None if x is None else jnp.broadcast_to(x, (*leading, *tail)).reshape(count, *tail)

    pixels = to_float(batch.images).reshape(count, height, width, channels or 1)
    sizes, weights = rows(batch.sizes, 2), rows(batch.weights)
    if sizes is not None:
        sizes = jnp.clip(sizes.astype(jnp.int32), 0, np.array([[height, width]], np.int32))
    if weights is not None:
        weights = weights.astype(pixels.dtype)
    missing = rows(batch.missing, height, width)
    planes = Planes(pixels.transpose(0, 3, 1, 2), sizes, missing, weights, window)
    if all(field is None for field in batch[1:]):
        return planes
    return planes._replace(pixels=jnp.where(planes.observed[:, None], planes.pixels, 0))
