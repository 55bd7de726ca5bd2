"""The one loop of gradient descent, for any loss."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PyTree

from hipjax._core import devices, loops
from hipjax._core.compiling import program
from hipjax._core.numerics import all_finite

type Optimiser = optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]
"""An optax optimiser, or a hashable function that makes one for a number of updates, or for a
pytree that says more about the run."""


class Descent(NamedTuple):
    """A stretch of updates, each on `loss(*static, parameters, fixed, data, index)`.

    Attributes:
        loss: gives what to minimise in the update of that index.
        static: hashable arguments.
        data: arrays, which should lie on the device and hold all that is random.
        updates: how many to make. It is data too, so that changing it compiles nothing.
        optimiser: the one to use unless the phase has its own.
    """

    loss: Callable[..., Array]
    static: tuple[Hashable, ...]
    data: PyTree
    updates: int
    optimiser: Optimiser


def adam(
    rate: Callable[[Array, Array], Array], updates: Array | float, clip: float | None = None
) -> optax.GradientTransformation:
    """At a `rate` that is a function of the updates made, and of their share of all.

    With a limit on the gradient's norm it works on one flat vector, which takes few kernels.
    """

    def schedule(count: Array) -> Array:
        return rate(count.astype(float), count.astype(float) / jnp.asarray(updates, float))

    plain = optax.adam(schedule, b2=0.99)
    return (
        plain
        if clip is None
        else optax.flatten(optax.chain(optax.clip_by_global_norm(clip), plain))
    )


def cosine(progress: Array) -> Array:
    return 0.5 * (1 + jnp.cos(jnp.pi * progress))


@program(0)
def initial_state(optimiser: Optimiser, parameters: PyTree, total: PyTree = 1.0) -> list[Array]:
    """As plain arrays, which any checkpoint can hold. `total` is as for `descend`."""
    return jax.tree.leaves(_made(optimiser, total).init(parameters))


def update(
    optimiser: optax.GradientTransformation,
    parameters: PyTree,
    state: list[Array],
    value: Array,
    gradient: PyTree,
    loss: Callable[[PyTree], Array],
) -> tuple[PyTree, list[Array]]:
    """One update. Only an optimiser that searches along a line calls `loss`."""
    wanted, structure = jax.tree.flatten(jax.eval_shape(optimiser.init, parameters))
    if list(map(jnp.shape, state)) != [x.shape for x in wanted]:
        raise ValueError("state: it is not that of this optimiser, model and frozen parts")
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats.
        steps, new = optax.with_extra_args_support(optimiser).update(
            *(gradient, jax.tree.unflatten(structure, state), parameters),
            **{"value": value, "grad": gradient, "value_fn": loss},
        )
        parameters = optax.apply_updates(parameters, steps)
    leaves = zip(jax.tree.leaves(new), state, strict=True)
    return parameters, [jnp.asarray(x, old.dtype) for x, old in leaves]


@program(0, 1, 2, 3)
def descend(
    loss: Callable[..., Array],
    static: tuple[Hashable, ...],
    optimiser: Optimiser,
    mesh: Mesh | None,
    *arrays: PyTree,
) -> tuple[PyTree, list[Array], Array, Array]:
    """The new parameters and state, minus the mean loss on the way, and whether all is finite."""

    def run(
        parameters: PyTree,
        fixed: PyTree,
        state: list[Array],
        data: PyTree,
        updates: Array,
        total: Array,
    ) -> PyTree:
        def step(index: Array, carry: PyTree) -> PyTree:
            parameters, state, losses = carry
            own = functools.partial(loss, *static, fixed=fixed, data=data, index=index)
            value, gradient = jax.value_and_grad(own)(parameters)
            moved = update(_made(optimiser, total), parameters, state, value, gradient, own)
            return *moved, losses + value.astype(losses.dtype)

        start = parameters, state, jnp.zeros((), jax.tree.leaves(parameters)[0].dtype)
        parameters, state, losses = loops.fori_loop(updates, step, start)
        objective = -losses / jnp.asarray(updates, losses.dtype)
        return parameters, state, objective, all_finite((parameters, objective))

    return devices.automatic(run, mesh)(*arrays)


def _made(optimiser: Optimiser, updates: Array) -> optax.GradientTransformation:
    return optimiser(updates) if callable(optimiser) else optimiser
