"""A view of a model for gradient descent, in which any values are valid."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from hipjax._core.compiling import program
from hipjax._core.numerics import contract
from hipjax.hip import regression
from hipjax.hip.gates import Gates
from hipjax.hip.model import Model, Tables, allowed, check_model, tables, with_tables
from hipjax.hip.regression import Gaussians
from hipjax.tree import recursions

PARTS = ("means", "spreads", "transitions", "mixing", "scale_weights", "gates", "coarsest")

_FAR = 1e4
"""The mask of active Gaussians is stored as plus or minus this, beyond any optimiser's reach."""


class Free(NamedTuple):
    """The result of `unconstrain`. All leaves are floats, and any values give a valid density.

    Attributes:
        parameters: the parts that are trained, by name.
        fixed: all the rest. Its gradient is zero.
    """

    parameters: dict[str, PyTree]
    fixed: tuple[Model, Array]


def unconstrain(model: Model, frozen: Iterable[str] = ()) -> Free:
    """A model's parameters in a form that any optimiser may move freely; `constrain` undoes it.

    Probabilities become logits. Regression coefficients become steps from their present values,
    along decorrelated regressors, so that one learning rate suits all parameters.

    Args:
        model: the model to start from.
        frozen: parts to hold fixed, among "means", "spreads", "transitions", "mixing",
            "scale_weights", "gates" and "coarsest". Weight decay moves even leaves that have no
            gradient: with it, optimise `free.parameters` alone.
    """
    check_model(model)
    frozen = (frozen,) if isinstance(frozen, str) else tuple(frozen)
    if unknown := [name for name in frozen if name not in PARTS]:
        raise ValueError(f"frozen: expected names among {PARTS}, got {unknown}")
    return _unconstrain(model, frozenset(frozen))


@program(1)
def _unconstrain(model: Model, frozen: frozenset[str]) -> Free:
    logits = jax.tree.map(lambda p: jnp.log(jnp.maximum(p, recursions.FLOOR / 2)), tables(model))
    parts = {
        "means": jnp.zeros_like(model.emissions.coefficients),
        "spreads": model.emissions.log_std,
        **logits._asdict(),
        "gates": model.gates and _trained(model.gates),
        "coarsest": model.coarsest,
    }
    parameters = {k: v for k, v in parts.items() if k not in frozen and v is not None}
    anchor = dataclasses.replace(model, active=_FAR * (2 * model.active - 1))
    return Free(parameters, (anchor, _directions(model)))


@program()
def constrain(free: Free) -> Model:
    """The model that `free` stands for."""
    (model, directions), parts = lax.stop_gradient(free.fixed), free.parameters
    model = dataclasses.replace(model, active=(model.active > 0).astype(model.dtype))
    coefficients, log_std = model.emissions
    if "means" in parts:
        step = contract("lkdp,lpq->lkdq", parts["means"], directions)
        coefficients += step * jnp.exp(model.prior.log_std)[:, None, :, None]
    if "spreads" in parts:
        floor = model.prior.log_floor[:, None]
        log_std = jnp.where(parts["spreads"] < floor, floor, parts["spreads"])

    def table(name: str, old: Array | None, mask: Array) -> PyTree:
        return jax.nn.softmax(parts[name], where=mask > 0) if name in parts else old

    gates = model.gates
    if gates is not None and "gates" in parts:
        gates = gates._replace(**parts["gates"])
    olds = model.transitions, model.mixing, model.scale_weights
    return dataclasses.replace(
        with_tables(model, Tables(*map(table, Tables._fields, olds, allowed(model), strict=True))),
        emissions=Gaussians(coefficients, log_std),
        gates=gates,
        coarsest=parts.get("coarsest", model.coarsest),
    )


def _trained(gates: Gates) -> dict[str, PyTree]:
    return {name: part for name, part in gates._asdict().items() if name != "whitening"}


def _directions(model: Model) -> Array:
    """Rows `[levels, size, size]` that take a site's vector to uncorrelated values of unit size."""
    rows = jax.vmap(regression.whitening)(model.prior.moments[:, -1])
    # The constant, position and brightness do not shrink in calm regions as other regressors do,
    # so a full step along them would swamp a calm label's std.
    gentle = jnp.arange(rows.shape[-1]) <= model.config.positional + model.channels
    return rows * jnp.where(gentle, 0.05, 1).astype(rows.dtype)[None, :, None]
