"""Files that hold little but an array: NumPy's `.npy`, and PGM with its relatives."""

import functools
import math
from typing import BinaryIO

import netpbmfile
import numpy as np

from hipjax.io.formats import Layout, Pages, to_eight_bits


def open_npy(file: BinaryIO, layout: Layout | None) -> Pages:
    """`[H, W]`, `[H, W, 1 or 3]` and `[N, H, W, C]` speak for themselves; other stacks do not."""
    array: np.ndarray = np.lib.format.open_memmap(file.name, mode="r")
    if not 2 <= array.ndim <= 4 or array.dtype.kind not in "buif":
        raise ValueError(
            f"expected real numbers with 2 to 4 axes, got {array.dtype} of shape {array.shape}"
        )
    is_unclear = array.ndim == 3 and array.shape[-1] not in (1, 3)
    if array.ndim == 3 and (not is_unclear or layout == "bands"):
        array = array[None]
    elif array.ndim < 4:
        array = array.reshape(-1, *array.shape[-2:], 1)
    together = None if is_unclear else 1
    return Pages(array.shape, together, lambda page, window: (array[page][window], None), 1)


def open_netpbm(file: BinaryIO) -> Pages:
    """Values are kept as stored, unless white is below 255."""
    netpbm = netpbmfile.NetpbmFile(file)
    shape = (netpbm.frames, netpbm.height, netpbm.width, netpbm.depth)

    @functools.cache
    def decoded() -> np.ndarray:
        array = netpbm.asarray().reshape(shape)
        if array.dtype == bool:
            return ~array
        return to_eight_bits(array, netpbm.maxval) if netpbm.maxval < 255 else array

    return Pages(shape, 1, lambda page, window: (decoded()[page][window], None), math.prod(shape))
