"""The priors that restoration uses: HIP densities of noisy images, in units of their noise."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax import chunks, priors
from hipjax.hip.config import Config
from hipjax.hip.context import contrasts
from hipjax.hip.em import em_step
from hipjax.hip.model import Model, check_model
from hipjax.hip.sampling import sample
from hipjax.hip.start import init
from hipjax.numerics import contract, divide
from hipjax.restore import scores

PASSES = 8
"""Shifts that a denoiser without a cascade averages over."""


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
    model, cascade = priors.read(priors.editions("denoiser")[-1])
    return Denoiser(model, Cascade(*cascade))


def from_model(model: Model, low: ArrayLike, high: ArrayLike) -> Denoiser:
    """A denoiser for the images that a model of clean ones describes, by EM on its noisy samples.

    The noise levels run from `low` to `high`, in the model's units. Restoration does this on each
    call when its `prior` is a `Model`.
    """
    check_model(model)
    return Denoiser(_fit_to_samples(model, low, high))


@jax.jit
def _fit_to_samples(model: Model, low: Array, high: Array) -> Model:
    keys, channels = jax.random.split(jax.random.key(0), 3), model.config.channels
    count = max(96 // model.channels, 8)
    clean = sample(keys[0], model, (count, 64, 64, *([channels] if channels else [])))
    clean, reach = clean.reshape(-1, 64, model.channels), abs(model.scale).max()
    # A sample now and then runs away, as autoregressions may.
    clean = jnp.clip(jnp.nan_to_num(clean - model.offset[None, None]), -30 * reach, 30 * reach)
    clean = contract("hwc,pc->phw", clean, principal_axes(clean)).reshape(-1, count, 64, 64)
    sigmas = jnp.geomspace(jnp.maximum(low, 1e-4 * reach), jnp.maximum(high, 1e-4 * reach), count)
    noisy = lax.collapse(clean / sigmas.astype(clean.dtype)[None, :, None, None], 0, 2)
    noisy += jax.random.normal(keys[1], noisy.shape, noisy.dtype)
    config = Config.paper(scores.LEVELS, 12, context=contrasts, neighbours=4)
    start = init(keys[2], noisy, config)
    return lax.fori_loop(0, 20, lambda _, fitted: em_step(fitted, noisy)[0], start)


def resolve(prior: Denoiser | Model | None, low: Array, high: Array) -> Denoiser:
    """The denoiser for a user's `prior`, to be used at noise levels from `low` to `high`."""
    if prior is None:
        return packaged()
    if not isinstance(prior, Denoiser | Model):
        raise TypeError(f"prior: expected a Denoiser or a hipjax.Model, got {type(prior).__name__}")
    check_model(prior.model if isinstance(prior, Denoiser) else prior, "prior")
    return prior if isinstance(prior, Denoiser) else from_model(prior, low, high)


def correction(
    denoiser: Denoiser, noisy: Array, score: Callable[..., Array] = scores.score
) -> Array:
    """What to add to an image with standard noise."""
    if denoiser.cascade is None:
        return chunks.loop(
            lambda total, number: total + score(denoiser.model, noisy, number, 0) / PASSES,
            jnp.zeros_like(noisy),
            np.arange(PASSES, dtype=np.int32),
        )

    def step(total: Array, stage: tuple[Any, Cascade]) -> Array:
        number, (model, *numbers) = stage
        log_gain, rate, keep = (jnp.asarray(x, noisy.dtype) for x in numbers)
        gain = jnp.exp(log_gain)
        return keep * total + rate / gain * score(model, gain * (noisy + total), number, number)

    numbers = np.arange(len(denoiser.cascade.rate), dtype=np.int32)
    return chunks.loop(step, jnp.zeros_like(noisy), (numbers, denoiser.cascade))


def over_planes(function: Callable[..., Array], *images: Array) -> Array:
    """Apply `function`, whose result is shaped like its first argument, to `[..., C]` images.

    It gets one plane at a time, along the first image's principal axes. For RGB these are much
    like brightness and two colour differences. White noise stays white.
    """
    if images[0].shape[-1] == 1:
        return function(*images)

    def add(total: Array, axis: Array) -> Array:
        return _with_plane(total, function(*(_plane(image, axis) for image in images)), axis)

    return chunks.loop(add, jnp.zeros_like(images[0]), principal_axes(images[0]))


@jax.jit
def copies(image: Array) -> Array:
    """How much more noise the first plane has: the root of the channels, if they are all equal."""
    return jnp.where((image == image[..., :1]).all(), image.shape[-1] ** 0.5, 1).astype(image.dtype)


@jax.jit
def principal_axes(image: Array) -> Array:
    """Orthonormal rows that make the channels' local differences uncorrelated, largest first."""
    image = lax.stop_gradient(image[:: 3 + len(image) // 512, :: 3 + image.shape[1] // 512])
    steps = [jnp.diff(image, axis=axis).reshape(-1, image.shape[-1]) for axis in range(2)]
    rows = divide(rows := jnp.concatenate(steps), abs(rows).max(initial=0))
    axes = jnp.linalg.eigh(contract("ni,nj->ij", rows, rows))[1].T[::-1]
    return jnp.where(axes.max(1, keepdims=True) < -axes.min(1, keepdims=True), -axes, axes)


@jax.jit
def _plane(image: Array, axis: Array) -> Array:
    return contract("...c,c->...", image, axis)[..., None]


@functools.partial(jax.jit, donate_argnums=0)
def _with_plane(total: Array, plane: Array, axis: Array) -> Array:
    return total + plane * axis[None, None]
