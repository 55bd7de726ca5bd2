"""A mixture of correlation templates: its parameters, and its ratio against the null."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.numerics import contract, to_float, widened
from hipjax._core.poses import Poses, downconvert, lay, source, support
from hipjax._core.printing import concise
from hipjax.conditional.laws import Correlation
from hipjax.data.shapes import check_type

type Law = Literal["tilt", "slides", "naive"]
LAWS = get_args(Law.__value__)
LEAST_PIXELS = 4
MOST_VALUES = 2**28


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Design:
    """What is static about a mixture.

    Attributes:
        patch: the height and width of the training patches.
        poses: in the pixels that are correlated, so after any `coarse` down-conversion.
        law: of the correlation. "tilt" is `p0(c) exp(kappa c) / Z`. "slides" is their exponential
            over a normal `p0`, and "naive" leaves `p0` out; neither gives a normalised density.
        coarse: patches are reduced by this factor before they meet the templates.
        fine: templates are reduced by this factor before they meet the patches.
    """

    patch: tuple[int, ...]
    poses: Poses
    law: Law = "tilt"
    coarse: int = 1
    fine: int = 1

    def __post_init__(self) -> None:
        reach = max(map(abs, (*self.poses.down, *self.poses.across)))
        if len(self.patch) != 2 or reach > 2 * max(self.patch):
            raise ValueError(f"poses: a shift of {reach} is far outside a patch of {self.patch}")
        if self.law not in LAWS:
            raise ValueError(f"law: expected one of {LAWS}, got {self.law!r}")
        for name in ("coarse", "fine"):
            if getattr(self, name) not in range(1, 17):
                raise ValueError(f"{name}: expected 1 to 16, got {getattr(self, name)!r}")


@concise
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """A density of patches, as a ratio to the null's.

    Attributes:
        design: static.
        filters: `[count, h, w]`, of mean zero and norm one: what a patch is correlated with.
        templates: what each filter responds to. Against white noise these are the filters. Against
            other nulls the best filter is a sharpened picture, and these are the pictures: the
            means of the patches that each explains, brought back from their poses.
        weights: `[count]`, which add up to one.
        strengths: `[count]`. Under "tilt", kappa for each pixel covered; otherwise lambda.
        inflation: `[count, scales * angles]`, the variance of the correlation under the null, as
            a multiple of that under white noise.
        centres: `[count, 4]`, the mean pose in which each was found. The density does not use it.
        background: the null patches that it was learned against, if they were the user's. Else the
            null is white noise where `inflation` is one, and noise like photographs where not.
    """

    design: Design = dataclasses.field(metadata={"static": True})
    filters: Array
    templates: Array
    weights: Array
    strengths: Array
    inflation: Array
    centres: Array
    background: Array | None = None

    @property
    def poses(self) -> Poses:
        return self.design.poses

    def frame(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The pixels that are correlated, for patches `[..., H, W]`."""
        return shape[-2] // self.design.coarse, shape[-1] // self.design.coarse


def skeleton(design: Design, count: int, height: int, width: int) -> Mixture:
    """The shapes of a mixture's arrays. A design that would take too much memory is refused."""
    size = len(design.poses) * count * math.prod(design.patch) * design.fine**2 // design.coarse**2
    if size > MOST_VALUES:
        raise ValueError(
            f"{count} templates at {len(design.poses)} poses in patches of {design.patch} take "
            f"{size:,} values, and the limit is {MOST_VALUES:,}. Use fewer poses, or `coarse`."
        )
    picture, forms = (count, height, width), len(design.poses.unshifted())
    shapes = picture, picture, (count,), (count,), (count, forms), (count, 4)
    arrays: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return Mixture(design, *arrays)


class Laid(NamedTuple):
    """Templates laid into a frame of `pixels`, at each pose.

    Attributes:
        weights: `[poses, count, pixels]`, of mean zero and norm one where they cover the frame.
        covered: `[poses, pixels]`, ones and zeros.
        kept: `[poses, count]`, the share of a filter's energy that its shift leaves in the frame.
    """

    weights: Array
    covered: np.ndarray
    kept: Array


class Quadratic(NamedTuple):
    """The log-ratio of one template at one pose is `linear c + square c^2 + constant`."""

    linear: Array
    square: Array | None
    constant: Array

    def at(self, c: Array) -> Array:
        """For correlations `[poses, count, sites]`."""
        slope = self.linear[..., None]
        slope = slope if self.square is None else slope + self.square[..., None] * c
        return slope * c + self.constant[..., None]


def coverage(poses: Poses, seen: tuple[int, ...], frame: tuple[int, ...]) -> np.ndarray:
    """Which pixels `[poses, pixels]` of the frame a template of size `seen` covers."""
    table = poses.table()
    covered = np.reshape(support(source(table, seen, frame), seen), (len(table), -1))
    if (covered.sum(1) < LEAST_PIXELS).any():
        worst = table[covered.sum(1).argmin()].tolist()
        raise ValueError(f"poses: at {worst}, a template covers almost none of a patch of {frame}")
    return covered


def laid_out(
    templates: Array, poses: Poses, frame: tuple[int, ...], fine: int
) -> tuple[Array, np.ndarray]:
    """Templates at each pose, centred but not yet normalised, and their coverage. It is linear."""
    count, *shape = templates.shape
    laid = lay(templates, poses, frame, fine).reshape(len(poses), count, -1)
    mask = coverage(poses, tuple(m // fine for m in shape), frame).astype(templates.dtype)
    share = (mask / mask.sum(1, keepdims=True))[:, None]
    return (laid - (laid * share).sum(-1, keepdims=True)) * mask[:, None], mask


def posed(filters: Array, poses: Poses, frame: tuple[int, ...], fine: int) -> Laid:
    laid, mask = laid_out(filters, poses, frame, fine)
    # Where only a flat part of a filter is in the frame, its correlation fades to zero.
    energy = (laid**2).sum(-1) + 1e-12
    by_shift = energy.reshape(-1, len(poses.unshifted()), len(filters))
    kept = (by_shift / by_shift.max(0, keepdims=True)).reshape(energy.shape)
    return Laid(laid * jax.lax.rsqrt(energy)[..., None], mask, kept)


def inverse_norms(covered: np.ndarray, pixels: Array) -> Array:
    """`[poses, sites]` for `pixels` of `[pixels, sites]`: one over the norm about the mean.

    It is zero where the covered pixels are flat, to within rounding.
    """
    sums, squares = (contract("pi,in->pn", covered, x) for x in (pixels, pixels * pixels))
    std = squares - sums**2 / covered.sum(1, keepdims=True)
    varies = std > 32 * jnp.finfo(pixels.dtype).eps * squares + jnp.finfo(pixels.dtype).tiny ** 0.5
    return jnp.where(varies, jax.lax.rsqrt(jnp.where(varies, std, 1)), 0)


def correlations(laid: Laid, pixels: Array) -> Array:
    """`[poses, count, sites]`."""
    products = contract("pki,in->pkn", laid.weights, pixels)
    return jnp.clip(products * inverse_norms(laid.covered, pixels)[:, None], -1, 1)


def as_columns(patches: Array, coarse: int) -> Array:
    """`[N, H, W]` as `[pixels, N]`, less the brightness and contrast that cost precision."""
    _, height, width = patches.shape
    patches = downconvert(patches - patches[:, height // 2, width // 2, None, None], coarse)
    pixels = patches.reshape(len(patches), -1).T
    peak = jax.lax.stop_gradient(abs(pixels).max(0, keepdims=True))
    return pixels / jnp.where(peak > 0, peak, 1)


def null_dimension(mix: Mixture, laid: Laid) -> Array:
    """`[poses, count]`: one over the variance of each correlation under the null."""
    covered = laid.covered
    excess = jnp.tile(mix.inflation.T, (len(covered) // mix.inflation.shape[1], 1)) - 1
    # Cutting off part of a filter is taken to remove none of its excess variance. Otherwise EM
    # would hide a smooth filter inside a rough rim, and then shift the rim out of the frame.
    inflation = 1 + jnp.where(excess > 0, excess / laid.kept, excess)
    return jnp.maximum((covered.sum(1, keepdims=True) - 1) / inflation, 2)


def wanted_law(mix: Mixture, laid: Laid) -> Correlation:
    """The law `[poses, count]` that each component gives its correlation."""
    dimension = null_dimension(mix, laid)
    if mix.design.law == "tilt":
        return Correlation(dimension, laid.covered.sum(1, keepdims=True) * mix.strengths[None])
    return Correlation(
        jnp.full_like(dimension, 3), jnp.broadcast_to(mix.strengths, dimension.shape)
    )


def terms(mix: Mixture, laid: Laid) -> Quadratic:
    """`log p(c) - log p0(c)` of each template at each pose."""
    wanted, dimension = wanted_law(mix, laid), null_dimension(mix, laid)
    linear, constant = jnp.asarray(wanted.tilt), -wanted.log_mass()
    match mix.design.law:
        case "tilt":
            return Quadratic(linear, None, constant + Correlation(dimension).log_mass())
        case "slides":
            return Quadratic(linear, dimension / 2, constant + 0.5 * jnp.log(2 * np.pi / dimension))
    return Quadratic(linear, None, constant)


def weighted_terms(mix: Mixture, laid: Laid) -> Quadratic:
    """`terms`, with each component's prior probability."""
    own = terms(mix, laid)
    log_weights = jnp.log(mix.weights / len(laid.covered))
    return own._replace(constant=own.constant + log_weights[None])


def normalised(templates: Array) -> Array:
    centred = templates - templates.mean((-2, -1), keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).sum((-2, -1), keepdims=True) + 1e-20)


def softmax(joint: Array) -> tuple[Array, Array]:
    """The posterior `[poses, count, sites]` and the log of the sum, from log-ratios."""
    peak = jax.lax.stop_gradient(joint).max((0, 1), keepdims=True)
    # The lower limit keeps subnormal numbers, which are slow, out of later products.
    shares = jnp.exp(jnp.maximum(joint - peak, -40))
    whole = shares.sum((0, 1), keepdims=True)
    return shares * (1 / whole), (peak + jnp.log(whole))[0, 0]


def in_common_type(mix: Mixture, patches: Array) -> tuple[Mixture, Array]:
    """Both as floats of the wider precision, and the mixture without its null patches."""
    mix = widened(dataclasses.replace(mix, background=None), (patches := to_float(patches)).dtype)
    return mix, patches.astype(mix.filters.dtype)


def check_mixture(mix: Mixture) -> None:
    check_type("mix", mix, Mixture, "hipjax.templates.Mixture")
    if mix.filters.ndim != 3:
        raise ValueError(
            f"mix: expected one mixture, got a stack of {mix.filters.shape[:-3]}. "
            "Map over it with jax.vmap."
        )
