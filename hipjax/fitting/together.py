"""Many small HIP models at once, all on one compilation."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from hipjax import tiles
from hipjax.batch import Batch
from hipjax.hip import em, start, statistics
from hipjax.hip.config import Config
from hipjax.hip.model import Model
from hipjax.status import Info, Status, report
from hipjax.training.loop import Turn, train


def fit_together(
    key: Array, groups: list[list[Any]], config: Config, side: int, count: int, progress: bool
) -> Model:
    """A stack of models, one for each group of at most `count` tiles, in the units of the last."""
    masked = any(np.ma.is_masked(tile) for group in groups for tile in group)
    if not all(groups):
        raise ValueError("images: too few of their pixels hold data")
    batches = [jax.device_put(tiles.stacked(g, count, side, groups[-1][0], masked)) for g in groups]
    blank = start.standardised(batches[-1:], config)
    models = [
        start.ladder(key, blank, statistics.of_batch(blank, b), from_one=False) for b in batches
    ]
    models = train([_EM()], models, batches, None, progress=progress)[0]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *models)


@dataclasses.dataclass(frozen=True)
class _EM:
    name: ClassVar[str] = "em"
    steps: int = 10

    def step(
        self, models: list[Model], batches: list[Batch], _: Turn
    ) -> tuple[list[Model], Info, None]:
        pairs = zip(models, batches, strict=True)
        steps = [em.update(m, statistics.of_batch(m, batch), -math.inf, 0.0) for m, batch in pairs]
        objectives, statuses = np.array(jax.device_get([info[:2] for _, info in steps])).T
        info = report(objectives.mean(), Status.NOT_FINITE not in statuses)
        return [model for model, _ in steps], info, None
