"""What a training step reports, whichever model it trains."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """How training stands."""

    IMPROVING = 0
    """Nothing is wrong, and more steps may gain more."""
    CONVERGED = 1
    """The objective rose by less than the tolerance."""
    FELL = 2
    """The objective fell by more than rounding error."""
    NOT_FINITE = 3
    """The step met NaN or infinity, and returned the parameters that it was given."""
    COMPLETE = 4
    """A phase of fixed length, such as a learning-rate schedule, has run its course."""


class Info(NamedTuple):
    """The report of one step.

    Attributes:
        objective: penalised log-likelihood of the model that went in, in nats per value.
        status: a `Status`, as an integer array.
        starved: booleans, true for each Gaussian in use that explains less than one site.
    """

    objective: Array
    status: Array
    starved: Array


def report(objective: Any, finite: Any) -> Info:
    """The `Info` of a step that may lower the objective, and counts no starved Gaussians."""
    status = Status.IMPROVING if finite else Status.NOT_FINITE
    return Info(jnp.asarray(objective), jnp.int32(status), jnp.zeros(0, bool))


def judge(objective: Array, finite: Array, previous: ArrayLike, tolerance: ArrayLike) -> Array:
    """The `Status` of a step, given the objective of the one before (`-inf` for none)."""
    gain = objective - jnp.asarray(previous, objective.dtype)
    rounding = 64 * jnp.finfo(objective.dtype).eps * jnp.maximum(jnp.abs(objective), 1)
    verdicts = {
        Status.NOT_FINITE: ~(finite & jnp.isfinite(objective)),
        Status.FELL: gain < -rounding,
        Status.CONVERGED: jnp.abs(gain) < jnp.asarray(tolerance, objective.dtype),
    }
    status = jnp.int32(Status.IMPROVING)
    for verdict, holds in reversed(verdicts.items()):
        status = jnp.where(holds, jnp.int32(verdict), status)
    return status
