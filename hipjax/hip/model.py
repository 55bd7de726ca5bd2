"""A HIP model's parameters."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hipjax._core.aliases import renamed
from hipjax._core.compiling import concrete, program
from hipjax._core.numerics import pad_to
from hipjax._core.printing import concise
from hipjax.data.shapes import check_type
from hipjax.hip import context, gates, regression, warp
from hipjax.hip.config import Config
from hipjax.hip.gates import Gates
from hipjax.hip.regression import Gaussians
from hipjax.hip.warp import Warp
from hipjax.pyramid import BANDS
from hipjax.tree import recursions

SCALE_STEP = 0.7

_WIDE = 1e6
"""The bounds of a model that has seen nothing yet."""


class Tables(NamedTuple):
    """Something about each of a model's three tables of probabilities; None for one it lacks."""

    transitions: Array
    mixing: PyTree
    scale_weights: PyTree


@renamed(log_spread="log_std")
class Prior(NamedTuple):
    """What each level looks like with labels ignored. `init` measures it, and EM leaves it alone.

    Attributes:
        moments: `[levels, 3, size, size]`, those of one imaginary site.
        log_std: `[levels, details]`, of the one regression that fits them best.
        log_floor: `[levels, details]`, the least `log_std` of any Gaussian, gated or not.
        coarsest: `[channels]`, the RMS of an imaginary coarsest pixel; None for that of any pixel.
    """

    moments: Array
    log_std: Array
    log_floor: Array
    coarsest: Array | None = None


class Bounds(NamedTuple):
    """The least and the greatest values to which what a site reads is clipped.

    Attributes:
        context: `[levels, 2, context]`.
        coarsest: `[2, channels]`, for the neighbours of a coarsest pixel.
    """

    context: Array
    coarsest: Array


@concise
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A density over images. All leaves are floats, and their shapes depend on `config` alone.

    A site has `details = 3 * channels` values, band by band. Levels are finest first.

    Attributes:
        config: static. Its `channels` is None for grey images, which have no channel axis.
        offset, scale: `[channels]`. Everything below describes `(images - offset) / scale`.
        emissions: `[levels, gaussians, details, ...]`, the paper's M, g-bar and Lambda.
        transitions: `[levels, labels, labels]`, Pr(label | parent) with the parent first. The
            roots' prior is row 0 of the last level.
        mixing: `[levels, labels, gaussians]`, Pr(component | label); None if the labels are the
            Gaussians.
        scale_weights: `[levels, gaussians, scales]`, Pr(scale | Gaussian); None for one scale.
        gates: see `Gates`; None for none.
        coarsest: `[1 or 4, channels, ...]`, the Gaussians of the coarsest image's pixels.
        active: `[levels, gaussians]`, 1 for the Gaussians in use and 0 for spare capacity.
        prior: see `Prior`.
        bounds: see `Bounds`; None unless the config is `bounded`.
        warp: see `Warp`; None if the config has no `atoms`.
    """

    config: Config = dataclasses.field(metadata={"static": True})
    offset: Array
    scale: Array
    emissions: Gaussians
    transitions: Array
    mixing: Array | None
    scale_weights: Array | None
    gates: Gates | None
    coarsest: Gaussians
    active: Array
    prior: Prior
    bounds: Bounds | None = None
    warp: Warp | None = None

    @property
    def window(self) -> context.Offsets:
        return context.window(self.config.radius)

    @property
    def neighbours(self) -> context.Offsets:
        return context.earlier(self.config.neighbours or 0)

    @property
    def channels(self) -> int:
        return self.config.channels or 1

    @property
    def dtype(self) -> np.dtype:
        return self.offset.dtype


def blank(config: Config, offset: Array, scale: Array) -> Model:
    """The model under which standardised details are unit white noise."""
    config, dtype = config.resolved(config.channels), offset.dtype
    levels, channels, scales = config.depth, config.channels or 1, config.scales or 1
    labels, gaussians, details = (
        max(config.label_counts),
        max(config.gaussian_counts),
        BANDS * channels,
    )
    waves, causal = config.waves, config.coarsest_neighbours
    regressors = config.positional + context.size(config.context, config.radius, channels)
    regressors += details * (config.neighbours or 0)
    size = 1 + regressors + details

    def uniform(rows: int, columns: int) -> Array:
        return jnp.full((levels, rows, columns), 1 / columns, dtype)

    def identity(*shape: int) -> Array:
        return jnp.broadcast_to(jnp.eye(shape[-1], dtype=dtype), (levels, *shape, shape[-1]))

    own_gates, brightness = None, min(config.positional + channels, regressors)
    if config.gates is not None:
        whitening = identity(regressors - brightness)
        means = details if config.gated_means else None
        own_gates = gates.closed(
            whitening, brightness, config.widths, labels, config.components, config.groups, means
        )
    ends = jnp.array([[-_WIDE], [_WIDE]], dtype)
    bounds = Bounds(jnp.tile(ends, (levels, 1, regressors)), jnp.tile(ends, (1, channels)))
    zeros = jnp.zeros((levels, details), dtype)
    return Model(
        config,
        offset,
        scale,
        emissions=regression.standard((levels, gaussians, details), size, dtype),
        transitions=uniform(labels, labels),
        mixing=uniform(labels, gaussians) if config.components else None,
        scale_weights=None if scales == 1 else uniform(gaussians, scales),
        gates=own_gates,
        coarsest=regression.standard(
            (4 if causal else 1, channels), 1 + waves + (causal + 1) * channels, dtype
        ),
        active=_first(config.gaussian_counts, dtype),
        prior=Prior(
            identity(BANDS, size),
            zeros,
            zeros + math.log(config.floor),
            jnp.ones_like(offset) if causal else None,
        ),
        bounds=bounds if config.bounded else None,
        warp=warp.identity(channels, config.atoms, dtype) if config.atoms else None,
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
    if (known := concrete(scale)) is not None and not np.all(np.isfinite(known) & (known != 0)):
        raise ValueError(f"scale: expected finite numbers other than 0, got {scale}")
    return _rescaled(model, scale, offset)


@program()
def _rescaled(model: Model, scale: ArrayLike, offset: ArrayLike) -> Model:
    scale, offset = jnp.asarray(scale, model.dtype), jnp.asarray(offset, model.dtype)
    return dataclasses.replace(
        model, scale=scale * model.scale, offset=scale * model.offset + offset
    )


def tables(model: Model) -> Tables:
    """The tables that the density uses: floored, normalised, and onto active choices only."""
    stored = Tables(model.transitions, model.mixing, model.scale_weights)
    return jax.tree.map(lambda p, mask: recursions.floored(p * mask, mask), stored, allowed(model))


def with_tables(model: Model, new: Tables) -> Model:
    return dataclasses.replace(model, **new._asdict())


def allowed(model: Model) -> Tables:
    """For each table, ones `[levels, 1, choices]` at the choices in use and zeros at the others."""
    active, scales = lax.stop_gradient(model.active), model.scale_weights
    return Tables(
        label_mask(model)[:, None],
        None if model.mixing is None else active[:, None],
        None if scales is None else jnp.ones_like(scales[:, :1]),
    )


def label_mask(model: Model) -> Array:
    """`[levels, labels]`, 1 for the labels in use."""
    if model.mixing is None:
        return lax.stop_gradient(model.active)
    return pad_to(_first(model.config.label_counts, model.dtype), model.transitions.shape[-1:])


def log_scales(count: int) -> list[float]:
    """What each scale label adds to a Gaussian's log-stds: a fixed ladder."""
    return [SCALE_STEP * (rung - (count - 1) / 2) for rung in range(count)]


def is_small(*arguments: object) -> bool:
    """Whether the models among these have so few regressors that solving for them takes no time."""
    models = (x for x in arguments if isinstance(x, Model))
    return all(model.emissions.coefficients.shape[-1] <= 128 for model in models)


def at_level[Tree](tree: Tree, level: int) -> Tree:
    return jax.tree.map(lambda x: x[level], tree)


def without_finest(model: Model, count: int) -> Model:
    """The model's own density of its warped images, halved `count` times."""
    counts, rest = model.config.label_counts[count:], lambda x: x[count:]
    parts = "emissions", "transitions", "mixing", "scale_weights", "gates", "active"
    by_level = {name: jax.tree.map(rest, getattr(model, name)) for name in parts}
    return dataclasses.replace(
        model,
        config=dataclasses.replace(model.config, levels=len(counts), labels=counts, atoms=0),
        warp=None,
        prior=jax.tree.map(rest, model.prior)._replace(coarsest=model.prior.coarsest),
        bounds=model.bounds and model.bounds._replace(context=rest(model.bounds.context)),
        **by_level,
    )


def _first(counts: tuple[int, ...], dtype: np.dtype) -> Array:
    return jnp.asarray(np.arange(max(counts)) < np.array(counts)[:, None], dtype)


def check_model(model: Model, name: str = "model") -> None:
    check_type(name, model, Model, "hipjax.Model")
    if model.offset.ndim != 1:
        raise ValueError(
            f"{name}: expected one model, got a stack of {model.offset.shape[:-1]}. "
            "Map over it with jax.vmap."
        )
