"""What a training step reports, whichever model it trains."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax._core.compiling import concrete
from hipjax._core.printing import summary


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

    def __str__(self) -> str:
        return self.name


class Info(NamedTuple):
    """The report of one step.

    Attributes:
        objective: penalised log-likelihood of the model that went in, in nats per value.
        status: a `Status`, as an integer array.
        starved: booleans, true for each Gaussian in use that explains less than one site. One
            false from a step that does not count them.
    """

    objective: Array
    status: Array
    starved: Array

    def __repr__(self) -> str:
        status: object = self.status
        if isinstance(codes := concrete(status), np.ndarray) and np.isin(codes, list(Status)).all():
            status = np.array([x.name for x in Status])[codes.astype(int)]
        return f"Info(objective={self.objective}, status={status}, starved={summary(self.starved)})"


def report(objective: ArrayLike, finite: ArrayLike = True) -> Info:
    """The `Info` of a step that may lower the objective, and counts no starved Gaussians."""
    status = jnp.where(finite, np.int32(Status.IMPROVING), np.int32(Status.NOT_FINITE))
    return Info(jnp.asarray(objective), status, jnp.zeros((), bool))


def judge(objective: Array, finite: Array, previous: ArrayLike, tolerance: ArrayLike) -> Array:
    """The `Status` of a step, given the objective of the one before (`-inf` for none)."""
    gain = objective - jnp.asarray(previous, objective.dtype)
    rounding = 64 * jnp.finfo(objective.dtype).eps * jnp.maximum(jnp.abs(objective), 1)
    outcomes = {
        Status.NOT_FINITE: ~(finite & jnp.isfinite(objective)),
        Status.FELL: gain < -rounding,
        Status.CONVERGED: jnp.abs(gain) < jnp.asarray(tolerance, objective.dtype),
    }
    status = jnp.int32(Status.IMPROVING)
    for outcome, holds in reversed(outcomes.items()):
        status = jnp.where(holds, jnp.int32(outcome), status)
    return status
