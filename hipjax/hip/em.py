"""Expectation-maximisation. `statistics` has the E-step, and `maximising` the M-step."""

import math

from jax.sharding import Mesh
from jax.typing import ArrayLike

from hipjax._core.compiling import program
from hipjax._core.numerics import all_finite, cast_like, select, widened
from hipjax._core.status import Info, Status, judge
from hipjax.data import engine
from hipjax.data.inputs import Field, ImagesLike, prepare
from hipjax.data.shapes import check_shape
from hipjax.hip import statistics
from hipjax.hip.analysis import halo_of
from hipjax.hip.maximising import log_prior, maximise
from hipjax.hip.model import Model, check_model
from hipjax.hip.statistics import Statistics


def e_step(
    model: Model,
    images: ImagesLike,
    *,
    weights: Field = None,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
) -> Statistics:
    """The expected sufficient statistics of the images, summed over all leading axes.

    `weights`, `[...]`, says how many times each image counts. The other arguments are those of
    `log_prob`. Integers are read at their centres: `dequantise` them first, as `fit` does. If the
    mesh has several hosts, each gives its own images and all get the sum.
    """
    check_model(model)
    prepared = prepare(images, model.config.channels, sizes, missing, weights)
    return engine.total(statistics.of_planes, model, prepared, halo_of(model.config), mesh)


def m_step(model: Model, stats: Statistics) -> Model:
    """The model that maximises the expected, penalised log-likelihood.

    Gates are held fixed. If the statistics or the result are not finite, the model is returned
    as it is.
    """
    check_model(model)
    *stacked, size = model.emissions.coefficients.shape
    check_shape("stats.moments", stats.moments, (*stacked[:2], model.config.groups, size, size))
    return update(model, stats, -math.inf, 0.0)[0]


def em_step(
    model: Model,
    images: ImagesLike,
    *,
    weights: Field = None,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
    previous: ArrayLike = -math.inf,
    tolerance: ArrayLike = 0.0,
) -> tuple[Model, Info]:
    """`e_step`, then `m_step`.

    Given the `previous` step's objective, the status also says whether this one's fell, or rose by
    less than `tolerance` nats per value.
    """
    stats = e_step(model, images, weights=weights, sizes=sizes, missing=missing, mesh=mesh)
    return update(model, stats, previous, tolerance)


@program()
def update(
    model: Model, stats: Statistics, previous: ArrayLike, tolerance: ArrayLike
) -> tuple[Model, Info]:
    """The M-step and its report."""
    wide = widened(model, stats.moments.dtype)
    stats = statistics.untabled(widened(stats, wide.dtype), wide)
    new = cast_like(maximise(wide, stats), model)
    objective = (stats.log_likelihood + log_prior(wide)) / stats.values
    status = judge(objective, all_finite((stats, new)), previous, tolerance)
    starved = (model.active > 0) & (stats.sites.max(-1) < 1)
    return select(status == Status.NOT_FINITE, model, new), Info(objective, status, starved)
