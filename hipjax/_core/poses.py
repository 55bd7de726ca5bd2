"""Poses: where a pattern lies in an image, how large and how turned, and the one warp."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates
from jax.typing import ArrayLike

from hipjax._core.numerics import array_module, contract


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Poses:
    """All combinations of these, equally probable. It is static.

    Attributes:
        down, across: shifts from the centre, in pixels.
        scales: sizes, relative to the pattern's own.
        angles: in degrees, anticlockwise as an image is shown.
    """

    down: Sequence[float] = (0.0,)
    across: Sequence[float] = (0.0,)
    scales: Sequence[float] = (1.0,)
    angles: Sequence[float] = (0.0,)

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            values = tuple(map(float, given))
            if not values or not all(map(math.isfinite, values)):
                raise ValueError(f"{name}: expected one or more finite numbers, got {values}")
            object.__setattr__(self, name, values)
        if not 1 / 8 <= min(self.scales) <= max(self.scales) <= 8:
            raise ValueError(f"scales: expected numbers from 1/8 to 8, got {self.scales}")
        if len(self) > 2**16:
            raise ValueError(f"expected at most {2**16} poses, got {len(self)}")

    def __len__(self) -> int:
        return math.prod(map(len, vars(self).values()))

    def table(self) -> np.ndarray:
        """`[poses, 4]`: down, across, scale and angle, of which the last changes fastest."""
        return np.array(list(itertools.product(*vars(self).values())))

    def unshifted(self) -> Poses:
        """The scales and angles alone."""
        return Poses(scales=self.scales, angles=self.angles)


def source(poses: ArrayLike, pattern: tuple[int, ...], frame: tuple[int, ...]) -> Array:
    """For rows of `Poses.table`, the place `[2, poses, H, W]` in the pattern of each frame pixel.

    With no shift, the pattern is at the frame's centre, or half a pixel before, on whole pixels.
    """
    xp = array_module(poses)
    down, across, scale, angle = xp.asarray(poses).T[..., None, None]
    centre = [(n - m) // 2 + (m - 1) / 2 for n, m in zip(frame, pattern, strict=True)]
    rows, columns = xp.indices(frame, down.dtype)[:, None]
    y, x = (rows - centre[0] - down) / scale, (columns - centre[1] - across) / scale
    cos, sin = xp.cos(xp.deg2rad(angle)), xp.sin(xp.deg2rad(angle))
    return xp.stack(
        [cos * y + sin * x + (pattern[0] - 1) / 2, cos * x - sin * y + (pattern[1] - 1) / 2]
    )


def support(places: Array, pattern: tuple[int, ...]) -> Array:
    """Which frame pixels the pattern covers."""
    rows, columns = (
        abs(x - (n - 1) / 2) < n / 2 + 1e-3 for x, n in zip(places, pattern, strict=True)
    )
    return rows & columns


def warp(patterns: Array, places: ArrayLike, order: int = 1, mode: str = "nearest") -> Array:
    """Read `[h, w, count]` at `places`: `[..., count]`. The options are `map_coordinates`'s.

    With the patterns last, each gather and its transpose move whole rows.
    """
    rows, columns = jnp.asarray(places, patterns.dtype)

    def one(pattern: Array) -> Array:
        return map_coordinates(pattern, [rows, columns], order, mode)

    return jax.vmap(one, -1, -1)(patterns)


def lay(patterns: Array, poses: Poses, frame: tuple[int, ...], fine: int = 1) -> Array:
    """`[count, h, w]` at every pose, `[poses, count, H, W]`; reduced by `fine` on the way.

    Only scales and angles go through `warp`. Shifting and reducing are products with a matrix for
    each axis, which is many times faster, above all in the backward pass.
    """
    count, *shape = patterns.shape
    canvas, matrices = [], []
    for shifts, length, own in zip((poses.down, poses.across), frame, shape, strict=True):
        starts = fine * (np.array(shifts) + (length - own // fine) // 2)
        reads = np.arange(fine * length)[None] - starts[:, None]
        canvas.append(np.arange(math.floor(reads.min()), math.ceil(reads.max()) + 1))
        hats = np.maximum(1 - abs(reads[..., None] - canvas[-1]), 0)
        matrices.append(hats.reshape(len(shifts), length, fine, -1).mean(2).astype(patterns.dtype))
    table, size = poses.unshifted().table(), tuple(map(len, canvas))
    table[:, :2] = [-x[0] - (len(x) - own) // 2 for x, own in zip(canvas, shape, strict=True)]
    turned = warp(jnp.moveaxis(patterns, 0, -1), source(table, tuple(shape), size))
    rows = contract("ayh,fhwk->afkyw", matrices[0], turned)
    return contract("afkyw,bxw->abfkyx", rows, matrices[1]).reshape(-1, count, *frame)


def downconvert(images: Array, factor: int, axis: int = -2) -> Array:
    """Means of square blocks on `axis` and the next; a remainder is dropped. White stays white."""
    for along in (axis % images.ndim, axis % images.ndim + 1):
        end = images.shape[along] // factor * factor
        slices = (jax.lax.slice_in_dim(images, i, end, factor, along) for i in range(factor))
        images = sum(slices, jnp.zeros((), images.dtype)) / factor if factor > 1 else images
    return images
