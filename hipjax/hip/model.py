"""A HIP model's parameters."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax import regression
from hipjax.hip import context
from hipjax.hip.config import Config
from hipjax.numerics import on_host
from hipjax.pyramid import BANDS
from hipjax.regression import Gaussians
from hipjax.tree import recursions


class Prior(NamedTuple):
    """What each level looks like with labels ignored. `init` measures it, and EM leaves it alone.

    Attributes:
        moments: `[levels, 3, size, size]`, those of one imaginary site.
        log_spread: `[levels, details]`, of the one regression that fits them best.
        log_floor: `[levels, details]`, the least `log_spread` that EM gives any label.
    """

    moments: Array
    log_spread: Array
    log_floor: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A density over images. All leaves are floats, and their shapes depend on `config` alone.

    A site has `details = 3 * channels` values, band by band. Levels are finest first.

    Attributes:
        config: static. Its `channels` is None for grey images, which have no channel axis.
        offset, scale: `[channels]`. Everything below describes `(images - offset) / scale`.
        emissions: `[levels, labels, details, ...]`, the paper's M, g-bar and Lambda.
        transitions: `[levels, labels, labels]`, Pr(label | parent) with the parent first. The
            roots' prior is row 0 of the last level.
        coarsest: `[1, channels, ...]`, one Gaussian for each pixel of the coarsest image.
        active: `[levels, labels]`, 1 for the labels in use and 0 for spare capacity.
        prior: see `Prior`.
    """

    config: Config = dataclasses.field(metadata={"static": True})
    offset: Array
    scale: Array
    emissions: Gaussians
    transitions: Array
    coarsest: Gaussians
    active: Array
    prior: Prior

    @property
    def channels(self) -> int:
        return self.config.channels or 1

    @property
    def dtype(self) -> np.dtype:
        return self.offset.dtype


def blank(config: Config, offset: Array, scale: Array) -> Model:
    """The model under which standardised details are unit white noise."""
    channels, capacity, dtype = config.channels or 1, max(config.label_counts), offset.dtype
    levels, details = config.levels, BANDS * channels
    size = 1 + context.size(config.context, config.radius, channels) + details
    moments = jnp.broadcast_to(jnp.eye(size, dtype=dtype), (levels, BANDS, size, size))
    zeros = jnp.zeros((levels, details), dtype)
    return Model(
        config,
        offset,
        scale,
        emissions=regression.standard((levels, capacity, details), size, dtype),
        transitions=jnp.full((levels, capacity, capacity), 1 / capacity, dtype),
        coarsest=regression.standard((1, channels), 1 + channels, dtype),
        active=jnp.asarray(np.arange(capacity) < np.array(config.label_counts)[:, None], dtype),
        prior=Prior(moments, zeros, zeros + math.log(config.floor)),
    )


def rescale(model: Model, scale: ArrayLike, offset: ArrayLike = 0.0) -> Model:
    """The same density, for images in other units: `new = scale * old + offset`.

    Both may be one number or one for each channel. Log-densities change by the Jacobian alone.
    """
    check_model(model)
    for name, value in {"scale": scale, "offset": offset}.items():
        if jnp.shape(value) not in ((), (model.channels,)):
            raise ValueError(
                f"{name}: expected shape () or ({model.channels},), got {jnp.shape(value)}"
            )
    if (known := on_host(scale)) is not None and not np.all(np.isfinite(known) & (known != 0)):
        raise ValueError(f"scale: expected finite numbers other than 0, got {scale}")
    scale, offset = jnp.asarray(scale, model.dtype), jnp.asarray(offset, model.dtype)
    return dataclasses.replace(
        model, scale=scale * model.scale, offset=scale * model.offset + offset
    )


def in_use(model: Model) -> Array:
    """`active` as booleans."""
    return model.active > 0


def label_transitions(model: Model) -> Array:
    """The transitions that the density uses: floored, normalised, and onto active labels only."""
    allowed = lax.stop_gradient(model.active)[:, None]
    return recursions.floored(model.transitions * allowed, allowed)


def promoted(model: Model, dtype: np.dtype) -> Model:
    """The model in the wider of its own precision and `dtype`."""
    wider = np.promote_types(model.dtype, dtype)
    return jax.tree.map(lambda x: x.astype(wider), model)


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model: expected a hipjax.Model, got {type(model).__name__}")
    if model.offset.ndim != 1:
        raise ValueError(
            f"model: expected one model, got a stack of {model.offset.shape[:-1]}. "
            "Map over it with jax.vmap."
        )
