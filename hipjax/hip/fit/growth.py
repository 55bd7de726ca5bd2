"""Growth: split Gaussians in two, and count what that costs under MDL or AIC."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from hipjax._core.compiling import program
from hipjax.hip.model import Model, Tables, is_small, label_mask, tables, with_tables
from hipjax.hip.statistics import Statistics


@program(brief=is_small)
def split(key: Array, model: Model, stats: Statistics, chosen: Array) -> Model:
    """Double the Gaussians of the `chosen` levels, the most used first if there is no room for all.

    Each becomes a calmer and a busier twin, which share its probability.
    """
    slots, before = jnp.arange(model.active.shape[1])[None], _count(model)[:, None]
    after = jnp.minimum(2 * before, jnp.array(model.config.gaussian_counts)[:, None])
    after = jnp.where(chosen[:, None], after, before)
    by_use = jnp.argsort(-jnp.where(model.active > 0, stats.sites.max(-1), -1), axis=1)
    is_new = (slots >= before) & (slots < after)
    source = jnp.where(
        is_new, jnp.take_along_axis(by_use, jnp.maximum(slots - before, 0), 1), slots
    )
    has_twin = (source[:, :, None] == source[:, None, :]).sum(-1) > 1
    side = jnp.where(has_twin, jnp.where(is_new, 1, -1), 0).astype(model.dtype)

    def copied(x: Array) -> Array:
        return jax.vmap(lambda rows, index: rows[index])(x, source)

    def shared(table: Array, lean: Array | float) -> Array:
        share = jnp.where(has_twin[:, None], 0.5 + side[:, None] * lean, 1)
        return copied(table.swapaxes(1, 2)).swapaxes(1, 2) * share

    emissions, gates, table = jax.tree.map(copied, model.emissions), model.gates, tables(model)
    apart = 0.3 + 0.2 * jax.random.normal(key, emissions.log_std.shape, model.dtype)
    log_std = emissions.log_std + side[..., None] * copied(apart)
    emissions = emissions._replace(log_std=jnp.maximum(log_std, model.prior.log_floor[:, None]))
    transitions, mixing = table.transitions, table.mixing
    if mixing is None:
        transitions = shared(transitions, 0.0)
        children = copied(jnp.roll(transitions, 1, axis=0))[1:]
        transitions = jnp.concatenate([children, transitions[-1:]])
    else:  # Later labels lean to the busier twin, or nothing would tell the labels apart.
        mixing = shared(mixing, 0.6 * (rank(label_mask(model))[..., None] - 0.5))
    if gates is not None:
        heads = ("labels" if mixing is None else "components", "stds")
        gates = gates._replace(
            **{name: jax.tree.map(copied, getattr(gates, name)) for name in heads}
        )
    model = with_tables(
        model, Tables(transitions, mixing, jax.tree.map(copied, table.scale_weights))
    )
    active = (slots < after).astype(model.dtype)
    return dataclasses.replace(model, emissions=emissions, gates=gates, active=active)


@program()
def cost(model: Model, stats: Statistics, share: float) -> Array:
    """What each level's parameters cost under the config's criterion, in nats.

    The statistics are of a `share` of the data. A fit to any sample flatters itself by half a nat a
    parameter; the rest of the criterion's cost is paid once for all the data.
    """
    sites = stats.sites.sum(1).max(-1) / share
    each = 0.5 * jnp.log(jnp.maximum(sites, jnp.e**2)) if model.config.grow == "mdl" else 1.0
    return (0.5 + share * (each - 0.5)) * parameters_per_gaussian(model) * model.active.sum(-1)


def parameters_per_gaussian(model: Model) -> Array:
    """For each level: a chain of regressions, scale weights, and a column of one table."""
    *_, details, size = model.emissions.coefficients.shape
    chain = details * (size - details) + details * (details + 1) // 2
    labels = label_mask(model).sum(-1)
    rows = jnp.append(labels[1:], 1) if model.mixing is None else labels
    return chain + (model.config.scales or 1) - 1 + rows


def has_room(model: Model) -> Array:
    return _count(model) < jnp.array(model.config.gaussian_counts)


def rank(mask: Array) -> Array:
    """Where each slot in use stands among its level's, between 0 and 1."""
    return jnp.minimum((jnp.cumsum(mask, -1) - 0.5) / mask.sum(-1, keepdims=True), 1)


def _count(model: Model) -> Array:
    return (model.active > 0).sum(-1)
