"""The density: one label above the whole pyramid chooses a view and a pose.

    p(image) = |J| mean over views and poses of N(coarsest; means) N(details; 0, stds)

Pixels and details first pass through `asinh`, so that their tails are heavy. A pose is a cyclic
shift, and perhaps a quarter turn or a flip. These permute the pixels, so the density stays exact.
The log of each term is linear in the coarsest pixels, their squares and the details' squares, which
makes all views at all poses one matrix product.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hipjax._core.aliases import renamed
from hipjax._core.printing import concise
from hipjax.pyramid import BANDS

MOST_SIDE = 40
"""The pyramid goes on until its coarsest image has no more than this many pixels a side."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Frame:
    """What is static about views.

    Attributes:
        size, channels: of the images; `channels` is None for grey.
        reach: the largest shift, in coarsest pixels.
        turns: whether flips, and quarter or for oblongs half turns, are poses too.
        depth: 0 for no pyramid. With None it has as many levels as `MOST_SIDE` calls for, or one.
    """

    size: tuple[int, int]
    channels: int | None = None
    reach: int = 2
    turns: bool = False
    depth: int | None = None

    def __post_init__(self) -> None:
        if self.depth not in (None, 0):
            raise ValueError(f"depth: expected None or 0, got {self.depth}")
        if len(self.size) != 2 or min(self.size) < 2**self.levels or self.reach not in range(9):
            raise ValueError(f"views need images that are not strips, and a reach to 8, got {self}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size if self.channels is None else (*self.size, self.channels)

    @property
    def levels(self) -> int:
        if self.depth is not None:
            return self.depth
        return max(math.ceil(math.log2(math.sqrt(math.prod(self.size)) / MOST_SIDE)), 1)

    @property
    def grid(self) -> tuple[int, int]:
        """The coarsest image's shape. Pixels left over at the edges do not depend on the view."""
        return self.size[0] >> self.levels, self.size[1] >> self.levels

    @property
    def symmetries(self) -> list[tuple[bool, bool, bool]]:
        """Whether to transpose, to flip down and to flip across."""
        flips = (False, True) if self.turns else (False,)
        return list(
            itertools.product(flips if self.grid[0] == self.grid[1] else (False,), flips, flips)
        )

    @property
    def shifts(self) -> list[tuple[int, ...]]:
        return list(itertools.product(range(-self.reach, self.reach + 1), repeat=2))

    @property
    def poses(self) -> int:
        return len(self.symmetries) * len(self.shifts)


class Units(NamedTuple):
    """`asinh((pixel - centre) / pixel_unit)`, then `asinh(detail / detail_unit)`.

    The first two are `[channels]`, and `detail_unit` is `[levels, channels]`.
    """

    centre: Array
    pixel_unit: Array
    detail_unit: Array


@concise
@renamed(log_spread="log_std", detail_log_spread="detail_log_std")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Views:
    """A density over images of one size. Views are equally probable, as are poses.

    Attributes:
        frame: static.
        units: see `Units`.
        means: `[views, channels, h, w]`, of the coarsest image.
        log_std: `[channels, h, w]`, of the coarsest image about them.
        detail_log_std: `[views, levels * 3, channels, h / 2, w / 2]`, each for a cell of 2 x 2
            coarsest pixels; the sizes are rounded up.
        active: `[views]`, 1 for the views in use and 0 for spare ones.
    """

    frame: Frame = dataclasses.field(metadata={"static": True})
    units: Units
    means: Array
    log_std: Array
    detail_log_std: Array
    active: Array


def skeleton(frame: Frame, count: int) -> Views:
    """The shapes of the arrays."""

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    channels, cells = frame.channels or 1, [(n + 1) // 2 for n in frame.grid]
    return Views(
        frame,
        Units(array(channels), array(channels), array(frame.levels, channels)),
        array(count, channels, *frame.grid),
        array(channels, *frame.grid),
        array(count, frame.levels * BANDS, channels, *cells),
        array(count),
    )
