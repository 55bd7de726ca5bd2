"""Reading classes from a picture of strokes, or from a whole label image."""

import numpy as np
from numpy.typing import ArrayLike

from hipjax.data.masks import holes

MOST_CLASSES = 32
FRINGE = 12
"""Blended colours lie within this many pixels of the stroke that they belong to."""


def from_picture(picture: ArrayLike) -> tuple[np.ndarray, list[str]]:
    """Labels `[H, W]`, which are -1 on the ground, and the classes' colours as text.

    The ground is what is clear, or else the commonest colour if that surrounds the others.
    """
    pixels = np.ma.atleast_3d(picture)
    drawn = ~holes(pixels)
    if not drawn.any():
        raise ValueError("scribbles: the picture is wholly clear")
    colours, which, counts = np.unique(
        pixels.filled(0)[drawn], axis=0, return_inverse=True, return_counts=True
    )
    grid = np.full(drawn.shape, -1)
    grid[drawn] = which.ravel()
    if drawn.all() and is_ground(grid == counts.argmax(), len(counts)):
        drawn, counts = (
            grid != counts.argmax(),
            counts * (np.arange(len(counts)) != counts.argmax()),
        )
    # A soft brush leaves a fringe of blended colours, none solid, and none common away from it.
    blocks = np.lib.stride_tricks.sliding_window_view(np.pad(grid, 1, "edge"), (3, 3))
    is_solid = np.isin(np.arange(len(counts)), grid[np.ptp(blocks, (2, 3)) == 0])
    is_solid &= counts > 0
    free = np.bincount(grid[drawn & ~near(drawn & is_solid[grid], 2)], minlength=len(counts))
    is_class = is_solid | (free > 0.03 * counts.max())
    while 0 < is_class.sum() <= MOST_CLASSES:  # A thin stroke is neither, but lies apart.
        apart = grid[drawn & ~near(drawn & is_class[grid], FRINGE)]
        if len(apart) < 4:
            break
        is_class[np.bincount(apart).argmax()] = True
    if not 2 <= is_class.sum() <= MOST_CLASSES:
        raise ValueError(
            f"scribbles: expected strokes of 2 to {MOST_CLASSES} colours, got {is_class.sum()}"
        )
    strokes = np.where(drawn, np.where(is_class, np.cumsum(is_class) - 1, -1)[grid], -1)
    return strokes, [" ".join(map(str, colour)) for colour in colours[is_class].tolist()]


def is_ground(marks: np.ndarray, colours: int) -> bool:
    """Whether these pixels, of one among so many colours, lie around strokes and are no class."""
    border = np.concatenate([marks[0], marks[-1], marks[:, 0], marks[:, -1]])
    if colours == 2:  # One class alone would be of no use.
        return bool(marks.mean() > 0.9)
    return bool(marks.mean() > 0.8 or border.mean() > 0.7)


def near(marks: np.ndarray, reach: int) -> np.ndarray:
    """Within `reach` pixels each way of a mark."""
    for _ in range(2):
        counts = np.cumsum(np.pad(marks, [(reach + 1, reach), (0, 0)]), 0, dtype=np.int32)
        marks = (counts[2 * reach + 1 :] > counts[: -2 * reach - 1]).T
    return marks
