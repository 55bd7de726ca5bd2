"""From images to the features that views score, at each pose."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax import pyramid
from hipjax._core.numerics import contract
from hipjax._core.poses import downconvert
from hipjax.pyramid import BANDS
from hipjax.views.model import Frame, Units


class Features(NamedTuple):
    """All that the density needs of images.

    Attributes:
        coarsest: `[..., channels, h, w]`.
        energy: `[..., levels * 3, channels, h, w]`, the sum of squared details under each pixel.
    """

    coarsest: Array
    energy: Array


def blocks_seen(frame: Frame, observed: Array) -> Array:
    """`[N, 1, h, w]`: true for each coarsest pixel under which no pixel is missing."""
    height, width = (n << frame.levels for n in frame.grid)
    return (
        downconvert((~observed[:, None, :height, :width]).astype(jnp.float32), 2**frame.levels) == 0
    )


def counted(frame: Frame, observed: Array) -> Array:
    """`[N, H, W]`: the pixels that the density covers. A block with a missing pixel drops out."""
    lost = over_pixels(frame, (~blocks_seen(frame, observed)[:, 0]).astype(jnp.float32))
    return observed & (lost == 0)


def analyse(frame: Frame, units: Units, planes: Array) -> tuple[Features, Array]:
    """The features of `[N, channels, H, W]`, and a map `[N, H, W]` of what no view affects."""
    unit = units.pixel_unit[None, :, None, None]
    scaled = (planes - units.centre[None, :, None, None]) / unit
    pixels, rest = squash(scaled)
    height, width = (n << frame.levels for n in frame.grid)
    outside = np.ones((1, 1, *frame.size), planes.dtype)
    outside[..., :height, :width] = 0
    rest += -jnp.log(unit) - 0.5 * math.log(2 * math.pi) - 0.5 * outside * pixels**2
    if not frame.levels:
        return Features(pixels, pixels[:, None][:, :0]), rest.sum(1)
    (details, coarsest), _ = pyramid.decompose(pixels[..., :height, :width], frame.levels)
    energies, log_slopes = [], 0.0
    for level, (bands, unit) in enumerate(zip(details, units.detail_unit, strict=True)):
        unit, factor = unit[None, :, None, None, None], 2 ** (frame.levels - 1 - level)
        squashed, log_slope = squash(bands / unit)
        energies.append(factor**2 * downconvert(squashed**2, factor).swapaxes(1, 2))
        log_slopes += factor**2 * downconvert((log_slope - jnp.log(unit)).sum((1, 2)), factor)
    rest = rest.sum(1) + over_pixels(frame, jnp.asarray(log_slopes))
    return Features(coarsest, jnp.concatenate(energies, 1)), rest


def squash(x: Array) -> tuple[Array, Array]:
    """`asinh`, and the log of its slope. This form takes one logarithm fewer than `jnp.arcsinh`."""
    root = jnp.hypot(x, 1)
    return jnp.where(x < 0, -1, 1) * jnp.log(jnp.where(x < 0, -x, x) + root), -jnp.log(root)


def over_pixels(frame: Frame, grid: Array) -> Array:
    """Share each coarsest pixel's term among the pixels under it."""
    side = 2**frame.levels
    fine = grid.repeat(side, -2).repeat(side, -1) / side**2
    return jnp.pad(
        fine, [(0, 0), *((0, n - m) for n, m in zip(frame.size, fine.shape[1:], strict=True))]
    )


def turned(frame: Frame, planes: Array, has_bands: bool = False) -> list[Array]:
    """`[N, (bands,) channels, h, w]` under each symmetry. Transposing swaps the first two bands."""
    swapped = np.arange(frame.levels * BANDS).reshape(-1, BANDS)[:, [1, 0, 2]].ravel()
    transposed = (planes[:, swapped] if has_bands else planes).mT
    return [
        (transposed if transpose else planes)[..., :: -1 if down else 1, :: -1 if across else 1]
        for transpose, down, across in frame.symmetries
    ]


def posed(frame: Frame, found: Features) -> Features:
    """Features `[N, poses, ...]` of the images brought back from each pose, with energy by cell."""

    def shifted(side: int, *planes: Array) -> Array:
        """Shifts, and sums over cells of this side, as products with a matrix for each axis."""
        rows, columns = (_shifts(n, frame.reach, side).astype(planes[0].dtype) for n in frame.grid)
        stacked = jnp.stack(planes, 1)
        moved = contract("ayh,nt...hw,bxw->ntab...yx", rows, stacked, columns)
        return lax.collapse(moved, 1, 4)

    coarsest, energy = turned(frame, found.coarsest), turned(frame, found.energy, has_bands=True)
    return Features(shifted(1, *coarsest), shifted(2, *energy))


def _shifts(length: int, reach: int, side: int) -> np.ndarray:
    cells = np.arange(length) // side == np.arange((length + side - 1) // side)[:, None]
    return np.stack([np.roll(cells, shift, 1) for shift in range(-reach, reach + 1)])


def details_in_block(frame: Frame) -> np.ndarray:
    """`[levels * 3, 1, 1, 1]`: how many of each band's details lie under a coarsest pixel."""
    return np.repeat(4 ** np.arange(frame.levels)[::-1], BANDS).reshape(-1, 1, 1, 1)


def details_in_cells(frame: Frame) -> np.ndarray:
    """`[levels * 3, 1, h / 2, w / 2]`: how many details each std is for."""
    rows, columns = (_shifts(n, 0, 2)[0].sum(1) for n in frame.grid)
    return details_in_block(frame) * np.outer(rows, columns)[None, None]


def by_pixel(frame: Frame, cells: Array, factor: int = 1) -> Array:
    height, width = (factor * n for n in frame.grid)
    return cells.repeat(2 * factor, -2).repeat(2 * factor, -1)[..., :height, :width]


def to_pose(frame: Frame, planes: Array, pose: Array, step: int) -> Array:
    """Undo `posed`, on `[..., h, w]` with `step` pixels to each coarsest one."""
    symmetry, shift = jnp.divmod(pose, len(frame.shifts))
    planes = jnp.roll(planes, step * jnp.array(frame.shifts)[shift], (-2, -1))

    def undo(transpose: bool, down: bool, across: bool) -> Array:
        flipped = planes[..., :: -1 if down else 1, :: -1 if across else 1]
        return flipped.mT if transpose else flipped

    return jnp.stack([undo(*choice) for choice in frame.symmetries])[symmetry]
