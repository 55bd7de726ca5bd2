"""Gradient training of the exact likelihood on mini-batches of trees."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh

from hipjax import devices, gates, optimising
from hipjax.hip import em
from hipjax.hip.analysis import Analysis
from hipjax.hip.free import Free, constrain
from hipjax.hip.model import Model
from hipjax.hip.questions import log_prob_of
from hipjax.numerics import all_finite

LEARNING_RATE = 1e-2


class Run(NamedTuple):
    """A stretch of training. These are data, so that changing them compiles nothing.

    Attributes:
        seed: for the choice of mini-batches.
        trees: how many of the trees to choose among.
        updates: how many to make now.
        schedule: how many there will be in all.
        values: how many values all the data holds, which is what the prior is weighed against.
    """

    seed: Any
    trees: Any
    updates: Any
    schedule: Any
    values: Any


@functools.partial(jax.jit, static_argnums=0)
def start(optimiser: optax.GradientTransformation | None, free: Free) -> list[Array]:
    """The optimiser's first state, as plain arrays that a file can hold."""
    return jax.tree.leaves((optimiser or _adam(1)).init(free.parameters))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def descend(
    optimiser: optax.GradientTransformation | None, batch: int, mesh: Mesh | None, *arrays: Any
) -> tuple[Free, list[Array], Array, Array]:
    """`_descend`, with each mini-batch shared among this host's devices."""
    return devices.within(mesh, functools.partial(_descend, optimiser, batch, mesh))(*arrays)


def _weighted_log_prob(model: Model, trees: Analysis) -> Array:
    return (trees.weights * log_prob_of(model, trees)).sum()


def _descend(
    optimiser: optax.GradientTransformation | None,
    batch: int,
    mesh: Mesh | None,
    free: Free,
    state: list[Array],
    trees: Analysis,
    run: Run,
) -> tuple[Free, list[Array], Array, Array]:
    """The new parameters and state, the mean objective on the way, and whether all is finite."""
    optimiser = optax.with_extra_args_support(optimiser or _adam(run.schedule))
    dtype = trees.weights.dtype
    typical = batch * (trees.weights * trees.values()).sum() / jnp.asarray(run.trees, dtype)

    def loss(parameters: dict[str, Any], chosen: Analysis) -> Array:
        model = constrain(free._replace(parameters=parameters))
        log_likelihood = devices.summed(mesh, _weighted_log_prob)(model, chosen)
        penalty = em.log_prior(model)
        if model.gates is not None:
            share = 0.25 ** jnp.arange(1, model.config.levels + 1, dtype=dtype) / model.channels
            penalty += gates.log_prior(model.gates, share * run.values)
        return -log_likelihood / typical - penalty / run.values

    def update(index: Array, carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
        parameters, state, total = carry
        key = jax.random.fold_in(jax.random.key(run.seed), index)
        chosen = take(trees, jax.random.randint(key, (batch,), 0, run.trees))
        value_fn = functools.partial(loss, chosen=dataclasses.replace(chosen, padded=False))
        value, grad = jax.value_and_grad(value_fn)(parameters)
        steps, state = optimising.steps(
            optimiser, grad, state, parameters, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(parameters, steps), state, total - value

    structure = jax.tree.structure(jax.eval_shape(optimiser.init, free.parameters))
    carry = free.parameters, jax.tree.unflatten(structure, state), jnp.zeros((), dtype)
    parameters, state, total = lax.fori_loop(0, run.updates, update, carry)
    objective = total / jnp.asarray(run.updates, dtype)
    finite = all_finite((parameters, objective))
    return free._replace(parameters=parameters), jax.tree.leaves(state), objective, finite


@jax.jit
def take(trees: Analysis, indices: Array) -> Analysis:
    return jax.tree.map(lambda x: x[indices], trees)


def _adam(updates: Any) -> optax.GradientTransformation:
    def rate(count: Array) -> Array:
        done = count.astype(float)
        warm_up, progress = jnp.minimum((done + 1) / 50, 1), done / jnp.asarray(updates, float)
        return LEARNING_RATE * warm_up * 0.5 * (1 + jnp.cos(jnp.pi * progress))

    return optimising.clipped(optax.adam(rate, b2=0.99), 1.0)
