"""The optimiser of `EarlyStopping`, which gives each level a rate and a weight decay of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from hipjax.hip.gates import Head
from hipjax.train import descent, soap

WARM_UP = 30


class Schedule(NamedTuple):
    """The phase's length, each level's rate and decay, and an update's weight in the average."""

    updates: int
    rates: np.ndarray
    decays: np.ndarray
    averaging: float


def by_levels(schedule: Schedule) -> optax.GradientTransformation:
    """For `Free.parameters`. The last leaves of its state are their running average."""
    inner = optax.chain(optax.clip_by_global_norm(1.0), soap.scale_by_soap())

    def init(parameters: PyTree) -> PyTree:
        return inner.init(_matrices(parameters)), parameters

    def update(gradient: PyTree, state: PyTree, parameters: PyTree) -> PyTree:
        done = state[0][1].adam.count.astype(schedule.rates.dtype)
        rate = jnp.minimum((done + 1) / WARM_UP, 1) * (
            0.03 + descent.cosine(done / schedule.updates)
        )
        steps, moved = inner.update(_matrices(gradient), state[0])
        # `_matrices` only rearranges, so its transpose undoes it.
        (steps,) = jax.linear_transpose(_matrices, gradient)([-rate * x for x in steps])

        def decayed(step: Array, own: Array) -> Array:
            return step - by_level(schedule.decays, own) * own if own.ndim > 2 else step

        gates = jax.tree.map(decayed, steps.get("gates"), parameters.get("gates"))
        steps = steps | {"means": decayed(steps["means"], parameters["means"] * 0.25)}
        steps = steps if gates is None else steps | {"gates": gates}
        steps = jax.tree.map(lambda x: x * by_level(schedule.rates, x), steps)
        return steps, (moved, optax.incremental_update(parameters, state[1], schedule.averaging))

    return optax.GradientTransformation(init, update)


def by_level(values: Array | np.ndarray, like: Array) -> Array | np.ndarray:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _matrices(parameters: PyTree) -> list[Array]:
    """On each level: each hidden layer with its bias, and all heads together.

    All other parameters are matrices of one entry, for which SOAP is Adam. That includes the
    regressions: under SOAP, they let the samples of a nearly periodic image grow.
    """
    rest, gates = dict(parameters), parameters.get("gates")
    found: list[Array] = []
    if rest.pop("gates", None):
        heads = [x for _, x in sorted(gates.items()) if isinstance(x, Head)]
        found += map(jax.vmap(jnp.column_stack), gates["hidden"])
        found.append(jnp.hstack([jax.vmap(jnp.column_stack)(head) for head in heads]))
    return [*found, jnp.concatenate([x.reshape(-1, 1, 1) for x in jax.tree.leaves(rest)])]
