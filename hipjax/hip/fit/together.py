"""Many small HIP models at once, as one stack."""

import functools
import math

import jax
import numpy as np
from jax import Array, lax

from hipjax._core.compiling import program
from hipjax._core.numerics import power_of_four
from hipjax._core.status import Info, Status, report
from hipjax.data import engine, tiling
from hipjax.data.batch import Batch, flatten
from hipjax.data.buckets import Bucket
from hipjax.data.inputs import Images, prepare
from hipjax.data.tiling import Tiles
from hipjax.hip import em, statistics
from hipjax.hip.config import Config
from hipjax.hip.fit import start
from hipjax.hip.model import Model, is_small
from hipjax.hip.statistics import Statistics
from hipjax.train.loop import train
from hipjax.train.phases import EM, Problem


def fit_together(
    key: Array, groups: list[list[np.ndarray]], config: Config, side: int, most: int
) -> tuple[Model, float]:
    """A stack of models in the units of the last, and their mean objective.

    Each learns from one group of at `most` crops, of up to `side` pixels each way.
    """
    if not all(groups):
        raise ValueError("images: too few of their pixels hold data")
    # Few counts, and so few compilations. The crops of no pixels that make them up are skipped.
    count, nothing = power_of_four(most), Batch(groups[0][0][:0, :0])
    parts = [
        prepare(group, config.channels).parts + [nothing] * (count - len(group)) for group in groups
    ]
    images = Images([x for own in parts for x in own], config.channels, (count * len(groups),))
    [(tiles, _)] = tiling.cut(images, "whole", bucket=Bucket(len(images), (side, side), False))
    tiles = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]), tiles)
    last = [jax.tree.map(lambda x: x[-1], tiles)]
    blank = start.standardised(
        functools.partial(engine.add_up, tiles=last, channels=config.channels, mesh=None), config
    )
    problem, blanks = _Stack(tiles), _repeated(len(groups), blank)
    if not np.asarray((first := _statistics(blanks, problem.tiles)).values).all():
        raise ValueError("images: in some class, too few neighbouring pixels hold data")
    models = _initial(key, blanks, first)
    models, history = train([EM(10)], models, problem, progress=False)
    return models, float(history.objective[-1])


class _Stack(Problem):
    def __init__(self, tiles: Tiles):
        self.tiles = jax.device_put(tiles)

    def em_step(self, models: Model, previous: float) -> tuple[Model, Info]:
        return _updated(models, _statistics(models, self.tiles))


@program(0)
def _repeated(count: int, model: Model) -> Model:
    return jax.tree.map(lambda x: lax.broadcast(x, (count,)), model)


@program()
def _statistics(models: Model, tiles: Tiles) -> Statistics:
    def one(pair: tuple[Model, Tiles]) -> Statistics:
        model, (batch, window) = pair
        return statistics.of_planes(model, flatten(batch, model.config.channels, window))

    return lax.map(one, (models, tiles))


@program(brief=is_small)
def _initial(key: Array, blanks: Model, stats: Statistics) -> Model:
    return lax.map(lambda pair: start.init_from_stats(key, *pair, False), (blanks, stats))


@program()
def _updated(models: Model, stats: Statistics) -> tuple[Model, Info]:
    models, info = lax.map(lambda pair: em.update(*pair, -math.inf, 0.0), (models, stats))
    return models, report(info.objective.mean(), (info.status != Status.NOT_FINITE).all())
