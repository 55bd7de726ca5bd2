"""The shapes that images are padded to. Each costs a compilation."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hipjax.numerics import ceil_div

Shape: TypeAlias = tuple[int, int]
Canvases: TypeAlias = Callable[[int, int], Shape]


def canvas(height: int, width: int) -> tuple[int, int]:
    """The shape to pad an image to. Empty trees are skipped, so a coarse choice wastes little."""

    def rung(length: int) -> int:
        power = max(64, 2 ** (length - 1).bit_length())
        return 3 * power // 4 if power > 1024 and 4 * length <= 3 * power else power

    side = rung(max(height, width))
    is_strip = side > 512 and 4 * min(height, width) < side
    return (rung(height), rung(width)) if is_strip else (side, side)


class ThriftyCanvases:
    """Canvases for one long pass over images that are seen once.

    An image borrows a larger canvas that is already in use, until the padding spent on images like
    it has cost about what compiling for their own canvas would.
    """

    COMPILATION_PIXELS = 2**27

    def __init__(self) -> None:
        self._used: set[Shape] = set()
        self._wasted: collections.Counter[Shape] = collections.Counter()

    def __call__(self, height: int, width: int) -> Shape:
        own = canvas(height, width)
        fitting = [shape for shape in self._used if shape[0] >= height and shape[1] >= width]
        if fitting:
            borrowed = min(fitting, key=math.prod)
            self._wasted[own] += max(math.prod(borrowed) - math.prod(own), 0)
            if self._wasted[own] < self.COMPILATION_PIXELS:
                return borrowed
        self._used.add(own)
        return own


def canvases_for(images: Sequence[Any]) -> Canvases:
    """One canvas for all these images, unless the padding would cost more than compiling does."""
    height, width = (64 * ceil_div(max(np.shape(x)[axis] for x in images), 64) for axis in (0, 1))
    waste = len(images) * height * width - sum(math.prod(np.shape(x)[:2]) for x in images)
    return (
        (lambda *_: (height, width)) if waste < ThriftyCanvases.COMPILATION_PIXELS / 4 else canvas
    )
