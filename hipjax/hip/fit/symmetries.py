"""Which reflections leave the images' distribution as it is, so that they give further examples."""

from typing import NamedTuple

import jax
import numpy as np

from hipjax.hip.analysis import Analysis
from hipjax.hip.model import Model
from hipjax.pyramid import BANDS

FEWEST_IMAGES, FEWEST_TREES = 5, 16
"""With so many images, they are the independent observations. With fewer, their trees are."""

MOST_ERRORS = 3.0
"""A symmetry is ruled out by a moment that lies so many standard errors from zero."""


class Symmetries(NamedTuple):
    """Whether the rows, the columns, the values or the two axes may be reversed."""

    down: bool = False
    across: bool = False
    values: bool = False
    axes: bool = False


def of_trees(model: Model, trees: Analysis, owners: np.ndarray) -> Symmetries:
    """Test, on each level, moments whose sign a reflection changes. `owners` are image numbers."""
    trees = jax.device_get(trees)
    kept = (trees.weights > 0) & (trees.values[:, 0, 0] == trees.values.max())
    _, groups = np.unique(owners[kept], return_inverse=True)
    if model.config.position or len(groups) < FEWEST_TREES:
        return Symmetries()
    groups = groups if groups.max() + 1 >= FEWEST_IMAGES else np.arange(len(groups))

    def is_zero(*moments: np.ndarray) -> bool:
        sums = np.array([np.bincount(groups, x.mean((1, 2))) for x in moments])
        count = sums.shape[1]
        limit = MOST_ERRORS + 10 / count  # Close to Student's t at that level.
        return bool(np.all(abs(sums.mean(1)) <= limit * sums.std(1) / count**0.5))

    verdicts = []
    for level in trees.levels[:3]:
        details = _inner(np.asarray(level.details)[kept], model.neighbours.reach)
        details = details.reshape(len(details), BANDS, -1, *details.shape[-2:]).mean(2)
        # Each tree counts alike, however busy it is.
        rms = np.sqrt(np.square(details).mean((1, 2, 3), keepdims=True))
        across, down, _ = np.moveaxis(details / np.where(rms > 0, rms, 1), 1, 0)
        coarse = _inner(np.asarray(level.coarse)[kept], model.window.reach).mean(1)
        is_bright = np.sign(coarse - coarse.mean((1, 2), keepdims=True))
        skew_across, skew_down, slant = across * abs(across), down * abs(down), across * down
        own = Symmetries(
            down=is_zero(slant, skew_down),
            across=is_zero(slant, skew_across),
            values=is_zero(skew_across, skew_down, is_bright, is_bright * np.hypot(across, down)),
            axes=is_zero(across**2 - down**2, skew_across - skew_down),
        )
        verdicts.append(own)
    found = Symmetries(*np.all(verdicts, 0).tolist())
    return found._replace(values=found.values and model.warp is None)


def _inner(planes: np.ndarray, margin: int) -> np.ndarray:
    return planes[..., margin : planes.shape[-2] - margin, margin : planes.shape[-1] - margin]
