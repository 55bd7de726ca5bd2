"""Denoisers for one's own kind of images, from clean ones or from noisy ones alone."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from hipjax.data.inputs import Field, ImagesLike, prepare_one, prepare_training
from hipjax.data.masks import holes, with_holes
from hipjax.hip.fit import plan
from hipjax.hip.model import Model
from hipjax.restore import noise as kinds
from hipjax.restore.cascade import UPDATES, CascadeError, Crops
from hipjax.restore.denoiser import Denoiser, packaged, principal_axes
from hipjax.restore.inputs import opened
from hipjax.train.descent import adam, cosine
from hipjax.train.loop import Callback, History, resumed, train
from hipjax.train.phases import Gradient

_BATCH = 2**14


def fit(
    key: Array,
    images: ImagesLike,
    *,
    sigmas: tuple[float, float] | None = None,
    steps: int = 20,
    rate: float = 1e-3,
    sizes: Field = None,
    missing: Field = None,
    start: Denoiser | None = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> tuple[Denoiser, History]:
    """Adapt the packaged denoiser to clean images, by adding noise and learning to remove it.

    Args:
        key: seeds the crops and the noise.
        images: `[N, H, W(, C)]` or a list of single images, in the same units.
        sigmas: the least and the most noise to prepare for. By default, a tenth of the images'
            deviation to all of it.
        steps: each makes 25 updates. `history.objective` is minus the RMS error over the noise's.
        rate: the learning rate.
        start: a denoiser with a cascade, to adapt instead.
        sizes, missing, history, progress, callback: as in `hipjax.fit`.
    """
    crops = Crops(key, _listed(images, sizes, missing), sigmas)
    start = resumed(start, history, packaged)
    if start.cascade is None:
        raise ValueError("start: expected a denoiser with a cascade, such as `fit` returns")
    phases = [Gradient(steps=steps, updates=UPDATES)]
    if history is None:  # The solver's density is quick to adapt, and comes first.
        noisy = crops.noisy(min(50 * steps, 4000))
        start = start._replace(
            model=_adapted(key, start.model, noisy, 10 * steps, rate, progress=False)[0]
        )
    return train(
        phases,
        start,
        CascadeError(crops, rate),
        history=history,
        progress=progress,
        callback=callback,
    )


def fit_noisy(
    key: Array,
    images: ImagesLike,
    sigma: float | None = None,
    *,
    noise: kinds.Kind = "gaussian",
    sizes: Field = None,
    missing: Field = None,
    start: Denoiser | None = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> tuple[Denoiser, History]:
    """Learn a denoiser from noisy images alone: their own density is all that Tweedie needs.

    The packaged density is the start. `images` is `[N, H, W(, C)]` or a list of single images, and
    `sigma` and `noise` are as for `denoise`; by default each image's level is estimated. The
    other arguments are those of `restore.fit`.
    """
    planes: list[np.ndarray] = []
    for number, image in enumerate(_listed(images, sizes, missing)):
        found = opened(image, None, channel_axis=True)
        if (
            not (
                level := kinds.level(whole := found.filled, found.missing, found.size, sigma, noise)
            )
            > 0
        ):
            raise ValueError(f"images: image {number} has no noise to learn from")
        white = kinds.whitened(whole, level, noise)
        pixels = np.asarray(white)[*map(slice, found.size)]
        own = np.moveaxis(
            (pixels - pixels.mean((0, 1))) @ np.asarray(principal_axes(white, found.size)).T, -1, 0
        )
        planes += [with_holes(plane, holes(image)) for plane in own]
    # A few passes over the data: more would learn this noise by heart, and then keep it.
    updates = min(max(3 * sum(x.size for x in planes) // _BATCH, 10), 4000)
    each_step = callback and (lambda model, history: callback(Denoiser(model), history))
    first, options = (
        resumed(start, history, packaged).model,
        {"progress": progress, "callback": each_step},
    )
    model, history = _adapted(key, first, planes, updates, 1e-3, history=history, **options)
    return Denoiser(model), history


def _adapted(
    key: Array, model: Model, noisy: ImagesLike, updates: int, rate: float, **options: Any
) -> tuple[Model, History]:
    optimiser, steps = _density_optimiser(rate, updates), 1 + updates // 500
    phases = [Gradient(optimiser, steps, updates // steps, _BATCH, frozen=("coarsest",))]
    return plan.fit(key, noisy, start=model, phases=phases, **options)


@functools.cache  # The same object again, so that a second fit compiles nothing.
def _density_optimiser(rate: float, updates: int) -> optax.GradientTransformation:
    return adam(
        lambda done, progress: rate * jnp.minimum(done / 5, 1) * cosine(progress), updates, 1.0
    )


def _listed(images: ImagesLike, sizes: Field, missing: Field) -> list[np.ndarray]:
    """Images of a list may differ in their channels, since each plane is learned alone."""
    if not isinstance(images, list | tuple) or sizes is not None or not images:
        return prepare_training(images, None, sizes, missing, strict=False).singles()
    masks: Any = [None] * len(images) if missing is None else missing
    pairs = enumerate(zip(images, masks, strict=True))
    return [prepare_one(*x, channel_axis=True, name=f"images[{n}]").singles()[0] for n, x in pairs]
