"""The priors that restoration uses: HIP densities of noisy images, in units of their noise."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax import priors
from hipjax._core import loops
from hipjax._core.compiling import is_traced, loop, program
from hipjax._core.numerics import ceil_div, contract, divide
from hipjax._core.printing import concise
from hipjax.hip.config import Config
from hipjax.hip.context import contrasts
from hipjax.hip.em import em_step
from hipjax.hip.fit.start import init
from hipjax.hip.model import Model, check_model
from hipjax.hip.sampling import sample
from hipjax.restore import scores
from hipjax.restore.operators import Size, cropped

PASSES = 8
"""Shifts that a denoiser without a cascade averages over."""


@concise
class Cascade(NamedTuple):
    """Steps of Tweedie's formula at falling noise levels, trained together on their final error.

    Attributes:
        models: a stack, one for each step.
        log_gain: `[steps]`, by how much the noise is taken to have fallen before each.
        rate: `[steps]`, how much of each step is taken.
        keep: `[steps]`, how much of the earlier correction is kept.
    """

    models: Model
    log_gain: Array
    rate: Array
    keep: Array


@concise
class Denoiser(NamedTuple):
    """A prior for restoration. It serves images of any channels and units.

    Attributes:
        model: the density of `image / sigma + standard noise`, over a range of `sigma`.
        cascade: what `denoise` uses instead, if there is one. Then `model` has also seen turned
            images, and the solver makes use of that.
    """

    model: Model
    cascade: Cascade | None = None


def packaged() -> Denoiser:
    """The denoiser for photographs, which all of `restore` uses by default."""
    model, (models, log_gain, rate, keep) = priors.read(priors.editions("denoiser")[-1])
    return jax.device_put(Denoiser(model, Cascade(models, log_gain, rate, keep)))


def from_model(
    model: Model, low: ArrayLike, high: ArrayLike, *, key: Array | None = None
) -> Denoiser:
    """A denoiser for the images that a model of clean ones describes, by EM on its noisy samples.

    The noise levels run from `low` to `high`, in the model's units, and `key` seeds the samples.
    Restoration does this when its `prior` is a `Model`, and outside `jit` keeps the latest results.
    """
    check_model(model)
    return Denoiser(_fit_to_samples(jax.random.key(0) if key is None else key, model, low, high))


@program()
def _fit_to_samples(key: Array, model: Model, low: Array, high: Array) -> Model:
    keys, channels = jax.random.split(key, 3), model.config.channels
    low, high = (jnp.asarray(x, model.dtype) for x in (low, high))
    count = max(96 // model.channels, 8)
    clean = sample(keys[0], model, (count, 64, 64, *([channels] if channels else [])))
    clean, reach = clean.reshape(-1, 64, model.channels), abs(model.scale).max()
    # A sample now and then runs away, as autoregressions may.
    clean = jnp.clip(jnp.nan_to_num(clean - model.offset[None, None]), -30 * reach, 30 * reach)
    clean = contract("hwc,pc->phw", clean, principal_axes(clean, clean.shape[:2])).reshape(
        -1, count, 64, 64
    )
    sigmas = jnp.geomspace(jnp.maximum(low, 1e-4 * reach), jnp.maximum(high, 1e-4 * reach), count)
    noisy = lax.collapse(clean / sigmas.astype(clean.dtype)[None, :, None, None], 0, 2)
    noisy += jax.random.normal(keys[1], noisy.shape, noisy.dtype)
    config = Config.paper(scores.LEVELS, 12, context=contrasts, neighbours=4)
    start = init(keys[2], noisy, config)
    return loops.fori_loop(20, lambda _, fitted: em_step(fitted, noisy)[0], start)


def resolve(prior: Denoiser | Model | None, low: Array, high: Array) -> Denoiser:
    """The denoiser for a user's `prior`, to be used at noise levels from `low` to `high`."""
    if prior is None:
        return packaged()
    if not isinstance(prior, Denoiser | Model):
        raise TypeError(f"prior: expected a Denoiser or a hipjax.Model, got {type(prior).__name__}")
    check_model(prior.model if isinstance(prior, Denoiser) else prior, "prior")
    if isinstance(prior, Denoiser):
        return prior
    # Whole half octaves, so that like images share one denoiser.
    low, high = (
        jnp.exp2(jnp.floor(2 * jnp.log2(low)) / 2),
        jnp.exp2(jnp.ceil(2 * jnp.log2(high)) / 2),
    )
    low, high = lax.stop_gradient((low, high))
    if is_traced(prior, low, high):
        return from_model(prior, low, high)
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(prior)))
    return _remembered(_Known(digest.digest(), prior.config, prior), float(low), float(high))


@dataclasses.dataclass(frozen=True)
class _Known:
    """A model that is known by its content."""

    digest: bytes
    config: Config
    model: Model = dataclasses.field(compare=False)


@functools.lru_cache(16)
def _remembered(known: _Known, low: float, high: float) -> Denoiser:
    return from_model(known.model, low, high)


def correction(
    denoiser: Denoiser, noisy: Array, size: Size, score: Callable[..., Array] = scores.score
) -> Array:
    """What to add to an image with standard noise."""
    if denoiser.cascade is None:
        return loop(
            lambda total, number: total + score(denoiser.model, noisy, size, number, 0) / PASSES,
            jnp.zeros_like(noisy),
            np.arange(PASSES, dtype=np.int32),
        )

    def step(total: Array, stage: tuple[Array, Cascade]) -> Array:
        number, (model, *numbers) = stage
        log_gain, rate, keep = (jnp.asarray(x, noisy.dtype) for x in numbers)
        gain = jnp.exp(log_gain)
        return keep * total + rate / gain * score(
            model, gain * (noisy + total), size, number, number
        )

    numbers = np.arange(len(denoiser.cascade.rate), dtype=np.int32)
    return loop(step, jnp.zeros_like(noisy), (numbers, denoiser.cascade))


def over_planes(function: Callable[..., Array], size: Size, *images: Array) -> Array:
    """Apply `function`, whose result is shaped like its first plane, to `[..., C]` images.

    It gets a number and one plane at a time, along the first image's principal axes. For RGB these
    are much like brightness and two colour differences. White noise stays white.
    """
    if images[0].shape[-1] == 1:
        return function(0, *images)

    def add(total: Array, item: tuple[Array, Array]) -> Array:
        number, axis = item
        return _with_plane(total, function(number, *(_plane(x, axis) for x in images)), axis)

    axes = principal_axes(images[0], size)
    return loop(add, jnp.zeros_like(images[0]), (np.arange(len(axes)), axes))


@program()
def copies(image: Array) -> Array:
    """How much more noise the first plane has: the root of the channels, if they are all equal."""
    return jnp.where((image == image[..., :1]).all(), image.shape[-1] ** 0.5, 1).astype(image.dtype)


@program()
def principal_axes(image: Array, size: Size) -> Array:
    """Orthonormal rows that make the channels' local differences uncorrelated, largest first."""
    for axis, length in enumerate(size):
        places = jnp.arange(min(ceil_div(image.shape[axis], 3), 512)) * (3 + length // 512)
        image = jnp.take(lax.stop_gradient(image), places, axis, mode="clip")
    down, across = (ceil_div(length, 3 + length // 512) for length in size)
    steps = [
        cropped(jnp.diff(image, axis=0), (down - 1, across)),
        cropped(jnp.diff(image, axis=1), (down, across - 1)),
    ]
    steps = [x.reshape(-1, image.shape[-1]) for x in steps]
    rows = divide(rows := jnp.concatenate(steps), abs(rows).max(initial=0))
    axes = jnp.linalg.eigh(contract("ni,nj->ij", rows, rows))[1].T[::-1]
    return jnp.where(axes.max(1, keepdims=True) < -axes.min(1, keepdims=True), -axes, axes)


@program()
def _plane(image: Array, axis: Array) -> Array:
    return contract("...c,c->...", image, axis)[..., None]


@program(donate=0)
def _with_plane(total: Array, plane: Array, axis: Array) -> Array:
    return total + plane * axis[None, None]
